"""The range check of the bundled tasks' settings."""


def require(task: object, name: str, holds: bool, remedy: str) -> None:
    """Raises an error that names the setting, its value and the remedy, unless `holds`."""
    if not holds:
        raise ValueError(f"`{name}` is {getattr(task, name)!r}. Use {remedy}.")
