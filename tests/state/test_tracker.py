import collections
import copy
import json
import pathlib
import pickle
import threading

import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from orbitlite import state


class Item:
    """Equal to its twins, so that a test can tell identity from equality."""

    def __init__(self, number=0):
        self.number = number

    def __eq__(self, other):
        return isinstance(other, Item) and other.number == self.number

    def __hash__(self):
        return self.number

    def __repr__(self):
        return f"Item({self.number})"


def is_item(value):
    return isinstance(value, Item | tf.Variable)


class Owner(tf.Module):
    def __init__(self):
        vars(self)["tracker"] = state.Tracker({"items": (is_item, [])})
        super().__init__()

    @property
    def items(self):
        return self.tracker.config["items"][1]

    def __setattr__(self, name, value):
        if name.startswith("_"):
            return super().__setattr__(name, value)
        old = vars(self).get(name)
        super().__setattr__(name, self.tracker.track(value))
        self.tracker.untrack(old)

    def __delattr__(self, name):
        self.tracker.untrack(vars(self)[name])
        super().__delattr__(name)


def ids(values):
    return [id(value) for value in values]


def reachable_ids(value, seen=None):
    seen = set() if seen is None else seen
    if isinstance(value, Item):
        return {id(value)}
    if id(value) in seen or not isinstance(value, list | dict | set | tuple):
        return set()
    seen.add(id(value))
    items = value.values() if isinstance(value, dict) else value
    return set().union(*(reachable_ids(item, seen) for item in items))


LIST_EDITS = [
    "c.append(a)", "c.extend(iter([a, b]))", "c.insert(i, a)", "c[i] = a", "c[i:j] = [a, b]",
    "c[::2] = [a, b]", "c += (a, b)", "c += c", "c *= i", "c.pop()", "c.pop(i)", "c.remove(x)",
    "del c[i]", "del c[i:j]", "del c[::2]", "c.clear()", "c.reverse()",
]  # fmt: skip
DICT_EDITS = [
    "c[i] = a", "c[i]", "c.update({i: a, j: b})", "c.update([(i, a), (i, b)], k=x)",
    "c.update(values=a)", "c |= {i: a}", "c |= [(i, a)]", "c.setdefault(i, a)", "c.setdefault(j)",
    "c.pop(i)", "c.pop(i, x)", "c.popitem()", "del c[i]", "c.clear()", "c.move_to_end(i)",
    "c.popitem(last=False)",
]  # fmt: skip
POP_AND_PUT_BACK = "c and c.add(c.pop())"  # Two equal sets need not pop the same member.
SET_EDITS = [
    "c.add(x)", "c.add((x, y))", "c.update([x], iter([y]))", "c |= {x, y}", "c -= {x}", "c -= c",
    "c &= {x, y}", "c ^= {x, y}", "c |= [x]", "c.discard(x)", "c.remove(x)", "c.clear()",
    "c.difference_update([x], [y])", "c.intersection_update([x, y])",
    "c.symmetric_difference_update(iter([x, y, x]))", POP_AND_PUT_BACK,
]  # fmt: skip
POOL = [Item(number % 4) for number in range(6)]
items = st.sampled_from(POOL)
values = st.recursive(
    items | st.none(),
    lambda inner: st.one_of(
        st.lists(inner, max_size=2),
        st.tuples(inner, inner),
        st.dictionaries(st.integers(0, 1), inner),
        st.sets(items, max_size=2),
    ),
    max_leaves=3,
)


def containers_in(plain, tracked):
    """Pairs up the mutable containers of two equal structures."""
    found = [(plain, tracked)] if isinstance(plain, list | dict | set) else []
    if isinstance(plain, list | dict | tuple):
        for key in plain if isinstance(plain, dict) else range(len(plain)):
            found += containers_in(plain[key], tracked[key])
    return found


def outcome(edit, container, arguments):
    try:
        exec(edit, {"c": container, **arguments})
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        return type(error)


def rebuilt(value):
    """Copies the containers, but not the items."""
    return copy.deepcopy(value, {id(item): item for item in POOL})


@settings(max_examples=60)
@given(data=st.data())
def test_random_mutations_match_plain_containers(data):
    plain = ([POOL[0]], {0: POOL[1]}, {POOL[2]}, collections.OrderedDict(a=POOL[0]))
    plain += (collections.defaultdict(list),)
    owner = Owner()
    owner.root = rebuilt(plain)
    pairs = []
    for _ in range(25):
        # Containers that were taken out stay in the draw: changing them must track nothing.
        known = {id(p) for p, _ in pairs}
        pairs += [pair for pair in containers_in(plain, owner.root) if id(pair[0]) not in known]
        model, tracked = pairs[data.draw(st.integers(0, len(pairs) - 1))]
        kind = {list: LIST_EDITS, set: SET_EDITS}.get(type(model), DICT_EDITS)
        edit = data.draw(st.sampled_from(kind))
        index = st.integers(-1, 2)
        arguments = data.draw(
            st.fixed_dictionaries(
                {"a": values, "b": values, "x": items, "y": items, "i": index, "j": index}
            )
        )
        before = ids(owner.items)

        assert outcome(edit, tracked, rebuilt(arguments)) == outcome(edit, model, arguments)

        after = ids(owner.items)
        assert tracked == model
        assert sorted(after) == sorted(reachable_ids(owner.root))
        assert owner.tracker.stored_ids == {"items": set(after)}
        survivors = [i for i in before if i in after]
        if edit != POP_AND_PUT_BACK:
            assert after[: len(survivors)] == survivors
    del owner.root
    assert owner.items == []


