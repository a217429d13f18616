"""Two pointwise convolutions in one kernel, where the second adds the first's result, as a projecting shortcut does."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from halfstep.backends.cuda.formulas import outputs_of
from halfstep.backends.cuda.kernels.chain import Link
from halfstep.backends.cuda.kernels.gemm import Gemm
from halfstep.backends.cuda.kernels.gemm_inputs import Packing, inputs_of, is_pointwise, problem_of
from halfstep.backends.cuda.kernels.gemm_tactics import order_of
from halfstep.backends.cuda.kernels.tiling import Tiling
from halfstep.backends.cuda.launch import Launch, Machine
from halfstep.backends.cuda.source import Source
from halfstep.ir.sizes.terms import is_one, same
from halfstep.layers.kinds import Convolution, Layer

_MOST_HELD_BYTES = 512  # Of a row of both inputs together.


class ShortcutTiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    together: int
    holds_left: bool

    @property
    def name(self) -> str:
        return f"chain_shortcut_{self.rows}x{self.columns}_w{self.warps}" + "_held" * self.holds_left


def shortcut_tilings(layers: Sequence[Layer], machine: Machine) -> list[ShortcutTiling]:
    if len(layers) > 2 or not all(isinstance(each.core, Convolution) and is_pointwise(each.core) for each in layers):
        return []
    first, second = problems = [problem_of(each, machine) for each in layers]
    if (
        not same(layers[0].shape, layers[1].shape)
        or first.dot != second.dot
        or first.dot.fp32_precision
        or not all(is_one(each.batch) and each.can_reorder for each in problems)
    ):
        return []
    if first.depth_bytes + second.depth_bytes <= _MOST_HELD_BYTES:
        return [
            ShortcutTiling(64, 64, 4, 4, True),
            ShortcutTiling(128, 64, 4, 2, True),
            ShortcutTiling(128, 64, 4, 3, False),
        ]
    return [
        ShortcutTiling(128, 128, 8, 2, False),
        ShortcutTiling(128, 128, 4, 2, False),
        ShortcutTiling(64, 64, 4, 4, False),
    ]


def shortcut_launch(tiling: ShortcutTiling, machine: Machine, links: Sequence[Link]) -> Launch:
    members = [link.placed for link in links]
    source = Source("shortcut", machine, [place for each in members for place in each.places])
    tilings = [_tiling_of(each.layer, tiling, machine) for each in members]
    orders = set(map(order_of, members, tilings))
    order = orders.pop() if len(orders) == 1 else None
    first, second = gemms = [
        Gemm(source, placed, inputs_of(placed, machine, Packing(order)), own, order)
        for placed, own in zip(members, tilings, strict=True)
    ]
    shares, steps = 1 if tiling.holds_left else second.panels, members[1].layer.epilogue.steps
    passed = outputs_of(members[0])[links[0].passed]
    loads = [
        at for at, step in enumerate(steps) if step.op == "load" and same(members[1].operands[int(step.number)], passed)
    ]

    corner = second.corner_of(source.program, shares)
    lefts = [gemm.held_left(corner) if tiling.holds_left else gemm.left(corner) for gemm in gemms]
    with source.repeat(second.panels // shares, num_stages=3) as step:
        corner = corner._replace(column=source.let(corner.column + step * tiling.columns))
        source.ticket_shift = links[0].ticket_shift
        results = first.finish(first.pieces(corner), first.sums(corner, lefts[0]), links[0].unstored)
        source.ticket_shift, pieces = 0, second.pieces(corner)
        for piece, values in zip(pieces, results, strict=True):
            piece.rendering.values |= dict.fromkeys(loads, values[links[0].passed])
        second.finish(pieces, second.sums(corner, lefts[1]))
    registers = min(tilings[0].registers, 255)
    return source.launch(second.strips * shares, tiling.warps, 3, registers)


def _tiling_of(layer: Layer, tiling: ShortcutTiling, machine: Machine) -> Tiling:
    problem = problem_of(layer, machine)
    depth = max(math.gcd(problem.depth_bytes, 128) // problem.dot.dtype.itemsize, problem.dot.least_depth)
    is_hopper = machine.hardware.capability == 90
    return Tiling(tiling.rows, tiling.columns, depth, tiling.warps, 3, together=tiling.together, in_registers=is_hopper)
