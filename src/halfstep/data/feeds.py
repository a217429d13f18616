"""Samples from named arrays: one stack of them, a folder of feeds, or feeds from Python."""

import os
import tempfile
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from halfstep.data.arrays import UNNAMED, Array, StoredArray
from halfstep.data.batching import Batching
from halfstep.data.columns import fit_column
from halfstep.data.dataset import Dataset, Sample
from halfstep.data.labels import label_key, labels_in_array
from halfstep.errors import DataError
from halfstep.ir.graph import TensorSpec
from halfstep.overwrites import FilePath


class SupportsArray(Protocol):
    """A NumPy array, a PyTorch tensor, or the like."""

    def __array__(self) -> np.ndarray: ...


Arrays = Mapping[str, Array]
FeedLike: TypeAlias = Mapping[str, ArrayLike] | SupportsArray
Data: TypeAlias = FilePath | FeedLike | Iterable[FeedLike]
"""A path, arrays stacked by input name, or an iterable of feeds."""


@dataclass(frozen=True)
class OptionalInput(TensorSpec):
    """An input with a default value, which a feed may leave out."""

    default: np.ndarray = field(kw_only=True, compare=False)


class Block:
    """The samples of one set of named arrays."""

    def __init__(self, arrays: Arrays, inputs: Sequence[TensorSpec], batching: Batching, origin: str) -> None:
        defaults = {spec.name: spec.default for spec in inputs if isinstance(spec, OptionalInput)}
        bound = {**defaults, **bind_inputs(arrays, [spec for spec in inputs if spec.name not in defaults], origin)}
        bound |= {name: arrays[name] for name in defaults if name in arrays}
        self.names = frozenset(arrays)
        self._columns = {
            spec.name: fit_column(bound[spec.name], spec, batching.axes[spec.name], origin) for spec in inputs
        }
        lengths = {name: column.length for name, column in self._columns.items() if column.length is not None}
        if len(set(lengths.values())) > 1:
            counts = ", ".join(f"{length} for '{name}'" for name, length in lengths.items())
            raise DataError(f"{origin} holds different numbers of samples: {counts}. Give every input as many.")
        self.count = next(iter(lengths.values()), 1)
        if self.count == 0 or {bound[spec.name].shape[:1] for spec in inputs} == {(0,)}:
            raise DataError(f"{origin} is empty: it holds no samples. Give at least one.")
        key = label_key(name for name in arrays if name not in self._columns)
        self.label = labels_in_array(arrays[key], self.count, origin) if key else None

    def sample(self, index: int, name: str) -> Sample:
        values = {input_name: column.read(index) for input_name, column in self._columns.items()}
        return Sample(name, values, self.label(index) if self.label else None)


def bind_inputs(arrays: Arrays, inputs: Sequence[TensorSpec], origin: str) -> Arrays:
    names = [spec.name for spec in inputs]
    if len(names) == 1 and names[0] not in arrays and UNNAMED in arrays and "arr_1" not in arrays:
        return {names[0]: arrays[UNNAMED]}
    if missing := [name for name in names if name not in arrays]:
        held = "one unnamed array" if list(arrays) == [UNNAMED] else _quoted(arrays) or "nothing"
        raise DataError(
            f"{origin} has no array for input {_quoted(missing)}; it holds {held}. "
            f"Give one array for each of the model's inputs, under its name: {_quoted(names)}."
        )
    return arrays


def open_stack(arrays: Arrays, inputs: Sequence[TensorSpec], batching: Batching, origin: str) -> Dataset:
    block = Block(arrays, inputs, batching, origin)

    def read(index: int) -> Sample:
        return block.sample(index, str(index))

    dataset = Dataset(read, range(block.count), batching, bool(block.label))
    return replace(dataset, feed_sizes=frozenset({block.count}), array_names=block.names)


