"""A resumed action keeps its best value only if its goal is the same."""

import pytest

from orbitlite import actions


@pytest.mark.parametrize("kind", [actions.EarlyStopping, actions.NewBestMetric])
@pytest.mark.parametrize(
    "goal, keeps", [(("a", True), True), (("b", True), False), (("a", False), False)]
)
def test_an_action_with_another_goal_starts_afresh(caplog, kind, goal, keeps):
    before, after = kind("a", True), kind(*goal)
    before({"a": 5.0})
    after.set_state(before.get_state())
    assert (after.best_value == 5.0) == keeps
    assert ("wanted the highest a" in caplog.text) != keeps


@pytest.mark.parametrize("name, is_best", [("best.json", True), ("other.json", False)])
def test_a_best_value_in_a_file_is_dropped_with_its_metric(tmp_path, name, is_best):
    (tmp_path / "other.json").write_text("0.75")
    before = actions.NewBestMetric("accuracy", filename=str(tmp_path / "best.json"))
    before({"accuracy": 0.95})
    after = actions.NewBestMetric("f1", filename=str(tmp_path / name))
    after.set_state(before.get_state())
    assert after({"f1": 0.5}) == is_best
