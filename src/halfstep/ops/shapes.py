"""Shapes, and the values that follow from them, by one forward walk."""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from halfstep.errors import DataError, ModelError, UsageError
from halfstep.ir.feeds import check_shape, format_shape
from halfstep.ir.graph import Graph, Node, Shape, TensorSpec
from halfstep.ir.limits import check_tensor_size
from halfstep.ir.onnx.nodes import describe
from halfstep.ir.onnx.proto import with_dimensions_untied
from halfstep.ir.quantization import DEQUANTIZE
from halfstep.ir.sizes.arithmetic import is_fixed
from halfstep.ir.sizes.terms import hint_of
from halfstep.ir.state import cache_masks, state_pairs, token_inputs
from halfstep.ir.structure import live_nodes
from halfstep.ops.evaluate import evaluate, is_repeatable, output_types
from halfstep.ops.operators import op_of
from halfstep.ops.symbolic import SymbolicWalk
from halfstep.ops.types import (
    Inferred,
    InvalidNodeError,
    MisfitError,
    PartialShape,
    PartialType,
    TensorType,
    Types,
    is_static,
)

_SMALL_WEIGHT_ELEMENTS = 1024
# A larger result is left for run time, unless it is no larger than what it is made from.
_MAX_VALUE_BYTES = 1 << 29
_SHAPE_VALUE_BYTES = 1 << 10
_DEFAULT_SIZES = (1, 64, 256, 1024)
_MOST_LISTED = 8
_IMAGE_CHANNELS = (1, 2, 3, 4)


class InputShapesError(DataError):
    problem: str
    """Which node fails, and how."""


def infer(graph: Graph, shapes: Mapping[str, Shape], unfolded: Container[Node] = ()) -> Inferred:
    """An input that `shapes` leaves out has its declared shape, as far as that is fixed. `unfolded` get no values."""
    hints = {name: tuple(map(hint_of, shape)) for name, shape in shapes.items()}
    walk = _walk_whole(graph, hints, unfolded)
    inferred = _checked(walk.types, walk.values, {})
    if all(is_fixed(*shape) for shape in shapes.values()):
        return inferred
    symbolic = SymbolicWalk(graph, shapes, walk.types, walk.values)
    return _checked(symbolic.types, symbolic.values, symbolic.size_values)


def _walk_whole(graph: Graph, shapes: Mapping[str, Shape], unfolded: Container[Node]) -> "Walk":
    walk = Walk(graph, shapes)
    for node in graph.nodes:
        try:
            walk.visit(node, None if node in unfolded else _MAX_VALUE_BYTES)
        except MisfitError as error:
            listed = [f"{name} {format_shape(shape)}" for name, shape in shapes.items()]
            given = ", ".join(listed[:_MOST_LISTED] + ["..."] * (len(listed) > _MOST_LISTED))
            reads = ", ".join(format_shape(walk.shape(name) or ()) for name in node.inputs if name)
            why = str(error).rstrip(".")
            if _fails_for_any_sizes(graph, node):
                raise ModelError(
                    f"Node {describe(node)} is not valid: it gets {reads}, and fails: {why}. Export the model again."
                ) from error
            if clash := _clash_at(graph, shapes, node):
                raise DataError(f"{clash} The model needs them equal, for node {describe(node)}.") from error
            problem = f"node {describe(node)} gets {reads}, and fails: {why}"
            misfit = InputShapesError(
                f"The input shapes ({given}) do not fit the model: {problem}. "
                "Give shapes that the model was exported for, in the data or with --shapes."
            )
            misfit.problem = problem
            raise misfit from error
        except InvalidNodeError as error:
            raise ModelError(f"Node {describe(node)} is not valid: {error}. Export the model again.") from error
    return walk


def _checked(
    known: dict[str, PartialType], values: dict[str, np.ndarray], size_values: dict[str, np.ndarray]
) -> Inferred:
    distinct = {each: name for name, each in reversed(known.items())}
    static = {each: found for each in distinct if (found := _static(each))}
    for each, (dtype, shape) in static.items():
        check_tensor_size(distinct[each], dtype, shape, DataError)
    types = {name: found for name, each in known.items() if (found := static.get(each))}
    return Inferred(types, values, {name: each.dtype for name, each in known.items()}, size_values)


def _fails_for_any_sizes(graph: Graph, culprit: Node) -> bool:
    walk = Walk(graph, {})
    for node in graph.nodes[: graph.nodes.index(culprit)]:
        walk.visit_if_valid(node)
    try:
        walk.visit(culprit, _MAX_VALUE_BYTES)
    except (MisfitError, InvalidNodeError):
        return True
    return False


