"""Rules that move a neighbour's work into a layer's weights or attributes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from halfstep.ir.graph import Node
from halfstep.ir.quantization import WIDENING_OPS, parse_qdq
from halfstep.passes.editor import Editor, Steps

_LAYERS = ("Conv", "ConvTranspose", "Gemm")


def _fold_batch_norm(editor: Editor, node: Node) -> Sequence[Node] | None:
    """Into the layer before it, or else into a Mul and an Add."""
    if node.op != "BatchNormalization" or node.attributes.get("training_mode") or any(node.outputs[1:]):
        return None
    if not all(name in editor.constants for name in node.inputs[1:]):
        return None
    gamma, beta, mean, variance = (editor.constants[name].astype(np.float64) for name in node.inputs[1:])
    if not gamma.shape == beta.shape == mean.shape == variance.shape == (gamma.size,):
        return None
    scale = gamma / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
    shift = beta - mean * scale
    source = node.inputs[0]
    if (layer := _float_layer(editor, source)) and (folded := _rescaled(editor, layer, node, scale, shift)):
        return folded
    if (rank := editor.rank(source)) is None or rank < 2 or editor.dtype(source) not in (np.float32, np.float64):
        return None
    if (editor.known.shape(source) or ())[1] != gamma.size:  # A Mul would broadcast a free axis of one channel.
        return None
    steps, per_channel = Steps(editor, node), (-1, *[1] * (rank - 2))
    scaled = steps.add("Mul", source, steps.constant(scale.reshape(per_channel), editor.dtype(source)))
    steps.add("Add", scaled, steps.constant(shift.reshape(per_channel), editor.dtype(source)))
    return steps.finish(scaled)


def _fold_scale_and_shift(editor: Editor, node: Node) -> Sequence[Node] | None:
    """A constant for each channel, or one for all, after a layer that nothing else reads."""
    if node.op not in ("Mul", "Add", "Sub", "Div"):
        return None
    source, operand = node.inputs
    if node.op in ("Mul", "Add") and source in editor.constants:
        source, operand = operand, source
    if operand not in editor.constants or not (layer := _float_layer(editor, source)):
        return None
    value, rank = editor.constants[operand], editor.constants[layer.inputs[1]].ndim
    if editor.rank(source) not in (rank, None):
        return None
    shape = (1,) * (rank - value.ndim) + value.shape
    if len(shape) != rank or shape[1] != value.size:
        return None
    factor, ones = value.astype(np.float64).ravel(), np.ones(1)
    scale, shift = {"Mul": (factor, 0), "Div": (1 / factor, 0), "Add": (ones, factor), "Sub": (ones, -factor)}[node.op]
    return _rescaled(editor, layer, node, scale, np.asarray(shift))


def fold_into_weights(editor: Editor, node: Node) -> Sequence[Node] | None:
    """Batch norms, scales and shifts share a sweep, so that any chain of them folds."""
    with np.errstate(all="ignore"):
        return _fold_batch_norm(editor, node) or _fold_scale_and_shift(editor, node)


def stored_as(folded: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """None if it overflows, or if float16 would round it. Left unfolded, its parts meet in an FP32 epilogue."""
    with np.errstate(all="ignore"):
        stored = folded.astype(dtype, copy=False)
    return stored if np.isfinite(stored).all() and (dtype.itemsize > 2 or np.array_equal(stored, folded)) else None


def _float_layer(editor: Editor, tensor: str) -> Node | None:
    layer = editor.sole_producer(tensor, *_LAYERS)
    if not layer or not all(name in editor.constants for name in layer.inputs[1:] if name):
        return None
    weight = editor.constants[layer.inputs[1]]
    return layer if weight.dtype.kind == "f" and weight.ndim >= 2 and weight.size else None


def _rescaled(editor: Editor, layer: Node, last: Node, scale: np.ndarray, shift: np.ndarray) -> list[Node] | None:
    """`layer * scale + shift` as one node, unless that would lose accuracy or add channels."""
    weight = editor.constants[layer.inputs[1]]
    groups = layer.attributes.get("group", 1)
    view: np.ndarray
    if layer.op == "ConvTranspose":  # [inputs, outputs / groups, ...]
        view = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
        layout = (groups, 1, weight.shape[1], 1)
    elif layer.op == "Gemm" and not layer.attributes.get("transB"):
        view, layout = weight, (1, weight.shape[1], 1, 1)
    else:
        view, layout = weight.reshape(len(weight), -1), (len(weight), 1, 1, 1)
    channels = int(np.prod(layout))
    if not {scale.size, shift.size} <= {1, channels}:
        return None
    scale = np.broadcast_to(scale, channels)
    old_bias = editor.constants[layer.inputs[2]] if any(layer.inputs[2:]) else np.zeros(channels)
    bias = stored_as(old_bias * scale * layer.attributes.get("beta", 1.0) + shift, weight.dtype)
    if bias is None:
        return None
    weight_name = layer.inputs[1]
    if (scale != 1).any():
        wide = np.float32 if weight.dtype == np.float32 else np.float64
        if (scaled := stored_as(view * scale.reshape(layout[: view.ndim]).astype(wide), weight.dtype)) is None:
            return None
        weight_name = editor.new_constant(f"{layer.name}/weight", scaled.reshape(weight.shape))
    inputs = (layer.inputs[0], weight_name, editor.new_constant(f"{layer.name}/bias", bias))
    return [replace(layer.with_attributes(beta=None), inputs=inputs, outputs=last.outputs[:1])]


def fold_padding(editor: Editor, node: Node) -> Sequence[Node] | None:
    """Zeros around the spatial axes of a convolution's input."""
    if node.op != "Conv" or node.attributes.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return None
    pad, rank = editor.producer(node.inputs[0], "Pad"), editor.rank(node.inputs[1])
    if not pad or not rank or pad.attributes.get("mode", "constant") != "constant":
        return None
    amounts, value, axes = (*pad.inputs, "", "")[1:4]
    if (
        amounts not in editor.constants
        or (value and editor.scalar(value) != 0)
        or (axes and axes not in editor.constants)
    ):
        return None
    sides = np.zeros((2, rank), np.int64)
    sides[:, editor.constants[axes] if axes else slice(None)] = editor.constants[amounts].reshape(2, -1)
    if sides[:, :2].any() or (sides < 0).any():
        return None
    pads = tuple((sides[:, 2:].ravel() + np.array(node.attributes.get("pads") or 0)).tolist())
    return [replace(node.with_attributes(auto_pad=None, pads=pads), inputs=(pad.inputs[0], *node.inputs[1:]))]


def transpose_narrow_weight(editor: Editor, node: Node) -> Sequence[Node] | None:
    """Transpose a narrow weight as it is stored, so that its layer reads the DQ or Cast directly."""
    widening = editor.sole_producer(node.inputs[0], *WIDENING_OPS) if node.op == "Transpose" else None
    if not widening or widening.inputs[0] not in editor.constants or widening.attributes.get("block_size"):
        return None
    weight = editor.constants[widening.inputs[0]]
    order = list(node.attributes.get("perm") or reversed(range(weight.ndim)))
    if (dequantizer := parse_qdq(widening, editor.constants)) and order:
        widening = widening.with_attributes(axis=order.index(dequantizer.axis % weight.ndim))
    transposed = editor.new_constant(f"{widening.inputs[0]}/transposed", weight.transpose(order))
    return [replace(widening, inputs=(transposed, *widening.inputs[1:]), outputs=node.outputs)]
