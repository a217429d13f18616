"""Shapes as terms in the inputs' free dimensions. A walk at the hints comes first, and this one must agree with it."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from halfstep.ir.graph import OPSET, Graph, Node, Shape, TensorSpec
from halfstep.ir.sizes.arithmetic import guard, is_fixed
from halfstep.ir.sizes.solving import Solver
from halfstep.ir.sizes.terms import Table, Term, Trace, dimension, hint_of, same
from halfstep.ops.evaluate import output_types
from halfstep.ops.operators import op_of
from halfstep.ops.size_values import listed, size_values
from halfstep.ops.types import InvalidNodeError, MisfitError, PartialType, Sizing, Types, UnknownValueError, is_static

_LARGEST_SIZE = 2**31 - 1


def free_shapes(graph: Graph, shapes: Mapping[str, Shape], trace: Trace) -> dict[str, Shape]:
    """The shapes with a term for each free dimension. Namesakes that are equal here are taken to stay so."""
    keys = {(position, axis): key for key, position, axis in free_axes(graph)}
    named: dict[tuple[Hashable, int], int] = {}
    freed = {}
    for position, spec in enumerate(graph.inputs):
        if (shape := shapes.get(spec.name)) is None:
            continue
        sizes = list(shape)
        for axis, name in enumerate(spec.shape or [f"{spec.name}:{axis}" for axis in range(len(shape))]):
            if isinstance(name, str):
                sizes[axis] = size = dimension(trace, position, axis, shape[axis])
                low, high = _range_of(graph, spec, axis, shape[axis])
                namesake = named.setdefault((keys.get((position, axis), name), shape[axis]), size)
                for holds in (size >= low, size <= high, size == namesake):
                    guard(holds)
        freed[spec.name] = tuple(sizes)
    return freed


def free_axes(graph: Graph) -> Iterator[tuple[Hashable, int, int]]:
    """A key that namesakes share unless their limits differ, the input's position, and the axis."""
    first: dict[tuple[str, int], int] = {}
    for position, spec in enumerate(graph.inputs):
        for axis, name in enumerate(spec.shape or ()):
            if isinstance(name, str):
                limits = enumerate((spec.min_shape, spec.max_shape))
                own = [(end, limit[axis]) for end, limit in limits if limit]
                differing = [(end, size) for end, size in own if first.setdefault((name, end), size) != size]
                yield (name, *differing), position, axis


def may_be_empty(graph: Graph, spec: TensorSpec) -> bool:
    """Whether one program can serve an input when it is empty and when it is not, as it can a decoder's cache."""
    readers = graph.consumers.get(spec.name, ())
    return all(op_of(node).reads_only_shapes or (node.op, node.domain) == ("Concat", "") for node in readers)


def _range_of(graph: Graph, spec: TensorSpec, axis: int, size: int) -> tuple[int, int]:
    low = 0 if may_be_empty(graph, spec) else 1
    if size < low:
        return 0, 0
    least, most = (limit[axis] if limit and axis < len(limit) else None for limit in (spec.min_shape, spec.max_shape))
    return max(low, least or 0), max(size, _LARGEST_SIZE) if most is None else most


