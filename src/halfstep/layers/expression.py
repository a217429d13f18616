"""Elementwise expressions, as lowering builds and rewrites them. Backends get them flattened, as formulas.

Arithmetic is in float32, int32 or int64. Narrow types appear only as loads, casts and `quantize`.

    core, load, literal    the layer's own result, a tensor broadcast to the layer's shape, a number
    cast                   floats round to nearest even, and truncate towards an integer; its number is a `Watch`
    add sub mul div pow max min neg abs floor ceil round sqrt exp log tanh erf sigmoid sin cos
    at_least, at_most      one-sided clamps, which pass a NaN in their first argument
    quotient, remainder    of a division that rounds towards zero; an integer divisor is never 0 or -1
    shift_right            of integers, keeping the sign
    less less_equal equal is_nan and or xor not where
    quantize(x, zero)      saturate(rint(x) + zero); a NaN gives the type's highest value
    row_sum row_max row_min    along the last axis, which is kept
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from halfstep.ir.graph import Shape
from halfstep.ir.sizes.arithmetic import as_array
from halfstep.ir.sizes.terms import broadcast_shapes, is_one
from halfstep.layers.tensor import BOOL, BYTES, F16, F32, FLOATS, Tensor, constant

ROW_OPS = ("row_sum", "row_max", "row_min")
_PREDICATES = ("less", "less_equal", "equal", "is_nan")
_AT_MOST_ONE = ("sigmoid", "tanh", "erf", "sin", "cos")
_LARGEST_F16 = 65504.0


class Watch(IntEnum):
    """The finite values for which a cast to FP16 must report that they became infinite."""

    NOTHING = 0
    POSITIVE = 1
    BOTH_SIGNS = 2


@dataclass(eq=False, slots=True)
class Expr:
    """Never changed once made. Like tensors and values it is not frozen, which would slow lowering."""

    op: str
    args: tuple["Expr", ...]
    dtype: np.dtype
    shape: Shape
    tensor: Tensor | None = None
    number: float = 0
    only_for_storing: bool = False
    """A cast that narrows an operator's float32 result to the type that it is stored in. Fused readers skip it."""

    @property
    def constant(self) -> np.ndarray | None:
        if self.op == "literal":
            return np.array(self.number, self.dtype)
        return self.tensor.value if self.tensor else None

    @property
    def known(self) -> np.ndarray | None:
        """The constant, or else its table, if it follows from the free dimensions."""
        return self.tensor.table if self.tensor and self.tensor.value is None else self.constant

    def __add__(self, other: "Expr | float") -> "Expr":
        return apply("add", self, other)

    def __sub__(self, other: "Expr | float") -> "Expr":
        return apply("sub", self, other)

    def __mul__(self, other: "Expr | float") -> "Expr":
        return apply("mul", self, other)

    def __truediv__(self, other: "Expr | float") -> "Expr":
        return apply("div", self, other)


def core(dtype: np.dtype, shape: Shape) -> Expr:
    return Expr("core", (), dtype, shape)


def load(tensor: Tensor) -> Expr:
    while tensor.source and tensor.view and tensor.view.op == "expand":
        tensor = tensor.source
    return Expr("load", (), tensor.dtype, tensor.shape, tensor)


def literal(number: float, dtype: np.dtype = F32) -> Expr:
    """A number compiled into the kernel. Use `parameter` for one that differs from layer to layer."""
    return Expr("literal", (), dtype, (), number=number)


def parameter(values: np.ndarray | float, dtype: np.dtype = F32) -> Expr:
    array = as_array(values)
    if array.dtype != dtype:
        with np.errstate(over="ignore", invalid="ignore"):
            array = array.astype(dtype)
    return load(constant(array))


def apply(op: str, *args: Expr | float) -> Expr:
    """Plain numbers take the type of the last expression among the arguments."""
    terms = tuple([arg for arg in args if isinstance(arg, Expr)])
    dtype = terms[-1].dtype
    if len(terms) < len(args):
        terms = tuple([arg if isinstance(arg, Expr) else literal(arg, dtype) for arg in args])
    return Expr(op, terms, BOOL if op in _PREDICATES else dtype, broadcast_shapes(*[term.shape for term in terms]))


def cast(x: Expr, dtype: np.dtype, only_for_storing: bool = False, watch: Watch = Watch.NOTHING) -> Expr:
    if x.dtype == dtype:
        return x
    if x.only_for_storing and dtype == F32:
        return x.args[0]
    watch = watch if dtype == F16 and x.dtype == F32 else Watch.NOTHING
    if x.constant is not None and not needed_watch(x, watch):
        return parameter(x.constant, dtype)
    only_for_storing = only_for_storing and x.dtype == F32 and dtype in FLOATS
    return Expr("cast", (x,), dtype, x.shape, number=int(watch), only_for_storing=only_for_storing)


