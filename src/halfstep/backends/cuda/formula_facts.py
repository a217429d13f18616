"""What can be told of a formula's steps before it runs, which lets a kernel use cheaper instructions for them."""

import math
from collections.abc import Sequence

import numpy as np

from halfstep.backends.strided import Strided
from halfstep.ir.sizes.arithmetic import is_fixed
from halfstep.layers.expression import Formula, Step
from halfstep.layers.tensor import BYTES, F32, I32

Pattern = tuple | str | float
"""(op, arguments...), a name that stands for any step, or a number."""

_FAR_FROM_OVERFLOW = 1e36


class FormulaFacts:
    def __init__(self, formula: Formula, operands: Sequence[Strided]) -> None:
        self._steps, self._results, self._operands = formula.steps, formula.results, operands
        self._bounds: dict[int, float] = {}

    def match(self, position: int, pattern: Pattern) -> dict[str, int] | None:
        """The step that each name stands for."""
        step, found = self._steps[position], dict[str, int]()
        if isinstance(pattern, str):
            return {pattern: position}
        if not isinstance(pattern, tuple):
            return found if step.op == "literal" and step.number == pattern else None
        if step.op != pattern[0]:
            return None
        for arg, part in zip(step.args, pattern[1:], strict=True):
            inner = self.match(arg, part)
            if inner is None or any(found.setdefault(name, at) != at for name, at in inner.items()):
                return None
        return found

    def constant(self, position: int) -> np.ndarray | None:
        op, _, _, number = self._steps[position]
        if op == "literal":
            return np.asarray(number)
        data = self._operands[int(number)].buffer.data if op == "load" else None
        return data if is_fixed(data) else None

    def equals(self, position: int, number: float) -> bool:
        return (known := self.constant(position)) is not None and bool(np.all(known == number))

    def shifted_byte(self, position: int) -> tuple[int, int] | None:
        """If the step is a widened byte, perhaps with a small number added: the byte's step, and that number."""
        op, args, dtype, _ = self._steps[position]
        if op == "cast" and dtype == I32:
            return self.shifted_byte(args[0])
        if op == "add" and dtype == I32 and (added := self._steps[args[1]]).op == "literal":
            inner = self.shifted_byte(args[0]) if abs(added.number) <= 256 else None
            return inner and (inner[0], inner[1] + int(added.number))
        return (position, 0) if dtype in BYTES else None

    def is_finite(self, position: int) -> bool:
        """Whether the step is surely finite, as what follows from integers by a few sums and products is."""
        return self._bound(position) < math.inf

    def is_shifted(self, position: int) -> bool:
        """Whether a step is only scaled and then has a number added, so that only its absolute error matters."""
        return position not in self._results and all(
            any(self._steps[arg].op == "literal" and self._steps[arg].number for arg in step.args)
            and (step.op == "add" or (step.op == "mul" and self.is_shifted(index)))
            for index, step in self._readers(position)
        )

    def is_rising(self, position: int) -> bool:
        """Whether the step never falls as the core rises, and reads nothing else but constants."""
        op, args, dtype, _ = self._steps[position]
        if op == "core" or (op == "cast" and dtype.kind not in "biu"):
            return all(map(self.is_rising, args))
        if op not in ("add", "sub", "mul", "div", "at_least", "at_most", "quantize"):
            return False
        known = self.constant(args[1])
        is_kept = known is not None and self.is_finite(args[1]) and (op not in ("mul", "div") or np.all(known > 0))
        return bool(is_kept) and self.is_rising(args[0])

    def levels_per_unit(self, position: int) -> float:
        """The most by which a byte moves if this step is off by 1. Infinite unless it is only scaled and quantised."""

        def through(index: int, step: Step) -> float:
            if step.op == "quantize":
                return 1
            factor = self.constant(step.args[1]) if step.op == "mul" else np.ones(()) if step.op == "add" else None
            return math.inf if factor is None else self.levels_per_unit(index) * float(np.abs(factor).max())

        levels = sum(through(*reader) for reader in self._readers(position))
        return math.inf if position in self._results or math.isnan(levels) else levels

    def _readers(self, position: int) -> list[tuple[int, Step]]:
        return [(index, step) for index, step in enumerate(self._steps) if position in step.args]

    def _bound(self, position: int) -> float:
        """On the step's size. It is infinite if the step may be NaN."""
        if position not in self._bounds:
            bound = self._find_bound(position)
            self._bounds[position] = bound if bound < _FAR_FROM_OVERFLOW else math.inf
        return self._bounds[position]

    def _find_bound(self, position: int) -> float:
        op, args, dtype, _ = self._steps[position]
        if (known := self.constant(position)) is not None:
            return float(np.abs(known.astype(np.float64)).max(initial=0))
        if dtype.kind in "iu":
            return 2.0 ** (8 * dtype.itemsize)
        bounds = [self._bound(arg) for arg in args]
        if dtype != F32 or math.inf in bounds:
            return math.inf
        if op in ("sigmoid", "tanh", "erf"):
            return 1
        if op == "mul":
            return math.prod(bounds)
        return sum(bounds) if op in ("cast", "add", "sub", "max", "min", "at_least", "at_most") else math.inf