def test_a_value_goes_once_into_the_first_store_that_accepts_it():
    even, rest = [], []
    tracker = state.Tracker(
        {"even": (lambda x: is_item(x) and x.number % 2 == 0, even), "rest": (is_item, rest)}
    )
    tracker.track([POOL[0], POOL[1], POOL[0], "text", POOL[4]])
    assert (ids(even), ids(rest)) == (ids([POOL[0], POOL[4]]), ids([POOL[1]]))


def test_a_value_in_two_attributes_stays_until_both_go():
    owner = Owner()
    owner.a, owner.b = POOL[0], (POOL[0], [POOL[1]])
    owner.a = None
    assert ids(owner.items) == ids(POOL[:2])
    del owner.b
    assert owner.items == []


def test_add_to_store_and_prefilled_stores_are_tracked():
    store = [POOL[0]]
    tracker = state.Tracker({"items": (is_item, store)})
    tracker.track(POOL[0])
    tracker.add_to_store("items", "anything")
    assert store == [POOL[0], "anything"]
    tracker.untrack("anything")
    assert store == [POOL[0]]
    with pytest.raises(ValueError, match="no store 'itmes'"):
        tracker.add_to_store("itmes", 1)


@pytest.mark.parametrize(
    ("start", "edit"),
    [
        ([POOL[0]], "c.extend([1, x])"),
        ([POOL[0]], "c[:] = [[x]]"),
        ({0: POOL[0]}, "c.update({0: 1, 1: (x,)})"),
        ({POOL[0]}, "c ^= {x, old}"),
    ],
)
def test_a_locked_tracker_refuses_new_values_and_changes_nothing(start, edit):
    owner = Owner()
    owner.held = start
    owner.tracker.lock("Built already.")
    names = {"c": owner.held, "x": POOL[1], "old": POOL[0]}
    with pytest.raises(ValueError, match="^Built already.$"):
        exec(edit, names)
    with pytest.raises(ValueError, match="^Built already.$"):
        owner.tracker.add_to_store("items", POOL[1])
    owner.alias = [POOL[0], 3]
    assert (owner.held, owner.items, owner.tracker.locked) == (start, [POOL[0]], True)
    owner.tracker.unlock()
    exec(edit, names)
    assert owner.items == POOL[:2]


def test_do_not_track_scopes_nest_and_hold_for_one_thread():
    owner, seen = Owner(), []
    owner.held = []

    @state.no_automatic_dependency_tracking
    def add():
        with state.DotNotTrackScope():
            owner.plain = [POOL[0]]
        owner.held.append(POOL[1])
        thread = threading.Thread(target=lambda: seen.append(state.is_tracking_enabled()))
        thread.start()
        thread.join(10)
        seen.append(state.is_tracking_enabled())
        raise KeyError

    with pytest.raises(KeyError):
        add()
    assert (owner.items, seen, state.is_tracking_enabled()) == ([], [True, False], True)
    owner.other = POOL[1]
    owner.held.clear()
    assert owner.items == [POOL[1]]


def test_tuples_ordered_dicts_and_default_dicts_keep_their_behaviour():
    point = collections.namedtuple("Point", "x y")
    tracker = Owner().tracker
    named, ordered, default, counter = tracker.track(
        [
            point([], POOL[0]),
            collections.OrderedDict(b=1, a=2),
            collections.defaultdict(list),
            collections.Counter(a=POOL[3]),
        ]
    )
    named.x.append(POOL[1])
    default["new"].append(POOL[2])
    ordered.move_to_end("b")
    assert (type(named), list(ordered), type(counter)) == (point, ["a", "b"], collections.Counter)
    assert ordered != collections.OrderedDict(b=1, a=2)
    for twin in (default.copy(), copy.deepcopy(default), default | {}, {} | default):
        assert (twin, twin.default_factory) == (default, list)
    assert tracker.config["items"][1] == [POOL[0], POOL[3], POOL[1], POOL[2]]


def test_cycles_are_tracked_copied_and_released():
    loop = [POOL[0]]
    loop.append({"back": loop})
    owner = Owner()
    owner.loop = loop
    owner.loop.append(owner.loop)
    assert owner.loop[1]["back"] is owner.loop
    twin = pickle.loads(pickle.dumps(owner.loop))
    assert twin[2] is twin
    del owner.loop
    assert owner.items == []


