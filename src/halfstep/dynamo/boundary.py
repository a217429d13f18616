"""Which part of an ATen graph an engine computes, and how a call's values cross to it and back.

Three things stay outside, as they cost PyTorch next to nothing: sizes that the graph returns, arithmetic on Python's
floats, which arrive as float64 tensors, and results that are views of an input or of each other.
"""

import operator
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, cast

import numpy as np
import sympy
import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from halfstep.frontend.aten.model import Port, translate
from halfstep.frontend.aten.movement import inverse
from halfstep.frontend.aten.values import UntranslatableError, example_of, is_number, number, to_array, to_tensor

Arguments = Sequence[Any]
_HARMLESS_EFFECTS = ("aten._assert_tensor_metadata.default",)
_TRAINING_OPERATORS = ("aten.native_dropout", "aten.bernoulli", "aten._native_batch_norm_legit_functional")


class NothingToComputeError(Exception):
    """The graph only makes views, or reads nothing but weights and empty tensors."""


class Boundary:
    def __init__(self, module: GraphModule, static: Collection[int]) -> None:
        """`static` are the places of the arguments that are a module's parameters and buffers."""
        self.module = module
        nodes = list(module.graph.nodes)
        _check_effects(nodes)
        self._places = {node: place for place, node in enumerate(module.graph.find_nodes(op="placeholder"))}
        self._symbols = _symbol_sources(self._places)
        self._results = cast(Sequence[object], module.graph.output_node().args[0])
        self.outputs = [_port(f"{node.name}/output", node) for node in _computed(self._results)]
        needed = _ancestors(port.node for port in self.outputs)
        given = [node for node in nodes if node in needed and _is_given(node)]
        self.weights = {node: self._places[node] for node in given if _is_weight(node, self._places.get(node), static)}
        self.inputs = [_port(node.name, node) for node in given if node not in self.weights]
        if all(0 in map(number, example_of(port.node).shape) for port in self.inputs):
            raise NothingToComputeError
        inner = [node for node in nodes if node in needed and not _is_given(node)]
        self.graph, self._fed_symbols = translate(module, inner, self.inputs, self.weights, self.outputs)
        self.device = _device_of([port.node for port in self.inputs], [port.node for port in self.outputs])
        self.dtypes = {getattr(example_of(node), "dtype", None) for node in needed}
        numbers = (number(example_of(node)) for node in nodes if is_number(example_of(node)))
        used = {*self._fed_symbols.values()}.union(*(getattr(each, "free_symbols", ()) for each in numbers))
        if not used <= self._symbols.keys():
            raise UntranslatableError("a size or a number that only the data knows")
        self._feeding = [(port, self._places.get(port.node), _permutation(port.order)) for port in self.inputs]
        self._taking = [(port, _permutation(inverse(port.order))) for port in self.outputs]

    def feed(self, arguments: Arguments) -> dict[str, Any]:
        feed = {}
        for port, place, order in self._feeding:
            tensor = self._value(port.node, arguments, {}) if place is None else arguments[place].resolve_neg()
            if order:
                tensor = tensor.permute(order)
            elif tensor.dtype == torch.float64:
                tensor = tensor.float()
            feed[port.name] = tensor if tensor.is_cuda else to_array(tensor)
        for name, symbol in self._fed_symbols.items():
            feed[name] = np.array([self._symbol(symbol, arguments)], np.int64)
        return feed

    def results(self, outputs: Mapping[str, Any], arguments: Arguments) -> list[Any]:
        """The graph's, from the engine's."""
        known = {}
        for port, order in self._taking:
            tensor = outputs[port.name]
            if not isinstance(tensor, torch.Tensor):
                tensor = to_tensor(tensor) if self.device.type == "cpu" else to_tensor(tensor).to(self.device)
            known[port.node] = tensor.permute(order) if order else tensor
        return [self._value(each, arguments, known) for each in self._results]

    def _symbol(self, symbol: sympy.Symbol, arguments: Arguments) -> int:
        place, axis = self._symbols[symbol]
        return arguments[place] if axis is None else arguments[place].shape[axis]

    def _value(self, node: Any, arguments: Arguments, known: dict[Node, Any]) -> Any:
        if node in known:
            return known[node]
        if not isinstance(node, Node):
            return node
        if node in self._places:
            return arguments[self._places[node]]
        if is_number(example_of(node)):
            expression = number(example_of(node))
            symbols = getattr(expression, "free_symbols", ())
            values = tuple((symbol, self._symbol(symbol, arguments)) for symbol in symbols)
            return _evaluated(expression, values) if values else expression
        operands, keywords = map_arg((node.args, node.kwargs), lambda each: self._value(each, arguments, known))
        function: Any = node.target
        known[node] = function(*operands, **keywords)
        return known[node]


