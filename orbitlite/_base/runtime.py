"""Uses TensorFlow's runtime sparingly: graphs that trace fast, and memory given back early."""

import ctypes
import functools
import gc
import mmap
import pathlib
import sys
import threading
from collections.abc import Callable

import tensorflow as tf


def graph_function(
    function: Callable[..., object], *, jit_compile: bool = False
) -> tf.types.experimental.PolymorphicFunction:
    """Returns a `tf.function` without AutoGraph, which is slow to trace and not needed here.

    TensorFlow counts traces by code object, and would warn of retracing once a few Trainers exist.
    So `function` is wrapped in a `functools.partial`, which has no code object.
    """
    return tf.function(
        functools.partial(function), autograph=False, jit_compile=jit_compile or None
    )


def release_freed_memory() -> None:
    """Makes glibc return its free pages to the system, without changing its settings.

    Tracing and compiling leave 100 MiB or more behind, in pools that other threads never draw on.
    """
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def resident_bytes() -> int:
    """Returns this process's resident memory after freeing garbage, or 0 on all but Linux."""
    if sys.platform != "linux":
        return 0
    gc.collect()
    release_freed_memory()
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def free_iterators(held: list[tf.data.Iterator]) -> None:
    """Frees the iterators of a finished epoch by emptying `held`, their last reference.

    Freeing one waits for its tf.data autotuning thread, which often misses the signal to wake, and
    then sleeps on for up to as long as the iterator has lived, or a minute.

    If there is only one iterator, it is exhausted, so another thread frees it. Of several, some may
    still read ahead or lock a cache's file, so they are freed here, before the next epoch is read.
    """
    if len(held) == 1:
        threading.Thread(target=held.clear, name="orbitlite-free-iterator").start()
    else:
        held.clear()
