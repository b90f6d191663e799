"""Text in a config stays as it was typed, and any config that is written reads back equal."""

import dataclasses
import enum
import json
import pathlib
from typing import Any, Literal

import hypothesis
import hypothesis.strategies as st
import pytest

from orbitlite.cli._errors import UsageError
from orbitlite.cli._registry import Experiment
from orbitlite.cli._resolve import resolve_config, to_yaml


class Answer(enum.Enum):
    yes = 1
    no = 2


@dataclasses.dataclass
class Part:
    label: str = ""
    rate: float = 0.0


@dataclasses.dataclass
class Task:
    name: str = ""
    note: str | None = None
    count: int = 0
    flag: bool = False
    size: str | int = 0
    path: pathlib.Path = pathlib.Path()
    answer: Answer = Answer.yes
    switch: Literal["on", "off"] = "on"
    names: list[str] = dataclasses.field(default_factory=list)
    pair: tuple[str, float] = ("", 0.0)
    table: dict[str, str] = dataclasses.field(default_factory=dict)
    part: Part = dataclasses.field(default_factory=Part)
    parts: list[Part] = dataclasses.field(default_factory=list)
    spare: Part | None = None
    free: Any = None


EXPERIMENT = Experiment(print, Task, {})
TRAPS = ["1.10", "no", "True", "007", "010", "12:30", "1e3", "0x1F", "1_000", ".inf", "2024-01-02"]


def overridden(text):
    return resolve_config(EXPERIMENT, params_override=text)


@pytest.mark.parametrize("text", TRAPS)
def test_text_stays_as_typed_wherever_the_type_asks_for_text(text):
    assignments = (
        "task.name=@,task.note=@,task.path=@,task.names=[@],task.pair=[@, 1.10],task.table={@: @},"
        "task.part.label=@,task.parts=[{label: @}],trainer.recompute=@,"
        "trainer.groups=[{pattern: @}],trainer.trackers={mlflow: {name: @, tags: {v: @}}}"
    )
    config = overridden(assignments.replace("@", text))
    lines = assignments.replace(",t", "\nt").replace("=", ": ")
    assert overridden(lines.replace("@", text)) == config
    task, trainer = config.task, config.trainer
    found = [task.name, task.note, str(task.path), *task.names, *task.table, *task.table.values()]
    found += [task.part.label, task.parts[0].label, trainer.recompute, trainer.groups[0]["pattern"]]
    assert found == [text] * 10 and task.pair == (text, 1.1)
    assert trainer.trackers == {"mlflow": {"name": text, "tags": {"v": text}}}


@pytest.mark.parametrize(
    "override, field, value",
    [
        ("task.name=run #2", "name", "run #2"),
        ("task.name=a: b,task.count=3 # three", "name", "a: b"),
        ("task.name=*.txt", "name", "*.txt"),
        ("task.name=[a]{b}", "name", "[a]{b}"),
        ("task.name='a,b=c',task.count=1", "name", "a,b=c"),
        ("task.name=it's,task.note=it's", "name", "it's"),
        ("task.name=none", "name", "none"),
        ("task.note=none", "note", None),
        ("task.note='none'", "note", "none"),
        ("task.note=", "note", None),
        ("task.name: run # 2", "name", "run"),
        ("task.name: cnn #mlp", "name", "cnn"),
        ("task.name: 'a:\xa0b'", "name", "a:\xa0b"),
        ("task.name=${task.note},task.note=1.10", "name", "1.10"),
        (json.dumps({"task": {"name": "🚀"}}), "name", "🚀"),
        ("task.size=1e3", "size", 1000),
        ("task.size=1.10", "size", "1.10"),
        ("task.size=12:30", "size", "12:30"),
        ("task.count=007", "count", 7),
        ("task.answer=no", "answer", Answer.no),
        ("task.answer=2", "answer", Answer.no),
        ("task.switch=off", "switch", "off"),
        ("task.free=[1.10, no, 1e3, 2024-01-02]", "free", [1.1, False, 1000.0, "2024-01-02"]),
        ("task: {part: {rate: &a 1.10}, name: *a}", "name", "1.10"),
        ("task: {part: &a {label: no, rate: 1}, spare: {<<: *a, rate: 2}}", "spare", Part("no", 2)),
        ("task.path: !!python/object/apply:pathlib.PosixPath [a, 1]", "path", pathlib.Path("a/1")),
    ],
)
def test_the_type_decides_what_a_scalar_is(override, field, value):
    assert getattr(overridden(override).task, field) == value


@pytest.mark.parametrize("override", ["task.name=a,task.name=b", "task.name=a,task={name: b}"])
def test_a_key_that_an_override_repeats_is_refused(override):
    with pytest.raises(UsageError, match="`task.name` is set twice"):
        overridden(override)


AWKWARD = [
    *TRAPS,
    "${",
    "}",
    "\\",
    "???",
    "None",
    "null",
    "<<",
    " #2",
    ":\xa0",
    "'",
    '"',
    "\n",
    " ",
]
texts = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=3), max_size=3).map("".join)
floats = st.floats(allow_nan=False)
parts = st.builds(Part, texts, floats)
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | floats | texts | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=5,
)
tasks = st.builds(
    Task,
    name=texts,
    note=st.none() | texts,
    count=st.integers(),
    flag=st.booleans(),
    size=texts | st.integers(),
    path=texts.map(pathlib.Path),
    answer=st.sampled_from(Answer),
    switch=st.sampled_from(["on", "off"]),
    names=st.lists(texts, max_size=3),
    pair=st.tuples(texts, floats),
    table=st.dictionaries(texts, texts, max_size=3),
    part=parts,
    parts=st.lists(parts, max_size=2),
    spare=st.none() | parts,
    free=anything,
)


def check_round_trip(folder, task, text):
    config = resolve_config(EXPERIMENT)
    trainer = dataclasses.replace(config.trainer, best_checkpoint_eval_metric=text)
    config = dataclasses.replace(config, task=task, trainer=trainer)
    (path := folder / "params.yaml").write_bytes(to_yaml(config).encode())
    assert resolve_config(EXPERIMENT, [str(path)]) == config


@hypothesis.given(tasks, texts)
def test_any_config_that_is_written_reads_back_equal(tmp_path, task, text):
    check_round_trip(tmp_path, task, text)


@pytest.mark.thorough
@hypothesis.settings(max_examples=1000)
@hypothesis.given(tasks, texts)
def test_a_thousand_drawn_configs_read_back_equal(tmp_path, task, text):
    check_round_trip(tmp_path, task, text)
