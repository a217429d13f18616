"""Which layers Winograd's convolution suits, the packing of their filters, and the kernel's tables."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from halfstep.backends.cpu.codegen.code import CACHE_LINE
from halfstep.backends.cpu.isa import Isa, level2_bytes
from halfstep.backends.cpu.kernels.blocking import Problem, cut
from halfstep.backends.cpu.kernels.epilogue import Epilogue
from halfstep.backends.cpu.kernels.microkernel import FLOAT, PAIRS, VNNI, WORDS, FoldedMicrokernel, Microkernel, Tile
from halfstep.backends.cpu.kernels.packing import are_whole_numbers
from halfstep.backends.cpu.kernels.tactics import microkernels_for
from halfstep.backends.cpu.kernels.winograd.kernel import (
    CHANNELS_AT_ONCE,
    ExactWinograd,
    LeanWinograd,
    Winograd,
    patch_pitch,
)
from halfstep.backends.cpu.kernels.winograd.matrices import WHOLE_POINTS, transforms, whole_multiple, whole_transforms
from halfstep.backends.cpu.kernels.winograd.outliers import channel_gains
from halfstep.backends.cpu.kernels.winograd.patches import Axis, PatchShape
from halfstep.backends.cpu.launch import Launch, Machine, channels_last
from halfstep.backends.cpu.weights import Allocator
from halfstep.backends.layout import PlacedLayer
from halfstep.ir.sizes.arithmetic import round_up
from halfstep.layers.kinds import Convolution, Layer, Window
from halfstep.layers.tensor import F32, I32, I64

_FEWEST_CHANNELS = 8  # With fewer channels, the transforms cost more than the multiplies that they save.
_FEWEST_BYTE_CHANNELS = 16
_FEWEST_LEAN_FILTERS = 128 * 128
_MOST_FILTERS_BESIDE_VNNI = 128 * 256  # They grow eightfold. More would save little time, and take much memory.
_LEAST_SAVINGS = {PAIRS: 1.5, VNNI: 2.5}  # In multiplies, for bytes, by the microkernel that is to be beaten.
_STRIDED = ((3, 2, 1), (4, 2, 1))  # The taps, strides and dilations that are transformed, beside a stride of 1.
_STRIDED_OUTPUTS = 4
_MOST_STRIDED_FILTERS = 128 * 128  # They grow ninefold.
_MOST_GROUPS = 5  # Longer filters are mostly filter banks, whose quiet bands would suffer from the rounding.
_STEPS_PACKED_AT_ONCE = 32
_MOST_ROWS = 10  # The kernel has a loop for each height up to its tile's.


class _Tactic(NamedTuple):
    ukernel: Microkernel
    shape: PatchShape
    tile: Tile
    is_lean: bool = False


def _offered(layer: Layer, isa: Isa) -> dict[str, _Tactic]:
    core, (x, w) = layer.core, layer.inputs
    assert isinstance(core, Convolution)
    window, (columns, channels) = core.window, w.shape[:2]
    if core.groups > 1 or not _transformed_axes(window) or min(columns, channels) < _FEWEST_CHANNELS:
        return {}
    rival = microkernels_for(x.dtype, w.dtype, isa)[0]
    ukernel = FLOAT if rival is FLOAT else WORDS
    shapes = (_shapes_for_floats if rival is FLOAT else partial(_shapes_for_bytes, rival))(window, columns, channels)
    fitting = [tile for tile in ukernel.tiles(isa) if tile.rows <= _MOST_ROWS]
    ways = [(ukernel, each) for each in sorted(fitting, key=lambda tile: round_up(columns, tile.columns))]
    ways = ways[: 1 + (columns > 32)]
    for folded in FoldedMicrokernel.ways(ukernel, columns, isa)[-1:] if columns == isa.lanes else []:
        if channels % folded.depth == 0 and not ukernel.adds_apart(isa):
            ways.append((folded, next(tile for tile in folded.tiles(isa) if tile.rows <= _MOST_ROWS)))
    offered = {}
    for shape, (way, tile) in itertools.product([each for each in shapes if each.groups <= _MOST_GROUPS], ways):
        m = max(axis.m for axis in shape.axes)
        offered[f"winograd{m}_{way.name}_{tile.rows}x{tile.columns}_{isa.name}"] = _Tactic(way, shape, tile)
    is_wide = columns * channels >= _FEWEST_LEAN_FILTERS and channels % CHANNELS_AT_ONCE == 0
    if ukernel is FLOAT and (window.kernel, window.strides) == ((3, 3), (1, 1)) and is_wide and isa.registers == 32:
        offered[f"winograd4_f32_lean_{isa.name}"] = _Tactic(FLOAT, shapes[-1], Tile(4, isa.lanes), True)
    return offered


def _transformed_axes(window: Window) -> list[int]:
    """A third would save more multiplies, but the transforms and the rounding errors would outgrow that."""
    ways = enumerate(zip(window.kernel, window.strides, window.dilations, strict=True))
    return [index for index, way in ways if way in _STRIDED or way[0] > way[1] == 1][-2:]


def _shape(window: Window, channels: int, size: int, sides: Sequence[int]) -> PatchShape:
    axes = [Axis(taps, stride=stride) for taps, stride in zip(window.kernel, window.strides, strict=True)]
    for index in _transformed_axes(window):
        taps, _, _, stride = axes[index]
        ways = [Axis(taps, size, size - side + 1) for side in sides]
        strided = Axis(taps, stride * (_STRIDED_OUTPUTS - 1) + taps, _STRIDED_OUTPUTS, stride)
        axes[index] = strided if stride > 1 else min(ways, key=lambda axis: (axis.multiplies, axis.groups))
    return PatchShape(tuple(axes), channels)


def _shapes_for_floats(window: Window, columns: int, channels: int) -> list[PatchShape]:
    """Rounding errors multiply from axis to axis, so one axis alone can take longer patches."""
    if max(window.strides) > 1 and columns * channels > _MOST_STRIDED_FILTERS:
        return []
    is_usual = (window.kernel, window.strides) == ((3, 3), (1, 1))
    sizes = (4, 5, 6) if is_usual else (6,) if len(_transformed_axes(window)) == 2 else (8,)
    return [_shape(window, channels, size, range(2, size)) for size in sizes]


def _shapes_for_bytes(rival: Microkernel, window: Window, columns: int, channels: int) -> list[PatchShape]:
    """16-bit multiplies run at half the rate of VNNI's, and at a quarter or less of AMX's and of Arm's `sdot`."""
    if min(columns, channels) < _FEWEST_BYTE_CHANNELS or rival not in (PAIRS, VNNI) or max(window.strides) > 1:
        return []
    if rival is VNNI and columns * channels > _MOST_FILTERS_BESIDE_VNNI:
        return []
    shapes = [_shape(window, channels, size, [3]) for size in WHOLE_POINTS]
    return [each for each in shapes if _share_of_multiplies(each) * _LEAST_SAVINGS[rival] < 1]


