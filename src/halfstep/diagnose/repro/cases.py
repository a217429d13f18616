"""Two models and one input, and smaller ones cut from them."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from halfstep.backends.base import OF_CHAIN
from halfstep.diagnose.diff.alignment import only_converts
from halfstep.ir.graph import Feed, Graph, Node, Shape, TensorSpec
from halfstep.ir.lazy import cached_property
from halfstep.ir.structure import without_dead_nodes
from halfstep.lowering.lower import Lowerer
from halfstep.ops.operators import op_of
from halfstep.ops.shapes import infer
from halfstep.ops.types import Inferred
from halfstep.runtime.file import EngineFile, Metadata


@dataclass(frozen=True)
class Case:
    """The two take the same inputs."""

    a: EngineFile
    b: EngineFile
    feed: Feed

    @property
    def files(self) -> tuple[EngineFile, EngineFile]:
        return self.a, self.b

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: np.shape(value) for name, value in self.feed.items()}

    @property
    def outputs(self) -> list[str]:
        return [spec.name for spec in self.b.graph.outputs]

    @property
    def nodes(self) -> tuple[str, ...]:
        """The user's nodes in B, or if none is left those that a plan put in."""
        nodes = self.b.graph.nodes
        return tuple(dict.fromkeys(name for node in nodes for name in node.user_names) or [n.name for n in nodes])

    @cached_property
    def inferred(self) -> tuple[Inferred, Inferred]:
        return infer(self.a.graph, self.shapes), infer(self.b.graph, self.shapes)

    @cached_property
    def joints(self) -> list[str]:
        """The tensors at which both can be cut, in B's order. A cut after a DQ would make its readers float."""
        (in_a, in_b), varying = self.inferred, set(self.feed)
        joints = []
        for node in self.b.graph.nodes:
            made = [] if varying.isdisjoint(node.reads) else [n for n in node.outputs if n and n not in in_b.values]
            varying.update(made)
            for name in made:
                kind, twin = in_b.types.get(name), self.a.graph.producers.get(name)
                is_shared = twin and kind and kind == in_a.types.get(name) and kind.dtype.kind in "biuf"
                if is_shared and not (only_converts(node) and kind and kind.dtype == np.float32):
                    joints.append(name)
        return joints

    def layer_joints(self) -> list[list[str]]:
        """For each of B's fused layers, the joints that it stores: those that a cut leaves its kernel whole at."""
        joints, network = set(self.joints), Lowerer(self.b.graph).lower(self.shapes)
        writers: dict[str, int] = {}
        for position, layer in enumerate(network.layers):
            for name in (name for node in layer.nodes for name in node.outputs if self._leaves(name, layer.nodes)):
                if joint := self._joint_at(name, joints):
                    writers.setdefault(joint, position)
        return [list(names) for _, names in groupby(writers, writers.get)]

    def _leaves(self, tensor: str, nodes: Collection[Node]) -> bool:
        readers = self.b.graph.consumers.get(tensor, ())
        return tensor in self.outputs or any(reader not in nodes for reader in readers)

    def _joint_at(self, tensor: str, joints: Collection[str]) -> str | None:
        """The tensor, or the one that it is a converted copy of."""
        while tensor not in joints and (node := self.b.graph.producers.get(tensor)) and only_converts(node):
            tensor = node.inputs[0]
        return tensor if tensor in joints else None

    def cut(self, given: Feed, outputs: Iterable[str]) -> "Case":
        """What computes `outputs` from the tensors in `given`, and from the inputs where those are not enough."""
        outputs = list(outputs)
        values = {name: value for name, value in {**self.feed, **given}.items() if name not in outputs}
        graphs = [
            _cut(file.graph, inferred, values, outputs)
            for file, inferred in zip(self.files, self.inferred, strict=True)
        ]
        feed = {name: value for name, value in values.items() if any(name in graph.consumers for graph in graphs)}
        return self._of(graphs, feed)

    def fed(self, feed: Feed) -> "Case":
        """With inputs of other sizes."""
        unshaped = [tuple(replace(spec, shape=None) for spec in file.graph.outputs) for file in self.files]
        return self._of([replace(f.graph, outputs=specs) for f, specs in zip(self.files, unshaped, strict=True)], feed)

    def _of(self, graphs: Iterable[Graph], feed: Feed) -> "Case":
        inputs = tuple(TensorSpec(name, value.dtype, value.shape) for name, value in feed.items())
        a, b = (_bare(replace(graph, inputs=inputs), f.metadata) for graph, f in zip(graphs, self.files, strict=True))
        return Case(a, b, feed)


def _cut(graph: Graph, inferred: Inferred, given: Mapping[str, np.ndarray], outputs: list[str]) -> Graph:
    """What follows from the inputs' shapes alone becomes a constant, so that it keeps no earlier tensor alive."""
    shapes = {node.outputs[0] for node in graph.nodes if op_of(node).reads_only_shapes} & inferred.values.keys()
    known = {*given, *shapes}
    nodes = tuple(
        replace(node, outputs=tuple(f"{name}/unused" if name in known else name for name in node.outputs))
        if not known.isdisjoint(node.outputs)
        else node
        for node in graph.nodes
    )
    declared = {spec.name: spec for spec in graph.outputs}
    specs = tuple(
        TensorSpec(name, *inferred.types[name]) if name in inferred.types else declared[name] for name in outputs
    )
    constants = {**graph.constants, **{name: inferred.values[name] for name in shapes}}
    return without_dead_nodes(replace(graph, nodes=nodes, outputs=specs, constants=constants))


def _bare(graph: Graph, metadata: Metadata) -> EngineFile:
    """With the tactics of the layers and chains that are left, and nothing else about the whole model."""
    names = {node.name for node in graph.nodes}
    tactics = {
        target: {key: tactic for key, tactic in chosen.items() if key.removesuffix(OF_CHAIN) in names}
        for target, chosen in metadata.tactics.items()
    }
    return EngineFile(graph, Metadata(metadata.precision, tactics=tactics))
