"""Runs a graph in ONNX Runtime one node at a time, and answers for the nodes that cannot take their empty tensors."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from onnx import helper

from halfstep.errors import DataError, HalfstepError, ModelError
from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Graph, Node, TensorSpec
from halfstep.ir.onnx.nodes import describe
from halfstep.ir.onnx.proto import body_graph, untyped
from halfstep.ir.tensors import numpy_type, onnx_type
from halfstep.ops.evaluate import output_types
from halfstep.ops.onnxruntime.bare_session import BareSession
from halfstep.ops.onnxruntime.guards import guarded, is_tripped
from halfstep.ops.onnxruntime.known_faults import is_empty, is_fatal
from halfstep.ops.plugins.calls import PluginCaller
from halfstep.ops.plugins.plugin import plugin_of
from halfstep.ops.types import InvalidNodeError, MisfitError, PartialType

_SCAN_OPSET = 9  # Before it, a Scan has a batch axis of its own.

Value = np.ndarray | list[np.ndarray] | dict[int | str, object] | None
"""A tensor, a sequence, a map, or an absent optional."""
Inputs = Sequence[Any]
"""Arrays, with None for an absent one."""
Watcher = Callable[[str, Any], None]
"""It is shown each input and result, and those of a body in every step."""

_KEEP_SHAPE = ("Inverse", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization")


class _Cache(NamedTuple):
    sessions: dict[tuple[Node, tuple[TensorSpec, ...]], BareSession]
    bodies: dict[tuple[Node, str], Graph]


class Stepwise:
    """Each node's session is made when it is first needed."""

    def __init__(self, graph: Graph, optimize: bool) -> None:
        self._graph, self._optimize = graph, optimize
        self._cache = _Cache({}, {})

    def run(
        self, given: Mapping[str, Value], failure: DataError | None = None, watch: Watcher | None = None
    ) -> list[Value]:
        """`failure` is how the whole graph failed on these inputs. It stands, unless an empty tensor explains it."""
        cache = _Cache(dict(self._cache.sessions), dict(self._cache.bodies))
        run = _Run(self._graph.opsets, self._optimize, cache, watch or (lambda name, value: None))
        values = {name: np.asarray(value) if isinstance(value, np.generic) else value for name, value in given.items()}
        try:
            results = run.graph(self._graph, values, {})
        except HalfstepError:
            if failure is None or run.met_empty or is_tripped(failure):
                raise
            raise failure from failure.__cause__
        if failure and not run.met_empty:
            raise failure
        self._cache = cache
        return [deepcopy(result) for result in results]  # A body may hand an input or a constant on as it is.


