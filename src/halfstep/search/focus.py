"""Where the search measures its plans, when the outputs as a whole would mislead it."""

from collections.abc import Mapping

from halfstep.build.check.comparable import Comparable
from halfstep.ir.graph import Graph, Shape, TensorSpec
from halfstep.measure.accuracy.noise import random_nodes
from halfstep.measure.figures import AccuracyComparison
from halfstep.ops.shapes import infer
from halfstep.quantize.planning.structure import Structure


def before_decisions(structure: Structure, shapes: Mapping[str, Shape]) -> tuple[TensorSpec, ...]:
    """Empty unless outputs hold noise or have sizes that the data decides. Then, the last tensors that are steady."""
    graph = structure.graph
    sized = infer(graph, shapes).types
    if all(spec.name in sized for spec in graph.outputs) and not random_nodes(graph):
        return ()
    comparable = Comparable(structure)
    unsteady = {spec.name for spec in comparable.held}
    for node in graph.nodes:
        if not unsteady.isdisjoint(node.reads):
            unsteady.update(node.outputs)
    return tuple(spec for spec in comparable.outputs if spec.name not in unsteady) if unsteady else ()


def ruined_alone(graph: Graph, accuracy: AccuracyComparison, max_drop: float) -> tuple[TensorSpec, ...]:
    """The ruined outputs of a plan whose score is good enough, as only those then need mending."""
    if accuracy.metric == "divergence" or accuracy.difference < -max_drop:
        return ()
    return tuple(spec for spec in graph.outputs if spec.name in accuracy.ruined and spec.dtype.kind not in "OSU")
