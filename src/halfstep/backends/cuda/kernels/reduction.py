"""Reductions over any axes. A long one with few results is split among programs, and a second kernel joins them."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from halfstep.backends.cuda.formulas import COMBINERS, ROW_REDUCERS, Rendering, finish
from halfstep.backends.cuda.kernels.generator import KernelGenerator, only_tactic
from halfstep.backends.cuda.launch import Launch, Machine, power_of_two
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile, Walk, block_walk
from halfstep.backends.cuda.values import ACROSS, DOWN, Value, where
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import Strided, allocate
from halfstep.ir.sizes.arithmetic import always, clamped, divide_up, is_fixed, upper_bound
from halfstep.ir.sizes.terms import same
from halfstep.layers.expression import Formula, Step
from halfstep.layers.kinds import Reduction, identity_for

_TILE = 2048
_VECTOR, _UNROLLED, _MOST_TERMS_ABREAST = 8, 8, 128
_STEPS_PER_SPLIT = 16
_MOST_SPLITS = 64
_MOST_TERMS_IF_FREE = 256  # A length that is a term may well be short.


class _Block(NamedTuple):
    results: int
    terms: int
    """Of each result, at each step."""
    warps: int
    unrolled: int
    """The steps whose loads are under way at once."""


def _launches(placed: PlacedLayer, tactic: None, machine: Machine) -> list[Launch]:
    core = placed.layer.core
    assert isinstance(core, Reduction)
    inputs = [place.broadcast(core.extent) for place in placed.inputs if place]
    dtype = core.terms.steps[core.terms.results[0]].dtype
    terms = _block(core, inputs).terms
    length = math.prod(core.extent[axis] for axis in core.axes)
    splits = clamped(length // (terms * _STEPS_PER_SPLIT), 1, _MOST_SPLITS)

    def epilogue(tile: Tile, total: Value) -> None:
        finish(tile, placed, total)

    whole = []
    if not always(splits > 1):
        launch = _reduce(Source("reduction", machine, placed.places + inputs), core, inputs, 1, epilogue)
        whole.append(launch.only_if(splits < 2))
    if always(splits < 2):
        return whole

    # The splits lie along the first of the reduced axes.
    shape = tuple(splits if axis == core.axes[0] else size for axis, size in enumerate(placed.layer.shape))
    partials = allocate(shape, dtype, _order(core, inputs))

    def keep(tile: Tile, total: Value) -> None:
        split = Walk(tile.source.let(tile.source.program % tile.source.size(splits)), core.axes[:1])
        Tile(tile.source, shape, (*tile.walks, split)).store(partials, total)

    joining = replace(core, extent=shape, terms=Formula((Step("load", (), dtype),), (0,)))
    in_parts = [
        _reduce(Source("partial_reduction", machine, [*inputs, partials]), core, inputs, splits, keep),
        _reduce(Source("reduction", machine, [*placed.places, partials]), joining, [partials], 1, epilogue),
    ]
    return whole + [each.only_if(splits > 1) for each in in_parts]


def _order(core: Reduction, inputs: list[Strided]) -> tuple[int, ...]:
    """The order of the input that moves along the most axes."""
    fullest = max(inputs, key=lambda place: sum(not same(step, 0) for step in place.strides), default=None)
    return fullest.order if fullest else tuple(range(len(core.extent)))


def _block(core: Reduction, inputs: list[Strided]) -> _Block:
    """The batch has no say. Where results lie side by side, a thread takes a vector of them over several terms."""
    length, innermost = math.prod(core.extent[axis] for axis in core.axes), _order(core, inputs)[-1]
    most = min(power_of_two(length), _TILE if is_fixed(length) else _MOST_TERMS_IF_FREE)
    if innermost in core.axes or power_of_two(core.extent[innermost]) < _VECTOR:
        terms = min(most, _TILE // (1 if innermost in core.axes else power_of_two(core.extent[innermost])))
        return _Block(_TILE // terms, terms, 4, 1)
    terms = min(max(most // _UNROLLED, 1), _MOST_TERMS_ABREAST)
    warps = min(max(terms // 8, 4), 16)
    return _Block(32 * warps * _VECTOR // terms, terms, warps, _UNROLLED)


def _reduce(
    source: Source, core: Reduction, inputs: list[Strided], splits: int, store: Callable[[Tile, Value], None]
) -> Launch:
    order, (results, terms, warps, unrolled) = _order(core, inputs), _block(core, inputs)
    kept, reduced = [axis for axis in order if axis not in core.axes], [axis for axis in order if axis in core.axes]
    count, length = (math.prod(core.extent[axis] for axis in axes) for axes in (kept, reduced))
    steps, dtype = divide_up(length, terms * splits), core.terms.steps[core.terms.results[0]].dtype
    end = source.count(count, core.extent[kept[-1]] if len(kept) > 1 else 1)
    rows = block_walk(source, source.program // source.size(splits) * results, results, kept, end, DOWN)

    identity = source.full(identity_for(core.op, dtype), dtype, (results, terms))
    total = source.let(identity)
    unrolled = min(unrolled, upper_bound(steps))
    with source.repeat(divide_up(steps, unrolled)) as turn:
        for step in range(unrolled):
            start = ((turn * unrolled + step) * source.size(splits) + source.program % source.size(splits)) * terms
            columns = block_walk(source, start, terms, reduced, source.size_value(length), ACROSS)
            tile = Tile(source, core.extent, (rows, columns))
            (value,) = Rendering(source, core.terms, inputs, tile.load, tile.masks).results()
            source.assign(total, COMBINERS[core.op](total, where(columns.mask, value, identity)))
    store(Tile(source, core.extent, (rows,)), source.let(ROW_REDUCERS[core.op](total)))
    return source.launch(divide_up(count, results) * splits, warps)


GENERATOR = KernelGenerator(
    lambda layer: Needs(None, (Need(),) * len(layer.inputs)), only_tactic("reduction"), _launches
)