def check_namesakes(graph: Graph, shapes: Mapping[str, Shape]) -> None:
    """Refuse unequal sizes of dimensions that share a name, if a node cannot take them."""
    if any(len(sizes) > 1 for sizes in _named_sizes(graph, shapes).values()):
        infer(graph, shapes)


def _named_sizes(graph: Graph, shapes: Mapping[str, Shape]) -> dict[str, dict[int, str]]:
    """The sizes that each free dimension has, each with the first input that has it."""
    named: dict[str, dict[int, str]] = {}
    for spec in graph.inputs:
        for dimension, size in zip(spec.shape or (), shapes.get(spec.name, ()), strict=False):
            if isinstance(dimension, str):
                named.setdefault(dimension, {}).setdefault(size, spec.name)
    return named


def _clash_at(graph: Graph, shapes: Mapping[str, Shape], culprit: Node) -> str | None:
    """Names a dimension with two sizes, if the node would run with only the first."""
    part, declared = _leading_to(graph, culprit), {spec.name: spec.shape or () for spec in graph.inputs}
    for dimension, sizes in _named_sizes(graph, shapes).items():
        if len(sizes) > 1:
            (size, owner), (other_size, other), *_ = sizes.items()
            tied = {
                name: tuple(
                    size if each == dimension else old for each, old in zip(declared[name], shape, strict=False)
                )
                for name, shape in shapes.items()
                if dimension in declared.get(name, ())
            }
            if _fits(part, {**shapes, **tied}):
                return f"Dimension {dimension!r} is {size} in input {owner!r} but {other_size} in input {other!r}."
    return None


def _leading_to(graph: Graph, node: Node) -> Graph:
    return replace(graph, nodes=live_nodes(graph.nodes, set(filter(None, node.outputs))))


def declared_shapes(graph: Graph) -> dict[str, PartialShape | None]:
    """What holds of each tensor's shape whatever sizes the free dimensions take."""
    return {name: known.shape for name, known in declared_types(graph).items()}


def declared_types(graph: Graph) -> dict[str, PartialType]:
    walk = Walk(graph, {})
    for node in graph.nodes:
        walk.visit_if_valid(node)
    return walk.types


def check_shapes(graph: Graph, shapes: Mapping[str, Shape]) -> None:
    """Refuse unknown names, wrong ranks, changes to a fixed size and sizes out of range."""
    specs = {spec.name: spec for spec in graph.inputs}
    for name, shape in shapes.items():
        if name not in specs:
            raise DataError(f"The model has no input named {name!r}. Its inputs are: {', '.join(map(repr, specs))}.")
        check_shape(specs[name], shape)


def check_tunable(option: str, graph: Graph, shapes: Mapping[str, Shape]) -> None:
    """An input may be empty, as a decoder's cache is at its first step, but some input must hold data."""
    if shapes and all(0 in shapes.get(spec.name, ()) for spec in graph.inputs):
        raise UsageError(
            f"{option} leaves every input empty, so there is nothing to time. Give one sizes of 1 or more."
        )


def default_shapes(graph: Graph, given: Mapping[str, Sequence[int]] | None = None) -> dict[str, Shape]:
    """A free dimension is as given, or as its namesake, or the least allowed. An unknown rank is left out.

    Where the model cannot take that, as a CNN cannot take one pixel, the free dimensions after the first grow, and
    those that the weights fix take their one size.
    """
    chosen = {name: tuple(map(int, shape)) for name, shape in (given or {}).items()}
    check_shapes(graph, chosen)
    check_namesakes(graph, chosen)
    tried = [_filled_in(graph, chosen, _DEFAULT_SIZES[0])]
    open_shapes = (spec.shape or () for spec in graph.inputs if spec.name not in chosen)
    if all(isinstance(size, int) for shape in open_shapes for size in shape) or _fits(graph, tried[0]):
        return tried[0]
    for reading in readings_of_inputs(graph):
        for size in _DEFAULT_SIZES:
            if (shapes := _filled_in(reading, chosen, size)) not in tried:
                if _fits(graph, shapes):
                    return shapes
                tried.append(shapes)
    return tried[0]


def larger_default_shapes(graph: Graph, given: Mapping[str, Shape]) -> Iterator[dict[str, Shape]]:
    """For a model that has bodies, which inference does not enter, and that may not take the default."""
    tried = [default_shapes(graph, given)]
    for size in _DEFAULT_SIZES:
        if (shapes := _filled_in(graph, given, size)) not in tried and _fits(graph, shapes):
            tried.append(shapes)
            yield shapes


