"""Draws the README's chart."""

from collections.abc import Mapping

_COLOURS = ("#9aa5b1", "#616e7c", "#e8590c")
_WIDTH, _LEFT, _RIGHT, _TOP, _ROW, _GAP = 640, 210, 50, 40, 20, 14


def bars(title: str, groups: Mapping[str, Mapping[str, float]]) -> str:
    """Returns an SVG of labelled ratios, in groups of up to three."""
    scale = (_WIDTH - _LEFT - _RIGHT) / max(v for group in groups.values() for v in group.values())
    shapes, y = [f'<text x="12" y="24" font-weight="bold">{title}</text>'], _TOP
    for name, group in groups.items():
        shapes.append(f'<text x="12" y="{y + 14}" font-weight="bold">{name}</text>')
        for (label, value), colour in zip(group.items(), _COLOURS, strict=False):
            length = round(value * scale)
            shapes += [
                f'<text x="{_LEFT - 8}" y="{y + 14}" text-anchor="end">{label}</text>',
                f'<rect x="{_LEFT}" y="{y + 2}" width="{length}" height="16" fill="{colour}"/>',
                f'<text x="{_LEFT + length + 6}" y="{y + 14}">{value:.1f}x</text>',
            ]
            y += _ROW
        y += _GAP
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y}" '
            'font-family="sans-serif" font-size="13" fill="#1f2933">',
            '<rect width="100%" height="100%" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )
