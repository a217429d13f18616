"""The `dla-sim` backend: it places a network by the DLA's rules, and runs it on the CPU's kernels."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from halfstep.backends.base import Backend, Request, Subgraph, Transition
from halfstep.backends.cpu.backend import CpuBackend
from halfstep.backends.dla.options import ARITHMETICS, DEVICE, GPU, DlaOptions
from halfstep.backends.dla.placement import (
    AssignedLayer,
    DlaObjective,
    assigned,
    dla_findings,
    partition,
    refused_nodes,
)
from halfstep.backends.executor import deliver
from halfstep.backends.segments import Segments
from halfstep.errors import DataError, DeviceError, ModelError, UsageError
from halfstep.findings import Finding
from halfstep.ir.graph import Graph, Shape
from halfstep.layers.kinds import Layer, Network
from halfstep.lowering.lower import Lowerer
from halfstep.ops.batch_axes import trace_batch
from halfstep.ops.op import Role

if TYPE_CHECKING:
    from halfstep.quantize.plan import Plan
    from halfstep.quantize.planning.structure import Structure

_ONE_SCALE = ("Concat", "MaxPool", "AveragePool")  # On the DLA, these cannot change an INT8 scale.
_NO_SPEED = "dla-sim runs on the CPU, so it has no speed to report. Time the engine on a Jetson, or on cpu or cuda."


@dataclass(frozen=True, eq=False)
class _SplitNetwork(Network):
    """A batch above the DLA's limit runs in pieces."""

    batch: int
    pieces: dict[int, Network]
    """By their batch: a full piece, and then the remainder if there is one."""


class DlaBackend(Backend):
    name = DEVICE
    is_simulated = True
    runs_control_flow = False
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
        """Tensors that must share a scale get the largest of theirs, so that none is clipped more."""
        from halfstep.quantize.plan import Decision

        inside = Decision("fp32", "it is inside a branch or a loop, which the DLA cannot run")
        plan = replace(plan, nodes={**plan.nodes, **dict.fromkeys(structure.bodies.inner, inside)})
        groups = {name: {name} for name in plan.tensors}
        for node, role in structure.roles.items():
            names = [name for name in node.inputs + node.outputs if name in groups]
            is_free_move = role is Role.MOVE and len({plan.tensors[name] for name in names}) == 1
            if is_free_move or (node.op in _ONE_SCALE and plan.nodes[node.name].precision == "int8"):
                merged = set[str]().union(*(groups[name] for name in names))
                groups |= dict.fromkeys(merged, merged)
        encodings = {name: [plan.tensors[each] for each in group] for name, group in groups.items()}
        return replace(plan, tensors={name: max(each, key=lambda e: e.scale) for name, each in encodings.items()})

    @classmethod
    def check_raw_input(cls, may_fall_back: bool) -> None:
        if not may_fall_back:
            raise UsageError(
                "The DLA cannot read uint8, so the GPU must normalise a raw input. Add --allow-gpu-fallback."
            )

    def lower(self, lowerer: Lowerer, shapes: Mapping[str, Shape]) -> Network:
        batch, limit = _batch_of(lowerer.graph, shapes), self._options.max_batch
        if batch > limit:
            with suppress(DataError, ModelError):  # A model may hold its batch in a constant.
                if _keeps_samples_apart(lowerer.graph, shapes, batch) and (
                    split := self._split(lowerer, shapes, batch, limit)
                ):
                    return split
        refused = refused_nodes(lowerer.graph, shapes, self._options)
        return assigned(lowerer.lower(shapes, refused), refused, self._options, self._precision)

    def _split(self, lowerer: Lowerer, shapes: Mapping[str, Shape], batch: int, limit: int) -> _SplitNetwork | None:
        refused = refused_nodes(lowerer.graph, _with_batch(shapes, batch, limit), self._options)
        whole = lowerer.lower(shapes, refused)
        sizes = filter(None, (limit, batch % limit))
        pieces = {size: lowerer.lower(_with_batch(shapes, batch, size), refused) for size in sizes}
        if not all(_are_rows_of(piece, size, whole, batch) for size, piece in pieces.items()):
            return None
        pieces = {size: assigned(piece, refused, self._options, self._precision) for size, piece in pieces.items()}
        return _SplitNetwork(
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
            (network.batch, network.pieces) if isinstance(network, _SplitNetwork) else (0, {0: network})
        )
        self._programs = {size: cpu.compile(piece, {}) for size, piece in pieces.items()}

    def run(self, inputs: Sequence[Any], out: Mapping[str, np.ndarray] | None = None) -> dict[str, Any]:
        if not self._batch:
            return self._programs[0].run(inputs, out)
        batch, step, pieces = self._batch, max(self._programs), []
        for start in range(0, batch, step):
            rows = [each[start : start + step] if np.shape(each)[:1] == (batch,) else each for each in inputs]
            pieces.append(self._programs[min(step, batch - start)].run(rows))
        return {name: deliver(name, np.concatenate([each[name] for each in pieces]), out) for name in pieces[0]}

    def profile(self, inputs: Sequence[Any]) -> list[float]:
        raise DeviceError(_NO_SPEED)


def _batch_of(graph: Graph, shapes: Mapping[str, Shape]) -> int:
    """The first size of the input that has most axes."""
    lead = max((shapes[spec.name] for spec in graph.inputs if spec.name in shapes), key=len, default=())
    return lead[0] if len(lead) > 1 else 1


def _with_batch(shapes: Mapping[str, Shape], batch: int, size: int) -> dict[str, Shape]:
    return {name: (size, *shape[1:]) if shape[:1] == (batch,) else shape for name, shape in shapes.items()}


def _keeps_samples_apart(graph: Graph, shapes: Mapping[str, Shape], batch: int) -> bool:
    """Whether pieces surely give the very results of the whole, which a scale taken from the whole batch prevents."""
    if any(node.op == "DynamicQuantizeLinear" for node in graph.nodes):
        return False
    axes = {name: 0 if shape[:1] == (batch,) else None for name, shape in shapes.items()}
    outputs = trace_batch(graph, shapes, axes).outputs
    return outputs is not None and set(outputs.values()) == {0}


def _are_rows_of(piece: Network, size: int, whole: Network, batch: int) -> bool:
    """Whether each output of the piece is so many rows of the whole's."""
    return all(
        not tensor.opaque and tensor.shape[:1] == (batch,) and piece.outputs[name].shape == (size, *tensor.shape[1:])
        for name, tensor in whole.outputs.items()
    )
