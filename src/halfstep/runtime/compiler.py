"""Turns one engine's graph into a program for each set of input shapes."""

from collections.abc import Mapping

from halfstep.backends.base import Accelerator, Program, Simulator
from halfstep.errors import DataError, ModelError
from halfstep.ir.graph import Shape
from halfstep.layers.kinds import Abilities, Network, Segment
from halfstep.lowering.lower import Lowerer
from halfstep.ops.shapes import default_shapes
from halfstep.runtime.file import EngineFile
from halfstep.runtime.target import Target


class Compiler:
    def __init__(self, file: EngineFile, target: Target) -> None:
        self.file, self.target = file, target
        self.backend = target.open_backend(file.graph, file.metadata.precision)
        abilities = self.backend.abilities if isinstance(self.backend, Accelerator) else Abilities()
        self._lowerer = Lowerer(file.graph, self.backend.byte_dtype, target.min_segment_size, abilities)

    @property
    def tactics(self) -> Mapping[str, str]:
        return self.file.metadata.tactics.get(self.backend.target, {})

    def lower(self, shapes: Mapping[str, Shape], joined: bool = True) -> Network:
        backend, lowerer = self.backend, self._lowerer
        network = backend.place(lowerer, shapes) if isinstance(backend, Simulator) else lowerer.lower(shapes)
        if joined and lowerer.abilities.joins_products:
            network = lowerer.joined(network)
        for layer in network.layers:
            if isinstance(layer.core, Segment) and not self.target.fallback:
                raise ModelError(
                    f"Part of the model needs ONNX Runtime, which --no-fallback forbids. {layer.core.reason}. "
                    "Allow the fallback, or export the model without those nodes."
                )
        return network

    def first_network(self) -> Network | None:
        """None if no shapes were given and the model cannot take the default, as a CNN cannot take one pixel."""
        graph, given = self.file.graph, self.file.metadata.shapes
        shapes = default_shapes(graph, given)
        if any(spec.name not in shapes and spec.onnx_type is None for spec in graph.inputs):
            return None
        try:
            return self.lower(shapes)
        except DataError:
            if given or all(spec.shape == shapes.get(spec.name) for spec in graph.inputs):
                raise
            return None

    def compile(self, network: Network) -> Program:
        return self.backend.compile(network, self.tactics)
