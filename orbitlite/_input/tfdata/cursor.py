"""Notes where an iterator is in its pass over a pipeline, and opens another one there."""

import math
from typing import Any

import tensorflow as tf
from absl import logging

from orbitlite._input import iterators
from orbitlite._input.errors import PositionLost
from orbitlite._input.source import PassProgress
from orbitlite._input.tfdata import batching, comparison, digests, old_positions, repeats
from orbitlite._input.tfdata.batching import Offset
from orbitlite._input.tfdata.bookmarks import Bookmark
from orbitlite._input.tfdata.epochs import EpochCounts
from orbitlite._input.tfdata.origin import Origin
from orbitlite._input.tfdata.passes import Passes


class Cursor:
    """Opens the `passes` over a remake of `origin`, at their start or at a bookmark.

    It restores the iterator's state if it can, which takes as long at any step. Otherwise it reads
    the pass again up to the bookmark.

    Attributes:
        dataset: The current pass, from its offset on.
        batches_at_open: How many batches of the pass counted as used when it was last opened.
    """

    def __init__(self, passes: Passes, origin: Origin, *, for_own_step: bool) -> None:
        self._passes, self._origin, self._for_own_step = passes, origin, for_own_step
        self.is_savable, self.batches_at_open = passes.is_savable, 0
        self._offset, self._is_at_end = Offset(), False
        self.dataset = self._whole = passes.dataset_of(passes.whole)
        self.counts = EpochCounts(passes.whole)
        self._counts_at_start: list[int] = []

    def go_to(self, offset: Offset) -> None:
        """Makes `dataset` the rest of the pass after `offset`."""
        self._offset, self._is_at_end, self.dataset = offset, False, self._whole
        if offset.epochs or offset.examples:
            self.dataset = self._passes.dataset_of(self._rest(self._passes.whole, offset))

    def start(self) -> tf.data.Iterator:
        self._counts_at_start, self.batches_at_open = self.counts.get(), self._offset.batches
        return iter(self.dataset)

    def bookmark(self, progress: PassProgress, length: float | None) -> Bookmark:
        """Returns the place after the used batches, in a pass of `length` batches."""
        if progress.iterator is None or progress.has_ended:
            return Bookmark(self.counts.get(), [], None, taken=0)
        bookmark = Bookmark(self._counts_at_start, [], None, offset=self._offset)
        if progress.unused == 0 and not self._is_at_end:
            self._serialize(progress.iterator, bookmark)
        used = progress.batches
        if used is None and bookmark.iterator is not None:
            used = self._passes.batches_in(bookmark.iterator)
        bookmark.taken = used if self._for_own_step else None
        if used is not None:
            bookmark.digest = self._passes.digest_after(used - self._offset.batches)
        if self._is_at_end or (used and length is not None and used >= length):
            bookmark.is_spent = True
            bookmark.counts = self.counts.get()
        return bookmark

    def resume(self, saved: Bookmark, batches: int | None) -> tf.data.Iterator:
        """Opens the pass after its first `batches` batches, which have the size that they had."""
        self.go_to(saved.offset)
        if (iterator := self._restored(saved, self.counts)) is None:
            batches = _known(batches) - saved.offset.batches
            iterator = self._reread(self.dataset, saved, batches)
            batches += saved.offset.batches
        self._counts_at_start, self.batches_at_open = saved.counts_at_start, batches or 0
        return iterator

    def resume_at_end(self, saved: Bookmark, length: float | None) -> tf.data.Iterator:
        """Opens a pass of `length` batches after its last."""
        self.go_to(Offset())
        self.counts.set(saved.counts)
        self._counts_at_start, self._is_at_end = saved.counts_at_start, True
        self.batches_at_open = int(length) if length and math.isfinite(length) else 1
        return iter(self._whole.take(0))

    def resume_resized(
        self, saved: Bookmark, batches: int | None, replicas: int, length: float | None
    ) -> tf.data.Iterator:
        """Opens a pass of `length` batches after the examples of `batches` of the saved size.

        Those batches count the parts, if `tf.distribute` cuts each into one for each of `replicas`.
        """
        whole, size = self._passes.whole, saved.batch_sizes[0]
        used = _known(batches) - saved.offset.batches
        if saved.digest is not None:
            self._reread(self._as_saved(saved), saved, used)
        self._go_to_start_of(saved)
        layout = self._layout_in(whole)
        offset = batching.advanced(saved.offset, used // replicas, size, layout, self.counts)
        self.go_to(offset)
        left = int(self._rest(whole, offset).cardinality())
        if self._for_own_step:
            before = 0
        elif length is not None and math.isfinite(length) and left >= 0:
            before = max(int(length) - left, 0)
        else:
            before = _known(batches) * size[0] // self._origin.batch_sizes[0][0]
        self._offset = offset._replace(batches=before)
        return self.start()

    def resume_repeated(self, saved: Bookmark, batches: int | None) -> tf.data.Iterator:
        """Like `resume`, for a pipeline whose `repeat` has another count than was saved.

        The saved iterator may have read ahead to the old end. So the used batches are read again,
        with each count, and compared. If they were all, and end otherwise now, a new pass begins.
        """
        used = _known(batches) - saved.offset.batches
        old = repeats.with_count(self._passes.whole, self._origin.dataset, saved.repeats or 0)
        iterator = self._reopened(self._passes.dataset_of(self._rest(old, saved.offset)), saved)
        expected = digests.of_next(iterator, used)
        self._check_digest(saved, used)
        is_spent = not iterators.discard(iterator, 1)
        del iterator  # Its threads must not begin any more epochs.
        counts_at_end = self.counts.get()
        self.go_to(saved.offset)
        if digests.of_next(iterator := self._reopened(self.dataset, saved), used) == expected:
            self._counts_at_start, self.batches_at_open = saved.counts_at_start, _known(batches)
            return iterator
        if not is_spent:
            cause = comparison.change_of_repeats(saved, self._origin)
            raise PositionLost(f"{cause}, which changes used batches", comparison.KEEP_REPEATS)
        del iterator
        self.go_to(Offset())
        self.counts.set(counts_at_end)
        return self.start()

    def resume_old(
        self, saved: Bookmark, batches: int | None, hashed: tf.data.Dataset
    ) -> tf.data.Iterator:
        """Goes on as the earlier release would that saved this bookmark, and hashed `hashed`."""
        whole = self._passes.whole
        counts = EpochCounts(whole, old_positions.shuffles_in(whole))
        counts.set(saved.counts_at_start)
        at_start = self.counts.get()
        is_same = saved.pipeline is None or saved.pipeline == old_positions.hash_of(hashed)
        if not is_same or (iterator := self._restored(saved, counts)) is None:
            self.counts.set(at_start)
            iterator = self.start()
            _discard(iterator, batches or 0)
        self._counts_at_start, self.batches_at_open = at_start, batches or 0
        return iterator

    def _serialize(self, iterator: Any, bookmark: Bookmark) -> None:
        while self.is_savable and bookmark.iterator is None:
            before = self.counts.get(beside_iterator=True)
            try:
                state = iterators.serialize(iterator, ignore_outside_state=True)
            except tf.errors.OpError as error:
                logging.info("A resume will read the data again: %s.", iterators.gist(error))
                self.is_savable = False
            else:
                # A thread that prefetches may just have begun an epoch.
                if self.counts.get(beside_iterator=True) == before:
                    bookmark.counts, bookmark.iterator = before, state

    def _restored(self, saved: Bookmark, counts: EpochCounts) -> tf.data.Iterator | None:
        """Returns an iterator in the saved state, or None if the pipeline cannot take that."""
        if saved.iterator is None or iterators.holds_error(saved.iterator):
            return None
        if self._passes.lacks_cache_files():
            return None
        options = tf.data.Options()
        options.experimental_warm_start = False  # Nothing may run before the counts are set.
        iterator = iter(self.dataset.with_options(options))
        try:
            iterators.restore(iterator, saved.iterator)
        except tf.errors.OpError:  # Its threads or its prefetching differ.
            return None
        counts.set(saved.counts)
        return iterator

    def _reread(self, dataset: tf.data.Dataset, saved: Bookmark, batches: int) -> tf.data.Iterator:
        """Reads `batches` batches, and checks that they are those that were used."""
        _discard(iterator := self._reopened(dataset, saved), batches)
        self._check_digest(saved, batches)
        return iterator

    def _reopened(self, dataset: tf.data.Dataset, saved: Bookmark) -> tf.data.Iterator:
        self._go_to_start_of(saved)
        self._passes.forget_digests()
        return iter(dataset)

    def _check_digest(self, saved: Bookmark, batches: int) -> None:
        if saved.digest is not None and self._passes.digest_after(batches) != saved.digest:
            raise PositionLost(
                f"it has {self._passes.outside_state or 'changed'}, so it was read again, and its "
                f"first {batches} batches are not those that it gave before",
                "make it give the same examples in the same order at each start, for instance with "
                "a seed for each random generator of its own, or with stateless random ops",
            )

    def _go_to_start_of(self, saved: Bookmark) -> None:
        if len(saved.counts_at_start) != len(self.counts.get()):
            raise PositionLost(
                "the order of its current pass was not recorded",
                "make the checkpoint manager before training begins",
            )
        self.counts.set(saved.counts_at_start)

    def _as_saved(self, saved: Bookmark) -> tf.data.Dataset:
        """Returns the pass as it was read, with its batch size of then."""
        whole = self._passes.whole
        try:
            resized = batching.resized(whole, self._layout_in(whole), saved.batch_sizes[0])
        except (TypeError, ValueError) as error:
            cause = comparison.change_of_size(saved, self._origin)
            raise PositionLost(
                f"{cause}, and the batches that were used cannot be made again to check them",
                comparison.KEEP_BATCH_SIZE,
            ) from error
        return self._passes.dataset_of(self._rest(resized, saved.offset))

    def _rest(self, whole: tf.data.Dataset, offset: Offset) -> tf.data.Dataset:
        if not (offset.epochs or offset.examples):
            return whole
        return batching.from_offset(whole, self._layout_in(whole), offset)

    def _layout_in(self, whole: tf.data.Dataset) -> batching.Layout:
        if (layout := batching.layout_of(self._origin.dataset)) is None:
            raise PositionLost("its position counts examples, which its stages do not allow")
        return batching.found_in(whole, layout)


def _known(batches: int | None) -> int:
    if batches is None:
        raise PositionLost("its iterator cannot be restored, and its batches were not counted")
    return batches


def _discard(iterator: tf.data.Iterator, batches: int) -> None:
    if batches > 0:
        logging.info("Reading %d batches, to get to where the input was.", batches)
        iterators.discard(iterator, batches)
