"""A graph with the nodes of its bodies among its own, so that they are planned like any others, and the way back.

A body starts with a node that gives it its inputs, and copies of the outer tensors that it reads. The owner's place is
taken by a node that reads what its bodies give. Neither has a narrow form, so no rounding or fusion crosses them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np
import onnx

from halfstep.ir.graph import OPSET, Graph, Node
from halfstep.ir.onnx.bodies import renamed, renamed_body, with_bodies, with_content
from halfstep.ir.onnx.proto import inner_nodes
from halfstep.ir.structure import Names, live_nodes
from halfstep.lowering.flow.dependence import has_containers
from halfstep.ops.bodies import counter_shapes, is_control, scan_axes, typed_bodies
from halfstep.ops.operators.control_flow import DOMAIN, ENTER, LEAVE


@dataclass(frozen=True)
class _Body:
    key: str
    original: onnx.GraphProto
    """With the names that its tensors have in the open graph."""
    copies: Mapping[str, str]
    """The outer tensor that each copy stands for."""
    constants: frozenset[str]


class OpenBodies:
    def __init__(self, model: Graph) -> None:
        self._bodies: dict[str, _Body] = {}
        """By the name of the node that enters it."""
        self._owners: dict[str, Node] = {}
        self.inner: set[str] = set()
        """The names of the nodes that the model has only inside its bodies."""
        self._graph: Graph | None = None
        if model.opsets.get("", OPSET) >= OPSET and any(map(is_control, model.nodes)):
            self._tensor_names, self._node_names = Names(model.tensor_names), Names(node.name for node in model.nodes)
            self._constants = dict(model.constants)
            nodes = tuple(self._opened(model, model.nodes))
            self._graph = replace(model, nodes=nodes, constants=self._constants) if self._owners else None
            self.inner = {node.name for node in nodes} - {node.name for node in model.nodes}

    def graph_of(self, model: Graph) -> Graph:
        """The model itself, if it has no bodies."""
        return self._graph or model

    def with_copies(self, names: set[str]) -> set[str]:
        """Those outer tensors, and what stands for them inside bodies."""
        return names | {copy for body in self._bodies.values() for copy, name in body.copies.items() if name in names}

    def closed(self, graph: Graph, keeps_copies: bool = False) -> Graph:
        """`graph` is the open one, perhaps with more nodes among its own."""
        if not self._owners:
            return graph
        stack: list[list[Node]] = [[]]
        for node in graph.nodes:
            if node.name in self._owners:
                owner, bodies, outside = self._owners[node.name], {}, list[Node]()
                for enter, *nodes in [stack.pop() for _ in owner.bodies][::-1]:
                    shared = _shared(graph, nodes)
                    own = [each for each in nodes if each not in shared]
                    body, outside = self._bodies[enter.name], [*outside, *shared]
                    bodies[body.key] = _written(graph, body, own, keeps_copies)
                stack[-1] += [*outside, with_bodies(owner, bodies, graph.opsets)]
            elif node.name in self._bodies:
                stack.append([node])
            else:
                stack[-1].append(node)
        read = graph.output_names.union(*(node.reads for node in stack[0]))
        constants = {name: value for name, value in graph.constants.items() if name in read}
        return replace(graph, nodes=tuple(stack[0]), constants=constants)

    def _opened(self, model: Graph, nodes: Sequence[Node]) -> Iterator[Node]:
        for node in nodes:
            if not is_control(node) or has_containers(model, node):
                yield node
                continue
            self._owners[node.name], results, entries = node, list[str](), list[str]()
            for key, body in typed_bodies(replace(model, constants=self._constants), node, {}).items():
                enter, names = self._entered(node, key, body)
                inner = (replace(renamed(each, names), name=self._node_names.fresh(each.name)) for each in body.nodes)
                yield enter
                entries.append(enter.outputs[0])
                yield from self._opened(model, list(inner))
                results += (names.get(spec.name, spec.name) for spec in body.outputs)
            sources, axes = _left(node)
            attributes = {"owner": node.op, "sources": sources, "axes": axes}
            yield Node(LEAVE, node.name, (*results, *entries), node.outputs, attributes, DOMAIN, origins=node.origins)

    def _entered(self, owner: Node, key: str, body: Graph) -> tuple[Node, dict[str, str]]:
        """The node that starts a body, and the names that its tensors get."""
        fresh, count = self._tensor_names.fresh, 0 if owner.op == "If" else len(owner.inputs)
        own, captured = ([spec.name for spec in part] for part in (body.inputs[:count], body.inputs[count:]))
        constants = {name: value for name, value in body.constants.items() if self._constants.get(name) is not value}
        names = {name: fresh(name) for name in (*own, *constants, *body.producers)}
        original = renamed_body(with_content(owner.attributes[key], replace(body, nodes=(), constants={})), names)
        names |= {name: fresh(f"{owner.name}/{name}") for name in captured}
        self._constants |= {names[name]: value for name, value in constants.items()}

        given, axes = list(owner.inputs[:count]), [0] * len(body.inputs)
        if owner.op == "Loop":
            for at, (shape, dtype) in enumerate(zip(counter_shapes(owner), (np.int64, np.bool_), strict=True)):
                self._constants[name := fresh(f"{owner.name}/counter")] = np.ones(shape, dtype)
                given[at] = name
        elif owner.op == "Scan":
            axes[count - len(scan_axes(owner)) : count] = map(_from_one, scan_axes(owner))
        label = self._node_names.fresh(f"{owner.name}/{key}")
        copies = {names[name]: name for name in captured}
        self._bodies[label] = _Body(key, original, copies, frozenset(names[name] for name in constants))
        # The owner's own inputs are read here, last, so that the nodes which make them stay alive.
        reads = (*given, *captured, *filter(None, owner.inputs[:2]))
        outputs = tuple(names[name] for name in (*own, *captured)) or (fresh(label),)
        attributes = {"owner": owner.op, "sources": tuple(range(len(outputs))), "axes": tuple(axes or [0])}
        return Node(ENTER, label, reads, outputs, attributes, DOMAIN, origins=()), names


def _from_one(axis: int) -> int:
    return axis + (axis >= 0)


def _left(owner: Node) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """For each of the owner's outputs, the result of a body that it is like, and how that is stacked."""
    count, is_loop = len(owner.outputs), owner.op == "Loop"
    if owner.op == "If":
        return tuple(range(count)), (0,) * count
    carried = len(owner.inputs) - (2 if is_loop else len(scan_axes(owner)))
    stacked = [*owner.attributes.get("scan_output_axes", ()), *[0] * count][: count - carried]
    return tuple(range(is_loop, count + is_loop)), (0,) * carried + tuple(map(_from_one, stacked))


