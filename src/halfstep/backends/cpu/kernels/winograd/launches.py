"""Which layers Winograd's convolution suits, the packing of their filters, and the kernel's tables."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from halfstep.backends.cpu.codegen.code import CACHE_LINE
from halfstep.backends.cpu.isa import Isa, level2_bytes
from halfstep.backends.cpu.kernels.blocking import Problem, cut
from halfstep.backends.cpu.kernels.epilogue import Epilogue
from halfstep.backends.cpu.kernels.microkernel import FLOAT, PAIRS, VNNI, WORDS, Microkernel, Tile
from halfstep.backends.cpu.kernels.tactics import microkernels_for
from halfstep.backends.cpu.kernels.winograd.kernel import (
    CHANNELS_AT_ONCE,
    ExactWinograd,
    LeanWinograd,
    Winograd,
    patch_pitch,
)
from halfstep.backends.cpu.kernels.winograd.matrices import POINTS, WHOLE_POINTS, transforms, whole_transforms
from halfstep.backends.cpu.kernels.winograd.outliers import channel_gains
from halfstep.backends.cpu.launch import Argument, Launch, Machine, channels_last
from halfstep.backends.cpu.weights import Allocator
from halfstep.backends.layout import PlacedLayer
from halfstep.ir.graph import Shape
from halfstep.ir.sizes.arithmetic import arange, choose, divide_up, round_up, smallest
from halfstep.ir.sizes.caches import size_cache
from halfstep.layers.kinds import Convolution, Layer
from halfstep.layers.tensor import F32, I32, I64

_FEWEST_CHANNELS = 8  # With fewer channels, the transforms cost more than the multiplies that they save.
_FEWEST_BYTE_CHANNELS = 16
_FEWEST_LEAN_FILTERS = 128 * 128
_MOST_FILTERS_BESIDE_VNNI = 256 * 256  # More weights take longer to fetch, at eight times their size, than they save.
_GROUPS_PACKED_AT_ONCE = 32
_MOST_ROWS = 10  # The kernel has a loop for each height up to its tile's.


class _Tactic(NamedTuple):
    ukernel: Microkernel
    m: int
    tile: Tile
    is_lean: bool = False


def _offered(layer: Layer, isa: Isa) -> dict[str, _Tactic]:
    core, (x, w) = layer.core, layer.inputs
    assert isinstance(core, Convolution)
    window = core.window
    side = window.kernel[0]
    is_plain = (window.kernel, window.strides, window.dilations, core.groups) == ((side, side), (1, 1), (1, 1), 1)
    if not is_plain or side not in (3, 5) or min(w.shape[:2]) < _FEWEST_CHANNELS:
        return {}
    rival = microkernels_for(x.dtype, w.dtype, isa)[0]
    if rival is FLOAT:
        ukernel, sizes = FLOAT, [size for size in POINTS if size > side]
    else:
        ukernel, sizes = WORDS, _sizes_for_bytes(rival, w.shape) if side == 3 else []
    fitting = [tile for tile in ukernel.tiles(isa) if tile.rows <= _MOST_ROWS]
    tiles = sorted(fitting, key=lambda tile: round_up(w.shape[0], tile.columns))[: 1 + (w.shape[0] > 32)]
    ways = (_Tactic(ukernel, size - side + 1, tile) for size in sizes for tile in tiles)
    offered = {f"winograd{way.m}_{ukernel.name}_{way.tile.rows}x{way.tile.columns}_{isa.name}": way for way in ways}
    is_wide = w.shape[0] * w.shape[1] >= _FEWEST_LEAN_FILTERS and w.shape[1] % CHANNELS_AT_ONCE == 0
    if ukernel is FLOAT and side == 3 and is_wide and isa.registers == 32:
        offered[f"winograd4_f32_lean_{isa.name}"] = _Tactic(FLOAT, 4, Tile(4, isa.lanes), True)
    return offered


def _sizes_for_bytes(rival: Microkernel, shape: Shape) -> list[int]:
    """16-bit multiplies run at half the rate of VNNI's, and at a quarter or less of AMX's and of Arm's `sdot`."""
    if min(shape[:2]) < _FEWEST_BYTE_CHANNELS:
        return []
    if rival is VNNI and shape[0] * shape[1] <= _MOST_FILTERS_BESIDE_VNNI:
        return [max(WHOLE_POINTS)]
    return list(WHOLE_POINTS) if rival is PAIRS else []


