"""Configs: how sources combine, YAML as people type it, and what is refused."""

import dataclasses
import pathlib
from typing import Any

import pytest

from orbitlite._engine.options import TrainerOptions
from orbitlite.cli._errors import UsageError
from orbitlite.cli._registry import Experiment, find_experiment
from orbitlite.cli._resolve import resolve_config, to_yaml

CONFIGS = sorted(pathlib.Path(__file__).parents[2].glob("configs/*.yaml"))


@dataclasses.dataclass
class Schedule:
    rate: float = 0.1


@dataclasses.dataclass
class Task:
    name: str = "a"
    sizes: list[int] = dataclasses.field(default_factory=lambda: [8])
    augment: bool = False
    schedule: Schedule = dataclasses.field(default_factory=Schedule)


EXPERIMENT = Experiment(print, Task, {"trainer": {"train_steps": 7, "seed": 1}})


@pytest.fixture
def from_file(tmp_path):
    def resolve(content):
        path = tmp_path / "config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return resolve_config(EXPERIMENT, [str(path)])

    return resolve


def test_later_sources_win(tmp_path):
    first, second = tmp_path / "first.yaml", tmp_path / "second.yaml"
    first.write_text("trainer: {seed: 2, max_to_keep: 2, steps_per_loop: 2}")
    second.write_text("trainer: {max_to_keep: 4, steps_per_loop: 4}\nruntime: {tpu: a}")
    config = resolve_config(EXPERIMENT, [str(first), str(second)], "trainer.steps_per_loop=5", "b")
    trainer = config.trainer
    assert (trainer.train_steps, trainer.seed, trainer.max_to_keep) == (7, 2, 4)
    assert (trainer.steps_per_loop, config.runtime.tpu) == (5, "b")
    assert isinstance(trainer, TrainerOptions)


@pytest.mark.parametrize(
    "override",
    [
        "task.sizes=[1,2],task.schedule.rate=1e-3,task.name=x,y",
        " task.sizes = [1, 2], task.schedule.rate=.001, task.name='x,y',",
        "task: {sizes: [1, 2], schedule: {rate: 1e-3}, name: 'x,y'}",
        '{"task":{"sizes":[1,2],"schedule":{"rate":1e-3},"name":"x,y"}}',
        '\t{\n\t"task.sizes": [1, 2],\n\t"task.schedule.rate": 1e-3,\n\t"task.name": "x,y"\n}\n\t',
        {"task": {"sizes": [1, 2], "schedule.rate": 1e-3, "name": "x,y"}},
    ],
)
def test_every_form_of_override_means_the_same(override):
    task = resolve_config(EXPERIMENT, params_override=override).task
    assert task == Task(name="x,y", sizes=[1, 2], schedule=Schedule(1e-3))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_reads_alike_in_any_encoding_and_line_ending(from_file, encoding, newline):
    lines = [
        "runtime:",
        "  distribution_strategy: off  # Für später",
        "trainer:",
        "  clip_norm: 1e-3",
        "  train_steps: 1e5",
        "  max_to_keep: None",
        "  checkpoint_interval: ${trainer.train_steps}",
        "task:",
        "  # name: b",
    ]
    config = from_file(newline.join(lines).encode(encoding))
    assert config.runtime.distribution_strategy == "off"
    assert (config.trainer.clip_norm, config.trainer.max_to_keep) == (0.001, None)
    assert config.trainer.train_steps == config.trainer.checkpoint_interval == 100_000
    assert config.task == Task()


@pytest.mark.parametrize("text", ["", "\n", "# nothing\n", "---\n", "{}"])
def test_an_empty_file_changes_nothing(from_file, text):
    assert from_file(text) == resolve_config(EXPERIMENT)


def test_a_strategy_name_may_be_in_any_case(from_file):
    config = from_file("runtime: {distribution_strategy: Mirrored, all_reduce_alg: NCCL}")
    assert config.runtime.distribution_strategy == "mirrored"
    assert config.runtime.all_reduce_alg == "nccl"


