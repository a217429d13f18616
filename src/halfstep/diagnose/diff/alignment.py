"""Two engines side by side: which of B's tensors stands for which of A's, and where each engine stores it.

Rounded and rescaled copies stand for their original.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from halfstep.backends.executor import read
from halfstep.ir.feeds import check_feed, paired_names
from halfstep.ir.graph import Feed, Graph, Node, Shape
from halfstep.ir.quantization import FLOAT8, QDQ_OPS
from halfstep.layers.kinds import Concat, Layer, Network
from halfstep.layers.tensor import F32, FLOATS, Tensor
from halfstep.layers.value import Value, plain
from halfstep.quantize.folded_gains import folded_gains
from halfstep.quantize.formats.int8_writing import channel_factors, counts_steps
from halfstep.quantize.formats.table import format_of_type
from halfstep.quantize.gains import spread, written_gains
from halfstep.runtime.engine import Engine
from halfstep.runtime.introspect import file_of
from halfstep.runtime.probe import Probe, Stored, overwritten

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


def _match_names(a: Graph, b: Graph, inputs: Mapping[str, str]) -> tuple[Meanings, Meanings]:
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


def _twin_in_a(a: Graph, b: Graph, meanings: Meanings, node: Node) -> Node | None:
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


def _gains_in(graph: Graph) -> Mapping[str, np.ndarray]:
    """Of the tensors that a plan equalised. An export lists those whose gains are now in its weights."""
    sources = folded_gains(graph)
    for node, gains in written_gains(graph).items():
        sources[node.outputs[0]] = gains * sources.get(node.outputs[0], 1)
    return spread(graph, sources, only_converts)


def _meanings(graph: Graph, to_a: Mapping[str, str]) -> dict[str, Meaning]:
    gains = _gains_in(graph)
    meanings = {name: Meaning(theirs, 1 / gains[name] if name in gains else None) for name, theirs in to_a.items()}
    for node in graph.nodes:
        source = meanings.get(node.inputs[0]) if node.inputs else None
        if source and only_converts(node):
            meanings[node.outputs[0]] = source
        elif source and (scales := channel_factors(graph, node)) is not None:
            meanings[node.outputs[0]] = Meaning(
                source.original, (1 if source.factor is None else source.factor) / scales
            )
    return meanings


@dataclass(frozen=True, eq=False)
class Copy:
    """One stored form of a tensor of the model."""

    name: str
    value: Value
    factor: np.ndarray | None
    rounded_to: np.dtype
    """The stored type, or the FP8 type whose values a device holds in FP16."""

    @property
    def root(self) -> Tensor:
        return self.value.tensor.root

    def real(self, stored: Stored) -> np.ndarray:
        decoded = np.asarray(self.value.decode(read(self.value.tensor, stored)), F32)
        return decoded if self.factor is None else decoded * self.factor

    def holding(self, real: np.ndarray, stored: Stored) -> np.ndarray:
        """The root's content, once this copy has rounded `real` in its own way."""
        value = self.value
        content = real if self.factor is None else real / self.factor
        if value.scale is not None:
            content = format_of_type(self.rounded_to).quantize(content / value.scale, self.rounded_to, value.zero)
        return overwritten(value.tensor, np.asarray(content).astype(value.tensor.dtype, copy=False), stored)


@dataclass(frozen=True, eq=False)
class Link:
    """A copy in B, and the copy in A to hold it against."""

    original: str
    a: Copy
    b: Copy
    part: tuple[slice, ...] | EllipsisType = ...
    """Where B's copy lies in A's, if it is a piece of a concatenation."""

    def expected(self, stored: Stored) -> np.ndarray:
        return self.a.real(stored)[self.part]


