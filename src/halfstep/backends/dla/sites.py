"""A node with what the rules ask about it: its shapes, its window and its INT8 scales."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from halfstep.backends.dla.options import DlaOptions
from halfstep.ir.graph import Graph, Node, Shape
from halfstep.ir.quantization import CONVERSION_OPS, Qdq, parse_qdq
from halfstep.ops.types import Inferred

LINEAR = ("Gemm", "MatMul")
CONVERSIONS = (*CONVERSION_OPS, "Identity")

_BANK_BYTES = 32768
_WEIGHT_ALIGNMENT = 128
_ENTRY_CHANNEL_BYTES, _ENTRY_COLUMNS, _BANK_ENTRIES = 32, 4, 256


@dataclass(frozen=True)
class Model:
    graph: Graph
    inferred: Inferred
    varying: frozenset[str]
    """The tensors that depend on an input's values."""
    options: DlaOptions

    def qdq(self, node: Node | None) -> Qdq | None:
        return parse_qdq(node, self.inferred.values, self.inferred.dtypes)

    def dequantizer_of(self, tensor: str) -> Qdq | None:
        found = self.qdq(self.graph.producers.get(tensor))
        return found if found and not found.quantizes else None


@dataclass(frozen=True)
class Site:
    node: Node
    model: Model

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes.get(name, default)

    def shape(self, position: int = 0) -> Shape:
        return self.model.inferred.types[self.node.inputs[position]].shape

    def is_constant(self, position: int) -> bool:
        return self.model.varying.isdisjoint(self.node.inputs[position : position + 1])

    def constant(self, position: int) -> np.ndarray | None:
        return next(map(self.model.inferred.values.get, self.node.inputs[position:]), None)

    @property
    def result_shape(self) -> Shape:
        return self.model.inferred.types[self.node.outputs[0]].shape

    @property
    def activations(self) -> list[str]:
        return [name for name in self.node.reads + self.node.outputs if name in self.model.varying]

    @property
    def activation_shapes(self) -> list[Shape]:
        if self.node.op in LINEAR:
            return [self.image, self.result_shape]
        types = self.model.inferred.types
        return [self.shape()] if self.is_absorbed else [types[name].shape for name in self.activations]

    @property
    def is_absorbed(self) -> bool:
        """Whether it only flattens an image for fully connected layers, which take the image as it is."""
        if self.node.op not in ("Flatten", "Reshape") or self.node.inputs[0] not in self.model.inferred.types:
            return False
        flat = self.model.inferred.types.get(self.node.outputs[0])
        if len(self.shape()) != 4 or not flat or flat.shape != (self.shape()[0], math.prod(self.shape()[1:])):
            return False
        readers = self._readers(self.node.outputs[0])
        return bool(readers) and all(reader.op in LINEAR for reader in readers)

    @property
    def image(self) -> Shape:
        """The input as a convolution sees it. A fully connected layer's kernel covers all of it."""
        if self.node.op not in LINEAR:
            return self.shape()
        writer = self.model.graph.producers.get(self.node.inputs[0])
        while writer and writer.op in CONVERSIONS:
            writer = self.model.graph.producers.get(writer.inputs[0])
        if writer and (flattening := Site(writer, self.model)).is_absorbed:
            return flattening.shape()
        *rows, depth = self.shape()[:: -1 if self.attribute("transA") else 1]
        return math.prod(rows), depth, 1, 1

    @property
    def kernel(self) -> Shape:
        if self.node.op in LINEAR:
            return self.image[2:]
        return tuple(self.attribute("kernel_shape") or self.shape(1)[2:])

    @property
    def strides(self) -> Shape:
        return tuple(self.attribute("strides") or (1, 1))

    @property
    def dilations(self) -> Shape:
        return tuple(self.attribute("dilations") or (1, 1))

    @property
    def reach(self) -> Shape:
        return tuple((size - 1) * step + 1 for size, step in zip(self.kernel, self.dilations, strict=True))

    @property
    def pads(self) -> Shape:
        """The wider side's, on each axis."""
        if not self.attribute("auto_pad", "").startswith("SAME") and not self.attribute("output_shape"):
            pads = self.attribute("pads") or (0, 0, 0, 0)
            return max(pads[0::2]), max(pads[1::2])
        fine, coarse = self.shape()[2:], self.result_shape[2:]
        if self.node.op == "ConvTranspose":
            fine, coarse = coarse, fine
        sizes = zip(fine, coarse, self.strides, self.reach, strict=True)
        return tuple(math.ceil(max((few - 1) * stride + reach - many, 0) / 2) for many, few, stride, reach in sizes)

    @property
    def buffer_banks(self) -> int:
        _, channels, _, width = self.image
        channel_bytes = channels * (1 if self.input_scales else 2)
        kernel_bytes = math.ceil(channel_bytes * math.prod(self.kernel) / _WEIGHT_ALIGNMENT) * _WEIGHT_ALIGNMENT
        row_entries = math.ceil(math.ceil(channel_bytes / _ENTRY_CHANNEL_BYTES) * width / _ENTRY_COLUMNS)
        return math.ceil(kernel_bytes / _BANK_BYTES) + math.ceil(row_entries * self.reach[0] / _BANK_ENTRIES)

    @property
    def factors(self) -> list[float]:
        return [after / before for before, after in zip(self.shape(), self.result_shape, strict=True)]

    @property
    def as_qdq(self) -> Qdq | None:
        return self.model.qdq(self.node)

    @property
    def dequantizers(self) -> list[Qdq]:
        """Those of the activations that it reads."""
        found = (self.model.dequantizer_of(name) for name in self.node.reads if name in self.model.varying)
        return list(filter(None, found))

    @property
    def input_scales(self) -> set[float | None]:
        return {each.tensor_scale for each in self.dequantizers}

    @property
    def output_scales(self) -> set[float | None]:
        readers = map(self.model.qdq, self.model.graph.consumers.get(self.node.outputs[0], ()))
        return {each.tensor_scale for each in readers if each and each.quantizes}

    def _readers(self, tensor: str) -> list[Node]:
        readers = self.model.graph.consumers.get(tensor, ())
        return [
            each for node in readers for each in (self._readers(node.outputs[0]) if node.op in CONVERSIONS else [node])
        ]
