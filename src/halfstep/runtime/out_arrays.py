"""The checks of the arrays that a caller gives a call to fill."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from halfstep.backends.base import Backend
from halfstep.errors import DataError
from halfstep.ir.graph import TensorSpec


def check_out(out: Mapping[str, object], outputs: Sequence[TensorSpec], backend: Backend) -> None:
    if not isinstance(out, Mapping):
        raise DataError(f"`out` must be a dictionary of arrays, as `run` returns, not {type(out).__name__}.")
    specs = {spec.name: spec for spec in outputs}
    for name, array in out.items():
        if name not in specs:
            raise DataError(f"The model has no output named {name!r}. It has: {', '.join(map(repr, specs))}.")
        spec = specs[name]
        fits = isinstance(array, np.ndarray) and array.dtype == spec.dtype and array.flags.writeable
        if not fits and spec.onnx_type is None:
            backend.check_fillable(array, spec)


def apart_from_outputs(inputs: list[object], out: Mapping[str, object], backend: Backend) -> list[object]:
    """The inputs, with a copy in place of each that an output would overwrite. Overlapping outputs are refused."""
    arrays: list[Any] = [*out.values(), *inputs]
    if all(type(each) is np.ndarray and each.base is None for each in arrays) and (
        len(set(map(id, arrays))) == len(arrays)
    ):
        return inputs
    names = list(out)
    labels = [*names, *["input"] * len(inputs)]
    arrays = [backend.as_array(each, label) for label, each in zip(labels, arrays, strict=True)]
    apart = list(inputs)
    for first, second in _close_pairs(arrays):
        if second < len(names):
            if not isinstance(arrays[first], np.ndarray) or np.shares_memory(arrays[first], arrays[second]):
                raise DataError(
                    f"out[{names[first]!r}] and out[{names[second]!r}] share memory. Give each output its own array."
                )
        elif first < len(names):
            array = arrays[second]
            apart[second - len(names)] = array.copy() if isinstance(array, np.ndarray) else array.clone()
    return apart


def _close_pairs(arrays: Sequence[object]) -> Iterator[tuple[int, int]]:
    """The positions, lower first, of each two arrays whose spans of addresses meet."""
    open_spans: list[tuple[int, int]] = []
    for start, end, place in sorted((*_span(array), place) for place, array in enumerate(arrays)):
        if start < end:
            open_spans = [span for span in open_spans if span[0] > start]
            yield from ((min(place, other), max(place, other)) for _, other in open_spans)
            open_spans.append((end, place))


def _span(array: Any) -> tuple[int, int]:
    """A strided tensor has none, as a GPU program reads a dense copy of it. Nor has a sequence or a map."""
    if isinstance(array, np.ndarray):
        return byte_bounds(array) if array.size else (0, 0)
    if hasattr(array, "data_ptr") and array.is_contiguous():
        return array.data_ptr(), array.data_ptr() + array.nbytes
    return 0, 0
