"""RoiAlign, a vector of channels at a time. A bad batch index reads the first image and sets the layer's status."""

import math
from dataclasses import dataclass

import numpy as np

from halfstep.backends.cpu.codegen.code import Pointer, Span, Value, Variable
from halfstep.backends.cpu.codegen.convert import convert
from halfstep.backends.cpu.kernels.epilogue import Access, Epilogue, bind
from halfstep.backends.cpu.kernels.sampling import (
    arithmetic_of,
    map_arguments,
    map_size,
    my_rows,
    pixel_at,
    weighted_offsets,
)
from halfstep.backends.cpu.launch import (
    KernelCode,
    KernelGenerator,
    Launch,
    Machine,
    channels_last,
    fixed_or_none,
    only_tactic,
)
from halfstep.backends.interpolation import Bin, pooling_result, pooling_start
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import allocate
from halfstep.layers.kinds import RoiAlign
from halfstep.layers.tensor import F32, I64

_VECTORS = 4  # Of channels, which share the work of finding a sample.
_USUAL_RATIO = 2


@dataclass(frozen=True)
class BoxPooling:
    """An outer is a box, and a row is one of its bins."""

    core: RoiAlign
    dtype: np.dtype
    channels: int | None
    bins: tuple[int, int]
    boxes: Access
    images: Access
    epilogue: Epilogue

    def emit(self, code: KernelCode) -> None:
        a = arithmetic_of(code)
        for box, row in my_rows(code):
            index = convert(self.images.at(code, box, row).load(), I64)
            is_inside = (index >= 0) & (index < code.number("images.count"))
            with code.when(~is_inside):
                code.pointer("status").store(code.value(1, I64))
            image = code.pointer("x", self.dtype) + is_inside.choose(index, 0) * code.number("image_stride")
            left, top, right, bottom = (convert(self.boxes.at(code, box, row)[each], F32) for each in range(4))
            down, across = convert(row // self.bins[1], F32), convert(row % self.bins[1], F32)
            rows = Bin.of(a, self.core, (top, bottom), down, self.bins[0], map_size(code, 0))
            columns = Bin.of(a, self.core, (left, right), across, self.bins[1], map_size(code, 1))
            for lane, span in code.spans(code.size("channels", self.channels), _VECTORS * code.isa.lanes):
                self.epilogue.along(code, box, lane, span).row(row, self._pool(code, image + lane, span, rows, columns))

    def _pool(self, code: KernelCode, image: Pointer, span: Span, rows: Bin, columns: Bin) -> Value:
        a = arithmetic_of(code)
        total = Variable(pooling_start(a, self.core, rows, columns).spread(span.width))
        for down in code.range(rows.visits.converted("fptosi", I64)):
            row_taps = rows.taps(a, convert(down, F32))
            for across in code.range(columns.visits.converted("fptosi", I64)):
                for offset, weight in weighted_offsets(code, [row_taps, columns.taps(a, convert(across, F32))]):
                    pixel, so_far = pixel_at(image, offset, span), total.get()
                    if self.core.mode == "avg":
                        total.set(pixel.times_plus(weight, so_far))
                    else:
                        term = pixel * weight
                        total.set(((term > so_far) | term.is_nan()).choose(term, so_far))
        return pooling_result(a, self.core, rows, columns, total.get())


def _launches(placed: PlacedLayer, tactic: str, machine: Machine) -> list[Launch]:
    core, (count, channels, height, width), (x, boxes, images) = placed.layer.core, placed.layer.shape, placed.inputs
    assert isinstance(core, RoiAlign) and x and boxes and images
    arguments = map_arguments(x, _VECTORS * machine.isa.lanes)
    arguments |= {"images.count": x.shape[0], "image_stride": x.strides[0], "status": allocate((), I64, ())}
    arguments |= {"outers": count, "rows": height * width}
    kernel = BoxPooling(
        core,
        x.dtype,
        fixed_or_none(channels),
        (height, width),
        bind("boxes", boxes.with_axes((count, height * width, 4), (boxes.strides[0], 0, 1)), 1, arguments),
        bind("images", images.with_axes((count, height * width, 1), (images.strides[0], 0, 0)), 1, arguments),
        Epilogue.bound(placed, channels_last, 1, arguments),
    )
    bins = math.prod((count, height, width))
    cycles = bins * (core.sampling_ratio or _USUAL_RATIO) ** 2 * (30 + 6 * channels / machine.isa.lanes)
    return [Launch(kernel, arguments, machine.tasks_for(bins, cycles), cycles)]


GENERATOR = KernelGenerator(lambda layer: Needs(-3, (Need(-3), Need(-1), Need())), only_tactic("roi_align"), _launches)
