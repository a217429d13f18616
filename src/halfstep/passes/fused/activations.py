"""Activations, and the layers that ONNX Runtime joins to an activation or a factor."""

import math

import numpy as np

from halfstep.ir.graph import Node
from halfstep.passes.editor import Editor, Steps


def gelu(editor: Editor, node: Node, steps: Steps) -> str:
    x = steps.add("Add", *node.inputs) if any(node.inputs[1:]) else node.inputs[0]
    return steps.add("Gelu", x, approximate="tanh" if node.op == "FastGelu" else "none")


def swish(editor: Editor, node: Node, steps: Steps) -> str:
    x, alpha = node.inputs[0], node.attributes.get("alpha", 1.702 if node.op == "QuickGelu" else 1)
    return steps.add("Mul", x, steps.add("Sigmoid", _times(steps, x, alpha, editor.dtype(x))))


def _times(steps: Steps, x: str, factor: float, dtype: np.dtype | None) -> str:
    """A factor that would be subnormal or infinite in `dtype` is applied in steps, the first of them powers of two."""
    limits = np.finfo(np.dtype(dtype))
    while factor and math.isfinite(factor) and not float(limits.tiny) <= abs(factor) <= float(limits.max):
        step = float(limits.tiny) ** (1 if abs(factor) < 1 else -1)
        x, factor = steps.add("Mul", x, steps.constant(step, dtype)), factor / step
    return x if factor == 1 else steps.add("Mul", x, steps.constant(factor, dtype))


def fused_matmul(editor: Editor, node: Node, steps: Steps) -> str | None:
    if node.attributes.get("transBatchA") or node.attributes.get("transBatchB"):
        return None
    operands = []
    for name, key in zip(node.inputs, ("transA", "transB"), strict=False):
        if node.attributes.get(key) and (rank := editor.rank(name)) != 1:
            if rank is None:
                return None
            name = steps.add("Transpose", name, perm=(*range(rank - 2), rank - 1, rank - 2))
        operands.append(name)
    matmul = steps.add("MatMul", *operands)
    _times(steps, matmul, node.attributes.get("alpha", 1), editor.dtype(node.inputs[0]))
    return matmul


def with_activation(editor: Editor, node: Node, steps: Steps) -> str | None:
    """FusedConv, whose fourth input is added before the activation, and FusedGemm."""
    activation = node.attributes.get("activation")
    parameters = node.attributes.get("activation_params") or tuple(
        node.attributes[key] for key in ("activation_alpha", "activation_beta") if key in node.attributes
    )
    if activation not in (None, "Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid", "Clip"):
        return None
    attributes = {key: value for key, value in node.attributes.items() if not key.startswith("activation")}
    layer = steps.add(node.op.removeprefix("Fused"), *node.inputs[:3], **attributes)
    total = steps.add("Add", layer, node.inputs[3]) if any(node.inputs[3:]) else layer
    if activation == "Clip":
        steps.add("Clip", total, *(steps.constant(bound, editor.dtype(node.inputs[0])) for bound in parameters))
    elif activation:
        keys = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")}.get(activation, ())
        steps.add(activation, total, **dict(zip(keys, parameters, strict=False)))
    return layer
