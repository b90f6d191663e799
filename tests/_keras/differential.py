"""Compares `orbitlite.fit` with `model.fit` on drawn programs.

`python -m tests._keras.differential 500` is the long run. A second number is its first seed.
"""

import gc
import itertools
import sys
import tempfile
import traceback
import warnings

import numpy as np
from absl import logging

import orbitlite
from tests._keras.models import masked_losses_as_in_keras
from tests._keras.programs import Program, draw

_TOLERANCE = 2e-4


class KerasFails(Exception):
    """`model.fit` cannot run the program, so there is nothing to compare with."""


def compare(choices):
    """Raises AssertionError at the first difference that `docs/keras.md` does not list."""
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        program = Program(choices, first)
        try:
            expected = program.run(lambda model, **arguments: model.fit(**arguments))
        except Exception as error:
            raise KerasFails(repr(error)[:200]) from error
        with masked_losses_as_in_keras(program.task == "ignored"):
            found = Program(choices, second).run(orbitlite.fit)
    _assert_close(*(_but_for_listed_differences(each, program) for each in (found, expected)), "")


def _but_for_listed_differences(result, program):
    calls = result["calls"]
    # Where data of unknown length ends, a batch may begin that does not exist.
    following = [name for name, *_ in calls[1:]] + [None]
    calls = [
        call
        for call, after in zip(calls, following, strict=True)
        if "batch_begin" not in call[0] or after == call[0].replace("begin", "end")
    ]
    if program.is_keras_3 and program.compile == "fused":
        # Keras 3 numbers a short last execution as a full one, and ModelCheckpoint goes by that.
        calls = [(name, None if "batch_end" in name else i, logs) for name, i, logs in calls]
        result["files"] = result["files"] if program.callback != "checkpoint" else []
    if program.is_keras_3 and program.has_two_outputs and program.compile != "eager":
        # In a graph, Keras 3 weighs each output's own loss by batches and not by examples.
        for logs in [*result["histories"], *(logs for *_, logs in calls)]:
            logs.update({name: 0 for name in logs if name.endswith(("main_loss", "side_loss"))})
    return {**result, "calls": calls}


def _assert_close(found, expected, path):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), f"{path}: {[*found]} for {[*expected]}"
        for key in expected:
            _assert_close(found[key], expected[key], f"{path}/{key}")
    elif isinstance(expected, list | tuple):
        for index, pair in enumerate(zip(found, expected, strict=False)):
            _assert_close(*pair, f"{path}/{index}")
        assert len(found) == len(expected), f"{path}: {found} for {expected}"
    elif expected is None or isinstance(expected, str):
        assert found == expected, f"{path}: {found} for {expected}"
    else:
        np.testing.assert_allclose(found, expected, _TOLERANCE, _TOLERANCE, err_msg=path)


def main(count, first_seed=0):
    """Compares that many programs, and returns how many differ."""
    warnings.simplefilter("ignore")
    logging.set_verbosity(logging.ERROR)
    same = differing = passed_over = 0
    for seed in itertools.count(first_seed):
        if same + differing == count:
            break
        try:
            compare(draw(seed))
            same += 1
        except KerasFails as error:
            passed_over += 1
            print(f"Seed {seed} fails in Keras itself: {error}", flush=True)
        except Exception:
            differing += 1
            print(f"Seed {seed} differs: {draw(seed)}\n{traceback.format_exc(-3)}", flush=True)
        gc.freeze()
    print(f"{same} the same, {differing} different. {passed_over} more fail in Keras itself.")
    return differing


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
