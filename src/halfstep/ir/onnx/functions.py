"""Inline a model's own functions, on onnx-ir."""

from collections.abc import Iterable

import onnx
import onnx_ir
from onnx_ir.passes.common import InlinePass

from halfstep.errors import ModelError
from halfstep.ir.limits import check_nesting, check_node_count
from halfstep.ir.onnx.definitions import TENSORRT_PLUGINS
from halfstep.ir.onnx.stored import all_nodes
from halfstep.ir.plugins import given_plugins


def inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """A model with the same inputs, outputs and initializers, whose nodes call no function but TensorRT's plugins."""
    _check_inlined_size(model)
    try:
        inlined = onnx_ir.from_proto(model)
        for key, function in list(inlined.functions.items()):
            if function.name in TENSORRT_PLUGINS:
                del inlined.functions[key]
            elif (plugins := given_plugins()) and plugins.defines(function.domain, function.name):
                del inlined.functions[key]
                continue
            # A valid function's operators mean the same in the model's opsets, but the inliner wants equal numbers.
            for domain, version in function.opset_imports.items():
                function.opset_imports[domain] = inlined.opset_imports.setdefault(domain, version)
        result = onnx_ir.to_proto(InlinePass()(inlined).model)
    except Exception as error:
        raise ModelError(f"The model's functions cannot be inlined: {error}. Export it without functions.") from error
    for field in ("initializer", "sparse_initializer"):
        result.graph.ClearField(field)
        getattr(result.graph, field).extend(getattr(model.graph, field))
    return result


def _check_inlined_size(model: onnx.ModelProto) -> None:
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    sizes: dict[tuple[str, str, str], int] = {}

    def count(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        check_nesting(depth)
        total = 0
        for node in all_nodes(nodes):
            key = (node.domain, node.op_type, node.overload)
            if key in functions and key not in sizes:
                sizes[key] = count(functions[key].node, depth + 1)
            total += max(sizes.get(key, 1), 1)
        return total

    check_node_count(count(model.graph.node, 0))
