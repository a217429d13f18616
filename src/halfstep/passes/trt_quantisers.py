"""Write the quantise and dequantise nodes of TensorRT's `trt` domain, as ModelOpt exports them, as ONNX's."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from halfstep.ir.graph import Attribute, Node
from halfstep.ir.quantization import DEQUANTIZE, QDQ_OPS, QUANTIZE
from halfstep.ir.tensors import onnx_type
from halfstep.passes.editor import Editor, Steps

_FP8, _INT4 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.int4)
_FLOATS = (np.float32, np.float16, ml_dtypes.bfloat16)
# ONNX's operator for each, and the narrow type that its name implies.
_STANDARD = {
    prefix + op: (op, dtype) for prefix, dtype in (("", None), ("TRT_FP8", _FP8), ("TRT_INT4", _INT4)) for op in QDQ_OPS
}


def is_trt_quantiser(node: Node) -> bool:
    return node.domain == "trt" and node.op in _STANDARD and all(node.padded_inputs(2)) and len(node.outputs) == 1


def standardise_quantiser(editor: Editor, node: Node) -> Sequence[Node] | None:
    if not is_trt_quantiser(node):
        return None
    (op, dtype), (x, scale, zero), steps = _STANDARD[node.op], node.padded_inputs(3), Steps(editor, node)
    attributes = {key: value for key, value in node.attributes.items() if key in ("axis", "block_size", "saturate")}
    if op == DEQUANTIZE:
        steps.add(op, _levels(editor, steps, node, dtype, attributes), scale, *filter(None, [zero]), **attributes)
    elif zero:
        steps.add(op, x, scale, zero, **attributes)
    elif dtype is not None and scale in editor.constants:  # Other stages read the narrow type from the zero point.
        steps.add(op, x, scale, steps.constant(np.zeros(editor.constants[scale].shape), dtype), **attributes)
    else:
        code = node.attributes.get("output_dtype") or onnx_type(np.dtype(np.int8) if dtype is None else dtype)
        steps.add(op, x, scale, output_dtype=code, **attributes)
    return steps.finish()


def _levels(editor: Editor, steps: Steps, node: Node, dtype: np.dtype | None, attributes: dict[str, Attribute]) -> str:
    """PyTorch's exporter lacks the narrow types: FP8 comes as bytes, and blocks of INT4 as floats not yet rounded."""
    x, scale, zero = node.padded_inputs(3)
    if dtype == _FP8 and x in editor.constants and editor.dtype(x) == np.uint8:
        return steps.constant(editor.constants[x].view(_FP8), None)
    if attributes.get("block_size") and editor.dtype(x) in _FLOATS and not zero:
        return steps.add(QUANTIZE, x, scale, output_dtype=onnx_type(_INT4), **attributes)
    return x
