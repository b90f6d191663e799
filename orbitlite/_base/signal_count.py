"""Counts the SIGTERMs and Ctrl-Cs that this process has deferred in order to save a checkpoint.

A terminal or a scheduler signals the whole process group, which may kill a data loader's worker
processes. Input code compares the count before and after, to tell such a kill from a real error.
"""

import threading

_changed = threading.Condition()
_count = 0


def increment() -> None:
    global _count
    with _changed:
        _count += 1
        _changed.notify_all()


def current() -> int:
    return _count


def rises_above(count: int, timeout: float = 0.2) -> bool:
    """Waits up to `timeout` seconds for the count of SIGTERMs and Ctrl-Cs to exceed `count`."""
    with _changed:  # The signal may have reached another process of the group first.
        return _changed.wait_for(lambda: _count > count, timeout)
