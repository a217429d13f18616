"""Products of a few rows with constant weights, whose time is that of reading the weights.

A program takes a few columns through the whole depth. It asks for all its weights before it waits for the kernel
before, so memory stays busy from one layer to the next.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from halfstep.backends.cuda.formulas import Rendering, outputs_of
from halfstep.backends.cuda.kernels import gemm_tactics
from halfstep.backends.cuda.kernels.block_weights import STRIP, UNIT, BlockWeights, Fetched, load_weights
from halfstep.backends.cuda.kernels.gemm_inputs import Packing, inputs_of, is_linear
from halfstep.backends.cuda.kernels.generator import KernelGenerator, Member
from halfstep.backends.cuda.kernels.rows import only_row
from halfstep.backends.cuda.launch import Launch, Machine, power_of_two
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile, Walk, block_walk, in_runs
from halfstep.backends.cuda.values import ACROSS, DOWN, Spread, Value, all_of, call, fma, literal
from halfstep.backends.layout import PlacedLayer
from halfstep.backends.strided import Strided
from halfstep.ir.sizes.arithmetic import divide_up, is_fixed
from halfstep.ir.sizes.terms import hint_of, same
from halfstep.layers.kinds import BlockedMatMul, Layer
from halfstep.layers.tensor import BF16, F16, F32

_PIECE_PER_WARP = 256  # Each thread then loads 16 bytes of an FP16 row.
_MOST_HELD = 288  # Bytes of weights in each thread. A longer depth is taken in a loop.
_DENSE_BYTES = 32 << 10  # Of one program's weights.
_MOST_DENSE_COLUMNS, _MOST_DENSE_WARPS = 8, 8
_MOST_WARPS, _MOST_WARPS_FOR_ROWS = 16, 8
_UNITS_PER_WARP = 4
_LONGEST_VECTOR_FETCHED = 1 << 20
_MOST_PANELS_TO_FETCH = 1 << 14  # With many more programs, the step of `hs.prefetch` would overflow.


class Matvec(NamedTuple):
    rows: int
    columns: int
    depth: int
    """Of each piece."""
    warps: int
    is_single: bool = True
    """Whether the layer has only one row."""
    run: int = 8
    """The neighbours along the depth that a thread holds of a row, and so of dense weights."""

    @property
    def name(self) -> str:
        return f"matvec_{self.rows}x{self.columns}x{self.depth}_w{self.warps}" + "_rows" * (not self.is_single)


Strand = Sequence[Member]
"""Layers of one shape whose columns the same program takes, so that each may read the results of those before it."""


def rows_of(layer: Layer) -> int:
    return math.prod(layer.shape[:-1])


def matvec_for(layers: Sequence[Layer], machine: Machine, rows: int = 1, is_single: bool = True) -> Matvec:
    """For a strand."""
    depth, columns = layers[0].inputs[0].shape[-1], layers[0].shape[-1]
    if isinstance(layers[0].core, BlockedMatMul):
        most = _MOST_WARPS if rows == 1 else _MOST_WARPS_FOR_ROWS
        warps = min(power_of_two(divide_up(depth, UNIT * _UNITS_PER_WARP)), most)
        return Matvec(rows, STRIP, max(min(warps * _PIECE_PER_WARP, power_of_two(depth)), UNIT), warps, is_single)
    warps = min(power_of_two(divide_up(depth, _PIECE_PER_WARP)), _MOST_DENSE_WARPS)
    fitting = min(_DENSE_BYTES // (2 * depth * len(layers)), columns // machine.hardware.sm_count, _MOST_DENSE_COLUMNS)
    return Matvec(1, power_of_two(max(fitting, 1) + 1) // 2, warps * _PIECE_PER_WARP, warps)


class _DenseProduct:
    """On the threads' own arithmetic, from the weights that the GEMM reads too."""

    def __init__(self, placed: PlacedLayer, machine: Machine) -> None:
        self._weights = inputs_of(placed, machine, Packing()).b
        self.places = [self._weights]

    def fetch(self, source: Source, tactic: Matvec, number: Value, start: Value | int) -> Value:
        columns, depth = self._weights.shape
        across = block_walk(source, start, tactic.depth, [1], _end(start, tactic.depth, depth), ACROSS)
        across = in_runs(source, across, tactic.run)
        tile = Tile(source, (columns, depth), (_columns(source, tactic, number, 0, columns), across))
        return load_weights(source, tile.address(self._weights, whole=True), all_of(tile.masks), once=True)

    def zeros(self, source: Source, tactic: Matvec) -> Value:
        return source.full(0, F32, (tactic.columns, tactic.depth))

    def added(self, source: Source, tactic: Matvec, weights: Value, x: Value, total: Value) -> Value:
        return fma(weights.to(F32), x.to(F32), total)

    def sums(self, total: Value) -> Value:
        return call("hs.row_sum", total)