def test_the_written_config_resolves_to_itself(from_file):
    override = "runtime.distribution_strategy=off,task.name='010',task.schedule.rate=1e-9"
    config = resolve_config(EXPERIMENT, params_override=override)
    assert from_file(to_yaml(config)) == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trainer: {trian_steps: 1}", "`trainer.trian_steps` .* Did you mean `train_steps`"),
        ("trianer: {train_steps: 1}", "Did you mean `trainer`"),
        ("trianer.steps: 1", "Did you mean `trainer`"),
        ("task: {train_steps: 1}", "Did you mean `trainer.train_steps`"),
        ("task: {zzz: 1}", "Use one of name, sizes, augment, schedule"),
        ("trainer: 5", "`trainer` is 5, but it is a section"),
        ("trainer: {train_steps: many}", "`trainer.train_steps` is 'many'. Use a whole number"),
        ("trainer: {train_steps: 1.5}", "is 1.5. Use a whole number"),
        ("trainer: {train_steps: true}", "is True. Use a whole number"),
        ("trainer: {train_steps: }", "is None. Use a whole number"),
        ("trainer: {clip_norm: [1]}", "Use a number or null"),
        ("task: {sizes: [a]}", r"Use a list\[int\]"),
        ("task: {sizes: 3}", r"Use a list\[int\]"),
        ("task: {augment: maybe}", "Use true or false"),
        ("trainer: {clip_norm: 1" + "0" * 400 + "}", "Use a number or null"),
        ("trainer: {train_steps: 0}", "`trainer.train_steps` is 0. Use 1 or more"),
        ("trainer: {ema_decay: 1}", "`trainer.ema_decay` is 1.0"),
        ("trainer: {summary_interval: 150}", "a multiple of `steps_per_loop`, which is 100"),
        ("runtime: {num_cpus: 1e9}", "`runtime.num_cpus` is 1000000000. Use at most 1,024"),
        ("runtime: {mesh: {batch: 1000, model: 1000}}", "`runtime.mesh` .* at most 65,536 devices"),
        ("trainer: {init_lora_alpha: 8}", "Set `init_checkpoint` too"),
        ("trainer: {validation_steps: 0}", "-1 for all the data"),
        ("runtime: {distribution_strategy: mirror}", "`runtime.distribution_strategy` is 'mirror'"),
        ("runtime: {mixed_precision_dtype: int8}", "Use one of float32, bfloat16, float16"),
        ("trainer: {seed: '${nowhere}'}", "`trainer.seed`: .*nowhere"),
        ("trainer: {seed: '${'}", r"\$\{"),
        ("trainer: {seed: '???'}", "`trainer.seed` has no default"),
        ("trainer:\n  seed: 010", "line 2: YAML reads 010 as an octal"),
        ("trainer:\n  seed: 1\n  seed: 2", "line 3: .*duplicate key seed"),
        ("trainer:\n\tseed: 1", "line 2: .*Indent with spaces"),
        (r'task: {name: "C:\Users"}', "line 1: .*Windows path, in single quotes"),
        ("- a\n- b", "holds no settings"),
        ("trainer.seed=1", "holds no settings"),
        ("task: !!python/object/apply:os.getcwd []", "invalid YAML"),
        ("trainer: {seed: !!int x}", "line 1: this is no `!!int`"),
        ("task: {augment: !!bool x}", "this is no `!!bool`"),
        ("task: {name: !!timestamp x}", "this is no `!!timestamp`"),
        ("task: {name: !!float ''}", "this is no `!!float`"),
        ("task: {name: !!int [1]}", "invalid YAML"),
        ("task: {[a]: 1}", "a key has to be a name"),
        ("trainer: {seed: 0x_}", "this is no `!!int`"),
        ("trainer: {seed: 0_100}", "YAML reads 0_100 as an octal"),
        ("trainer: {seed: 1}\ntrainer.seed: 2", "`trainer.seed` is set twice"),
        ("task:\n  name: run #2", "line 2: YAML takes the `#` after 'run' for a comment. Quote"),
        ("task: {name: null}", "`task.name` is None. Use text"),
        ("task: {name: \0}", "unacceptable character"),
        (b"task:\n  name: \xe9.", "not plain text: .*#x00e9.* offset 14. Save it as UTF-8"),
        ("task: {}".encode("utf-16-le"), "not plain text: .*Save it as UTF-8"),
        ("trainer:\n\xa0\xa0seed: 1", "line 2: .*no-break space"),
        ("trainer:\n  seed:\xa01", "line 2: .*no-break space"),
        ("trainer:\n  seed:\xa01\n  clip_norm: 1", "no-break space"),
        ("trainer:\n  clip_norm: 1\n  seed:\xa01", "line 3: .*no-break space"),
        ("trainer:\xa0{seed: 1}", "line 1: .*no-break space"),
        ("task:\n  sizes:\n  -\xa01", "line 3: .*no-break space"),
    ],
)
def test_a_mistake_is_named_in_one_line(from_file, text, message):
    with pytest.raises(UsageError, match=message) as error:
        from_file(text)
    assert "\n" not in str(error.value)


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [[[[*a{i}]]]]\n" for i in range(60))
BLOW_UPS = {
    "size": ("#" * 1_000_001, "over 1 MB"),
    "aliases": (LAUGHS, "entries are too many"),
    "nested aliases": (CHAIN, "nest too deeply"),
    "cycle": ("a: &a [*a]", "recursive aliases"),
    "nesting": ("a: " + "[" * 900_000, "levels of nesting"),
    "entries": ("a: [" + "1," * 400_000 + "]", "entries are too many"),
    "references": ("a: '" + "${b}" * 1000 + "'", "references are too many"),
    "aliased references": ("a: [&a '${b}${b}'" + ", *a" * 100 + "]", "references are too many"),
    "merged references": ("a: [&a {b: '${c}'}" + ", {<<: *a}" * 200 + "]", "references are too"),
    "aliased text": ("a: [&a " + "x" * 1000 + ", *a" * 1000 + "]", "characters are too many"),
}


