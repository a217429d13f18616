"""The tilings that are offered for a chain of layers. `chain.py` has the kernel, and says what heads and tails are."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from halfstep.backends.cuda.kernels.dot import Dot
from halfstep.backends.cuda.kernels.gemm_inputs import is_linear, problem_of
from halfstep.backends.cuda.kernels.strips import can_be_in_strips
from halfstep.backends.cuda.kernels.tiling import Problem
from halfstep.backends.cuda.launch import Machine, power_of_two
from halfstep.ir.sizes.terms import hint_of, is_one
from halfstep.layers.kinds import Convolution, Depthwise, Layer, MatMul

_WIDEST_HEAD, _WIDEST_TAIL = 128, 256
_MOST_HELD_BYTES = 512  # Of a row of the middle layer's input.
_MOST_TAPS = 9
_FEW_ROWS = 256


class ChainTiling(NamedTuple):
    has_head: bool
    has_tail: bool
    rows: int
    chunk: int
    warps: int
    stages: int
    tail_columns: int = 0
    shares_chunks: bool = False
    """Whether each chunk has a program of its own, which repeats the head."""

    @property
    def name(self) -> str:
        roles = "head_" * self.has_head + "tail_" * self.has_tail
        sizes = f"{self.rows}x{self.chunk}" + f"x{self.tail_columns}" * self.has_tail
        return f"chain_{roles}{sizes}_w{self.warps}s{self.stages}" + "_shared" * self.shares_chunks


def chain_tilings(layers: Sequence[Layer], machine: Machine) -> list[ChainTiling]:
    """Each layer reads the one before as its first input."""
    first, last = layers[0], layers[-1]
    if not all(map(is_linear, layers[1:])) or not _has_narrow_weights(last, machine):
        return []
    end = problem_of(last, machine).at(hint_of)
    if not isinstance(first.core, Convolution | MatMul):
        stages = 1 if isinstance(first.core, Depthwise) else 3
        return _fed_tails(end, machine, stages) if len(layers) == 2 and _can_feed(first) else []
    if len({each.inputs[1].dtype for each in layers}) > 1 or not _has_narrow_weights(first, machine):
        return []
    start, middle = problem_of(first, machine), problem_of(layers[1], machine).at(hint_of)
    is_head = is_one(start.batch) and start.can_reorder and start.columns <= _WIDEST_HEAD
    is_tail = end.columns <= _WIDEST_TAIL
    if len(layers) == 3:
        return _looped_tails(middle, end, has_head=True) if is_head and is_tail else []
    can_hold = is_linear(first) and start.depth_bytes <= _MOST_HELD_BYTES and start.columns > end.columns
    return (_looped_tails(start, end, has_head=False) if can_hold and is_tail else []) + (
        _heads(start, end, machine) if is_head else []
    )


def _has_narrow_weights(layer: Layer, machine: Machine) -> bool:
    return layer.inputs[1].value is not None and not Dot.of(layer.inputs, machine).fp32_precision


def _can_feed(layer: Layer) -> bool:
    core = layer.core
    return not isinstance(core, Depthwise) or (can_be_in_strips(layer) and math.prod(core.window.kernel) <= _MOST_TAPS)


def _looped_tails(middle: Problem, tail: Problem, has_head: bool) -> list[ChainTiling]:
    columns, itemsize = max(power_of_two(tail.columns), 16), tail.dot.dtype.itemsize
    if has_head:
        menu = [(128, 64, 4, 2)] * (columns <= 64)
    elif columns > 128:
        menu = [(128, 128, 8, 2), (64, 64, 4, 3)]
    else:
        menu = [(64, 64, 4, 3), (64, 32 * itemsize, 4, 3), (128, 32 * itemsize, 4, 3), (128, 64, 4, 3)]
    widest = tail.dot.depth_holding(middle.columns)
    found = (
        ChainTiling(has_head, True, rows, min(size // itemsize, widest), warps, stages, columns)
        for rows, size, warps, stages in menu
    )
    return list(dict.fromkeys(found))


def _heads(head: Problem, middle: Problem, machine: Machine) -> list[ChainTiling]:
    widest = max(power_of_two(middle.columns), 16)
    if middle.rows <= _FEW_ROWS:
        return [ChainTiling(True, False, 16, min(widest, 128), 4, 4, shares_chunks=True)]
    if middle.rows < 64 * machine.hardware.sm_count:
        return [ChainTiling(True, False, 64, min(widest, 64), 4, 4, shares_chunks=True)]
    return [ChainTiling(True, False, 128, min(widest, 64), 4, 3)] if head.columns <= 64 or widest <= 128 else []


def _fed_tails(tail: Problem, machine: Machine, stages: int) -> list[ChainTiling]:
    """A feeder is computed again for each panel of the tail, so there is only one."""
    columns = max(power_of_two(tail.columns), 16)
    sizes = ((64, 128),) if tail.rows < 128 * machine.hardware.sm_count else ((64, 32), (64, 64), (128, 32))
    widest = tail.dot.depth_holding(tail.depth)
    found = (ChainTiling(False, True, rows, min(chunk, widest), 4, stages, columns) for rows, chunk in sizes)
    return list(dict.fromkeys(found)) if columns <= _WIDEST_HEAD else []