def _share_of_multiplies(shape: PatchShape) -> float:
    return math.prod(axis.multiplies / axis.taps for axis in shape.axes)


def tactics(layer: Layer, isa: Isa) -> list[str]:
    return list(_offered(layer, isa))


def share_of_multiplies(layer: Layer, tactic: str, isa: Isa) -> float:
    """Of those that the definition takes."""
    way = _offered(layer, isa).get(tactic)
    return _share_of_multiplies(way.shape) if way else 1


def granule(layer: Layer, tactic: str, isa: Isa) -> int:
    assert isinstance(layer.core, Convolution)
    way = _offered(layer, isa).get(tactic)
    m = way.shape.axes[0].m if way else 1
    return m * layer.core.window.dilations[0] if m > 1 else 1


def _in_panels(w: np.ndarray, width: int, depth: int) -> np.ndarray:
    """[panel, tap, C / depth, NR, depth]"""
    missing = -len(w) % width, -w.shape[1] % depth
    w = w.reshape(*w.shape[:2], -1)
    padded = np.pad(w, ((0, missing[0]), (0, missing[1]), (0, 0))) if any(missing) else w
    return padded.reshape(-1, width, padded.shape[1] // depth, depth, w[0, 0].size).transpose(0, 4, 2, 1, 3)


def _pack_plain(w: np.ndarray, lanes: int, allocate: Allocator) -> np.ndarray:
    """[panel, C, tap, lanes]"""
    taps = _in_panels(w, lanes, 1)[..., 0].transpose(0, 2, 1, 3)
    packed = allocate(taps.shape, F32)
    packed[...] = taps
    return packed


def _pack(w: np.ndarray, tactic: _Tactic, allocate: Allocator) -> np.ndarray | None:
    """[panel, position, C / depth, NR, depth], unless it is lean."""
    ukernel, shape, (_, width), is_lean = tactic
    if ukernel.sums == F32 and are_whole_numbers(w):
        return None
    if is_lean:
        return _pack_plain(w, width, allocate)
    taps = _in_panels(shape.grouped(w), width, ukernel.depth)
    matrices = [
        transforms(axis.size, axis.m, axis.stride)[1]
        if ukernel.sums == F32
        else whole_transforms(axis.size).g.astype(F32)
        for axis in shape.axes
        if axis.size > 1
    ]
    g, packed = reduce(np.kron, matrices), allocate((len(taps), shape.positions, *taps.shape[2:]), ukernel.right)
    for panel, first in itertools.product(range(len(taps)), range(0, taps.shape[2], _STEPS_PACKED_AT_ONCE)):
        piece = panel, slice(None), slice(first, first + _STEPS_PACKED_AT_ONCE)
        packed[piece] = np.tensordot(g, taps[piece].astype(g.dtype), 1)
    return packed


def _signed_totals(w: np.ndarray) -> np.ndarray:
    """For each filter, the sum of its positive weights and that of its negative ones."""
    flat = w.reshape(len(w), -1)
    return np.stack([part(flat, 0).sum(axis=1, dtype=I64) for part in (np.maximum, np.minimum)])


def _holds_every_sum(totals: np.ndarray, dtype: np.dtype, zero_point: int, shape: PatchShape) -> bool:
    """Whether the bits that are left hold the sums of any input at all."""
    low, high = np.iinfo(dtype).min - zero_point, np.iinfo(dtype).max - zero_point
    extremes = np.array([[high, low], [low, high]]) @ totals
    return bool(np.abs(extremes).max() < 1 << 31 - whole_multiple(shape.sizes)[1])


def launch(placed: PlacedLayer, name: str, machine: Machine) -> Launch | None:
    """None where a plain product is exact and this would not be: for large bytes, or floats that are whole numbers."""
    layer, core, x, lanes = placed.layer, placed.layer.core, placed.inputs[0], machine.isa.lanes
    assert isinstance(core, Convolution) and x is not None
    ukernel, shape, tile, is_lean = tactic = _offered(layer, machine.isa)[name]
    w = layer.inputs[1].array
    columns, positions = len(w), shape.positions
    arguments = shape.arguments(x, core.window, layer.shape)
    kind: Callable[..., Winograd] = LeanWinograd if is_lean else Winograd
    if ukernel.sums == I32:
        arguments["totals"] = totals = machine.weights.packed(w, "totals", lambda: _signed_totals(w))
        if not _holds_every_sum(totals, x.dtype, core.zero_point, shape):
            return None
        arguments["starts"] = np.pad(totals.sum(axis=0) * -core.zero_point, (0, lanes)).astype(I32)
        kind = partial(ExactWinograd, has_starts=core.zero_point != 0)
    layout = "winograd", ukernel.name, shape, tile.columns, is_lean
    packed = machine.weights.hold_if_suited(w, layout, partial(_pack, w, tactic, machine.weights.allocate))
    if packed is None:
        return None
    arguments["weights"] = packed
    if ukernel.sums == F32:
        arguments["gains"] = machine.weights.packed(w, ("gains", lanes), lambda: np.pad(channel_gains(w), (0, lanes)))
        arguments |= {"tap_table": shape.tap_table(), "filter_size": w[0].size}
        # Plain weights are seldom read, so they lie apart from those that each run streams through.
        arguments["plain_weights"] = (
            packed if is_lean else machine.weights.hold(w, ("plain", lanes), lambda: _pack_plain(w, lanes, np.empty))
        )
    epilogue = Epilogue.bound(placed, channels_last, 0, arguments)
    unroll = ukernel.unroll_for(ukernel.padded_run(shape.k) // ukernel.depth, tile, machine.isa)
    kernel = kind(x.dtype, ukernel, shape, tile, unroll, columns % lanes, epilogue)

    row_bytes = patch_pitch(shape, ukernel) * ukernel.left.itemsize
    patch_bytes = row_bytes + (positions * tile.columns + lanes) * ukernel.sums.itemsize
    column_bytes = (9 if is_lean else positions) * shape.k * ukernel.right.itemsize
    cycles = (positions * (shape.k / ukernel.macs_per_lane_cycle + 4) + len(shape.corners) * epilogue.cycles) / lanes
    problem = Problem(1, shape.count(core.window, layer.shape), columns, cycles, row_bytes, column_bytes)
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
