"""One step of a recurrent layer, as products with the recurrent weights and formulas that every backend renders."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from halfstep.layers.expression import Expr, Formula, flatten, load
from halfstep.layers.tensor import F32, Tensor

Source = Literal["projected", "product", "state", "earlier", "vector"]


class CellOperand(NamedTuple):
    """A gate's projected input or recurrent product, a state, a result of the stage before, or a vector of weights."""

    source: Source
    number: int


class CellStage(NamedTuple):
    """Multiplies by the recurrent weights of some gates, and then applies a formula to each hidden unit.

    The first stage multiplies the hidden state. A second multiplies the first's first result.
    The last one's results are the new states, the hidden one first.
    """

    gates: range
    formula: Formula
    operands: tuple[CellOperand, ...]


class CellWriter:
    def __init__(self) -> None:
        self.stages: list[CellStage] = []
        self.vectors: list[Tensor] = []
        self._operands: dict[Tensor, CellOperand] = {}
        self._loads: dict[CellOperand, Expr] = {}

    def read(self, source: Source, number: int) -> Expr:
        if (operand := CellOperand(source, number)) not in self._loads:
            stand_in = Tensor(source, (), F32)
            self._operands[stand_in], self._loads[operand] = operand, load(stand_in)
        return self._loads[operand]

    def vector(self, tensor: Tensor) -> Expr:
        """`tensor` broadcasts to [directions, hidden]."""
        self.vectors.append(tensor)
        return self.read("vector", len(self.vectors) - 1)

    def add_stage(self, gates: range, results: Sequence[Expr]) -> None:
        formula, stand_ins = flatten(results)
        self.stages.append(CellStage(gates, formula, tuple(self._operands[each] for each in stand_ins)))
