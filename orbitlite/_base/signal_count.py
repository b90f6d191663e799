"""Counts the SIGTERMs and Ctrl-Cs that this process has deferred until it has saved.

A terminal or a scheduler signals the whole process group, so each of those may have ended the
worker processes of a data loader. The input compares two counts to tell that from a real error.
"""

import threading

_changed = threading.Condition()
_count = 0


def increment() -> None:
    """Records one deferred SIGTERM or Ctrl-C."""
    global _count
    with _changed:
        _count += 1
        _changed.notify_all()


def current() -> int:
    """Returns how many signals this process has deferred so far."""
    return _count


def rises_above(count: int, timeout: float = 0.2) -> bool:
    """Whether a signal has come since `current` returned `count`, or comes within `timeout`.

    The wait is for one that has reached another process of the group first.
    """
    with _changed:
        return _changed.wait_for(lambda: _count > count, timeout)