def readings_of_inputs(graph: Graph) -> Iterator[Graph]:
    """For guessing sizes: the graph, then with the sizes that its weights fix, and then with no shared names too."""
    yield graph
    yield (fixed := with_required_sizes(graph))
    yield with_dimensions_untied(fixed)


def with_required_sizes(graph: Graph) -> Graph:
    """An input's free axis becomes fixed if a node takes only one size there, as a convolution's weights do."""
    for size in _DEFAULT_SIZES:
        while misfit := _first_misfit(graph, _filled_in(graph, {}, size)):
            if (narrowed := _narrowed_input(graph, *misfit)) is None:
                break
            graph = _with_input(graph, narrowed)
        else:
            break
    return graph


def _narrowed_input(graph: Graph, culprit: Node, walk: "Walk") -> TensorSpec | None:
    """The size is sought among those of the node's operands, while the other free axes stay unknown."""
    part, groups = _leading_to(graph, culprit), culprit.attributes.get("group", 1)
    sizes = {
        size * factor for name in culprit.reads for size in walk.shape(name) or () if size for factor in (1, groups)
    }
    for spec in graph.inputs:
        shape = spec.shape if spec.shape and spec.name in part.consumers else ()
        for axis in (axis for axis, dimension in enumerate(shape) if isinstance(dimension, str)):
            for size in sorted(sizes.union(_IMAGE_CHANNELS), reverse=True):
                fixed, doubled = (replace(spec, shape=(*shape[:axis], n, *shape[axis + 1 :])) for n in (size, 2 * size))
                if _fits(_with_input(part, fixed), {}):
                    if not _fits(_with_input(part, doubled), {}):
                        return fixed
                    break
    return None


def needs_equal(graph: Graph, *axes: tuple[TensorSpec, int]) -> bool:
    """Whether a node is seen to take only equal sizes on these free axes of two inputs, whatever the others are."""

    def fits(*sizes: int) -> bool:
        sized = graph
        for (spec, axis), size in zip(axes, sizes, strict=True):
            shape = spec.shape or ()
            sized = _with_input(sized, replace(spec, shape=(*shape[:axis], size, *shape[axis + 1 :])))
        return _fits(sized, {})

    return not fits(3, 5) and fits(3, 3) and fits(5, 5)


def _with_input(graph: Graph, changed: TensorSpec) -> Graph:
    return replace(graph, inputs=tuple(changed if spec.name == changed.name else spec for spec in graph.inputs))


def _filled_in(graph: Graph, chosen: Mapping[str, Shape], size: int) -> dict[str, Shape]:
    """Dimensions that share a name are equal, as far as each input's own range allows."""
    leading = {spec.shape[0] for spec in graph.inputs if spec.shape}
    free: dict[int | str, int] = {
        dimension: 1 if dimension in leading else size for spec in graph.inputs for dimension in spec.shape or ()
    }
    for spec in graph.inputs:
        for dimension, high in zip(spec.shape or (), spec.max_shape or (), strict=False):
            free[dimension] = max(min(free[dimension], high), 1)
        for dimension, low in zip(spec.shape or (), spec.min_shape or (), strict=False):
            free[dimension] = max(free[dimension], low)
    for dimension, sizes in (named := _named_sizes(graph, chosen)).items():
        free[dimension] = next(iter(sizes))
    free |= _cache_lengths(graph, free, named)
    return {
        spec.name: chosen.get(spec.name)
        or _within_range(spec, tuple(each if isinstance(each, int) else free[each] for each in spec.shape or ()))
        for spec in graph.inputs
        if spec.name in chosen or spec.shape is not None
    }


def _cache_lengths(graph: Graph, free: Mapping[int | str, int], named: Container[int | str]) -> dict[int | str, int]:
    """A decoder's mask is as long as its cache and its new tokens. One of the two follows the other."""
    pairs, lengths = state_pairs(graph), dict[int | str, int]()
    tokens = next(token_inputs(spec for spec in graph.inputs if spec.name not in pairs), None)
    for count in (tokens.shape or ())[1:2] if tokens else ():
        new = count if isinstance(count, int) else free[count]
        for mask in cache_masks(graph):
            total, old = (mask.spec.shape or ())[mask.axis], (mask.cache.shape or ())[mask.cache_axis]
            if total not in named:
                lengths.setdefault(total, free[old] + new)
            elif old not in named:
                lengths[old] = max(free[total] - new, 0)
    return lengths


def _within_range(spec: TensorSpec, shape: Shape) -> Shape:
    for nearest, limit in ((max, spec.min_shape), (min, spec.max_shape)):
        if limit and len(limit) == len(shape):
            shape = tuple(map(nearest, shape, limit))
    return shape


