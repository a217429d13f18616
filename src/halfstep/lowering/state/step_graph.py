"""The graph of a context's call. It takes each group of the state as one block, and appends to caches inside it."""

from dataclasses import replace
from functools import partial, reduce
from itertools import chain

import numpy as np

from halfstep.errors import ModelError
from halfstep.ir.graph import Node, TensorSpec
from halfstep.ir.onnx import bounded
from halfstep.ir.onnx.bodies import all_tensor_names
from halfstep.ir.onnx.proto import free_dimension, untyped
from halfstep.ir.structure import live_nodes, sort_nodes, without_dead_nodes
from halfstep.ir.tensors import onnx_type
from halfstep.ir.writer import GraphWriter
from halfstep.layers.kinds import Network, StatePorts
from halfstep.layers.tensor import I32, I64
from halfstep.lowering.state.appending import Appending, Placement, before_casts
from halfstep.lowering.state.groups import Change, Group, StatePlan
from halfstep.ops.operators import op_of
from halfstep.ops.operators.append import APPEND

_EXTENT_DTYPE = np.dtype(np.float64)
"""No kernel reads it, so an input of this type has only a shape."""


class StepGraph:
    """Its inputs are the plan's, then each group's block, and then for each group of caches one of their shape."""

    def __init__(self, plan: StatePlan) -> None:
        self._plan, graph = plan, plan.graph
        self._writer = writer = GraphWriter(graph, all_tensor_names(graph))
        self._extents: dict[str, str] = {}
        """For each cache, the input that has its shape."""
        self._caches: list[list[str]] = []
        """For each group of them, the results."""
        self._misplacements: dict[Placement, str] = {}
        self.replaced: dict[int, str] = {}
        """The output that is the next block of each group that a call replaces, by the group's number."""
        blocks, extents = [*map(self._block_for, plan.groups)], []
        for number, (group, block) in enumerate(zip(plan.groups, blocks, strict=True)):
            if group.change is Change.APPENDS:
                extents.append(self._append(number, group, block))
                continue
            self._unstack(group, block.name)
            if group.change is Change.REPLACES:
                self.replaced[number] = self._stack(group)
        misplacements = self._misplacements.values()
        self.misplaced = reduce(partial(writer.insert, "Add", "misplaced"), misplacements) if misplacements else None
        """An output that is not zero if the model would have put the new rows anywhere but at the caches' ends."""

        inputs = (*plan.inputs, *blocks, *extents)
        added = (*self.replaced.values(), *filter(None, [self.misplaced]), *chain(*self._caches))
        outputs = (*plan.outputs, *map(untyped, added))
        # Listed first, the new nodes run as early as they can, and the model's own keep their order.
        given = {*writer.constants, *(spec.name for spec in inputs)}
        nodes = sort_nodes([*writer.nodes, *self._remaining_nodes()], given, ())
        self.graph = without_dead_nodes(replace(writer.graph(), nodes=nodes, inputs=inputs, outputs=outputs))

    def with_ports(self, network: Network) -> Network:
        """The caches were outputs only so that each would be written."""
        plan, caches = self._plan, {*chain(*self._caches)}
        for first, *others in ([network.outputs[name].shape for name in names] for names in self._caches):
            if any(shape != first for shape in others):
                raise ModelError(
                    "The model's caches grow at different rates, though their lengths have one name or none. "
                    "Export it with a name for each length."
                )
        blocks = network.inputs[len(plan.inputs) :][: len(plan.groups)]
        axes = (group.length_axis for group in plan.groups if group.change is Change.APPENDS)
        named = plan.tokens.shape if plan.tokens else ()
        ports = StatePorts(
            tuple(block for number, block in enumerate(blocks) if number not in self.replaced),
            tuple(blocks[number] for number in self.replaced),
            tuple(self.replaced.values()),
            tuple(network.outputs[names[0]].shape[axis or 0] for names, axis in zip(self._caches, axes, strict=True)),
            frozenset(
                (position, axis)
                for position, spec in enumerate(self.graph.inputs)
                for axis, size in enumerate(spec.shape or ())
                if size in named
            ),
        )
        outputs = {name: tensor for name, tensor in network.outputs.items() if name not in caches}
        return replace(network, outputs=outputs, state=ports)

    def _block_for(self, group: Group) -> TensorSpec:
        """Only its batch is tied to other inputs by name, as exporters give unlike lengths one name."""
        name, count = self._writer.fresh(f"{group.specs[0].name}/block"), len(group.specs)
        shape = (
            size if isinstance(size, int) or axis == group.batch_axis else free_dimension(name, axis)
            for axis, size in enumerate(group.shape)
        )
        most = group.max_shape if group.change is not Change.APPENDS else None
        return TensorSpec(name, group.dtype, (count, *shape), max_shape=most and (count, *most))

    def _unstack(self, group: Group, block: str) -> None:
        for index, spec in enumerate(group.specs):
            place = self._writer.new_constant(f"{spec.name}/index", index, I64)
            self._cast(self._writer.insert("Gather", f"{spec.name}/held", block, place), spec.dtype, spec.name)

    def _stack(self, group: Group) -> str:
        writer, presents = self._writer, [self._plan.pairs[spec.name] for spec in group.specs]
        first = writer.new_constant("stack/axis", [0], I64)
        pieces = [writer.insert("Unsqueeze", f"{name}/stacked", name, first) for name in presents]
        return writer.insert("Concat", f"{presents[0]}/block", *pieces, axis=0)

    def _append(self, number: int, group: Group, block: TensorSpec) -> TensorSpec:
        writer, plan, name = self._writer, self._plan, self._writer.fresh(f"{group.specs[0].name}/extent")
        sizes = enumerate((block.shape or ())[1:])
        shape = tuple(free_dimension(name, axis) if axis == group.length_axis else size for axis, size in sizes)
        old = writer.insert("Shape", f"{name}/Shape", name)
        masks = [self._size(spec.name, axis) for spec, axis, covered in plan.masks if covered == number]
        self._caches.append([])
        for index, spec in enumerate(group.specs):
            found, self._extents[spec.name] = plan.appendings[spec.name], name
            rows = self._cast(found.rows, group.dtype, writer.fresh(f"{spec.name}/rows"))
            cache = writer.fresh(f"{spec.name}/cache")
            place = {"axis": found.axis, "index": index}
            inputs = block.name, old, rows, *masks
            writer.keep(Node(APPEND, found.node.name, inputs, (cache,), place, bounded.DOMAIN, (), found.node.origins))
            self._cast(cache, found.dtype, found.node.outputs[0])
            self._caches[-1].append(cache)
            if found.placement and found.placement not in self._misplacements:
                self._misplacements[found.placement] = self._misplacement(found, found.placement, name)
        return TensorSpec(name, _EXTENT_DTYPE, shape, max_shape=group.max_shape)

    def _misplacement(self, found: Appending, placement: Placement, extent: str) -> str:
        """1 unless every place is filled, with the old rows in order and then the new."""
        writer, picks = self._writer, placement.picks
        add = partial(self._insert, f"{found.node.name}/check")
        if (maker := self._plan.graph.producers.get(picks)) and maker.op == "Expand":
            picks = maker.inputs[0]
        old, new = self._size(extent, found.axis), self._size(found.rows, found.axis)
        scalar, column, zero, one = (writer.new_constant("check", each, I64) for each in ([], [-1, 1], 0, 1))
        places = add("Reshape", add("Range", zero, add("Reshape", add("Add", old, new), scalar), one), column)
        expected = add("Where", add("Less", places, old), add("Add", places, new), add("Sub", places, old))
        is_wrong = add("Not", add("And", placement.is_filled, add("Equal", picks, expected)))
        return add("ReduceMax", add("Cast", is_wrong, to=onnx_type(I32)), keepdims=0)

    def _remaining_nodes(self) -> list[Node]:
        """The model's own, less those that made the caches. What measured an old cache measures its extent."""
        graph, replaced = self._plan.graph, {each.node for each in self._plan.appendings.values()}
        nodes = [
            node.reading({node.inputs[0]: self._extents[cache]})
            if op_of(node).reads_only_shapes and (cache := before_casts(graph, node.inputs[0])) in self._extents
            else node
            for node in graph.nodes
            if node not in replaced
        ]
        wanted = (*(name for node in self._writer.nodes for name in node.reads), *(s.name for s in self._plan.outputs))
        return [*live_nodes(nodes, wanted)]

    def _size(self, tensor: str, axis: int) -> str:
        return self._writer.insert("Shape", f"{tensor}/size", tensor, start=axis, end=axis + 1)

    def _insert(self, hint: str, op: str, *inputs: str, **attributes: int) -> str:
        return self._writer.insert(op, hint, *inputs, **attributes)

    def _cast(self, tensor: str, dtype: np.dtype, result: str) -> str:
        name = self._writer.fresh_node_name(f"{result}/Cast")
        self._writer.keep(Node("Cast", name, (tensor,), (result,), {"to": onnx_type(dtype)}, origins=()))
        return result
