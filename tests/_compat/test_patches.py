"""A patch either takes effect and is undone, or raises."""

import contextlib
import time
import types
from concurrent import futures

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orbitlite._compat.patches import PerThread, patched, swap_class


class Target:
    shared = "the class's"

    def __init__(self):
        self.own = "the instance's"

    @property
    def computed(self):
        return "a property's"


@pytest.mark.parametrize("name", ["renamed", "computed"])
def test_patching_a_missing_name_or_a_property_raises_and_changes_nothing(name):
    target = Target()
    with pytest.raises(AttributeError, match=f"`{name}` of a Target.*pip check"):
        patched(target, own=1, **{name: 2}).__enter__()
    assert vars(target) == vars(Target())


@given(st.permutations(range(4)))
def test_patches_may_end_in_any_order(order):
    target = Target()
    stacks = {value: contextlib.ExitStack() for value in range(4)}
    for value, stack in stacks.items():
        stack.enter_context(patched(target, own=value, shared=value))
    for value in order:
        assert target.own == target.shared == max(stacks)
        stacks.pop(value).close()
    assert vars(target) == vars(Target())


def test_patches_from_many_threads_leave_the_original_value():
    target = Target()

    def patch(value):
        for _ in range(200):
            with patched(target, own=value, shared=value):
                time.sleep(0)

    with futures.ThreadPoolExecutor(8) as threads:
        list(threads.map(patch, range(8)))
    assert vars(target) == vars(Target())


def test_swapping_back_restores_the_class_and_the_attributes():
    class Other:
        pass

    target = Target()
    swap_back = swap_class(target, Other, {"own": "another's"})
    assert (type(target), target.own) == (Other, "another's")
    swap_back()
    assert (type(target), vars(target)) == (Target, vars(Target()))


def test_an_error_inside_ends_the_patch():
    target = types.SimpleNamespace(value=1)
    with pytest.raises(KeyError), patched(target, value=2):
        raise KeyError
    assert target.value == 1


def test_each_thread_has_its_own_value_and_gets_the_former_one_back():
    flag = PerThread("first")
    with flag.set_to("outer"), futures.ThreadPoolExecutor(1) as thread:
        with flag.set_to("inner"):
            assert (flag.value, thread.submit(lambda: flag.value).result()) == ("inner", "first")
        assert flag.value == "outer"
    assert flag.value == "first"
