"""On a GPU, a Python plugin takes and gives PyTorch's tensors, in order with PyTorch's current stream."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from halfstep.backends.cuda import tensors
from halfstep.backends.cuda.call import CudaCall
from halfstep.backends.executor import HostStep
from halfstep.backends.segments import check_result
from halfstep.backends.strided import Strided
from halfstep.layers.kinds import PluginCall
from halfstep.ops.plugins.calls import PluginArrays, PluginCaller
from halfstep.ops.types import PartialType


@dataclass(frozen=True)
class TorchArrays(PluginArrays):
    """A result may also be a NumPy array, or any array on this GPU that speaks DLPack."""

    index: int

    def from_host(self, array: np.ndarray) -> Any:
        moved = tensors.to_gpu(array, self.index) if tensors.has_torch() else array
        return super().from_host(array) if moved is array else moved

    def to_host(self, result: Any) -> np.ndarray:
        return tensors.to_host(result, "", self.index) if tensors.is_on_gpu(result) else super().to_host(result)

    def type_of(self, value: Any) -> PartialType | None:
        if not tensors.is_on_gpu(value):
            return super().type_of(value)
        tensor = tensors.as_tensor(value, "result", self.index)
        return PartialType(tensors.numpy_dtype(tensor.dtype), tuple(tensor.shape))

    def on_device(self) -> AbstractContextManager:
        return tensors.cuda_torch().cuda.device(self.index) if tensors.has_torch() else super().on_device()


class GpuPlugin:
    """The plugin gets copies and its results are copied, all on the GPU, so it never holds the arena's memory."""

    def __init__(self, step: HostStep, arrays: TorchArrays) -> None:
        self._placed, self._arrays = step.placed, arrays
        layer = step.placed.layer
        assert isinstance(layer.core, PluginCall)
        self._caller = PluginCaller(layer.core.nodes[0], arrays)
        tensors.cuda_torch().cuda.init()  # Until then it has no current stream.
        self._constants = {
            at: tensors.to_gpu(tensor.value, arrays.index)
            for at, tensor in enumerate(layer.reads)
            if tensor.value is not None
        }

    def run(self, call: CudaCall, sources: Sequence[Strided | np.ndarray]) -> dict[Any, np.ndarray]:
        """The results that have no place on the GPU, by their tensors."""
        placed, index, unplaced = self._placed, self._arrays.index, {}
        call.check_if_watched()
        results = self._caller.with_own([self._input(call, at, source) for at, source in enumerate(sources)])
        for tensor, place, result in zip(placed.layer.outputs, placed.outputs, results, strict=True):
            if place is None:
                unplaced[tensor] = self._arrays.to_host(result)
                continue
            check_result(tensor, result, call.shape(place))
            moved = result if tensors.is_on_gpu(result) else tensors.to_gpu(np.asarray(result), index)
            dense, spot = tensors.resident(moved, tensor.name, index), call.binding.spots[place]
            call.stream.copy(spot.address, dense.address, spot.nbytes)
        return unplaced

    def _input(self, call: CudaCall, position: int, source: Strided | np.ndarray) -> Any:
        if tensors.is_on_gpu(constant := self._constants.get(position)):
            return tensors.as_tensor(constant, "", self._arrays.index).clone()
        if not isinstance(source, Strided):
            return self._arrays.from_host(np.asarray(source))
        spot = call.binding.spots[source]
        copy = tensors.empty(spot.shape, source.dtype, self._arrays.index)
        call.stream.copy(copy.data_ptr(), spot.address, spot.nbytes)
        return copy


def gpu_plugins(steps: Sequence[object], index: int) -> dict[int, GpuPlugin]:
    """By their positions among the layers. Without PyTorch there are none, and arrays pass through the host."""
    calls = [step for step in steps if isinstance(step, HostStep) and isinstance(step.placed.layer.core, PluginCall)]
    return {step.position: GpuPlugin(step, TorchArrays(index)) for step in calls if tensors.has_torch()}
