"""What keeps a layer out of a narrow precision, in words. An empty string means that nothing does."""

import math
from collections.abc import Mapping
from itertools import takewhile

import numpy as np

from halfstep.quantize.calibration.statistics import TensorStatistics
from halfstep.quantize.plan import Decision
from halfstep.quantize.planning.roles import Role
from halfstep.quantize.planning.structure import Layer, Structure
from halfstep.quantize.weighted import PRODUCTS, WEIGHT_LEVELS, Weighted

_FP16_LARGEST = float(np.finfo(np.float16).max)
_FP16_SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)
_FP16_MARGIN = 8
_LARGEST_BF16_SCORE_TERM = 64  # Rounding one of its factors then moves a score by up to a quarter.
_FEWEST_FP8_CHANNELS = 16
_LARGEST_WEIGHT_SUM = (2**31 - 1) // 255


def why_not_narrow(
    layer: Weighted, wanted: Decision, source: TensorStatistics | None, unseen: Mapping[str, str]
) -> str:
    if reason := why_weights_stay_float(layer.weight, wanted.precision):
        return reason
    if (
        wanted.precision == "fp16"
        and source
        and (reason := _why_too_large(source.magnitude) or _why_too_small(source.magnitude))
    ):
        return reason
    if wanted.precision not in ("int8", "fp8"):
        return ""
    if wanted.precision == "int8" and _sum_may_overflow(layer):
        return "it adds so many products that an INT32 sum could overflow"
    if wanted.scaling == "row":
        return ""
    if source is None:
        return f"calibration gave no range for its input {layer.source!r}"
    if source.magnitude == 0:
        state = "zero or not finite" if source.non_finite else "zero"
        return f"its input {layer.source!r} was {state} throughout calibration, so its range is unknown"
    if origin := unseen.get(layer.source):
        return f"its input depends on {origin!r}, which was zero throughout calibration, so its range is unknown"
    return ""


def why_exact_input_is_needed(structure: Structure, layer: Layer) -> str:
    """Whatever calibration saw: it may have met no empty sample, and only the first positions."""
    if (weighted := structure.weighted.get(layer.anchor)) is None:
        return ""
    if weighted.source in structure.masked and weighted.source in structure.downstream:
        return (
            f"its input {weighted.source!r} can hold a mask's huge constant, which no narrow format holds beside data"
        )
    if weighted.source not in structure.downstream and _feeds_a_wave(structure, layer):
        return "it turns positions into angles, and a sine feels their absolute error"
    return ""


def why_not_read_in_fp16(structure: Structure, layer: Layer, magnitudes: Mapping[str, float]) -> str:
    """For any of a layer's inputs, such as a residual or what a normalisation reads."""
    sizes = [magnitudes.get(tensor, 0) for node in layer.nodes for tensor in structure.stored_data(node)]
    return _why_too_large(max(sizes, default=0)) or _why_too_small(max(sizes, default=0))


def why_no_fp8_form(layer: Weighted) -> str:
    if layer.node.op == "ConvTranspose" or layer.groups > 1:
        return "a grouped or transposed convolution has no FP8 form"
    if not layer.is_linear and layer.input_channels < _FEWEST_FP8_CHANNELS:
        return f"it has fewer than {_FEWEST_FP8_CHANNELS} input channels, too few for FP8 to pay"
    return ""


def why_not_stored_in_fp16(structure: Structure, magnitudes: Mapping[str, float]) -> str:
    """`magnitudes` are those in calibration of the tensors between layers. It may have met no padding."""
    for layer in structure.weighted.values():
        if layer.source in structure.masked and layer.source in structure.downstream:
            return f"{layer.source!r} can hold a mask's huge constant, which FP16 cannot"
    for tensor, magnitude in magnitudes.items():
        if magnitude and not _FP16_SMALLEST_NORMAL * _FP16_MARGIN <= magnitude <= _FP16_LARGEST / _FP16_MARGIN:
            return f"{tensor!r} reached {magnitude:.3g} in calibration, which is too near an end of FP16's range"
    return ""