class _Run:
    def __init__(self, opsets: Mapping[str, int], optimize: bool, cache: _Cache, watch: Watcher) -> None:
        self._opsets, self._optimize, self._watch = opsets, optimize, watch
        self._sessions, self._bodies = cache
        self.met_empty = False

    def graph(self, graph: Graph, given: Mapping[str, Value], outer_constants: Mapping[str, np.ndarray]) -> list[Value]:
        constants = {**outer_constants, **graph.constants}
        values = {**constants, **given}
        outputs = [spec.name for spec in graph.outputs]
        for spec in graph.inputs:
            self._watch(spec.name, values[spec.name])
        for node in graph.nodes:
            for name, result in zip(node.outputs, self._node(node, values, constants), strict=False):
                if name:
                    values[name] = result
                    self._watch(name, result)
            for name in set(node.reads).difference(outputs):
                if graph.consumers[name][-1] is node:
                    del values[name]
        return [values[name] for name in outputs]

    def _node(self, node: Node, values: Mapping[str, Value], constants: Mapping[str, np.ndarray]) -> list[Value]:
        inputs = [values[name] if name else None for name in node.inputs]
        if plugin_of(node):
            present = iter(PluginCaller(node)([values[name] for name in node.reads]))
            return [next(present) if name else None for name in node.outputs]
        has_empty = any(map(is_empty, inputs))
        self.met_empty |= has_empty
        reads = {name: values[name] for name in node.reads}
        fixed = {name: value for name, value in reads.items() if name in constants and constants[name] is value}
        try:
            if not node.domain and node.op == "If":
                return self._body(
                    node, "then_branch" if np.asarray(inputs[0]).item() else "else_branch", [], reads, fixed
                )
            if not node.domain and node.op == "Loop":
                return self._loop(node, inputs, reads, fixed)
            if not node.domain and node.op == "Scan" and self._opsets[""] >= _SCAN_OPSET:
                return self._scan(node, inputs, reads, fixed)
        except (ValueError, IndexError) as error:
            raise DataError(f"Node {describe(node)} cannot run on these inputs: {error}.") from error
        if not has_empty:
            return self._in_onnxruntime(node, reads, fixed)
        if not is_fatal(node, inputs):
            with suppress(DataError, ModelError):
                return self._in_onnxruntime(node, reads, fixed)
        if (results := _results_on_empty(node, inputs, self._opsets)) is None:
            raise _refusal(node, inputs)
        return list(results)

    def _in_onnxruntime(self, node: Node, reads: Mapping[str, Value], fixed: Mapping[str, np.ndarray]) -> list[Value]:
        feed = {name: value for name, value in reads.items() if name not in fixed}
        element = next((value.dtype for value in reads.values() if isinstance(value, np.ndarray)), np.dtype("f"))
        specs = tuple(spec_of(name, value, element) for name, value in feed.items())
        outputs = list(filter(None, node.outputs))
        if (node, specs) not in self._sessions:
            alone, _ = guarded(Graph((node,), specs, tuple(map(untyped, outputs)), fixed, self._opsets))
            self._sessions[node, specs] = BareSession(alone, optimize=self._optimize)
        try:
            results = dict(zip(outputs, self._sessions[node, specs].run(feed), strict=True))
        except DataError as error:
            if is_tripped(error):
                raise DataError(f"A node within {describe(node)} cannot take the empty tensor that it gets.") from error
            raise
        return [results.get(name) for name in node.outputs]

    def _body(
        self, node: Node, key: str, inputs: Sequence[Value], reads: Mapping[str, Value], fixed: Mapping[str, np.ndarray]
    ) -> list[Value]:
        if (node, key) not in self._bodies:
            self._bodies[node, key] = body_graph(node, node.attributes[key], self._opsets)
        body = self._bodies[node, key]
        captured = {name: reads[name] for name in node.captures if name not in body.constants}
        return self.graph(body, captured | dict(zip((spec.name for spec in body.inputs), inputs, strict=True)), fixed)

    def _loop(
        self, node: Node, inputs: Sequence[Value], reads: Mapping[str, Value], fixed: Mapping[str, np.ndarray]
    ) -> list[Value]:
        limit, condition, *states = inputs
        condition, steps = np.array(True) if condition is None else condition, []
        for index in count() if limit is None else range(np.asarray(limit).item()):
            if not np.asarray(condition).item():
                break
            condition, *results = self._body(
                node, "body", [np.array(index, np.int64), condition, *states], reads, fixed
            )
            states = results[: len(states)]
            steps.append(results[len(states) :])
        return [*states, *self._stacked(node, steps, 1 + len(states))]

    def _scan(
        self, node: Node, inputs: Sequence[Value], reads: Mapping[str, Value], fixed: Mapping[str, np.ndarray]
    ) -> list[Value]:
        def setting(key: str, at: int) -> int:
            return int(node.attributes[key][at]) if node.attributes.get(key) else 0

        def directed(sequence: np.ndarray, key: str, at: int) -> np.ndarray:
            return sequence[::-1] if setting(key, at) else sequence

        states, steps = list(inputs[: len(inputs) - node.attributes["num_scan_inputs"]]), []
        sequences = [
            directed(np.moveaxis(np.asarray(value), setting("scan_input_axes", at), 0), "scan_input_directions", at)
            for at, value in enumerate(inputs[len(states) :])
        ]
        for items in zip(*sequences, strict=True):
            results = self._body(node, "body", [*states, *(np.array(item, order="C") for item in items)], reads, fixed)
            states = results[: len(states)]
            steps.append(results[len(states) :])
        scanned = [
            np.moveaxis(directed(stack, "scan_output_directions", at), 0, setting("scan_output_axes", at)).copy()
            for at, stack in enumerate(self._stacked(node, steps, len(states)))
        ]
        return [*states, *scanned]

    def _stacked(self, node: Node, steps: Sequence[Sequence[Value]], first: int) -> list[np.ndarray]:
        """The body's outputs from `first` on. After no steps, they are as it declares them, with 0 for a free size."""
        if steps:
            return [np.stack(each) for each in zip(*steps, strict=True)]
        declared = (value.type.tensor_type for value in node.attributes["body"].output[first:])
        return [
            np.empty((0, *(max(size.dim_value, 0) for size in each.shape.dim)), numpy_type(each.elem_type))
            for each in declared
        ]