class SymbolicWalk:
    """It starts from what holds at the hints, and corrects whatever depends on a free dimension."""

    def __init__(
        self, graph: Graph, shapes: Mapping[str, Shape], types: Mapping[str, PartialType], values: Mapping[str, Any]
    ) -> None:
        self.types, self.values = dict(types), dict(values)
        self.size_values: dict[str, Any] = {}
        """Arrays of terms, and tables."""
        self._opsets, self._hinted_values = graph.opsets, values
        self._is_current = graph.opsets.get("", OPSET) >= OPSET
        """The rules know no older form of an operator, which a model keeps if it could not be raised."""
        self._dimensions: list[Any] = [size for shape in shapes.values() for size in shape if isinstance(size, Term)]
        self._solver = Solver(self._dimensions[0].trace)
        self._varying = {name for name, shape in shapes.items() if not is_fixed(*shape)}
        self._lost: set[str] = set()
        """The tensors of which the hints tell more than the terms do."""
        self._remembered: dict[Hashable, Types] = {}
        self.types |= {name: types[name]._replace(shape=shapes[name]) for name in self._varying}
        for node in graph.nodes:
            if not self._varying.isdisjoint(node.reads):
                self._simplify(node.reads)
                self._visit(node)
        self._simplify(sorted(self._varying))

    def _simplify(self, names: Sequence[str]) -> None:
        self._solver.solve()
        simplified = self._solver.simplified
        for name in filter(self._varying.__contains__, names):
            if (known := self.types.get(name)) and known.shape:
                self.types[name] = known._replace(shape=tuple(map(simplified, known.shape)))
            if (value := self.size_values.pop(name, None)) is not None:
                is_table = isinstance(value, Table)
                self._set(name, simplified(value) if is_table else listed([*map(simplified, value.flat)], value.shape))

    def _visit(self, node: Node) -> None:
        made = [name for name in node.outputs if name in self.types]
        hinted = [self.types[name].shape for name in made]
        shapes = self._shapes(node, made) if made else []
        if check := op_of(node).check_indices:
            given = (self.types.get(name) for name in node.inputs)
            check(node, [each and each.shape for each in given], [*map(self.values.get, node.inputs)])
        if any(is_static(old) and not is_static(new) for old, new in zip(hinted, shapes, strict=True)):
            self._pin(node)
            shapes = hinted
        for name, old, new in zip(made, hinted, shapes, strict=True):
            shape = new and tuple(size if size is None else _on_its_side_of_zero(size) for size in new)
            self.types[name] = self.types[name]._replace(shape=shape)
            if not same(shape, old):
                self._varying.add(name)
            if not same(shape and tuple(map(hint_of, shape)), old):
                self._lost.add(name)
        if folded := [name for name in made if name in self._hinted_values]:
            results = self._values(node, folded) or [None] * len(folded)
            for name, result in zip(folded, results, strict=True):
                self._varying.add(name)
                self._set(name, result if result is not None and self._agrees(name, result) else None)

    def _shapes(self, node: Node, made: list[str]) -> list[Any]:
        """None for one that cannot be told, or that does not agree with its hint."""
        op, types = op_of(node), [self.types.get(name) for name in node.inputs]
        known = [each for name, each in zip(node.inputs, types, strict=True) if name]
        hinted = [self.types[name].shape for name in made]
        found: dict[str, Any] = {}
        with suppress(UnknownValueError, MisfitError, InvalidNodeError):
            if op.reads_only_shapes:
                found = dict(zip(made, hinted, strict=True))
            elif (
                op.size_rule
                and self._is_current
                and all(map(is_static, (*(each and each.shape for each in known), *hinted)))
            ):
                values = [self.size_values.get(name, self.values.get(name)) for name in node.inputs]
                shapes = op.size_rule(Sizing(node, [each and each.shape for each in types], values))
                found = dict(zip(node.outputs, shapes if isinstance(shapes, list) else [shapes], strict=False))
            else:
                values = list(map(self.values.get, node.inputs))
                results = output_types(node, types, values, self._opsets, self._remembered)
                found = {name: each and each.shape for name, each in zip(node.outputs, results, strict=True)}
        return [_if_it_agrees(found.get(name), old) for name, old in zip(made, hinted, strict=True)]

    def _values(self, node: Node, names: list[str]) -> list[Any] | None:
        shapes: list[Any] = [self.types[name].shape for name in names]
        if op_of(node).reads_only_shapes:
            whole = self.types[node.inputs[0]].shape
            sizes = whole and whole[node.attributes.get("start", 0) : node.attributes.get("end")]
            if not is_static(sizes):
                return None
            return [listed(sizes if node.op == "Shape" else [math.prod(sizes)], shapes[0])]
        operands = [self.size_values.get(name, self.values.get(name)) for name in node.inputs]
        is_unknown = any(name and each is None for name, each in zip(node.inputs, operands, strict=True))
        if is_unknown or len(names) < len(node.outputs):
            return None
        if all(name in self.values for name in node.reads):
            return [self._hinted_values[name] for name in names]
        if all(is_fixed(*shape) and 0 in shape for shape in shapes):
            return [self._hinted_values[name] for name in names]
        if not self._is_current or any(same(math.prod(shape), 0) for shape in shapes):
            return None
        return size_values(node, operands, self.types[names[0]].dtype, shapes)

    def _agrees(self, name: str, value: Any) -> bool:
        hinted = self._hinted_values[name]
        if isinstance(value, Table):
            return np.array_equal(value.hint, hinted)
        return value is hinted or [*map(hint_of, value.flat)] == hinted.ravel().tolist()

    def _set(self, name: str, value: Any) -> None:
        """None is for a value that layers are left to compute."""
        self.values.pop(name, None)
        if value is None:
            self._lost.add(name)
        elif isinstance(value, Table) or (value.dtype == object and not is_fixed(*value.flat)):
            self.size_values[name] = value
        else:
            self.values[name] = self._hinted_values[name]
            self._varying.discard(name)

    def _pin(self, node: Node) -> None:
        """Hold the program to the sizes that a node with no rule has here."""
        terms: list[Any] = [size for name in node.reads if name in self.types for size in self.types[name].shape or ()]
        for value in (self.size_values[name] for name in node.reads if name in self.size_values):
            terms += [value] if isinstance(value, Table) else value.flat
        for term in terms if self._lost.isdisjoint(node.reads) else self._dimensions:
            if isinstance(term, Term):
                term.pinned()


def _on_its_side_of_zero(size: int) -> int:
    """An empty tensor is lowered in its own way, and a negative size is refused."""
    if size > 0:
        return size
    guard(size == 0)
    return 0


def _if_it_agrees(shape: Any, hinted: Any) -> Any:
    if shape is None or hinted is None or len(shape) != len(hinted):
        return None
    return tuple(size if hint_of(size) == hint else None for size, hint in zip(shape, hinted, strict=True))
