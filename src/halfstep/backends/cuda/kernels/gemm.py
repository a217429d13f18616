"""The matrix product behind convolutions and matmuls. A convolution's left side is gathered as it is loaded."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from halfstep.backends.cuda.formulas import Rendering, outputs_of
from halfstep.backends.cuda.kernels.dot import Dot
from halfstep.backends.cuda.kernels.taps import Taps
from halfstep.backends.cuda.kernels.tiling import Tiling
from halfstep.backends.cuda.launch import LONGEST_FP8_SUM, Launch, Machine, Matrix, Pointer, disguised, divide_up
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile, Walk, all_of, block_walk, sum_of, without_axes
from halfstep.backends.layout import PlacedLayer
from halfstep.backends.strided import Strided, merged_axes
from halfstep.layers.tensor import BOOL, F8, I8

PADDING_SPREAD = 1 << 15
"""Padded taps read the zero point from this many bytes, as one address would queue them all at one slice of L2."""
_REGISTERS = 1 << 16  # Of a processor.
_MOST_BYTES_PRELOADED = 64  # Of each thread's registers.


@dataclass(frozen=True)
class Product:
    """The result's axes are `outer` ones that pick a product, then those of its rows, and last its columns."""

    outer: int
    arrange: Callable[[Strided], Strided]
    """Gives an operand or output those axes."""
    a: Strided
    """[outer..., rows..., run], with a contiguous run for each tap."""
    b: Strided
    """[outer..., columns, taps * run]"""
    taps: Taps | None = None
    padding: Strided | None = None
    """Bytes that hold the zero point, if that is not 0."""
    correction: Strided | None = None
    """What the zero point adds to each column's sum, as an operand."""