def needed_watch(x: Expr, watch: float) -> Watch:
    """The watch on a cast of `x`, less the signs that cannot overflow. Fusion can change them."""
    below, above = _may_leave_fp16(x) if watch else (False, False)
    return Watch.BOTH_SIGNS if below and watch == Watch.BOTH_SIGNS else Watch.POSITIVE if above else Watch.NOTHING


def _may_leave_fp16(x: Expr) -> tuple[bool, bool]:
    """Whether a finite value may lie below FP16's range, and above it."""
    if (known := x.constant) is not None:
        finite = known[np.isfinite(known)]
        return bool(np.any(finite < -_LARGEST_F16)), bool(np.any(finite > _LARGEST_F16))
    if x.op in _AT_MOST_ONE or (x.op == "cast" and x.args[0].dtype in (F16, BOOL, *BYTES)):
        return False, False
    if x.op in ("at_least", "at_most") and (bound := x.args[1].constant) is not None:
        below, above = _may_leave_fp16(x.args[0])
        if np.all(np.abs(bound) <= _LARGEST_F16):
            return below and x.op == "at_most", above and x.op == "at_least"
    is_silu = x.op == "mul" and x.args[1].op == "sigmoid" and x.args[1].args[0] is x.args[0]
    return not is_silu and x.op not in ("exp", "abs", "sqrt"), True


def is_one_per_row(shape: Shape) -> bool:
    return not shape or is_one(shape[-1])


def along_rows(op: str, x: Expr) -> Expr:
    return x if is_one_per_row(x.shape) else Expr(op, (x,), x.dtype, (*x.shape[:-1], 1))


def softmax(x: Expr) -> Expr:
    powers = apply("exp", x - along_rows("row_max", x))
    return powers * (literal(1) / along_rows("row_sum", powers))


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Every distinct subexpression, arguments first. Fusion keeps expressions shallow enough for recursion."""
    seen: dict[Expr, None] = {}
    for root in roots:
        _visit(root, seen)
    return list(seen)


def _visit(expr: Expr, seen: dict[Expr, None]) -> None:
    for arg in expr.args:
        if not arg.args:
            seen[arg] = None
        elif arg not in seen:
            _visit(arg, seen)
    seen[expr] = None


def substitute(root: Expr, replacement: Callable[[Tensor], Expr | None], new_core: Expr | None = None) -> Expr:
    """Replace the loads for which `replacement` gives an expression, and the core if there is a new one."""
    done: dict[Expr, Expr] = {}
    for expr in walk([root]):
        if expr.tensor is not None:
            done[expr] = replacement(expr.tensor) or expr
        elif not expr.args:
            done[expr] = new_core if new_core and expr.op == "core" else expr
        elif (args := tuple([done[arg] for arg in expr.args])) == expr.args:
            done[expr] = expr
        elif expr.op == "cast":
            done[expr] = cast(args[0], expr.dtype, expr.only_for_storing, Watch(int(expr.number)))
        else:
            shape = broadcast_shapes(*[arg.shape for arg in args])
            done[expr] = Expr(expr.op, args, expr.dtype, (*shape[:-1], 1) if expr.op in ROW_OPS else shape)
    return done[root]


class Step(NamedTuple):
    """`args` are earlier steps. `number` is a literal's value, the position of a load's operand, or a cast's watch.

    In its own copy of a formula, a backend may use that of any other step for a note.
    """

    op: str
    args: tuple[int, ...]
    dtype: np.dtype
    number: float = 0

    @property
    def watch(self) -> Watch:
        return Watch(int(self.number)) if self.op == "cast" else Watch.NOTHING


@dataclass(frozen=True)
class Formula:
    """Expressions flattened to steps. It names no tensor, so layers with the same formula share a kernel."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]

    def uses(self, *ops: str) -> bool:
        return any(step.op in ops for step in self.steps)


def flatten(results: Sequence[Expr]) -> tuple[Formula, tuple[Tensor, ...]]:
    """The formula and its operands. Equal subexpressions become one step."""
    steps: dict[tuple, int] = {}
    operands: dict[Tensor, int] = {}
    position: dict[Expr, int] = {}
    for expr in walk(results):
        number = expr.number if expr.tensor is None else operands.setdefault(expr.tensor, len(operands))
        number = int(needed_watch(expr.args[0], number)) if number and expr.op == "cast" else number
        step = (expr.op, tuple([position[arg] for arg in expr.args]), expr.dtype, number)
        position[expr] = steps.setdefault(step, len(steps))
    return Formula(tuple(map(Step._make, steps)), tuple(position[result] for result in results)), tuple(operands)


def unflatten(formula: Formula, operands: Sequence[Tensor], shape: tuple[int, ...]) -> list[Expr]:
    """The results as expressions of `shape` again, so that a backend can build on them."""
    exprs: list[Expr] = []
    for step in formula.steps:
        tensor = operands[int(step.number)] if step.op == "load" else None
        exprs.append(Expr(step.op, tuple(exprs[arg] for arg in step.args), step.dtype, shape, tensor, step.number))
    return [exprs[result] for result in formula.results]