class Pair:
    """What holds for two engines whatever the shapes. Feeds are by A's input names."""

    def __init__(self, a: Engine, b: Engine) -> None:
        self.a, self.b = a, b
        self.graph_a, self.graph_b = file_of(a).graph, file_of(b).graph
        self.inputs = paired_names(a.inputs, b.inputs)
        self.meanings_a, self.meanings_b = _match_names(self.graph_a, self.graph_b, self.inputs)
        self._latest: Alignment | None = None

    def __reduce__(self) -> tuple[type["Pair"], tuple[Engine, Engine]]:
        return Pair, (self.a, self.b)

    def feed_for_b(self, feed: Feed) -> Feed:
        return check_feed(self.b.inputs, {ours: feed[theirs] for theirs, ours in self.inputs.items()})

    def shapes_for_b(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        return {ours: shapes[theirs] for theirs, ours in self.inputs.items()}

    def factor_to_a(self, meaning: Meaning) -> np.ndarray | float:
        """From a tensor of B to its original as A holds it, which may have gains of its own."""
        ours, theirs = meaning.factor, self.meanings_a[meaning.original].factor
        return (1 if ours is None else ours) / (1 if theirs is None else theirs)

    def twins(self, nodes: Iterable[Node]) -> list[Node]:
        """For each of B's nodes, the node of A that it stands for, or itself if its result does not tell."""
        return [_twin_in_a(self.graph_a, self.graph_b, self.meanings_b, node) or node for node in nodes]

    def at(self, feed: Feed) -> "Alignment":
        shapes = {name: np.shape(value) for name, value in feed.items()}
        if self._latest is None or self._latest.shapes != shapes:
            self._latest = Alignment(self, shapes)
        return self._latest


class Alignment:
    def __init__(self, pair: Pair, shapes: Mapping[str, Shape]) -> None:
        self.shapes = shapes
        self.a = Probe(pair.a, shapes, joined=False)
        self.b = Probe(pair.b, pair.shapes_for_b(shapes), joined=False)
        self._copies_in_a: dict[str, list[Copy]] = {}
        for original, copy in copies(self.a.network, pair.meanings_a):
            self._copies_in_a.setdefault(original, []).append(copy)
        self._writers = {tensor: layer for layer in self.b.network.layers for tensor in layer.outputs}
        self.links: dict[Tensor, Link] = {}
        """By the tensor that a layer of B writes."""
        for original, copy in copies(self.b.network, pair.meanings_b):
            self._link(original, copy)
        for layer in reversed(self.b.network.layers):
            if isinstance(layer.core, Concat):
                self._link_pieces(layer, layer.core.axis)

    def measured(self, layer: Layer) -> list[Link]:
        """For each tensor of the model that the layer stores, its least rounded copy."""
        links = [self.links[tensor] for tensor in layer.outputs if tensor in self.links]
        links.sort(key=lambda link: link.b.root.dtype.itemsize)
        return list({link.original: link for link in links}.values())

    def nodes_behind(self, layer: Layer) -> tuple[Node, ...]:
        """The layer's nodes, and those of earlier layers that reach it with no tensor of A to start afresh from."""
        found, waiting = {layer: None}, [layer]
        while waiting:
            for tensor in waiting.pop().reads:
                writer = self._writers.get(tensor.root)
                if writer and writer not in found and not self.measured(writer):
                    found[writer] = None
                    waiting.append(writer)
        return tuple(node for each in reversed(found) for node in each.nodes)

    def put_in_a(self, results: Mapping[Link, np.ndarray], stored: Stored) -> dict[Tensor, np.ndarray]:
        """What A would have stored, had it computed these results of B's."""
        changes: dict[Tensor, np.ndarray] = {}
        for link, real in results.items():
            if link.part is not ...:
                piece, real = real, link.a.real(stored).copy()
                real[link.part] = piece
            for copy in self._copies_in_a[link.original]:
                if copy.value.shape == real.shape:
                    changes[copy.root] = copy.holding(real, {**stored, **changes})
        return changes

    def _link(self, original: str, copy: Copy) -> None:
        is_whole = all(view.op != "slice" for view in copy.value.tensor.views)
        rivals = [each for each in self._copies_in_a.get(original, ()) if each.value.shape == copy.value.shape]
        if rivals and is_whole and copy.root in self._writers and copy.root not in self.links:
            dtype = copy.root.dtype
            closest = max(rivals, key=lambda a: (a.root.dtype == dtype, a.name == copy.name, a.root.dtype.itemsize))
            self.links[copy.root] = Link(original, closest, copy)

    def _link_pieces(self, concat: Layer, axis: int) -> None:
        """A piece that is rounded on its way into the result has no name of its own."""
        whole = self.links.get(concat.outputs[0])
        if whole is None or whole.b.value.tensor.views or whole.part is not ... or whole.b.factor is not None:
            return
        end = 0
        for piece in concat.inputs:
            part = (*[slice(None)] * axis, slice(end, end := end + piece.shape[axis]))
            movable = all(view.op in ("reshape", "transpose") for view in piece.views)
            if movable and piece.root in self._writers and piece.root not in self.links:
                copy = replace(whole.b, value=whole.b.value.over(piece))
                self.links[piece.root] = Link(whole.original, whole.a, copy, part)


def copies(network: Network, meanings: Meanings) -> Iterator[tuple[str, Copy]]:
    outputs = [(name, plain(tensor)) for name, tensor in network.outputs.items()]  # Decoding one leaves it no name.
    float8 = {value.tensor.root: value.dtype for value in network.tensors.values() if value.dtype in FLOAT8}
    for name, value in (*network.tensors.items(), *outputs):
        tensor = value.tensor
        is_stored = tensor.value is None and not tensor.root.opaque and all(v.op != "expand" for v in tensor.views)
        if is_stored and value.dtype in FLOATS and name in meanings:
            original, factor = meanings[name]
            yield original, Copy(name, value, factor, float8.get(tensor.root, tensor.dtype))
