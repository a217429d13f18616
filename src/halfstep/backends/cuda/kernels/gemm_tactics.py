"""The tactics of convolutions and matmuls, and their launches."""

import math
from dataclasses import replace
from typing import Any

from halfstep.backends.cuda.formulas import outputs_of
from halfstep.backends.cuda.kernels import library, stem
from halfstep.backends.cuda.kernels.dot import Dot
from halfstep.backends.cuda.kernels.elementwise import elementwise_launch
from halfstep.backends.cuda.kernels.gemm import gemm_launch
from halfstep.backends.cuda.kernels.gemm_inputs import Packing, arrangement, inputs_of, problem_of, widened_problem
from halfstep.backends.cuda.kernels.gemm_operands import GemmInputs
from halfstep.backends.cuda.kernels.generator import KernelGenerator, channel_axis, most_near_hint
from halfstep.backends.cuda.kernels.register_order import RegisterOrder
from halfstep.backends.cuda.kernels.tiling import Tiling, tilings, tilings_by_size, widened_tilings
from halfstep.backends.cuda.launch import Launch, Machine
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import Buffer, allocate
from halfstep.ir.sizes.arithmetic import all_indices, smallest
from halfstep.layers.expression import Formula, Step
from halfstep.layers.kinds import Layer


def gemm_launches(
    placed: PlacedLayer, tiling: Tiling, machine: Machine, staged: stem.Staged | None = None
) -> list[Launch]:
    order = order_of(placed, tiling)
    inputs = inputs_of(placed, machine, Packing(order, pixels=tiling.pixels), staged)
    if tiling.splits > 1:
        return _split_launches(placed, inputs, tiling, machine)
    return [gemm_launch(placed, inputs, tiling, order, machine)]


def order_of(placed: PlacedLayer, tiling: Tiling) -> RegisterOrder | None:
    if not tiling.in_registers:
        return None
    places = [*map(arrangement(placed.layer, tiling.pixels), (*placed.operands, *outputs_of(placed)))]
    return RegisterOrder.of(places, tiling.rows, tiling.columns, tiling.warps)


def _split_launches(placed: PlacedLayer, inputs: GemmInputs, tiling: Tiling, machine: Machine) -> list[Launch]:
    """Each share of the depth writes its sums to columns of its own. Only sizes near the tuned one are ever split."""
    *rows, columns = placed.layer.shape
    shape, dtype = (*rows, tiling.splits * columns), Dot.of(placed.layer.inputs, machine).sum_dtype
    sums = allocate(shape, dtype, tuple(range(len(shape))))
    most_rows = most_near_hint(math.prod(rows), tiling.rows)
    sums = sums._replace(buffer=Buffer(dtype, smallest(math.prod(rows), most_rows) * shape[-1]))
    bare = replace(placed.layer, shape=shape, epilogue=Formula((Step("core", (), dtype),), (0,)), operands=())
    as_they_are = replace(inputs, arrange=lambda place: place)
    first = gemm_launch(PlacedLayer(bare, placed.inputs, (), (sums,)), as_they_are, tiling, None, machine)
    shares = (sums.sliced([*map(all_indices, rows), range(at, at + columns)]) for at in range(0, shape[-1], columns))
    return [first, elementwise_launch(placed, machine, *shares)]


def _convolution_needs(layer: Layer) -> Needs:
    return Needs(channel_axis(layer), (Need() if stem.is_stem(layer) else Need(channel_axis(layer)), None))


def _matmul_needs(layer: Layer) -> Needs:
    return Needs(-1, (Need(-1), Need() if layer.inputs[1].value is None else None))


def _tactics(layer: Layer, machine: Machine) -> dict[str, Tiling | None]:
    offered = tilings(problem_of(layer, machine), machine.hardware)
    for pixels in (2, 4):
        if problem := widened_problem(layer, machine, pixels):
            offered |= widened_tilings(problem, pixels, machine.hardware)
    return {**offered, **dict.fromkeys(library.tactics(layer, machine))}


def _ranges(layer: Layer, tuned: Tiling | None, machine: Machine) -> list[tuple[Any, Tiling]]:
    return tilings_by_size(problem_of(layer, machine), tuned, machine.hardware)


CONVOLUTION_GENERATOR = KernelGenerator(_convolution_needs, _tactics, gemm_launches, _ranges)
MATMUL_GENERATOR = KernelGenerator(_matmul_needs, _tactics, gemm_launches, _ranges)