def test_a_container_made_with_a_tracker_belongs_to_where_it_is_put():
    owner = Owner()
    held = state.TrackedList([POOL[0]], owner.tracker)
    held.append(held)
    assert (held.tracker, owner.items) == (owner.tracker, [POOL[0]])
    owner.held = {"key": held}
    assert owner.held["key"] is held
    owner.held.clear()
    assert owner.items == []


def test_containers_of_other_owners_and_modules_are_copied():
    first, second, module = Owner(), Owner(), tf.Module()
    first.held, module.held = [POOL[0]], {"a": [POOL[1]]}
    second.held = [first.held, module.held]
    second.held[0].append(POOL[2])
    second.held[1]["a"].append(POOL[3])
    assert (first.items, second.items) == (POOL[:1], POOL[:4])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_an_owner_tracks_into_its_own_stores(clone):
    owner = Owner()
    owner.held = {"list": [POOL[0]], "set": {POOL[1]}}
    twin = clone(owner)
    twin.held["list"].append(POOL[2])
    twin.held["set"].clear()
    assert ids(owner.items) == ids(POOL[:2])
    assert ids(twin.items) == ids(twin.held["list"])
    assert twin.tracker.stored_ids["items"] == set(ids(twin.items))


def test_tracked_containers_work_wherever_built_in_ones_do():
    store = []
    tracker = state.Tracker({"floats": (lambda x: isinstance(x, float), store)})
    plain = {"a": [1.0, (2.0,)], "b": collections.OrderedDict(c=3.0)}
    plain["d"] = collections.defaultdict(list, e=4.0)
    tracked = tracker.track(plain)
    assert json.dumps(tracked) == json.dumps(plain)
    assert pickle.loads(pickle.dumps(tracked)) == copy.copy(tracked) == plain
    tf.nest.assert_same_structure(plain, tracked)
    doubled = tf.function(lambda x: tf.nest.map_structure(lambda v: v * 2, x))(tracked)
    assert tf.nest.flatten(doubled) == [2.0, 4.0, 6.0, 8.0]
    copy.copy(tracked).clear()
    assert store == [1.0, 2.0, 3.0, 4.0]
    tf.function(lambda: tracked["a"].append(5.0))()
    assert store[-1] == 5.0


class Cell(tf.Module):
    def __init__(self, value, name=None):
        super().__init__(name)
        self.value = tf.Variable(value)


def filled_owner(start):
    owner = Owner()
    v = [tf.Variable(start + offset) for offset in range(4)]
    owner.held = [v[0], {"a": v[1], 1: ([v[2]], v[3])}, "text"]
    owner.cells = {Cell(start + 4, "first"), Cell(start + 5, "second")}
    owner.cells.add(Cell(start + 6))
    return owner


def test_variables_in_tracked_containers_survive_a_checkpoint(tmp_path):
    path = tf.train.Checkpoint(owner=filled_owner(10.0)).save(tmp_path / "ckpt")
    owner = filled_owner(0.0)
    tf.train.Checkpoint(owner=owner).restore(path).assert_consumed()
    assert [float(v) for v in owner.items] == [10, 11, 12, 13]
    cells = {cell.name: float(cell.value) for cell in owner.cells}
    assert cells == {"first": 14, "second": 15, "cell": 16}


def test_checkpoints_are_those_of_a_plain_module_and_restore_late_additions(tmp_path):
    module = tf.Module()
    module.held = [{"a": (tf.Variable(1.0),)}, tf.Variable(2.0)]
    path = tf.train.Checkpoint(owner=module).save(tmp_path / "ckpt")
    owner = Owner()
    owner.held = [{"a": (tf.Variable(0.0),)}]
    status = tf.train.Checkpoint(owner=owner).restore(path)
    owner.held.append(tf.Variable(0.0))
    status.assert_consumed()
    assert [float(v) for v in owner.variables] == [1, 2]


def test_a_checkpoint_refuses_set_members_that_it_could_swap(tmp_path):
    owner = Owner()
    owner.cells = {Cell(1.0), Cell(2.0)}
    with pytest.raises(ValueError, match="cannot tell apart the members named 'cell'"):
        tf.train.Checkpoint(owner=owner).save(tmp_path / "ckpt")


@pytest.mark.parametrize("release", ["154cc1d", "ad62173"])
def test_a_tracker_pickled_by_an_earlier_release_still_tracks(release):
    # It tracked [len, {"a": max}], was given a TrackedSet([min]), and was locked.
    saved = pathlib.Path(__file__).with_name(f"tracker_{release}.pickle").read_bytes()
    tracker, held, loose = pickle.loads(saved)
    store = tracker.config["items"][1]
    with pytest.raises(ValueError, match="^Built.$"):
        held.append(sum)
    tracker.unlock()
    held[1]["a"] = sum
    assert store == [len, min, sum]
    held.append(loose)
    tracker.untrack(held)
    assert store == []
