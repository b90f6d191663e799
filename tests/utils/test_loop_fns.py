import pytest
import tensorflow as tf

from orbitlite import utils
from tests.toy_runners import summary_steps


@pytest.mark.parametrize("steps, total", [(0, 0), (2, 3), (9, 6), (-1, 6)])
def test_a_python_loop_stops_at_its_count_or_at_the_end_of_the_data(steps, total):
    numbers = iter(tf.data.Dataset.range(1, 4))
    assert utils.create_loop_fn(next)(numbers, steps, 0, lambda a, b: a + b) == total


def test_in_graph_loops_refuse_a_python_count():
    with pytest.raises(ValueError, match="Pass a tensor"):
        utils.create_tf_while_loop_fn(next)(None, 2)
    with pytest.raises(ValueError, match="Pass a tensor"):
        utils.create_tf_while_loop_fn_with_state(next)(None, 2, 0, max)


def test_an_in_graph_loops_nested_state_may_grow():
    def reduce_fn(state, batch):
        return {"seen": tf.concat([state["seen"], batch], 0), "count": state["count"] + 1}

    loop_fn = tf.function(utils.create_tf_while_loop_fn_with_state(next))
    start = {"seen": tf.zeros([0], tf.int64), "count": 0}
    state = loop_fn(iter(tf.data.Dataset.range(9).batch(2)), tf.constant(2), start, reduce_fn)
    assert (state["seen"].numpy().tolist(), state["count"]) == ([0, 1, 2, 3], 2)


def test_optional_summaries_decorate_the_method_of_each_instance(tmp_path):
    class Counter:
        def __init__(self):
            self.count = utils.create_global_step()

        @utils.OptionalSummariesFunction
        def bump(self):
            tf.summary.scalar("bump", 1.0, step=self.count.assign_add(1))

    first, second = Counter(), Counter()
    with tf.summary.create_file_writer(str(tmp_path)).as_default():
        first.bump.without_summaries()
        first.bump.with_summaries()
        second.bump.without_summaries()
    assert (first.count, second.count) == (2, 1)
    assert summary_steps(tmp_path) == {"bump": [2]}
