"""Operators that ONNX lacks, such as TensorRT's plugins, as ONNX functions that any runtime can run."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

from halfstep.errors import ModelError
from halfstep.ir.onnx import bounded, deformable, nms_plugins

PLUGIN_DOMAIN = "nvidia"

_Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Definition:
    text: Callable[[_Settings, int], str]
    """The function's inputs, outputs and body in ONNX's syntax, for a node's settings and number of inputs."""
    defaults: _Settings = field(default_factory=dict)
    """The attributes that count. One that must be given has its type in place of a default."""
    identity: Mapping[str, str] = field(default_factory=lambda: {"plugin_version": "1", "plugin_namespace": ""})
    """The attributes by which TensorRT finds the plugin."""
    problem_with: Callable[[_Settings], str] = lambda settings: ""


def _nms(text: Callable[[_Settings, int], str], defaults: _Settings) -> Definition:
    return Definition(text, defaults, problem_with=nms_plugins.problem_with)


TENSORRT_PLUGINS = {
    deformable.OP: Definition(
        lambda settings, inputs: deformable.TEXT, identity={"name": deformable.OP, "namespace": "", "version": "1"}
    ),
    nms_plugins.EFFICIENT: _nms(nms_plugins.efficient_text, nms_plugins.EFFICIENT_SETTINGS),
    nms_plugins.BATCHED: _nms(partial(nms_plugins.batched_text, is_dynamic=False), nms_plugins.BATCHED_SETTINGS),
    nms_plugins.BATCHED_DYNAMIC: _nms(partial(nms_plugins.batched_text, is_dynamic=True), nms_plugins.BATCHED_SETTINGS),
}
"""They are known by name, in any domain."""
_INTERNAL = {
    bounded.NON_ZERO: Definition(bounded.non_zero_text),
    bounded.NMS: Definition(bounded.nms_text, {"center_point_box": int}),
}


def _definition_of(node: onnx.NodeProto) -> Definition | None:
    return TENSORRT_PLUGINS.get(node.op_type) or (
        _INTERNAL.get(node.op_type) if node.domain == bounded.DOMAIN else None
    )


def settings_of(node: onnx.NodeProto) -> dict[str, Any]:
    """A plain number for each attribute that counts. Exporters also write them as lists of one."""
    definition = _definition_of(node)
    assert definition
    given, settings = {attribute.name: attribute for attribute in node.attribute}, {}
    for key, default in definition.defaults.items():
        kind = default if isinstance(default, type) else type(default)
        if key not in given and default is kind:
            raise _invalid(node, f"it lacks the attribute {key!r}")
        settings[key] = kind(_number(node, given[key]) if key in given else default)
    if problem := definition.problem_with(settings):
        raise _invalid(node, problem)
    return settings


def _number(node: onnx.NodeProto, attribute: onnx.AttributeProto) -> float:
    try:
        value = helper.get_attribute_value(attribute)
        number = np.asarray(numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value).item()
    except (ValueError, TypeError, KeyError):
        number = None
    if not isinstance(number, int | float) or not math.isfinite(number) or abs(number) >= 2**63:
        raise _invalid(node, f"its attribute {attribute.name!r} must be one finite number")
    return number


def _invalid(node: onnx.NodeProto, problem: str) -> ModelError:
    return ModelError(f"Node {node.name!r} ({node.op_type}) is not valid: {problem}. Export the model again.")


def define(nodes: Iterable[onnx.NodeProto], opset: int) -> list[onnx.FunctionProto]:
    """The functions that the nodes need. Each is written for one choice of settings, so other choices move to
    domains of their own, which runtimes that know no overloads tell apart too."""
    functions: dict[tuple[str, str], onnx.FunctionProto] = {}
    for node in nodes:
        if definition := _definition_of(node):
            name, settings = node.op_type, settings_of(node)
            text = definition.text(settings, len([each for each in node.input if each]))
            if (name, text) not in functions:
                earlier = sum(name == other for other, _ in functions)
                domain = (PLUGIN_DOMAIN if name in TENSORRT_PLUGINS else bounded.DOMAIN) + f".{earlier}" * bool(earlier)
                header = f'<domain: "{domain}", opset_import: ["" : {opset}]>'
                functions[name, text] = onnx.parser.parse_function(f"{header}\n{name} {text}")
                functions[name, text].attribute.extend(settings)
            node.domain = functions[name, text].domain
            node.ClearField("attribute")
            node.attribute.extend(helper.make_attribute(key, value) for key, value in settings.items())
    return list(functions.values())


def leave_to_tensorrt(nodes: Iterable[onnx.NodeProto]) -> None:
    for node in nodes:
        if plugin := TENSORRT_PLUGINS.get(node.op_type):
            node.domain = PLUGIN_DOMAIN
            node.attribute.extend(helper.make_attribute(key, value) for key, value in plugin.identity.items())
