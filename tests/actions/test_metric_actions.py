import dataclasses
import json
import math
import os

import hypothesis
import pytest
import tensorflow as tf
from hypothesis import strategies as st

from orbitlite import StopTraining
from orbitlite.actions import ConditionalAction, EarlyStopping, JSONPersistedValue, NewBestMetric

histories = st.lists(st.sampled_from([0.0, 1.0, 2.0, 3.0, math.nan]), max_size=12)


def stops_at(make_stopper, values, restart=False):
    stopper = make_stopper()
    for index, value in enumerate(values):
        if restart:
            state, stopper = json.dumps(stopper.get_state(), allow_nan=False), make_stopper()
            stopper.set_state(json.loads(state))
        try:
            stopper({"m": value})
        except StopTraining:
            return index
    return None


@pytest.mark.parametrize(
    "settings, values, index",
    [
        ({"patience": 2}, [1, 2, 2, 3, 1, 3], 5),
        ({"patience": 0}, [1, 2, 2], 2),
        ({"patience": 1, "higher_is_better": False}, [3, 2, 1], None),
        ({"patience": 2, "min_delta": 0.5}, [1, 1.25, 1.5], 2),
        ({"patience": 2, "min_delta": 0.5}, [1, 1.5, 1.75, 2], None),
        ({"patience": 2}, [math.nan, math.inf], 1),
    ],
)
def test_early_stopping_counts_misses_in_a_row(settings, values, index):
    settings = {"higher_is_better": True} | settings
    assert stops_at(lambda: EarlyStopping("m", **settings), values) == index


@hypothesis.given(histories, st.integers(0, 3))
def test_early_stopping_is_unchanged_by_restarts_and_by_a_mirrored_metric(values, patience):
    plain = stops_at(lambda: EarlyStopping("m", True, patience), values)
    mirrored = stops_at(lambda: EarlyStopping(lambda o: -o["m"], False, patience), values, True)
    assert plain == mirrored


@pytest.mark.parametrize("name, value", [("patience", -1), ("patience", 1.5), ("min_delta", -1)])
def test_early_stopping_refuses_bad_settings(name, value):
    with pytest.raises(ValueError, match=f"`{name}` is {value}"):
        EarlyStopping("m", **{name: value})


def test_an_unknown_metric_lists_the_known_ones():
    with pytest.raises(KeyError, match="'acc'.*accuracy"):
        NewBestMetric("acc")({"accuracy": 1.0})


@hypothesis.given(histories)
def test_a_new_best_beats_all_earlier_values(values):
    best = NewBestMetric("m")
    for index, value in enumerate(values):
        expected = not math.isnan(value) and not any(old >= value for old in values[:index])
        assert best.test({"m": value}) == best({"m": tf.constant(value)}) == expected
        state, best = json.dumps(best.get_state(), allow_nan=False), NewBestMetric("m")
        best.set_state(json.loads(state))


def test_the_best_value_survives_in_its_file(tmp_path):
    path = tmp_path / "new" / "best.json"
    NewBestMetric("m", False, path)({"m": 2.0})
    reader = NewBestMetric("m", False, path, write_metric=False)
    reader.set_state({"best_value": 5.0})  # From an older checkpoint.
    assert [reader({"m": 3.0}), reader({"m": 1.0})] == [False, True]
    assert (os.listdir(path.parent), path.read_text()) == (["best.json"], "2.0")


def test_an_empty_file_is_a_fresh_start_and_a_damaged_one_an_error(tmp_path):
    path = tmp_path / "value.json"
    path.write_text("")
    assert JSONPersistedValue([1], path).read() == [1]
    path.write_text("{")
    with pytest.raises(ValueError, match="value.json is not JSON"):
        JSONPersistedValue([1], path)


def test_a_conditional_action_finishes_its_list_before_it_stops():
    def stop(_):
        raise StopTraining("enough")

    seen = []
    action = ConditionalAction(lambda output: tf.constant(output["go"]), [stop, seen.append])
    action({"go": False})
    with pytest.raises(StopTraining, match="enough"):
        action({"go": True})
    assert seen == [{"go": True}]


def test_a_dataclass_may_subclass_early_stopping():
    @dataclasses.dataclass
    class OnLoss(EarlyStopping):
        tries: int

        def __post_init__(self):
            super().__init__("loss", patience=self.tries)

    assert OnLoss(5).patience == 5
