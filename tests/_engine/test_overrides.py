"""A model's override of `predict` reaches orbitlite from several threads at once."""

import concurrent.futures
import functools
import threading

import pytest

from orbitlite._engine import overrides


@pytest.mark.parametrize("share_a_model", [False, True])
def test_overlapping_calls_each_reach_their_replacement_and_restore_keras(keras, share_a_model):
    class Waiting(keras.Model):
        def predict(self, inside, go_on):
            inside.set()
            assert go_on.wait(30)
            return super().predict()

    def start(model, label):
        inside, go_on = threading.Event(), threading.Event()
        ours = functools.partial(lambda _: label)
        result = threads.submit(overrides.call_around, model, "predict", ours, inside, go_on)
        assert inside.wait(30)
        return go_on, result

    stock, model = keras.Model.predict, Waiting()
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        calls = [start(model, 0), start(model if share_a_model else Waiting(), 1)]
        for label, (go_on, result) in enumerate(calls):  # The first to begin is the first to end.
            go_on.set()
            assert result.result() == label
    assert keras.Model.predict is stock
