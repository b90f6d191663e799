"""A path that `orbitlite list` prints is a pattern, and live names keep their meaning."""

import re

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import orbitlite
from orbitlite._compat.variables import parts_of, variables_of
from orbitlite._graph.recomputation import Recomputation
from orbitlite._variables.paths import named_layers, named_variables
from orbitlite._variables.patterns import Named, select, select_or_raise
from orbitlite.cli._commands import run_command
from orbitlite.dtensor._rules import MeshRules

pytestmark = pytest.mark.filterwarnings("error:The pattern")


def selected(pattern, live_paths_by_path):
    candidates = [Named(path, [path], [live]) for path, live in live_paths_by_path.items()]
    return [named.value for named in select(pattern, candidates)]


def unnamed_stack(keras):
    inner = keras.Sequential([keras.layers.Dense(3), keras.layers.Dense(3)])
    return keras.Sequential(
        [keras.Input((2,)), keras.layers.Dense(2), inner, keras.layers.Dense(1)]
    )


class WithCritic(orbitlite.Trainer):
    def __init__(self, keras, **options):
        batches = tf.data.Dataset.from_tensors((np.ones((4, 2), "f4"), np.ones((4, 1), "f4")))
        super().__init__(
            unnamed_stack(keras),
            keras.optimizers.SGD(0.1),
            keras.losses.MeanSquaredError(),
            batches,
            options=orbitlite.TrainerOptions(plan="graph", **options),
        )
        self.critic = unnamed_stack(keras)


def listed_weights(folder, capsys):
    run_command(["list", str(folder)])
    rows = [re.split(r"\s{2,}", line) for line in capsys.readouterr().out.splitlines()]
    return [row[0] for row in rows if row[3:4] == ["weight"]]


@pytest.mark.parametrize("key", ["", "gan"])
def test_each_listed_path_selects_its_variable_in_groups_rules_and_recompute(
    keras, tmp_path, capsys, key
):
    saved = WithCritic(keras)
    with orbitlite.CheckpointManager(tmp_path, {key: saved} if key else saved) as manager:
        manager.save()
    paths = listed_weights(tmp_path, capsys)
    assert len(paths) == 16 and f"{key}/model/sequential/dense_1/kernel".lstrip("/") in paths

    # Keras numbers the layers of this second copy differently. Each group has a rate of its own.
    groups = [orbitlite.ParameterGroup(p, learning_rate_scale=n) for n, p in enumerate(paths)]
    trainer = WithCritic(keras, groups=groups, recompute=paths[-1])
    weights = [v for model in (trainer.critic, trainer.model) for v in variables_of(model)]
    before = [v.numpy() for v in weights]
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((trainer.model(tf.ones((4, 2))) - 1) ** 2)
    gradients = tape.gradient(loss, weights[8:])
    trainer.train(1)
    for scale, gradient in enumerate(gradients, start=8):
        expected = before[scale] - 0.1 * scale * gradient
        np.testing.assert_allclose(weights[scale].numpy(), expected, rtol=1e-4, atol=1e-5)

    owners = {name: parts_of(trainer)[name] for name in ("critic", "model")}
    for path, weight in zip(paths, weights, strict=True):
        rules = MeshRules({"batch": 1}, {path: [None] * len(weight.shape)}, "batch", fsdp=False)
        assignments = rules.assign(named_variables(owners.items()))
        assert [id(one.variable) for one in assignments if one.rule] == [id(weight)]
        for pattern in (path, path.rpartition("/")[0]):
            (layer,) = Recomputation(owners, pattern).layers
            assert any(weight is own for own in (layer.kernel, layer.bias))


SHIFTED = {
    "model/dense/kernel": "dense_1/kernel",
    "model/dense_1/kernel": "dense_2/kernel",
    "model/dense_10/kernel": "dense_11/kernel",
}


@pytest.mark.parametrize(
    ("pattern", "paths"),
    [
        ("dense_1/kernel", ["model/dense/kernel"]),
        ("model/dense_1/kernel", ["model/dense_1/kernel"]),
        ("^model/dense_1/kernel$", ["model/dense_1/kernel"]),
        ("model/dense_1", ["model/dense_1/kernel"]),
        (r"model/dense_\d+", ["model/dense_1/kernel", "model/dense_10/kernel"]),
        ("dense_10", []),
        (".*/dense_10", []),
        ("optimizer/model/dense/kernel/momentum", []),
    ],
)
def test_only_a_pattern_that_starts_with_a_models_name_is_read_as_a_path(pattern, paths):
    assert selected(pattern, SHIFTED) == paths


def test_a_nested_model_named_model_keeps_its_patterns_and_an_ambiguous_one_warns():
    names = {
        "model/model/dense/kernel": "model/dense/kernel",
        "model/dense/kernel": "dense_1/kernel",
    }
    assert selected("model/", names) == ["model/model/dense/kernel"]
    assert selected("model/model/dense/kernel", names) == ["model/model/dense/kernel"]
    with pytest.warns(UserWarning, match="'model/dense/kernel' is ambiguous"):
        assert selected("model/dense/kernel", names) == ["model/model/dense/kernel"]


def test_a_path_with_regex_characters_or_a_number_selects_itself_alone():
    paths = ["model/tables/a+b", "model/tables/aab", "model/w", "model/w#2"]
    for path in paths:
        assert selected(path, dict.fromkeys(paths, "live")) == [path]


def test_a_pattern_that_matches_nothing_is_shown_names_of_its_own_kind():
    candidates = [Named(None, [path], [live]) for path, live in SHIFTED.items()]
    for pattern, nearest in [("model/dens", "model/dense/kernel"), ("dense_3/k", "dense_./kernel")]:
        with pytest.raises(ValueError, match=f"nearest paths are {nearest}"):
            select_or_raise("groups", pattern, "variable", candidates, "Correct it")


WORDS = st.sampled_from(["model", "dense", "dense_1", "kernel"])
PATHS = st.lists(WORDS, min_size=1, max_size=3).map("/".join)


@pytest.mark.filterwarnings("ignore:The pattern")
@given(st.dictionaries(PATHS.map("model/{}".format), PATHS, min_size=1), PATHS)
def test_a_pattern_found_in_live_paths_selects_exactly_those(names, pattern):
    if found := [path for path, live in names.items() if re.search(pattern, live)]:
        assert selected(pattern, names) == found


def test_a_shared_layer_is_selected_by_each_of_its_live_paths(keras):
    shared = keras.layers.Dense(2, name="shared")
    blocks = [keras.Sequential([shared], name=name) for name in ("first", "second")]
    layers = named_layers([("model", keras.Sequential([keras.Input((2,)), *blocks]))])
    for pattern in ("first/shared$", "second/shared$", "model/first/shared/bias"):
        assert [named.value for named in select(pattern, layers)] == [shared]
