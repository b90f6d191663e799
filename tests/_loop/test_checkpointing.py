"""What the Controller reports of its saves."""

import orbitlite
from orbitlite.reporting import LogLines
from tests.toy_runners import Summer


class Constant(orbitlite.AbstractEvaluator):
    def evaluate(self, num_steps):
        return {"loss": 1.0}


def test_the_last_checkpoint_of_a_run_is_printed_once(tmp_path, capsys):
    summer = Summer()
    settings = {"step_counter": summer.step, "every_steps": 2, "background": False}
    with orbitlite.CheckpointManager(tmp_path, {"total": summer.total}, **settings) as manager:
        settings = {"evaluator": Constant(), "reporters": [LogLines()], "steps_per_loop": 2}
        summer.controller(checkpoint_manager=manager, **settings).train_and_evaluate(4)
    lines = [line for line in capsys.readouterr().out.splitlines() if "saved to" in line]
    assert [line.rpartition("/")[2] for line in lines] == ["ckpt-2", "ckpt-4"]
