"""What a text model's tables say of the tokens that it can take: how many kinds, and how many in a row."""

from collections.abc import Iterable, Iterator

import numpy as np

from halfstep.ir.graph import Graph, Node, Shape

_RETYPING = frozenset({"Cast", "Identity", "QuantizeLinear", "DequantizeLinear"})
_MOVING = _RETYPING | {"Reshape", "Unsqueeze", "Squeeze", "Flatten", "Expand", "Tile", "Transpose", "Slice"}
_LONGEST_CHAIN = 16


def vocabulary_size(graph: Graph, ids: str) -> int | None:
    return min((rows for indices, rows in _lookups(graph) if _source(graph, indices, _MOVING) == ids), default=None)


def most_positions(graph: Graph, position_input: str | None) -> int | None:
    """From the tables that are looked up by position, or cut to the text's length.

    Positions that are clipped or put in buckets, as relative ones are, set no limit.
    """
    limits = [most_sliced(graph, graph.nodes) or 0]
    for indices, rows in _lookups(graph):
        if (first := _first_position(graph, indices, position_input, _LONGEST_CHAIN)) is not None:
            limits.append(rows - first)
    return min((limit for limit in limits if limit > 1), default=None)


def most_sliced(graph: Graph, nodes: Iterable[Node]) -> int | None:
    """From the tables that these nodes cut to a length."""
    sizes = (size for node in nodes if node.op == "Slice" for size in _sizes_cut(graph, node))
    return min((size for size in sizes if size > 1), default=None)


def _lookups(graph: Graph) -> Iterator[tuple[str, int]]:
    """The indices of each lookup in a table of weights, and the table's rows."""
    for node in graph.nodes:
        if node.op == "Gather" and node.attributes.get("axis", 0) == 0 and len(shape := _table_shape(graph, node)) == 2:
            yield node.inputs[1], shape[0]


def _sizes_cut(graph: Graph, node: Node) -> list[int]:
    _, _, ends, axes = node.padded_inputs(4)
    shape = _table_shape(graph, node)
    if len(shape) < 2 or ends in graph.constants or axes not in graph.constants or graph.constants[axes].size != 1:
        return []
    return [] if _is_batch_size(graph, ends) else [shape[graph.constants[axes].item() % len(shape)]]


def _is_batch_size(graph: Graph, name: str) -> bool:
    """An initial state may be stored for the largest batch, and cut to the one at hand."""
    node = graph.producers.get(_source(graph, name, _MOVING - {"Slice"}))
    if node and node.op == "Shape":
        return node.attributes.get("end") == 1
    return bool(node and node.op in ("Gather", "Slice") and _number(graph, node.inputs[1]) == 0)


def _table_shape(graph: Graph, node: Node) -> Shape:
    table = graph.constants.get(_source(graph, node.inputs[0], _RETYPING))
    return () if table is None else table.shape


def _source(graph: Graph, name: str, through: frozenset[str]) -> str:
    while (node := graph.producers.get(name)) and node.op in through:
        name = node.inputs[0]
    return name


def _first_position(graph: Graph, name: str, position_input: str | None, depth: int) -> int | None:
    """Where the tensor starts, if it counts the tokens. RoBERTa and BART start at 2."""
    name = _source(graph, name, _MOVING)
    if name == position_input:
        return 0
    if name in graph.constants:
        values = graph.constants[name].ravel()
        return int(values[0]) if values.size > 2 and (np.diff(values) == 1).all() else None
    if not (node := graph.producers.get(name)) or not depth:
        return None
    numbers = [_number(graph, each) for each in node.inputs]
    if node.op == "CumSum":
        return 1
    if node.op == "Range":
        return numbers[0] or 0
    if node.op not in ("Add", "Sub", "Mul"):
        return None
    firsts = [_first_position(graph, each, position_input, depth - 1) for each in node.inputs]
    if firsts.count(None) != 1 or (node.op == "Sub" and firsts[0] is None):
        return None
    first, other = next(each for each in firsts if each is not None), numbers[firsts.index(None)]
    if other is None:  # A mask, or the length of an empty cache.
        return first
    return {"Add": first + other, "Sub": first - other}.get(node.op)


def _number(graph: Graph, name: str) -> int | None:
    value = graph.constants.get(name)
    return int(value.item()) if value is not None and value.size == 1 and np.isfinite(value).all() else None
