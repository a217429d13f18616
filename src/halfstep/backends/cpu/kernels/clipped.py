"""Exact INT8 sums at the speed of `vpmaddubsw`, for x86 processors without VNNI.

That instruction adds two products of bytes in 16 bits, and saturates. Here two of its results are added in 16 bits too.
Four products fit for any input if their positive weights sum to at most 128, and so do their negative ones. So packing
clips the weights to that, and lists what it took off: the excess, which is about 3% of trained weights.

The excess of a panel is multiplied first, and the sums of the tiles start from it. Each excess belongs to one column,
so that product runs along the rows, on a transposed copy of them.
"""

from dataclasses import dataclass

import numpy as np

from halfstep.backends.cpu.codegen.code import CACHE_LINE, Pointer, Span, Value, Variable, joined
from halfstep.backends.cpu.isa import Isa
from halfstep.backends.cpu.kernels.blocking import Blocks
from halfstep.backends.cpu.kernels.gemm import Block, Gemm
from halfstep.backends.cpu.kernels.microkernel import Microkernel, Step, Tile
from halfstep.backends.cpu.launch import Argument, KernelCode
from halfstep.backends.cpu.weights import Allocator
from halfstep.ir.sizes.arithmetic import round_up
from halfstep.layers.tensor import I8, I16, I32, I64, U8

_MOST_IN_A_LANE = 128
_LARGEST_EXCESS = _MOST_IN_A_LANE // 2  # A larger one is listed twice, so that any two fit 16 bits.
_LARGEST_MEAN_WEIGHT = 40  # Past it, the excess adds half to the weights' bytes, and takes most of the time saved.
_ROWS = 32  # The bytes of a vector: so many rows are transposed together.
_HALF = 16  # The bytes that a shuffle of x86 stays within.
_SUMS = _ROWS // 4  # The sums in a vector.
_PLACE_UNIT = 8  # A place counts in the largest unit that an address can be scaled by.
LONGEST_K = (1 << 16) * _PLACE_UNIT // _ROWS
_WORDS_AHEAD = 512
_WEIGHTS_AT_ONCE = 1 << 18
_ROWS_SAMPLED = 32
_RECORD = np.dtype([("places", "<u2", 4), ("excess", "i1", 4), ("column", "<i4")])
"""Four of one column's excesses."""


@dataclass(frozen=True)
class ClippedMicrokernel(Microkernel):
    @property
    def k_multiple(self) -> int:
        return 2 * self.depth

    def tiles(self, isa: Isa) -> list[Tile]:
        shapes = ((5, 4), (6, 3), (6, 2)) if isa.registers == 32 else ((4, 2),)
        return [Tile(rows, vectors * isa.lanes) for rows, vectors in shapes]

    def unroll_for(self, steps: int, tile: Tile, isa: Isa) -> int:
        return 1

    def unloaded_step(self, c: Value, a: Value, b: Value) -> Value:
        return c + _widened(_pair_sums(a, b) + _pair_sums(b, a))

    def _step(self, c: list[list[Variable]], step: Step, group: int = 0) -> None:
        b_rows = [self._row_of_b(step.b, each, len(c[0])) for each in range(2)]
        for row, c_row in zip(step.rows, c, strict=True):
            if row.code.isa.registers == 16:  # One is short, so each row reads the last vector again.
                b_rows[1][-1] = self._row_of_b(step.b, 1, len(c_row))[-1]
            a0, a1 = (self._broadcast(row + each * self.depth, step.number, step.in_turn) for each in range(2))
            for total, b0, b1 in zip(c_row, *b_rows, strict=True):
                total.set(total.get() + _widened(_pair_sums(a0, b0) + _pair_sums(a1, b1)))
            row.code.keep_order()


CLIPPED = ClippedMicrokernel("u8s8clip", U8, I8, I32, 4, 5)


def _pair_sums(a: Value, b: Value) -> Value:
    name = "llvm.x86.avx512.pmaddubs.w.512" if a.width == 64 else "llvm.x86.avx2.pmadd.ub.sw"
    words = a.bits_as(I16)
    return words.like(a.code.call(name, words.raw.type, a, b))


def _widened(words: Value) -> Value:
    name = "llvm.x86.avx512.pmaddw.d.512" if words.width == 32 else "llvm.x86.avx2.pmadd.wd"
    sums, ones = words.bits_as(I32), words.code.value(1, I16).spread(words.width)
    return sums.like(words.code.call(name, sums.raw.type, words, ones))


