"""Models that draw random numbers, and so differ even from themselves."""

from collections.abc import Sequence

from halfstep.findings import Finding, listed
from halfstep.ir.graph import Graph
from halfstep.ops.evaluate import draws_noise, inner_random_nodes

_NODES_SHOWN = 3


def random_nodes(graph: Graph) -> tuple[str, ...]:
    """The user's nodes that may draw noise. One inside a branch or loop comes with the node that holds it."""
    names: list[str] = []
    for node in filter(draws_noise, graph.nodes):
        names += [*(each.name for each in inner_random_nodes(node) if each.name), *node.user_names]
    return tuple(dict.fromkeys(names))


def drawn_at(nodes: Sequence[str]) -> str:
    return f"draws random numbers at {listed(nodes, _NODES_SHOWN)}"


def noise_finding(name: str, nodes: tuple[str, ...], per_cent: float) -> Finding:
    size = f"by {per_cent:.3g}% in the worst output channel" if per_cent < float("inf") else "in their shapes"
    return Finding(
        "random-outputs",
        f"{name} {drawn_at(nodes)}, so two of its own runs differ {size}. No layer is to blame for that.",
        "Export the model in evaluation mode, or with the noise as an input.",
        nodes,
    )
