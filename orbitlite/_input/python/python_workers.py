"""Makes the workers of a job read the same global batches from Python data."""

import base64
from typing import Any

import tensorflow as tf

from orbitlite._base import host_state
from orbitlite._base.types import Json
from orbitlite._input.python import python_identity
from orbitlite._input.python.reader import PassReader
from orbitlite._placement.workers import Workers


def agree(reader: PassReader, workers: Workers, *, compares_batches: bool = True) -> None:
    """Gives each worker's data the generators and orders of the chief's. All must call it.

    Raises:
        ValueError: With `compares_batches`, if the workers' first rows then differ.
    """
    generators = _as_json(host_state.with_types(reader.held.get_generators()))
    orders = {path: entry["order"] for path, entry in reader.held.contents.items()}
    all_generators, all_orders = zip(*workers.exchange([generators, orders]), strict=True)
    paths = {path for each in all_orders for path in each if each[path] != all_orders[0].get(path)}
    draws = {"generators": _from_json(all_generators[0]), "orders": {}}
    if paths:
        own = reader.get_draws()["orders"] if workers.is_chief else {}
        sent = {path: entry for path, entry in own.items() if path in paths}
        draws["orders"] = _from_json(workers.exchange(_as_json(sent))[0])
    if not workers.is_chief and (paths or all_generators[workers.index] != all_generators[0]):
        reader.set_draws(draws)
    if compares_batches:
        _compare_batches(reader, workers)


def _compare_batches(reader: PassReader, workers: Workers) -> None:
    first, *others = workers.exchange(reader.sample())
    differing = set().union(*(python_identity.differing(first, each) for each in others))
    if not differing:
        return
    # Augmentation that cannot be seeded does no harm, if another column shows the same examples.
    noisy = set().union(*workers.exchange(sorted(reader.noisy_columns())))
    if not (differing <= noisy and python_identity.tells_order(first, {*first} - differing)):
        raise ValueError(
            f"The data's first batches differ among the workers, in `{min(differing)}`. Each takes "
            "its own rows of a batch, so some examples would be used twice and others never. Give "
            "all workers the same data, and a seed to each shuffle or split that it has. To shard "
            "the data yourself, pass a function that makes it."
        )


def _as_json(state: Any) -> Json:
    tensors: dict[str, tf.Tensor] = {}
    encoded = host_state.encode(state, "state", tensors)
    texts = {key: tf.io.serialize_tensor(tensor).numpy() for key, tensor in tensors.items()}
    return [encoded, {key: base64.b64encode(text).decode() for key, text in texts.items()}]


def _from_json(value: Json) -> Any:
    encoded, texts = value
    return host_state.decode(
        encoded, lambda key, dtype: tf.io.parse_tensor(base64.b64decode(texts[key]), dtype)
    )
