"""Collects the ONNX nodes that stand for another format's layers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from halfstep.errors import ModelError, UsageError
from halfstep.ir.graph import OPSET, Attribute, Graph, Node, TensorSpec
from halfstep.ir.onnx.proto import free_dimension, to_stored, untyped
from halfstep.ir.onnx.stored import StoredModel
from halfstep.ir.structure import Names
from halfstep.ir.writer import GraphWriter

Operand = str | np.ndarray
END = np.iinfo(np.int64).max
"""As the end of a Slice, the end of its axis."""


class UnsupportedError(Exception):
    """Says what a layer has that cannot be imported."""


class Assembly:
    def __init__(self, path: Path, reserved: Iterable[str]) -> None:
        """`reserved` are the names that the model gives its own layers and tensors."""
        self._path = path
        self._writer = GraphWriter(Graph((), (), (), {}, {"": OPSET}), reserved)
        self._layer_names = Names(())
        self._inputs: list[TensorSpec] = []
        self._layer = ""

    @contextmanager
    def layer(self, name: str, kind: str) -> Iterator[None]:
        """Nodes added inside belong to this layer, and any fault is told as its own."""
        self._layer, self._writer.origins = name, (name,)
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

    def input(self, name: str, shape: Sequence[int], dtype: DTypeLike = np.float32) -> None:
        """The batch is made free, as TensorRT's parsers make it."""
        sizes = [size if size > 0 else free_dimension(name, axis) for axis, size in enumerate(shape)]
        self._inputs.append(TensorSpec(name, np.dtype(dtype), ("batch", *sizes[1:]) if len(sizes) > 1 else (*sizes,)))

    def step(self, op: str, *operands: Operand, **attributes: Attribute) -> str:
        """A node that does a part of the layer's work."""
        return self._writer.insert(op, f"{self._layer}/{op}", *map(self._tensor, operands), **attributes)

    def main(self, op: str, *operands: Operand, **attributes: Attribute) -> str:
        """The node that bears the layer's name."""
        result = self.step(op, *operands, **attributes)
        self._writer.keep(replace(self._writer.nodes.pop(), name=self._layer_names.fresh(self._layer), origins=None))
        return result

    def finish(self, names: dict[str, str], outputs: Sequence[str]) -> StoredModel:
        """`names` gives the tensors that the model has names for, by those names."""
        inputs = {spec.name for spec in self._inputs}
        renamed: dict[str, str] = {}
        for name in dict.fromkeys([*outputs, *names]):
            if names[name] not in inputs and names[name] not in renamed and name not in inputs:
                renamed[names[name]] = name
            elif name in outputs and name not in inputs:
                copy = Node("Identity", self._writer.fresh(f"{name}/output"), (names[name],), (name,), origins=())
                self._writer.keep(copy)
        graph = replace(
            self._writer.graph(),
            nodes=tuple(node.reading(renamed).writing(renamed) for node in self._writer.nodes),
            inputs=tuple(self._inputs),
            outputs=tuple(untyped(names[name] if name in inputs else name) for name in outputs),
        )
        return to_stored(graph, graph.constants)

    def _tensor(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        return self._writer.new_constant(f"{self._layer}/constant", np.array(operand, order="C"))


def integers(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def real(value: float) -> np.ndarray:
    return np.array(value, np.float32)


def needed_layers(outputs: Iterable[str], inputs_of: Callable[[str], list[str]]) -> dict[str, list[str]]:
    """The layers that the outputs need, each with its inputs, in a format whose layers read each other by name."""
    needed: dict[str, list[str]] = {}
    waiting = list(outputs)
    while waiting:
        if (name := waiting.pop()) not in needed:
            needed[name] = inputs_of(name)
            waiting += needed[name]
    return needed


def check_outputs(path: Path | str, wanted: Iterable[str], known: Sequence[str]) -> None:
    for name in wanted:
        if name not in known:
            close = get_close_matches(name, known, n=3) or known[-3:]
            raise UsageError(f"--outputs names {name!r}, which {path} lacks. It has {', '.join(map(repr, close))}.")