@pytest.mark.parametrize("kind", BLOW_UPS)
def test_a_config_past_the_size_limits_is_refused(from_file, kind):
    text, message = BLOW_UPS[kind]
    with pytest.raises(UsageError, match=message):
        from_file(text)


def multiplying(first, text, levels):
    """Returns settings of which each is `text` with the one before it for `KEY`."""
    return {"k0": first} | {f"k{i + 1}": text(f".k{i}") for i in range(levels)}


FREE = Experiment(print, dataclasses.make_dataclass("Task", [("free", Any, None)]), {})
EXPANSIONS = {
    "text": (multiplying("x" * 50_000, lambda key: f"${{{key}}}" * 3, 4), "characters are"),
    "lists": (multiplying([1] * 500, lambda key: [f"${{.{key}}}"] * 4, 4), "entries are"),
    "look-ups": (multiplying("", lambda key: f"${{oc.select:task.free{key}}}" * 4, 15), "look-ups"),
    "chain": (multiplying(1, lambda key: f"${{{key}}}", 150), "chain of over 20"),
    "count": ([["${trainer.seed}"] * 20] * 20, "references are too many"),
}


@pytest.mark.parametrize("kind", EXPANSIONS)
def test_references_past_the_expansion_limits_are_refused(kind):
    value, message = EXPANSIONS[kind]
    with pytest.raises(UsageError, match=message):
        resolve_config(FREE, params_override={"task.free": value})


def test_the_assignments_of_an_override_share_one_limit():
    thousands = "[&a [1,1,1,1,1,1,1,1,1], &b [" + "*a," * 9 + "]" + ",*b" * 30 + "]"
    with pytest.raises(UsageError, match="entries are too many"):
        resolve_config(FREE, params_override=",".join(f"k{i}={thousands}" for i in range(1000)))


def counts():
    for name in ("digits", "text_lm"):
        config = resolve_config(find_experiment(name))
        for section in ("runtime", "trainer", "task") if name == "digits" else ("task",):
            for field in dataclasses.fields(getattr(config, section)):
                if field.type in (int, int | None):
                    yield name, f"{section}.{field.name}"


@pytest.mark.parametrize(("name", "key"), list(counts()))
def test_every_count_has_a_limit(name, key):
    with pytest.raises(UsageError, match=rf"`{key}` is 10{{30}}\. .*(at most|2\*\*31)"):
        resolve_config(find_experiment(name), params_override=f"{key}=1e30")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UsageError, match="absent.yaml.*No such file"):
        resolve_config(EXPERIMENT, [str(tmp_path / "absent.yaml")])


def test_a_field_without_a_default_must_be_given():
    experiment = Experiment(print, dataclasses.make_dataclass("Task", [("path", str)]), {})
    assert resolve_config(experiment, params_override="task.path=a").task.path == "a"
    with pytest.raises(UsageError, match="`task.path` has no default"):
        resolve_config(experiment)


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_bundled_files_resolve_and_say_truly_whether_they_are_the_defaults(path):
    experiment = find_experiment("digits" if path.stem.startswith("digits") else "text_lm")
    is_default = resolve_config(experiment, [str(path)]) == resolve_config(experiment)
    assert is_default == ("the experiment's defaults" in path.read_text())
