"""Translates nodes in order, and gathers the layers that the outputs need into a network."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from halfstep.ir.graph import Node
from halfstep.ir.lazy import cached_property
from halfstep.ir.onnx.definitions import TENSORRT_PLUGINS
from halfstep.ir.quantization import WIDENING_OPS
from halfstep.ir.sizes.arithmetic import is_fixed
from halfstep.ir.sizes.terms import same
from halfstep.layers.expression import ROW_OPS, Formula, core, flatten, load
from halfstep.layers.fusion import Draft
from halfstep.layers.kinds import Elementwise, Layer, Network, Normalization, PluginCall, Resample, Segment
from halfstep.layers.tensor import NATIVE_DTYPES, Tensor, constant
from halfstep.layers.value import Value, plain
from halfstep.lowering.overflow import Watches, is_planned_rounding, overflows
from halfstep.ops.builder import Builder, UnsupportedError
from halfstep.ops.evaluate import evaluate, is_repeatable
from halfstep.ops.op import Role
from halfstep.ops.operators import op_of
from halfstep.ops.operators.blocked import BlockedReader
from halfstep.ops.plugins.plugin import plugin_of
from halfstep.ops.types import Inferred

_MOST_GROWTH = 8  # A node of constants is folded unless its result has this many times the elements of its inputs.
_RECURRENT = ("GRU", "LSTM", "RNN")
_HEADS = (
    "Conv",
    "ConvTranspose",
    "Softmax",
    "Gemm",
    "MatMul",
    "MatMulInteger",
    "ConvInteger",
    "LayerNormalization",
    "GridSample",
    *TENSORRT_PLUGINS,
    "RoiAlign",
    *_RECURRENT,
)
"""The operators after which a layer is named, in order of preference."""


class _Finished(NamedTuple):
    epilogue: Formula
    operands: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


class Translation:
    def __init__(
        self,
        builder: Builder,
        nodes: list[Node],
        obstacles: dict[Node, str],
        watches: Watches,
        blocked: Mapping[Node, BlockedReader],
    ) -> None:
        self.builder, self.graph, self.nodes = builder, builder.graph, nodes
        self.refused: dict[Node, str] = {}
        """The nodes whose translators declined them, and why."""
        self._obstacles, self._watches = obstacles, watches
        self._blocked, self._inside_readers = blocked, {node for each in blocked.values() for node in each.nodes}
        self.owners: dict[Node, Draft] = {}
        """The draft that computes each node. A view has none, and nor has a node that was folded."""
        self._inputs = tuple(self._given(spec.name) for spec in self.graph.inputs)
        builder.node = Node("", "", (), ("",))

    def _given(self, name: str) -> Tensor:
        """A tensor that comes from outside our kernels."""
        inferred = self.builder.inferred
        if known := inferred.types.get(name):
            is_opaque = known.dtype not in NATIVE_DTYPES or same(math.prod(known.shape), 0)
            tensor = Tensor(name, known.shape, known.dtype, opaque=is_opaque)
        else:
            tensor = Tensor(name, (), inferred.dtypes.get(name, np.dtype(object)), opaque=True, is_unsized=True)
        self.builder.values[name] = plain(tensor)
        return tensor

    def add_node(self, node: Node) -> None:
        """One whose work a layer on blocked weights does itself is put off, until some other node reads it."""
        if node in self._inside_readers:
            self.builder.put_off[node.outputs[0]] = partial(self._add_late, node)
        else:
            self._add_now(node)

    def _add_late(self, node: Node) -> None:
        builder = self.builder
        interrupted = builder.node, builder.fuser.last
        self._add_now(node)
        builder.node, builder.fuser.last = interrupted

    def _add_now(self, node: Node) -> None:
        builder = self.builder
        builder.node, builder.fuser.last = node, None
        if plugin_of(node) and not gives_nothing(node, builder.inferred):
            outputs = tuple(filter(None, node.outputs))
            self._add_call(PluginCall((node,), node.reads, outputs, "it is a Python plugin", self.graph))
            return
        try:
            results = (
                self._emptied(node) or self._folded(node) or self._folded_and_expanded(node) or self._translated(node)
            )
        except UnsupportedError as refusal:
            self.refused[node] = str(refusal)
            self.add_segment({node: str(refusal)})
            return
        builder.values.update(zip(node.outputs, map(builder.shallow, results), strict=False))
        if builder.fuser.last:
            self.owners[node] = builder.fuser.last

    def _emptied(self, node: Node) -> Sequence[Value] | None:
        """Results that have no elements need no layer."""
        if not gives_nothing(node, inferred := self.builder.inferred):
            return None
        types = [inferred.types[name if name else next(filter(None, node.outputs))] for name in node.outputs]
        return [plain(constant(np.zeros((), dtype)).expand(shape)) for dtype, shape in types]

    def _translated(self, node: Node) -> Sequence[Value]:
        op = op_of(node)
        translate = op.on_empty if op.on_empty and reads_nothing(node, self.builder.inferred) else op.translate
        if translate is None or node in self._obstacles:
            raise UnsupportedError(self._obstacles[node])
        try:
            results = translate(self.builder)
        except (ValueError, IndexError) as error:  # onnx's shape rules let many an invalid node pass.
            raise UnsupportedError(f"its inputs and attributes do not fit each other: {error}") from error
        results = [results] if isinstance(results, Value) else results
        if not self._are_as_inferred(node, results):
            raise UnsupportedError("its result does not have the shape that its operator gives")
        return results

    def _are_as_inferred(self, node: Node, results: Sequence[Value | np.ndarray]) -> bool:
        """Later layers are sized by the inferred shapes."""
        types = self.builder.inferred.types
        pairs = zip(node.outputs, results, strict=False)
        return all(name not in types or types[name].shape == result.shape for name, result in pairs)

    def _folded(self, node: Node) -> Sequence[Value] | None:
        """The results of a node that reads only constants. Inference leaves those that read narrow weights."""
        builder, types = self.builder, self.builder.inferred.types
        if node in self._blocked:
            return None
        for name in node.reads:
            if builder.value(name).tensor.value is None:
                return None
        if not is_repeatable(node) or not all(name in types for name in node.outputs):
            return None
        if _only_relabels(node) or node.op == "Gather":
            with suppress(UnsupportedError):
                results = self._translated(node)
                if all(result.tensor.value is not None for result in results):
                    return results
                if is_planned_rounding(node) and overflows(builder.input(0).tensor.array, builder.watch):
                    return results
        read = sum(builder.value(name).tensor.size for name in node.reads)
        if sum(math.prod(types[name].shape) for name in node.outputs) > _MOST_GROWTH * read:
            return None
        arrays = [builder.stored(builder.value(name)).array if name else None for name in node.inputs]
        sources = [array for array in arrays if array is not None]
        with suppress(IndexError):
            values = builder.derived.get(node, sources, lambda: evaluate(node, arrays, self.graph.opsets))
            if values and self._are_as_inferred(node, values):
                return [plain(constant(value, name)) for value, name in zip(values, node.outputs, strict=False)]
        return None

    def _folded_and_expanded(self, node: Node) -> Sequence[Value] | None:
        """The result of an elementwise node on constants that are expanded to sizes that are terms, as masks are."""
        if op_of(node).role is not Role.ELEMENTWISE or op_of(node).sized_by != "shapes" or node in self._obstacles:
            return None
        inputs = [self.builder.value(name) for name in node.reads]
        arrays = {name: load(each.tensor).constant for name, each in zip(node.reads, inputs, strict=True)}
        constants = [array for array in arrays.values() if array is not None]
        if len(constants) < len(arrays) or is_fixed(*self.builder.shape) or not all(each.is_plain for each in inputs):
            return None
        if is_planned_rounding(node) and overflows(constants[0], self.builder.watch):
            return None
        values = evaluate(node, list(map(arrays.get, node.inputs)), self.graph.opsets)
        return [plain(constant(values[0], node.outputs[0]).expand(self.builder.shape))] if values else None

    def add_segment(self, reasons: dict[Node, str]) -> None:
        made = [name for node in reasons for name in node.outputs if name]
        inside = set(made)
        needed = dict.fromkeys(name for node in reasons for name in node.reads)
        input_names = tuple(name for name in needed if name not in inside and name not in self.graph.constants)
        results, readers = self.graph.output_names, self.graph.consumers
        output_names = tuple(
            name for name in made if name in results or any(node not in reasons for node in readers.get(name, ()))
        )
        causes: dict[str, Node] = {}
        for node in sorted(reasons, key=lambda node: node not in self._obstacles):
            causes.setdefault(reasons[node], node)
        why = "; ".join(f"{node.name} ({node.op}): {reason}" for reason, node in causes.items())
        self._add_call(self._watches.in_segment(Segment(tuple(reasons), input_names, output_names, why, self.graph)))

    def _add_call(self, segment: Segment) -> None:
        builder = self.builder
        inputs = [builder.stored(builder.value(name)) for name in segment.input_names]
        draft = builder.fuser.add_draft(segment, inputs, ())
        for name in segment.output_names:
            tensor = self._given(name)
            builder.fuser.add_output(draft, tensor, core(tensor.dtype, ()))
        self.owners.update(dict.fromkeys(segment.nodes, draft))

    def finish(self) -> tuple[dict[Draft, _Finished], set[Tensor]]:
        """The drafts that the model's outputs need, last first, and the tensors that are then stored."""
        stored = {tensor.root for tensor in self._outputs.values()}
        live: dict[Draft, _Finished] = {}
        for draft in reversed(self.builder.fuser.drafts):
            kept = tuple(tensor for tensor in draft.outputs if tensor in stored)
            if kept:
                kept = tuple(draft.outputs) if isinstance(draft.core, Segment) else kept
                epilogue, operands = flatten([draft.outputs[tensor] for tensor in kept])
                stored.update(tensor.root for tensor in draft.inputs + operands)
                live[draft] = _Finished(epilogue, operands, kept)
        return live, stored

    @cached_property
    def _outputs(self) -> dict[str, Tensor]:
        return {spec.name: self.builder.stored(self.builder.value(spec.name)) for spec in self.graph.outputs}

    def network(self) -> Network:
        live, stored = self.finish()
        members = self._members(live)
        taken: Counter[str] = Counter()
        layers = []
        for draft, (epilogue, operands, kept) in reversed(live.items()):
            name = _layer_name(_namesakes(draft, members[draft]), kept)
            taken[name] += 1
            name += f" ({taken[name]})" if taken[name] > 1 else ""
            kind, shape = draft.core, draft.shape
            if isinstance(kind, Normalization) and not epilogue.uses(*ROW_OPS) and len({t.shape for t in kept}) == 1:
                kind, shape = Elementwise(), kept[0].shape
            layers.append(Layer(name, tuple(members[draft]), kind, draft.inputs, shape, epilogue, operands, kept))
        tensors = {name: value for name, value in self.builder.values.items() if value.tensor.root in stored}
        return Network(self._inputs, tuple(layers), self._outputs, tensors)

    def _members(self, live: Mapping[Draft, _Finished]) -> dict[Draft, list[Node]]:
        """The nodes that each layer stands for. One that left no layer of its own goes with a neighbour."""
        owners = {node: draft for node, draft in self.owners.items() if draft in live}
        for node in reversed(self.nodes):
            if node not in owners:
                readers = (reader for name in node.outputs for reader in self.graph.consumers.get(name, ()))
                if heir := next((owners[each] for each in readers if each in owners), None):
                    owners[node] = heir
        members: dict[Draft, list[Node]] = {draft: [] for draft in live}
        for node in self.nodes:
            if node not in owners:
                writers = (self.graph.producers.get(name) for name in node.reads)
                if heir := next((owners[each] for each in writers if each and each in owners), None):
                    owners[node] = heir
            if node in owners:
                members[owners[node]].append(node)
        for draft, nodes in members.items():  # These nodes may be several layers.
            maker = self.graph.producers.get(next(iter(draft.outputs)).name)
            if not nodes and maker and maker.op in ("AveragePool", "Conv", "ConvTranspose", "Resize", *_RECURRENT):
                nodes.append(maker)
        return members


