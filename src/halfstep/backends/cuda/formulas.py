"""Renders a formula as Triton source. Each step is rounded on its own, as the reference rounds it."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from halfstep.backends.cuda.formula_facts import FormulaFacts
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile
from halfstep.backends.cuda.values import Value, call, fma, maximum, minimum, where
from halfstep.backends.layout import PlacedLayer
from halfstep.backends.strided import Strided
from halfstep.ir.sizes.arithmetic import is_fixed
from halfstep.ir.sizes.terms import is_one, same
from halfstep.layers.expression import Formula, Step, Watch
from halfstep.layers.tensor import F8, F32, I8, I32, LARGEST_F8
from halfstep.lowering.overflow import LEAST_OVERFLOW

COMBINERS: dict[str, Callable[[Value, Value], Value]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": maximum,
    "min": minimum,
}
ROW_REDUCERS: dict[str, Callable[[Value], Value]] = {op: partial(call, f"hs.row_{op}") for op in COMBINERS}

_OPS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": partial(call, "tl.div_rn"),
    "quotient": operator.floordiv,  # Triton rounds towards zero.
    "remainder": lambda a, b: call("hs.fmod", a, b) if a.dtype == F32 else a % b,
    "neg": lambda x: x * -1,
    "max": maximum,
    "min": minimum,
    "at_least": lambda x, bound: where(x < bound, bound, x),
    "at_most": lambda x, bound: where(x > bound, bound, x),
    **{op: partial(call, f"tl.{op}") for op in ("abs", "floor", "ceil", "exp", "log", "erf", "sin", "cos")},
    "round": partial(call, "hs.rint"),
    "sqrt": partial(call, "tl.sqrt_rn"),
    "pow": partial(call, "hs.power"),
    "tanh": partial(call, "hs.tanh"),
    "sigmoid": partial(call, "hs.sigmoid"),
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Value.equals,
    "is_nan": lambda x: x.differs_from(x),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": lambda x: x.equals(0),
    "where": where,
}
_CLAMPS = {"at_least": "max", "at_most": "min"}
_GELU = "mul", "x", ("add", ("mul", ("erf", ("mul", "x", math.sqrt(0.5))), 0.5), 0.5)
_MULTIPLY_ADDS = ("add", ("mul", "a", "b"), "c"), ("add", "c", ("mul", "a", "b"))
_ADDED_TWICE = "add", ("add", ("mul", "a", "b"), "c"), "d"
_FP8_CLAMP = "at_most", ("at_least", "x", -LARGEST_F8), LARGEST_F8
_CLAMP = "at_most", ("at_least", "x", "low"), "high"
_SILU = "mul", "x", ("sigmoid", "x")
_MOST_LEVELS_FOR_ROUGH_SILU = 512  # Even the error that PTX allows its tanh is then within one level.


def _scalar_in(place: Strided) -> np.ndarray | None:
    """The one value of a constant that has only one, which may be a table."""
    data = place.buffer.data
    if data is None or not all(same(stride, 0) for stride in place.strides):
        return None
    if is_fixed(data, place.offset):
        return np.asarray(data.reshape(-1)[place.offset])
    return data if not is_fixed(data) and is_one(data.size) else None


def _is_usual_scale(scale: np.ndarray | None) -> bool:
    """One number, far from where `intrinsics.in_steps` would underflow or overflow."""
    return scale is not None and scale.size == 1 and 2.0**-60 < scale.item() < 2.0**60


class Rendering:
    """The values of a formula's steps at one place in a kernel. Each is written when it is first asked for."""

    def __init__(
        self,
        source: Source,
        formula: Formula,
        operands: Sequence[Strided],
        load: Callable[[Strided], Value],
        masks: Sequence[Value],
    ) -> None:
        """`masks` are each false in some of the lanes that hold no element."""
        self._source, self._steps, self._results = source, formula.steps, formula.results
        self._operands, self._load, self._masks = operands, load, masks
        self._facts = FormulaFacts(formula, operands)
        self._is_rough = source.machine.precision != "fp32" and formula.uses("erf", "row_sum", "sigmoid")
        self.may_contract = self._is_rough
        """Whether the formula need not be exact, so that a multiply and an add may be one instruction."""
        self.values: dict[int, Value] = {}

    def __getitem__(self, position: int) -> Value:
        if position not in self.values:
            self.values[position] = self._write(position)
        return self.values[position]

    def results(self, core: Value | None = None) -> list[Value]:
        for position, step in enumerate(self._steps):
            if core and step.op == "core":
                self.values[position] = core.converted(step.dtype)
        return [self[result] for result in self._results]

    def load_all(self) -> None:
        """Ask for every operand now, so that their waits overlap."""
        for position, step in enumerate(self._steps):
            if step.op == "load":
                self[position]

    def _write(self, position: int) -> Value:
        step = op, args, dtype, number = self._steps[position]
        if op == "literal":
            return self._source.full(number, dtype)
        if op == "load":
            scalar = _scalar_in(place := self._operands[int(number)])
            return self._load(place) if scalar is None else self._source.constant(place, scalar)
        if step.watch:
            return self._watched_half(self[args[0]], step.watch)
        return self._source.let(self._computed(position))

    def _computed(self, position: int) -> Value:
        step = op, args, dtype, _ = self._steps[position]
        facts = self._facts
        if op == "cast":
            return self._cast(args[0], dtype)
        if op == "quantize":
            return self._quantized(step)
        if self._is_rough and dtype == F32 and (rough := self._rough(position)):
            return rough
        twice = facts.match(position, _ADDED_TWICE) if self.may_contract and dtype == F32 else None
        if twice and all(facts.constant(twice[name]) is not None for name in "cd"):
            return fma(self[twice["a"]], self[twice["b"]], self[twice["c"]] + self[twice["d"]])
        for pattern in _MULTIPLY_ADDS if self.may_contract and dtype == F32 else ():
            if found := facts.match(position, pattern):
                return fma(*(self[found[name]] for name in "abc"))
        found = facts.match(position, _CLAMP) if dtype == F32 else None
        if found and facts.equals(found["low"], 0) and facts.equals(found["high"], 1) and facts.is_finite(found["x"]):
            return call("hs.within_unit", self[found["x"]])
        if op in _CLAMPS and facts.is_finite(args[1]):
            op = _CLAMPS[op]
        return _OPS[op](*(self[arg] for arg in args))

    def _cast(self, position: int, dtype: np.dtype) -> Value:
        if dtype == F32 and (found := self._facts.shifted_byte(position)):
            return call("hs.byte_to_float", self[found[0]], found[1], returns=F32)
        if dtype == F8 and (found_clamp := self._facts.match(position, _FP8_CLAMP)):
            return self[found_clamp["x"]].to(F8)  # The instruction saturates.
        return self[position].converted(dtype)

    def _watched_half(self, x: Value, watch: Watch) -> Value:
        limit = self._source.full(LEAST_OVERFLOW, F32)
        for mask in self._masks:
            limit = self._source.let(call("hs.limit_within", x, limit, mask, returns=F32))
        return self._source.watched_half(x, limit, watch is Watch.BOTH_SIGNS)

    def _rough(self, position: int) -> Value | None:
        facts = self._facts
        if found := facts.match(position, _GELU):
            return call("hs.rough_gelu", self[found["x"]])
        found = facts.match(position, _SILU)
        if found and facts.is_finite(found["x"]) and facts.levels_per_unit(position) <= _MOST_LEVELS_FOR_ROUGH_SILU:
            return call("hs.rough_silu", self[found["x"]])
        op, args, _, _ = self._steps[position]
        return call("hs.rough_erf", self[args[0]]) if op == "erf" and facts.is_shifted(position) else None

    def _quantized(self, step: Step) -> Value:
        (x, zero), facts = step.args, self._facts
        if step.dtype != I8:
            return call("hs.quantize", self[x], self[zero], np.iinfo(step.dtype).min, returns=I32).to(step.dtype)
        usual = next((each for each in (0, -128) if facts.equals(zero, each)), None)
        ratio = facts.match(x, ("div", "x", "scale"))
        if ratio and _is_usual_scale(facts.constant(ratio["scale"])):
            levels = call("hs.in_steps", self[ratio["x"]], self[ratio["scale"]])
            levels = call("hs.rounded_plus", levels, self[zero]) if usual is None else levels
            return call("hs.saturate", levels, usual or 0, returns=I8)
        if usual is not None:
            levels = self[x]
        elif self._is_rough and (product := facts.match(x, ("mul", "a", "b"))):
            levels = fma(self[product["a"]], self[product["b"]], self[zero])
        else:
            levels = self[x] + self[zero] if self._is_rough else call("hs.rounded_plus", self[x], self[zero])
        levels = levels if facts.is_finite(x) else call("tl.minimum", levels, 255.0)  # NaN becomes the highest.
        return call("hs.saturate", levels, usual or 0, returns=I8)


def finish(tile: Tile, placed: PlacedLayer, core: Value | None = None) -> None:
    """Apply the layer's epilogue to the tile's core, and store the results."""
    rendering = Rendering(tile.source, placed.layer.epilogue, placed.operands, tile.load, tile.masks)
    for place, value in zip(outputs_of(placed), rendering.results(core), strict=True):
        tile.store(place, value)


def outputs_of(placed: PlacedLayer) -> list[Strided]:
    return [place for place in placed.outputs if place]
