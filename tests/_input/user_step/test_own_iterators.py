"""The input of an Orbit program goes on exactly, or the resume stops."""

import contextlib
import shutil

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite._input import _private
from orbitlite.checkpoint import CheckpointError
from tests.accelerators import stand_ins
from tests.toy_runners import EAGER, IN_GRAPH, TRACED

pytestmark = pytest.mark.usefixtures("unseeded")
thorough = pytest.mark.thorough


class Killed(BaseException):
    pass


def rows(start=0, size=2):
    return tf.data.Dataset.range(start, start + 12).batch(size)


def shuffled(size=2, seed=None):
    return tf.data.Dataset.range(12).shuffle(12, seed).batch(size).repeat()


def generated():
    spec = tf.TensorSpec([], tf.int64)
    return (
        tf.data.Dataset.from_generator(lambda: range(12), output_signature=spec).batch(2).repeat()
    )


def from_arrays():
    return orbitlite.data.ArraySource(np.arange(12), 2, shuffle=True, repeat=True).dataset()


class Reader(orbitlite.StandardTrainer):
    """Lists the examples of all its steps in a variable."""

    def __init__(self, data, options=EAGER):
        super().__init__(data, options)
        self.step = orbitlite.utils.create_global_step()
        self.log = tf.Variable(tf.zeros([0], tf.int64), shape=[None])

    def train_step(self, iterator):
        batch = tf.nest.flatten(next(iterator), expand_composites=True)
        self.log.assign(tf.concat([self.log, *batch], 0))
        self.step.assign_add(1)

    @property
    def seen(self):
        return self.log.numpy().tolist()


class Holder(Reader):
    """Has no `train_dataset`, and reads an iterator that it holds."""

    def __init__(self, iterator):
        super().__init__(None)
        self.iterator = iterator

    @tf.function
    def train(self, num_steps):
        for _ in tf.range(num_steps):
            self.train_step(self.iterator)


@contextlib.contextmanager
def controlling(trainer, folder, state=(), kill_at=None, fork_at=None, **options):
    """Yields a Controller that saves each step. After step `fork_at`, copies the folder."""

    def act(_):
        if trainer.step - 1 == fork_at:
            shutil.copytree(folder, folder.with_name("fork"))
        if trainer.step - 1 == kill_at:
            raise Killed

    state = {"step": trainer.step, "log": trainer.log, **dict(state)}
    options |= {"step_counter": trainer.step, "every_steps": 1, "background": False}
    with orbitlite.CheckpointManager(folder, state, **options) as manager:
        settings = {"steps_per_loop": 1, "train_actions": [act], "reporters": []}
        with contextlib.suppress(Killed):
            yield orbitlite.Controller(
                global_step=trainer.step, trainer=trainer, checkpoint_manager=manager, **settings
            )


def run(trainer, folder, steps, **options):
    with controlling(trainer, folder, **options) as controller:
        controller.train(steps)
    return trainer.seen


def as_train_dataset(data):
    return Reader(data, TRACED), {}


def as_iterator(data):
    return Reader(iter(data), IN_GRAPH), {}


def in_state(data):
    return Holder(iterator := iter(data)), {"data": iterator}


def in_both(data):
    return Reader(iterator := iter(data)), {"data": iterator}


def held(data):
    return Holder(iter(data)), {}


@pytest.mark.parametrize(
    ("door", "data"),
    [
        (as_iterator, shuffled),
        pytest.param(in_state, generated, marks=thorough),
        (held, lambda: shuffled(seed=1)),
        pytest.param(in_both, from_arrays, marks=thorough),
        pytest.param(in_both, shuffled, marks=thorough),
        pytest.param(held, shuffled, marks=thorough),
        pytest.param(as_train_dataset, shuffled, marks=thorough),
        pytest.param(as_train_dataset, generated, marks=thorough),
    ],
)
def test_unseeded_input_resumes_as_if_unbroken(door, data, tmp_path):
    trainer, state = door(data())
    whole = run(trainer, tmp_path / "whole", 12, state=state, fork_at=4)
    trainer, state = door(data())
    assert run(trainer, tmp_path / "fork", 12, state=state) == whole
    assert sorted(whole[:12]) == sorted(whole[12:]) == [*range(12)]


@pytest.mark.parametrize("door", [as_train_dataset, pytest.param(as_iterator, marks=thorough)])
def test_another_batch_size_keeps_the_place(door, tmp_path):
    run(door(shuffled(2))[0], tmp_path, 9, kill_at=2)
    assert sorted(run(door(shuffled(4))[0], tmp_path, 4)) == [*range(12)]


@pytest.mark.parametrize("door", [pytest.param(as_train_dataset, marks=thorough), in_state])
def test_other_data_stops_an_unfinished_run_and_follows_a_finished_one(door, tmp_path):
    def start(first_row, steps, **options):
        trainer, state = door(rows(first_row))
        return run(trainer, tmp_path, steps, state=state, **options)

    start(0, 6, kill_at=1)
    with pytest.raises(CheckpointError, match="has changed.*`restart_input=True`"):
        start(100, 6)
    assert start(100, 2, restart_input=True) == [0, 1, 100, 101]
    assert start(200, 3) == [0, 1, 100, 101, 200, 201]


