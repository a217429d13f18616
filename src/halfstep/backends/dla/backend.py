"""The `dla-sim` backend: it places a network by the DLA's rules, and runs it on the CPU's kernels."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from halfstep.backends.base import Backend, Request, Subgraph, Transition
from halfstep.backends.cpu.backend import CpuBackend
from halfstep.backends.dla.batches import (
    SplitNetwork,
    are_rows_of,
    batch_of,
    keeps_samples_apart,
    run_in_pieces,
    with_batch,
)
from halfstep.backends.dla.objective import DlaObjective
from halfstep.backends.dla.options import ARITHMETICS, DEVICE, GPU, DlaOptions
from halfstep.backends.dla.placement import AssignedLayer, assigned, refused_nodes
from halfstep.backends.dla.subgraphs import dla_findings, partition
from halfstep.backends.executor import deliver
from halfstep.backends.segments import Segments
from halfstep.errors import DataError, DeviceError, ModelError, UsageError
from halfstep.findings import Finding
from halfstep.ir.graph import Shape
from halfstep.layers.kinds import Layer, Network
from halfstep.lowering.lower import Lowerer

if TYPE_CHECKING:
    from halfstep.quantize.plan import Plan
    from halfstep.quantize.planning.structure import Structure

_NO_SPEED = "dla-sim runs on the CPU, so it has no speed to report. Time the engine on a Jetson, or on cpu or cuda."


class DlaBackend(Backend):
    name = DEVICE
    is_simulated = True
    widest = "fp16"
    arithmetics = ARITHMETICS
    fast_precisions = ("fp16", "int8")

    def __init__(self, segments: Segments, threads: int, options: DlaOptions, precision: str) -> None:
        self.target = f"{DEVICE} {options.chip} {options.arithmetic}"
        self._cpu, self._options, self._precision = CpuBackend(segments, threads), options, precision
        self.byte_dtype = self._cpu.byte_dtype
        self.objective = DlaObjective(options)

    @classmethod
    def open(cls, segments: Segments, request: Request) -> Self:
        assert isinstance(request.options, DlaOptions)
        return cls(segments, request.threads, request.options, request.precision)

    @classmethod
    def check_timeable(cls) -> None:
        raise DeviceError(_NO_SPEED)

    @classmethod
    def widths(cls, precision: str) -> tuple[str, ...]:
        return ("fp32",) if precision == "fp16" else ("fp16",)

    @classmethod
    def scheme(cls, asked: str | None) -> str:
        if asked not in (None, "tensorrt"):
            raise UsageError(f"The DLA takes only --scheme tensorrt. Leave out --scheme {asked}.")
        return "tensorrt"

    @classmethod
    def constrain(cls, plan: "Plan", structure: "Structure") -> "Plan":
        from halfstep.backends.dla.shared_scales import with_shared_scales

        return with_shared_scales(plan, structure)

    @classmethod
    def check_raw_input(cls, may_fall_back: bool) -> None:
        if not may_fall_back:
            raise UsageError(
                "The DLA cannot read uint8, so the GPU must normalise a raw input. Add --allow-gpu-fallback."
            )

    def lower(self, lowerer: Lowerer, shapes: Mapping[str, Shape]) -> Network:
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

    def partition(self, layers: Iterable[Layer]) -> tuple[tuple[Subgraph, ...], tuple[Transition, ...]]:
        return partition(layers)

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
        raise DeviceError(_NO_SPEED)
