"""Samples from named arrays (one stack, a folder of feeds, or feeds from Python), each fitted to its input."""

import os
import tempfile
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import accumulate, chain, islice
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from halfstep.data.arrays import UNNAMED, Array, Index, StoredArray, is_float
from halfstep.data.batching import Batching
from halfstep.data.dataset import Dataset, Sample
from halfstep.data.labels import Cell, Label, class_labels, label_key, labels_in_array, labels_of_array
from halfstep.data.texts import is_text
from halfstep.errors import DataError
from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Shape, TensorSpec
from halfstep.overwrites import FilePath

Dims = Sequence[int | str]
Change = Callable[[np.ndarray], np.ndarray]

MAX_CHANNELS = 4


class SupportsArray(Protocol):
    """A NumPy array, a PyTorch tensor, or the like."""

    def __array__(self) -> np.ndarray: ...


Arrays = Mapping[str, Array]
FeedLike: TypeAlias = Mapping[str, ArrayLike] | SupportsArray
Data: TypeAlias = FilePath | FeedLike | Iterable[FeedLike] | Iterable[str | tuple[str, str]]
"""A path, arrays stacked by input name, or an iterable of feeds or of texts."""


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
            spec.name: _fit_column(bound[spec.name], spec, batching.axes[spec.name], origin) for spec in inputs
        }
        lengths = {name: column.length for name, column in self._columns.items() if column.length is not None}
        if len(set(lengths.values())) > 1:
            counts = ", ".join(f"{length} for '{name}'" for name, length in lengths.items())
            raise DataError(f"{origin} holds different numbers of samples: {counts}. Give every input as many.")
        self.count = next(iter(lengths.values()), 1)
        if self.count == 0 or {bound[spec.name].shape[:1] for spec in inputs} == {(0,)}:
            raise DataError(f"{origin} is empty: it holds no samples. Give at least one.")
        key = label_key(name for name in arrays if name not in self._columns)
        self.labels = arrays[key] if key else None

    def sample(self, index: int, name: str, label: Label | None = None) -> Sample:
        values = {input_name: column.read(index) for input_name, column in self._columns.items()}
        return Sample(name, values, label(index) if label else None)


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


def open_stack(
    arrays: Arrays, inputs: Sequence[TensorSpec], batching: Batching, origin: str, as_written: bool
) -> Dataset:
    block = Block(arrays, inputs, batching, origin)
    labels = None if block.labels is None else labels_of_array(block.labels, block.count, origin, as_written)
    dataset = Dataset(lambda index: block.sample(index, str(index)), range(block.count), batching)
    return replace(dataset, feed_sizes=frozenset({block.count}), array_names=block.names).with_labels(labels)


def open_feeds(
    load: Callable[[int], Arrays],
    names: Sequence[str],
    inputs: Sequence[TensorSpec],
    batching: Batching,
    as_written: bool,
) -> tuple[Dataset, list[str]]:
    """Every feed is checked now and read later. Also gives the name of each sample's feed."""
    is_labelled = Block(load(0), inputs, batching, names[0]).labels is not None

    @lru_cache(maxsize=1)
    def block_at(number: int) -> tuple[Block, Label | None]:
        block = Block(load(number), inputs, batching, names[number])
        if (block.labels is not None) != is_labelled:
            raise DataError(f"Only one of {names[0]} and {names[number]} has labels. Give them in all feeds or none.")
        if (labels := block.labels) is None:
            return block, None
        if as_written and block.count == 1 and labels.shape[:1] != (1,):  # Like an input, it may lack the batch axis.
            labels = labels[...][np.newaxis]
        return block, labels_in_array(labels, block.count, names[number], as_written)

    counts: list[int] = []
    held: set[str] = set()
    class_names: list[Cell] = []
    for name, (block, label) in zip(names, map(block_at, range(len(names))), strict=True):
        counts.append(block.count)
        held |= block.names
        if label and not as_written and isinstance(label(0), str):
            class_names += (Cell(name, row + 1, label(row)) for row in range(block.count))
    starts = [0, *accumulate(counts)]
    if 0 < len(class_names) < starts[-1]:
        raise DataError(f"{class_names[0].file} names its classes, and other feeds number them. Do one or the other.")

    def read(index: int) -> Sample:
        number = bisect_right(starts, index) - 1
        (block, label), row = block_at(number), index - starts[number]
        name = names[number] if counts[number] == 1 else f"{names[number]}[{row}]"
        return replace(block.sample(row, name, label), feed=number)

    owners = [name for name, count in zip(names, counts, strict=True) for _ in range(count)]
    dataset = Dataset(read, range(starts[-1]), batching, is_labelled)
    dataset = replace(dataset, feed_sizes=frozenset(counts), array_names=frozenset(held))
    return dataset.with_labels(class_labels(class_names) if class_names else None), owners


def readable_twice(source: Data) -> Data:
    if isinstance(source, Sequence | Mapping) or hasattr(source, "__array__") or not isinstance(source, Iterable):
        return source
    items: Iterator[Any] = iter(source)
    first = list(islice(items, 1))
    return [*first, *items] if first and is_text(first[0]) else _Spool(chain(first, items))


