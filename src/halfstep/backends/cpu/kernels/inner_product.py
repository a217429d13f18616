"""Winograd's inner product, which trades multiplications for additions on processors that add in units of their own.

    a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1

The last two terms are summed once for a row and once for a column. Of every three products, two are paired like this
and one is plain, so that the adders and the multipliers are equally busy.

The sums round as well as plain ones only if a and b are alike in size. So channels, columns and rows are all scaled by
powers of two, which is exact. That cannot help a huge value that meets a weight of zero. A row that a few values
dominate is therefore multiplied plainly, and so is a layer with many such weights.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from halfstep.backends.cpu.codegen.code import CACHE_LINE, Pointer, Span, Value, Variable, opaque
from halfstep.backends.cpu.codegen.convert import convert
from halfstep.backends.cpu.isa import Isa
from halfstep.backends.cpu.kernels.blocking import Blocks
from halfstep.backends.cpu.kernels.gemm import Block, Gemm
from halfstep.backends.cpu.kernels.microkernel import FLOAT, Left, Microkernel, Right, Step, Sums, Tile
from halfstep.backends.cpu.launch import Argument, KernelCode
from halfstep.backends.cpu.weights import Allocator
from halfstep.ir.sizes.arithmetic import divide_up, round_up
from halfstep.layers.tensor import F32, I32

_LONGEST_SLICE = 1056
_CHUNK = 48  # Whole steps and whole vectors.
_SHARES = 16  # A row's energy is summed in so many parts, by the remainder of each value's place.
_FEWEST_STRONG_SHARES = 4
_FAINT_SHARE = 2.0**-10  # Of their mean energy.
# Sizes, as fractions of a column's mean, and how many of its weights may be smaller, beside a few that chance explains.
_MOST_FAINT_WEIGHTS = {2.0**-18: 0, 2.0**-10: 0.01, 2.0**-4: 0.5}
_FAINT_BY_CHANCE = _FEWEST_STRONG_SHARES - 1  # So no column ignores all the strong values of a row.
_ENERGY_RANGE = 2.0**100  # Beyond it, squares may have overflowed or vanished.
_FAR_SCALE = 2.0**64


@dataclass(frozen=True)
class InnerProductMicrokernel(Microkernel):
    @property
    def k_multiple(self) -> int:
        return 3

    @property
    def stretch(self) -> int:
        """It adds to each sum twice in three products."""
        return 2 * super().stretch

    def needs_staging(self, dtype: np.dtype, run: int) -> bool:
        return True

    def tiles(self, isa: Isa) -> list[Tile]:
        """Beside the sums, the registers hold two rows of B, two broadcasts and two factors."""
        shapes = ((7, 3), (10, 2)) if isa.registers == 32 else ((4, 2),)
        return [Tile(rows, vectors * isa.lanes) for rows, vectors in shapes]

    def unroll_for(self, steps: int, tile: Tile, isa: Isa) -> int:
        return 1

    def multiply_add(self, c: Value, a: Value, b: Value) -> Value:
        return a.times_plus(b, c)

    def unloaded_step(self, c: Value, a: Value, b: Value) -> Value:
        return self.multiply_add(_add_pair(c, a + b, a - b), a, b)

    def _step(self, c: list[list[Variable]], step: Step, group: int = 0) -> None:
        b_rows = [self._row_of_b(step.b, each, len(c[0])) for each in range(2)]
        for row, c_row in zip(step.rows, c, strict=True):
            a0, a1 = (self._broadcast(row + each, step.number, step.in_turn) for each in range(2))
            for total, b0, b1 in zip(c_row, *b_rows, strict=True):
                total.set(_add_pair(total.get(), a0 + b1, a1 + b0))
            row.code.keep_order()
        super()._step(c, step, 2)


def _add_pair(total: Value, first: Value, second: Value) -> Value:
    """LLVM would put the result in a factor's register, and copy it back."""
    return opaque(first.times_plus(second, total), first, second)


INNER_PRODUCT = InnerProductMicrokernel("f32fip", F32, F32, F32, 1, 2.6)


def slice_length(k: int) -> int:
    """K in even slices, or 0 if it is short enough to pass whole."""
    return round_up(divide_up(k, divide_up(k, _LONGEST_SLICE)), _CHUNK) if k > _LONGEST_SLICE else 0


def row_pitch(length: int) -> int:
    """Of staged rows: an odd number of cache lines, with room for a chunk past the end and then the row's facts."""
    line = CACHE_LINE // F32.itemsize
    return (divide_up(length + _CHUNK + len(_RowFacts._fields), line) | 1) * line


class Parts(NamedTuple):
    """One array holds a layer's panels. These parts follow: what scaled them, and each slice's sums of b0 b1."""

    gains: int
    factors: int
    products: int
    packed_columns: int

    @staticmethod
    def of(columns: int, k: int) -> "Parts":
        gains = columns * k
        factors = gains + k + _CHUNK
        return Parts(gains, factors, factors + columns, columns)


