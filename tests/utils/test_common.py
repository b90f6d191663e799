import functools

import numpy as np
import pytest
import tensorflow as tf

from orbitlite import utils


@pytest.fixture(scope="module")
def mirrored():
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def test_the_global_step_advances_once_when_every_replica_adds(mirrored):
    step = utils.create_global_step()
    assert (step.name, step.dtype, step.shape, step.trainable) == ("global_step:0", "int64", [], 0)
    with mirrored.scope():
        step = utils.create_global_step()
    mirrored.run(lambda: step.assign_add(1))
    assert utils.get_value(step) == 1


def make(start, *, scale=1, input_context=None):
    replicas = input_context.num_replicas_in_sync if input_context else 0
    return tf.data.Dataset.from_tensors([start * scale, replicas]).repeat()


@functools.wraps(make)
def decorated(*args, **kwargs):
    return make(*args, **kwargs)


@functools.wraps(make)
def narrowed(start, scale):
    return make(start, scale=scale)


class Maker:
    def __call__(self, start, scale, input_context):
        return make(start, scale=scale, input_context=input_context)


@pytest.mark.parametrize(
    "fn, replicas",
    [
        (make, 2),
        (decorated, 2),
        (functools.partial(make, scale=7), 2),
        (functools.partial(decorated, scale=7), 2),
        (Maker(), 2),
        (Maker().__call__, 2),
        (narrowed, 0),
        (lambda *args, **kwargs: make(*args, **kwargs), 0),
    ],
)
def test_a_callable_gets_the_input_context_if_it_names_it(mirrored, fn, replicas):
    batch = next(iter(utils.make_distributed_dataset(mirrored, fn, 3, scale=2)))
    assert batch.values[0].numpy().tolist() == [6, replicas]


def test_a_dataset_is_split_by_the_current_strategy(mirrored):
    with mirrored.scope():
        data = utils.make_distributed_dataset(None, tf.data.Dataset.range(4).batch(4))
    assert [part.numpy().tolist() for part in next(iter(data)).values] == [[0, 1], [2, 3]]


@pytest.mark.parametrize("source", [tf.data.Dataset.range(4).batch(2), lambda: make(1)])
def test_input_options_go_to_the_strategy(mirrored, source):
    options = tf.distribute.InputOptions(experimental_fetch_to_device=False)
    data = utils.make_distributed_dataset(mirrored, source, input_options=options)
    assert {part.device[-5:] for part in next(iter(data)).values} == {"CPU:0"}


def test_make_distributed_dataset_refuses_other_types():
    with pytest.raises(ValueError, match="of type list"):
        utils.make_distributed_dataset(None, [1, 2])


def test_get_value_converts_tensors_and_variables_only(keras):
    kernel = keras.layers.Layer().add_weight(name="w", shape=(2,), initializer="ones")
    for value in (tf.ones(2), tf.Variable([1.0, 1.0]), kernel):
        assert type(utils.get_value(value)) is np.ndarray
        assert utils.get_value(value).tolist() == [1, 1]
    for other in ("text", None, [tf.ones(2)], np.ones(2)):
        assert utils.get_value(other) is other