def open_sequence(
    feeds: Sequence[FeedLike], inputs: Sequence[TensorSpec], batching: Batching, as_written: bool
) -> Dataset:
    if not len(feeds):
        raise DataError("The data is empty: it gave no feeds. Give at least one; a generator can be read only once.")
    names = [f"feed {number}" for number in range(len(feeds))]
    return open_feeds(lambda number: as_arrays(feeds[number]), names, inputs, batching, as_written)[0]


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

    def __getitem__(self, number: int) -> Arrays:  # type: ignore[override]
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


@dataclass(frozen=True)
class Column:
    """One input's value for each sample, without the batch axis."""

    length: int | None
    """None if one value serves every sample."""
    read: Callable[[int], np.ndarray]


def _fit_column(array: Array, spec: TensorSpec, axis: int | None, origin: str) -> Column:
    _check_type(array.dtype, spec, origin)
    wanted = spec.shape and tuple(dim for index, dim in enumerate(spec.shape) if index != axis)
    for adapt in (_as_it_is, _by_unit_axes, _by_moving_channels):
        for sample_axis, shape in _readings(array.shape, axis):
            if change := adapt(shape, shape if wanted is None else wanted):
                length = None if sample_axis is None else array.shape[sample_axis]
                if length is None and axis is not None:
                    length = 1
                elif length == 1 and sample_axis:  # One initial state.
                    length = None
                return Column(length, partial(_read_sample, array, sample_axis, change, spec, origin))
    raise DataError(
        f"Input '{spec.name}' has shape {format_shape(spec.shape or ())}, but {origin} holds "
        f"{format_shape(array.shape)} for it. Save samples of the input's shape, stacked on the first axis."
    )


def _read_sample(
    array: Array, axis: int | None, change: Change, spec: TensorSpec, origin: str, index: int
) -> np.ndarray:
    where: Index = ... if axis is None else (*[slice(None)] * axis, index % array.shape[axis], ...)
    return _convert(change(array[where]), spec, origin)


def _readings(shape: Shape, batch_axis: int | None) -> Iterator[tuple[int | None, Shape]]:
    """Each axis that could count the samples (None: there is one), with a sample's shape, likeliest first."""
    axes = [None, 0] if batch_axis is None else [batch_axis, 0, None]
    for axis in dict.fromkeys(axes):
        if axis is None or axis < len(shape):
            yield axis, tuple(size for index, size in enumerate(shape) if index != axis)


def _fits(shape: Sequence[int], wanted: Dims) -> bool:
    return len(shape) == len(wanted) and all(
        isinstance(dim, str) or dim == size for size, dim in zip(shape, wanted, strict=True)
    )


def _as_it_is(shape: Shape, wanted: Dims) -> Change | None:
    return np.asarray if _fits(shape, wanted) else None


def _by_unit_axes(shape: Shape, wanted: Dims) -> Change | None:
    """28x28 for 1x28x28, or a stack of feeds that each have a batch of one."""
    needed = [dim for dim in wanted if dim != 1]
    for sizes in ([size for size in shape if size != 1], shape[1:] if shape[:1] == (1,) else shape):
        if _fits(sizes, needed):
            remaining = iter(sizes)
            target = tuple(1 if dim == 1 else next(remaining) for dim in wanted)
            return lambda value: value.reshape(target)
    return None


def _by_moving_channels(shape: Shape, wanted: Dims) -> Change | None:
    """HWC for CHW or the reverse, where only one axis can be the channels."""
    shape = shape[1:] if len(shape) == 4 and shape[0] == 1 else shape
    if len(shape) != 3 or len(wanted) != 3:
        return None
    small = [axis for axis, size in enumerate(shape) if size <= MAX_CHANNELS]
    if small == [2] and wanted[0] == shape[2] and _fits(shape[:2], wanted[1:]):
        return lambda value: value.reshape(shape).transpose(2, 0, 1)
    if small == [0] and wanted[2] == shape[0] and _fits(shape[1:], wanted[:2]):
        return lambda value: value.reshape(shape).transpose(1, 2, 0)
    return None


def _check_type(dtype: np.dtype, spec: TensorSpec, origin: str) -> None:
    """Integers are not made floats, since nothing says how they should be scaled."""
    if is_float(spec.dtype):
        convertible = is_float(dtype) or dtype.kind == "b"
    else:
        family = next((kinds for kinds in ("biu", "OSUT") if spec.dtype.kind in kinds), spec.dtype.kind)
        convertible = dtype.kind in family
    if not convertible:
        scaling = ", scaled as the model expects" if is_float(spec.dtype) and dtype.kind in "iu" else ""
        if spec.dtype == np.uint8 and is_float(dtype):
            scaling = ": for an image, its pixels from 0 to 255, before any normalising"
        raise DataError(
            f"Input '{spec.name}' has type {spec.dtype}, but {origin} holds {dtype} for it. "
            f"Save the samples as {spec.dtype}{scaling}."
        )


def _convert(value: np.ndarray, spec: TensorSpec, origin: str) -> np.ndarray:
    if value.dtype == spec.dtype:
        return value
    if value.dtype.kind in "SU":
        return value.astype(str).astype(object)
    with np.errstate(over="ignore"):
        converted = value.astype(spec.dtype)
    lost = np.isfinite(value) & ~np.isfinite(converted) if is_float(spec.dtype) else converted != value
    if lost.any():
        raise DataError(
            f"{origin} holds {value[lost][0]} for input '{spec.name}', which its type, {spec.dtype}, cannot hold. "
            "Check that this is the right array."
        )
    return converted
