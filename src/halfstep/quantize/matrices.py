"""The weight matrices of linear layers and embedding tables, each with all the nodes that share it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from halfstep.ir.graph import Graph, Node
from halfstep.ops.op import Role
from halfstep.quantize.weighted import Weighted

_PROBED = 8


@dataclass(eq=False)
class Matrix:
    weights: np.ndarray
    """[input, output]. A table's rows are its outputs, as they are for a head that shares it."""
    layers: list[Weighted] = field(default_factory=list)
    lookups: list[Node] = field(default_factory=list)

    @property
    def nodes(self) -> list[Node]:
        return [*(layer.node for layer in self.layers), *self.lookups]


def find_matrices(graph: Graph, roles: Mapping[Node, Role], weighted: Mapping[Node, Weighted]) -> dict[Node, Matrix]:
    """They are matched by their values, as exporters write a head's weights as a transposed copy of the table."""
    found: dict[Node, Matrix] = {}
    alike: dict[tuple[tuple[int, ...], bytes], list[Matrix]] = {}
    for node, role in roles.items():
        layer = weighted.get(node)
        if layer and layer.is_linear:
            weights = layer.matrix
        elif role is Role.EMBEDDING:
            weights = graph.constants[node.inputs[0]].T
        else:
            continue
        others = alike.setdefault((weights.shape, weights[:_PROBED, -_PROBED:].tobytes()), [])
        if (matrix := next((each for each in others if np.array_equal(each.weights, weights)), None)) is None:
            others.append(matrix := Matrix(weights))
        if layer:
            matrix.layers.append(layer)
        else:
            matrix.lookups.append(node)
        found[node] = matrix
    return found
