"""Runs one region, whatever ranks, types and sizes it is given.

A tensor of which only the shape matters is passed as a blank of that shape. A size that the data decided is passed as
the length of a blank, so it is a free dimension like any other.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from halfstep.backends.base import Program
from halfstep.errors import DataError
from halfstep.ir.graph import Graph, Node, Shape, TensorSpec
from halfstep.ir.onnx.bodies import all_tensor_names
from halfstep.ir.onnx.proto import free_dimension
from halfstep.ir.tensors import onnx_type
from halfstep.ir.writer import GraphWriter
from halfstep.lowering.flow.steps import Region
from halfstep.ops.shapes import InputShapesError
from halfstep.runtime.graph_compiler import GraphCompiler, Toolchain
from halfstep.runtime.programs import MOST_PROGRAMS, Shapes

Tensors = dict[str, Any]
"""By name, on the host or on the device."""

_NO_KERNEL_READS = np.dtype(np.float64)
_ZEROS: Any = bytes(16)
_LARGEST_FREE = 2**30
_MOST_RECENT = 256


def blank(shape: Shape, dtype: np.dtype = _NO_KERNEL_READS) -> np.ndarray:
    """Zeros that take no memory."""
    if dtype.hasobject:
        return np.broadcast_to(np.array("", dtype), shape)
    return np.ndarray(shape, dtype, _ZEROS, 0, (0,) * len(shape))


def is_blank(value: np.ndarray) -> bool:
    return value.base is _ZEROS


class _Sizes(NamedTuple):
    """The form of a tensor of sizes. Each element is a sign, if it is free, or else a number in a tuple."""

    shape: Shape
    dtype: np.dtype
    elements: tuple[int | tuple[Any], ...]

    @staticmethod
    def of(value: np.ndarray) -> "_Sizes":
        def form(number: Any) -> int | tuple[Any]:
            is_free = value.dtype.kind in "if" and abs(number) <= _LARGEST_FREE and number == int(number)
            return (-1 if number < 0 else 1) if is_free else (number,)

        return _Sizes(value.shape, value.dtype, tuple(map(form, value.ravel().tolist())))

    def blanks(self, value: np.ndarray) -> list[np.ndarray]:
        pairs = zip(self.elements, value.ravel().tolist(), strict=True)
        return [blank((int(abs(number)),)) for form, number in pairs if isinstance(form, int)]


class RegionCompiler(GraphCompiler):
    tuned_shapes: Shapes | None = None


class RegionCall(NamedTuple):
    """A region's graph for some inputs, and the blanks that follow its arrays."""

    compiler: RegionCompiler
    shapes: Shapes
    blanks: list[np.ndarray]