class Gemm:
    def __init__(self, placed: PlacedLayer, product: Product, tiling: Tiling, machine: Machine) -> None:
        self._placed, self._product, self._tiling = placed, product, tiling
        self._dot = Dot.of(placed.layer.inputs, machine)
        uses_warp_groups = machine.hardware.capability == 90 and tiling.rows >= 64 and tiling.warps >= 4
        if self._dot.dtype == I8 and uses_warp_groups and machine.overlaps_int8:
            self._dot = self._dot._replace(is_overlapped=True)
            padding = product.padding and disguised(product.padding, F8)
            self._product = replace(product, a=disguised(product.a, F8), b=disguised(product.b, F8), padding=padding)
        if self._dot.dtype == F8 and product.b.shape[-1] > LONGEST_FP8_SUM:
            self._dot = self._dot._replace(flushed_every=tiling.depth)
        self._source = Source(placed.layer.core.kind, machine, [*placed.places, product.a, product.b])
        self._shape = product.arrange(outputs_of(placed)[0]).shape
        self._rows, self._columns = math.prod(self._shape[product.outer : -1]), self._shape[-1]
        self._run, self._depth = product.a.shape[-1], product.b.shape[-1]
        self._panels = divide_up(self._columns, tiling.columns)
        self._split_depth = self._depth // tiling.splits
        self._count = math.prod(self._shape[: product.outer])
        self._tiles = self._count * divide_up(self._rows, tiling.rows) * self._panels
        self._matrices: dict[tuple[Matrix, tuple[int, int]], str] = {}
        self._row_count = self._source.count(self._rows)

    def launch(self) -> Launch:
        source, tiling = self._source, self._tiling
        with self._each_tile() as number:
            tile = self._locate(number)
            whole = self._epilogue(tile, self._first_column, tiling.columns)
            if not tiling.persistent:
                self._preload(tile, whole)
            total = self._sums(tile)
            if tiling.persistent:
                self._preload(tile, whole)
            if tiling.pieces == 1:
                self._store(tile, self._first_column, whole.results(total, self._dot.sum_dtype))
            else:
                self._finish_in_pieces(tile, total, whole.values)
        slots = source.machine.hardware.processors * tiling.together
        programs = min(self._tiles, slots) if tiling.persistent else self._tiles
        return source.launch(programs, tiling.warps, tiling.stages, self._most_registers())

    def _most_registers(self) -> int | None:
        """Unchecked, the compiler fetches all the epilogue's operands at once, and fewer programs share a processor."""
        tiling = self._tiling
        if (share := _REGISTERS // (32 * tiling.warps * tiling.together)) < 256:
            return share
        return 128 if tiling.per_thread <= 64 and not tiling.persistent and not self._dot.method else None

    def _sums(self, tile: Tile) -> str:
        source, tiling, dot, correction = self._source, self._tiling, self._dot, self._product.correction
        load_a, load_b = self._left(tile), self._right(tile)
        total = source.full(0, dot.sum_dtype, (tiling.rows, *[tiling.depth] * tiling.is_direct, tiling.columns))
        if correction and not tiling.persistent:
            total = source.let(f"{total} + {tile.load(correction)}")
        total = source.let(dot.begun(total))
        with source.repeat(divide_up(self._split_depth, tiling.depth)) as step:
            start = f"{step} * {tiling.depth}"
            start = f"({start} + {self._first_depth})" if tiling.splits > 1 else start
            a, b = dot.side(load_a(start), self._product.a.dtype), dot.side(load_b(start), self._product.b.dtype)
            direct = f"tl.fma({a}[:, :, None], {b}[None, :, :], {total})"
            source.line(f"{total} = {direct if tiling.is_direct else dot.product(a, b, total)}")
        total = source.let(f"tl.sum({total}, 1)" if tiling.is_direct else dot.ended(total))
        return source.let(f"{total} + {tile.load(correction)}") if correction and tiling.persistent else total

    def _finish_in_pieces(self, tile: Tile, total: str, preloaded: dict[int, str]) -> None:
        source, totals, width = self._source, [total], self._tiling.columns // self._tiling.pieces
        while len(totals) < self._tiling.pieces:
            pairs = (source.let(f"hs.halves({each})") for each in totals)
            totals = [source.let(f"{pair}[{side}]") for pair in pairs for side in (0, 1)]
        end = self._columns if self._columns % self._tiling.columns == 0 else str(self._columns)
        for number, part in enumerate(totals):
            first = source.let(f"{self._first_column} + {number * width}")
            columns = block_walk(source, first, width, tile.walks[2].axes, end, "[None, :]")
            piece = replace(tile, walks=(*tile.walks[:2], columns))
            rendering = self._epilogue(piece, first, width)
            rendering.values |= preloaded
            self._store(piece, first, rendering.results(part, self._dot.sum_dtype))

    @contextmanager
    def _each_tile(self) -> Iterator[str]:
        source = self._source
        if not self._tiling.persistent:
            yield source.program
            return
        steps = f"tl.range({source.program}, {source.count(self._tiles)}, tl.num_programs(0), flatten=True)"
        with source.loop(steps) as number:
            yield number

    def _locate(self, number: str) -> Tile:
        """Neighbouring programs share rows, so the left side is fetched from memory once."""
        source, tiling, outer, last = self._source, self._tiling, self._product.outer, len(self._shape) - 1
        strip, which = f"{number} // {self._panels}", "0"
        if self._count > 1:
            strips = source.let(f"tl.cdiv({self._row_count}, {tiling.rows})")
            strip, which = f"{strip} % {strips}", source.let(f"{strip} // {strips}")
        self._first_row = source.let(f"{strip} * {tiling.rows}")
        self._first_column = source.let(f"{number} % {self._panels} * {tiling.columns}")
        self._first_depth = f"{self._first_column} // {self._columns // tiling.splits} * {self._split_depth}"
        walks = (
            Walk(which, tuple(range(outer))),
            block_walk(source, self._first_row, tiling.rows, range(outer, last), self._row_count, "[:, None]"),
            block_walk(source, self._first_column, tiling.columns, [last], self._columns, "[None, :]"),
        )
        return Tile(source, self._shape, walks, self._product.arrange)

    def _matrix(self, place: Strided, block: tuple[int, int]) -> str:
        """The descriptor of an arranged place, or nothing if the copy engine is not to move it."""
        if not self._tiling.copy_engine or self._count > 1 or place.dtype == BOOL or place.strides[-1] != 1:
            return ""
        runs, itemsize = merged_axes(place.shape[:-1], [place.strides[:-1]]), place.dtype.itemsize
        if len(runs) != 1:
            return ""
        ((rows, (stride,)),) = runs
        is_aligned = not any(each * itemsize % 16 for each in (place.offset, stride, place.shape[-1]))
        if not is_aligned or stride < place.shape[-1] or rows >= 2**31:
            return ""
        matrix = Matrix(Pointer(place.buffer, place.offset * itemsize), rows, place.shape[-1], stride)
        if (matrix, block) not in self._matrices:
            self._matrices[matrix, block] = self._source.matrix(matrix, block)
        return self._matrices[matrix, block]

    def _left(self, tile: Tile) -> Callable[[str], str]:
        """A function that loads the block at a depth."""
        source, product, depth = self._source, self._product, self._tiling.depth
        if product.taps is None and (matrix := self._matrix(product.a, (self._tiling.rows, depth))):
            return lambda start: source.let(f"{matrix}.load({_corner(self._first_row, start)})")
        # Rows past the end repeat the last one, which spares every load a mask.
        row = source.let(f"tl.minimum({tile.walks[1].position}, {self._row_count} - 1)")
        rows = Tile(source, self._shape, (tile.walks[0], Walk(row, tile.walks[1].axes)))
        origin = source.let(rows.address(without_axes(product.a, self._shape, [len(self._shape) - 1]), whole=True))
        firsts = product.taps.firsts(rows, product.outer + 1) if product.taps else {}
        padding = ""
        if product.padding and firsts:
            padding = source.let(f"{source.pointer(product.padding)} + {row} % {PADDING_SPREAD // 128} * 128")

        def load(start: str) -> str:
            along = block_walk(source, start, depth, (), self._depth, "[None, :]")
            if product.taps is None:
                return rows.read(product.a, f"{origin} + {along.position}", along.mask, 0)
            tap, channel = f"({along.position} // {self._run})", f"{along.position} % {self._run}"
            if self._run % depth == 0:
                tap, channel = f"({start} // {self._run})", f"({start} % {self._run} + tl.arange(0, {depth}))[None, :]"
            address, inside = sum_of([origin, f"({product.taps.shift(tap)})"]), product.taps.inside(firsts, tap)
            if padding:
                address, inside = f"tl.where({inside}, {address}, {padding})", ""
            # Triton cannot work out the alignment through the remainders.
            steps = self._run, product.a.offset, *product.a.strides[:-1], *product.taps.steps
            alignment = math.gcd(16, math.gcd(*steps) * product.a.dtype.itemsize)
            address = f"tl.multiple_of({address} + {channel}, [1, {alignment}])"
            return rows.read(product.a, address, all_of([along.mask, inside]), 0)

        return load

    def _right(self, tile: Tile) -> Callable[[str], str]:
        source, b, tiling = self._source, self._product.b, self._tiling
        if matrix := self._matrix(b, (tiling.columns, tiling.depth)):
            column = f"{self._first_column} % {b.shape[-2]}" if tiling.splits > 1 else self._first_column
            return lambda start: source.let(f"{matrix}.load({_corner(column, start)}).T")
        outer = self._product.outer
        columns = tile.walks[2]._replace(axes=(outer,))

        def load(start: str) -> str:
            along = block_walk(source, start, tiling.depth, [outer + 1], self._depth, "[:, None]")
            return Tile(source, b.shape, (tile.walks[0], columns, along)).load_whole(b)

        return load

    def _epilogue(self, tile: Tile, first_column: str, columns: int) -> Rendering:
        placed, tiling = self._placed, self._tiling

        def load(place: Strided) -> str:
            if not tiling.persistent and (matrix := self._matrix(tile.arranged(place), (tiling.rows, columns))):
                return self._source.let(f"{matrix}.load({_corner(self._first_row, first_column)})")
            return tile.load(place)

        rendering = Rendering(self._source, placed.layer.epilogue, placed.operands, load, tile.masks)
        rendering.may_contract |= placed.layer.is_scaled_by_row
        rendering.packs_bytes = tiling.per_thread // tiling.pieces >= 4
        return rendering

    def _preload(self, tile: Tile, rendering: Rendering) -> None:
        """Rows' scales, and a residual if there is room. Asked for before the product, they cost no wait."""
        placed, tiling, per_thread = self._placed, self._tiling, self._tiling.per_thread
        room = 0 if tiling.persistent or tiling.copy_engine or per_thread > 64 else _MOST_BYTES_PRELOADED
        for position, step in enumerate(placed.layer.epilogue.steps):
            if step.op == "load" and (place := placed.operands[int(step.number)]).buffer.data is None:
                is_by_row = not tile.arranged(place).strides[-1]
                is_whole = place.shape == placed.layer.shape
                if is_by_row or (is_whole and (room := room - per_thread * step.dtype.itemsize) >= 0):
                    rendering[position]

    def _store(self, tile: Tile, first_column: str, results: list[str]) -> None:
        block = self._tiling.rows, self._tiling.columns // self._tiling.pieces
        for place, value in zip(outputs_of(self._placed), results, strict=True):
            if matrix := self._matrix(tile.arranged(place), block):
                corner = _corner(self._first_row, first_column)
                self._source.line(f"{matrix}.store({corner}, tl.broadcast_to({value}, {list(block)}))")
            else:
                tile.store(place, value)


def _corner(row: str, column: str) -> str:
    return f"[tl.cast({row}, tl.int32), tl.cast({column}, tl.int32)]"