class _BlockedProduct:
    """Each warp takes its share of the depth on a tensor core, where the weights are the left side."""

    def __init__(self, placed: PlacedLayer, machine: Machine) -> None:
        self._weights = BlockWeights(placed.layer)
        self.places, self._dtype = self._weights.places, self._weights.product_dtype(placed.layer.inputs[0].dtype)

    def fetch(self, source: Source, tactic: Matvec, number: Value, start: Value | int) -> Fetched:
        return self._weights.fetch(source, number, 1, start, tactic.depth, once=tactic.is_single)

    def zeros(self, source: Source, tactic: Matvec) -> Value:
        return source.full(0, F32, (tactic.warps, STRIP, tactic.rows))

    def added(self, source: Source, tactic: Matvec, weights: Fetched, x: Value, total: Value) -> Value:
        left = call("hs.weights_by_warp", self._weights.decoded(source, weights, self._dtype), tactic.warps)
        right = call("hs.rows_by_warp", x.converted(self._dtype), tactic.warps)
        return call("hs.add_by_warp", left, right, total, returns=F32)

    def sums(self, total: Value) -> Value:
        return call("tl.sum", total, 0)


def _product_of(placed: PlacedLayer, machine: Machine) -> Any:
    return (_BlockedProduct if isinstance(placed.layer.core, BlockedMatMul) else _DenseProduct)(placed, machine)


def _end(start: Value | int, piece: int, depth: int) -> int:
    """Where a walk of a piece is to end. Only one that may overhang gets a mask."""
    return piece if isinstance(start, int) and start + piece <= depth else depth


def _columns(source: Source, tactic: Matvec, number: Value, axis: int, end: int) -> Walk:
    return block_walk(source, number * tactic.columns, tactic.columns, [axis], end, DOWN)


def weights_of(placed: PlacedLayer, machine: Machine) -> list[Strided]:
    return _product_of(placed, machine).places


def is_held(layers: Sequence[Layer], tactic: Matvec) -> bool:
    """Whether a program's registers have room for all its weights."""
    column_bytes = sum(each.nbytes for layer in layers for each in layer.inputs[1:]) / layers[0].shape[-1]
    return column_bytes * tactic.columns <= _MOST_HELD * 32 * tactic.warps


