"""Fills a halo. It runs before the tensor inside is written, so it may overshoot into it with whole vectors."""

from dataclasses import dataclass

import numpy as np

from halfstep.backends.cpu.codegen.code import Span
from halfstep.backends.cpu.launch import Argument, KernelCode, Launch, Machine, offsets
from halfstep.backends.strided import Strided, merged_axes
from halfstep.ir.sizes.arithmetic import joined, stacked
from halfstep.ir.sizes.caches import size_cache
from halfstep.ir.sizes.terms import same
from halfstep.layers.tensor import I64, U8


@dataclass(frozen=True)
class Fill:
    def emit(self, code: KernelCode) -> None:
        span, runs, target = Span(code.isa.lanes // 2), code.pointer("runs"), code.pointer("target", U8)
        for run in code.my_range("count"):
            for offset in code.range(runs[run * 2], runs[run * 2 + 1], 8 * span.width):
                (target + offset).of(I64).store(code.number("pattern"), span)


def fill_halo(place: Strided, machine: Machine, within: range | None = None) -> Launch:
    """All of it, or what lies among some of the buffer's offsets."""
    assert place.halo is not None
    inside = place.transposed(place.order)
    end = place.buffer.size if within is None else within.stop
    runs = _gaps(inside.shape, inside.strides, place.offset, end, place.dtype.itemsize)
    gap_bytes = place.buffer.nbytes - place.nbytes
    if within is not None:
        runs = runs.clip(within.start * place.dtype.itemsize, within.stop * place.dtype.itemsize)
        runs = runs[runs[:, 0] < runs[:, 1]]
        gap_bytes = int(np.diff(runs).sum())
    pattern = np.full(8 // place.dtype.itemsize, place.halo.fill, place.dtype).view(I64).item()
    count = runs.shape[0]
    cycles = 8 * count + gap_bytes / 32
    arguments: dict[str, Argument] = {
        "target": place._replace(offset=0),
        "runs": runs,
        "count": count,
        "pattern": pattern,
    }
    return Launch(Fill(), arguments, machine.tasks_for(count, cycles), cycles)


@size_cache(maxsize=128)
def _gaps(shape: tuple[int, ...], strides: tuple[int, ...], offset: int, size: int, itemsize: int) -> np.ndarray:
    """The start and end, in bytes, of each stretch of the buffer that the tensor leaves out."""
    loops = merged_axes(shape, [strides])
    run = loops.pop()[0] if loops and same(loops[-1][1], (1,)) else 1
    starts = offset + offsets(tuple(count for count, _ in loops), tuple(stride for _, (stride,) in loops))
    return stacked([joined([0, starts + run]), joined([starts, size])]) * itemsize
