"""Waiting for the workers of parameter servers, with a fake coordinator."""

from unittest import mock

import pytest

from orbitlite._placement import placement


def test_joining_scheduled_steps_waits_until_they_are_done():
    scheduler = mock.Mock(**{"done.side_effect": [False, False, True]})
    placement.join_scheduled(scheduler)
    assert scheduler.done.call_count == 3


def test_joining_scheduled_steps_times_out_on_lost_workers(monkeypatch):
    monkeypatch.setattr(placement, "_JOIN_TIMEOUT_SECS", 0.01)
    with pytest.raises(TimeoutError, match="in 0.01 s. Check that they are running"):
        placement.join_scheduled(mock.Mock(**{"done.return_value": False}))
