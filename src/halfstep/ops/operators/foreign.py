"""Operators that have no native layer. They are folded where their inputs are known, and otherwise go to a segment."""

import math

import numpy as np

from halfstep.errors import DataError
from halfstep.ir.graph import Node, Shape
from halfstep.ir.onnx.nodes import describe
from halfstep.ir.sizes.arithmetic import divide_up, guard
from halfstep.ir.sizes.terms import is_real
from halfstep.ops.op import BatchRule, Op, Role
from halfstep.ops.types import MisfitError, OnnxRule, PartialType, Sizing, Types, Values


def _compute_constant(**attributes: object) -> np.ndarray:
    ((key, value),) = attributes.items()
    return np.asarray(value, {"f": np.float32, "i": np.int64, "s": object}.get(key.partition("_")[2][:1]))


def _compute_range(start: np.ndarray, limit: np.ndarray, delta: np.ndarray, **_: object) -> np.ndarray:
    if start.dtype.itemsize < 4 or delta == 0:
        raise NotImplementedError
    count = max(int(np.ceil((limit.item() - start.item()) / delta.item())), 0)
    steps = np.full(count, delta.item(), start.dtype)
    steps[:1] = start.item()
    return np.cumsum(steps, dtype=start.dtype)  # Repeated addition, which is how ONNX defines it.


def _range_types(node: Node, types: Types, values: Values, onnx_rule: OnnxRule) -> Types | None:
    """Exporters also give a Range vectors of one element, which runtimes take."""
    scalars = [None if value is None or value.size != 1 else value.reshape(()) for value in values]
    if any(step is not None and step == 0 for step in scalars[2:]):
        raise MisfitError("its step is 0")
    for each in scalars:
        if each is not None and not np.isfinite(each):
            raise DataError(f"Node {describe(node)} was given {each}. Its start, limit and step must be finite.")
    return onnx_rule([known and PartialType(known.dtype, ()) for known in types], scalars)


def _range_sizes(s: Sizing) -> Shape:
    (start,), (limit,), (step,) = map(s.numbers, range(3))
    is_whole = not any(map(is_real, (start, limit, step)))
    guard(step != 0)
    count = divide_up(limit - start, step) if is_whole else math.ceil((limit - start) / step)
    return (count if count > 0 else 0,)


def _attention_sizes(s: Sizing) -> list[Shape]:
    """The result, the present keys and values, and the scores. Inputs of three axes have their heads side by side."""

    def by_head(shape: Shape, heads: int) -> Shape:
        return shape if len(shape) == 4 else (shape[0], heads, shape[1], shape[2] // heads)

    batch, heads, queries, _ = by_head(s.shapes[0], s.attribute("q_num_heads"))
    keys, values = (by_head(shape, s.attribute("kv_num_heads")) for shape in s.shapes[1:3])
    length = keys[2] + sum(past[2] for past in s.shapes[4:5] if past)
    result = (batch, heads, queries, values[3]) if len(s.shapes[0]) == 4 else (batch, queries, heads * values[3])
    return [result, *((*each[:2], length, each[3]) for each in (keys, values)), (batch, heads, queries, length)]


def _unknown_types(node: Node, types: Types, values: Values, onnx_rule: OnnxRule) -> None:
    """For an operator whose rule in onnx disagrees with what ONNX Runtime computes."""


OPS = [
    Op("Constant", compute=_compute_constant),
    Op(
        "Range",
        compute=_compute_range,
        type_rule=_range_types,
        size_rule=_range_sizes,
        sized_by="numbers",
        size_inputs=(0, 1, 2),
        folds_unsized=True,
    ),
    Op("Shape", reads_only_shapes=True),
    Op("Size", reads_only_shapes=True),
    Op("Unique", folds_unsized=True, is_sized_by_running=True, is_discontinuous=True),
    Op("Attention", size_rule=_attention_sizes, role=Role.PRODUCT, batch_rule=BatchRule.FIRST_AXIS_OF_ALL),
    Op("DeformConv", size_rule=lambda s: (s.shapes[0][0], s.shapes[1][0], *s.shapes[2][2:])),
    Op("LRN", batch_rule=BatchRule.FIRST_AXIS),
    Op("MaxRoiPool", channel_axis=1),
    Op("MaxUnpool", type_rule=_unknown_types, is_sized_by_running=True),
    Op("RotaryEmbedding", batch_rule=BatchRule.FIRST_AXIS_OF_ALL),
    Op("STFT", type_rule=_unknown_types, is_sized_by_running=True),
    *(Op(name, is_sized_by_running=True) for name in ("ImageDecoder", "StringNormalizer", "StringSplit")),
    *(Op(name, size_inputs=(0,)) for name in ("BlackmanWindow", "HammingWindow", "HannWindow")),
    *(Op(name, size_inputs=(1, 2)) for name in ("AffineGrid", "CenterCropPad", "Col2Im", "DFT")),
    Op("MelWeightMatrix", size_inputs=(0, 1)),
    *(
        Op(name, draws_noise=True)
        for name in ("Multinomial", "RandomNormal", "RandomUniform", "com.microsoft::Sampling")
    ),
]
