"""A Python function as an operator."""

import runpy
import sys
from collections.abc import Callable
from functools import update_wrapper
from importlib import import_module
from typing import Any

from halfstep.ir.graph import Node
from halfstep.ir.plugins import operator_name
from halfstep.ops.op import Op
from halfstep.ops.plugins.output_types import output_types
from halfstep.ops.types import OnnxRule, Types, Values

FILE_MODULE = "halfstep_plugin"
"""The `__name__` of a plugin's file while it runs."""


class Plugin:
    """What `halfstep.plugin` makes of a function. Calling it calls the function."""

    def __init__(self, name: str, function: Callable[..., Any], outputs: Callable[..., Any]) -> None:
        update_wrapper(self, function, updated=())
        self.name, self.function, self.outputs = name, function, outputs
        self.op = Op(name, type_rule=self._types, sized_by="shapes")
        self.source: tuple[str, str] | None = None
        """The file that was given as a plugin, and the variable in it."""

    def __call__(self, *arrays: Any, **attributes: Any) -> Any:
        return self.function(*arrays, **attributes)

    def __repr__(self) -> str:
        return f"<Plugin {self.name}>"

    def __reduce__(self) -> tuple:
        """By name where it has one, as a function is. `outputs` is mostly a lambda, which pickle refuses."""
        module, variable = getattr(self, "__module__", ""), getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(module), variable, None) is self:
            return _from_module, (module, variable)
        return (_from_file, self.source) if self.source else (Plugin, self.parts)

    @property
    def parts(self) -> tuple[str, Callable[..., Any], Callable[..., Any]]:
        return self.name, self.function, self.outputs

    def _types(self, node: Node, types: Types, values: Values, onnx_rule: OnnxRule) -> Types | None:
        return output_types(self.outputs, node, types)


def plugin_of(node: Node) -> Plugin | None:
    return node.plugins.python.get(operator_name(node.domain, node.op)) if node.plugins else None


def run_file(path: str) -> dict[str, Any]:
    """The variables that a Python file defines."""
    variables = runpy.run_path(path, run_name=FILE_MODULE)
    for name, value in variables.items():
        if isinstance(value, Plugin) and not value.source:
            value.source = path, name
    return variables


def _from_module(module: str, variable: str) -> Plugin:
    return getattr(import_module(module), variable)


def _from_file(path: str, variable: str) -> Plugin:
    return run_file(path)[variable]