def spec_of(name: str, value: object, element: np.dtype) -> TensorSpec:
    """An empty sequence, or an absent optional, is taken to hold `element`."""
    if isinstance(value, np.ndarray):
        return TensorSpec(name, value.dtype, tuple(f"{name}_{axis}" for axis in range(value.ndim)))
    if value is not None and not (isinstance(value, list) and all(isinstance(item, np.ndarray) for item in value)):
        raise DataError(f"A model that reads a map, as {name!r} is, cannot take the empty tensor that it gets.")
    tensor = helper.make_tensor_type_proto(onnx_type(value[0].dtype if value else element), None)
    kind = helper.make_optional_type_proto(tensor) if value is None else helper.make_sequence_type_proto(tensor)
    return TensorSpec(name, np.dtype(object), None, onnx_type=kind.SerializeToString())


def _refusal(node: Node, inputs: Sequence[object]) -> DataError:
    shapes = ", ".join(format_shape(value.shape) for value in inputs if isinstance(value, np.ndarray))
    return DataError(
        f"Node {describe(node)} has no result for its inputs of {shapes}, of which one is empty. "
        "Give inputs that leave it something to work on."
    )


def _results_on_empty(node: Node, inputs: Inputs, opsets: Mapping[str, int]) -> Sequence[np.ndarray | None] | None:
    """What ONNX defines as the results when an input is empty. None if it does not, or the inputs do not fit."""
    if not all(value is None or isinstance(value, np.ndarray) for value in inputs):
        return None
    try:
        if node.domain == "com.microsoft":
            return _of_microsoft_operator(node, inputs)
        if node.op in _WHOLE_RULES:
            return _WHOLE_RULES[node.op](node, inputs)[: len(node.outputs)]
        given = [None if value is None else PartialType(value.dtype, value.shape) for value in inputs]
        types = output_types(node, given, inputs, opsets)
        return [
            _filled(node, inputs, at, found) if name else None
            for at, (name, found) in enumerate(zip(node.outputs, types, strict=True))
        ]
    except (MisfitError, InvalidNodeError, ValueError, NotImplementedError):
        return None


def _filled(node: Node, inputs: Inputs, position: int, found: PartialType | None) -> np.ndarray:
    if found is None or found.shape is None or None in found.shape:
        raise NotImplementedError
    result = np.empty([size for size in found.shape if size is not None], found.dtype)
    if result.size:
        if position or node.op not in _FILLS:
            raise NotImplementedError
        result[...] = _FILLS[node.op](node, [*inputs, None, None], result)
    return result


def _of_microsoft_operator(node: Node, inputs: Inputs) -> Sequence[np.ndarray | None] | None:
    x = inputs[0]
    if x is None or x.size:
        return None
    if node.op == "MultiHeadAttention" and len(node.outputs) == 1 and x.ndim == 3 and 0 in x.shape[:2]:
        value = (*inputs, None, None)[2]
        return None if value is None or value.ndim != 3 else [np.empty((*x.shape[:2], value.shape[2]), x.dtype)]
    return [x.copy() for _ in node.outputs] if node.op in _KEEP_SHAPE and not any(node.outputs[1:3]) else None


