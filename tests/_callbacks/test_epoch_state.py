"""The epoch state that `fit`, `Resume` and `KerasCallbacks` share."""

import json

import hypothesis
from hypothesis import strategies as st

from orbitlite._callbacks.epoch_state import EpochState

counts, logs = st.integers(0, 3), st.dictionaries(st.just("loss"), st.floats(0, 1))
states = st.builds(
    EpochState,
    epoch=counts,
    batch=counts,
    has_stopped=st.booleans(),
    logs=logs,
    has_begun=st.booleans(),
    open_batches=st.builds(range, counts, counts),
    owes_validation=st.booleans(),
    ending=st.none() | st.fixed_dictionaries({"logs": logs, "done": st.just(["History/0"])}),
    passes=counts,
    last_length=st.none() | st.integers(1, 3),
    step=counts,
)


@hypothesis.given(states, states)
def test_restoring_replaces_any_position_and_the_epoch_begins_again(saved, restored):
    restored.set_state(json.loads(json.dumps(saved.get_state())))
    assert vars(restored) == vars(saved) | {"has_begun": False}
