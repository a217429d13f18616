"""Every precision that a plan may ask for."""

import numpy as np

from halfstep.ir.quantization import PRECISION_OF
from halfstep.layers.tensor import F32
from halfstep.quantize.formats.base import Format
from halfstep.quantize.formats.float8 import FP8_FORMAT
from halfstep.quantize.formats.half import BF16_FORMAT, FP16_FORMAT, Half
from halfstep.quantize.formats.int8.format import INT8_FORMAT

FORMATS: dict[str, Format] = {
    each.name: each
    for each in (
        Format("fp32", F32, tensorrt_type="fp32"),
        Format("tf32", F32, kernel_tolerance=0.5, device_tolerance=2.0, tensorrt_type="fp32"),
        FP16_FORMAT,
        BF16_FORMAT,
        FP8_FORMAT,
        INT8_FORMAT,
    )
}
PRECISIONS = tuple(FORMATS)
HALVES = tuple(name for name, each in FORMATS.items() if isinstance(each, Half))


def format_named(precision: str | None) -> Format:
    """FP32's for a name that is no precision of ours, such as that of a node which the model itself has narrowed."""
    return FORMATS.get(precision or "", FORMATS["fp32"])


def format_of_type(dtype: np.dtype) -> Format:
    return format_named(PRECISION_OF.get(dtype))
