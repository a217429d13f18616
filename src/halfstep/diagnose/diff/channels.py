"""Which axis of a tensor holds its channels. ONNX does not say, but the nodes around it do."""

from halfstep.ir.graph import Graph, Node

_CHANNELS_FIRST = ("Conv", "ConvTranspose", "BatchNormalization", "InstanceNormalization", "GroupNormalization")
_CHANNELS_LAST = ("LayerNormalization", "RMSNormalization", "Gemm", "LSTM", "GRU", "RNN")
_MOVE_AXES = ("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Gather", "Einsum", "MatMul", "Shape", "Size")
_MOST_STEPS = 8


def channel_axis(graph: Graph, tensor: str) -> int | None:
    """1 or -1, as the nearest node that tells has it, looking through those that leave axes in place."""
    seen, nearest = {tensor}, [tensor]
    for _ in range(_MOST_STEPS):
        nodes = [
            node for name in nearest for node in (*graph.consumers.get(name, ()), graph.producers.get(name)) if node
        ]
        if axis := next(filter(None, (_axis_of(graph, node) for node in nodes)), None):
            return axis
        onward = (name for node in nodes if node.op not in _MOVE_AXES for name in (*node.inputs, *node.outputs))
        nearest = [name for name in dict.fromkeys(onward) if name and name not in seen and name not in graph.constants]
        seen.update(nearest)
    return None


def _axis_of(graph: Graph, node: Node) -> int | None:
    if node.op in _CHANNELS_FIRST or node.op.endswith("Pool"):
        return 1
    has_weights = node.op == "MatMul" and node.inputs[1] in graph.constants
    return -1 if has_weights or node.op in _CHANNELS_LAST else None
