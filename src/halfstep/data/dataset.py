"""Samples, read on demand and grouped into batches that a model accepts, and each one's rows of the outputs."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np

from halfstep.data.batching import Batching
from halfstep.data.labels import Labels
from halfstep.errors import UsageError
from halfstep.ir.feeds import shapes_of
from halfstep.ir.graph import Feed, Shape
from halfstep.ir.lazy import cached_property
from halfstep.quantize.calibration.batch_padding import PaddedFeed

_MOST_EMPTY_SAMPLES = 16


@dataclass(frozen=True, eq=False)
class Sample:
    name: str
    values: Feed
    """Each input's value, without its batch axis."""
    label: Any = None
    context: object = None
    """What the task's preprocessing left for its decoder."""
    feed: int | None = None
    """Which of the user's feeds it came in, if the data is a sequence or a folder of them."""

    @property
    def digest(self) -> bytes:
        content = hashlib.sha256()
        for name, value in sorted(self.values.items()):
            content.update(repr((name, value.shape)).encode())
            content.update(repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes())
        return content.digest()[:16]


@dataclass(frozen=True, eq=False)
class Batch:
    samples: Sequence[Sample]
    batching: Batching
    size: int
    """Rows in the feed. Those past `count` repeat the samples, to fill a fixed batch."""

    @property
    def count(self) -> int:
        return len(self.samples)

    @cached_property
    def feed(self) -> dict[str, np.ndarray]:
        rows = [self.samples[row % self.count].values for row in range(self.size)]
        return {
            name: rows[0][name].copy()
            if axis is None
            else np.ascontiguousarray(np.stack([row[name] for row in rows], axis))
            for name, axis in self.batching.axes.items()
        }

    @property
    def labels(self) -> np.ndarray | list[Any] | None:
        """An array of class indices, a list of any other labels (`Annotations`, arrays), or None."""
        labels = [sample.label for sample in self.samples]
        if labels[0] is None:
            return None
        return np.array(labels, np.int64) if all(map(_is_index, labels)) else labels

    @cached_property
    def digests(self) -> list[bytes]:
        return [sample.digest for sample in self.samples]


def _is_index(label: object) -> bool:
    return isinstance(label, int | np.integer) and not isinstance(label, bool) and abs(int(label)) < 2**63


@dataclass(frozen=True, eq=False)
class Dataset:
    read: Callable[[int], Sample]
    indices: Sequence[int]
    batching: Batching
    labelled: bool = False
    classes: tuple[str, ...] | None = None
    """Class names in the order of their indices, where the labels were given as names."""
    feed_sizes: frozenset[int] = frozenset({1})
    """How many samples the user's feeds hold."""
    array_names: frozenset[str] = frozenset()
    """Of all the arrays in the user's feeds, whether or not an input takes them."""

    def __len__(self) -> int:
        return len(self.indices)

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """Of the first sample that is not empty, as no kernel can be tuned on an empty one."""
        first = next(batches := self.batches()).feed
        feeds = chain([first], (batch.feed for batch in islice(batches, _MOST_EMPTY_SAMPLES)))
        return shapes_of(next((each for each in feeds if all(value.size for value in each.values())), first))

    def first_feed(self, size: int | None) -> Feed:
        """A whole batch of the first samples, repeated if they are too few or differ in shape."""
        first = next(self.batches(size))
        if size and first.size < size and not self.batching.fixed:
            return next(self.subset([row % first.count for row in range(size)]).batches(size)).feed
        return first.feed

    def subset(self, indices: Iterable[int]) -> "Dataset":
        return replace(self, indices=[self.indices[index] for index in indices])

    def with_labels(self, labels: Labels | None) -> "Dataset":
        if labels is None:
            return self

        def read(index: int) -> Sample:
            return replace(self.read(index), label=labels.of(index))

        return replace(self, read=read, labelled=True, classes=labels.classes)

    def without_labels(self) -> "Dataset":
        return replace(self, read=lambda index: replace(self.read(index), label=None), labelled=False, classes=None)

    def batches(self, size: int | None = None) -> Iterator[Batch]:
        """A model with a fixed batch is fed in that size, whatever `size` is. A batch ends where shapes change."""
        if size is not None and size < 1:
            raise UsageError(f"A batch of {size} samples is not possible. Use a size of 1 or more.")
        least = self.batching.fixed or self.batching.least
        size = self.batching.fixed or max(size or 1, least)
        waiting: list[Sample] = []
        for index in self.indices:
            sample = self.read(index)
            if waiting and not self.can_share_batch(waiting[0], sample):
                yield Batch(waiting, self.batching, max(len(waiting), least))
                waiting = []
            waiting.append(sample)
            if len(waiting) == size:
                yield Batch(waiting, self.batching, size)
                waiting = []
        if waiting:
            yield Batch(waiting, self.batching, max(len(waiting), least))

    def feeds(self) -> Sequence[Feed]:
        """Calibration feeds. They are read as they are needed."""
        return _Feeds(self)

    def can_share_batch(self, first: Sample, other: Sample) -> bool:
        return all(
            np.array_equal(first.values[name], other.values[name])
            if axis is None
            else first.values[name].shape == other.values[name].shape
            for name, axis in self.batching.axes.items()
        )


@dataclass(frozen=True)
class _Feeds(Sequence[Feed]):
    dataset: Dataset

    def __iter__(self) -> Iterator[Feed]:
        for batch in self.dataset.batches():
            yield batch.feed if batch.count == batch.size else PaddedFeed(batch.feed, batch.count, batch.size)

    def __len__(self) -> int:
        return -(-len(self.dataset) // self._size)

    def __getitem__(self, place: int) -> Feed:  # type: ignore[override]
        samples = range(len(self.dataset))
        start = samples[:: self._size][place]
        return next(iter(self.dataset.subset(samples[start : start + self._size]).feeds()))

    @property
    def _size(self) -> int:
        return self.dataset.batching.fixed or self.dataset.batching.least


def run_dataset(
    run: Callable[[Feed], Feed], dataset: Dataset, batch: int | None = None
) -> Iterator[tuple[Batch, dict[str, np.ndarray]]]:
    for each in dataset.batches(batch):
        yield each, real_rows(run(each.feed), each)


def real_rows(outputs: Feed, batch: Batch) -> dict[str, np.ndarray]:
    """Each tensor with one row for each sample, on its first axis, and none for what only filled the batch."""
    return {
        name: _rows(value, batch.batching.output_axis(name), batch) if isinstance(value, np.ndarray) else value
        for name, value in outputs.items()
    }


def _rows(value: np.ndarray, axis: int | None, batch: Batch) -> np.ndarray:
    """Each sample gets all of an output that has no batch axis, such as a table of anchors."""
    if axis is None or value.shape[axis : axis + 1] != (batch.size,):
        return np.broadcast_to(value, (batch.count, *value.shape))
    return np.moveaxis(value, axis, 0)[: batch.count]
