"""The caller's arrays on the GPU. PyTorch speaks DLPack for us, and is imported only once such an array is met."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from halfstep.errors import DataError, DeviceError
from halfstep.layers.tensor import BF16

if TYPE_CHECKING:
    from torch import Tensor

_DLPACK_CUDA, _DLPACK_MANAGED = _DLPACK_ON_GPU = 2, 13  # DLDeviceType
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Resident(NamedTuple):
    """A dense array on the GPU, which lasts as long as its owner."""

    address: int
    shape: tuple[int, ...]
    owner: object


class _ManagedArray(NamedTuple):
    """PyTorch refuses managed memory. Every GPU can address it, so it is passed off as the memory of one."""

    array: Any
    gpu: int

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self.gpu

    def __dlpack__(self, stream: int | None = None, **_: object) -> object:
        capsule = self.array.__dlpack__(stream=stream)
        device = _capsule_pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)  # It follows the data pointer.
        (ctypes.c_int32 * 2).from_address(device)[:] = [*self.__dlpack_device__()]
        return capsule


def is_on_gpu(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return False
    if isinstance(value, Resident) or getattr(value, "is_cuda", False):
        return True
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in _DLPACK_ON_GPU


@cache
def cuda_torch() -> ModuleType:
    torch = import_module("torch") if find_spec("torch") else None
    if torch is None or not torch.cuda.is_available():
        raise DeviceError("Arrays on the card need PyTorch with CUDA. Install it, or give NumPy arrays.")
    return torch


def has_torch() -> bool:
    """Asking starts CUDA, after which a forked child cannot use it."""
    with suppress(DeviceError):
        return bool(cuda_torch())
    return False


@cache
def numpy_dtype(dtype: object) -> np.dtype:
    name = str(dtype).removeprefix("torch.")
    return BF16 if name == "bfloat16" else np.dtype(name if name in np.sctypeDict else object)


@cache
def _torch_dtype(dtype: np.dtype) -> Any:
    return getattr(cuda_torch(), dtype.name)


def as_tensor(value: object, name: str, index: int) -> Tensor:
    """The same memory as a PyTorch tensor, in order with PyTorch's current stream."""
    torch = cuda_torch()
    tensor = value if isinstance(value, torch.Tensor) else _from_dlpack(torch, value, name, index)
    if tensor.get_device() != index:
        raise DataError(f"{name!r} is on {tensor.device}, but the engine is on cuda:{index}. Move it there.")
    return tensor


def _from_dlpack(torch: ModuleType, value: Any, name: str, index: int) -> Tensor:
    if min(getattr(value, "strides", None) or [0]) < 0:  # PyTorch would end the process.
        raise DataError(f"{name!r} has a negative stride, as a reversed view does. Pass a contiguous copy.")
    try:
        is_managed = value.__dlpack_device__()[0] == _DLPACK_MANAGED
        return torch.from_dlpack(_ManagedArray(value, index) if is_managed else value)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise DataError(
            f"{name!r} cannot be shared through DLPack ({error}). Pass a PyTorch tensor or a NumPy array."
        ) from error


def resident(value: object, name: str, index: int) -> Resident:
    if isinstance(value, Resident):
        return value
    tensor = as_tensor(value, name, index).contiguous()
    return Resident(tensor.data_ptr(), tensor.shape, tensor)


def current_stream(index: int) -> int | None:
    """None if the arrays are not the caller's, but copies that tuning made."""
    torch = sys.modules.get("torch")
    # Triton asks in this way too. The public function makes an object, which takes a tenth of a small model's call.
    return torch._C._cuda_getCurrentRawStream(index) if torch and torch.cuda.is_initialized() else None


def empty(shape: tuple[int, ...], dtype: np.dtype, index: int) -> Tensor:
    torch = cuda_torch()
    try:
        return torch.empty(shape, dtype=_torch_dtype(dtype), device=index)
    except torch.OutOfMemoryError:
        raise DeviceError(f"cuda:{index} is out of memory for the outputs. Use a smaller batch.") from None


def to_host(value: object, name: str, index: int) -> np.ndarray:
    tensor = as_tensor(value, name, index).detach().cpu()
    dtype = numpy_dtype(tensor.dtype)
    return tensor.view(cuda_torch().int16).numpy().view(BF16) if dtype == BF16 else tensor.numpy()


def to_gpu(result: object, index: int) -> Any:
    """A result from the host. Strings, sequences and the like have no tensor, and stay as they are."""
    if not isinstance(result, np.ndarray) or (result.dtype.kind not in "biuf" and result.dtype != BF16):
        return result
    dense = np.asarray(result, order="C")
    if result.dtype == BF16:
        return cuda_torch().tensor(dense.view(np.int16), device=index).view(_torch_dtype(BF16))
    return cuda_torch().tensor(dense, device=index)


def inputs_on_gpu(feed: Mapping[str, object], dtypes: Mapping[str, np.dtype], index: int) -> dict[str, Tensor]:
    found = {name: as_tensor(feed[name], name, index) for name in dtypes if is_on_gpu(feed.get(name))}
    for name, tensor in found.items():
        if numpy_dtype(tensor.dtype) != dtypes[name]:
            raise DataError(f"Input {name!r} has type {tensor.dtype}, but the model takes {dtypes[name]}. Convert it.")
    return found


def can_be_filled(value: object, name: str, dtype: np.dtype, index: int) -> bool:
    if not is_on_gpu(value) or not hasattr(value, "shape"):
        return False
    tensor = as_tensor(value, name, index)
    return numpy_dtype(tensor.dtype) == dtype and tensor.is_contiguous()