class RegionRunner:
    def __init__(self, region: Region, toolchain: Toolchain) -> None:
        self.region, self._toolchain, self._arrays = region, toolchain, toolchain.backend.arrays
        self._specs = {spec.name: spec for spec in region.graph.inputs}
        self._tensors = [name for name in region.arrays if not self._specs[name].onnx_type]
        self._compilers: dict[Hashable, RegionCompiler] = {}
        self._recent: dict[Hashable, tuple[Program, list[np.ndarray]]] = {}

    def program_for(self, tensors: Tensors) -> tuple[Program, list[Any]]:
        """With its inputs."""
        region = self.region
        key: list[Hashable] = [(each.shape, each.dtype) for each in map(tensors.__getitem__, self._tensors)]
        for name, source in region.shapes.items():
            key.append(tensors[name].shape if name == source else self._on_host(tensors, source).tobytes())
        for name in region.sizes:
            value = self._on_host(tensors, name)
            key.append((value.shape, value.dtype, value.tobytes()))
        if (found := self._recent.get(frozen := tuple(key))) is None:
            call = self.call_for(tensors)
            try:
                found = call.compiler.program_for(call.shapes), call.blanks
            except InputShapesError as error:  # It lists the region's inputs, which the user never gave.
                raise DataError(f"These inputs lead to sizes that the model cannot take: {error.problem}.") from error
            if len(self._recent) >= _MOST_RECENT:
                self._recent = {}
            self._recent[frozen] = found
        return found[0], [*map(tensors.__getitem__, region.arrays), *found[1]]

    def call_for(self, tensors: Tensors) -> RegionCall:
        region = self.region
        blanks = [
            blank(tuple(tensors[name].shape if name == source else self._on_host(tensors, source).tolist()))
            for name, source in region.shapes.items()
        ]
        types = {name: (len(tensors[name].shape), self._arrays.dtype(tensors[name])) for name in self._tensors}
        types |= {name: (each.ndim, each.dtype) for name, each in zip(region.shapes, blanks, strict=True)}
        sizes = [_Sizes.of(self._on_host(tensors, name)) for name in region.sizes]
        for name, form in zip(region.sizes, sizes, strict=True):
            blanks += form.blanks(tensors[name])
        key = *types.values(), *sizes
        if (compiler := self._compilers.get(key)) is None:
            compiler = RegionCompiler(self._graph_for(types, sizes), self._toolchain)
            compiler.has_open_ranks = any(self._specs[name].shape is None for name in (*types, *region.sizes))
            self._compilers = dict([*self._compilers.items()][1 - MOST_PROGRAMS :]) | {key: compiler}
        shapes = (tuple(tensors[name].shape) if name in types else () for name in region.arrays)
        return RegionCall(compiler, (*shapes, *(each.shape for each in blanks)), blanks)

    def _on_host(self, tensors: Tensors, name: str) -> np.ndarray:
        tensors[name] = value = self._arrays.to_host(tensors[name])
        return value

    def _graph_for(self, types: dict[str, tuple[int, np.dtype]], sizes: Sequence[_Sizes]) -> Graph:
        graph = self.region.graph
        inputs = [
            _with_type(self._specs[name], *types[name]) if name in types else self._specs[name]
            for name in (*self.region.arrays, *self.region.shapes)
        ]
        writer = GraphWriter(graph, all_tensor_names(graph))
        for name, form in zip(self.region.sizes, sizes, strict=True):
            inputs += _write_sizes(writer, name, form)
        return replace(writer.graph(), nodes=(*writer.nodes, *graph.nodes), inputs=tuple(inputs))


def _with_type(spec: TensorSpec, rank: int, dtype: np.dtype) -> TensorSpec:
    is_known = spec.shape is not None and len(spec.shape) == rank
    return TensorSpec(
        spec.name, dtype, spec.shape if is_known else tuple(free_dimension(spec.name, a) for a in range(rank))
    )


def _write_sizes(writer: GraphWriter, name: str, sizes: _Sizes) -> list[TensorSpec]:
    """Nodes that make the tensor from the lengths of new inputs, which are returned."""
    if not any(isinstance(each, int) for each in sizes.elements):
        writer.constants[name] = np.array(sizes.elements, sizes.dtype).reshape(sizes.shape)
        return []
    inputs, pieces = [], []
    for place, element in enumerate(sizes.elements):
        hint = f"{name}[{place}]"
        if isinstance(element, int):
            inputs.append(TensorSpec(source := writer.fresh(hint), _NO_KERNEL_READS, (free_dimension(source, 0),)))
            size = writer.insert("Shape", hint, source)
            signed = size if element > 0 else writer.insert("Neg", hint, size)
            pieces.append(writer.insert("Cast", hint, signed, to=onnx_type(sizes.dtype)))
        else:
            pieces.append(writer.new_constant(hint, element, sizes.dtype))
    joined = writer.insert("Concat", name, *pieces, axis=0), writer.new_constant(name, sizes.shape, np.int64)
    writer.keep(Node("Reshape", writer.fresh(name), joined, (name,), origins=()))
    return inputs
