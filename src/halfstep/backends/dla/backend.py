"""The `dla-sim` backend: it places a network by the DLA's rules, and runs it on the CPU's kernels."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from halfstep.backends.base import deliver
from halfstep.backends.cpu.backend import CpuBackend
from halfstep.backends.dla.batches import (
    SplitNetwork,
    are_rows_of,
    batch_of,
    keeps_samples_apart,
    run_in_pieces,
    with_batch,
)
from halfstep.backends.dla.options import DEVICE, GPU, NO_SPEED, DlaOptions
from halfstep.backends.dla.placement import AssignedLayer, assigned, refused_nodes
from halfstep.backends.dla.subgraphs import dla_findings
from halfstep.backends.segments import Segments
from halfstep.errors import DataError, DeviceError, ModelError
from halfstep.findings import Finding
from halfstep.ir.graph import Shape
from halfstep.layers.kinds import Layer, Network
from halfstep.lowering.lower import Lowerer


class DlaBackend:
    name = DEVICE
    fast_precisions: tuple[str, ...] = ("fp16", "int8")

    def __init__(self, segments: Segments, threads: int, options: DlaOptions, precision: str) -> None:
        self.target = f"{DEVICE} {options.chip} {options.arithmetic}"
        self._cpu, self._options, self._precision = CpuBackend(segments, threads), options, precision
        self.byte_dtype = self._cpu.byte_dtype

    def place(self, lowerer: Lowerer, shapes: Mapping[str, Shape]) -> Network:
        batch, limit = batch_of(lowerer.graph, shapes), self._options.max_batch
        if batch > limit:
            with suppress(DataError, ModelError):  # A model may hold its batch in a constant.
                if keeps_samples_apart(lowerer.graph, shapes, batch) and (
                    split := self._split(lowerer, shapes, batch, limit)
                ):
                    return split
        refused = refused_nodes(lowerer.graph, shapes, self._options)
        return assigned(lowerer.lower(shapes, refused), refused, self._options, self._precision)

    def _split(self, lowerer: Lowerer, shapes: Mapping[str, Shape], batch: int, limit: int) -> SplitNetwork | None:
        refused = refused_nodes(lowerer.graph, with_batch(shapes, batch, limit), self._options)
        whole = lowerer.lower(shapes, refused)
        sizes = filter(None, (limit, batch % limit))
        pieces = {size: lowerer.lower(with_batch(shapes, batch, size), refused) for size in sizes}
        if not all(are_rows_of(piece, size, whole, batch) for size, piece in pieces.items()):
            return None
        pieces = {size: assigned(piece, refused, self._options, self._precision) for size, piece in pieces.items()}
        return SplitNetwork(
            **vars(assigned(whole, refused, self._options, self._precision)), batch=batch, pieces=pieces
        )

    def placement(self, layer: Layer) -> tuple[str, str]:
        if not isinstance(layer, AssignedLayer):
            return DEVICE, ""
        return layer.unit, layer.refusal or ("it only prepares a tensor for the GPU" if layer.unit == GPU else "")

    def findings(self, layers: Sequence[Layer]) -> Iterator[Finding]:
        return dla_findings(layers, self._options)

    def tactics(self, layer: Layer) -> list[str]:
        """The layer's arithmetic. There is nothing to time."""
        return [GPU if self.placement(layer)[0] == GPU else self._options.arithmetic]

    def compile(self, network: Network, tactics: Mapping[str, str]) -> "DlaProgram":
        return DlaProgram(network, [(layer, self.tactics(layer)[0]) for layer in network.layers], self._cpu)


class DlaProgram:
    def __init__(self, network: Network, layers: list[tuple[Layer, str]], cpu: CpuBackend) -> None:
        self.layers = layers
        self._batch, pieces = (
            (network.batch, network.pieces) if isinstance(network, SplitNetwork) else (0, {0: network})
        )
        self._programs = {size: cpu.compile(piece, {}) for size, piece in pieces.items()}

    def run(self, inputs: Sequence[Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        if not self._batch:
            return self._programs[0].run(inputs, out)
        results = run_in_pieces(self._programs, self._batch, inputs)
        return {name: deliver(name, result, out) for name, result in results.items()}

    def profile(self, inputs: Sequence[Any]) -> list[float]:
        raise DeviceError(NO_SPEED)
