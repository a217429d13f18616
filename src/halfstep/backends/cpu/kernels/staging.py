"""Copies the operands of a GEMM into scratch memory, in the type and layout that it reads."""

import math
from collections.abc import Callable

from halfstep.backends.cpu.codegen.code import CACHE_LINE, Pointer, Span, Value, transposed
from halfstep.backends.cpu.codegen.convert import convert
from halfstep.backends.cpu.kernels.microkernel import Microkernel
from halfstep.ir.sizes.arithmetic import round_up
from halfstep.layers.tensor import BYTES, I32


def staged_pitch(k: int, ukernel: Microkernel) -> int:
    """An odd number of cache lines, so that rows spread over the cache's sets, with room for a vector past the end."""
    lines = round_up(k, ukernel.k_multiple) * ukernel.left.itemsize // CACHE_LINE + 1
    return (lines // 2 * 2 + 1) * (CACHE_LINE // ukernel.left.itemsize)


def stage_run(source: Pointer, target: Pointer, count: Value) -> None:
    """Whole vectors are stored, so up to one is written past the end. Bytes are also read that far."""
    code = source.code
    width = code.isa.lanes * 4 // target.dtype.itemsize
    whole = ((offset, Span(width)) for offset in code.range(0, count, width))
    for offset, span in whole if source.dtype in BYTES else code.spans(count, width):
        (target + offset).store(convert((source + offset).load(span), target.dtype))


def clear_padding(row_end: Pointer, ukernel: Microkernel) -> None:
    """B is padded with zeros, which cancel any byte, but not a float that happens to be NaN."""
    if ukernel.k_multiple > 1 and ukernel.left not in BYTES:
        row_end.store(row_end.code.value(0, row_end.dtype), Span(ukernel.k_multiple))


def stage_panel(
    source: Pointer, stride: Value, k: Value, columns: Value, target: Pointer, width: int, ukernel: Microkernel
) -> None:
    """Pack k rows of `columns` values as a panel `width` wide, padded with zeros."""
    code, depth = source.code, ukernel.depth
    for is_whole in (True, False):
        with code.when(columns >= width if is_whole else columns < width):
            for first in code.range(0, padded_length(k, ukernel), depth):
                rows = []
                for row in (first + each for each in range(depth)):
                    span = Span(width) if is_whole else code.first_lanes(columns, width)
                    values = convert((source + row.at_most(k - 1) * stride).load(span), target.dtype)
                    rows.append(values if ukernel.k_multiple == 1 else (row < k).choose(values, 0))
                picks = [each * width + lane for lane in range(width) for each in range(depth)]
                (target + first * width).store(rows[0].lanes(picks, rows[-1]))


def padded_length(k: Value, ukernel: Microkernel) -> Value:
    return (k + (ukernel.k_multiple - 1)) & -ukernel.k_multiple


def stage_transposed(
    row: Callable[[Value], Pointer], count: Value, k: int, target: Pointer, width: int, ukernel: Microkernel
) -> None:
    """Pack `count` rows of k values as the columns of a panel, and further ones to fill the last vector."""
    code, side = target.code, target.code.isa.lanes
    chunk = side * ukernel.depth
    for first in code.range(0, count.at_most(width), side):
        rows = [row(first + each) for each in range(side)]
        for offset, span in code.spans(k, chunk):
            words = [convert((each + offset).load(span), target.dtype).padded(chunk).bits_as(I32) for each in rows]
            for step, column in enumerate(transposed(words)[: math.ceil(span.width / ukernel.depth)]):
                ((target + offset * width).of(I32) + first + step * width).store(column)
    for step in range(round_up(k, ukernel.depth), round_up(k, ukernel.k_multiple), ukernel.depth):
        (target + step * width).of(I32).store(code.value(0, I32), Span(width))