class _StrandWriter:
    def __init__(self, source: Source, strand: Strand, products: Sequence[Any], tactic: Matvec, number: Value) -> None:
        self._source, self._strand, self._products, self._tactic = source, strand, products, tactic
        self._layer = strand[0].placed.layer
        self._depth, self._number, self._first_row = self._layer.inputs[0].shape[-1], number, literal(0)
        if not tactic.is_single:
            groups = source.size(divide_up(rows_of(self._layer), tactic.rows))
            self._number, self._first_row = source.let(number // groups), source.let(number % groups * tactic.rows)

    def write(self, maker: Member | None, ahead: Sequence[tuple[Strided, int]]) -> None:
        source, tactic = self._source, self._tactic
        is_unrolled = is_held([each.placed.layer for each in self._strand], tactic)
        starts = range(0, self._depth, tactic.depth) if is_unrolled else ()
        held = [self._fetch(start) for start in starts]
        source.await_inputs(ahead, 32 * tactic.warps)

        written: list[tuple[Strided, Value]] = []
        tile = self._result_tile()
        renderings = self._renderings(tile, written)
        if maker:
            source.ticket_shift = maker.ticket_shift
        pieces = only_row(source, maker.placed, tactic.depth, tactic.run) if maker else [*map(self._input, starts)]
        totals = [each.zeros(source, tactic) for each in self._products]
        for weights, x in zip(held, pieces, strict=True):
            self._add(weights, x, totals)
        if not is_unrolled:
            with source.loop(0, self._depth, tactic.depth) as start:
                self._add(self._fetch(start), self._input(start), totals)

        sums = [source.let(product.sums(total)) for product, total in zip(self._products, totals, strict=True)]
        for member, rendering, core in zip(self._strand, renderings, sums, strict=True):
            source.ticket_shift = member.ticket_shift
            written += zip(outputs_of(member.placed), rendering.results(core), strict=True)
        for place, value in written:
            tile.store(place, value)

    def _fetch(self, start: Value | int) -> list[Any]:
        return [each.fetch(self._source, self._tactic, self._number, start) for each in self._products]

    def _add(self, weights: Sequence[Any], x: Value, totals: Sequence[Value]) -> None:
        for product, piece, total in zip(self._products, weights, totals, strict=True):
            self._source.assign(total, product.added(self._source, self._tactic, piece, x, total))

    def _rows(self, spread: Spread) -> list[Walk]:
        if self._tactic.is_single:
            return []
        axes, count = range(len(self._layer.shape) - 1), self._source.count(rows_of(self._layer))
        return [block_walk(self._source, self._first_row, self._tactic.rows, axes, count, spread)]

    def _input(self, start: Value | int) -> Value:
        source, piece, x = self._source, self._tactic.depth, self._strand[0].placed.inputs[0]
        assert x
        shape = (*self._layer.shape[:-1], self._depth)
        along = block_walk(source, start, piece, [len(shape) - 1], _end(start, piece, self._depth), ACROSS)
        return Tile(source, shape, (*self._rows(DOWN), along)).load_whole(x)

    def _result_tile(self) -> Tile:
        """As [columns, rows]."""
        shape = self._layer.shape
        columns = _columns(self._source, self._tactic, self._number, len(shape) - 1, shape[-1])
        return Tile(self._source, shape, (*self._rows(ACROSS), columns))

    def _renderings(self, tile: Tile, written: Sequence[tuple[Strided, Value]]) -> list[Rendering]:
        """What was `written` by then comes from registers. The first layer's operands are asked for at once."""

        def load(place: Strided) -> Value:
            return next((value for at, value in written if same(at, place)), None) or tile.load(place)

        layers = (each.placed for each in self._strand)
        renderings = [Rendering(self._source, at.layer.epilogue, at.operands, load, tile.masks) for at in layers]
        renderings[0].load_all()
        return renderings


def matvec_launch(
    strands: Sequence[tuple[Strand, Matvec]],
    machine: Machine,
    maker: Member | None = None,
    ahead: Sequence[tuple[Strided, int]] = (),
) -> Launch:
    """The strands read one input, and each has its own programs. Every program first computes the input's `maker`.

    So many bytes of each constant `ahead` are brought into L2, for a later kernel.
    """
    products = [[_product_of(each.placed, machine) for each in strand] for strand, _ in strands]
    members = [*filter(None, [maker]), *(each for strand, _ in strands for each in strand)]
    weights = [place for strand in products for each in strand for place in each.places]
    source, end = (
        Source("matvec", machine, [*weights, *(at for each in members for at in each.placed.places)]),
        0,
    )
    vectors = (at for each in members for at in each.placed.operands if isinstance(at.buffer.data, np.ndarray))
    ahead = [*((at, at.buffer.nbytes) for at in vectors if 1 < at.buffer.size <= _LONGEST_VECTOR_FETCHED), *ahead]
    panels = sum(divide_up(strand[0].placed.layer.shape[-1], tactic.columns) for strand, tactic in strands)
    ahead = ahead if panels <= _MOST_PANELS_TO_FETCH else []
    for (strand, tactic), own in zip(strands, products, strict=True):
        layer, first = strand[0].placed.layer, end
        if maker:  # With unlike runs, Triton would move the weights between threads to meet the row.
            tactic = tactic._replace(run=16 // max(2, *(place.dtype.itemsize for place in maker.placed.places)))
        groups = 1 if tactic.is_single else divide_up(rows_of(layer), tactic.rows)
        end = first + divide_up(layer.shape[-1], tactic.columns) * groups
        with source.when((source.program >= first) & (source.program < end)) if len(strands) > 1 else nullcontext():
            _StrandWriter(source, strand, own, tactic, source.program - first).write(maker, ahead)
    # Left alone, the compiler decodes several layers' weights at once, and only one program fits an SM.
    is_crowded = isinstance(layer.core, BlockedMatMul) and any(len(strand) > 1 for strand, _ in strands)
    return source.launch(end, strands[0][1].warps, registers=128 if is_crowded else None)


def launches(placed: PlacedLayer, tactic: Matvec, machine: Machine) -> list[Launch]:
    return [matvec_launch([([Member(placed)], tactic)], machine)]


def _suits(layer: Layer) -> bool:
    x, weights = layer.inputs
    return is_linear(layer) and x.dtype == weights.dtype in (F16, BF16) and is_fixed(x.shape[-1], layer.shape[-1])


def _tactics(layer: Layer, machine: Machine) -> dict[str, Any]:
    own = [matvec_for([layer], machine)] if _suits(layer) and hint_of(rows_of(layer)) == 1 else []
    return {**{each.name: each for each in own}, **gemm_tactics.MATMUL_GENERATOR.tactics(layer, machine)}


def _ranges(layer: Layer, tuned: Any, machine: Machine) -> list[tuple[Any, Any]]:
    ranges = gemm_tactics.MATMUL_GENERATOR.ranges(layer, None if isinstance(tuned, Matvec) else tuned, machine)
    return [(rows_of(layer) == 1, matvec_for([layer], machine)), *ranges] if ranges and _suits(layer) else [*ranges]


def _launches(placed: PlacedLayer, tactic: Any, machine: Machine) -> list[Launch]:
    write = launches if isinstance(tactic, Matvec) else gemm_tactics.MATMUL_GENERATOR.launches
    return write(placed, tactic, machine)


MATMUL_GENERATOR = KernelGenerator(gemm_tactics.MATMUL_GENERATOR.needs, _tactics, _launches, _ranges)
"""The GEMM's, with a tactic for one row of 16-bit floats."""
