"""Check one call's inputs against a model's."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from halfstep.errors import DataError
from halfstep.ir.graph import Feed, Shape, TensorSpec, ValueRange


def check_feed(specs: Sequence[TensorSpec], feed: Mapping[str, object]) -> dict[str, np.ndarray]:
    """The inputs in the model's order and types, each C-contiguous and aligned.

    Floats are rounded to the model's float type and integers converted to its integer type, if they fit. Any other
    change of type is refused, as it is more often a mistake (pixels that were never scaled, say) than meant.
    """
    if not isinstance(feed, Mapping):
        raise DataError(f"Inputs must be a dictionary of arrays, not {type(feed).__name__}. {_expected(specs)}")
    if len(feed) != len(specs) or any(spec.name not in feed for spec in specs):
        _check_names(specs, feed)
    checked: dict[str, Any] = {}
    for spec in specs:
        if spec.onnx_type is not None:
            checked[spec.name] = feed.get(spec.name)
        else:
            checked[spec.name] = array = _as_type(spec, feed[spec.name])
            check_shape(spec, array.shape)
            if spec.value_range:
                check_values(spec.name, array.ravel().tolist(), spec.value_range)
    return checked


def check_values(name: str, values: Sequence[int], limits: ValueRange) -> None:
    if not all(low <= each <= high for low, each, high in zip(limits.least, values, limits.most, strict=False)):
        raise DataError(
            f"Shape tensor {name!r} is given {format_shape(values)}, outside its profile of "
            f"{format_shape(limits.least)} to {format_shape(limits.most)}. Keep it from --minShapes to --maxShapes."
        )


def check_shape(spec: TensorSpec, shape: Shape) -> None:
    """Free dimensions that share a name may differ: only the nodes can tell whether they must be equal."""
    if spec.shape is not None and not _matches(shape, spec.shape):
        raise _wrong_shape(spec, shape)
    if spec.min_shape is not None and any(size < low for size, low in zip(shape, spec.min_shape, strict=False)):
        raise _out_of_range(spec.name, shape, "below the engine's minimum", spec.min_shape, "smaller --min-shapes")
    if spec.max_shape is not None and any(size > high for size, high in zip(shape, spec.max_shape, strict=False)):
        raise _out_of_range(spec.name, shape, "above the engine's maximum", spec.max_shape, "larger --max-shapes")


def shapes_of(feed: Feed) -> dict[str, Shape]:
    return {name: value.shape for name, value in feed.items()}


def format_shape(shape: Sequence[int | str | None]) -> str:
    separator = " x " if any(isinstance(size, str) and "x" in size for size in shape) else "x"
    return separator.join("?" if size is None else str(size) for size in shape) or "scalar"


def _expected(specs: Sequence[TensorSpec]) -> str:
    return f"The model's inputs are: {', '.join(repr(spec.name) for spec in specs) or 'none'}."


def _check_names(specs: Sequence[TensorSpec], feed: Mapping[str, object]) -> None:
    names = {spec.name for spec in specs}
    for name in feed:
        if name not in names:
            raise DataError(f"The model has no input named {name!r}. {_expected(specs)}")
    for spec in specs:
        if spec.name not in feed and not onnx.TypeProto.FromString(spec.onnx_type or b"").HasField("optional_type"):
            raise DataError(f"Input {spec.name!r} is missing. {_expected(specs)}")


def _as_type(spec: TensorSpec, value: Any) -> np.ndarray:
    try:
        is_only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
        array = np.asarray(np.from_dlpack(value) if is_only_dlpack else value, order="C")
    except (BufferError, ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"Input {spec.name!r} is not an array: {error}") from error
    if array.dtype == spec.dtype:
        return array if array.flags.aligned else array.copy()
    have, want = _kind(array.dtype), _kind(spec.dtype)
    plain_numbers = isinstance(value, int | list | tuple) and (have, want) == ("integer", "float")
    if have != want and not plain_numbers:
        raise DataError(f"Input {spec.name!r} has type {array.dtype}, but the model takes {spec.dtype}. Convert it.")
    if want == "string":
        return array.astype(str).astype(object)
    with np.errstate(over="ignore"):
        converted = array.astype(spec.dtype)
    kept = np.isfinite(converted) == np.isfinite(array) if want == "float" else converted == array
    if not kept.all():
        raise DataError(f"Input {spec.name!r} has {array.dtype} values that do not fit the model's {spec.dtype}.")
    return converted


def _kind(dtype: np.dtype) -> str:
    if dtype.kind in "OUST":
        return "string"
    return "float" if "float" in dtype.name else "integer" if "int" in dtype.name else dtype.kind


def _matches(shape: Shape, declared: Sequence[int | str]) -> bool:
    pairs = zip(declared, shape, strict=False)
    return len(shape) == len(declared) and all(isinstance(wanted, str) or wanted == size for wanted, size in pairs)


def _wrong_shape(spec: TensorSpec, shape: Shape) -> DataError:
    wanted = spec.shape or ()
    hint = ""
    if _matches((1, *shape), wanted):
        hint = " Add a batch axis."
    elif len(shape) == 4 and _matches((shape[0], shape[3], *shape[1:3]), wanted):
        hint = " It looks channels-last: transpose it to NCHW."
    elif len(shape) == 4 and _matches((shape[0], *shape[2:], shape[1]), wanted):
        hint = " It looks channels-first: transpose it to NHWC."
    return DataError(
        f"Input {spec.name!r} has shape {format_shape(shape)}, but the model takes {format_shape(wanted)}.{hint}"
    )


def _out_of_range(name: str, shape: Shape, side: str, limit: Shape, remedy: str) -> DataError:
    return DataError(
        f"Input {name!r} has shape {format_shape(shape)}, {side} of {format_shape(limit)}. Rebuild it with {remedy}."
    )


def paired_names(theirs: Sequence[TensorSpec], ours: Sequence[TensorSpec]) -> dict[str, str]:
    """By name, and then by position if as many are left on both sides."""
    shared = {spec.name for spec in theirs} & {spec.name for spec in ours}
    left = [[spec.name for spec in specs if spec.name not in shared] for specs in (theirs, ours)]
    renamed = dict(zip(*left, strict=True)) if len(left[0]) == len(left[1]) else {}
    return {spec.name: renamed.get(spec.name, spec.name) for spec in theirs if spec.name in shared | set(renamed)}