@np.errstate(all="ignore")
def balanced(packed: np.ndarray, length: int, parts: Parts, allocate: Allocator) -> np.ndarray | None:
    """From [matrix, panel, K, NR, 1], for slices of a length. None if the weights do not suit the kernel."""
    k, width = packed.shape[2:4]
    whole = allocate((parts.products + parts.packed_columns * divide_up(k, length),), F32)
    whole[: parts.gains].reshape(packed.shape)[...] = packed
    panels = whole[: parts.gains].reshape(-1, k, width)
    factors = whole[parts.factors : parts.products].reshape(-1, width)
    products = whole[parts.products :].reshape(-1, len(panels), width)
    gains = _channel_gains(panels)
    whole[parts.gains : parts.factors] = np.pad(gains, (0, _CHUNK))
    is_live = (gains != 0).astype(F32)
    inverse, means = np.where(is_live, 1 / gains, 0)[:, None], is_live / is_live.sum()
    for index, panel in enumerate(panels):
        panel *= inverse
        magnitudes = np.abs(panel)
        sizes = means @ magnitudes
        spare = [
            most * is_live.sum() + _FAINT_BY_CHANCE - is_live @ (magnitudes < sizes * faint).astype(F32)
            for faint, most in _MOST_FAINT_WEIGHTS.items()
        ]
        if not sizes.max() < _FAR_SCALE**0.5 or np.min(spare) < 0:
            return None
        scales = _power_of_two_near(sizes.clip(np.finfo(F32).tiny))
        panel /= scales
        factors[index] = np.where(sizes, scales, 0)
        for first, each in zip(range(0, k, length), products[:, index], strict=True):
            part = panel[first : first + length]
            each[...] = np.einsum("kn,kn->n", part[0::3], part[1::3], dtype=np.float64)
    return whole


def _channel_gains(panels: np.ndarray) -> np.ndarray:
    """Each input channel's weight among the others, or 0 if it has none.

    Their signs are scattered, as products of neighbours with one sign would add up to far more than the result.
    """
    k = panels.shape[1]
    totals = np.zeros(k, F32)
    for panel in panels:
        magnitudes = np.abs(panel)
        totals += magnitudes @ (1 / (np.ones(k, F32) @ magnitudes).clip(np.finfo(F32).tiny))
    signs = np.random.default_rng(0).choice(np.array([-1, 1], F32), k)
    is_live = totals > 0 if totals.all() else panels.any(axis=(0, 2))
    return _power_of_two_near((totals / totals.max()).clip(1 / _FAR_SCALE)) * signs * is_live


def _power_of_two_near(sizes: np.ndarray) -> np.ndarray:
    return np.exp2(np.rint(np.log2(sizes))).astype(F32)


class _RowFacts(NamedTuple):
    """They lie at the end of a staged row."""

    products: Pointer
    factor: Pointer
    is_plain: Pointer