def open_feeds(
    load: Callable[[int], Arrays], names: Sequence[str], inputs: Sequence[TensorSpec], batching: Batching
) -> tuple[Dataset, list[str]]:
    """Every feed is checked now and read later. Also gives the name of each sample's feed."""
    first = Block(load(0), inputs, batching, names[0])

    @lru_cache(maxsize=1)
    def block_at(number: int) -> Block:
        block = Block(load(number), inputs, batching, names[number])
        if bool(block.label) != bool(first.label):
            raise DataError(f"Only one of {names[0]} and {names[number]} has labels. Give them in all feeds or none.")
        return block

    counts: list[int] = []
    held: set[str] = set()
    for block in map(block_at, range(len(names))):
        counts.append(block.count)
        held |= block.names
    starts = [0, *accumulate(counts)]

    def read(index: int) -> Sample:
        number = bisect_right(starts, index) - 1
        row = index - starts[number]
        return block_at(number).sample(row, names[number] if counts[number] == 1 else f"{names[number]}[{row}]")

    owners = [name for name, count in zip(names, counts, strict=True) for _ in range(count)]
    dataset = Dataset(read, range(starts[-1]), batching, bool(first.label))
    return replace(dataset, feed_sizes=frozenset(counts), array_names=frozenset(held)), owners


def readable_twice(source: Data) -> Data:
    if isinstance(source, Sequence | Mapping) or hasattr(source, "__array__") or not isinstance(source, Iterable):
        return source
    return _Spool(source)


def open_sequence(feeds: Sequence[FeedLike], inputs: Sequence[TensorSpec], batching: Batching) -> Dataset:
    if not len(feeds):
        raise DataError("The data is empty: it gave no feeds. Give at least one; a generator can be read only once.")
    names = [f"feed {number}" for number in range(len(feeds))]
    return open_feeds(lambda number: as_arrays(feeds[number]), names, inputs, batching)[0]


def as_arrays(feed: object) -> dict[str, Array]:
    if not isinstance(feed, Mapping) and not hasattr(feed, "__array__"):
        raise DataError(f"A feed must map input names to arrays, but this one is a {type(feed).__name__}.")
    named = feed if isinstance(feed, Mapping) else {UNNAMED: feed}
    return {str(name): _as_array(value, name) for name, value in named.items()}


def _as_array(value: object, name: str) -> Array:
    if isinstance(value, StoredArray):
        return value
    try:
        return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"'{name}' is not an array ({error}). Give samples of different shapes as a list of feeds."
        ) from error


class _Spool(Sequence):
    """Feeds that can be read only once, kept in a file that has no name, and so outlives no kill."""

    def __init__(self, feeds: Iterable[FeedLike]) -> None:
        with _spooling():
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - It lives as long as the spool.
        weakref.finalize(self, self._file.close)
        self._ends = [0]
        for feed in feeds:
            self._append(as_arrays(feed))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, number: Any) -> Any:
        if number >= len(self):
            raise IndexError(number)
        self._file.seek(self._ends[number])
        read = partial(np.lib.format.read_array, self._file, allow_pickle=False)
        return {str(name): read() for name in read()}

    def _append(self, arrays: Arrays) -> None:
        with _spooling():
            for each in (np.array(list(arrays), str), *(_storable(each[...]) for each in arrays.values())):
                np.lib.format.write_array(self._file, each, allow_pickle=False)
            if os.fstat(self._file.fileno()).st_size < self._file.tell():  # NumPy can miss a failed small write.
                raise OSError("the disk is full")
        self._ends.append(self._file.tell())


@contextmanager
def _spooling() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot keep the feeds in a temporary file: {error}. Make room, or set TMPDIR.") from error


def _storable(array: np.ndarray) -> np.ndarray:
    """The npy format has no BF16 or FP8, and would pickle strings."""
    if array.dtype.hasobject:
        return array.astype(str)
    return array.astype(np.float32) if array.dtype.isbuiltin == 2 else array


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)
