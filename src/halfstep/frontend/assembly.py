"""Collects the ONNX nodes that stand for another format's layers."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np

from halfstep.errors import ModelError, UsageError
from halfstep.ir.graph import OPSET, Graph, Node, TensorSpec
from halfstep.ir.onnx.proto import free_dimension, to_stored, untyped
from halfstep.ir.onnx.stored import StoredModel
from halfstep.ir.structure import Names

Operand = str | np.ndarray


class UnsupportedError(Exception):
    """Says what a layer has that cannot be imported."""


class Assembly:
    def __init__(self, path: Path, reserved: Iterable[str]) -> None:
        """`reserved` are the names that the model gives its own layers and tensors."""
        self._path = path
        self._fresh = Names(reserved).fresh
        self._node_names = Names(())
        self._nodes: list[Node] = []
        self._inputs: list[TensorSpec] = []
        self._constants: dict[str, np.ndarray] = {}
        self._layer = ""

    @contextmanager
    def layer(self, name: str, kind: str) -> Iterator[None]:
        """Nodes added inside belong to this layer, and any fault is told as its own."""
        self._layer = name
        try:
            yield
        except UnsupportedError as error:
            raise ModelError(
                f"{self._path}: the layer {name!r} ({kind}) is not supported{f': {error}' if error.args else ''}. "
                "Cut the model before it with --outputs, or convert the model to ONNX."
            ) from None
        except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError) as error:
            raise ModelError(
                f"{self._path}: the layer {name!r} ({kind}) has settings, inputs or weights that do not fit it "
                f"({error}). Check that the files belong together."
            ) from error

    def input(self, name: str, shape: Sequence[int], dtype: Any = np.float32) -> None:
        """The batch is made free, as TensorRT's parsers make it."""
        sizes = [size if size > 0 else free_dimension(name, axis) for axis, size in enumerate(shape)]
        self._inputs.append(TensorSpec(name, np.dtype(dtype), ("batch", *sizes[1:]) if len(sizes) > 1 else (*sizes,)))

    def step(self, op: str, *operands: Operand, **attributes: Any) -> str:
        """A node that does a part of the layer's work."""
        name = self._fresh(f"{self._layer}/{op}")
        self._nodes.append(Node(op, name, self._named(operands), (name,), attributes, origins=(self._layer,)))
        return name

    def main(self, op: str, *operands: Operand, **attributes: Any) -> str:
        """The node that bears the layer's name."""
        result = self.step(op, *operands, **attributes)
        self._nodes[-1] = replace(self._nodes[-1], name=self._node_names.fresh(self._layer), origins=None)
        return result

    def finish(self, names: dict[str, str], outputs: Sequence[str]) -> StoredModel:
        """`names` gives the tensors that the model has names for, by those names."""
        inputs = {spec.name for spec in self._inputs}
        renamed: dict[str, str] = {}
        for name in dict.fromkeys([*outputs, *names]):
            if names[name] not in inputs and names[name] not in renamed and name not in inputs:
                renamed[names[name]] = name
            elif name in outputs and name not in inputs:
                self._nodes.append(Node("Identity", self._fresh(f"{name}/output"), (names[name],), (name,), origins=()))

        def rename(tensors: Sequence[str]) -> tuple[str, ...]:
            return tuple(renamed.get(tensor, tensor) for tensor in tensors)

        nodes = tuple(replace(node, inputs=rename(node.inputs), outputs=rename(node.outputs)) for node in self._nodes)
        results = [names[name] if name in inputs else name for name in outputs]
        graph = Graph(nodes, tuple(self._inputs), tuple(map(untyped, results)), self._constants, {"": OPSET})
        return to_stored(graph, self._constants)

    def _named(self, operands: Sequence[Operand]) -> tuple[str, ...]:
        return tuple(each if isinstance(each, str) else self._constant(each) for each in operands)

    def _constant(self, value: np.ndarray) -> str:
        name = self._fresh(f"{self._layer}/constant")
        self._constants[name] = np.array(value, order="C")
        return name


def integers(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def real(value: float) -> np.ndarray:
    return np.array(value, np.float32)


def check_outputs(path: Path, wanted: Iterable[str], known: Sequence[str]) -> None:
    for name in wanted:
        if name not in known:
            close = get_close_matches(name, known, n=3) or known[-3:]
            raise UsageError(f"--outputs names {name!r}, which {path} lacks. It has {', '.join(map(repr, close))}.")
