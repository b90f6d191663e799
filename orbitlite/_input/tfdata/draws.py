"""Makes the random draws inside a pipeline's functions follow from a seed, so it can be saved.

A stateful random op keeps its state in its kernel, where no checkpoint reaches it, and parallel
calls take their numbers in any order. So a stage whose function draws gets a stream of keys beside
its input, and `seeding` derives all of the function's draws from the element's key. The stream is
a `Dataset.random`, which gives new keys in each pass and is saved with the iterator.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from orbitlite._graph import graphs
from orbitlite._input.tfdata import _private, closures, opaque, python_calls, seeding, stages
from orbitlite._input.tfdata.epochs import changes_each_pass

# The keys only tell elements and passes apart. They are the same for all stages, so that two stages
# whose ops have one seed, such as for images and for their masks, draw alike.
_SEED_OF_KEYS = (1, 1)
# Ops that count as stateful, though a later element does not depend on their having run.
_KEEP_NO_STATE = re.compile(
    r"ReadVariableOp|ResourceGather(Nd)?|VariableShape|VarIsInitializedOp|Assert|PrintV?2?"
    r"|LookupTable(Find|Size|Export)V2|HashTableV2|Sentencepiece\w+|(Read|Write)File|Timestamp"
    r"|If|Case|While|StatefulPartitionedCall|Dummy\w+|\w*Dataset\w*|StatelessRandomGetAlg"
    r"|AllCandidateSampler|CheckNumerics(V2)?|AnonymousIteratorV3|MakeIterator"
)
_FRACTIONAL_POOLS = ("FractionalAvgPool", "FractionalMaxPool")  # They draw, yet count as stateless.
_plain, _to_variant = tf.autograph.experimental.do_not_convert, tf.data.experimental.to_variant


def seeded(dataset: tf.data.Dataset, seed_for: Callable[[Any], int]) -> tf.data.Dataset:
    """Returns a pipeline like `dataset` in which the draws inside functions follow from a seed.

    `seed_for` gives the seed for a stage of `dataset`. Each pass over the result draws anew. If no
    function draws, the result is `dataset` itself.
    """
    return _seeded(dataset, seed_for, seeding.Seeder())


def _seeded(
    dataset: tf.data.Dataset, seed_for: Callable[[Any], int], seeder: seeding.Seeder
) -> tf.data.Dataset:
    cached = _upstream(dataset, ("Cache", "Snapshot"), until="Repeat")
    by_index = _upstream(dataset, ("GlobalShuffle",))  # A stream of keys cannot be read by index.

    def edit(stage: Any, inputs: list[tf.data.Dataset]) -> tf.data.Dataset | None:
        captured = _random_datasets_captured_by(stage)
        if id(stage) in by_index or not (captured or _draws_in(stage)):
            return None
        seed = seed_for(stage)
        copies = [
            _seeded(_with_seeds(each, seed, seeder), lambda _: seed, seeder) for each in captured
        ]
        seeder.replace_captures(map(_to_variant, captured), map(_to_variant, copies))
        # A resumed run fills a cache again, and must put the same elements into it.
        stream = tf.data.Dataset.random(1, rerandomize_each_iteration=id(stage) not in cached)
        keys = stages.remade(stream, [], seed=_SEED_OF_KEYS)
        if (new := _with_keys(stage, inputs[0], keys, seeder, seed)) is not None and copies:
            inner = stages.walk(*copies)  # A checkpoint must hold their epochs too.
            new.orbitlite_stand_ins = [s for one in inner for s in (one, *stages.stand_ins_of(one))]
        return new

    return stages.rebuild(dataset, edit)


def _random_datasets_captured_by(stage: Any) -> list[tf.data.Dataset]:
    """Returns the random datasets that a stage captures, as in `flat_map(lambda _: data)`."""
    found = []
    for function in stages.functions_of(stage).values():
        handles = {id(t) for t in function.concrete.captured_inputs if t.dtype == tf.variant}
        held = closures.held_by(function.python) if handles else ()
        found += [
            d for d in held if isinstance(d, tf.data.Dataset) and id(_to_variant(d)) in handles
        ]

    def is_random(one: Any) -> bool:
        return changes_each_pass(one) or _draws_in(one) or bool(_random_datasets_captured_by(one))

    return [dataset for dataset in found if any(map(is_random, stages.walk(dataset)))]


def _with_seeds(dataset: tf.data.Dataset, seed: int, seeder: seeding.Seeder) -> tf.data.Dataset:
    """Seeds a captured dataset's shuffles, but not a fixed order, which may define a split."""

    def edit(stage: Any, inputs: list[tf.data.Dataset]) -> tf.data.Dataset | None:
        if not changes_each_pass(stage) or any(stages.seeds_of(stage)):
            return None
        return stages.remade(stage, inputs, seed=(seeder.salt(seed), 1))

    return stages.rebuild(dataset, edit)