def _fits(graph: Graph, shapes: Mapping[str, Shape]) -> bool:
    return _first_misfit(graph, shapes) is None


def _first_misfit(graph: Graph, shapes: Mapping[str, Shape]) -> "tuple[Node, Walk] | None":
    walk = Walk(graph, shapes)
    for node in graph.nodes:
        try:
            walk.visit(node, _SHAPE_VALUE_BYTES)
        except (MisfitError, InvalidNodeError):
            return node, walk
    return None


class Walk:
    """What is known of each tensor, as the nodes are visited in order."""

    def __init__(self, graph: Graph, shapes: Mapping[str, Shape]) -> None:
        self.opsets = graph.opsets
        self.values: dict[str, np.ndarray] = {}
        self.types: dict[str, PartialType] = {}
        for name, value in graph.constants.items():
            self.set_value(name, value)
        for spec in graph.inputs:
            if spec.name in shapes and spec.onnx_type is None:
                self.types[spec.name] = PartialType(spec.dtype, tuple(map(int, shapes[spec.name])))
            elif spec.onnx_type is None:
                shape = tuple(size if isinstance(size, int) else None for size in spec.shape or ())
                self.types[spec.name] = PartialType(spec.dtype, None if spec.shape is None else shape)

    def shape(self, name: str) -> tuple[int | None, ...] | None:
        return self.types[name].shape if name in self.types else None

    def set_value(self, name: str, value: np.ndarray) -> None:
        self.values[name] = value
        self.types[name] = PartialType(value.dtype, value.shape)

    def visit(self, node: Node, max_bytes: int | None) -> None:
        """Find the outputs' types, and their values if they take at most `max_bytes` more than the inputs."""
        results = self._from_shape(node) if op_of(node).reads_only_shapes or node.op == "Constant" else None
        if results is None:
            values = list(map(self.values.get, node.inputs))
            types = output_types(node, list(map(self.types.get, node.inputs)), values, self.opsets)
            for name, found in zip(node.outputs, types, strict=True):
                if name and found:
                    self.types[name] = found
            if check := op_of(node).check_indices:
                check(node, list(map(self.shape, node.inputs)), values)
            is_known = all(map(self.values.__contains__, node.reads))
            if is_known and max_bytes is not None and self._is_worth_evaluating(node, types, max_bytes):
                try:
                    results = evaluate(node, values, self.opsets)
                except IndexError as error:
                    raise MisfitError(str(error)) from error
        for name, value in zip(node.outputs, results or (), strict=False):
            if name:
                self.set_value(name, value)

    def visit_whole(self, node: Node) -> None:
        self.visit(node, _MAX_VALUE_BYTES)

    def visit_if_valid(self, node: Node) -> None:
        """Only values small enough to be shapes are found."""
        with suppress(MisfitError, InvalidNodeError):
            self.visit(node, _SHAPE_VALUE_BYTES)

    def _from_shape(self, node: Node) -> list[np.ndarray] | None:
        if node.domain:
            return None
        if node.op == "Constant":
            return evaluate(node, (), self.opsets)
        if not node.inputs or (shape := self.shape(node.inputs[0])) is None:
            return None
        sizes = shape[node.attributes.get("start", 0) : node.attributes.get("end")]
        if not is_static(sizes):
            return None
        return [np.array(sizes if node.op == "Shape" else math.prod(sizes), np.int64)]

    def _is_worth_evaluating(self, node: Node, types: Types, max_bytes: int) -> bool:
        results = [found for name, found in zip(node.outputs, types, strict=True) if name]
        if not is_repeatable(node) or not node.reads or not results or None in results:
            return False
        known = list(filter(None, results))
        first = self.values[node.reads[0]]
        if widens(node, first.dtype, known[0].dtype) and first.ndim > 1 and first.size > _SMALL_WEIGHT_ELEMENTS:
            return False
        static = list(filter(None, map(_static, known)))
        if len(static) < len(known):
            return op_of(node).folds_unsized
        size = sum(math.prod(found.shape) * found.dtype.itemsize for found in static)
        return size <= max_bytes or size <= max_bytes + sum(self.values[name].nbytes for name in node.reads)


def widens(node: Node, source: np.dtype, result: np.dtype) -> bool:
    """Whether the node turns narrow numbers into the floats that they stand for."""
    if node.op != "Cast":
        return node.op == DEQUANTIZE
    return (
        source.kind != "b"
        and source.itemsize <= 2
        and result.itemsize > source.itemsize
        and "float" in result.type.__name__
    )


def _static(known: PartialType) -> TensorType | None:
    return TensorType(known.dtype, known.shape) if is_static(known.shape) else None
