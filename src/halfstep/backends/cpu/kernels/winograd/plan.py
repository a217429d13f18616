"""Which layers it suits, the packing of their filters, and the kernel's tables."""

import math
from functools import lru_cache

import numpy as np

from halfstep.backends.cpu.isa import Isa, level2_bytes
from halfstep.backends.cpu.kernels.blocking import Problem, cut
from halfstep.backends.cpu.kernels.choices import unroll_for
from halfstep.backends.cpu.kernels.epilogue import Epilogue
from halfstep.backends.cpu.kernels.products import FLOAT, Tile
from halfstep.backends.cpu.kernels.winograd.kernel import Winograd, patch_pitch
from halfstep.backends.cpu.kernels.winograd.lean import CHANNELS_AT_ONCE, LeanWinograd
from halfstep.backends.cpu.kernels.winograd.matrices import POINTS, transforms
from halfstep.backends.cpu.launch import Argument, Launch, Machine, channels_last, round_up
from halfstep.backends.layout import PlacedLayer
from halfstep.layers.kinds import Convolution, Layer
from halfstep.layers.tensor import F32

# By the kernel's side. With fewer, the transforms cost more than the products that they save.
_FEWEST_CHANNELS = {3: 8, 5: 8}
_FEWEST_LEAN_FILTERS = 128 * 128
_MOST_ROWS = 10  # The kernel has a loop for each height up to its tile's.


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
    outputs = [size - side + 1 for size in POINTS if size > side]
    offered = {f"winograd{m}_f32_{t.rows}x{t.columns}_{isa.name}": (m, t, False) for m in outputs for t in tiles}
    is_wide = w.shape[0] * w.shape[1] >= _FEWEST_LEAN_FILTERS and w.shape[1] % CHANNELS_AT_ONCE == 0
    if side == 3 and is_wide and isa.registers == 32:
        offered[f"winograd4_f32_lean_{isa.name}"] = 4, Tile(4, isa.lanes), True
    return offered


def tactics(layer: Layer, isa: Isa) -> list[str]:
    return list(_offered(layer, isa))


def granule(layer: Layer, tactic: str, isa: Isa) -> int:
    return _offered(layer, isa).get(tactic, (1,))[0]


def _pack(w: np.ndarray, m: int, width: int, is_lean: bool) -> np.ndarray:
    """[panel, position, C, NR], or if lean [panel, C, tap, NR]."""
    g = transforms(m + w.shape[2] - 1, m)[1]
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
    pitch = patch_pitch(size, channels)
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
