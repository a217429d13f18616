"""Many rows times weights in blocks, and the choice between that and `matvec.py`.

The weights are the left side, which a tensor core takes from registers, so a tile is [columns, rows].
"""

from typing import Any, NamedTuple

from halfstep.backends.cuda.formulas import finish
from halfstep.backends.cuda.kernels import matvec
from halfstep.backends.cuda.kernels.block_weights import STRIP, BlockWeights, blocked_needs
from halfstep.backends.cuda.kernels.dot import Dot
from halfstep.backends.cuda.kernels.generator import KernelGenerator, is_near_hint
from halfstep.backends.cuda.kernels.matvec import Matvec, matvec_for, rows_of
from halfstep.backends.cuda.launch import Launch, Machine
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile, block_walk
from halfstep.backends.cuda.values import ACROSS, DOWN, InputPrecision, call, literal
from halfstep.backends.layout import PlacedLayer
from halfstep.ir.sizes.arithmetic import divide_up, is_fixed
from halfstep.ir.sizes.terms import hint_of
from halfstep.layers.kinds import Layer
from halfstep.layers.tensor import F32, Tensor

_ROWS_OF_A_DOT = 8
_FEW_ROWS, _FEW_FP32_ROWS = 16, 4


class _Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    stages: int

    @property
    def warps(self) -> int:
        return self.columns // STRIP

    @property
    def name(self) -> str:
        return f"blocks_{self.rows}x{self.columns}x{self.depth}_w{self.warps}s{self.stages}"


_LARGE, _DEEP = (_Tiling(128, 128, 64, 3), _Tiling(64, 64, 128, 3)), _Tiling(32, 64, 256, 3)
_SMALLEST = _Tiling(32, 64, 64, 2)
"""For FP32, and wherever shared memory is too small for the others."""


def _is_wide(layer: Layer) -> bool:
    return BlockWeights(layer).product_dtype(layer.inputs[0].dtype) == F32


def _by_size(layer: Layer, machine: Machine) -> list[tuple[Any, Matvec | _Tiling]]:
    rows, is_wide = rows_of(layer), _is_wide(layer)
    few = matvec_for([layer], machine, 1 if is_wide else _ROWS_OF_A_DOT, is_single=False)
    large = () if is_wide else _LARGE
    deep = [] if is_wide else [_DEEP if machine.hardware.is_hopper_or_newer else _DEEP._replace(depth=128)]

    def is_busy(tiling: _Tiling) -> Any:
        tiles = divide_up(rows, tiling.rows) * divide_up(layer.shape[-1], tiling.columns)
        return (10 * tiles >= 7 * machine.hardware.sm_count) & (2 * rows > tiling.rows)

    return [
        (rows == 1, matvec_for([layer], machine)),
        (rows <= (_FEW_FP32_ROWS if is_wide else _FEW_ROWS), few),
        *((is_busy(each), each) for each in large),
        *((True, each) for each in (*deep, _SMALLEST)),
    ]


def _tactics(layer: Layer, machine: Machine) -> dict[str, Matvec | _Tiling]:
    """The choice by rule, and the tilings beside it that the rows can fill."""
    by_size, rows = _by_size(layer, machine), hint_of(rows_of(layer))
    rule = next(each for when, each in by_size if hint_of(when))
    rivals = [each for _, each in by_size if isinstance(each, _Tiling) and each.rows < 4 * rows]
    return {each.name: each for each in (rule, *rivals)}


def _ranges(layer: Layer, tuned: Matvec | _Tiling | None, machine: Machine) -> list[tuple[Any, Matvec | _Tiling]]:
    if is_fixed(rows := rows_of(layer)):
        return []
    ranges = _by_size(layer, machine)
    if isinstance(tuned, _Tiling):
        ranges.insert(1, (is_near_hint(rows, tuned.rows), tuned))
    return ranges


def _launches(placed: PlacedLayer, tiling: Matvec | _Tiling, machine: Machine) -> list[Launch]:
    if isinstance(tiling, Matvec):
        return matvec.launches(placed, tiling, machine)
    layer, x, weights = placed.layer, placed.inputs[0], BlockWeights(placed.layer)
    assert x
    source, last = Source("blocked_gemm", machine, [*placed.places, *weights.places]), len(layer.shape) - 1
    dot = Dot.of([Tensor(layer.name, (), weights.product_dtype(x.dtype))], machine)
    # Without tensor cores, a dot holds all of both its sides in registers.
    depth = dot.least_depth if dot.fp32_precision is InputPrecision.IEEE else tiling.depth
    # Neighbouring programs share weights, so those are fetched from memory once.
    groups = divide_up(rows_of(layer), tiling.rows)
    panel, group = source.let(source.program // source.size(groups)), source.program % source.size(groups)
    rows = block_walk(source, group * tiling.rows, tiling.rows, range(last), source.count(rows_of(layer)), ACROSS)
    end = weights.depth if weights.depth % tiling.depth == 0 else literal(weights.depth)
    total = source.full(0, F32, (tiling.columns, tiling.rows))
    with source.repeat(divide_up(weights.depth, tiling.depth)) as step:
        start = step * tiling.depth
        fetched = weights.fetch(source, panel * tiling.warps, tiling.warps, start, tiling.depth, once=False)
        lefts = [source.let(call("hs.weights_by_column", weights.decoded(source, fetched, dot.dtype), tiling.warps))]
        while len(lefts) * depth < tiling.depth:
            pairs = [source.let(call("hs.halves", each)) for each in lefts]
            lefts = [pair[side] for pair in pairs for side in (0, 1)]
        for number, left in enumerate(lefts):
            along = block_walk(source, start + number * depth, depth, [last], end, DOWN)
            right = Tile(source, (*layer.shape[:-1], weights.depth), (rows, along)).load_whole(x)
            source.assign(total, dot.multiply_add(dot.side(left), dot.side(right), total))
    columns = block_walk(source, panel * tiling.columns, tiling.columns, [last], weights.columns, DOWN)
    finish(Tile(source, layer.shape, (rows, columns)), placed, total)
    return [source.launch(groups * divide_up(weights.columns, tiling.columns), tiling.warps, tiling.stages)]


GENERATOR = KernelGenerator(blocked_needs, _tactics, _launches, _ranges)
