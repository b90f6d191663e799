"""Tells whether a pipeline can go on from a bookmark, without reading it."""

from orbitlite._input import pipelines
from orbitlite._input.errors import DataChanged, PositionLost
from orbitlite._input.tfdata import batching, file_lists, identity
from orbitlite._input.tfdata.bookmarks import Bookmark
from orbitlite._input.tfdata.origin import Origin
from orbitlite._input.tfdata.samples import Sample

KEEP_BATCH_SIZE = "keep the batch size until this pass over the data has ended"
KEEP_REPEATS = "keep the count of `repeat` until this pass over the data has ended"
_KEEP_FILES = (
    "go back to the earlier files (if you repaired one, `ignore_errors()` in the pipeline gets "
    "past the damage instead)"
)


def change_of_data(saved: Bookmark, origin: Origin) -> str | None:
    """Says how the examples differ from those that were saved. None: not as far as can be told."""
    is_comparable = saved.is_comparable and origin.is_comparable
    if saved.description is None or not (is_comparable or saved.workers == origin.workers):
        return None
    is_rebatched = saved.batch_sizes != origin.batch_sizes
    return identity.difference(saved.description, origin.description, is_rebatched=is_rebatched)


def check(saved: Bookmark, origin: Origin, kinds: tuple[str, str], *, is_begun: bool) -> None:
    """Raises `DataChanged` or `PositionLost` unless `origin` can go on from `saved`.

    `kinds` are the source's `identity` then and now. `is_begun`: some of the pass has been used.
    """
    if cause := change_of_data(saved, origin):
        files = (saved.description or {})["files"], origin.description["files"]
        may_be_repair = files[0]["names"] == files[1]["names"] and file_lists.difference(*files)
        raise DataChanged(cause, _KEEP_FILES if may_be_repair else None)
    if cause := _change_in_python(saved, origin):
        raise DataChanged(cause)
    if not is_begun or saved.is_spent:
        return
    for seed, value in zip(pipelines.seeds_in(origin.dataset), saved.seeds or (), strict=False):
        if seed.is_given and seed.value != value:
            raise PositionLost(
                f"its `ArraySource` shuffled by the seed {value} and now has {seed.value}",
                f"give that `seed={value}`",
            )
    # Further replicas of a worker only take turns at its batches, unless `tf.distribute` cuts them.
    reads_alike = saved.workers == origin.workers and not (origin.is_distributed or saved.is_plain)
    if kinds[0] != kinds[1] and not reads_alike:
        raise PositionLost(
            "it was {} and is now {}".format(*kinds),
            "keep the numbers of workers and replicas until this pass over the data has ended "
            "(`orbitlite.data.RecordFiles` keeps its place at any number)",
        )
    if saved.description is None or saved.batch_sizes == origin.batch_sizes:
        return
    if saved.repeats != origin.repeats:
        causes = change_of_size(saved, origin), change_of_repeats(saved, origin)
        raise PositionLost(", and ".join(causes), "change only one of them at a start")
    is_even = all(len({*map(tuple, each.batch_sizes)}) == 1 for each in (saved, origin))
    is_sharded = origin.is_split_later and origin.workers > 1
    if is_sharded or not is_even or batching.layout_of(origin.dataset) is None:
        why = "shards its batches" if is_sharded else "reorders, drops or mixes its batches"
        raise PositionLost(f"{change_of_size(saved, origin)}, and it {why}", KEEP_BATCH_SIZE)


def _change_in_python(saved: Bookmark, origin: Origin) -> str | None:
    """Says how the data of the pipeline's generators and Python functions differs, if it does."""
    if saved.description is None or saved.workers != origin.workers:
        return None
    if saved.description.get("held") != origin.description["held"]:
        return "its generator holds other arrays, lists or files"
    files = origin.description["named"]  # One that only one run has may be the generator's cache.
    for name, digest in saved.description.get("named", {}).items():
        if files.get(name, digest) != digest:
            return f"the file {name}, which its generator names, has changed"
    if saved.sample and (own := origin.sampler.take()) and own.contradicts(Sample(*saved.sample)):
        return "its Python code yields other examples"
    return None


def change_of_repeats(saved: Bookmark, origin: Origin) -> str:
    old, new = (f"`repeat({'' if n == -1 else n})`" for n in (saved.repeats, origin.repeats))
    return f"its {old} is now {new}"


def change_of_size(saved: Bookmark, origin: Origin) -> str:
    pairs = zip(saved.batch_sizes, origin.batch_sizes, strict=False)
    old, new = next(((old, new) for old, new in pairs if old != new), ([], []))
    if len(old) == len(new) == 2 and old[0] != new[0]:
        return f"its batch size was {old[0]} and is now {new[0]}"
    return "the sizes of its batches have changed"
