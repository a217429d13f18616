"""Puts the nodes of a plugin that is an ONNX function in place of each call."""

from dataclasses import replace

import onnx
from onnx import helper

from halfstep.errors import ModelError
from halfstep.ir.graph import OPSET, Graph, Node
from halfstep.ir.limits import check_node_count
from halfstep.ir.onnx.bodies import all_tensor_names, renamed
from halfstep.ir.onnx.nodes import describe, node_to_proto, standard_domain
from halfstep.ir.onnx.proto import from_proto
from halfstep.ir.plugins import operator_name, reading_with
from halfstep.ir.structure import Names
from halfstep.passes.checks import check_operators
from halfstep.passes.opsets import raise_opset


def inline_plugin_functions(graph: Graph) -> Graph:
    """The graph's opset has been raised. Each function's is raised apart, as the two need not be the same."""
    functions = [each for node in graph.nodes if node.plugins for each in node.plugins.functions.values()]
    if not functions:
        return graph
    fresh, fresh_node_name = Names(all_tensor_names(graph)).fresh, Names(node.name for node in graph.nodes).fresh
    nodes: list[Node] = []
    for node in graph.nodes:
        if not node.plugins or operator_name(node.domain, node.op) not in node.plugins.functions:
            nodes.append(node)
            continue
        part = _called(node, graph)
        ends = (spec.name for spec in (*part.inputs, *part.outputs))
        names = {name: fresh(f"{node.name}/{name}") for name in sorted(all_tensor_names(part))}
        names |= zip(ends, filter(None, (*node.inputs, *node.outputs)), strict=True)
        for each in part.nodes:
            label = fresh_node_name(f"{node.name}/{each.name}")
            nodes.append(replace(renamed(each, names), name=label, origins=node.user_names))
        check_node_count(len(nodes))
    opsets = dict(graph.opsets)
    for entry in (entry for function in functions for entry in function.opset_import):  # For the calls in bodies too.
        domain = standard_domain(entry.domain)
        if domain or opsets[""] >= OPSET:
            opsets[domain] = max(opsets.get(domain, 1), entry.version)
    inlined = replace(graph, nodes=tuple(nodes), opsets=opsets)
    return raise_opset(inlined) if opsets[""] >= OPSET else inlined


def _called(node: Node, graph: Graph) -> Graph:
    """The function's nodes for one call, with an input or output for each of the call's that is present."""
    assert node.plugins
    others = dict(node.plugins.functions)
    function = others.pop(operator_name(node.domain, node.op))
    try:
        if len(node.inputs) > len(function.input) or len(node.outputs) > len(function.output):
            raise ModelError(f"It has {len(function.input)} inputs and {len(function.output)} outputs.")
        with reading_with(replace(node.plugins, functions=others)):
            part = from_proto(_model_of_call(node, function))
        check_operators(part)
        part = inline_plugin_functions(raise_opset(part))
        if min(part.opsets[""], graph.opsets[""]) < OPSET:
            raise ModelError("Its opset or the model's is too old to be raised.")
    except ModelError as error:
        raise ModelError(f"The plugin of node {describe(node)} cannot be inlined. {error}") from error
    return part


def _model_of_call(node: Node, function: onnx.FunctionProto) -> onnx.ModelProto:
    """The inputs' types are made up, and nothing reads them."""
    inputs = tuple(name and f"input {at}" for at, name in enumerate(node.inputs))
    outputs = tuple(
        f"output {at}" if name else f"unused {at}"
        for at, name in enumerate((*node.outputs, *[""] * (len(function.output) - len(node.outputs))))
    )
    call = node_to_proto(replace(node, inputs=inputs, outputs=outputs), {})
    call.overload = function.overload
    graph = helper.make_graph(
        [call],
        "call",
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in inputs if name],
        [onnx.ValueInfoProto(name=own) for own, name in zip(outputs, node.outputs, strict=False) if name],
    )
    opsets = {"": OPSET, function.domain: 1} | {standard_domain(x.domain): x.version for x in function.opset_import}
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    return helper.make_model(graph, opset_imports=imports, functions=[function])
