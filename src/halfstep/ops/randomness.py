"""Which nodes draw random numbers."""

from collections.abc import Sequence

from onnx import GraphProto, NodeProto

from halfstep.ir.graph import Node
from halfstep.ir.onnx.stored import all_nodes


def draws_noise(node: Node) -> bool:
    """Itself, or inside a branch or loop."""
    return _draws(node.op, node.inputs) or bool(inner_random_nodes(node))


def inner_random_nodes(node: Node) -> list[NodeProto]:
    bodies = (each for each in node.attributes.values() if isinstance(each, GraphProto))
    return [each for body in bodies for each in all_nodes(body.node) if _draws(each.op_type, each.input)]


def _draws(op: str, inputs: Sequence[str]) -> bool:
    is_training_dropout = op.endswith("Dropout") and any(inputs[2:])
    return is_training_dropout or op.startswith("Random") or op in ("Bernoulli", "Multinomial", "Sampling")
