"""Convolutions, linear layers and recurrent layers with constant FP32 weights, seen in one layout."""

from dataclasses import dataclass, replace

import numpy as np

from halfstep.ir.graph import Graph, Node
from halfstep.ops.operators import op_of

WEIGHT_LEVELS = 127
SMALLEST_SCALE = 2.0**-60
"""The product of two scales is then still a normal FP32 number."""


@dataclass(frozen=True, eq=False)
class Weighted:
    node: Node
    weight: np.ndarray
    bias: np.ndarray | None
    """A constant with one value per output channel, if the node has such an input."""
    recurrence: "Weighted | None" = None
    """A recurrent layer's product of its state, which stays float, and its third input."""

    @property
    def source(self) -> str:
        return self.node.inputs[0]

    @property
    def is_linear(self) -> bool:
        return self.node.op in ("Gemm", "MatMul")

    @property
    def groups(self) -> int:
        return int(self.node.attributes.get("group", 1))

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.blocks.shape[2] == 1

    @property
    def channel_axis(self) -> int:
        """Of the input and the output, counted from the end, so that a vector broadcasts along it."""
        return 1 - self.weight.ndim

    @property
    def output_axis(self) -> int:
        """Of the weight."""
        return 0 if self.node.op == "Conv" or self.node.attributes.get("transB") else 1

    @property
    def input_channels(self) -> int:
        return self.groups * self.blocks.shape[2]

    @property
    def output_channels(self) -> int:
        return self.groups * self.blocks.shape[1]

    @property
    def blocks(self) -> np.ndarray:
        """The weight as [group, output channel, input channel, tap]."""
        grouped = self.weight.reshape(self.groups, -1, self.weight.shape[1], int(np.prod(self.weight.shape[2:])))
        return grouped.swapaxes(1, 2) if self.output_axis else grouped

    @property
    def matrix(self) -> np.ndarray:
        """A linear layer's weight as [input, output]."""
        return self.weight if self.output_axis else self.weight.T

    def unblock(self, blocks: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(blocks.swapaxes(1, 2) if self.output_axis else blocks).reshape(self.weight.shape)

    def quantize(
        self, input_factors: np.ndarray | None = None, floor: np.ndarray | float = SMALLEST_SCALE
    ) -> tuple[np.ndarray, np.ndarray]:
        """INT8 blocks and one scale per output channel, with a factor per input channel folded in first."""
        blocks = self.blocks
        if input_factors is not None:
            blocks = blocks * input_factors.reshape(self.groups, 1, -1, 1)
        scales = np.maximum(np.abs(blocks).max(axis=(2, 3)).ravel() / WEIGHT_LEVELS, floor).astype(np.float32)
        return np.rint(blocks / scales.reshape(self.groups, -1, 1, 1)).astype(np.int8), scales


class RecurrentWeighted(Weighted):
    """Weights of [direction, output, input]. The directions count as taps, as ONNX gives scales to only one axis."""

    @property
    def channel_axis(self) -> int:
        return -1

    @property
    def blocks(self) -> np.ndarray:
        return self.weight.transpose(1, 2, 0)[None]

    def unblock(self, blocks: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(blocks[0].transpose(2, 0, 1))


def as_weighted(graph: Graph, node: Node) -> Weighted | None:
    if not op_of(node).has_weights or node.attributes.get("transA"):
        return None
    weight = graph.constants.get(node.inputs[1])
    if weight is None or weight.dtype != np.float32 or not weight.size or node.inputs[0] in graph.constants:
        return None
    if op_of(node).has_recurrent_weights:
        return _as_recurrent(node, weight, graph.constants.get(node.inputs[2]))
    if node.op == "MatMul" and weight.ndim != 2:
        return None
    bias_name = node.inputs[2] if len(node.inputs) > 2 else ""
    bias = graph.constants.get(bias_name)
    if node.op == "ConvTranspose" and bias_name and bias is None:
        return None
    layer = Weighted(node, weight, bias)
    return layer if bias is None or bias.shape == (layer.output_channels,) else Weighted(node, weight, None)


def _as_recurrent(node: Node, weight: np.ndarray, recurrent: np.ndarray | None) -> Weighted | None:
    if recurrent is None or not recurrent.size or not weight.ndim == recurrent.ndim == 3:
        return None
    of_state = RecurrentWeighted(replace(node, inputs=("", node.inputs[2])), recurrent, None)
    return RecurrentWeighted(node, weight, None, of_state)


def along(vector: np.ndarray, axis: int) -> np.ndarray:
    """Shape a vector to broadcast along an axis that is counted from the end."""
    return vector.astype(np.float32).reshape(-1, *[1] * (-1 - axis))
