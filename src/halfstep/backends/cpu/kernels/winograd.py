"""Winograd's convolution in FP32: Y = At [(G w Gt) * (Bt x B)] A, where a size x size patch gives m x m outputs.

A task transforms a block of patches into scratch memory. Then for each panel it does one matrix product for every
position in the patch, and transforms the sums back straight into the epilogue.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce

import numpy as np

from halfstep.backends.cpu.code import Pointer, Span, Value, Variable
from halfstep.backends.cpu.isa import Isa, level2_bytes
from halfstep.backends.cpu.kernels.blocking import Problem, cut
from halfstep.backends.cpu.kernels.epilogue import Epilogue
from halfstep.backends.cpu.kernels.gemm import my_block
from halfstep.backends.cpu.kernels.products import FLOAT, Ahead, Left, Right, Sums, Tile, unroll_for
from halfstep.backends.cpu.launch import Argument, KernelCode, Launch, Machine, channels_last, round_up
from halfstep.backends.layout import PlacedLayer
from halfstep.layers.kinds import Convolution, Layer
from halfstep.layers.tensor import F32, I64

_Matrix = Sequence[Sequence[float]]
# By the kernel's side. With fewer, the transforms cost more than the products that they save.
_FEWEST_CHANNELS = {3: 8, 5: 8}
_FEWEST_LEAN_FILTERS = 128 * 128
_CHANNELS_AT_ONCE = 32  # Their filters stay in the first-level cache.
_MOST_ROWS = 10  # The kernel has a loop for each height up to its tile's.
# Where a patch of each size is evaluated, beside infinity. These keep the rounding error low.
_POINTS = {4: (0, 1, -1), 5: (0, 1, -1, 2), 6: (0, 0.625, -0.625, 1.5, -1.5)}


@lru_cache
def _transforms(size: int, m: int) -> tuple[_Matrix, np.ndarray, _Matrix]:
    """Bt, G and At, by the Toom-Cook construction."""
    points = np.array(_POINTS[size], np.float64)
    others = [np.delete(points, index) for index in range(len(points))]
    b = [[*np.poly(roots)[::-1], 0] for roots in others] + [np.poly(points)[::-1].tolist()]
    divisors = np.array([np.prod(point - roots) for point, roots in zip(points, others, strict=True)])
    g = np.vstack([np.vander(points, size - m + 1, increasing=True) / divisors[:, None], np.eye(size - m + 1)[-1]])
    a = np.vstack([np.vander(points, m, increasing=True), np.eye(m)[-1]]).T
    return np.array(b).tolist(), g, a.tolist()


def _apply(matrix: _Matrix, vector: Sequence[Value]) -> list[Value]:
    """Most points come in opposite pairs, so even and odd terms are summed apart, and LLVM shares each sum."""

    def dot(terms: list[tuple[float, Value]]) -> Value | None:
        terms = sorted((term for term in terms if term[0]), key=lambda term: abs(term[0]) != 1)
        if not terms:
            return None
        sign = math.copysign(1, terms[0][0])
        first = terms[0][1] if abs(terms[0][0]) == 1 else terms[0][1] * abs(terms[0][0])
        total = reduce(lambda total, term: term[1].times_plus(term[0] * sign, total), terms[1:], first)
        return total if sign > 0 else -total

    halves = ((dot(list(zip(row, vector, strict=True))[parity::2]) for parity in (0, 1)) for row in matrix)
    return [reduce(Value.__add__, filter(None, both)) for both in halves]


def _apply_both_ways(matrix: _Matrix, square: Sequence[Sequence[Value]]) -> list[list[Value]]:
    rows = [_apply(matrix, row) for row in square]
    columns = [_apply(matrix, column) for column in zip(*rows, strict=True)]
    return [list(row) for row in zip(*columns, strict=True)]


@dataclass(frozen=True)
class Winograd:
    size: int
    m: int
    tile: Tile
    unroll: int
    channels: int
    last_columns: int
    epilogue: Epilogue

    @property
    def _pitch(self) -> int:
        return _patch_pitch(self.size, self.channels)

    def emit(self, code: KernelCode) -> None:
        tile, number, positions = self.tile, code.number, self.size**2
        _, (first, end), (first_panel, end_panel) = my_block(code, tile.rows)
        count, pitch = end - first, self._pitch
        # Scratch: the patches as [patch][position][channel], then one panel's sums as [patch][position][NR].
        patches = code.scratch.of(F32)
        sums = patches + number("most_rows") * pitch
        sums_pitch = positions * tile.columns + code.isa.lanes
        for patch in code.range(count):
            self._transform_input(code, first + patch, patches + patch * pitch)

        for panel in code.range(first_panel, end_panel):
            self._multiply(code, panel, count, patches, Sums(sums, sums_pitch))
            column = panel * tile.columns
            for patch in code.range(count):
                for lane in code.range(0, (number("columns") - column).at_most(tile.columns), code.isa.lanes):
                    self._transform_output(code, first + patch, column + lane, sums + patch * sums_pitch + lane)

    def _multiply(self, code: KernelCode, panel: Value, count: Value, patches: Pointer, sums: Sums) -> None:
        tile, channels, pitch = self.tile, code.value(self.channels, I64), self._pitch
        tiles, size = (count + (tile.rows - 1)) // tile.rows, channels * tile.columns
        for position in code.range(self.size**2):
            packed = code.pointer("weights", F32) + (panel * self.size**2 + position) * size
            corner = patches + position * round_up(self.channels, 16)
            ahead = Ahead.shared(packed + size * 2, channels, tile.columns, tiles)
            for index in code.range(tiles):
                row = index * tile.rows
                a = Left(lambda i: corner + row * pitch + i * pitch, channels)  # noqa: B023
                target = sums._replace(target=sums.target + row * sums.pitch + position * tile.columns)
                for rows in code.cases(count - row, range(1, tile.rows + 1)):
                    b = Right(packed, tile.columns, ahead(index))
                    FLOAT.multiply(Tile(rows, tile.columns), a, b, target, self.unroll if rows == tile.rows else 1)

    def _input_matrix(self) -> _Matrix:
        return _transforms(self.size, self.m)[0]

    def _transform_input(self, code: KernelCode, patch: Value, target: Pointer) -> None:
        size, lanes = self.size, code.isa.lanes
        x, spots = code.pointer("x", F32), code.pointer("reads") + patch * (size * size)
        for lane, span in code.spans(self.channels, lanes):
            if span.width < lanes and code.isa.has("avx2"):
                span = code.first_lanes(code.value(span.width, I64), lanes)
            square = [[(x + lane + spots[i * size + j]).load(span) for j in range(size)] for i in range(size)]
            for i, row in enumerate(_apply_both_ways(self._input_matrix(), square)):
                for j, value in enumerate(row):
                    (target + lane + round_up(self.channels, 16) * (i * size + j)).store(value)

    def _transform_output(self, code: KernelCode, patch: Value, column: Value, sums: Pointer) -> None:
        size, lanes = self.size, code.isa.lanes
        square = [
            [(sums + (i * size + j) * self.tile.columns).load(Span(lanes)) for j in range(size)] for i in range(size)
        ]
        results = code.stack(F32, self.m**2 * lanes)
        for index, value in enumerate(
            value for row in _apply_both_ways(_transforms(self.size, self.m)[2], square) for value in row
        ):
            (results + index * lanes).store(value)
        for width in code.cases(code.number("columns") - column, [self.last_columns or lanes, lanes]):
            finisher = self.epilogue.along(code, code.value(0, I64), column, Span(width))
            for first in code.range(0, self.m**2, self.m):
                writes, line = code.pointer("writes") + patch * self.m**2 + first, results + first * lanes
                with code.when(writes[0] >= 0):
                    spots = [(writes[spot] >= 0).choose(spot, 0) for spot in range(self.m)]
                    cores = [(line + spot * lanes).load(Span(width)) for spot in spots]
                    finisher.several([writes[spot] for spot in spots], cores)


@dataclass(frozen=True)
class LeanWinograd(Winograd):
    """For 3 x 3 filters that are many and meet few patches. They stay as they are, a quarter of the size to fetch.

    A tile is one row of positions for a few patches, and that row of G w Gt is made in registers for each channel.
    G's rows are then (1, p, p squared) for each point p, as the patches take its divisors.
    """

    def _input_matrix(self) -> _Matrix:
        b, g, _ = _transforms(self.size, self.m)
        return (np.array(b) * np.append(g[:-1, 0], 1)[:, None]).tolist()

    def _multiply(self, code: KernelCode, panel: Value, count: Value, patches: Pointer, sums: Sums) -> None:
        lanes, rows = code.isa.lanes, self.tile.rows
        tiles = (count + (rows - 1)) // rows
        for spare in code.range(count * self._pitch, tiles * rows * self._pitch, lanes):
            (patches + spare).store(code.value(0, F32), Span(lanes))
        for offset in code.range(0, tiles * rows * sums.pitch, lanes):
            (sums.target + offset).store(code.value(0, F32), Span(lanes))
        for first in code.range(0, self.channels, _CHANNELS_AT_ONCE):
            filters = code.pointer("weights", F32) + (panel * self.channels + first) * (9 * lanes)
            ahead = Variable(code.value(2 * _CHANNELS_AT_ONCE * 9 * lanes, I64))
            stride = (tiles * (2 * self.size) + (9 * lanes - 1)) // (tiles * (2 * self.size))
            for row in code.range(0, count, rows):
                for i in range(self.size):
                    a = patches + row * self._pitch + first + i * self.size * self.channels
                    c = sums.target + row * sums.pitch + i * self.size * lanes
                    self._row_of_positions(i, a, filters, sums._replace(target=c), ahead, stride)

    def _row_of_positions(self, i: int, a: Pointer, filters: Pointer, c: Sums, ahead: Variable, stride: Value) -> None:
        code, span, pitch = a.code, Span(a.code.isa.lanes), self._pitch
        spots = [(patch, j) for j in range(self.size) for patch in range(self.tile.rows)]
        places = {(patch, j): c.target + c.pitch * patch + j * span.width for patch, j in spots}
        totals = {spot: Variable(place.load(span)) for spot, place in places.items()}
        for channel in code.range(_CHANNELS_AT_ONCE):
            for _ in range(2):
                (filters + ahead.get()).prefetch(level=2)
                ahead.set(ahead.get() + stride)
            w = [(filters + channel * (9 * span.width) + tap * span.width).load(span) for tap in range(9)]
            row = [_at_point(i, w[column::3]) for column in range(3)]
            for j in range(self.size):
                u = _at_point(j, row)
                for patch in range(self.tile.rows):
                    x = (a + channel)[patch * pitch + j * self.channels]
                    totals[patch, j].set(x.times_plus(u, totals[patch, j].get()))
                code.keep_order()
        for spot, place in places.items():
            place.store(totals[spot].get())


def _at_point(index: int, terms: Sequence[Value]) -> Value:
    """A quadratic's value, by Horner's rule. The last point is infinity."""
    constant, linear, square = terms
    if index == len(_POINTS[6]):
        return square
    point = _POINTS[6][index]
    return square.times_plus(point, linear).times_plus(point, constant) if point else constant


def _patch_pitch(size: int, channels: int) -> int:
    """From one patch to the next: an odd number of cache lines."""
    return (size**2 * round_up(channels, 16) // 16 | 1) * 16


def _offered(layer: Layer, isa: Isa) -> dict[str, tuple[int, Tile, bool]]:
    """For each tactic: m, the tile, and whether it is lean."""
    core, (x, w) = layer.core, layer.inputs
    assert isinstance(core, Convolution)
    window = core.window
    side = window.kernel[0]
    is_plain = (window.kernel, window.strides, window.dilations, core.groups) == ((side, side), (1, 1), (1, 1), 1)
    if not is_plain or x.dtype != F32 or w.dtype != F32 or min(w.shape[:2]) < _FEWEST_CHANNELS.get(side, math.inf):
        return {}
    fitting = [tile for tile in FLOAT.tiles(isa) if tile.rows <= _MOST_ROWS]
    tiles = sorted(fitting, key=lambda tile: round_up(w.shape[0], tile.columns))[: 1 + (w.shape[0] > 32)]
    outputs = [size - side + 1 for size in _POINTS if size > side]
    offered = {f"winograd{m}_f32_{t.rows}x{t.columns}_{isa.name}": (m, t, False) for m in outputs for t in tiles}
    is_wide = w.shape[0] * w.shape[1] >= _FEWEST_LEAN_FILTERS and w.shape[1] % _CHANNELS_AT_ONCE == 0
    if side == 3 and is_wide and isa.registers == 32:
        offered[f"winograd4_f32_lean_{isa.name}"] = 4, Tile(4, isa.lanes), True
    return offered


def tactics(layer: Layer, isa: Isa) -> list[str]:
    return list(_offered(layer, isa))


def granule(layer: Layer, tactic: str, isa: Isa) -> int:
    return _offered(layer, isa).get(tactic, (1,))[0]


def _pack(w: np.ndarray, m: int, width: int, is_lean: bool) -> np.ndarray:
    """[panel, position, C, NR], or if lean [panel, C, tap, NR]."""
    g = _transforms(m + w.shape[2] - 1, m)[1]
    padded = np.pad(w, ((0, -len(w) % width), (0, 0), (0, 0), (0, 0))) if len(w) % width else w
    taps = padded.reshape(-1, width, w.shape[1], w[0, 0].size).transpose(0, 3, 2, 1)
    if is_lean:
        return taps.transpose(0, 2, 1, 3)
    return np.stack([(np.kron(g, g) @ panel.reshape(len(panel), -1)).astype(F32) for panel in taps])


def launch(placed: PlacedLayer, tactic: str, machine: Machine) -> Launch:
    layer, x, lanes = placed.layer, placed.inputs[0], machine.isa.lanes
    assert isinstance(layer.core, Convolution) and x is not None
    m, tile, is_lean = _offered(layer, machine.isa)[tactic]
    w = layer.inputs[1].array
    size = m + w.shape[2] - 1
    positions = size**2
    columns, channels = w.shape[:2]
    reads, writes = _patches(size, m, layer.shape, x.strides, tuple(before for before, _ in layer.core.window.pads))
    pitch = _patch_pitch(size, channels)
    arguments: dict[str, Argument] = {
        "x": x,
        "weights": machine.weights.packed(
            w, ("winograd", m, tile.columns, is_lean), lambda: _pack(w, m, tile.columns, is_lean)
        ),
        "reads": reads,
        "writes": writes,
    }
    epilogue = Epilogue.bound(placed, channels_last, 0, arguments)
    unroll = unroll_for(channels, FLOAT, tile, machine.isa)
    kernel = (LeanWinograd if is_lean else Winograd)(size, m, tile, unroll, channels, columns % lanes, epilogue)

    patch_bytes, column_bytes = (
        4 * (pitch + positions * tile.columns + lanes),
        4 * (9 if is_lean else positions) * channels,
    )
    cycles = (positions * (channels / 2 + 4) + m * m * epilogue.cycles) / lanes
    problem = Problem(1, len(reads), columns, cycles, 4 * pitch, column_bytes)
    # Weights that do not stay in cache are fetched again for each block, so then blocks are larger.
    budget = (
        level2_bytes() // 4
        if columns * column_bytes < level2_bytes() / 2
        else max(level2_bytes() * 3 // 4, 24 * patch_bytes)
    )
    blocks = cut(problem, tile, budget // patch_bytes, machine.workers_for(problem.cycles))
    arguments |= blocks.arguments | {"most_rows": blocks.most_rows}
    return Launch(kernel, arguments, blocks.tasks, problem.cycles, blocks.most_rows * patch_bytes)


@lru_cache(maxsize=64)
def _patches(
    size: int, m: int, shape: tuple[int, ...], strides: tuple[int, ...], pads: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """For each patch, the offset of each input, and the index of each output pixel or -1 past the edge.

    Inputs past the halo repeat the last one. They reach only the outputs that are dropped.
    """
    count, _, height, width = shape

    def grid(side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        ys, xs = (np.arange(0, extent, m)[:, None] + np.arange(side) for extent in (height, width))
        return np.arange(count).reshape(-1, 1, 1, 1, 1), ys[:, None, :, None], xs[:, None, :]

    n, y, x = grid(size)
    reads = (
        n * strides[0]
        + (np.minimum(y, height + size - m - 1) - pads[0]) * strides[2]
        + (np.minimum(x, width + size - m - 1) - pads[1]) * strides[3]
    )
    n, y, x = grid(m)
    writes = np.where((y < height) & (x < width), (n * height + y) * width + x, -1)
    return reads.reshape(-1, size**2), writes.reshape(-1, m * m)
