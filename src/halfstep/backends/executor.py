"""The host's side of a call on any device: the order of its stages, the layers run in Python, and its outputs."""

import copy
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from halfstep.backends.layout import PlacedLayer, PlacedNetwork
from halfstep.backends.overflow import overflow_ignored, watched_call
from halfstep.backends.segments import Segments, check_result
from halfstep.backends.strided import Buffer, Strided
from halfstep.errors import DataError
from halfstep.ir.graph import Shape
from halfstep.ir.sizes.arithmetic import is_fixed, typical
from halfstep.ir.sizes.solving import at_shapes
from halfstep.ir.sizes.terms import same
from halfstep.layers.kinds import Gather, Layer, Network, Segment
from halfstep.layers.tensor import Tensor

Stage = TypeVar("Stage")
"""A device's own kind of stage: kernel launches that need no Python between them."""
Held = dict[Tensor, Any]
"""What the host holds during a call: the inputs, and the tensors that have no place on the device."""


class HostStep(NamedTuple):
    """A layer that a Python function computes from the values of its `reads`."""

    position: int
    placed: PlacedLayer
    compute: Callable[[Sequence[Any]], Sequence[Any]]

    @staticmethod
    def unplaced(position: int, layer: Layer, compute: Callable[[Sequence[Any]], Sequence[Any]]) -> "HostStep":
        nowhere = PlacedLayer(layer, (None,) * len(layer.reads), (), (None,) * len(layer.outputs))
        return HostStep(position, nowhere, compute)


