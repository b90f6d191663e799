"""Sets that `take` and `skip` cut from one shuffle stay disjoint, also for code other than ours."""

import secrets

import keras
import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite._input.feed import Feed
from orbitlite._placement.placement import placement_of
from tests._input.tfdata.resumes import examples, feed_of

Dataset = tf.data.Dataset
SHUFFLES = {
    "once": lambda: Dataset.range(30).shuffle(30, reshuffle_each_iteration=False),
    "each pass": lambda: Dataset.range(30).shuffle(30),
    "seeded": lambda: Dataset.range(30).shuffle(30, seed=1),
    "mapped": lambda: Dataset.range(30).shuffle(30).map(tf.identity).shuffle(5),
    "drawn seed": lambda: Dataset.range(30).shuffle(30, secrets.randbelow(2**30), False),
    "permuted": lambda: Dataset.from_tensor_slices(np.random.default_rng().permutation(30)),
}


def split(name):
    whole = SHUFFLES[name]()
    return whole.take(20).batch(4), whole.skip(20).take(5).batch(5), whole.skip(25).batch(5)


def plain(dataset):
    return sorted(np.concatenate(list(dataset)).tolist())


@pytest.mark.parametrize("name", SHUFFLES)
@pytest.mark.sampled
def test_the_sets_are_disjoint_and_survive_a_restart(name):
    train, validation, test = split(name)
    feed = feed_of(train)
    seen, held_out = examples(feed, 2), [plain(validation), plain(test)]
    train, validation, test = split(name)
    evaluated = Feed(validation, placement_of(None))
    resumed = feed_of(train, feed.get_state())
    assert [sorted(examples(evaluated)), plain(test)] == held_out
    for epoch in (seen + examples(resumed), examples(resumed)):
        assert sorted(epoch + held_out[0] + held_out[1]) == [*range(30)]


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["once", "each pass", "drawn seed"])
def test_a_job_that_only_evaluates_gets_the_split_of_the_checkpoint(tmp_path, name):
    def new_model():
        return keras.Sequential([keras.Input(()), keras.layers.Embedding(30, 1)])

    train, validation, _ = split(name)
    pairs = train.map(lambda rows: (rows, rows))
    trainer = orbitlite.Trainer(new_model(), keras.optimizers.SGD(), keras.losses.huber, pairs)
    with orbitlite.CheckpointManager(tmp_path, trainer) as manager:
        manager.save()
    own, unrelated = split(name)[1], Dataset.range(40).shuffle(40, 1, False).take(5).batch(5)
    other_run = feed_of((sets := split("seeded"))[0])
    before = plain(unrelated), sorted(examples(other_run))
    reader = orbitlite.CheckpointManager(tmp_path, {"model": new_model()}, read_only=True)
    reader.restore_or_initialize()
    assert plain(own) == plain(validation)
    assert (plain(unrelated), sorted(examples(other_run))) == before
    assert not {*plain(sets[1])} & {*before[1]}


def test_a_test_set_that_was_read_before_training_stays_held_out():
    train, _, test = split("once")
    before = plain(test)
    assert not {*examples(feed_of(train))} & {*before} and plain(test) == before


def test_an_unsaved_run_is_split_too_and_still_gets_new_orders(caplog):
    caplog.set_level("INFO", "absl")
    train, validation, _ = split("each pass")
    feed = Feed(train, placement_of(None))
    first, second = examples(feed), examples(feed)
    assert first != second and {*first} == {*second} and not {*first} & {*plain(validation)}
    assert caplog.text.count("stay disjoint") == 1


@pytest.mark.parametrize("cut", [lambda d: d.take(9), lambda d: d.skip(3).take(9)])
def test_a_subsample_is_drawn_anew_in_each_pass(cut):
    feed = feed_of(cut(Dataset.range(99).shuffle(99)).batch(3))
    assert {*examples(feed)} != {*examples(feed)}