def _recurrent(node: Node, inputs: Inputs) -> list[np.ndarray]:
    """With no steps to take, the last states are the first."""
    x, weights, recurrences = inputs[:3]
    initial = (*inputs[5:], None, None)[:2]
    is_batch_first = node.attributes.get("layout", 0)
    (steps, batch, features), (directions, _, hidden) = x.shape, recurrences.shape
    if is_batch_first:
        steps, batch = batch, steps
    state = (batch, directions, hidden) if is_batch_first else (directions, batch, hidden)
    if steps * batch or weights.shape[-1] != features or any(s is not None and s.shape != state for s in initial):
        raise NotImplementedError
    every_step = np.empty((batch, steps, directions, hidden) if is_batch_first else (steps, *state), x.dtype)
    return [every_step, *(np.zeros(state, x.dtype) if first is None else first.copy() for first in initial)]


def _einsum(node: Node, inputs: Inputs) -> list[np.ndarray]:
    return [np.array(np.einsum(node.attributes["equation"], *inputs), inputs[0].dtype)]


def _unique(node: Node, inputs: Inputs) -> list[np.ndarray]:
    """Empty slices are all equal."""
    x, axis = (inputs[0], node.attributes["axis"]) if "axis" in node.attributes else (inputs[0].ravel(), 0)
    if not -x.ndim <= axis < x.ndim:
        raise NotImplementedError
    count = x.shape[axis]
    first = np.zeros(min(count, 1), np.int64)
    return [x.take(first, axis), first, np.zeros(count, np.int64), first + count]


def _bias(node: Node, inputs: Inputs, result: np.ndarray) -> ArrayLike:
    return 0 if inputs[2] is None else inputs[2].reshape(-1, *[1] * (result.ndim - 2))


def _addend(node: Node, inputs: Inputs, result: np.ndarray) -> ArrayLike:
    return 0 if inputs[2] is None else inputs[2] * node.attributes.get("beta", 1.0)


def _without_keys(node: Node, inputs: Inputs, result: np.ndarray) -> ArrayLike:
    if inputs[1].shape[-2] or any(node.inputs[4:6]):
        raise NotImplementedError
    return 0


def _extreme(node: Node, inputs: Inputs, result: np.ndarray) -> ArrayLike:
    is_least = node.op != "ReduceMin"
    if result.dtype.kind in "iu":
        return np.iinfo(result.dtype).min if is_least else np.iinfo(result.dtype).max
    return not is_least if result.dtype.kind == "b" else -np.inf if is_least else np.inf


_WHOLE_RULES: dict[str, Callable[[Node, Inputs], list[np.ndarray]]] = {
    "Einsum": _einsum,
    "GRU": _recurrent,
    "LSTM": _recurrent,
    "RNN": _recurrent,
    "Unique": _unique,
}
_ZERO_WITH_NO_TERMS = ("ConvInteger", "MatMul", "MatMulInteger", "ReduceL1", "ReduceL2", "ReduceSum", "ReduceSumSquare")
# What fills a result that is not empty itself. ONNX leaves the mean of nothing open, and ONNX Runtime gives 0.
_FILLS: dict[str, Callable[[Node, Inputs, np.ndarray], ArrayLike]] = {
    **dict.fromkeys((*_ZERO_WITH_NO_TERMS, "ReduceMean"), lambda *_: 0),
    **dict.fromkeys(("ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMin"), _extreme),
    "Attention": _without_keys,
    "Conv": _bias,
    "ConvTranspose": _bias,
    "Gemm": _addend,
    "QLinearMatMul": lambda _, inputs, __: inputs[7],
    "ReduceProd": lambda *_: 1,
}
