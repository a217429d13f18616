"""Numbers and arrays that follow from the inputs' free dimensions, and stand in for ints, floats and NumPy's arrays.

Each term has a hint: its value at the sizes being lowered. Arithmetic and comparisons build further terms. Wherever
Python needs a real value, as `if`, `min`, `range` and `repr` do, it gets the hint's, and the trace records a guard that
holds the program to it. So code that knows nothing of terms is right for every size that passes the guards.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from itertools import zip_longest
from typing import Any, TypeVar

import numpy as np

from halfstep.ir.lazy import cached_property
from halfstep.ir.sizes import polynomials
from halfstep.ir.sizes.operations import ON_ARRAYS, ON_NUMBERS, PREDICATES, REAL_RESULTS, WHOLE_RESULTS
from halfstep.ir.sizes.polynomials import Bounds, Polynomial
from halfstep.ir.sizes.simplification import SIMPLIFIERS, compared

T = TypeVar("T")

_ANY_INTEGER = -(2**63), 2**63


class Trace:
    """The terms of one program, and what it has assumed about them."""

    def __init__(self) -> None:
        self.terms: list[Any] = []
        """By number. A term comes after those that it is made from."""
        self.guards: dict[Size, bool] = {}
        """Whether each of these must be other than zero."""
        self.equations: list[Size] = []
        """Those that were found to be zero, for `solving` to work through."""
        self.replacements: dict[Term, Any] = {}
        self.is_pinned = False
        """Whether something needed a size itself, so that the program serves no other."""
        self.is_closed = False
        self._made: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if (made := self._made.get(key)) is None:
            made = self._made[key] = make()
        return made

    def scalar(self, op: str, args: tuple, bounds: Bounds = _ANY_INTEGER, real: bool = False) -> Any:
        """The operation as it is written, with no simplification."""

        def make() -> Term:
            made = Real(self, op, args, True) if real else Size(self, op, args, (0, 1) if op in PREDICATES else bounds)
            return _valued(made)

        term = self.once((op, real, *args), make)
        return self.replacements.get(term, term)

    def size_of(self, polynomial: Polynomial, bounds: Bounds = _ANY_INTEGER) -> Any:
        numbers = sorted({number for monomial in polynomial for number in monomial})
        if not numbers:
            return polynomial.get((), 0)
        if polynomial == self.terms[numbers[0]].polynomial:
            return self.terms[numbers[0]]

        def make() -> Size:
            size = Size(self, "sum", tuple(self.terms[number] for number in numbers), bounds)
            size.polynomial = polynomial
            return _valued(size)

        size = self.once(frozenset(polynomial.items()), make)
        size.bounds = max(bounds[0], size.bounds[0]), min(bounds[1], size.bounds[1])
        return size


def _operator(op: str) -> Callable[[Any, Any], Any]:
    return lambda a, b: apply(op, a, b) if isinstance(b, _OPERANDS) else NotImplemented


def _reflected(op: str) -> Callable[[Any, Any], Any]:
    return lambda a, b: apply(op, b, a) if isinstance(b, _OPERANDS) else NotImplemented


class Term:
    """A trace makes each term once, so terms that are written alike are one object, and hash alike."""

    hint: Any
    typical: Any
    """The value at sizes so large that no dimension is 1, for choices that affect only speed."""
    shape: tuple[int, ...] = ()

    def __init__(self, trace: Trace, op: str, args: tuple, is_real: bool) -> None:
        self.trace, self.op, self.args, self.is_real, self.number = trace, op, args, is_real, len(trace.terms)
        trace.terms.append(self)

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _operator("multiply"), _reflected("multiply")
    __and__, __rand__ = __mul__, __rmul__  # Only of predicates, which are 0 or 1.
    __truediv__, __rtruediv__ = _operator("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _operator("remainder"), _reflected("remainder")
    __lt__, __gt__, __eq__ = _operator("less"), _reflected("less"), _operator("equal")
    __hash__ = object.__hash__

    def __le__(self, other: Any) -> Any:
        return _negated(self > other)

    def __ge__(self, other: Any) -> Any:
        return _negated(self < other)

    def __ne__(self, other: Any) -> Any:
        return _negated(self == other) if isinstance(other, _OPERANDS) else NotImplemented

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return apply("maximum", self, -self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __floor__(self) -> Any:
        return apply("floor", self)

    def __ceil__(self) -> Any:
        return -apply("floor", -self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any) -> Any:
        name = ufunc.__name__
        if name in _BY_UFUNC:
            return _BY_UFUNC[name](*operands)
        if method == "__call__" and name in ON_NUMBERS and name != "floor":
            return apply(name, *operands)
        return getattr(ufunc, method)(*(each.pinned() if isinstance(each, Term) else each for each in operands))

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __int__(self) -> int:
        return int(self.pinned())

    def __float__(self) -> float:
        return float(self.pinned())

    def __repr__(self) -> str:
        """Kernels are cached by their text, so a size that gets into it must hold."""
        return f"<term {self.number}, {self.op}>" if self.trace.is_closed else repr(self.pinned())

    def pinned(self) -> Any:
        """The hint, to which the program is then held."""
        if isinstance(holds := self == self.hint, Term):
            self.trace.is_pinned |= bounds_of(self) != (0, 1)
            bool(holds)
        return self.hint

    def computed(self, value_of: Callable[[Any], Any]) -> Any:
        """From the values of the terms that it is made from."""
        values = [value_of(arg) if isinstance(arg, Term) else arg for arg in self.args]
        return (ON_ARRAYS if isinstance(self.args[0], Table) else ON_NUMBERS)[self.op](*values)


class Real(Term):
    """A float64."""


class Size(Term):
    """An integer: a polynomial whose factors are free dimensions, or quotients and the like that do not simplify."""

    def __init__(self, trace: Trace, op: str, args: tuple, bounds: Bounds) -> None:
        super().__init__(trace, op, args, False)
        self.polynomial: Polynomial = {(self.number,): 1}
        self.bounds = bounds
        """The least and the most that it can be, given the guards so far."""

    def __index__(self) -> int:
        return int(self)

    def __bool__(self) -> bool:
        low, high = bounds_of(self)
        if low > 0 or high < 0 or low == high:
            return bool(low or high)
        if self not in self.trace.guards:
            assert not self.trace.is_closed, "a size was tested after its program was made"
            self.trace.guards[self] = bool(self.hint)
            self._learn(bool(self.hint))
        return bool(self.hint)

    def computed(self, value_of: Callable[[Any], Any]) -> int:
        if self.op != "sum":
            return int(super().computed(value_of))
        return polynomials.evaluated(self.polynomial, lambda number: value_of(self.trace.terms[number]))

    def latest_bounds(self) -> Bounds:
        if self.op == "sum":  # Its factors may have been narrowed since.
            low, high = polynomials.bounded(self.polynomial, lambda number: self.trace.terms[number].bounds)
            self.bounds = max(low, self.bounds[0]), min(high, self.bounds[1])
        return self.bounds

    def narrow(self, low: int, high: int) -> None:
        """Note bounds that the guards ensure, and what follows for the terms inside."""
        before = self.bounds
        low, high = self.bounds = max(low, before[0]), min(high, before[1])
        if self.bounds == before:
            return
        if low == high:
            self.trace.equations.append(self - low)
        inner = self.args[0]
        if self.op == "sum" and self.polynomial.keys() <= {(), (inner.number,)}:
            slope, start = self.polynomial[inner.number,], self.polynomial.get((), 0)
            least, most = (low - start, high - start) if slope > 0 else (start - high, start - low)
            inner.narrow(-(-least // abs(slope)), most // abs(slope))
        elif self.op == "positive" and low == high:
            inner.narrow(*((1, _ANY_INTEGER[1]) if low else (_ANY_INTEGER[0], 0)))
        elif self.op == "zero" and low == high:
            inner._learn(not low)

    def _learn(self, is_nonzero: bool) -> None:
        low, high = bounds_of(self)
        self.narrow(*((low + (low == 0), high - (high == 0)) if is_nonzero else (0, 0)))


class Table(Term):
    """An array, whose elements are computed as int64 or float64. `dtype` is what a kernel reads them as."""

    def __init__(self, trace: Trace, op: str, args: tuple, shape: tuple[int, ...], dtype: np.dtype) -> None:
        super().__init__(trace, op, args, dtype.kind == "f")
        self.shape, self.dtype = shape, dtype

    @cached_property
    def hint(self) -> np.ndarray:
        return self.computed(lambda term: term.hint)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def computed(self, value_of: Callable[[Any], Any]) -> np.ndarray:
        values = [value_of(each) if isinstance(each, Term) else each for each in (*self.args, *self.shape)]
        with np.errstate(all="ignore"):
            result = ON_ARRAYS[self.op](*values[: len(self.args)])
        return np.asarray(result, _wide(self.is_real)).reshape(values[len(self.args) :])

    def reshape(self, shape: Sequence[int]) -> Table:
        return make_table("view", (self,), tuple(shape), self.dtype)

    def ravel(self) -> Table:
        return self.reshape((self.size,))

    def __getitem__(self, index: tuple[slice | None, ...]) -> Table:
        """Only to add axes, as in `x[:, None]`."""
        assert all(each is None or each == slice(None) for each in index)
        sizes = iter(self.shape)
        return self.reshape([*(1 if each is None else next(sizes) for each in index), *sizes])

    def astype(self, dtype: Any) -> Table:
        """Floats are not made integers."""
        dtype = np.dtype(dtype)
        assert dtype.kind == "f" or not self.is_real
        held = apply("single", self) if dtype == np.float32 else self * 1.0 if dtype.kind == "f" else self
        return make_table("view", (held,), self.shape, dtype)

    def sum(self) -> Any:
        return self.trace.scalar("total", (self,), real=self.is_real)

    def argmin(self) -> Any:
        return self.trace.scalar("argmin", (self,))

    def all(self) -> bool:
        return not (self == 0).sum()

    def any(self) -> bool:
        return bool((self != 0).sum())

    def __bool__(self) -> bool:
        """Whether all its elements are true."""
        return self.all()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.pinned().astype(dtype or self.dtype)

    def pinned(self) -> np.ndarray:
        for term in closure([self]):
            if term.op == "dimension":
                term.pinned()
        return self.hint


_OPERANDS = Term, int, float, np.number, np.bool_, np.ndarray
_BY_UFUNC: dict[str, Callable[..., Any]] = {
    "absolute": abs,
    "negative": lambda x: -x,
    "bitwise_and": lambda a, b: apply("multiply", a, b),
    "greater": lambda a, b: apply("less", b, a),
    "less_equal": lambda a, b: _negated(apply("less", b, a)),
    "greater_equal": lambda a, b: _negated(apply("less", a, b)),
    "not_equal": lambda a, b: _negated(apply("equal", a, b)),
}


def _negated(predicate: Any) -> Any:
    return 1 - predicate if isinstance(predicate, Term) else not predicate


def _wide(is_real: bool) -> np.dtype:
    return np.dtype(np.float64 if is_real else np.int64)


def is_real(value: Any) -> bool:
    if isinstance(value, Term):
        return value.is_real
    return isinstance(value, float) or (isinstance(value, np.ndarray) and value.dtype.kind == "f")


def bounds_of(size: Any) -> Bounds:
    if isinstance(size, Size):
        return size.latest_bounds()
    return _ANY_INTEGER if isinstance(size, Term) else (size, size)


def closure(roots: Iterable[Any], known: Container[Any] = frozenset()) -> list[Any]:
    """The terms among the roots and what they are made from, short of the `known`, in an order to compute them in."""
    found: dict[int, Term] = {}
    waiting = list(roots)
    while waiting:
        if isinstance(term := waiting.pop(), Term) and term.number not in found and term not in known:
            found[term.number] = term
            waiting += (*term.args, *term.shape)
    return [found[number] for number in sorted(found)]


def dimension(trace: Trace, position: int, axis: int, hint: int) -> Any:
    """The size of an axis of the input at a position."""
    size = Size(trace, "dimension", (position, axis), (0, _ANY_INTEGER[1]))
    size.hint, size.typical = hint, 64 * max(hint, 2)
    return size


def apply(op: str, *operands: Any) -> Any:
    """One of `operations`, on any mixture of terms, numbers and arrays."""
    args = tuple([each.item() if isinstance(each, np.generic) else each for each in operands])
    term = next((each for each in args if isinstance(each, Term)), None)
    has_array = any(isinstance(each, np.ndarray | Table) for each in args)
    if term is None:
        return (ON_ARRAYS if has_array else ON_NUMBERS)[op](*args)
    real = op in REAL_RESULTS or any(map(is_real, args))
    if has_array:
        shape = broadcast_shapes(*(getattr(each, "shape", ()) for each in args))
        return make_table(op, args, shape, _wide(real and op not in WHOLE_RESULTS))
    if op == "choose" and (not isinstance(args[0], Term) or same(args[1], args[2])):
        return args[1] if isinstance(args[0], Term) or args[0] else args[2]
    if real:
        assert op not in ("floor_divide", "remainder")
        return term.trace.scalar(op, args, real=op not in WHOLE_RESULTS)
    if op in PREDICATES:
        return compared(op, *args)
    return term.trace.once(("simplified", op, *args), lambda: SIMPLIFIERS[op](term.trace, *args))


def make_table(op: str, args: tuple, shape: tuple[int, ...], dtype: np.dtype) -> Table:
    trace = next(each.trace for each in args if isinstance(each, Term))
    args = tuple(np.array(each, _wide(is_real(each))) if isinstance(each, np.ndarray) else each for each in args)
    key = [(each.dtype, each.shape, each.tobytes()) if isinstance(each, np.ndarray) else each for each in args]
    return trace.once((op, shape, dtype, *key), lambda: Table(trace, op, args, shape, dtype))


def same(a: Hashable, b: Hashable) -> bool:
    """Whether they are written alike, and so equal at all sizes. It needs no guard, and takes tuples too."""
    return hash(a) == hash(b) and (a is b or bool(a == b))


def is_one(size: int) -> bool:
    """At all sizes. A term that happens to be 1 is treated like any larger size, so one program serves both."""
    return not isinstance(size, Term) and size == 1


def hint_of(value: Any) -> Any:
    return value.hint if isinstance(value, Term) else value


def broadcast_shapes(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    result: tuple[int, ...] = ()
    for shape in shapes:
        if not result or not shape or same(shape, result):
            result = result or shape
        else:
            result = tuple([_broadcast(a, b) for a, b in zip_longest(result[::-1], shape[::-1], fillvalue=1)][::-1])
    return result


def _broadcast(a: int, b: int) -> int:
    if is_one(a) or is_one(b):
        return b if is_one(a) else a
    if hint_of(a) == hint_of(b) and a == b:
        return b if isinstance(a, Term) and not isinstance(b, Term) else a
    for small, large in ((a, b), (b, a)):
        if hint_of(small) == 1 and small == 1:
            return large
    raise ValueError(f"sizes of {hint_of(a)} and {hint_of(b)} do not broadcast")


def _valued(term: Term) -> Any:
    term.hint = term.computed(lambda each: each.hint)
    term.typical = term.hint if isinstance(term.args[0], Table) else term.computed(lambda each: each.typical)
    return term


def polynomial_of(size: Any) -> Polynomial:
    return size.polynomial if isinstance(size, Size) else polynomials.constant(size)
