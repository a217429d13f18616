"""The CPU backend: the tactics and schedules that it offers, and the steps from a network to a program."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from halfstep.backends.base import SCHEDULE, Backend, Program, Request, Shortcut
from halfstep.backends.cpu.isa import Isa, current_isa, processor_name
from halfstep.backends.cpu.kernels import generator_of
from halfstep.backends.cpu.kernels.inner_product import INNER_PRODUCT
from halfstep.backends.cpu.kernels.microkernel import FLOAT
from halfstep.backends.cpu.launch import Machine
from halfstep.backends.cpu.peak import CpuLimits
from halfstep.backends.cpu.runtime.call import CpuArena
from halfstep.backends.cpu.runtime.program import CpuProgram
from halfstep.backends.cpu.runtime.shortcut import shortcut_to
from halfstep.backends.cpu.schedule.buffer_reuse import merge_neighbours
from halfstep.backends.cpu.schedule.redirection import without_row_copies
from halfstep.backends.cpu.weights import CpuWeights
from halfstep.backends.executor import Executor, HostStep
from halfstep.backends.layer_slices import WINDOWED
from halfstep.backends.layout import place_network
from halfstep.backends.memory import ArenaPool
from halfstep.backends.overflow import watched_call
from halfstep.backends.segments import Segments
from halfstep.ir.graph import Shape
from halfstep.layers.kinds import Abilities, Concat, Layer, Network, Segment
from halfstep.layers.tensor import I8, U8


class _Schedule(NamedTuple):
    coarseness: float
    has_bands: bool


# What it costs to move a small tensor between cores differs tenfold among processors, and so does a cache miss.
_SCHEDULES = {
    "layers": _Schedule(4, False),
    "bands": _Schedule(4, True),
    "layers_fine": _Schedule(1, False),
    "bands_fine": _Schedule(1, True),
    "layers_coarse": _Schedule(24, False),
    "bands_coarse": _Schedule(24, True),
}
_BY_RULE = _SCHEDULES["layers"]  # Bands take long to plan, so they must be seen to pay.
_SMALL_LAYER_MACS = 3e7


class CpuBackend(Backend):
    name = "cpu"
    abilities = Abilities(moves_products=True, channel_vectors=True, blocked_weights=True, rounds_blocks=True)
    maps_weights = takes_terms = appends_in_place = True

    def __init__(self, segments: Segments, threads: int, isa: Isa | None = None) -> None:
        isa = isa or current_isa()
        self.target = f"cpu {processor_name()} {isa.name} x{threads}"
        self.fast_precisions = ("fp32", "int8", "int4", *["bf16"] * isa.has("avx512bf16"))
        self.byte_dtype = I8 if isa.has("dotprod") else U8
        self.limits = CpuLimits(isa, threads)
        self._machine = Machine(isa, threads, CpuWeights())
        self._segments = segments
        self._arenas = ArenaPool(CpuArena)

    @classmethod
    def open(cls, segments: Segments, request: Request) -> Self:
        return cls(segments, request.threads)

    @classmethod
    def fast_half(cls) -> str:
        return "bf16" if current_isa().has("avx512bf16") else ""

    def tactics(self, layer: Layer) -> list[str]:
        if isinstance(layer.core, Segment | Concat):
            return [layer.core.runner if isinstance(layer.core, Segment) else "in_place"]
        return generator_of(layer).tactics(layer, self._machine.isa)

    def rounds_more(self, tactic: str) -> bool:
        return INNER_PRODUCT.name in tactic or (tactic.startswith("winograd") and FLOAT.name in tactic)

    def schedules(self, network: Network) -> list[str]:
        has_windows = sum(isinstance(layer.core, WINDOWED) for layer in network.layers) > 1
        is_small = sum(layer.macs for layer in network.layers) < _SMALL_LAYER_MACS * len(network.layers)
        return [
            name
            for name, (coarseness, has_bands) in _SCHEDULES.items()
            if has_windows or not has_bands
            if coarseness == _BY_RULE.coarseness or (is_small and self._machine.threads > 1)
        ]

    def compile(self, network: Network, tactics: Mapping[str, str]) -> Program:
        if _is_one_segment(network):
            (layer,) = network.layers
            step = HostStep.unplaced(0, layer, watched_call(self._segments, layer, network.layers))
            return Executor(network, [(layer, self.tactics(layer)[0])], [step])
        self._machine.weights.start_afresh()
        placed = place_network(network, lambda layer: generator_of(layer).needs(layer), splits_axes=True)
        placed = merge_neighbours(without_row_copies(placed))
        chosen = [self.chosen_tactic(each.layer, tactics) for each in placed.layers]
        coarseness, has_bands = _SCHEDULES.get(tactics.get(SCHEDULE, ""), _BY_RULE)
        machine = replace(self._machine, coarseness=coarseness)
        has_bands &= network.state is None  # Bands take a buffer to hold only what the call has written.
        return CpuProgram(network, placed, chosen, has_bands, self._segments, machine, self._arenas)

    def warm_up(self, program: Program, shapes: Sequence[Shape]) -> None:
        if isinstance(program, CpuProgram):
            program.warm_up(shapes)

    def shortcut(self, program: Program, input_names: Sequence[str]) -> Shortcut | None:
        return shortcut_to(program, input_names) if isinstance(program, CpuProgram) else None


def _is_one_segment(network: Network) -> bool:
    """A model that ONNX Runtime runs whole needs no arena, so a call copies nothing."""
    if len(network.layers) != 1 or not isinstance((layer := network.layers[0]).core, Segment):
        return False
    outputs = set(network.outputs.values())
    are_its_own = outputs <= set(layer.outputs) and len(outputs) == len(network.outputs)
    return are_its_own and set(layer.inputs) <= set(network.inputs)
