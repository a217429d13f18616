"""The CUDA backend: which kernels run each layer."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from halfstep.backends.base import Backend, Chain, Program, Request, chain_key
from halfstep.backends.cuda import driver, libraries, tensors
from halfstep.backends.cuda.arrays import CudaArrays
from halfstep.backends.cuda.chains import Planned, chains_in, with_chains
from halfstep.backends.cuda.compiler import OverlapError, check_driver, compile_kernels, triton_version
from halfstep.backends.cuda.direct_stores import name_of_whole, with_direct_stores
from halfstep.backends.cuda.directions import in_alternating_directions
from halfstep.backends.cuda.driver import Gpu, upload
from halfstep.backends.cuda.graph import Function, KernelCall
from halfstep.backends.cuda.indirect import with_arguments_in_memory
from halfstep.backends.cuda.kernels import GENERATORS, library, stem
from halfstep.backends.cuda.kernels.gemm_tactics import gemm_launches
from halfstep.backends.cuda.launch import OVERFLOW, Kernel, Launch, LibraryCall, Machine
from halfstep.backends.cuda.merging import with_merged_launches, with_siblings_together
from halfstep.backends.cuda.overflow import REPORT, spoilable_outputs, verdict_launch, with_ticket
from halfstep.backends.cuda.peak import CudaLimits, Writer
from halfstep.backends.cuda.plugins import TorchArrays
from halfstep.backends.cuda.program import Calls, Compiled, CudaProgram, Resources, movable_ends
from halfstep.backends.cuda.routing import RoutedLayer, routed
from halfstep.backends.cuda.tensors import Resident
from halfstep.backends.executor import HostStep, segment_steps
from halfstep.backends.layout import Needs, PlacedLayer, PlacedNetwork, place_network
from halfstep.backends.segments import Segments
from halfstep.backends.trimming import without_unread_rows
from halfstep.errors import DataError, DeviceError
from halfstep.ir.graph import Shape, TensorSpec
from halfstep.ir.sizes.arithmetic import is_fixed, typical
from halfstep.ir.sizes.terms import same
from halfstep.layers.kinds import Abilities, Concat, Elementwise, Layer, Network, Segment
from halfstep.layers.tensor import I8
from halfstep.quantize.planning.cost_model import CostModel


class CudaBackend(Backend):
    name = "cuda"
    has_own_memory = takes_terms = appends_in_place = True
    fork_refusal = "A GPU engine cannot run in a forked process. Start processes with `spawn` instead."
    byte_dtype = I8
    abilities = Abilities(fp8=True, joins_gemms=True, blocked_weights=True)

    def __init__(self, segments: Segments, gpu: Gpu, precision: str, processes: int) -> None:
        """`processes` is how many may compile at once."""
        has_fp8 = gpu.hardware.has_fp8
        if precision == "fp8" and not has_fp8:
            raise DeviceError(
                f"The {gpu.name} has no FP8 arithmetic, which needs compute capability 8.9 (Ada or Hopper) or newer. "
                "Build the model with --precision int8 or fp16, or use another card."
            )
        self.fast_precisions = ("fp32", "tf32", "fp16", "bf16", *["fp8"] * has_fp8, "int8", "int4")
        self.abilities = self.abilities._replace(fp8=has_fp8)
        self.tf32 = precision == "tf32"
        version = f"{gpu.driver_version // 1000}.{gpu.driver_version % 1000 // 10}"
        self.target = f"cuda {gpu.name} driver {version} triton {triton_version()} {precision}"
        self._machine = Machine(gpu.hardware, precision, libraries.are_installed())
        self._segments, self._gpu, self._processes = segments, gpu, processes
        self._resources = Resources(gpu)
        self.arrays = CudaArrays(self._resources.blocks, self._resources.overflows)
        self._functions: dict[Kernel, Function] = {}
        self._too_large: set[Kernel] = set()
        self._as_written: dict[Kernel, Kernel] = {}
        """For each kernel that reads arguments from memory, the one that it was made from."""

    @property
    def limits(self) -> CudaLimits:  # type: ignore[override]
        return CudaLimits(lambda: self._machine, self._compile_probe, self.resident)

    @classmethod
    def open(cls, segments: Segments, request: Request) -> Self:
        gpu = driver.open_gpu(request.ordinal)
        check_driver(gpu)
        return cls(segments, gpu, request.precision, request.cores)

    @classmethod
    def plugin_arrays(cls, ordinal: int) -> TorchArrays:
        return TorchArrays(ordinal)

    @classmethod
    def fast_half(cls) -> str:
        return "fp16"

    @classmethod
    def cost_model(cls) -> CostModel:
        """An H100's. Every GPU gets the same plan, as the ratios differ little."""
        return CostModel(
            bytes_per_second=3e12,
            half_macs_per_second=350e12,
            byte_macs_per_second=650e12,
            launch_seconds=2e-6,
            abilities=cls.abilities,
        )

    def tactics(self, layer: Layer) -> list[str]:
        if isinstance(layer.core, Segment | Concat):
            return [layer.core.runner if isinstance(layer.core, Segment) else "in_place"]
        return list(GENERATORS[type(layer.core)].tactics(layer, self._machine))

    def chains(self, network: Network) -> list[Chain]:
        return chains_in(place_network(network, _needs), self._machine)

    def compile(self, network: Network, tactics: Mapping[str, str]) -> CudaProgram:
        placed, planned = self.plan(network, tactics)
        while not self._load(self._kernels(network, placed, planned)):
            placed, planned = self.plan(network, tactics)
        our_own = {name: tactic for name, tactic in tactics.items() if tactic not in library.TACTICS}
        return self._program(network, placed, planned, partial(self.compile, network, our_own))

    def _compile_probe(self, network: Network, write: Writer) -> CudaProgram:
        """A network of one layer, with a kernel of the caller's."""
        placed = place_network(network, _needs)
        launch = write(placed.layers[0])
        again = partial(self._compile_probe, network, write)
        if not self._load({launch.kernel}) and launch.kernel not in self._too_large:
            return again()
        return self._program(network, placed, [Planned(placed.layers[0], "probe", [launch])], again)

    def _program(
        self,
        network: Network,
        placed: PlacedNetwork,
        planned: Sequence[Planned],
        without_libraries: Callable[[], CudaProgram],
    ) -> CudaProgram:
        whole = {layer.name: layer for layer in network.layers}
        layers = [(whole.get(each.placed.layer.name, each.placed.layer), each.tactic) for each in planned]
        blamed = [whole.get(layer.name) or whole.get(name_of_whole(layer), layer) for layer, _ in layers]
        tickets = self._resources.overflows.issue(blamed, network.layers)
        segments = segment_steps([each.placed for each in planned], network, self._segments)
        steps: list[HostStep | Calls] = [
            segments.get(position) or [self._loaded(launch, tickets.first + position) for launch in each.launches]
            for position, each in enumerate(in_alternating_directions(planned))
        ]
        verdict = self._verdict(network, placed, planned)
        last = verdict and KernelCall(verdict, self._functions[verdict.kernel])
        compiled = Compiled(layers, [each.placed.layer.shape for each in planned], steps, tickets, last)
        with self._gpu:
            return CudaProgram(network, placed, compiled, self._resources, without_libraries)

    def precompile(self, choices: Iterable[tuple[Network, Mapping[str, str]]]) -> None:
        machine, choices = self._machine, list(choices)
        plans = ((network, *self.plan(network, tactics)) for network, tactics in choices)
        self._load({kernel for plan in plans for kernel in self._kernels(*plan)})
        if self._machine != machine:
            self.precompile(choices)

    def reserve(self, calls: Iterable[tuple[Program, Sequence[Shape]]]) -> None:
        self._resources.reserve([(program, shapes) for program, shapes in calls if isinstance(program, CudaProgram)])

    def device_inputs(self, feed: Mapping[str, Any], specs: Sequence[TensorSpec]) -> dict[str, Any]:
        return tensors.inputs_on_gpu(feed, {spec.name: spec.dtype for spec in specs}, self._gpu.index)

    def as_array(self, value: object, name: str) -> object:
        return tensors.as_tensor(value, name, self._gpu.index) if tensors.is_on_gpu(value) else value

    def check_fillable(self, value: object, spec: TensorSpec) -> None:
        if not tensors.can_be_filled(value, spec.name, spec.dtype, self._gpu.index):
            raise DataError(
                f"out[{spec.name!r}] must be a writable array of {spec.dtype}, or a contiguous one on the card."
            )

    def resident(self, array: np.ndarray) -> Resident:
        with self._gpu:
            memory = upload(self._gpu, array)
        return Resident(memory.address, array.shape, memory)

    def plan(self, network: Network, tactics: Mapping[str, str]) -> tuple[PlacedNetwork, list[Planned]]:
        placed = place_network(network, _needs)
        placed = routed(with_direct_stores(without_unread_rows(placed)))
        placed = with_siblings_together(placed)
        tactics = _still_suited(tactics, network, placed)
        makers = _stem_makers(placed)
        # A library's recording holds for one set of addresses, and they all move if any size does.
        has_terms = bool(network.state) or not all(is_fixed(*tensor.shape) for tensor in network.inputs)
        planned: list[Planned] = []
        for position, each in enumerate(placed.layers):
            offered = [name for name in self.tactics(each.layer) if not (has_terms and name in library.TACTICS)]
            tuned = tactics[each.layer.name] if tactics.get(each.layer.name) in offered else None
            if isinstance(each.layer.core, Segment | Concat):
                planned.append(Planned(each, offered[0], []))
            elif (chosen := tuned or offered[0]) in library.TACTICS:
                planned.append(Planned(each, chosen, library.launches(each, self._machine)))
            elif stem.is_stem(each.layer):
                maker = planned.pop().placed if position - 1 in makers else None
                staged = stem.stage(each, self._machine, maker)
                _, tactic, launches, _ = self._plan_layer(each, offered, tuned, staged)
                planned += [Planned(maker, "stem_input", [staged.launch])] if maker else []
                planned.append(Planned(each, tactic, launches if maker else [staged.launch, *launches], staged))
            else:
                planned.append(self._plan_layer(each, offered, tuned))
        planned = with_chains(placed, planned, tactics, self._machine, self._too_large)
        planned = with_merged_launches(placed, planned, self._machine, self._too_large)
        indirect = self._indirection(network, placed)
        return placed, [
            each._replace(launches=[*map(indirect, each.launches)]) for each in planned
        ] if network.state else planned

    def _indirection(self, network: Network, placed: PlacedNetwork) -> Callable[[Any], Launch]:
        """What a launch becomes in a context's program."""
        moving = {REPORT, *movable_ends(network, placed)} if network.state else ()

        def indirect(written: Launch) -> Launch:
            launch = with_arguments_in_memory(written, network.state, moving) if network.state else written
            self._as_written[launch.kernel] = written.kernel
            return launch

        return indirect

    def _plan_layer(
        self, placed: PlacedLayer, offered: Sequence[str], tuned: str | None, staged: stem.Staged | None = None
    ) -> Planned:
        """Each range of sizes that can occur gets its launches, which have no programs at other sizes.

        Only the compiler knows how much shared memory a tactic takes. One that took too much yields to the next.
        """
        layer, machine, generator = placed.layer, self._machine, GENERATORS[type(placed.layer.core)]
        write = partial(gemm_launches, staged=staged) if staged else generator.launches
        choices = generator.tactics(layer, machine)
        ranges = [(when, each.name, each) for when, each in generator.ranges(layer, tuned and choices[tuned], machine)]
        ours = (name for name in (tuned, *offered) if name and name not in library.TACTICS)
        used: dict[str, tuple[list[Launch], Any]] = {}
        passed: list[Any] = []
        is_open: Any = 1
        for when, name, tactic in ranges or ((True, name, choices[name]) for name in ours):
            if any(same(when, each) for each in (0, *passed)):
                continue
            launches, is_taken = used.get(name) or (write(placed, tactic, machine), 0)
            if self._too_large.isdisjoint(launch.kernel for launch in launches):
                used[name], is_open = (launches, is_taken + is_open * when), is_open * (1 - when)
                passed.append(when)
            if same(is_open, 0):
                conditional = [each.only_if(is_taken) for launches, is_taken in used.values() for each in launches]
                return Planned(placed, " or ".join(used), conditional)
        raise DeviceError(
            f"No kernel for layer {layer.name!r} fits the shared memory of the {self._gpu.name}. "
            "Use a narrower precision or another card, and report it."
        )

    def _loaded(self, launch: Launch | LibraryCall, ticket: int) -> KernelCall | LibraryCall:
        if isinstance(launch, LibraryCall):
            return launch
        return KernelCall(with_ticket(launch, ticket), self._functions[launch.kernel])

    def _verdict(self, network: Network, placed: PlacedNetwork, planned: Sequence[Planned]) -> Launch | None:
        is_needed = any(OVERFLOW in launch.buffers for each in planned for launch in each.launches)
        indirect = self._indirection(network, placed)
        return indirect(verdict_launch(spoilable_outputs(placed), self._machine)) if is_needed else None

    def _kernels(self, network: Network, placed: PlacedNetwork, planned: Sequence[Planned]) -> set[Kernel]:
        launches = [*(launch for each in planned for launch in each.launches), self._verdict(network, placed, planned)]
        return {launch.kernel for launch in launches if isinstance(launch, Launch)}

    def _load(self, wanted: set[Kernel]) -> bool:
        """Compile the kernels and put them on the GPU. False if their layers must be planned again."""
        hardware = self._machine.hardware
        kernels = wanted - self._functions.keys()
        try:
            binaries = compile_kernels(kernels, hardware.capability, self._processes)
        except OverlapError:
            self._machine = self._machine._replace(overlaps_int8=False)
            return False
        with self._gpu:
            for kernel, binary in binaries.items():
                if binary.shared_bytes > hardware.shared_bytes:
                    self._too_large |= {kernel, self._as_written.get(kernel, kernel)}
                else:
                    self._functions[kernel] = self._resources.load(binary)
        return self._too_large.isdisjoint(kernels)


