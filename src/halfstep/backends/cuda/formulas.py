"""Renders a formula as Triton source. Each step is rounded on its own, as the reference rounds it."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile
from halfstep.backends.cuda.values import Value, call, fma, maximum, minimum, where
from halfstep.backends.layout import PlacedLayer
from halfstep.backends.strided import Strided
from halfstep.ir.sizes.arithmetic import is_fixed
from halfstep.ir.sizes.terms import is_one, same
from halfstep.layers.expression import Formula, Step, Watch
from halfstep.layers.tensor import BYTES, F8, F32, I8, I32, LARGEST_F8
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
    "sigmoid": lambda x: 1.0 / (1.0 + call("tl.exp", -x)),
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
_FP8_CLAMP = "at_most", ("at_least", "x", -LARGEST_F8), LARGEST_F8
_LARGEST_FACTOR = 1e20  # Times any int32, it is still far from overflow.


def _scalar_in(place: Strided) -> np.ndarray | None:
    """The one value of a constant that has only one, which may be a table."""
    data = place.buffer.data
    if data is None or not all(same(stride, 0) for stride in place.strides):
        return None
    if is_fixed(data, place.offset):
        return np.asarray(data.reshape(-1)[place.offset])
    return data if not is_fixed(data) and is_one(data.size) else None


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
        self._is_rough = source.machine.precision != "fp32" and formula.uses("erf", "row_sum")
        self.may_contract = self._is_rough
        """Whether the formula need not be exact, so that a multiply and an add may be one instruction."""
        self.values: dict[int, Value] = {}
        self.packs_bytes = False
        """Whether each thread has the core's values in fours."""

    def __getitem__(self, position: int) -> Value:
        if position not in self.values:
            self.values[position] = self._write(position)
        return self.values[position]

    def results(self, core: Value | None = None) -> list[Value]:
        for position, step in enumerate(self._steps):
            if core and step.op == "core":
                self.values[position] = core.converted(step.dtype)
        return [self[result] for result in self._results]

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
        if op == "cast":
            return self._cast(args[0], dtype)
        if op == "quantize":
            return self._quantized(step)
        if self._is_rough and dtype == F32 and (rough := self._rough(position)):
            return rough
        for pattern in _MULTIPLY_ADDS if self.may_contract and dtype == F32 else ():
            if found := self._match(position, pattern):
                return fma(*(self[found[name]] for name in "abc"))
        if op in _CLAMPS and self._is_finite(args[1]):
            op = _CLAMPS[op]
        return _OPS[op](*(self[arg] for arg in args))

    def _cast(self, position: int, dtype: np.dtype) -> Value:
        if dtype == F32 and self._is_small(position):
            return call("hs.small_to_float", self[position], returns=F32)
        if dtype == F8 and (found := self._match(position, _FP8_CLAMP)):
            return self[found["x"]].to(F8)  # The instruction saturates.
        return self[position].converted(dtype)

    def _watched_half(self, x: Value, watch: Watch) -> Value:
        limit = self._source.full(LEAST_OVERFLOW, F32)
        for mask in self._masks:
            limit = self._source.let(call("hs.limit_within", x, limit, mask, returns=F32))
        return self._source.watched_half(x, limit, watch is Watch.BOTH_SIGNS)

    def _rough(self, position: int) -> Value | None:
        if found := self._match(position, _GELU):
            return call("hs.rough_gelu", self[found["x"]])
        op, args, _, _ = self._steps[position]
        return call("hs.rough_erf", self[args[0]]) if op == "erf" and self._is_shifted(position) else None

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

    def _quantized(self, step: Step) -> Value:
        x, zero = step.args
        if self.packs_bytes and step.dtype == I8 and self._has_core(x) and self._is_finite(x):
            known = self._constant(zero)
            for usual in (0, -128):
                if known is not None and np.all(known == usual):
                    return call("hs.saturate", self[x], usual, returns=I8)
        return call("hs.quantize", self[x], self[zero], np.iinfo(step.dtype).min, returns=I32).to(step.dtype)

    def _constant(self, position: int) -> np.ndarray | None:
        op, _, _, number = self._steps[position]
        if op == "literal":
            return np.asarray(number)
        data = self._operands[int(number)].buffer.data if op == "load" else None
        return data if is_fixed(data) else None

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


def finish(tile: Tile, placed: PlacedLayer, core: Value | None = None) -> None:
    """Apply the layer's epilogue to the tile's core, and store the results."""
    results = Rendering(tile.source, placed.layer.epilogue, placed.operands, tile.load, tile.masks).results(core)
    for place, value in zip(outputs_of(placed), results, strict=True):
        tile.store(place, value)


def outputs_of(placed: PlacedLayer) -> list[Strided]:
    return [place for place in placed.outputs if place]
