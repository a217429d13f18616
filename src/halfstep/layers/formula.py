"""A formula is an expression flattened to steps. It names no tensor, so layers with the same one share a kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from halfstep.layers.expression import Expr, Watch, needed_watch, walk
from halfstep.layers.tensor import Tensor


class Step(NamedTuple):
    """`args` are earlier steps. `number` is a literal's value, the position of a load's operand, or a cast's watch."""

    op: str
    args: tuple[int, ...]
    dtype: np.dtype
    number: float = 0

    @property
    def watch(self) -> Watch:
        return Watch(int(self.number)) if self.op == "cast" else Watch.NOTHING


@dataclass(frozen=True)
class Formula:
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
