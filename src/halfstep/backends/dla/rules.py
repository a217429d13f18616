"""What the DLA accepts, as data. Rules are tried in order, so each may rely on those before it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from halfstep.backends.dla.sites import CONVERSIONS, LINEAR, Site
from halfstep.ir.graph import Shape
from halfstep.ir.quantization import FLOAT8, QDQ_OPS, Qdq

DOCUMENTED, SECOND_HAND = "documented", "second-hand"

_CONVOLUTIONS = ("Conv", *LINEAR)
_DECONVOLUTION = ("ConvTranspose",)
_POOLS = ("MaxPool", "AveragePool")
_SLICES = ("Slice", "Split")
_COMPARISONS = ("Equal", "Greater", "Less")
_ON_XAVIER = frozenset(
    (
        *(*_CONVOLUTIONS, *_DECONVOLUTION, *_POOLS, *_SLICES, *CONVERSIONS),
        *("Relu", "LeakyRelu", "Clip", "Sigmoid", "Tanh", "PRelu", "Abs"),
        *("Add", "Sum", "Sub", "Mul", "Max", "Min", "BatchNormalization", "Concat", "LRN", "Resize"),
    )
)
_ONLY_ON_ORIN = frozenset(
    ("Softmax", "Div", "Pow", "Sin", "Cos", "Reshape", "Transpose", "Squeeze", "Unsqueeze", *_COMPARISONS)
)
_LONG_DECONVOLUTIONS = ([1, 64], [1, 96], [1, 128])
_DISABLED_SQUARES = range(23, 33)
_LONGEST_SOFTMAX = 1024


@dataclass(frozen=True)
class Rule:
    name: str
    ops: tuple[str, ...] | None
    """None for every operator."""
    breach: Callable[[Site], str]
    """How a node breaks it. Empty if the node keeps it."""
    standing: str = SECOND_HAND


def cite(breach: str, rule: str, standing: str = DOCUMENTED) -> str:
    return f"{breach} (DLA rule {rule}, {standing})"


def why_refused(site: Site) -> str:
    """The first rule that the node breaks. Empty if the DLA takes it."""
    for rule in RULES:
        if (rule.ops is None or site.node.op in rule.ops) and (breach := rule.breach(site)):
            return cite(breach, rule.name, rule.standing)
    return ""


def _within(what: str, low: int, high: int, values: Callable[[Site], Iterable[float]]) -> Callable[[Site], str]:
    def breach(site: Site) -> str:
        outside = [value for value in values(site) if not low <= value <= high]
        allowed = f"{low} to {high}" if low < high else f"only {low}"
        return f"its {what} is {outside[0]:.10g}, and the DLA takes {allowed}" if outside else ""

    return breach


def _unless(holds: Callable[[Site], object], breach: str) -> Callable[[Site], str]:
    return lambda site: "" if holds(site) else breach


def _unoffered(site: Site) -> str:
    is_offered = site.node.op in _ON_XAVIER | _ONLY_ON_ORIN and not site.node.domain
    return "" if is_offered or site.is_absorbed else f"the DLA has no {site.node.op} layer"


def _only_on_orin(site: Site) -> str:
    is_scaling = site.node.op == "Div" and site.is_constant(1)
    if site.model.options.chip == "orin" or is_scaling or site.is_absorbed:
        return ""
    return f"Xavier's DLA has no {site.node.op} layer, which came with Orin"


def _has_fixed_shapes(site: Site) -> bool:
    return all(name in site.model.inferred.types for name in site.node.reads + site.node.outputs if name)


def _has_no_range(site: Site) -> bool:
    free = [spec for spec in site.model.graph.inputs if not all(isinstance(size, int) for size in spec.shape or "?")]
    return all(spec.min_shape == spec.max_shape for spec in free)


def _other_type(site: Site) -> str:
    allowed = {"float32", "float16"} | (
        {"int8", "uint8"} if site.node.op in (*QDQ_OPS, "DynamicQuantizeLinear") else set()
    )
    allowed |= {"bool"} if site.node.op in _COMPARISONS else set()
    others = sorted({site.model.inferred.types[name].dtype.name for name in site.activations} - allowed)
    stored = (each.dtype for each in site.dequantizers)
    others += [dtype.name for dtype in FLOAT8 if any(each == dtype for each in stored if each is not None)]
    return f"it works on {others[0]}, and the DLA has only FP16 and INT8" if others else ""


def _is_symmetric(site: Site) -> bool:
    own = [qdq] if (qdq := site.as_qdq) and qdq.quantizes else []
    return all((each.tensor_scale or 0) > 0 and _is_centred(each) for each in own + site.dequantizers)


def _has_symmetric_weights(site: Site) -> bool:
    return not (dequantizer := site.model.dequantizer_of(site.node.inputs[1])) or _is_centred(dequantizer)


def _is_centred(qdq: Qdq) -> bool:
    """Whether its zero is in the middle of a byte's range."""
    middle = {"int8": 0, "uint8": 128}.get(str(qdq.dtype))
    return qdq.zero_point is not None and bool(np.all(qdq.zero_point == middle))