@lru_cache(maxsize=1024)
def _evaluated(expression: sympy.Expr, values: tuple[tuple[sympy.Symbol, int], ...]) -> bool | int | float:
    result = expression.xreplace({symbol: sympy.Integer(value) for symbol, value in values})
    return bool(result) if result.is_Boolean else int(result) if result.is_Integer else float(result)


def _check_effects(nodes: Sequence[Node]) -> None:
    """An engine would skip an assertion, and draw other random numbers than PyTorch's seed gives."""
    for node in nodes:
        if str(node.target).startswith(_TRAINING_OPERATORS):
            raise UntranslatableError(f"{node.target}, as in training. For inference, call `eval()` on the module")
    for node in nodes:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_random and "attention" not in str(node.target):  # Its translator looks at the dropout.
            raise UntranslatableError(f"random numbers, from {node.target}")
        if node.meta.get("unbacked_bindings") and "attention" not in str(node.target):
            raise UntranslatableError(f"a size or a number that only the data knows, from {node.target}")
        if node.op == "call_function" and node.is_impure(False) and str(node.target) not in _HARMLESS_EFFECTS:
            raise UntranslatableError(f"the operator {node.target}")


def _computed(results: Sequence[object]) -> Iterator[Node]:
    """The results that the engine gives. For several that share memory, it gives the tensor that they are views of."""
    tensors = dict.fromkeys(each for each in results if isinstance(each, Node) and not is_number(example_of(each)))
    bases = {node: _base(node) for node in tensors}
    shares = Counter(bases.values())
    chosen = (base if shares[base] > 1 else node for node, base in bases.items() if not _is_given(base))
    return iter(dict.fromkeys(chosen))


def _base(node: Node) -> Node:
    source: Any = node.args[0] if node.target is operator.getitem else node
    return _base(source.args[0]) if getattr(source.target, "is_view", False) else node


def _is_given(node: Node) -> bool:
    """An argument, or a Python float that follows from single numbers alone."""
    return node.op == "placeholder" or (_is_python_float(node) and _is_host_number(node))


def _is_python_float(node: Node) -> bool:
    return getattr(example_of(node), "dtype", None) == torch.float64 and not example_of(node).ndim


def _is_host_number(node: Node) -> bool:
    if is_number(example := example_of(node)):
        return True
    is_single = isinstance(example, torch.Tensor) and example.is_cpu and not example.ndim
    return is_single and node.op != "get_attr" and all(map(_is_host_number, node.all_input_nodes))


def _symbol_sources(places: Mapping[Node, int]) -> dict[sympy.Symbol, tuple[int, int | None]]:
    """For each, the place of an argument that has it, and its axis there if that is a tensor."""
    sources: dict[Any, tuple[int, int | None]] = {}
    for node, place in places.items():
        if is_number(example := example_of(node)):
            sources[number(example)] = place, None
        for axis, size in enumerate(getattr(example, "shape", ())):
            sources.setdefault(number(size), (place, axis))
    return {symbol: source for symbol, source in sources.items() if isinstance(symbol, sympy.Symbol)}


def _is_weight(node: Node, place: int | None, static: Collection[int]) -> bool:
    is_static = place in static and not _is_python_float(node)
    return is_static and all(isinstance(number(size), int) for size in example_of(node).shape)


def _ancestors(ends: Iterator[Node]) -> set[Node]:
    found, waiting = set(), list(ends)
    while waiting:
        if (node := waiting.pop()) not in found and not is_number(example_of(node)):
            found.add(node)
            waiting += () if _is_given(node) else node.all_input_nodes
    return found


def _port(name: str, node: Node) -> Port:
    """Its axes go from the longest stride to the shortest, at the sizes of the call that is being compiled."""
    example = example_of(node)
    if not isinstance(example, torch.Tensor) or example.layout != torch.strided:
        raise UntranslatableError(f"a value that is no dense tensor, from {node.target}")
    strides = [each if isinstance(each, int) else each.node.hint for each in example.stride()]
    axes = range(example.ndim)
    if not all(strides):
        return Port(name, node, tuple(axes))
    return Port(name, node, tuple(sorted(axes, key=lambda axis: (-strides[axis], number(example.shape[axis]) == 1))))


def _permutation(order: Sequence[int]) -> list[int] | None:
    return None if list(order) == sorted(order) else list(order)


def _device_of(inputs: Sequence[Node], outputs: Sequence[Node]) -> torch.device:
    """A single number may come from the host to any device."""
    given = (example_of(node) for node in inputs if example_of(node).ndim or not example_of(node).is_cpu)
    device, *others = {each.device for each in (*given, *map(example_of, outputs))}
    if others or device.type not in ("cpu", "cuda"):
        raise UntranslatableError(f"tensors on {' and '.join(sorted(map(str, (device, *others))))}")
    return device