def has_little_excess(weights: np.ndarray) -> bool:
    """Judged by some of the rows. Trained weights have a mean size near 25, and evenly spread ones 64."""
    some = weights[:: 1 + len(weights) // _ROWS_SAMPLED]
    return bool(np.abs(some, dtype=I16).mean() <= _LARGEST_MEAN_WEIGHT)


def with_excess(packed: np.ndarray, allocate: Allocator) -> np.ndarray:
    """From [matrix, panel, K / 4, NR, 4]: those panels clipped, and after them their excess."""
    panels = np.array(packed, order="C").reshape(-1, *packed.shape[2:])
    excess = _clip(panels).view(I8)
    return np.concatenate([panels.ravel(), excess], out=allocate((panels.size + excess.size,), I8))


def _clip(panels: np.ndarray) -> np.ndarray:
    """In place. It gives words: where each panel's records start and end, then the records."""
    count = max(1, _WEIGHTS_AT_ONCE // panels[0].size)
    parts = [
        _records(*_take_excess(panels[first : first + count]), *panels[first : first + count].shape[::2])
        for first in range(0, len(panels), count)
    ]
    words = _RECORD.itemsize // I32.itemsize
    starts = len(panels) + 1 + words * np.cumsum(np.concatenate([[0], *(counts for counts, _ in parts)]))
    return np.concatenate([starts.astype(I32), *(records.view(I32) for _, records in parts)])


def _take_excess(panels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The column of each excess, counted through the panels, its place along K, and its amount."""
    _, groups, width, _ = panels.shape
    steps = panels.reshape(-1, 2, 4 * width)
    found = []
    for sign in (1, -1):
        sizes = (np.maximum(steps, 0) if sign > 0 else -np.minimum(steps, 0)).view(U8)
        pairs = sizes.view("<u2")
        totals = (pairs & 255) + (pairs >> 8)
        totals = totals[:, 0] + totals[:, 1]
        lanes = np.flatnonzero(totals > _MOST_IN_A_LANE)
        over = totals.ravel()[lanes].astype(I16) - _MOST_IN_A_LANE
        firsts = 2 * lanes + lanes // (2 * width) * (4 * width)
        members = np.array([0, 1, 4 * width, 4 * width + 1])
        while firsts.size:
            places = firsts + members[sizes.ravel()[firsts[:, None] + members].argmax(axis=1)]
            taken = np.minimum(np.minimum(over, sizes.ravel()[places]), _LARGEST_EXCESS)
            sizes.ravel()[places] -= taken.astype(U8)
            steps.ravel()[places] -= (sign * taken).astype(I8)
            found.append((places, (sign * taken).astype(I8)))
            firsts, over = firsts[over > taken], (over - taken)[over > taken]
    places = np.concatenate([np.zeros(0, I32), *(each for each, _ in found)], dtype=I32)
    group, within = np.divmod(places, 4 * width)
    panel, group = np.divmod(group, groups)
    amounts = np.concatenate([np.zeros(0, I8), *(each for _, each in found)])
    return panel * width + (within >> 2), 4 * group + (within & 3), amounts


def _records(
    columns: np.ndarray, k: np.ndarray, amounts: np.ndarray, panels: int, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """How many each panel has, and the records. A panel's columns take turns, so that none waits for its last sum."""
    counts = np.bincount(columns, minlength=panels * width)
    order = np.argsort(columns.astype(np.min_scalar_type(panels * width)), kind="stable")
    columns = columns[order]
    turn, slot = np.divmod(np.arange(len(columns)) - (np.cumsum(counts) - counts)[columns], 4)
    is_used = 4 * np.arange(round_up(counts.max(), 4) // 4)[:, None] < counts.reshape(panels, 1, width)
    index = (np.cumsum(is_used) - 1).reshape(is_used.shape)[columns // width, turn, columns % width]
    records = np.zeros(is_used.sum(), _RECORD)
    records["places"][index, slot] = k[order] * (_ROWS // _PLACE_UNIT)
    records["excess"][index, slot] = amounts[order]
    records["column"] = np.nonzero(is_used)[2] * _ROWS
    return is_used.sum(axis=(1, 2)), records


@dataclass(frozen=True)
class ClippedGemm(Gemm):
    copies_of_rows = 2

    def scratch_bytes(self, blocks: Blocks, k: int, arguments: dict[str, Argument]) -> int:
        """One panel's starts, and then the transposed rows."""
        rows = round_up(blocks.most_rows, _ROWS)
        arguments["transposed"] = starts = rows * self.tile.columns * I32.itemsize
        return starts + rows * k + _HALF * _ROWS

    def _transposed(self, code: KernelCode, row: Value) -> Pointer:
        """[K][row], for the rows from one that is so far into the block."""
        return code.scratch + code.number("transposed") + row * code.number("k")

    def _prepare_rows(self, code: KernelCode, outer: Value, first_row: Value, end_row: Value, first_k: Value) -> None:
        """Up to a half vector is read past the end of a run, and written past its copy."""
        start, run, offsets = self.a.start(code, outer), code.number("run"), code.stack(I64, _ROWS)
        for first in code.range(first_row, end_row, _ROWS):
            for i in code.range(_ROWS):
                (offsets + i).store(self.a.table(code)[(first + i).at_most(end_row - 1)])
            for tap in code.range(code.number("taps")):
                for k in code.range(0, run, _HALF):
                    source = start + code.pointer("tap_offsets")[tap] + k
                    halves = [(source + offsets[_row_at(place)]).load(Span(_HALF)) for place in range(_ROWS)]
                    rows = [joined([low, high]) for low, high in zip(halves[:_HALF], halves[_HALF:], strict=True)]
                    target = self._transposed(code, first - first_row) + (tap * run + k) * _ROWS
                    for index, column in enumerate(_interleaved(rows)):
                        (target + index * _ROWS).store(column)

    def _starts(self, code: KernelCode, block: Block) -> tuple[Pointer | None, int]:
        width, starts = self.tile.columns, code.scratch.of(I32)
        excess, sums = (code.pointer("weights", I8) + code.number("excess")).of(I32), code.stack(I32, width * _ROWS)
        begin, end = ((excess + block.packed_column // width)[each].converted("zext", I64) for each in range(2))
        first_row, _ = super()._starts(code, block)
        next_panel = code.pointer("weights", I8) + (block.packed_column + width) * code.number("k")

        def add_records(first: Value, rows: int) -> None:
            """Few rows leave little time to fetch the weights, so the records share in that."""
            for column in code.range(width):
                (sums + column * _ROWS).store(first_row[column] if first_row else code.value(0, I32), Span(rows))
            transposed = self._transposed(code, first)
            for record in code.range(begin, end, _RECORD.itemsize // I32.itemsize):
                (excess + record + _WORDS_AHEAD).prefetch()
                if rows == _SUMS:
                    (next_panel + (record - begin) * (CACHE_LINE * I32.itemsize // _RECORD.itemsize)).prefetch()
                _add_record(excess + record, transposed, sums, rows)

        for first in code.range(0, block.end_row - block.first_row, _ROWS):
            left = (block.end_row - block.first_row - first).at_most(_ROWS)
            for rows in code.cases(left, range(_SUMS, _ROWS + 1, _SUMS)):
                add_records(first, rows)
            for row in code.range(0, left, _SUMS):
                for column in code.range(0, width, _SUMS):
                    _transpose_sums(sums + column * _ROWS + row, starts + (first + row) * width + column, width)
        return starts, width


def _row_at(place: int) -> int:
    """The row in each byte of a transposed vector, such that `_add_record` finds its sums in order."""
    half, quad, row = place // _HALF, place % _HALF // 4, place % 4
    return quad * _SUMS + half * 4 + row


def _interleaved(vectors: list[Value]) -> list[Value]:
    """Within each half of a vector: the first value of each vector in turn, then the second of each, and so on."""
    width = vectors[0].width
    quarter = width // 4

    def zipped(first: Value, second: Value, high: int) -> Value:
        places = [half + high * quarter + each for half in (0, 2 * quarter) for each in range(quarter)]
        return first.lanes([place + side for place in places for side in (0, width)], second)

    for _ in range(len(vectors).bit_length() - 1):
        pairs = zip(vectors[: len(vectors) // 2], vectors[len(vectors) // 2 :], strict=True)
        vectors = [zipped(first, second, high) for first, second in pairs for high in (0, 1)]
    return vectors


def _add_record(record: Pointer, transposed: Pointer, sums: Pointer, rows: int) -> None:
    places = (record.of(I16)[each].converted("zext", I64) * _PLACE_UNIT for each in range(4))
    quads = _interleaved([(transposed + place).load(Span(_ROWS)) for place in places])
    excess, column = record[2].spread(_SUMS).bits_as(I8), sums + record[3].converted("zext", I64)
    for index, quad in enumerate(quads[: rows // _SUMS]):
        totals = column + index * _SUMS
        totals.store(totals.load(Span(_SUMS)) + _widened(_pair_sums(quad, excess)))


def _transpose_sums(source: Pointer, target: Pointer, width: int) -> None:
    """A square of them, from [column][row] to [row][column]."""
    half = _SUMS // 2
    for first in (0, half):
        columns = [(source + column * _ROWS + first).load(Span(half)) for column in range(_SUMS)]
        rows = _interleaved([joined([low, high]) for low, high in zip(columns[:half], columns[half:], strict=True)])
        for index, row in enumerate(rows):
            (target + (first + index) * width).store(row)
