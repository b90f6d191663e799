"""The memory that `fit`, `evaluate` and `predict` need beside their arrays, against Keras's own.

Each figure is the peak of a fresh process's anonymous memory during the call, less that before it,
as a multiple of the inputs' size. The pages of a memory map belong to the file, and do not count.
"""

import argparse
import contextlib
import functools
import pathlib
import re
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import forked
from benchmarks.tables import print_table

WIDTH, BATCH_SIZE = 256, 512
_ALL_OPTIONS = {"validation_split": 0.2, "class_weight": {0: 2.0}}
# By name: the function, what holds the inputs, their dtype, and the function's arguments.
CASES: dict[str, tuple[str, str, str, dict[str, Any]]] = {
    "fit, float32": ("fit", "array", "float32", {}),
    "fit, float64, split and weighted": ("fit", "array", "float64", _ALL_OPTIONS),
    "fit, DataFrame": ("fit", "table", "float32", {}),
    "fit, memory map": ("fit", "map", "float32", {}),
    "fit, float64 memory map, split and weighted": ("fit", "map", "float64", _ALL_OPTIONS),
    "evaluate, memory map": ("evaluate", "map", "float32", {}),
    "predict, float32": ("predict", "array", "float32", {}),
    "predict, memory map, outputs as large": ("predict wide", "map", "float32", {}),
}


def anonymous_bytes(pid: int | str = "self") -> int:
    status = pathlib.Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(r"RssAnon:\s+(\d+)", status)[0]) << 10


def inputs(holder: str, dtype: str, rows: int, folder: str) -> Any:
    if holder == "map":
        path = f"{folder}/{rows}.npy"
        np.lib.format.open_memmap(path, "w+", dtype, (rows, WIDTH))[:] = 0.5
        return np.load(path, mmap_mode="r")
    array = np.full((rows, WIDTH), 0.5, dtype)
    if holder == "table":
        import pandas as pd

        return pd.DataFrame(array)
    return array


def run(send: Callable[[Any], None], case: str, is_ours: bool, size: int, folder: str) -> None:
    """Sends the memory in use just before the call, and None after it."""
    import keras

    import orbitlite

    task, holder, dtype, settings = CASES[case]
    name, units = task.split()[0], WIDTH if "wide" in task else 2
    model = keras.Sequential([keras.Input((WIDTH,)), keras.layers.Dense(units, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    call = functools.partial(getattr(orbitlite, name), model) if is_ours else getattr(model, name)
    settings = settings | ({} if is_ours and name == "predict" else {"verbose": 0})
    settings |= {"epochs": 2} if name == "fit" else {}
    # The first, small call loads libraries and starts threads.
    for rows in (2 * BATCH_SIZE, size // WIDTH // np.dtype(dtype).itemsize):
        x = inputs(holder, dtype, rows, folder)
        data = [x] if name == "predict" else [x, np.arange(rows) % 2]
        if rows > 2 * BATCH_SIZE:
            send(anonymous_bytes())
        call(*data, batch_size=BATCH_SIZE, **settings)
    send(None)


def copies(case: str, is_ours: bool, size: int) -> float:
    """Returns the peak of one call, read from outside once a millisecond, over `size`."""
    with (
        tempfile.TemporaryDirectory() as folder,
        forked.job(run, case, is_ours, size, folder) as (worker,),
    ):
        peak = before = worker.receive()
        while True:
            peak = max(peak, anonymous_bytes(worker.process.pid))
            with contextlib.suppress(TimeoutError):
                worker.receive(timeout=0.001)
                return (peak - before) / size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=400, help="the size of the inputs")
    megabytes = parser.parse_args().megabytes
    rows = [
        [case, *(f"{copies(case, is_ours, megabytes * 10**6):.2f}" for is_ours in (True, False))]
        for case in CASES
    ]
    title = f"Peak memory beside {megabytes} MB of inputs, in copies of them"
    print_table(title, ["Call", "orbitlite", "Keras"], rows)


if __name__ == "__main__":
    main()