def tactics(layer: Layer, isa: Isa) -> list[str]:
    return list(_offered(layer, isa))


def granule(layer: Layer, tactic: str, isa: Isa) -> int:
    offered = _offered(layer, isa)
    return offered[tactic].m if tactic in offered else 1


def _in_panels(w: np.ndarray, width: int, depth: int) -> np.ndarray:
    """[panel, tap, C / depth, NR, depth]"""
    missing = -len(w) % width, -w.shape[1] % depth
    padded = np.pad(w, ((0, missing[0]), (0, missing[1]), (0, 0), (0, 0))) if any(missing) else w
    return padded.reshape(-1, width, padded.shape[1] // depth, depth, w[0, 0].size).transpose(0, 4, 2, 1, 3)


def _pack_plain(w: np.ndarray, lanes: int, allocate: Allocator) -> np.ndarray:
    """[panel, C, tap, lanes]"""
    taps = _in_panels(w, lanes, 1)[..., 0].transpose(0, 2, 1, 3)
    packed = allocate(taps.shape, F32)
    packed[...] = taps
    return packed


def _pack(w: np.ndarray, tactic: _Tactic, allocate: Allocator) -> np.ndarray:
    """[panel, position, C / depth, NR, depth], unless it is lean."""
    ukernel, m, (_, width), is_lean = tactic
    if is_lean:
        return _pack_plain(w, width, allocate)
    size, taps = m + w.shape[2] - 1, _in_panels(w, width, ukernel.depth)
    g = transforms(size, m)[1] if ukernel is FLOAT else whole_transforms(size).g.astype(F32)
    both_ways, packed = np.kron(g, g), allocate((len(taps), size**2, *taps.shape[2:]), ukernel.right)
    for panel, first in itertools.product(range(len(taps)), range(0, taps.shape[2], _GROUPS_PACKED_AT_ONCE)):
        piece = panel, slice(None), slice(first, first + _GROUPS_PACKED_AT_ONCE)
        packed[piece] = np.tensordot(both_ways, taps[piece].astype(g.dtype), 1)
    return packed


def _signed_totals(w: np.ndarray) -> np.ndarray:
    """For each filter, the sum of its positive weights and that of its negative ones."""
    flat = w.reshape(len(w), -1)
    return np.stack([part(flat, 0).sum(axis=1, dtype=I64) for part in (np.maximum, np.minimum)])


def _holds_every_sum(totals: np.ndarray, dtype: np.dtype, zero_point: int, size: int) -> bool:
    """Whether the bits that are left hold the sums of any input at all."""
    low, high = np.iinfo(dtype).min - zero_point, np.iinfo(dtype).max - zero_point
    extremes = np.array([[high, low], [low, high]]) @ totals
    return bool(np.abs(extremes).max() < 1 << 31 - whole_transforms(size).twos)


def launch(placed: PlacedLayer, name: str, machine: Machine) -> Launch | None:
    """None where the weights are so large that some input's sums would not be exact."""
    layer, core, x, lanes = placed.layer, placed.layer.core, placed.inputs[0], machine.isa.lanes
    assert isinstance(core, Convolution) and x is not None
    ukernel, m, tile, is_lean = tactic = _offered(layer, machine.isa)[name]
    w = layer.inputs[1].array
    size = m + w.shape[2] - 1
    positions = size**2
    columns, channels = w.shape[:2]
    reads, writes = _patches(size, m, layer.shape, x.strides, tuple(before for before, _ in core.window.pads))
    arguments: dict[str, Argument] = {"x": x, "reads": reads, "writes": writes}
    kind: Callable[..., Winograd] = LeanWinograd if is_lean else Winograd
    if ukernel is WORDS:
        arguments["totals"] = totals = machine.weights.packed(w, "totals", lambda: _signed_totals(w))
        if not _holds_every_sum(totals, x.dtype, core.zero_point, size):
            return None
        arguments["starts"] = np.pad(totals.sum(axis=0) * -core.zero_point, (0, lanes)).astype(I32)
        kind = partial(ExactWinograd, has_starts=core.zero_point != 0)
    layout = "winograd", ukernel.name, m, tile.columns, is_lean
    arguments["weights"] = machine.weights.hold(w, layout, partial(_pack, w, tactic, machine.weights.allocate))
    if ukernel is FLOAT:
        arguments["gains"] = machine.weights.packed(w, ("gains", lanes), lambda: np.pad(channel_gains(w), (0, lanes)))
        # Plain weights are seldom read, so they lie apart from those that each run streams through.
        arguments["plain_weights"] = (
            arguments["weights"]
            if is_lean
            else machine.weights.hold(w, ("plain", lanes), lambda: _pack_plain(w, lanes, np.empty))
        )
    epilogue = Epilogue.bound(placed, channels_last, 0, arguments)
    unroll = ukernel.unroll_for(ukernel.padded_run(channels) // ukernel.depth, tile, machine.isa)
    kernel = kind(x.dtype, ukernel, size, m, tile, unroll, channels, columns % lanes, epilogue)

    row_bytes = patch_pitch(size, channels, ukernel) * ukernel.left.itemsize
    patch_bytes = row_bytes + (positions * tile.columns + lanes) * ukernel.sums.itemsize
    column_bytes = (9 if is_lean else positions) * channels * ukernel.right.itemsize
    cycles = (positions * (channels / ukernel.macs_per_lane_cycle + 4) + m * m * epilogue.cycles) / lanes
    problem = Problem(1, reads.shape[0], columns, cycles, row_bytes, column_bytes)
    # Weights that do not stay in cache are fetched again for each block, so then blocks are larger.
    budget = (
        level2_bytes() // 4
        if columns * column_bytes < level2_bytes() / 2
        else max(level2_bytes() * 3 // 4, 24 * patch_bytes)
    )
    blocks = cut(problem, tile, budget // patch_bytes, machine.workers_for(problem.cycles))
    arguments |= blocks.arguments | {"most_rows": blocks.most_rows}
    scratch = blocks.most_rows * patch_bytes + round_up(blocks.most_rows, CACHE_LINE)
    return Launch(kernel, arguments, blocks.tasks, problem.cycles, scratch)


@size_cache(maxsize=64)
def _patches(
    size: int, m: int, shape: tuple[int, ...], strides: tuple[int, ...], pads: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """For each patch, the offset of each input, and the index of each output pixel or -1 past the edge.

    Inputs past the halo repeat the last one. They reach only the outputs that are dropped.
    """
    count, _, height, width = shape

    patches = count * divide_up(height, m) * divide_up(width, m)

    def grid(side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        ys, xs = (arange(divide_up(extent, m))[:, None] * m + np.arange(side) for extent in (height, width))
        return arange(count).reshape((count, 1, 1, 1, 1)), ys[:, None, :, None], xs[:, None, :]

    n, y, x = grid(size)
    reads = (
        n * strides[0]
        + (smallest(y, height + size - m - 1) - pads[0]) * strides[2]
        + (smallest(x, width + size - m - 1) - pads[1]) * strides[3]
    )
    n, y, x = grid(m)
    writes = choose((y < height) & (x < width), (n * height + y) * width + x, -1)
    return reads.reshape((patches, size**2)), writes.reshape((patches, m * m))
