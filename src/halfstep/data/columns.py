"""Fits a user's array to a model's input: its type, and which of its axes hold the samples."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from halfstep.data.arrays import Array
from halfstep.errors import DataError
from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Shape, TensorSpec

Dims = Sequence[int | str]
Change = Callable[[np.ndarray], np.ndarray]

MAX_CHANNELS = 4


@dataclass(frozen=True)
class Column:
    """One input's value for each sample, without the batch axis."""

    length: int | None
    """None if one value serves every sample."""
    read: Callable[[int], np.ndarray]


def sample_dims(spec: TensorSpec, axis: int | None) -> Dims | None:
    if spec.shape is None:
        return None
    return tuple(dim for index, dim in enumerate(spec.shape) if index != axis)


def fit_column(array: Array, spec: TensorSpec, axis: int | None, origin: str) -> Column:
    _check_type(array.dtype, spec, origin)
    wanted = sample_dims(spec, axis)
    for adapt in (_as_it_is, _by_unit_axes, _by_moving_channels):
        for sample_axis, shape in _readings(array.shape, axis):
            if change := adapt(shape, shape if wanted is None else wanted):
                length = None if sample_axis is None else array.shape[sample_axis]
                if length is None and axis is not None:
                    length = 1
                elif length == 1 and sample_axis:  # One initial state.
                    length = None
                return Column(length, _reader(array, sample_axis, change, spec, origin))
    raise DataError(
        f"Input '{spec.name}' has shape {format_shape(spec.shape or ())}, but {origin} holds "
        f"{format_shape(array.shape)} for it. Save samples of the input's shape, stacked on the first axis."
    )


def _reader(
    array: Array, sample_axis: int | None, change: Change, spec: TensorSpec, origin: str
) -> Callable[[int], np.ndarray]:
    def read(index: int) -> np.ndarray:
        where: Any = ...
        if sample_axis is not None:
            where = (*[slice(None)] * sample_axis, index % array.shape[sample_axis], ...)
        return _convert(change(array[where]), spec, origin)

    return read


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


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or "float" in dtype.name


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