def why_not_attending_in_bf16(structure: Structure, layer: Layer, magnitudes: Mapping[str, float]) -> str:
    """A softmax feels its scores' absolute errors, so a large bias that cancels in FP32 drowns the rest in BF16."""
    term = math.prod(magnitudes.get(tensor, 0) for tensor in layer.anchor.inputs[:2])
    for node in takewhile(lambda node: node.op != "Softmax", layer.nodes):
        for value in map(structure.graph.constants.get, node.inputs):
            if node.op in ("Mul", "Div") and value is not None and value.size == 1 and value.any():
                term *= abs(value.item()) ** (1 if node.op == "Mul" else -1)
    if term > _LARGEST_BF16_SCORE_TERM:
        return f"a query times a key could reach {term:.3g} in calibration, where BF16 is too coarse for a softmax"
    return ""


def why_weights_stay_float(weight: np.ndarray, precision: str) -> str:
    magnitude = float(np.maximum(-weight.min(initial=0), weight.max(initial=0)))
    if not np.isfinite(magnitude):
        return "its weights are not all finite"
    if precision == "fp16" and magnitude and not _FP16_SMALLEST_NORMAL <= magnitude <= _FP16_LARGEST:
        return f"its largest weight is {magnitude:.3g}, outside the range that FP16 holds in full"
    return ""


def why_layer_reads_floats(structure: Structure, layer: Layer, precision: str) -> str:
    """For a layer that has no weights to narrow, and reads no narrow tensor."""
    node, name = layer.anchor, precision.upper()
    if layer.role is Role.PRODUCT:
        if precision == "int8":
            return "attention, like any product with no constant weight matrix, stays float in INT8 engines"
        return "one of its operands is a constant, a mask or a statistic, and stays FP32"
    if layer.role is Role.EMBEDDING:
        return "its table is looked up, not multiplied, and its rows are read as floats"
    if layer.role is Role.NORMALISATION:
        return "normalisation reads floats, and keeps its statistics in FP32"
    if layer.role is Role.OTHER:
        if node.op in PRODUCTS:
            return "only a product of an untransposed input with constant FP32 weights is narrowed"
        return f"{node.op} has no {name} form"
    if structure.features.isdisjoint(name for member in layer.nodes for name in member.inputs):
        return "it works on inputs, masks, indices or statistics, which are not rounded"
    return f"it is not between two {name} layers, so rounding here would lose accuracy and save nothing"


def _why_too_large(magnitude: float) -> str:
    if magnitude > _FP16_LARGEST:
        return f"its input reached {magnitude:.3g} in calibration, and FP16 ends at {_FP16_LARGEST:.0f}"
    return ""


def _why_too_small(magnitude: float) -> str:
    if 0 < magnitude < _FP16_SMALLEST_NORMAL:
        return f"its input stayed below {magnitude:.3g} in calibration, where FP16 loses digits"
    return ""


def _feeds_a_wave(structure: Structure, layer: Layer) -> bool:
    waiting, seen = [layer.anchor], set()
    while waiting:
        for reader in (each for name in waiting.pop().outputs for each in structure.graph.consumers.get(name, ())):
            if reader.op in ("Sin", "Cos"):
                return True
            if reader not in seen and structure.roles[reader] in (Role.ELEMENTWISE, Role.MOVE):
                seen.add(reader)
                waiting.append(reader)
    return False


def _sum_may_overflow(layer: Weighted) -> bool:
    if layer.blocks[0, 0].size * WEIGHT_LEVELS <= _LARGEST_WEIGHT_SUM:
        return False
    return bool(np.abs(layer.quantize()[0]).sum(axis=(2, 3), dtype=np.int64).max() > _LARGEST_WEIGHT_SUM)
