import pytest

from tests._engine.memory.test_budget import a_mib_a_row

__all__ = ["a_mib_a_row"]


@pytest.fixture
def one(strategy_of):
    return strategy_of(1)
