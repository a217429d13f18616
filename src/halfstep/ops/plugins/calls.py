"""Calls a node's Python plugin, and holds its results to what its `outputs` says."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from halfstep.errors import DataError
from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Graph, Node
from halfstep.ir.onnx.nodes import describe
from halfstep.ir.onnx.proto import inner_nodes
from halfstep.ir.plugins import operator_name
from halfstep.ops.plugins.output_types import attributes_of, output_count, output_types
from halfstep.ops.plugins.plugin import plugin_of
from halfstep.ops.types import MisfitError, PartialType, Types

_MOST_REMEMBERED = 256


@dataclass(frozen=True)
class PluginArrays:
    """The arrays that a plugin takes and gives. As it stands they are NumPy's."""

    def from_host(self, array: np.ndarray) -> Any:
        """A copy, which the plugin may keep or change."""
        return np.array(array, order="C")

    def to_host(self, result: Any) -> np.ndarray:
        """A copy, as the plugin may keep or change its own."""
        return np.array(result, order="C")

    def type_of(self, value: Any) -> PartialType | None:
        """None if it is no array."""
        return PartialType(value.dtype, value.shape) if isinstance(value, np.ndarray | np.generic) else None

    def on_device(self) -> AbstractContextManager:
        return nullcontext()


def needs_python(node: Node) -> bool:
    """Whether the node, or one in its bodies, has a Python plugin."""
    if not node.plugins:
        return False
    inner = (operator_name(each.domain, each.op_type) for each in inner_nodes(node))
    return bool(plugin_of(node)) or not node.plugins.python.keys().isdisjoint(inner)


def with_plugin_arrays(graph: Graph, arrays: PluginArrays | None) -> Graph:
    """It is this very graph if nothing changes."""
    stale = {node.plugins for node in graph.nodes if node.plugins and node.plugins.arrays != arrays}
    if not stale:
        return graph
    new = {plugins: replace(plugins, arrays=arrays) for plugins in stale}
    nodes = (replace(node, plugins=new[node.plugins]) if node.plugins in new else node for node in graph.nodes)
    return replace(graph, nodes=tuple(nodes))


class PluginCaller:
    """It takes an array for each of the node's `reads`, and gives one for each output that is present."""

    def __init__(self, node: Node, arrays: PluginArrays | None = None) -> None:
        """By default the plugin gets the arrays of the device that its model was read for."""
        plugin = plugin_of(node)
        assert plugin
        assert node.plugins
        self._node, self._plugin, self._arrays = node, plugin, arrays or node.plugins.arrays or PluginArrays()
        self._expected: dict[tuple, Types] = {}

    def __call__(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        """From the host's arrays to the host's, none of which the plugin ever holds."""
        arrays = self._arrays
        if not all(isinstance(each, np.ndarray | np.generic) for each in inputs):
            raise self._error("takes only tensors, and the model gives it a sequence, a map or an optional")
        return [*map(arrays.to_host, self.with_own([arrays.from_host(np.asarray(each)) for each in inputs]))]

    def with_own(self, inputs: Sequence[Any]) -> list[Any]:
        """The inputs become the plugin's, and the results stay its own."""
        node, present = self._node, iter(inputs)
        given = [next(present) if name else None for name in node.inputs]
        expected = self._expected_for(tuple(map(self._arrays.type_of, given)))
        try:
            with self._arrays.on_device():
                answer = self._plugin.function(*given, **attributes_of(node))
        except Exception as error:
            raise self._error(f"raised {type(error).__name__}: {error}".rstrip(".: ")) from error
        results = answer if isinstance(answer, list | tuple) else [answer]
        if not output_count(node) <= len(results) <= len(node.outputs):
            raise self._error(f"returned {len(results)} results, and the node has {output_count(node)}")
        named = zip(node.outputs, results, expected, strict=False)
        return [self._checked(name, result, wanted) for name, result, wanted in named if name and wanted]

    def _expected_for(self, types: tuple[PartialType | None, ...]) -> Types:
        if (found := self._expected.get(types)) is None:
            try:
                found = output_types(self._plugin.outputs, self._node, types) or ()
            except MisfitError as error:
                shapes = ", ".join(format_shape(each.shape or ()) for each in types if each)
                raise DataError(f"Node {describe(self._node)} gets {shapes}, and fails: {error}.") from error
            if len(self._expected) >= _MOST_REMEMBERED:
                self._expected = {}
            self._expected[types] = found
        return found

    def _checked(self, name: str, result: Any, wanted: PartialType) -> Any:
        if (found := self._arrays.type_of(result)) is None:
            raise self._error(f"returned a {type(result).__name__} for {name!r}, where an array is needed")
        shape, stated = found.shape or (), wanted.shape or ()
        if len(shape) != len(stated) or any(n not in (None, size) for size, n in zip(shape, stated, strict=True)):
            said = format_shape(["?" if size is None else size for size in stated])
            raise self._error(f"returned the shape {format_shape(shape)} for {name!r}, and its `outputs` says {said}")
        if found.dtype != wanted.dtype and (found.dtype.kind, wanted.dtype.kind) != ("U", "O"):
            raise self._error(f"returned the type {found.dtype} for {name!r}, and its `outputs` says {wanted.dtype}")
        return result if found.dtype == wanted.dtype else result.astype(object)

    def _error(self, problem: str) -> DataError:
        return DataError(f"The plugin of node {describe(self._node)} {problem}.")
