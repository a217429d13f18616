"""What code that takes both numbers and terms calls in place of Python's and NumPy's functions."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeVar

import numpy as np

from halfstep.ir.sizes.terms import Table, Term, apply, bounds_of, is_one, is_real, make_table, same

T = TypeVar("T")

_I64, _F64 = np.dtype(np.int64), np.dtype(np.float64)


def is_fixed(*values: object) -> bool:
    return not any(isinstance(value, Term) for value in values)


def always(predicate: Any) -> bool:
    """Whether a comparison is known to hold at all sizes."""
    return not isinstance(predicate, Term) and bool(predicate)


def guard(predicate: Any) -> None:
    """Hold the program to sizes for which a comparison comes out as it does at the hints."""
    bool(predicate)


def typical(value: T) -> T:
    return value.typical if isinstance(value, Term) else value


def lower_bound(size: int) -> int:
    return bounds_of(size)[0]


def upper_bound(size: int) -> int:
    return bounds_of(size)[1]


def is_stretched(size: int, whole: int) -> bool:
    """Whether an axis of this size is broadcast to make one of that. A guard decides what their terms do not."""
    return is_one(size) or bool(not same(size, whole) and size != whole)


def smallest(*values: Any) -> Any:
    return reduce(lambda a, b: apply("minimum", a, b), values)


def largest(*values: Any) -> Any:
    return reduce(lambda a, b: apply("maximum", a, b), values)


def clamped(value: Any, low: Any, high: Any) -> Any:
    return smallest(largest(value, low), high)


def choose(condition: Any, if_true: Any, if_false: Any) -> Any:
    return apply("choose", condition, if_true, if_false)


def in_float32(value: Any) -> Any:
    return apply("single", value)


def divide_up(count: Any, size: Any) -> Any:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return divide_up(count, multiple) * multiple


def arange(count: int) -> np.ndarray:
    return make_table("arange", (count,), (count,), _I64) if isinstance(count, Term) else np.arange(count)  # type: ignore[return-value]


def as_array(value: Any) -> np.ndarray:
    """A term as a table, with no axes if it is one number."""
    if isinstance(value, Term) and not isinstance(value, Table):
        return make_table("view", (value,), (), _F64 if value.is_real else _I64)  # type: ignore[return-value]
    return value if isinstance(value, Table) else np.asarray(value)  # type: ignore[return-value]


def joined(parts: Iterable[Any]) -> np.ndarray:
    """Numbers and arrays end to end, as one vector."""
    args = tuple(part.item() if isinstance(part, np.generic) else part for part in parts)
    if is_fixed(*args):
        return np.concatenate([np.ravel(part) for part in args])
    count = sum(getattr(part, "size", 1) for part in args)
    return make_table("join", args, (count,), _F64 if any(map(is_real, args)) else _I64)  # type: ignore[return-value]


def stacked(columns: Sequence[Any]) -> np.ndarray:
    """Vectors of one length as the columns of a matrix."""
    if is_fixed(*columns):
        return np.stack(columns, axis=1)
    places = np.arange(len(columns))
    return reduce(lambda rest, at: choose(places == at, columns[at][:, None], rest), places[1:], columns[0][:, None])


@dataclass(frozen=True)
class _Indices:
    """A `range` that has terms."""

    start: int
    count: int
    step: int

    @property
    def stop(self) -> int:
        return self.start + self.count * self.step

    def __getitem__(self, place: int) -> int:
        return (self.stop if place < 0 else self.start) + place * self.step

    def __iter__(self) -> Any:
        return iter(range(self.start, self.stop, self.step))

    def __len__(self) -> int:
        return operator.index(self.count)

    def __bool__(self) -> bool:
        return bool(self.count > 0)


def indices(start: int, count: int, step: int = 1) -> range:
    if is_fixed(start, count, step):
        return range(start, start + count * step, step)
    return _Indices(start, count, step)  # type: ignore[return-value]


def all_indices(size: int) -> range:
    return indices(0, size)


def count_of(span: range) -> int:
    return span.count if isinstance(span, _Indices) else len(span)