@pytest.mark.sampled
@pytest.mark.parametrize("kill_at", [1, 2, 3])
@pytest.mark.parametrize("is_same", [False, True])
def test_a_script_that_swaps_its_data_resumes_in_the_right_part(kill_at, is_same, tmp_path):
    def script(folder, **options):
        first = tf.data.Dataset.range(12).shuffle(12, seed=1).batch(2)
        with controlling(trainer := Reader(first), tmp_path / folder, **options) as controller:
            controller.train(2)
            trainer.train_dataset = first if is_same else rows(100)
            controller.train(5)
        return trainer.seen

    script("resumed", kill_at=kill_at)
    assert script("resumed") == script("whole")


@pytest.mark.parametrize("first", [None, rows])
def test_a_hook_that_sets_the_data_resumes_in_it(first, tmp_path):
    class Staged(Reader):
        is_late = False

        def train_loop_begin(self):
            if not self.is_late and (self.step >= 1 or first is None):
                self.is_late, self.train_dataset = True, rows(100)

    run(Staged(first and first()), tmp_path / "resumed", 5, kill_at=3)
    resumed, whole = (run(Staged(first and first()), tmp_path / f, 5) for f in ("resumed", "whole"))
    assert resumed == whole


def _distributed_iterator():
    strategy = tf.distribute.OneDeviceStrategy("CPU:0")
    return Reader(iter(strategy.experimental_distribute_dataset(rows())))


def _trained_before():
    (trainer := Reader(rows())).train(1)
    return trainer


def _read_before():
    next(iterator := iter(shuffled()))
    return Reader(iterator)


class _MakesItsIterator(Reader):
    def __init__(self):
        super().__init__(None)

    def train(self, num_steps):
        self.iterator = vars(self).get("iterator") or iter(rows())
        self.train_step(self.iterator)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (_distributed_iterator, "it is a DistributedIterator"),
        (_trained_before, "began before there was a checkpoint manager"),
        (_read_before, "in use before there was a checkpoint manager"),
        (_MakesItsIterator, "made its iterator `trainer/iterator` while it trained"),
    ],
)
def test_a_position_that_is_lost_stops_only_the_resume(make, cause, tmp_path):
    run(make(), tmp_path, 5, kill_at=2)
    with pytest.raises(CheckpointError, match=f"{cause}.*`restart_input=True`"):
        run(trainer := make(), tmp_path, 5)
    assert trainer.step == 2
    assert len(run(make(), tmp_path, 3, restart_input=True)) == 6


def test_a_dataset_for_tpus_has_no_position_within_a_pass():
    data = Reader(stand_ins.tpu().experimental_distribute_dataset(rows())).checkpointed_input()
    position = data.current_position()
    assert data.mismatch_with(position) is None
    position["inputs"][0]["is_begun"] = True
    assert "DistributedDataset, whose position cannot" in data.mismatch_with(position).cause


def test_under_tensorflows_manager_the_data_starts_again(tmp_path):
    def start(steps):
        trainer = Reader(rows())
        checkpoint = tf.train.Checkpoint(step=trainer.step, log=trainer.log)
        manager = tf.train.CheckpointManager(
            checkpoint, tmp_path, 1, step_counter=trainer.step, checkpoint_interval=1
        )
        settings = {"steps_per_loop": 1, "checkpoint_manager": manager, "reporters": []}
        orbitlite.Controller(global_step=trainer.step, trainer=trainer, **settings).train(steps)
        return trainer.seen

    assert (start(1), start(2)) == ([0, 1], [0, 1, 0, 1])


def test_a_seeded_iterator_still_goes_into_tensorflows_checkpoint(tmp_path):
    run(Reader(iterator := iter(shuffled())), tmp_path / "run", 1)
    path = (checkpoint := tf.train.Checkpoint(data=iterator)).write(tmp_path / "own")
    following = [next(iterator) for _ in range(3)]
    checkpoint.read(path)
    np.testing.assert_array_equal([next(iterator) for _ in range(3)], following)


def test_an_iterator_that_an_earlier_release_saved_goes_on(tmp_path):
    class Earlier:
        def get_state(self):
            return tf.raw_ops.SerializeIterator(resource_handle=iterator._iterator_resource)

        def set_state(self, state):
            raise NotImplementedError

    next(iterator := iter(shuffled()))
    with orbitlite.CheckpointManager(tmp_path, {"data": Earlier()}) as manager:
        manager.save()
    for _ in range(2):
        with orbitlite.CheckpointManager(tmp_path, {"data": (own := iter(shuffled()))}) as manager:
            manager.restore_or_initialize()
            np.testing.assert_array_equal(next(own), next(iterator))
            manager.save()


def test_tensorflow_tells_whether_an_iterator_has_been_read(tmp_path):
    read, restored = iter(rows().prefetch(2)), iter(rows().prefetch(2))
    assert _private.is_unread(read)
    next(read)
    tf.train.Checkpoint(data=restored).read(tf.train.Checkpoint(data=read).write(tmp_path / "c"))
    assert not _private.is_unread(read) and not _private.is_unread(restored)
