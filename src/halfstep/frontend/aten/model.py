"""The part of an ATen graph between some inputs and outputs, as a graph of ONNX's operators."""

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from halfstep.frontend.aten import elementwise, movement, products, reductions  # noqa: F401, as they fill the table.
from halfstep.frontend.aten.sizes import Sizes
from halfstep.frontend.aten.translation import Translation, translator_of
from halfstep.frontend.aten.values import (
    NUMPY_TYPES,
    Tensor,
    UntranslatableError,
    described,
    example_of,
    is_number,
    number,
    to_array,
)
from halfstep.ir.graph import Graph, TensorSpec
from halfstep.ir.graph import Node as OnnxNode
from halfstep.ir.onnx.proto import untyped
from halfstep.ir.writer import GraphWriter

__all__ = ["Port", "Translated", "translate", "translator_of"]

_OPSET = 23
"""The first with Attention."""


class Port(NamedTuple):
    """A tensor as it enters or leaves an engine."""

    name: str
    node: Node
    order: tuple[int, ...]
    """The engine's tensor has these of the node's axes, so that a channels-last image is not copied to fit."""


class Translated(NamedTuple):
    graph: Graph
    """It reads the weights under their nodes' names, and does not have them."""
    symbols: Mapping[str, sympy.Symbol]
    """Its inputs beyond the ports: vectors of one int64."""


def translate(
    module: GraphModule,
    nodes: Sequence[Node],
    inputs: Sequence[Port],
    weights: Collection[Node],
    outputs: Sequence[Port],
) -> Translated:
    """`nodes` are those to translate, in order. A float64 input must be fed as float32."""
    for node in nodes:
        if node.op == "call_function" and node.target is not operator.getitem and not translator_of(node.target):
            raise UntranslatableError(f"the operator {node.target}")
    ends = [*(port.name for port in (*inputs, *outputs)), *(node.name for node in weights)]
    writer = GraphWriter(Graph((), (), (), {}, {"": _OPSET}), ends)
    values: dict[Node, Any] = {node: described(node.name, example_of(node)) for node in weights}
    fed = [_as_fed(port) for port in inputs]
    sizes = Sizes(writer, fed)
    for port, tensor in zip(inputs, fed, strict=True):
        back = movement.inverse(port.order)
        name = Translation(writer, sizes, tensor, False).transpose(port.name, back)
        values[port.node] = Tensor(name, tensor.dtype, tuple(tensor.shape[axis] for axis in back))
    for node in nodes:
        if node.op == "get_attr":
            array = to_array(getattr(module, str(node.target))).copy()
            values[node] = described(writer.new_constant(node.name, array), example_of(node))
        else:
            values[node] = _translate_call(node, values, writer, sizes)
    for port in outputs:
        result = Translation(writer, sizes, values[port.node], False).transpose(values[port.node].name, port.order)
        writer.keep(OnnxNode("Identity", port.name, (result,), (port.name,)))
    specs = [*fed, *(Tensor(name, torch.int64, (1,)) for name in sizes.symbols)]
    graph = replace(writer.graph(), inputs=tuple(map(_spec, specs)), outputs=tuple(untyped(p.name) for p in outputs))
    return Translated(graph, sizes.symbols)


def _as_fed(port: Port) -> Tensor:
    example = example_of(port.node)
    if example.dtype == torch.float64 and not example.ndim:
        return Tensor(port.name, torch.float32, ())
    tensor = described(port.name, example)
    return tensor._replace(shape=tuple(tensor.shape[axis] for axis in port.order))


def _spec(tensor: Tensor) -> TensorSpec:
    shape = tuple(size if isinstance(size, int) else str(size) for size in tensor.shape)
    return TensorSpec(tensor.name, NUMPY_TYPES[tensor.dtype], shape)


def _translate_call(node: Any, values: Mapping[Node, Any], writer: GraphWriter, sizes: Sizes) -> Any:
    """A tensor, or a list of the first few of several."""
    if node.target is operator.getitem:
        source, index = node.args
        if index >= len(values[source]):
            raise UntranslatableError(f"a use of result {index} of {source.target}")
        return values[source][index]
    translator = translator_of(node.target)
    assert translator
    has_several = isinstance(example_of(node), tuple | list)
    examples = example_of(node) if has_several else [example_of(node)]
    first = described(node.name, examples[0])
    translation = Translation(writer, sizes, first, translator.widens)

    def value_of(each: Node) -> Any:
        return number(example_of(each)) if is_number(example_of(each)) else values[each]

    arguments, keywords = map_arg(_all_arguments(node), value_of)
    written = translator.write(translation, *arguments, **keywords)
    names = [written] if isinstance(written, str) else [*written]
    if translation.dtype != first.dtype:
        names[0] = translation.cast(names[0], first.dtype)
    results = [described(name, example) for name, example in zip(names, examples, strict=False)]
    return results if has_several else results[0]


def _all_arguments(node: Any) -> tuple[list[Any], dict[str, Any]]:
    """With their defaults, and by position wherever the operator's schema allows."""
    arguments, keywords = list(node.args), {}
    for argument in node.target._schema.arguments[len(arguments) :]:
        value = node.kwargs.get(argument.name, argument.default_value)
        if argument.kwarg_only:
            keywords[argument.name] = value
        else:
            arguments.append(value)
    return arguments, keywords
