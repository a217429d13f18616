"""Models that draw random numbers, and so differ even from themselves."""

from collections.abc import Iterator, Sequence

from onnx import GraphProto

from halfstep.findings import Finding
from halfstep.model.graph import Graph
from halfstep.model.stored import all_nodes

_NODES_SHOWN = 3


def random_nodes(graph: Graph) -> tuple[str, ...]:
    """The user's nodes that may draw noise. One inside a branch or loop comes with the node that holds it."""

    def names() -> Iterator[str]:
        for node in graph.nodes:
            bodies = (each for each in node.attributes.values() if isinstance(each, GraphProto))
            inner = [each for body in bodies for each in all_nodes(body.node) if _draws(each.op_type, each.input)]
            if inner or _draws(node.op, node.inputs):
                yield from (each.name for each in inner if each.name)
                yield from node.user_names

    return tuple(dict.fromkeys(names()))


def drawn_at(nodes: Sequence[str]) -> str:
    more = f" and {len(nodes) - _NODES_SHOWN} more" if len(nodes) > _NODES_SHOWN else ""
    return f"draws random numbers at {', '.join(nodes[:_NODES_SHOWN])}{more}"


def noise_finding(name: str, nodes: tuple[str, ...], per_cent: float) -> Finding:
    size = f"by {per_cent:.3g}% in the worst output channel" if per_cent < float("inf") else "in their shapes"
    return Finding(
        "random-outputs",
        f"{name} {drawn_at(nodes)}, so two of its own runs differ {size}. No layer is to blame for that.",
        "Export the model in evaluation mode, or with the noise as an input.",
        nodes,
    )


def _draws(op: str, inputs: Sequence[str]) -> bool:
    is_training_dropout = op.endswith("Dropout") and any(inputs[2:])
    return is_training_dropout or op.startswith("Random") or op in ("Bernoulli", "Multinomial", "Sampling")
