"""The profiler runs for the steps that were asked for, and for no others."""

import pytest
import tensorflow as tf

from orbitlite.actions import Profile
from tests.toy_runners import Summer


class Traced(Summer):
    """Leaves the number of each step in the trace."""

    def train_step(self, iterator):
        with tf.profiler.experimental.Trace(f"took_step_{int(self.step) + 1}_"):
            super().train_step(iterator)


def traced_steps(folder):
    (file,) = folder.glob("plugins/profile/*/*.xplane.pb")
    return [step for step in range(30) if f"took_step_{step}_".encode() in file.read_bytes()]


@pytest.mark.parametrize(
    ("steps", "loops"),
    [((6, 8), [5, 1, 2, 2, 5]), ((0, 2), [2, 3, 5, 5]), ((3, 12), [3, 2, 5, 2, 3])],
)
def test_traces_exactly_the_range_and_later_loops_end_where_they_would_have(tmp_path, steps, loops):
    summer = Traced()
    controller = summer.controller(train_actions=[Profile(tmp_path, steps)], steps_per_loop=5)
    controller.train_and_evaluate(15, eval_interval=10)
    assert traced_steps(tmp_path) == list(range(steps[0] + 1, steps[1] + 1))
    assert summer.loops == loops


def test_a_run_that_fails_inside_the_range_still_writes_its_trace(tmp_path):
    controller = Traced(batches=3).controller(train_actions=[Profile(tmp_path, (1, 10))])
    with pytest.raises(tf.errors.OutOfRangeError):
        controller.train(10)
    assert traced_steps(tmp_path)[:2] == [2, 3]


def test_a_run_that_resumes_after_the_range_traces_nothing(tmp_path):
    summer = Traced()
    summer.step.assign(4)
    summer.controller(train_actions=[Profile(tmp_path, (2, 4))]).train(8)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("steps", [5, (3,), (3, 3), (-1, 2), (1.0, 2), "1,2"])
def test_a_bad_range_is_refused(tmp_path, steps):
    with pytest.raises(ValueError, match="`steps` is .*Use a start of 0 or more"):
        Profile(tmp_path, steps)


def test_profile_is_refused_as_an_evaluation_action(tmp_path):
    with pytest.raises(ValueError, match="Put it in the Controller's `train_actions`"):
        Summer().controller(eval_actions=[Profile(tmp_path, (0, 2))]).evaluate()