def _draws_in(stage: Any) -> bool:
    """Whether a function of `stage` draws random numbers, or calls Python, which may."""
    return any(seeding.draws_in(each.concrete) for each in stages.functions_of(stage).values())


def _with_keys(
    stage: Any, source: tf.data.Dataset, keys: tf.data.Dataset, seeder: seeding.Seeder, seed: int
) -> tf.data.Dataset | None:
    """Remakes `stage` to read `source`, and to draw for each element by its key and `seed`.

    Returns None for a kind of stage whose functions cannot be given keys.
    """
    functions = stages.functions_of(stage)
    remade = functools.partial(stages.remade, stage, [tf.data.Dataset.zip((source, keys))])

    def keyed(name: str) -> Callable[[Any, tf.Tensor], Any]:
        def call(element: Any, key: tf.Tensor) -> Any:
            run = functools.partial(seeder.call, functions[name].concrete, key=key, seed=seed)
            return functions[name].through(run, element)

        return _plain(call)

    def scan(state: Any, pair: tuple[Any, tf.Tensor]) -> Any:
        return keyed("scan_func")((state, pair[0]), pair[1])

    def reduce(group: tf.Tensor, window: tf.data.Dataset) -> Any:
        first_key = window.take(1).map(_plain(lambda _, key: key)).get_single_element()
        return keyed("reduce_func")((group, _without_keys(window)), first_key)

    match sorted(functions):
        case ["map_func"]:
            return remade(map_func=keyed("map_func"))
        case ["predicate"]:
            return _without_keys(remade(predicate=keyed("predicate")))
        case ["scan_func"]:
            return remade(scan_func=_plain(scan))
        case ["key_func", "reduce_func", "window_size_func"]:
            return remade(key_func=keyed("key_func"), reduce_func=_plain(reduce))
    return None


class KeyedFunction:
    """A function for `map`, traced once for elements of `spec`, that draws by an element's index.

    It is for sources that know the index of each element, and so need no stream of keys.
    """

    def __init__(self, function: Callable[..., Any], spec: Any) -> None:
        with tf.device("CPU:0"):
            self._function = _private.trace(function, spec)
        self.draws = seeding.draws_in(self._function.concrete)

    @_plain
    def __call__(self, element: Any, seed: int | tf.Tensor, index: int | tf.Tensor) -> Any:
        """Traces the function for `element`, with draws that follow from `seed` and `index`."""
        concrete = self._function.concrete
        if not self.draws:
            return self._function.through(lambda inputs: concrete(*inputs), element)
        numbers = [
            tf.cast(tf.convert_to_tensor(n, dtype_hint=tf.int64), tf.int64) for n in (seed, index)
        ]
        key = tf.random.stateless_uniform([], numbers, 0, 2**60, tf.int64)
        run = functools.partial(seeding.Seeder().call, concrete, key=key, seed=0)
        return self._function.through(run, element)


def outside_state(dataset: tf.data.Dataset) -> str | None:
    """Names state that a function of the pipeline keeps outside the iterator, or returns None.

    With None, the iterator's state is all there is to save, even if TensorFlow doubts it.
    """
    every = (s for stage in stages.walk(dataset) for s in (stage, *stages.stand_ins_of(stage)))
    functions = (each for stage in every for each in stages.functions_of(stage).values())
    ops = [op for function in functions for op in graphs.ops_in(function.graph)]
    if any(op.type == "GeneratorDataset" for op in ops):
        return "a Python generator"
    if any(stages.kind_of(stage) == "Snapshot" for stage in stages.walk(dataset)):
        return "a `snapshot`"  # A restored iterator may find it complete, and then fails.
    for op in ops:
        if op.type in python_calls.OPS:
            if python_calls.may_read_stream(op):
                return "a Python function that keeps a place of its own"
        elif seeding.is_unseeded_dataset(op):
            return "a shuffle without a seed inside a function"
        elif op.op_def.is_stateful and not _KEEP_NO_STATE.fullmatch(op.type):
            return f"an op with state of its own ({op.type})"
        elif op.type in _FRACTIONAL_POOLS and not op.get_attr("deterministic"):
            return f"a random op that cannot be seeded ({op.type})"
    return next(filter(None, map(opaque.outside_state, stages.walk(dataset))), None)


def _without_keys(dataset: tf.data.Dataset) -> tf.data.Dataset:
    return dataset.map(_plain(lambda element, _: element))


def _upstream(dataset: tf.data.Dataset, kinds: tuple[str, ...], until: str = "") -> set[int]:
    """Returns the ids of the stages that feed one of `kinds`, but not through the kind `until`."""
    found = set()
    for stage in reversed(stages.walk(dataset)):
        kind = _private.kind_of(stage)
        if kind in kinds or (id(stage) in found and kind != until):
            found |= {id(each) for each in stages.inputs_of(stage)}
    return found
