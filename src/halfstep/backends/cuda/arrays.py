"""Tensors stay on the GPU between one call's programs, as PyTorch's. Without PyTorch they pass through the host."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from halfstep.backends.arrays import Arrays
from halfstep.backends.cuda import tensors
from halfstep.backends.cuda.blocks import BlockPool, GpuBlock
from halfstep.backends.cuda.driver import Stream
from halfstep.backends.cuda.overflow import Overflows
from halfstep.backends.cuda.queue import CudaQueue
from halfstep.backends.overflow import is_overflow_ignored
from halfstep.ir.graph import Shape
from halfstep.ir.lazy import cached_property
from halfstep.layers.tensor import NATIVE_DTYPES


class CudaArrays(Arrays):
    def __init__(self, blocks: BlockPool, overflows: Overflows) -> None:
        self._gpu, self._index, self._blocks, self._overflows = blocks.gpu, blocks.gpu.index, blocks, overflows

    @cached_property
    def _has_torch(self) -> bool:
        return tensors.has_torch()

    def is_on_device(self, value: object) -> bool:
        return tensors.is_on_gpu(value)

    def to_device(self, value: Any) -> Any:
        """A single number is as quick to copy when a kernel needs it, and is mostly for the host."""
        is_worth_moving = isinstance(value, np.ndarray) and value.size > 1 and value.dtype in NATIVE_DTYPES
        return tensors.to_gpu(value, self._index) if is_worth_moving and self._has_torch else value

    def to_host(self, value: Any) -> Any:
        return tensors.to_host(value, "", self._index) if tensors.is_on_gpu(value) else value

    def dtype(self, value: Any) -> np.dtype:
        return tensors.numpy_dtype(value.dtype) if tensors.is_on_gpu(value) else value.dtype

    def stack(self, values: Sequence[Any], axis: int) -> Any:
        if not any(map(tensors.is_on_gpu, values)):
            return np.stack(values, axis)
        return tensors.cuda_torch().stack([tensors.to_gpu(each, self._index) for each in values], axis)

    def deliver(self, name: str, result: Any, out: Any, is_shared: bool, to_device: bool) -> Any:
        target = out.get(name) if out else None
        fits = target is not None and tuple(getattr(target, "shape", [-1])) == tuple(getattr(result, "shape", ()))
        if fits and tensors.is_on_gpu(target):
            tensors.as_tensor(target, name, self._index).copy_(tensors.to_gpu(result, self._index))
            return target
        if not tensors.is_on_gpu(result):
            result = super().deliver(name, result, out, is_shared, to_device)
            return tensors.to_gpu(result, self._index) if to_device and not fits else result
        if fits or not to_device:
            return super().deliver(name, self.to_host(result), out, False, to_device)
        return result.clone() if is_shared else result

    def check(self) -> None:
        if not is_overflow_ignored():
            self._overflows.raise_if_any_was_late()

    def wait_and_check(self) -> None:
        if (handle := tensors.current_stream(self._index)) is not None:
            with self._gpu:
                Stream(self._gpu, handle).finish()
        self.check()

    def empty_state(self, shape: Shape, dtype: np.dtype) -> GpuBlock:
        return self._blocks.empty(shape, dtype)

    def as_state(self, result: Any) -> GpuBlock:
        if isinstance(result, GpuBlock):
            return result
        block = self.empty_state(tuple(result.shape), self.dtype(result))
        block[(slice(None),) * len(block.shape)] = self.to_host(result)
        return block

    def new_queue(self) -> CudaQueue:
        return CudaQueue(self._gpu)