def _batch_rank(shape: Shape) -> int:
    return max(len(shape) - 3, 1) if len(shape) > 1 else 0


def _batch_too_large(site: Site) -> str:
    limit = site.model.options.max_batch
    batch = max(math.prod(shape[: _batch_rank(shape)]) for shape in site.activation_shapes)
    return f"its batch is {batch}, above the limit of {limit}, and cannot be split" if batch > limit else ""


def _sizes(site: Site) -> list[int]:
    if site.node.op in CONVERSIONS:  # It may lie on a flattened image. Its neighbours answer for their own sizes.
        return []
    return [size for shape in site.activation_shapes for size in shape[_batch_rank(shape) :]]


def _is_disabled_square(sizes: Shape) -> bool:
    return sizes[0] == sizes[1] and sizes[0] in _DISABLED_SQUARES


def _clip_bounds(site: Site) -> list[float]:
    bounds = (site.constant(1), site.constant(2))
    return [math.inf if bound is None else float(bound.item()) for bound in bounds]


def _is_clipped_relu(site: Site) -> bool:
    low, high = _clip_bounds(site)
    return low == 0 and site.is_constant(2) and (1 <= high <= 127 or high == math.inf)


def _keeps_one_scale(site: Site) -> bool:
    return not site.input_scales or len(site.input_scales | site.output_scales) == 1


def _resizes_by_whole_factors(site: Site) -> bool:
    return site.factors[:2] == [1, 1] and all(factor.is_integer() for factor in site.factors)


def _factors_of(mode: str) -> Callable[[Site], list[float]]:
    return lambda site: site.factors if site.attribute("mode", "nearest") == mode else []


def _is_exact_softmax(site: Site) -> bool:
    return math.prod(site.shape()[1:]) == site.shape()[site.attribute("axis", -1)]


def _approximate_softmax_axis(site: Site) -> list[int]:
    return [] if _is_exact_softmax(site) else [site.shape()[site.attribute("axis", -1)]]


def _slices_within_chw(site: Site) -> bool:
    is_static = all(site.is_constant(position) for position in range(1, len(site.node.inputs)))
    return is_static and len(site.shape()) == 4 and site.shape()[0] == site.result_shape[0]


_RANGE = "the inputs have a range of shapes, and the DLA needs --min-shapes and --max-shapes equal"
_ASYMMETRIC = "its INT8 scales are not symmetric and per tensor, as --scheme tensorrt makes them"
_MIXED_SCALES = "its INT8 inputs and output do not share one scale"