def _needs(layer: Layer) -> Needs:
    return GENERATORS[type(layer.core)].needs(layer)


def _still_suited(tactics: Mapping[str, str], network: Network, placed: PlacedNetwork) -> dict[str, str]:
    """A tactic was tuned for the whole layer. One that has lost most of its rows gets the rule's."""
    sizes = {layer.name: typical(math.prod(layer.shape)) for layer in network.layers}
    layers = (each.layer for each in placed.layers)
    small = (layer for layer in layers if 2 * typical(math.prod(layer.shape)) < sizes.get(layer.name, 0))
    unsuited = {key for layer in small for key in (layer.name, chain_key(layer))}
    return {key: tactic for key, tactic in tactics.items() if key not in unsuited}


def _stem_makers(placed: PlacedNetwork) -> set[int]:
    """The positions of the elementwise layers that only make the input of a stem, which comes next."""
    uses = Counter(place.buffer for layer in placed.layers for place in layer.places)
    uses.update(place.buffer for place in placed.outputs.values() if place)
    return {
        position
        for position, (maker, reader) in enumerate(zip(placed.layers, placed.layers[1:], strict=False))
        if isinstance(maker.layer.core, Elementwise) and stem.is_stem(reader.layer) and (x := reader.inputs[0])
        if same(maker.outputs, (x,)) and uses[x.buffer] == 2 and not isinstance(maker, RoutedLayer)
    }
