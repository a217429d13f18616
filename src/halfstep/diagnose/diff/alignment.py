"""Two engines side by side at one set of input shapes: which of B's stored tensors holds which of A's."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from types import EllipsisType

import numpy as np

from halfstep.backends.executor import read
from halfstep.diagnose.diff.tensor_names import Meanings, match_names, twin_in_a
from halfstep.ir.feeds import check_feed, paired_names
from halfstep.ir.graph import Feed, Node, Shape
from halfstep.ir.quantization import FLOAT8
from halfstep.layers.kinds import Concat, Layer, Network
from halfstep.layers.tensor import F32, FLOATS, Tensor
from halfstep.layers.value import Value, plain
from halfstep.quantize.formats.table import format_of_type
from halfstep.runtime.engine import Engine
from halfstep.runtime.introspect import file_of
from halfstep.runtime.probe import Probe, Stored, overwritten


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
        self.meanings_a, self.meanings_b = match_names(self.graph_a, self.graph_b, self.inputs)
        self._latest: Alignment | None = None

    def __reduce__(self) -> tuple[type["Pair"], tuple[Engine, Engine]]:
        return Pair, (self.a, self.b)

    def feed_for_b(self, feed: Feed) -> Feed:
        return check_feed(self.b.inputs, {ours: feed[theirs] for theirs, ours in self.inputs.items()})

    def shapes_for_b(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        return {ours: shapes[theirs] for theirs, ours in self.inputs.items()}

    def twins(self, nodes: Iterable[Node]) -> list[Node]:
        """For each of B's nodes, the node of A that it stands for, or itself if its result does not tell."""
        return [twin_in_a(self.graph_a, self.graph_b, self.meanings_b, node) or node for node in nodes]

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