RULES = (
    Rule("operator", None, _unoffered, DOCUMENTED),
    Rule("orin-only", tuple(_ONLY_ON_ORIN), _only_on_orin),
    Rule("static-shapes", None, _unless(_has_fixed_shapes, "a shape is not known until the model runs"), DOCUMENTED),
    Rule("static-shapes", None, _unless(_has_no_range, _RANGE), DOCUMENTED),
    Rule("precision", None, _other_type, DOCUMENTED),
    Rule("symmetric-scales", None, _unless(_is_symmetric, _ASYMMETRIC), DOCUMENTED),
    Rule(
        "constant-weights",
        (*_CONVOLUTIONS, *_DECONVOLUTION, "PRelu"),
        _unless(lambda site: site.is_constant(1), "its second input is not a constant"),
        DOCUMENTED,
    ),
    Rule(
        "symmetric-scales",
        (*_CONVOLUTIONS, *_DECONVOLUTION),
        _unless(_has_symmetric_weights, "its weights are not symmetric INT8"),
        DOCUMENTED,
    ),
    Rule(
        "two-dimensions",
        ("Conv", *_DECONVOLUTION, *_POOLS, "Resize", "LRN"),
        _within("number of spatial axes", 2, 2, lambda site: [len(site.shape()) - 2]),
        DOCUMENTED,
    ),
    Rule("batch", None, _batch_too_large, DOCUMENTED),
    Rule("dimension", None, _within("largest dimension", 1, 8192, _sizes), DOCUMENTED),
    Rule("convolution-kernel", _CONVOLUTIONS, _within("kernel size", 1, 32, lambda site: site.kernel)),
    Rule("convolution-stride", ("Conv",), _within("stride", 1, 8, lambda site: site.strides)),
    Rule("convolution-dilation", ("Conv",), _within("dilation", 1, 32, lambda site: site.dilations)),
    Rule("convolution-padding", ("Conv",), _within("padding", 0, 31, lambda site: site.pads)),
    Rule(
        "convolution-padding",
        ("Conv",),
        _unless(
            lambda site: all(pad < size for pad, size in zip(site.pads, site.kernel, strict=True)),
            "its padding is not smaller than its kernel",
        ),
    ),
    Rule("convolution-buffer", _CONVOLUTIONS, _within("need of buffer banks", 1, 16, lambda site: [site.buffer_banks])),
    Rule(
        "deconvolution-kernel",
        _DECONVOLUTION,
        _within("kernel size", 1, 32, lambda site: () if sorted(site.kernel) in _LONG_DECONVOLUTIONS else site.kernel),
    ),
    Rule(
        "deconvolution-square",
        _DECONVOLUTION,
        _unless(
            lambda site: not any(map(_is_disabled_square, (site.kernel, site.strides))),
            "square kernels and strides of 23 to 32 are disabled",
        ),
    ),
    Rule("deconvolution-padding", _DECONVOLUTION, _within("padding", 0, 0, lambda site: site.pads)),
    Rule("deconvolution-groups", _DECONVOLUTION, _within("group count", 1, 1, lambda s: [s.attribute("group", 1)])),
    Rule("deconvolution-dilation", _DECONVOLUTION, _within("dilation", 1, 1, lambda site: site.dilations)),
    Rule("pooling-window", _POOLS, _within("window", 1, 8, lambda site: site.kernel)),
    Rule("pooling-stride", _POOLS, _within("stride", 1, 16, lambda site: site.strides)),
    Rule("pooling-padding", _POOLS, _within("padding", 0, 7, lambda site: site.pads)),
    Rule("pooling-scale", _POOLS, _unless(_keeps_one_scale, _MIXED_SCALES)),
    Rule("clipped-relu", ("Clip",), _unless(_is_clipped_relu, "it does not clip from 0 to a bound of 1 to 127")),
    Rule("comparison", _COMPARISONS, _unless(lambda site: site.input_scales, "the DLA compares only in INT8")),
    Rule(
        "concat-axis",
        ("Concat",),
        _unless(
            lambda site: site.attribute("axis") % len(site.result_shape) == _batch_rank(site.result_shape),
            "it does not join along the channels",
        ),
    ),
    Rule("concat-scale", ("Concat",), _unless(_keeps_one_scale, _MIXED_SCALES)),
    Rule(
        "lrn-window", ("LRN",), _unless(lambda s: s.attribute("size") in (3, 5, 7, 9), "its size is not 3, 5, 7 or 9")
    ),
    Rule("resize-mode", ("Resize",), _unless(lambda site: site.attribute("mode") != "cubic", "it is bicubic")),
    Rule("resize-axes", ("Resize",), _unless(_resizes_by_whole_factors, "it does not scale H and W by whole factors")),
    Rule("resize-nearest", ("Resize",), _within("factor", 1, 32, _factors_of("nearest"))),
    Rule("resize-bilinear", ("Resize",), _within("factor", 1, 4, _factors_of("linear"))),
    Rule("softmax-axis", ("Softmax",), _within("axis length", 1, _LONGEST_SOFTMAX, _approximate_softmax_axis)),
    Rule("slice", _SLICES, _unless(_slices_within_chw, "it is not a fixed slice within C, H and W of a 4-D tensor")),
)
