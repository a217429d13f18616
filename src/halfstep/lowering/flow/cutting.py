"""Cuts a graph into regions at the points where the data decides a size or a branch.

Each node goes in the earliest region that it can. What follows from shapes and constants alone is repeated in every
region that needs it, so that it is folded there.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from halfstep.ir.graph import OPSET, Graph, Node, TensorSpec
from halfstep.ir.lazy import cached_property
from halfstep.ir.onnx.bodies import all_tensor_names
from halfstep.ir.onnx.proto import untyped
from halfstep.ir.structure import Names, downstream, live_nodes, sort_nodes, without_dead_nodes
from halfstep.ir.writer import GraphWriter
from halfstep.lowering.flow.dependence import Decides, Dependence, has_containers
from halfstep.lowering.flow.steps import Control, Flow, Region
from halfstep.ops.bodies import spec_of, typed_bodies
from halfstep.ops.evaluate import is_repeatable
from halfstep.ops.operators import op_of


def cut(graph: Graph) -> Flow | None:
    """None if the data decides nothing. The first step is a region, perhaps empty, that reads only the inputs."""
    if graph.opsets.get("", OPSET) < OPSET or not (dependence := _dependence_of(graph)).decided:
        return None
    flow = _Cutter(dependence, Names(node.name for node in graph.nodes), is_outermost=True).flow()
    return flow if len(flow.steps) > 1 else None


def _dependence_of(graph: Graph) -> Dependence:
    """A result of unknown length is rewritten as one of bounded length, a count and a Slice."""
    inputs = [spec.name for spec in graph.inputs]
    dependence = Dependence(graph, inputs)
    if not any(op_of(node).bounded for node in dependence.decided):
        return dependence
    writer = GraphWriter(graph, all_tensor_names(graph))
    for node in graph.nodes:
        if node in dependence.decided and (bounded := op_of(node).bounded):
            writer.origins = node.user_names
            bounded(writer, node)
        else:
            writer.keep(node)
    return _dependence_of(writer.finish())


class _Cutter:
    def __init__(self, dependence: Dependence, node_names: Names, is_outermost: bool) -> None:
        self._dependence, self._graph = dependence, dependence.graph
        self._node_names, self._is_outermost = node_names, is_outermost
        self._fresh = Names(all_tensor_names(self._graph)).fresh
        self._results = [self._behind_copies(spec.name) for spec in self._graph.outputs]
        self._ready: dict[str, int] = defaultdict(int)
        """The first region that can read each tensor."""
        self._levels: dict[Node, int] = {}
        """Each node's region. An If, Loop or Scan runs after its own."""
        self._controls: dict[int, list[Control]] = defaultdict(list)
        self._nodes: list[Node] = []
        self._needed = set(self._results)
        """What the steps that have been made so far read. They are made from the last to the first."""
        self._shape_nodes: dict[str, Node] = {}

    def flow(self) -> Flow:
        for group in self._groups():
            self._place(group)
        steps: list[Region | Control] = []
        for level in range(max(self._ready.values(), default=0), -1, -1):
            for control in reversed(self._controls[level]):
                steps.append(control)
                self._needed.update(control.reads)
            region = self._region(level)
            if region.outputs or (self._is_outermost and level == 0):
                steps.append(region)
                self._needed.update(region.reads)
        return Flow(self._graph, tuple(reversed(steps)), tuple(self._results))

    def _behind_copies(self, name: str) -> str:
        while (writer := self._graph.producers.get(name)) and (writer.op, writer.domain) == ("Identity", ""):
            name = writer.inputs[0]
        return name

    def _groups(self) -> list[Sequence[Node]]:
        """Each node alone, but for those on the paths between sequences and the like, which stay in one segment."""
        graph, nodes = self._graph, live_nodes(self._graph.nodes, self._results)
        ends = [node for node in nodes if has_containers(graph, node)]
        made = [name for node in ends for name in node.outputs if name]
        below = downstream(nodes, made) - {""}
        group = [node for node in live_nodes(nodes, made) if not below.isdisjoint(node.outputs)]
        if not group:
            return [[node] for node in nodes]
        outputs = tuple(name for node in group for name in node.outputs)
        whole = Node("", "", tuple({name: 0 for node in group for name in node.reads if name not in outputs}), outputs)
        given = {*graph.constants, *(spec.name for spec in graph.inputs)}
        order = sort_nodes([whole, *(node for node in nodes if node not in group)], given, ())
        return [group if node is whole else [node] for node in order]

    def _place(self, group: Sequence[Node]) -> None:
        is_alone = len(group) == 1 and not has_containers(self._graph, group[0])
        decides = self._dependence.decided.get(group[0], Decides.NOTHING) if is_alone else Decides.SIZES_BY_RUNNING
        control = self._control(group[0]) if decides is Decides.BODY else None
        reads = control.reads if control else [name for node in group for name in node.reads]
        level = max(map(self._ready.__getitem__, reads), default=0)
        if decides is Decides.SIZES_BY_INPUTS:
            level = max(level, *map(self._first_to_be_given, self._dependence.size_sources(group[0])), 0)
        is_last_in_region = decides in (Decides.BODY, Decides.SIZES_BY_RUNNING)
        for node in group:
            self._ready.update(dict.fromkeys(filter(None, node.outputs), level + is_last_in_region))
            if not is_alone:
                self._dependence.from_data.update(filter(None, node.outputs))
                self._dependence.decided[node] = decides
        if control:
            self._controls[level].append(control)
        else:
            self._nodes += group
            self._levels.update(dict.fromkeys(group, level))

    def _first_to_be_given(self, name: str) -> int:
        """The first region to which a tensor's values can be sizes. An engine's first takes none."""
        writer = self._graph.producers.get(name)
        return self._levels[writer] + 1 if writer in self._levels else max(self._ready[name], self._is_outermost)

    def _control(self, node: Node) -> Control:
        flows, captures = {}, dict[str, None]()
        for key, body in typed_bodies(self._graph, node, self._dependence.types).items():
            own = 0 if node.op == "If" else len(node.inputs)
            body = self._with_weights(body, own)
            named = tuple(replace(each, name=self._node_names.fresh(each.name)) for each in body.nodes)
            flows[key] = _Cutter(_dependence_of(replace(body, nodes=named)), self._node_names, False).flow()
            captures |= dict.fromkeys(spec.name for spec in body.inputs[own:])
        return Control(replace(node, captures=tuple(captures)), flows)

    def _with_weights(self, body: Graph, own: int) -> Graph:
        """A captured tensor that follows from constants, as narrow weights do, is made inside the body."""
        inside = {spec.name for spec in body.inputs[own:] if spec.name not in self._varying}
        nodes = live_nodes(self._graph.nodes, inside)
        if not nodes or not body.tensor_names.isdisjoint({name for node in nodes for name in node.outputs} - inside):
            return body
        inputs = (*body.inputs[:own], *(spec for spec in body.inputs[own:] if spec.name not in inside))
        constants = {**self._graph.constants, **body.constants}
        return without_dead_nodes(replace(body, nodes=nodes + body.nodes, inputs=inputs, constants=constants))

    @cached_property
    def _varying(self) -> set[str]:
        unrepeatable = (name for node in self._graph.nodes if not is_repeatable(node) for name in node.outputs)
        return downstream(self._graph.nodes, (*unrepeatable, *(spec.name for spec in self._graph.inputs)))

    def _region(self, level: int) -> Region:
        producers = self._graph.producers
        shape_nodes = [node for name, node in self._shape_nodes.items() if self._levels[producers[name]] == level]
        own = (node for node in self._nodes if self._levels[node] == level)
        outputs = [name for node in (*own, *shape_nodes) for name in node.outputs if name in self._needed]
        nodes, by_value, as_sizes = self._leading_to(outputs, [*self._nodes, *shape_nodes], level)

        made = {*self._graph.constants, *(name for node in nodes for name in node.outputs)}
        given = [name for name in dict.fromkeys(name for node in nodes for name in node.reads) if name not in made]
        arrays = tuple(name for name in given if name in by_value and name not in as_sizes)
        shapes = {name: self._shape_source(name) for name in given if name not in by_value}
        sizes = tuple(name for name in given if name in as_sizes)
        return Region(self._graph_of(nodes, (*arrays, *shapes, *sizes), outputs), arrays, shapes, sizes)

    def _leading_to(
        self, outputs: Iterable[str], candidates: Sequence[Node], level: int
    ) -> tuple[list[Node], set[str], set[str]]:
        """A region's nodes, the tensors whose values they read, and those of these that they read as sizes."""
        dependence, producers = self._dependence, self._graph.producers
        nodes, by_value, as_sizes = list[Node](), set(outputs), set[str]()
        for node in reversed(candidates):
            if by_value.isdisjoint(node.outputs):
                continue
            makes_sizes = node.outputs[0] in as_sizes and dependence.is_size_arithmetic(node)
            is_repeated = makes_sizes or dependence.from_data.isdisjoint(node.outputs)
            if not is_repeated and self._levels[node] != level:
                continue
            nodes.append(node)
            if op_of(node).reads_only_shapes and (measured := node.inputs[0]) in dependence.from_data:
                if measured in producers and self._levels.get(producers[measured]) == level:
                    by_value.add(measured)
            else:
                by_value.update(node.reads)
            if makes_sizes:
                as_sizes.update(dependence.from_data.intersection(node.reads))
            elif dependence.decided.get(node) is Decides.SIZES_BY_INPUTS:
                as_sizes.update(dependence.size_inputs(node))
        return nodes[::-1], by_value, as_sizes

    def _shape_source(self, name: str) -> str:
        """A tensor that would be stored only to be measured is not."""
        writer = self._graph.producers.get(name)
        if name in self._needed or writer not in self._levels or self._ready[name] > self._levels[writer]:
            return name
        if name not in self._shape_nodes:
            label = self._node_names.fresh(f"{name}/Shape")
            self._shape_nodes[name] = Node("Shape", label, (name,), (self._fresh(f"{name}/shape"),), origins=())
        return self._shape_nodes[name].outputs[0]

    def _graph_of(self, nodes: Sequence[Node], inputs: Iterable[str], outputs: Iterable[str]) -> Graph:
        """The inputs' free dimensions each have a name of their own."""
        containers: Mapping[str, TensorSpec] = {spec.name: spec for spec in self._graph.inputs if spec.onnx_type}
        specs = tuple(containers.get(name) or spec_of(name, self._dependence.types.get(name)) for name in inputs)
        graph = Graph(tuple(nodes), specs, tuple(map(untyped, outputs)), self._graph.constants, self._graph.opsets)
        return without_dead_nodes(graph)
