"""Which roundings to FP16 a call must watch for overflow.

Those that a plan puts in are watched, and so are the results of a float16 model's operators. A Cast of the model's own
gives the infinity that ONNX defines, and so does a tensor in which the model expects one.
"""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from halfstep.ir.graph import Graph, Node
from halfstep.ir.lazy import cached_property
from halfstep.ir.structure import downstream
from halfstep.layers.expression import Watch
from halfstep.layers.kinds import Attention, Layer, Reduction, Segment
from halfstep.layers.tensor import FLOATS
from halfstep.ops.operators import OPS, op_of

LEAST_OVERFLOW = 65520.0
"""Half a step past FP16's largest value: the least that rounds to infinity."""

_MASK_LIMIT = -1e4
_MOVES = frozenset(name for name, op in OPS.items() if op.is_view) | {"Split", "Concat"}
_COPIES = frozenset(("Expand", "Tile", "Gather", "Trilu", "Pad", "Where", "Cast", "CastLike"))
_CARRIERS = _MOVES | _COPIES | {"Add", "Sum", "Sub", "Mul", "Div", "Max", "Min", "Clip"}
_SOFTMAXES = frozenset(("Softmax", "LogSoftmax"))
_IGNORE_THE_LOWEST = _SOFTMAXES | {"ReduceLogSumExp", "Sigmoid", "Exp", "ReduceMax", "MaxPool", "ArgMax", "TopK"}


@dataclass(frozen=True)
class WatchedSegment(Segment):
    """`rounded` are the tensors that a plan's Casts narrow inside it."""

    rounded: tuple[tuple[str, Watch], ...]


class Watches:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def of(self, node: Node) -> Watch:
        """For the node's result, which is FP16."""
        name = node.outputs[0]
        if (node.op in ("Cast", "CastLike") and node.user_names) or name in self._guarded:
            return Watch.NOTHING
        return Watch.POSITIVE if name in self._masked else Watch.BOTH_SIGNS

    def in_segment(self, segment: Segment) -> Segment:
        casts = (node for node in segment.nodes if is_planned_rounding(node))
        rounded = tuple((node.inputs[0], self.of(node)) for node in casts)
        return WatchedSegment(**vars(segment), rounded=rounded) if rounded else segment

    @cached_property
    def _guarded(self) -> set[str]:
        """The tensors whose infinities the model looks for, as T5 does in its sums, or clips away."""
        tested: set[str] = set()
        for node in reversed(self._graph.nodes):
            if node.op == "IsInf" or (node.op in _MOVES | {"Add"} and not tested.isdisjoint(node.outputs)):
                tested.update(node.inputs)
        clips = {node for node in self._nodes(["Clip"]) if len(node.inputs) == 3 and all(node.inputs)}
        return tested | self._ending_in(clips, _MOVES, self._graph.output_names)

    @cached_property
    def _masked(self) -> set[str]:
        """The tensors that may hold a mask, and that go only where minus infinity does a mask's work."""
        graph = self._graph
        carriers = [node for node in graph.nodes if node.op in _CARRIERS]
        carried = {name for node in carriers for name in node.inputs}
        fills = {node.outputs[0]: node.attributes.get("value") for node in graph.nodes if node.op == "ConstantOfShape"}
        huge = {name for name in carried if _is_mask(graph.constants.get(name, fills.get(name)))}
        scaled = {node.outputs[0] for node in graph.nodes if node.op == "Mul" and not huge.isdisjoint(node.inputs)}
        given = [spec.name for spec in graph.inputs if spec.dtype in FLOATS]
        scores = self._ending_in(self._nodes(_SOFTMAXES), _CARRIERS, graph.output_names)
        forgiven = self._ending_in(self._nodes(_IGNORE_THE_LOWEST), _CARRIERS, ()) - scaled
        return downstream(carriers, given) & scores | downstream(carriers, huge) & (scores | forgiven)

    def _ending_in(self, ends: Container[Node], through: frozenset[str], barred: Iterable[str]) -> set[str]:
        """The tensors that reach nothing but `ends`, through those operators, and never become one of `barred`."""
        elsewhere = set(barred)
        for node in reversed(self._graph.nodes):
            is_carried = node.op in through and elsewhere.isdisjoint(node.outputs)
            if not is_carried and node not in ends and not op_of(node).reads_only_shapes:
                elsewhere.update(node.reads)
        return self._graph.producers.keys() - elsewhere

    def _nodes(self, ops: Container[str]) -> set[Node]:
        return {node for node in self._graph.nodes if node.op in ops}


def _is_mask(value: np.ndarray | None) -> bool:
    """One huge negative number, perhaps among zeros."""
    if value is None or value.dtype not in FLOATS or not value.size or not (lowest := value.min()) <= _MASK_LIMIT:
        return False
    return bool(((value == lowest) | (value == 0)).all())


def is_planned_rounding(node: Node) -> bool:
    return node.op == "Cast" and not node.user_names and node.attributes.get("to") == TensorProto.FLOAT16


def overflows(values: np.ndarray, watch: Watch) -> bool:
    sizes = np.abs(values) if watch is Watch.BOTH_SIGNS else values
    return bool(watch and np.any((sizes >= LEAST_OVERFLOW) & (sizes < np.inf)))


def overflowing_casts(graph: Graph, values: Mapping[str, np.ndarray]) -> frozenset[Node]:
    """A plan's Casts that overflow on values which are known before a call. Folding them would hide that."""
    known = (node for node in graph.nodes if is_planned_rounding(node) and node.inputs[0] in values)
    return frozenset(node for node in known if overflows(values[node.inputs[0]], Watch.BOTH_SIGNS))


def is_watched(layer: Layer) -> bool:
    core = layer.core
    inner = (
        core.scores.steps if isinstance(core, Attention) else core.terms.steps if isinstance(core, Reduction) else ()
    )
    return isinstance(core, WatchedSegment) or any(step.watch for step in layer.epilogue.steps + inner)