def _shared(graph: Graph, nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Narrow weights are widened where they are first read. If others read them too, that moves out of the body."""
    inside = {node.name for node in nodes} | {each.name for node in nodes for each in inner_nodes(node)}

    def is_read_outside(name: str) -> bool:
        return any(each.name not in inside and each.domain != DOMAIN for each in graph.consumers.get(name, ()))

    return live_nodes(nodes, filter(is_read_outside, (name for node in nodes for name in node.outputs)))


def _written(graph: Graph, body: _Body, nodes: Sequence[Node], keeps_copies: bool) -> onnx.GraphProto:
    if keeps_copies:
        nodes = [*(Node("Identity", copy, (name,), (copy,)) for copy, name in body.copies.items()), *nodes]
    else:
        nodes = [renamed(node, body.copies) for node in nodes]
    read = {name for node in nodes for name in node.reads} | {value.name for value in body.original.output}
    constants = {name: graph.constants[name] for name in sorted(body.constants & read)}
    return with_content(body.original, Graph(tuple(nodes), (), (), constants, graph.opsets))


_opened: WeakKeyDictionary[Graph, OpenBodies] = WeakKeyDictionary()


def bodies_of(model: Graph) -> OpenBodies:
    """The same each time, so that all the plans of a model share its open graph."""
    if model not in _opened:
        _opened[model] = OpenBodies(model)
    return _opened[model]


def throughout(model: Graph, rewrite: Callable[[Graph], Graph]) -> Graph:
    """The model rewritten, in its bodies too. `rewrite` must keep the order of the nodes."""
    bodies = bodies_of(model)
    rewritten = rewrite(opened := bodies.graph_of(model))
    return model if rewritten is opened else bodies.closed(rewritten)
