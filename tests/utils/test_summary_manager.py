import tensorflow as tf

from orbitlite import utils
from tests.toy_runners import summary_steps


def test_nested_values_go_to_nested_folders(tmp_path):
    manager = utils.SummaryManager(tmp_path, tf.summary.scalar, tf.Variable(7, dtype=tf.int64))
    manager.write_summaries({"a": 1.0, "x": {"a": 2.0, "y": {"b": 3.0}}})
    manager.flush()
    assert summary_steps(tmp_path) == {"a": [7], "x/a": [7], "x/y/b": [7]}
    assert manager.summary_writer("x") is manager.summary_writer("x")


def test_without_a_folder_nothing_is_summarised():
    calls = []
    manager = utils.SummaryManager(None, lambda *args, **_: calls.append(args))
    manager.write_summaries({"a": 1.0})
    manager.flush()
    with manager.summary_writer().as_default():
        assert not tf.summary.scalar("a", 1.0, step=0)
    assert calls == []