def gives_nothing(node: Node, inferred: Inferred) -> bool:
    """Whether all its results are empty."""
    return all(_is_empty(name, inferred) for name in node.outputs if name) and any(node.outputs)


def reads_nothing(node: Node, inferred: Inferred) -> bool:
    """Whether an input is empty. An empty list of axes, scales or sizes only leaves that setting out."""
    op = op_of(node)
    settings = (*op.size_inputs, *op.scale_inputs)
    data = (name for at, name in enumerate(node.inputs) if at not in settings or name not in inferred.values)
    return any(_is_empty(name, inferred) for name in data)


def _is_empty(name: str, inferred: Inferred) -> bool:
    return name in inferred.types and any(same(size, 0) for size in inferred.types[name].shape)


def _only_relabels(node: Node) -> bool:
    """Whether the node's result can be the stored bytes of its input, read in another way."""
    return op_of(node).is_view or node.op in WIDENING_OPS


def _namesakes(draft: Draft, nodes: list[Node]) -> list[Node]:
    """A resize is not named after a convolution that was moved before it."""
    if isinstance(draft.core, Resample) and any(node.op == "Conv" for node in nodes):
        return [node for node in nodes if node.op == "Resize"] or nodes
    return nodes


def _layer_name(nodes: list[Node], outputs: tuple[Tensor, ...]) -> str:
    """The name of the node that a user would look for."""
    if not nodes:
        return outputs[0].name

    def rank(node: Node) -> tuple[bool, int, bool]:
        return not node.user_names, _HEADS.index(node.op) if node.op in _HEADS else len(_HEADS), _only_relabels(node)

    return min(nodes, key=rank).name
