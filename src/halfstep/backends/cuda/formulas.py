"""Renders a formula as Triton source. Each step is rounded on its own, as the reference rounds it."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from halfstep.backends.cuda.source import TYPES, Source
from halfstep.backends.cuda.tile import Tile
from halfstep.backends.layout import PlacedLayer
from halfstep.backends.strided import Strided
from halfstep.layers.expression import Watch
from halfstep.layers.formula import Formula, Step
from halfstep.layers.tensor import BF16, BOOL, BYTES, F8, F16, F32, FLOATS, I8, I32, LARGEST_F8
from halfstep.lowering.overflow import LEAST_OVERFLOW

COMBINERS = {"sum": "{0} + {1}", "max": "hs.maximum({0}, {1})", "min": "hs.minimum({0}, {1})"}

_OPS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "tl.div_rn({0}, {1})",
    "neg": "{0} * -1",
    "max": COMBINERS["max"],
    "min": COMBINERS["min"],
    "at_least": "tl.where({0} < {1}, {1}, {0})",
    "at_most": "tl.where({0} > {1}, {1}, {0})",
    **{op: f"tl.{op}({{0}})" for op in ("abs", "floor", "ceil", "exp", "log", "erf", "sin", "cos")},
    "round": "hs.rint({0})",
    "sqrt": "tl.sqrt_rn({0})",
    "pow": "hs.power({0}, {1})",
    "tanh": "hs.tanh({0})",
    "sigmoid": "1.0 / (1.0 + tl.exp(-{0}))",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    "is_nan": "{0} != {0}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "{0} == 0",
    "where": "tl.where({0}, {1}, {2})",
}
_CLAMPS = {"at_least": "max", "at_most": "min"}
_GELU = "mul", "x", ("add", ("mul", ("erf", ("mul", "x", math.sqrt(0.5))), 0.5), 0.5)
_MULTIPLY_ADDS = ("add", ("mul", "a", "b"), "c"), ("add", "c", ("mul", "a", "b"))
_FP8_CLAMP = "at_most", ("at_least", "x", -LARGEST_F8), LARGEST_F8
_LARGEST_FACTOR = 1e20  # Times any int32, it is still far from overflow.


def identity_for(op: str, dtype: np.dtype) -> float:
    """What a sum, max or min starts from."""
    lowest, highest = (-np.inf, np.inf) if dtype in FLOATS else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return {"sum": 0, "max": lowest, "min": highest}[op]


def converted(value: str, have: np.dtype, want: np.dtype) -> str:
    if have == want:
        return value
    if have in BYTES and want == F32:
        return f"hs.small_to_float({value})"
    if have in (F8, F16, BF16) and want != F32:
        value = f"{value}.to(tl.float32)"
    return f"({value} != 0)" if want == BOOL else f"{value}.to({TYPES[want]})"


def scalar_in(place: Strided) -> np.ndarray | None:
    """The one value of a constant that has only one."""
    data = place.buffer.data
    return None if data is None or any(place.strides) else np.asarray(data.reshape(-1)[place.offset])


class Rendering:
    """The values of a formula's steps at one place in a kernel. Each is written when it is first asked for."""

    def __init__(
        self,
        source: Source,
        formula: Formula,
        operands: Sequence[Strided],
        load: Callable[[Strided], str],
        masks: Sequence[str],
    ) -> None:
        """`masks` are each false in some of the lanes that hold no element."""
        self._source, self._steps, self._results = source, formula.steps, formula.results
        self._operands, self._load, self._masks = operands, load, masks
        self._is_rough = source.machine.precision != "fp32" and formula.uses("erf", "row_sum")
        self.may_contract = self._is_rough
        """Whether it need not be exact, so that a multiply and an add may be one instruction."""
        self.values: dict[int, str] = {}
        self.packs_bytes = False
        """Whether each thread has the core's values in fours."""

    def __getitem__(self, position: int) -> str:
        if position not in self.values:
            self.values[position] = self._write(position)
        return self.values[position]

    def results(self, core: str = "", dtype: np.dtype = F32) -> list[str]:
        for position, step in enumerate(self._steps):
            if step.op == "core":
                self.values[position] = converted(core, dtype, step.dtype)
        return [self[result] for result in self._results]

    def _write(self, position: int) -> str:
        step = op, args, dtype, number = self._steps[position]
        if op == "literal":
            return self._source.full(number, dtype)
        if op == "load":
            scalar = scalar_in(place := self._operands[int(number)])
            return self._load(place) if scalar is None else self._source.constant(place, scalar)
        if step.watch:
            return self._watched_half(self[args[0]], step.watch)
        if op == "cast" and dtype == F32 and self._is_small(args[0]):
            return self._source.let(f"hs.small_to_float({self[args[0]]})")
        if op == "cast" and dtype == F8 and (found := self._match(args[0], _FP8_CLAMP)):
            return self._source.let(converted(self[found["x"]], F32, F8))  # The instruction saturates.
        if op == "cast":
            return self._source.let(converted(self[args[0]], self._steps[args[0]].dtype, dtype))
        if op == "quantize":
            return self._source.let(self._quantized(step))
        if self._is_rough and dtype == F32 and (rough := self._rough(position)):
            return self._source.let(rough)
        for pattern in _MULTIPLY_ADDS if self.may_contract and dtype == F32 else ():
            if found := self._match(position, pattern):
                return self._source.let("tl.fma({}, {}, {})".format(*(self[found[name]] for name in "abc")))
        if op in _CLAMPS and self._is_finite(args[1]):
            op = _CLAMPS[op]
        return self._source.let(_OPS[op].format(*(self[arg] for arg in args)))

    def _watched_half(self, x: str, watch: Watch) -> str:
        limit = self._source.full(LEAST_OVERFLOW, F32)
        for mask in self._masks:
            limit = self._source.let(f"hs.limit_within({x}, {limit}, {mask})")
        return self._source.watched_half(x, limit, watch is Watch.BOTH_SIGNS)

    def _rough(self, position: int) -> str:
        if found := self._match(position, _GELU):
            return f"hs.rough_gelu({self[found['x']]})"
        op, args, _, _ = self._steps[position]
        return f"hs.rough_erf({self[args[0]]})" if op == "erf" and self._is_shifted(position) else ""

    def _match(self, position: int, pattern: tuple | str | float) -> dict[str, int] | None:
        """The step that each name stands for, in a pattern of (op, arguments...), names and numbers."""
        step, found = self._steps[position], dict[str, int]()
        if isinstance(pattern, str):
            return {pattern: position}
        if not isinstance(pattern, tuple):
            return found if step.op == "literal" and step.number == pattern else None
        if step.op != pattern[0]:
            return None
        for arg, part in zip(step.args, pattern[1:], strict=True):
            inner = self._match(arg, part)
            if inner is None or any(found.setdefault(name, at) != at for name, at in inner.items()):
                return None
        return found

    def _quantized(self, step: Step) -> str:
        x, zero = step.args
        if self.packs_bytes and step.dtype == I8 and self._has_core(x) and self._is_finite(x):
            known = self._constant(zero)
            for usual in (0, -128):
                if known is not None and np.all(known == usual):
                    return f"hs.saturate({self[x]}, {usual})"
        return f"hs.quantize({self[x]}, {self[zero]}, {np.iinfo(step.dtype).min}).to({TYPES[step.dtype]})"

    def _constant(self, position: int) -> np.ndarray | None:
        op, _, _, number = self._steps[position]
        if op == "literal":
            return np.asarray(number)
        return self._operands[int(number)].buffer.data if op == "load" else None

    def _is_small(self, position: int) -> bool:
        """Whether the step is a widened byte, or one with a small number added."""
        op, args, dtype, number = self._steps[position]
        if op == "cast":
            return self._steps[args[0]].dtype in BYTES and dtype == I32
        if op == "add":
            return self._steps[args[1]].op == "literal" and all(map(self._is_small, args))
        return op == "literal" and dtype == I32 and abs(number) <= 256

    def _has_core(self, position: int) -> bool:
        step = self._steps[position]
        return step.op == "core" or any(map(self._has_core, step.args))

    def _is_finite(self, position: int) -> bool:
        """Whether the step is surely finite, as integers are after one scaling, and sums of those."""
        op, args, dtype, _ = self._steps[position]
        if (known := self._constant(position)) is not None:
            return bool(np.all(np.abs(known.astype(np.float64)) < _LARGEST_FACTOR))
        if op == "cast":
            return dtype == F32 and self._steps[args[0]].dtype.kind in "iu" and self._steps[args[0]].dtype.itemsize <= 4
        if op == "mul":
            return any(self._steps[arg].op == "cast" for arg in args) and all(map(self._is_finite, args))
        return op in ("add", "sub", *_CLAMPS) and all(map(self._is_finite, args))

    def _is_shifted(self, position: int) -> bool:
        """Whether a step is only scaled and then has a number added, so that only its absolute error matters."""
        readers = [(index, step) for index, step in enumerate(self._steps) if position in step.args]
        return position not in self._results and all(
            any(self._steps[arg].op == "literal" and self._steps[arg].number for arg in step.args)
            and (step.op == "add" or (step.op == "mul" and self._is_shifted(index)))
            for index, step in readers
        )


def finish(tile: Tile, placed: PlacedLayer, core: str = "", dtype: np.dtype = F32) -> None:
    """Apply the layer's epilogue to the tile's core, which has the given type, and store the results."""
    results = Rendering(tile.source, placed.layer.epilogue, placed.operands, tile.load, tile.masks).results(core, dtype)
    for place, value in zip(outputs_of(placed), results, strict=True):
        tile.store(place, value)


def outputs_of(placed: PlacedLayer) -> list[Strided]:
    return [place for place in placed.outputs if place]
