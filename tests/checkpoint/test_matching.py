"""Variables are matched by their place only where shapes allow no other pairing."""

import dataclasses

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite import CheckpointError, CheckpointManager
from orbitlite.checkpoint import _matching
from orbitlite.checkpoint._manifest import VariableRecord
from tests._engine.test_captures import using
from tests.checkpoint.test_format_2 import restore, saved, stack
from tests.checkpoint.test_manager import update, values


def recommender(keras, **rows):
    ids = keras.Input((), dtype="int32")
    tables = [keras.layers.Embedding(count, 2, name=name)(ids) for name, count in rows.items()]
    return keras.Model(ids, keras.layers.Subtract()(tables))


def test_two_renamed_tables_of_equal_shapes_are_refused_and_the_remedy_works(keras, tmp_path):
    first = recommender(keras, user=5, item=5)
    second = recommender(keras, item_table=5, user_table=5)
    path, before = saved(tmp_path, model=first), values(second)
    message = "`model/item_table/embeddings` has the place of `model/user/embeddings`.*rename="
    with pytest.raises(CheckpointError, match=message):
        restore(tmp_path, model=second)
    with pytest.raises(CheckpointError, match="item_table"):
        orbitlite.warm_start(second, path)
    assert values(second) == before
    orbitlite.warm_start(second, path, rename={"user": "user_table", "item": "item_table"})
    assert values(second) == values(first)[::-1]


def test_renamed_tables_of_other_sizes_resume_with_their_slots(keras, tmp_path, caplog):
    first, second = recommender(keras, user=5, item=6), recommender(keras, users=5, items=6)
    optimizers = keras.optimizers.Adam(), keras.optimizers.Adam()
    update(optimizers[0], first)
    saved(tmp_path, model=first, optimizer=optimizers[0])
    restore(tmp_path, model=second, optimizer=optimizers[1])
    assert values(second, optimizers[1]) == values(first, optimizers[0])
    assert "`model/users/embeddings` from `model/user/embeddings`" in caplog.text


@pytest.mark.parametrize(
    "before, after, resumes",
    [
        ("a b", "a c", True),
        ("dense_1 dense_2", "dense_9 dense_10", True),
        ("block_1 block_2", "block_9 block_10", True),
        ("dense_1 dense_2", "dense_2 dense_1", False),
        ("block_1 block_2", "block_4 block_3", False),
        ("dense_1 dense_2", "a b", False),
    ],
)
def test_equal_layers_match_by_position_if_one_is_renamed_or_all_numbers_shift(
    keras, tmp_path, before, after, resumes
):
    first, second = stack(keras, *before.split()), stack(keras, *after.split())
    saved(tmp_path, model=first)
    if resumes:
        restore(tmp_path, model=second)
    else:
        with pytest.raises(CheckpointError, match="fits in more than one way"):
            restore(tmp_path, model=second)
    assert (values(second) == values(first)) == resumes


def test_a_renamed_parent_resumes_unless_another_is_like_it(tmp_path):
    def module(*names):
        outer = tf.Module()
        for name in names:
            setattr(outer, name, {key: tf.Variable(tf.random.normal([2])) for key in "qk"})
        return outer

    saved(tmp_path / "one", model=(first := module("encoder")))
    restore(tmp_path / "one", model=(second := module("backbone")))
    assert values(second) == values(first)
    saved(tmp_path / "two", model=module("left", "right"))
    with pytest.raises(CheckpointError, match="fits in more than one way"):
        restore(tmp_path / "two", model=module("query", "document"))


@hypothesis.given(st.data(), st.lists(st.integers(1, 3), min_size=1, max_size=5))
def test_whatever_is_renamed_and_moved_no_weight_gets_anothers_value(data, sizes):
    def described(names, order):
        paths = {f"model/{names[i]}/kernel": sizes[i] for i in order}
        return {
            path: VariableRecord(f"model/{place}", path, "float32", [size])
            for place, (path, size) in enumerate(paths.items())
        }

    old = [*"abcde"[: len(sizes)]]
    new = [name + data.draw(st.sampled_from(["", "_new"])) for name in old]
    order = data.draw(st.permutations(range(len(sizes))))
    match = _matching.match(described(new, order), described(old, sorted(order)))
    assert all(own.replace("_new", "") == theirs for own, theirs in match.pairs.items())
    if old == new or (len({*sizes}) == len(sizes) and order == sorted(order)):
        assert not match.faults and not match.ambiguous


def test_the_slots_of_one_weight_are_not_restored_to_another_of_equal_shape(keras, tmp_path):
    def state(trained):
        model, optimizer = stack(keras, "a", "b"), keras.optimizers.Adam()
        update(optimizer, model.get_layer(trained))
        return {"model": model, "optimizer": optimizer}

    saved(tmp_path, **state("a"))
    with pytest.raises(CheckpointError, match="`optimizer/model/b/kernel/.*is not in it"):
        restore(tmp_path, **state("b"))


@pytest.mark.parametrize(
    "before, after, message, expected",
    [
        (["mean"], ["average"], "`captured/average` may be the saved `captured/mean`", [2]),
        ([None], [None, None], "`captured/Variable` shares its name", [4, 2]),
        ([None, None], [None], "`captured/Variable` shares its name", [4]),
        ([None], [None, "new"], None, [4, 2]),
    ],
)
def test_a_captured_variable_starts_afresh_only_if_it_is_surely_new(
    tmp_path, before, after, message, expected
):
    def start(names, exact=True):
        variables = [tf.Variable([1.0], False, name=name) for name in names]
        trainer = using(*variables, writes=True)
        trainer.options = dataclasses.replace(trainer.options, exact_resume=exact)
        with CheckpointManager(tmp_path, trainer) as manager:
            manager.restore_or_initialize()
            trainer.train(1)
            manager.save()
        return np.ravel(variables).tolist()

    start(before)
    if message:
        with pytest.raises(CheckpointError, match=f"{message}.*a `name` of its own"):
            start(after)
    assert start(after, exact=not message) == expected
