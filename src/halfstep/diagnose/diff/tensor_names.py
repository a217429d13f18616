"""Which tensors of two graphs stand for the same values. Rounded and rescaled copies stand for their original."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from halfstep.ir.graph import Graph, Node
from halfstep.ir.quantization import QDQ_OPS
from halfstep.quantize.formats.int8.writing import channel_factors, counts_steps

_FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_QUANTISED_SUFFIX = "_quantized"
"""What ONNX Runtime's quantiser adds to a tensor's name where it keeps no float version."""
_OPERATOR_SUFFIX = "_quant"
"""What it adds to a node's name where it puts a QLinear operator in the node's place."""
_CLAMPS = ("Relu", "Clip")


class Meaning(NamedTuple):
    """The tensor times `factor` approximates `original`, which is a name in graph A."""

    original: str
    factor: np.ndarray | None = None


Meanings = Mapping[str, Meaning]


def match_names(a: Graph, b: Graph, inputs: Mapping[str, str]) -> tuple[Meanings, Meanings]:
    """The meanings of A's tensors and of B's. `inputs` maps A's input names to B's."""
    known = _model_tensors(a)
    ours = _model_tensors(b)
    to_a = {name: theirs for name in ours if (theirs := name.removesuffix(_QUANTISED_SUFFIX)) in known}
    to_a |= _past_absorbed_clamps(a, to_a)
    nodes = {(node.name, node.op): node for node in a.nodes}
    only_a, only_b = known - ours, ours - known
    for node in b.nodes:
        if twin := nodes.get((node.name, node.op)):
            pairs = zip(node.outputs, twin.outputs, strict=False)
            to_a |= {name: other for name, other in pairs if name in only_b and other in only_a}
    to_a |= {name: theirs for theirs, name in inputs.items()}
    return _meanings(a, {name: name for name in to_a.values()}), _meanings(b, to_a)


def names_in_a(a: Graph, nodes: Iterable[Node]) -> tuple[str, ...]:
    """In A's order, and only the names that A knows: those are what a user can exclude or override."""
    known = dict.fromkeys(name for node in a.nodes for name in node.user_names)
    given = {name for node in nodes for name in node.user_names}
    wanted = {name if name in known else name.removesuffix(_OPERATOR_SUFFIX) for name in given}
    return tuple(name for name in known if name in wanted)


def twin_in_a(a: Graph, b: Graph, meanings: Meanings, node: Node) -> Node | None:
    """By the tensor that B's node writes, since nameless nodes get names by their position, which differs."""
    if not node.user_names or only_converts(node):
        return None
    op, result = node.op.removeprefix("QLinear"), node.outputs[0]
    rounded = [reader.outputs[0] for reader in b.consumers.get(result, ()) if only_converts(reader)]
    writer = next((a.producers.get(meanings[name].original) for name in (result, *rounded) if name in meanings), None)
    if writer and writer.op != op and writer.op in _CLAMPS:
        writer = a.producers.get(writer.inputs[0])
    return writer if writer and writer.op == op else None


def only_converts(node: Node) -> bool:
    is_float_cast = node.op == "Cast" and node.attributes["to"] in _FLOAT_TYPES
    return is_float_cast or node.op in (*QDQ_OPS, "Identity")


def _past_absorbed_clamps(a: Graph, to_a: Mapping[str, str]) -> dict[str, str]:
    """A quantised operator's saturation can stand in for the ReLU after it, and keep the name from before that."""
    matched = set(to_a.values())
    readers = {name: a.consumers.get(theirs, []) for name, theirs in to_a.items() if name != theirs}
    return {
        name: nodes[0].outputs[0]
        for name, nodes in readers.items()
        if len(nodes) == 1 and nodes[0].op in _CLAMPS and nodes[0].outputs[0] not in matched
    }


def _model_tensors(graph: Graph) -> set[str]:
    """Without those that a plan added, whose meaning depends on that plan's scales."""
    inserted = {name for name, node in graph.producers.items() if not node.user_names and node.name == name}
    added = inserted | _unfinished_results(graph)
    computed = {name for name in graph.producers if name not in added and not counts_steps(graph, name)}
    return computed | {spec.name for spec in graph.inputs}


def _unfinished_results(graph: Graph) -> set[str]:
    """What a plan passes through further nodes, such as a correction, before it is the result of the user's node."""
    results, unfinished = set[str](), set[str]()
    for node in graph.nodes:
        if node.user_names:
            results.update(node.outputs)
        elif node.op != "Identity" and node.name not in node.outputs and node.inputs and node.inputs[0] in results:
            unfinished.add(node.inputs[0])
            results.update(node.outputs)
    return unfinished


def _meanings(graph: Graph, to_a: Mapping[str, str]) -> dict[str, Meaning]:
    meanings = {name: Meaning(theirs) for name, theirs in to_a.items()}
    for node in graph.nodes:
        source = meanings.get(node.inputs[0]) if node.inputs else None
        if source and only_converts(node):
            meanings[node.outputs[0]] = source
        elif source and (scales := channel_factors(graph, node)) is not None:
            meanings[node.outputs[0]] = Meaning(
                source.original, (1 if source.factor is None else source.factor) / scales
            )
    return meanings
