"""Recognises what a graph does to an input that is state: whether it only appends, and how its readers round it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from halfstep.ir.graph import Graph, Node, TensorSpec
from halfstep.ir.tensors import numpy_type
from halfstep.layers.tensor import BF16, F16, F32
from halfstep.ops.operators import op_of

_COPIES = ("Concat", "Expand", "Gather", "GatherND", "Slice", "Split", "Tile")


class Placement(NamedTuple):
    """Where each sample has a length of its own, as in GroupQueryAttention: two tensors that say where rows go."""

    is_filled: str
    picks: str
    """For each place in the result, the row that it gets, counted through the new rows and then the old."""


class Appending(NamedTuple):
    node: Node
    """It gives the whole cache."""
    dtype: np.dtype
    """Of that node's result."""
    rows: str
    axis: int
    placement: Placement | None = None
    """If there is one, the node appends only in calls whose placement says so."""


def appending(graph: Graph, spec: TensorSpec, present: str) -> Appending | None:
    """None unless `present` is the input with new rows after it, and nothing else reads the input's values."""
    node, rank = _maker(graph, present), len(spec.shape or ())
    join, placement = _placed_join(graph, node) or (node, None)
    if node is None or join is None or join.op != "Concat" or len(join.inputs) != 2 or not rank:
        return None
    old, rows = join.inputs[::-1] if placement else join.inputs
    axis = join.attributes["axis"] % rank
    if before_casts(graph, old) != spec.name or before_casts(graph, rows) == spec.name:
        return None
    if [*_value_readers(graph, spec.name)] != [join] or isinstance((spec.shape or ())[axis], int):
        return None
    # The cache is held in one type, so no cast on the way may round it to another, or let a reader see more.
    casts, rounding = [*_casts_before(graph, old), *_casts_before(graph, present)], rounding_of(graph, spec, present)
    if not {*map(_target, casts)} <= ({rounding, F32} if rounding else {spec.dtype}):
        return None
    inner = [*_casts_before(graph, node.inputs[1] if placement else old)]
    return Appending(node, _target(inner[0]) if inner else spec.dtype, rows, axis, placement)


def is_unchanged(graph: Graph, spec: TensorSpec, present: str) -> bool:
    """The cached branch of Optimum's merged decoders gives an empty constant for a cache that it leaves alone."""
    source, maker = before_casts(graph, present), _maker(graph, present)
    value = maker.attributes.get("value") if maker and maker.op == "Constant" else graph.constants.get(source)
    return source == spec.name or (isinstance(value, np.ndarray) and value.size == 0)


def rounding_of(graph: Graph, spec: TensorSpec, present: str | None) -> np.dtype | None:
    """The 16-bit type to which the input's values are rounded before anything computes with them, if there is one."""
    waiting, seen, found = [spec.name], {spec.name}, set[np.dtype]()
    while waiting:
        if (name := waiting.pop()) in graph.output_names and name != present:
            return None
        for node in (node for node in graph.consumers.get(name, ()) if not op_of(node).reads_only_shapes):
            if (node.op, node.domain) == ("Cast", "") and _target(node) in (F16, BF16):
                found.add(_target(node))
            elif _only_moves(graph, node, name):
                waiting += (each for each in node.outputs if each not in seen)
                seen.update(node.outputs)
            else:
                return None
    return next(iter(found)) if len(found) == 1 and spec.dtype in (F32, *found) else None


def concat_axis(graph: Graph, spec: TensorSpec) -> int | None:
    """The axis along which a node joins the input to other rows, as that of a window is."""
    return next((node.attributes["axis"] % len(spec.shape) for node in _joins(graph, spec) if spec.shape), None)


def prepends(graph: Graph, spec: TensorSpec, present: str) -> bool:
    """Whether `present`, or what it is sliced from, has other rows before the input's."""
    node = _maker(graph, present)
    while node and node.op == "Slice":
        node = _maker(graph, node.inputs[0])
    return node is not None and node in _joins(graph, spec) and before_casts(graph, node.inputs[0]) != spec.name


def before_casts(graph: Graph, name: str) -> str:
    while (node := graph.producers.get(name)) and _is_cast(node):
        name = node.inputs[0]
    return name


def _joins(graph: Graph, spec: TensorSpec) -> Iterator[Node]:
    return (node for node in _value_readers(graph, spec.name) if node and node.op == "Concat")


def _placed_join(graph: Graph, where: Node | None) -> tuple[Node, Placement] | None:
    """For Where(is_filled, GatherND(Concat(new, old), picks), zero)."""
    gather = _maker(graph, where.inputs[1]) if where and where.op == "Where" else None
    if not where or not gather or gather.op != "GatherND" or not (join := _maker(graph, gather.inputs[0])):
        return None
    if (gather.attributes.get("batch_dims"), join.attributes.get("axis")) != (2, 2):
        return None
    readers = [*_value_readers(graph, join.outputs[0]), *_value_readers(graph, gather.outputs[0])]
    return (join, Placement(where.inputs[0], gather.inputs[1])) if readers == [gather, where] else None


def _only_moves(graph: Graph, node: Node, name: str) -> bool:
    if node.domain or node.plugins or (node.op == "Cast" and _target(node) != F32):
        return False
    if node.op == "Where":
        return _placed_join(graph, node) is not None
    return (op_of(node).is_view or node.op in ("Cast", *_COPIES)) and (node.op == "Concat" or node.inputs[0] == name)


def _value_readers(graph: Graph, name: str) -> Iterator[Node | None]:
    """Past casts. None stands for the caller, who reads an output."""
    if name in graph.output_names:
        yield None
    for node in graph.consumers.get(name, ()):
        if _is_cast(node):
            yield from _value_readers(graph, node.outputs[0])
        elif not op_of(node).reads_only_shapes:
            yield node


def _casts_before(graph: Graph, name: str) -> Iterator[Node]:
    """The nearest first."""
    while (node := graph.producers.get(name)) and _is_cast(node):
        if node.op == "Cast":
            yield node
        name = node.inputs[0]


def _maker(graph: Graph, name: str) -> Node | None:
    node = graph.producers.get(before_casts(graph, name))
    return node if node and not node.domain and not node.plugins else None


def _is_cast(node: Node) -> bool:
    """Between floats, or to the same type."""
    return not node.domain and (node.op == "Identity" or (node.op == "Cast" and _target(node) in (F32, F16, BF16)))


def _target(cast: Node) -> np.dtype:
    return numpy_type(cast.attributes["to"])
