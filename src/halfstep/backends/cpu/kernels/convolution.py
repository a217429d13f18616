"""Convolutions and linear layers as launches of the GEMM kernel, with the kernel's tables."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from halfstep.backends.cpu.isa import Isa, level2_bytes
from halfstep.backends.cpu.kernels import clipped, inner_product
from halfstep.backends.cpu.kernels.amx import AmxMicrokernel
from halfstep.backends.cpu.kernels.blocking import Problem, cut
from halfstep.backends.cpu.kernels.clipped import CLIPPED
from halfstep.backends.cpu.kernels.epilogue import Epilogue, bind
from halfstep.backends.cpu.kernels.gemm import MOST_ROW_POINTERS, Gemm
from halfstep.backends.cpu.kernels.inner_product import INNER_PRODUCT
from halfstep.backends.cpu.kernels.microkernel import FoldedMicrokernel
from halfstep.backends.cpu.kernels.packing import Matrices, weight_arguments
from halfstep.backends.cpu.kernels.staging import staged_pitch
from halfstep.backends.cpu.kernels.tactics import Tactic, plain_tactic, tactics_of
from halfstep.backends.cpu.kernels.window import halo_of, tap_offsets, window_origins
from halfstep.backends.cpu.kernels.winograd import launches as winograd
from halfstep.backends.cpu.launch import (
    Argument,
    KernelGenerator,
    Launch,
    Machine,
    launches_by_case,
    offsets,
    offsets_along,
)
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import Strided, dense_strides, merged_axes
from halfstep.ir.graph import Shape
from halfstep.ir.sizes.arithmetic import arange, divide_up, is_fixed, joined, largest, round_up, typical
from halfstep.ir.sizes.caches import size_cache
from halfstep.ir.sizes.terms import same
from halfstep.layers.kinds import Convolution, Layer, MatMul
from halfstep.layers.tensor import BOOL, F32

_PREFETCH_ROWS = 16
_FEW_TILES = 8  # With no more to a panel, the wait for weights and a short last tile both show.
_STREAMED_BYTES = 64 << 10
_LEVEL1_BLOCK_BYTES = 20 << 10


class _Operands(NamedTuple):
    """`a` and what `arrange` gives have axes [outer..., rows..., lane]. `weights` gives [outer..., N, taps, run]."""

    a: Strided
    tap_offsets: np.ndarray
    run: int
    weights: Callable[[], np.ndarray]
    outers: Shape
    matrix_steps: Shape
    """The sizes of the outer axes, and how many matrices of weights further on a step along each is."""
    arrange: Callable[[Strided], Strided]
    zero_point: int


class _Sizes(NamedTuple):
    """`run` and `k` are padded for the instruction. Rows are staged in scratch memory, or AMX loads them directly."""

    run: int
    k: int
    columns: int
    is_staged: bool
    is_direct: bool


def _launch_convolution(placed: PlacedLayer, tactic: str, machine: Machine) -> list[Launch]:
    layer, x = placed.layer, placed.inputs[0]
    core, w = layer.core, layer.inputs[1].array
    assert isinstance(core, Convolution) and x is not None
    if tactic not in tactics_of(layer, machine.isa):
        first = next(iter(tactics_of(layer, machine.isa)))
        launch = winograd.launch(placed, tactic, machine)
        return [launch] if launch else _launch_convolution(placed, first, machine)

    def by_group(place: Strided) -> Strided:
        (n, channels, *sizes), (batch_stride, stride, *strides) = place.shape, place.strides
        each = channels // core.groups
        return place.with_axes([core.groups, n, *sizes, each], [each * stride, batch_stride, *strides, stride])

    # Where a row of taps lies end to end it is one run, so that an image's three channels still make a long one.
    window, run = core.window, w.shape[1]
    if window.kernel[-1] > 1 and same(window.dilations[-1] * x.strides[-1], run):
        window, run = replace(window, kernel=(*window.kernel[:-1], 1)), run * window.kernel[-1]
    taps = tap_offsets(x, window)
    operands = _Operands(
        by_group(window_origins(x, core.window, layer.shape)),
        taps,
        run,
        lambda: np.moveaxis(w, 1, -1).reshape(core.groups, -1, taps.size, run),
        (core.groups,),
        (1,),
        by_group,
        core.zero_point,
    )
    return [_launch(placed, operands, tactics_of(layer, machine.isa)[tactic], machine)]


def _launch_linear(placed: PlacedLayer, tactic: str, machine: Machine) -> list[Launch]:
    layer, x, w = placed.layer, placed.inputs[0], placed.layer.inputs[1].array
    assert isinstance(layer.core, MatMul) and x is not None
    k, columns = w.shape[-2:]
    outers = layer.shape[:-2] if w.size > k * columns else ()
    batch = (1,) * (len(outers) + 2 - w.ndim) + w.shape[:-2]
    operands = _Operands(
        x.broadcast((*layer.shape[:-1], k)),
        np.zeros(1, np.int64),
        k,
        lambda: np.swapaxes(w, -1, -2).reshape(-1, columns, 1, k),
        outers,
        dense_strides(batch, tuple(range(len(batch))))[: len(outers)],
        lambda place: place,
        layer.core.zero_point,
    )
    chosen = tactics_of(layer, machine.isa)[tactic]
    launch = _launch(placed, operands, chosen, machine)
    kernel = launch.kernel
    assert isinstance(kernel, Gemm)
    is_streamed = kernel.can_share_rows and k * columns * w.itemsize >= _STREAMED_BYTES
    are_few = is_streamed and math.prod(layer.shape[len(outers) : -1]) <= _FEW_TILES * kernel.tile.rows
    return launches_by_case(
        (are_few, lambda: replace(launch, kernel=replace(kernel, has_few_rows=True))), (True, lambda: launch)
    )


def _launch(placed: PlacedLayer, operands: _Operands, tactic: Tactic, machine: Machine) -> Launch:
    (ukernel, tile, level, slice_length), a = tactic, operands.a
    outer_axes, taps = len(operands.outers), operands.tap_offsets.size
    if isinstance(ukernel, AmxMicrokernel):
        # Only the arena has room to read past a tensor.
        ukernel = replace(ukernel, streams_rows=level == 2, is_direct=ukernel.is_direct and a.buffer.data is None)
    if isinstance(ukernel, FoldedMicrokernel) and ukernel.left == F32:
        ukernel = replace(ukernel, singles=operands.run % ukernel.depth)
    is_staged = ukernel.needs_staging(a.dtype, operands.run)
    is_direct = isinstance(ukernel, AmxMicrokernel) and not is_staged
    run = operands.run if is_staged else ukernel.padded_run(operands.run)
    k = round_up(run * taps, ukernel.k_multiple)
    if ukernel is INNER_PRODUCT:
        slice_length = inner_product.slice_length(k)
    elif is_staged:
        slice_length = 0
    assert placed.outputs[0] is not None
    columns = operands.arrange(placed.outputs[0]).shape[-1]

    tactic, sizes = Tactic(ukernel, tile, level, slice_length), _Sizes(run, k, columns, is_staged, is_direct)
    count = placed.layer.inputs[1].size // (columns * taps * operands.run)
    matrices = Matrices(placed.layer, (count, columns, taps, operands.run), operands.weights)
    arguments = weight_arguments(matrices, tactic, run, operands.zero_point, machine.weights)
    if arguments is None:
        return _launch(placed, operands, plain_tactic(placed.layer, machine.isa), machine)
    arguments |= {
        "first_columns": offsets(operands.outers, operands.matrix_steps) * round_up(columns, tile.columns),
        "k": k,
        "run": run,
        "slice": slice_length,
        "taps": taps,
        "tap_offsets": operands.tap_offsets,
        "pitch": staged_pitch(k, ukernel),
    }
    epilogue = Epilogue.bound(placed, operands.arrange, outer_axes, arguments)
    # The processor does not prefetch the scattered lines of several panels, nor a tile's burst of lines from memory.
    if columns > tile.columns or typical(placed.outputs[0].buffer.nbytes) > level2_bytes():
        epilogue = epilogue.prefetching(max(tile.rows, _PREFETCH_ROWS), arguments)
    steps = (k if is_staged else slice_length or run) // ukernel.k_multiple
    unroll = ukernel.unroll_for(steps, tile, machine.isa)
    short_run = steps * ukernel.k_multiple if unroll == steps else 0
    left = bind("a", a, outer_axes, arguments)._replace(by_row=True)
    arguments["a.rows"] = offsets_along(a, outer_axes, -1, spare=tile.rows)
    is_narrow = tile.rows > MOST_ROW_POINTERS and not (is_staged or is_direct)
    if spacing := a.strides[-2] if is_narrow and is_fixed(a.strides[-2]) else 0:
        arguments["even_from"] = _even_from(a.shape[outer_axes:-1], a.strides[outer_axes:-1], tile.rows)
    kind: Callable[..., Gemm] = clipped.ClippedGemm if ukernel is CLIPPED else Gemm
    if ukernel is INNER_PRODUCT:
        kind = partial(inner_product.InnerProductGemm, pitch=inner_product.row_pitch(slice_length or k))
    kernel = kind(
        ukernel,
        tile,
        unroll,
        short_run,
        spacing,
        columns % tile.columns,
        left,
        is_staged,
        "starts" in arguments,
        slice_length > 0,
        epilogue,
        ukernel.sums_in_stretches(a.dtype, k),
    )
    return _in_tasks(kernel, arguments, operands, tactic, sizes, machine)


def _in_tasks(
    kernel: Gemm, arguments: dict[str, Argument], operands: _Operands, tactic: Tactic, sizes: _Sizes, machine: Machine
) -> Launch:
    """Cuts the GEMM into blocks that fit the tactic's cache, and finds the scratch memory that a block needs."""
    (ukernel, tile, level, slice_length), (_, k, columns, is_staged, is_direct) = tactic, sizes
    a, outer_axes, taps = operands.a, len(operands.outers), operands.tap_offsets.size
    row_bytes = k * ukernel.left.itemsize
    cycles = (k / ukernel.macs_per_lane_cycle + kernel.epilogue.cycles) / machine.isa.lanes
    count, scratch = math.prod(a.shape[outer_axes:-1]), 0
    if is_direct:
        starts, pitch = _blocks_of_16(a.shape[outer_axes:-1], a.strides[outer_axes:-1])
        arguments |= {"block_starts": starts, "pitch": pitch}
        count = 16 * (starts.size - 2)
        scratch = (16 * pitch + ukernel.k_multiple) * ukernel.left.itemsize  # Room to read past the arena's tensors.
    problem = Problem(math.prod(operands.outers), count, columns, cycles, row_bytes, k * ukernel.right.itemsize)
    block_bytes = _LEVEL1_BLOCK_BYTES if level == 1 else level2_bytes() * (0.4 if is_staged or taps == 1 else 1)
    held_bytes = row_bytes * (slice_length or k) // k * kernel.copies_of_rows
    blocks = cut(problem, tile, min(int(block_bytes // held_bytes), 1024), machine.workers_for(problem.cycles))
    scratch = largest(scratch, kernel.scratch_bytes(blocks, k, arguments))
    return Launch(kernel, arguments | blocks.arguments, blocks.tasks, problem.cycles, scratch)


@size_cache(maxsize=256)
def _blocks_of_16(shape: Shape, strides: Shape) -> tuple[np.ndarray, int]:
    """Where each block of up to 16 evenly spaced rows starts, then the end twice; and their spacing."""
    loops, rows = merged_axes(shape, [strides]), math.prod(shape)
    length, (pitch,) = loops[-1] if loops and loops[-1][1][0] >= 0 else (1, (0,))
    starts = (arange(rows // length) * length)[:, None] + arange(divide_up(length, 16)) * 16
    return joined([starts, rows, rows]), pitch


@size_cache(maxsize=256)
def _even_from(shape: Shape, strides: Shape, count: int) -> np.ndarray:
    """For each row, whether it is the first of so many that are evenly spaced."""
    *lines, (length, _) = merged_axes(shape, [strides])
    places = offsets((math.prod(size for size, _ in lines), length), (0, 1))
    return (places <= length - count).astype(BOOL)


def _convolution_needs(layer: Layer) -> Needs:
    assert isinstance(layer.core, Convolution)
    channels = 1 - len(layer.shape)
    return Needs(channels, (Need(channels, halo=halo_of(layer.core.window, layer.core.zero_point)), None))


def _convolution_tactics(layer: Layer, isa: Isa) -> list[str]:
    return [*tactics_of(layer, isa), *winograd.tactics(layer, isa)]


GENERATOR = KernelGenerator(_convolution_needs, _convolution_tactics, _launch_convolution, winograd.granule)
LINEAR_GENERATOR = KernelGenerator(
    lambda layer: Needs(-1, (Need(-1), None)), lambda layer, isa: list(tactics_of(layer, isa)), _launch_linear
)
