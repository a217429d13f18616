"""Write operators that take and give integers as DQ, the float operator, and Q."""

from collections.abc import Sequence

import numpy as np

from halfstep.ir.graph import Node
from halfstep.ir.quantization import DEQUANTIZE, QUANTIZE
from halfstep.passes.editor import Editor, Steps

_MICROSOFT = "com.microsoft"
# For each: the float operator, where each operand's (value, scale, zero point) starts, and the output's scale.
_LAYOUTS: dict[tuple[str, str], tuple[str, tuple[int, ...], int]] = {
    ("", "QLinearConv"): ("Conv", (0, 3), 6),
    ("", "QLinearMatMul"): ("MatMul", (0, 3), 6),
    (_MICROSOFT, "QGemm"): ("Gemm", (0, 3), 7),
    (_MICROSOFT, "QLinearAdd"): ("Add", (0, 3), 6),
    (_MICROSOFT, "QLinearAveragePool"): ("AveragePool", (0,), 3),
    (_MICROSOFT, "QLinearConcat"): ("Concat", (), 0),
    (_MICROSOFT, "QLinearGlobalAveragePool"): ("GlobalAveragePool", (0,), 3),
    (_MICROSOFT, "QLinearLeakyRelu"): ("LeakyRelu", (0,), 3),
    (_MICROSOFT, "QLinearMul"): ("Mul", (0, 3), 6),
    (_MICROSOFT, "QLinearSigmoid"): ("Sigmoid", (0,), 3),
    (_MICROSOFT, "QLinearSoftmax"): ("Softmax", (0,), 3),
    (_MICROSOFT, "QLinearWhere"): ("Where", (1, 4), 7),
}
_BIAS_POSITIONS = {"Conv": 8, "Gemm": 6}


def expand_quantised(editor: Editor, node: Node) -> Sequence[Node] | None:
    """Only with constant FP32 scales. Other nodes stay for ONNX Runtime."""
    if (node.domain, node.op) not in _LAYOUTS or not _has_plain_meaning(editor, node):
        return None
    op, starts, output_at = _LAYOUTS[node.domain, node.op]
    inputs = (*node.inputs, *[""] * 9)
    operands = [inputs[start : start + 3] for start in starts or range(2, len(node.inputs), 3)]
    output_scale, output_zero = inputs[output_at : output_at + 2]
    dtype = editor.dtype(operands[0][0]) if operands else None
    parameters = [operand[1:] for operand in operands] + [(output_scale, output_zero)] * bool(output_scale)
    if dtype is None or not all(_is_usable(editor, *pair) for pair in parameters):
        return None
    sizes = [editor.constants[scale].size for scale, _ in parameters]
    if any(size > 1 for index, size in enumerate(sizes) if index != 1 or op not in ("Conv", "MatMul", "Gemm")):
        return None

    steps = Steps(editor, node)
    channel_axis = 0 if op == "Conv" or node.attributes.get("transB") else 1 if op == "Gemm" else -1
    floats = [_convert(editor, steps, DEQUANTIZE, x, scale, zero, channel_axis) for x, scale, zero in operands]
    if op in _BIAS_POSITIONS and (bias := inputs[_BIAS_POSITIONS[op]]):
        scale = editor.constants[operands[0][1]].ravel() * editor.constants[operands[1][1]].ravel()
        scale = scale * np.float32(node.attributes.get("alpha", 1))
        floats.append(steps.add("Mul", steps.add("Cast", bias, to=1), steps.constant(scale, np.float32)))
    attributes = {key: value for key, value in node.attributes.items() if key not in ("channels_last", "opset")}
    if op == "AveragePool" and attributes.get("ceil_mode") and attributes.get("count_include_pad"):
        if (pads := _pads_with_overhang(editor, node)) is None:
            return None
        attributes |= {"pads": pads, "ceil_mode": 0}
    result = steps.add(op, *inputs[: op == "Where"], *floats, **attributes)
    if output_scale:
        _convert(editor, steps, QUANTIZE, result, output_scale, output_zero or steps.constant(0, dtype), 1)
    return steps.finish(result)


def _has_plain_meaning(editor: Editor, node: Node) -> bool:
    if node.op == "QLinearSoftmax" and node.attributes.get("opset", 13) < 13:
        return node.attributes.get("axis", -1) in (-1, (editor.rank(node.inputs[0]) or 0) - 1)
    return not node.attributes.get("channels_last")


def _pads_with_overhang(editor: Editor, pool: Node) -> tuple[int, ...] | None:
    """Unlike AveragePool, the quantised pool counts the part of a last window that hangs over the padding."""
    shape, kernel = editor.known.shape(pool.inputs[0]), pool.attributes.get("kernel_shape", ())
    pads = list(pool.attributes.get("pads") or [0] * 2 * len(kernel))
    strides = pool.attributes.get("strides") or [1] * len(kernel)
    if not shape or pool.attributes.get("auto_pad", "NOTSET") != "NOTSET" or min(strides, default=0) < 1:
        return None
    if not len(shape) - 2 == len(kernel) == len(strides) == len(pads) // 2:
        return None
    for axis, (size, width, stride) in enumerate(zip(shape[2:], kernel, strides, strict=True)):
        if size is None:
            return None
        after = axis + len(kernel)
        overhang = (width - size - pads[axis] - pads[after]) % stride
        if pads[after] + overhang < width:  # Or that window would lie wholly in the padding, and is dropped.
            pads[after] += overhang
    return tuple(pads)


def _is_usable(editor: Editor, scale: str, zero: str) -> bool:
    value = editor.constants.get(scale)
    if value is None or value.dtype != np.float32 or (value.ndim > 1 and value.size > 1):
        return False
    return not zero or (zero in editor.constants and editor.constants[zero].size in (1, value.size))


def _convert(editor: Editor, steps: Steps, op: str, tensor: str, scale: str, zero: str, axis: int) -> str:
    """Unlike the integer operators, Q and DQ need the scale and the zero point to have one shape."""
    shape = () if editor.constants[scale].size == 1 else editor.constants[scale].shape
    parameters = []
    for name in filter(None, (scale, zero)):
        value = editor.constants[name]
        parameters.append(name if value.shape == shape else steps.constant(np.resize(value, shape), value.dtype))
    return steps.add(op, tensor, *parameters, **({"axis": axis} if shape else {}))
