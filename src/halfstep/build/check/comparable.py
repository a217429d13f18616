"""Makes a model's outputs comparable between precisions, where it decides something or draws noise.

The least rounding can reorder a TopK or change what NMS keeps. So the narrow side is given FP32's decisions and FP32's
noise as inputs, and is judged on the scores that they were made from and on all that follows them.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from halfstep.ir.graph import Graph, Node, Shape, TensorSpec
from halfstep.ir.structure import Names, without_dead_nodes
from halfstep.layers.tensor import F32
from halfstep.ops.evaluate import draws_noise
from halfstep.ops.shapes import declared_types, infer
from halfstep.quantize.planning.structure import Structure

_IGNORE_ROUNDING = ("Shape", "Size", "IsNaN", "IsInf")
_DECIDE_IN_FLOATS = ("Sign", "Hardmax")
_ROUNDS = ("Round", "Floor", "Ceil")
_GLOBAL_POOLS = ("GlobalAveragePool", "GlobalMaxPool", "ReduceMean")


class Comparable:
    def __init__(self, structure: Structure) -> None:
        graph = structure.model
        types = declared_types(graph)
        rounded = {name for name in structure.downstream if name in types and types[name].dtype == F32}
        held: list[str] = []
        scores: list[str] = []
        whole_by_rounding: set[str] = set()
        self.indexes: set[str] = set()
        """Floats that are cast to ids or positions. Where the model rounds them itself, any format moves some."""
        self.pooled: set[str] = set()
        """Tensors that every feature reaches through a global pool."""
        for node in graph.nodes:
            if node.op in _ROUNDS or not whole_by_rounding.isdisjoint(node.reads):
                whole_by_rounding.update(node.outputs)
            features = structure.downstream.intersection(node.reads)
            if features and (node.op in _GLOBAL_POOLS or features <= self.pooled):
                self.pooled.update(node.outputs)
            results = [name for name in node.outputs if name in types]
            discrete = [name for name in results if types[name].dtype.kind in "biuOSU"]
            if node.op in _DECIDE_IN_FLOATS and not structure.outputs.isdisjoint(results):
                discrete = results
            read = [name for name in node.reads if name in rounded]
            if draws_noise(node):
                held += results
            elif discrete and read and node.op not in _IGNORE_ROUNDING and not _only_selects(structure, node):
                held += discrete
                scores += read
                if node.op == "Cast" and types[discrete[0]].dtype in (np.int32, np.int64):
                    self.indexes.update(set(read) - whole_by_rounding)
        self.held = tuple(TensorSpec(name, types[name].dtype, None) for name in held)
        """The tensors that both sides take from FP32."""
        outputs = {spec.name: spec for spec in graph.outputs}
        outputs |= {name: TensorSpec(name, F32, None) for name in scores if name not in outputs}
        self.outputs = tuple(spec for name, spec in outputs.items() if name not in held)

    def view(self, graph: Graph) -> Graph:
        """Of the model, or of the model with a plan applied."""
        if not self.held:
            return graph
        fresh = Names(graph.tensor_names).fresh
        unread = {spec.name: fresh(f"{spec.name}/unread") for spec in self.held}
        nodes = (node.writing(unread) for node in graph.nodes)
        return without_dead_nodes(
            replace(graph, nodes=tuple(nodes), inputs=graph.inputs + self.held, outputs=self.outputs)
        )


def steady_outputs(structure: Structure, shapes: Mapping[str, Shape]) -> tuple[TensorSpec, ...]:
    """Where to measure a model that is not given FP32's decisions and noise: the last tensors before them.

    Empty if the model's own outputs will do, as they hold no noise and have no sizes that the data decides.
    """
    graph = structure.model
    sized = infer(graph, shapes).types
    if all(spec.name in sized for spec in graph.outputs) and not any(map(draws_noise, graph.nodes)):
        return ()
    comparable = Comparable(structure)
    unsteady = {spec.name for spec in comparable.held}
    for node in graph.nodes:
        if not unsteady.isdisjoint(node.reads):
            unsteady.update(node.outputs)
    return tuple(spec for spec in comparable.outputs if spec.name not in unsteady) if unsteady else ()


def _only_selects(structure: Structure, node: Node) -> bool:
    """A comparison that picks a branch for each value, as in a spelled-out activation, and not just a constant."""
    readers = [reader for name in node.outputs for reader in structure.graph.consumers.get(name, ())]
    return structure.outputs.isdisjoint(node.outputs) and all(
        reader.op == "Where" and not structure.downstream.isdisjoint(reader.inputs[1:]) for reader in readers
    )