@dataclass(frozen=True)
class InnerProductGemm(Gemm):
    """Each slice of a block's rows is staged and scaled. The pitch is compiled in, so one pointer serves a tile."""

    pitch: int = 0

    @property
    def can_share_rows(self) -> bool:
        return False

    def scratch_bytes(self, blocks: Blocks, k: int, arguments: dict[str, Argument]) -> int:
        arguments["staged"] = sums = round_up(self._sliced_sums(blocks), CACHE_LINE // F32.itemsize)
        return (sums + blocks.most_rows * self.pitch) * F32.itemsize

    @property
    def _lines_ahead(self) -> int:
        return 3

    def _staged(self, code: KernelCode, row: Value) -> Pointer:
        return code.scratch.of(F32) + code.number("staged") + row * self.pitch

    def _facts(self, row: Pointer) -> _RowFacts:
        return _RowFacts(row + (self.pitch - 3), row + (self.pitch - 2), (row + (self.pitch - 1)).of(I32))

    def _prepare_rows(self, code: KernelCode, outer: Value, first_row: Value, end_row: Value, first_k: Value) -> None:
        """The last row is repeated to fill its tile."""
        start, length, height = self.a.start(code, outer), self._slice_length(code, first_k), self.tile.rows
        for first in code.range(first_row, end_row, height):
            energies = code.stack(F32, height * _SHARES)
            for i in code.range(height):
                source = self.a.row_of(start, (first + i).at_most(end_row - 1))
                shares = _stage_with_gains(code, source, self._staged(code, first - first_row + i), first_k, length)
                (energies + i * _SHARES).store(shares)
            for i in code.range(height):
                row = self._staged(code, first - first_row + i)
                _scale_row(row, length, (energies + i * _SHARES).load(Span(_SHARES)), self._facts(row))

    def _left(self, code: KernelCode, block: Block) -> Callable[[Value], Left]:
        length = self._slice_length(code, block.first_k)

        def left(row: Value) -> Left:
            first = self._staged(code, row - block.first_row)
            return Left(lambda i: first + i * self.pitch, length)

        return left

    def _multiply(self, block: Block, row: Value, rows: Value, span: Span, a: Left, b: Right, sums: Sums) -> None:
        """A row's result never depends on the others in its tile."""
        code = row.code
        assert isinstance(code, KernelCode)
        vector, tile = Span(code.isa.lanes), Tile(self.tile.rows, round_up(span.width, code.isa.lanes))
        facts = [self._facts(a.row(i)) for i in range(tile.rows)]
        columns = code.pointer("weights", F32) + block.packed_column
        factors = columns + code.number("factors")
        products = columns + code.number("products")
        if self.is_sliced:
            products += block.first_k // code.number("slice") * code.number("packed_columns")

        def unscaled(i: int, j: int, total: Value) -> Value:
            total *= (factors + j).load(vector)
            if sums.start is None:
                return total * facts[i].factor.load()
            return total.times_plus(facts[i].factor.load(), (sums.start + sums.start_pitch * i + j).load(vector))

        def corrected(i: int, j: int, total: Value) -> Value:
            return unscaled(i, j, total - ((products + j).load(vector) + facts[i].products.load()))

        plain_rows = reduce(Value.__add__, (each.is_plain.load() for each in facts))
        plain, bare = code.stack(F32, tile.rows * tile.columns), sums._replace(start=None)
        with code.when(plain_rows > 0):
            FLOAT.multiply(tile, a, b, bare._replace(target=plain, pitch=tile.columns, adjusted=unscaled))
        with code.when(plain_rows < tile.rows):
            for height in code.cases(rows, self.ukernel.heights(tile)):
                self.ukernel.multiply(tile._replace(rows=height), a, b, bare._replace(adjusted=corrected))
        with code.when(plain_rows > 0):
            for i in code.range(tile.rows):
                with code.when(self._facts(a.row(i)).is_plain.load() > 0):
                    (sums.target + i * sums.pitch).store((plain + i * tile.columns).load(Span(tile.columns)))


def _stage_with_gains(code: KernelCode, source: Pointer, target: Pointer, first_k: Value, length: Value) -> Value:
    """Copy a slice of a row's runs end to end, with zeros after them. It gives the shares of their energy."""
    run, width = code.number("run"), 2 * _SHARES
    end = (first_k + length).at_most(run * code.number("taps"))
    gains = code.pointer("weights", F32) + code.number("gains")
    energy, k = Variable(code.value(0, F32).spread(width)), Variable(first_k)
    for tap in code.range(first_k // run, code.number("taps")):
        first, last = k.get(), (tap * run + run).at_most(end)
        values = source + code.pointer("tap_offsets")[tap] + (first - tap * run)
        for offset, span in code.spans(last - first, width):
            scaled = convert((values + offset).load(span), F32) * (gains + first + offset).load(Span(width))
            (target + (first - first_k) + offset).store(scaled)
            energy.set(scaled.times_plus(scaled, energy.get()))
        k.set(last)
    (target + (end - first_k)).store(code.value(0, F32), Span(_CHUNK))
    return energy.get().lanes(range(_SHARES)) + energy.get().lanes(range(_SHARES, width))


def _scale_row(row: Pointer, length: Value, shares: Value, facts: _RowFacts) -> None:
    """To a mean square near 1."""
    code, lanes = row.code, row.code.isa.lanes
    energy = shares.fold(Value.__add__)
    strong = (shares >= energy * (_FAINT_SHARE / _SHARES)).converted("zext", I32).fold(Value.__add__)
    is_tiny, is_in_range = energy < 1 / _ENERGY_RANGE, energy < _ENERGY_RANGE
    exponent = (energy / length.converted("sitofp", F32)).bits_as(I32) >> 23
    near = (((exponent + 128) >> 1) << 23).bits_as(F32)
    factor = is_tiny.choose(code.value(1 / _FAR_SCALE, F32), is_in_range.choose(near, _FAR_SCALE))
    scale = (code.value(254 << 23, I32) - factor.bits_as(I32)).bits_as(F32)
    products = Variable(code.value(0, F32).spread(lanes))
    for k in code.range(0, length, 3 * lanes):
        values = (row + k).load(Span(3 * lanes)) * scale
        (row + k).store(values)
        a0, a1 = (values.lanes(range(first, 3 * lanes, 3)) for first in range(2))
        products.set(a0.times_plus(a1, products.get()))
    facts.products.store(products.get().fold(Value.__add__))
    facts.factor.store(factor)
    facts.is_plain.store((is_tiny | ~is_in_range | (strong < _FEWEST_STRONG_SHARES)).converted("zext", I32))
