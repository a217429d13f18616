"""Cut a model at the tensors that the user names as its outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from halfstep.errors import UsageError
from halfstep.frontend.assembly import check_outputs
from halfstep.ir.graph import Graph
from halfstep.ir.onnx.proto import inner_nodes, untyped
from halfstep.ir.structure import without_dead_nodes


@dataclass(frozen=True)
class CutModel:
    """An ONNX model or a PyTorch module, with the outputs that are wanted of it."""

    source: object
    outputs: tuple[str, ...]


def uncut(model: object) -> tuple[object, tuple[str, ...]]:
    """The model itself, and where it is to be cut, if anywhere."""
    return (model.source, model.outputs) if isinstance(model, CutModel) else (model, ())


def cut_at(graph: Graph, names: Sequence[str]) -> Graph:
    """Only the nodes, weights and inputs that those tensors need."""
    tensors = [*graph.constants, *(spec.name for spec in graph.inputs), *graph.producers]
    for node in graph.nodes:
        if node.name in names and node.name not in tensors:
            made = ", ".join(map(repr, filter(None, node.outputs)))
            raise UsageError(f"--outputs names {node.name!r}, which is a node. Name a tensor that it makes: {made}.")
    check_outputs("the model", names, tensors)
    declared = {spec.name: spec for spec in (*graph.outputs, *graph.inputs)}
    outputs = tuple(declared.get(name) or untyped(name) for name in dict.fromkeys(names))
    graph = without_dead_nodes(replace(graph, outputs=outputs))
    read = graph.output_names.union(graph.consumers)
    inputs, defaults = (tuple(spec for spec in specs if spec.name in read) for specs in (graph.inputs, graph.defaults))
    operators = {op for node in graph.nodes for op in (node.op, *(inner.op_type for inner in inner_nodes(node)))}
    header = replace(
        graph.header, operators=tuple(sorted(operators)), inputs_with_defaults=tuple(spec.name for spec in defaults)
    )
    return replace(graph, inputs=inputs, defaults=defaults, header=header)


def check_engine_outputs(graph: Graph, names: Sequence[str]) -> None:
    """An engine is not cut, as its plan and its evidence are for all of it. It may stand beside its model."""
    if graph.output_names != set(names):
        has = ", ".join(repr(spec.name) for spec in graph.outputs)
        raise UsageError(f"--outputs cannot cut an engine, and this one gives {has}. Build it again with --outputs.")