class Call(Generic[Stage]):
    """One call's use of a device. As it stands it uses none, which suits a program of unplaced host steps."""

    def start(self, held: Held, out: Mapping[str, Any] | None) -> None:
        """Give the kernels the inputs, and memory for the outputs. `out` is None if the results are not wanted."""

    def launch(self, stage: Stage) -> None:
        raise NotImplementedError

    def time(self, stage: Stage, seconds: list[float]) -> None:
        """Run a stage, and add each of its layers' time at the layer's position."""
        raise NotImplementedError

    def shape(self, place: Strided) -> Shape:
        """In this call, where it has terms."""
        return place.shape

    def read(self, place: Strided) -> np.ndarray:
        """A host array that has the tensor from the next `check` until the call ends."""
        raise NotImplementedError

    def write(self, place: Strided, value: np.ndarray) -> None:
        raise NotImplementedError

    def check(self) -> None:
        """Wait for the kernels, and raise what they have reported: a bad index, or an overflow."""

    def finish(self, held: Held, out: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs that have a place on the device."""
        return {}

    def exported(self, result: object) -> object:
        """An output that the host made, moved to where the caller gets the others."""
        return result

    def end(self) -> None:
        """Give back the arena, however the call went."""


class Executor(Generic[Stage]):
    """A `Program`. One for a device overrides `_open`."""

    def __init__(
        self,
        network: Network,
        layers: list[tuple[Layer, str]],
        stages: Sequence[HostStep | Stage],
        placed_outputs: Collection[str] = (),
    ) -> None:
        self.layers = layers
        self._network, self._stages = network, stages
        self._timed_stages = stages
        steps = [stage for stage in stages if isinstance(stage, HostStep)]
        from_segments = {t for layer in network.layers if isinstance(layer.core, Segment) for t in layer.outputs}
        counts = Counter(network.outputs.values())
        self._held_outputs = [
            (name, tensor, tensor not in from_segments or counts[tensor] > 1)
            for name, tensor in network.outputs.items()
            if name not in placed_outputs
        ]
        """Each with whether it may share memory with an input, a constant or another output."""
        kept = {tensor.root for tensor in (*network.inputs, *network.outputs.values())}
        last_readers = {tensor.root: step.position for step in steps for tensor in step.placed.layer.reads}
        self._spent: dict[int, list[Tensor]] = {step.position: [] for step in steps}
        for tensor in last_readers.keys() - kept:
            self._spent[last_readers[tensor]].append(tensor)

    def run(self, inputs: Sequence[Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        return self._complete(self._open(inputs, out or {}), inputs, out or {})

    def _complete(self, call: Call[Stage], inputs: Sequence[Any], out: Mapping[str, Any]) -> dict[str, Any]:
        try:
            held = dict(zip(self._network.inputs, inputs, strict=True))
            call.start(held, out)
            for stage in self._stages:
                if isinstance(stage, HostStep):
                    self._run_on_host(stage, call, held)
                else:
                    call.launch(stage)
            results = call.finish(held, out)
            if not self._held_outputs:
                return results
            for name, tensor, is_shared in self._held_outputs:
                result = deliver(name, self._read(tensor, held), out, is_shared)
                results[name] = result if result is out.get(name) else call.exported(result)
            return {name: results[name] for name in self._network.outputs}
        finally:
            call.end()

    @overflow_ignored()
    def profile(self, inputs: Sequence[Any]) -> list[float]:
        held, seconds = dict(zip(self._network.inputs, inputs, strict=True)), [0.0] * len(self.layers)
        call = self._open(inputs, {})
        try:
            call.start(held, None)
            for stage in self._timed_stages:
                if isinstance(stage, HostStep):
                    started = time.perf_counter()
                    self._run_on_host(stage, call, held)
                    call.check()
                    seconds[stage.position] += time.perf_counter() - started
                else:
                    call.time(stage, seconds)
            call.check()
            return seconds
        finally:
            call.end()

    def _open(self, inputs: Sequence[Any], out: Mapping[str, Any]) -> Call[Stage]:
        return Call()

    def _read(self, tensor: Tensor, held: Held) -> Any:
        """An empty tensor is stored nowhere, and its other sizes may be terms."""
        if tensor in held or tensor.is_unsized or not same(tensor.size, 0):
            return read(tensor, held)
        shapes = (getattr(held[each], "shape", ()) for each in self._network.inputs)
        return np.empty(tensor.shape if is_fixed(*tensor.shape) else at_shapes(tensor.shape, [*shapes]), tensor.dtype)

    def _run_on_host(self, step: HostStep, call: Call[Stage], held: Held) -> None:
        position, placed, compute = step
        values = [
            call.read(place) if place and tensor.value is None else self._read(tensor, held)
            for tensor, place in zip(placed.layer.reads, placed.inputs, strict=True)
        ]
        call.check()
        for tensor, place, result in zip(placed.layer.outputs, placed.outputs, compute(values), strict=True):
            if place:
                check_result(tensor, result, call.shape(place))
                call.write(place, result)
            else:
                held[tensor] = result
        for tensor in self._spent[position]:
            held.pop(tensor, None)


def segment_steps(layers: Sequence[PlacedLayer], network: Network, segments: Segments) -> dict[int, HostStep]:
    """By their positions among the layers."""
    return {
        position: HostStep(position, placed, watched_call(segments, placed.layer, network.layers))
        for position, placed in enumerate(layers)
        if isinstance(placed.layer.core, Segment)
    }


def movable_buffers(placed: PlacedNetwork, least_bytes: int) -> set[Buffer]:
    """The inputs and outputs that kernels can use where the caller has them. Smaller ones are quicker to copy."""
    ends = placed.ends
    uses = Counter(place.buffer for place in (*ends, *placed.in_segments))
    whole = (place.buffer for place in ends if same(place.nbytes, place.buffer.nbytes))
    return {
        buffer
        for buffer in whole
        if buffer.data is None and uses[buffer] == 1 and typical(buffer.nbytes) >= least_bytes
    }


def state_buffers(network: Network, placed: PlacedNetwork, tensors: Collection[Tensor]) -> set[Buffer]:
    """Those of these inputs and outputs that kernels can use where a context has them, however small they are."""
    ends = zip((*network.inputs, *network.outputs.values()), (*placed.inputs, *placed.outputs.values()), strict=True)
    return movable_buffers(placed, 0) & {place.buffer for tensor, place in ends if place and tensor in tensors}


def read(tensor: Tensor, stored: Mapping[Tensor, Any]) -> Any:
    if tensor.value is not None:
        return tensor.value
    if tensor.source and same(tensor.size, 0):
        return np.empty(tensor.shape, tensor.dtype)
    array = stored[tensor.root]
    for view in tensor.views:
        array = view.apply(array)
    return array


def deliver(name: str, result: Any, out: Mapping[str, Any] | None, is_shared: bool = False) -> Any:
    """The caller's array filled with a result. Where none fits, the result itself, or a copy of a shared one."""
    is_array = isinstance(result, np.ndarray)
    if out and is_array and isinstance(target := out.get(name), np.ndarray) and target.shape == result.shape:
        target[...] = result
        return target
    if not is_shared:
        return result
    return result.copy() if is_array else copy.deepcopy(result)


class IndexOutsideError(DataError):
    node_names: list[str]


def index_error(layer: Layer) -> DataError:
    if isinstance(layer.core, Gather) and layer.core.divider:
        return DataError(f"Node {layer.core.divider!r} divides an integer by zero. Check the model's integer inputs.")
    message = f"Node {layer.name!r} was given an index outside its data. Check the model's integer inputs."
    error = IndexOutsideError(message)
    error.node_names = [node.name for node in layer.nodes]
    return error
