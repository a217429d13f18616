"""The CUDA driver: a GPU, and its memory, streams and events. Each is released when it is no longer referred to."""

import ctypes
import weakref
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np

from halfstep.errors import DeviceError

OLDEST_DRIVER = 12040
_OLDEST_CAPABILITY = 80
_OUT_OF_MEMORY, _NO_DEVICE, _NOT_READY = 2, 100, 600
_SM_COUNT, _MAJOR, _MINOR, _SHARED_BYTES = 16, 75, 76, 97  # CUdevice_attribute
_MEMORY_KILOHERTZ, _BUS_BITS = 36, 37
_NON_BLOCKING, _UNTIMED, _MAPPED = 1, 2, 2  # Flags of a stream, an event and pinned memory.
_HOST, _DEVICE = 1, 2  # CUmemorytype
_USE_THE_CPU = "Use --device cpu, or a machine with an NVIDIA card and its driver."


class Hardware(NamedTuple):
    capability: int
    """90 for compute capability 9.0."""
    sm_count: int
    shared_bytes: int
    """The most shared memory that one program can have."""

    @property
    def is_hopper_or_newer(self) -> bool:
        """Such a GPU has a tensor memory accelerator (TMA), and can start a kernel while the one before it finishes."""
        return self.capability >= 90

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89


class Gpu:
    """Calls need the GPU to be current in the calling thread: use it as a context manager."""

    def __init__(self, library: ctypes.CDLL, index: int) -> None:
        self._library, self.index, self.name = library, index, "NVIDIA card"
        if self.status("cuInit", 0) == _NO_DEVICE:
            raise DeviceError(f"The NVIDIA driver finds no card. Check CUDA_VISIBLE_DEVICES. {_USE_THE_CPU}")
        self.call("cuInit", 0)
        self.driver_version = self.result("cuDriverGetVersion")
        if self.driver_version < OLDEST_DRIVER:
            raise DeviceError("The NVIDIA driver is older than CUDA 12.4. Update it, or use --device cpu.")
        if index >= (count := self.result("cuDeviceGetCount")):
            gpus = ", ".join(f"cuda:{each}" for each in range(count))
            raise DeviceError(f"There is no card cuda:{index}. This machine has: {gpus}.")

        self._device = device = self.result("cuDeviceGet", index)
        self.name = self._text("cuDeviceGetName").decode(errors="replace")
        major, minor, sm_count, shared_bytes = (
            self.result("cuDeviceGetAttribute", each, device) for each in (_MAJOR, _MINOR, _SM_COUNT, _SHARED_BYTES)
        )
        self.hardware = Hardware(major * 10 + minor, sm_count, shared_bytes)
        if self.hardware.capability < _OLDEST_CAPABILITY:
            raise DeviceError(
                f"The {self.name} has compute capability {major}.{minor}, and the kernels need 8.0 (Ampere) or newer. "
                "Use another card, or --device cpu."
            )
        self._context = self.result("cuDevicePrimaryCtxRetain", device)

    @property
    def bus_address(self) -> bytes:
        return self._text("cuDeviceGetPCIBusId")

    @property
    def bytes_per_second(self) -> float:
        """The peak bandwidth of the GPU's memory, which moves data twice in a cycle."""
        kilohertz, bits = (
            self.result("cuDeviceGetAttribute", each, self._device) for each in (_MEMORY_KILOHERTZ, _BUS_BITS)
        )
        return 2 * 1000 * kilohertz * bits / 8

    def _text(self, function: str) -> bytes:
        text = ctypes.create_string_buffer(256)
        self.call(function, ctypes.addressof(text), len(text), self._device)
        return text.value

    def __enter__(self) -> None:
        self.call("cuCtxPushCurrent_v2", self._context)

    def __exit__(self, *error: object) -> None:
        self.result("cuCtxPopCurrent_v2")

    def status(self, function: str, *arguments: int) -> int:
        """Every argument is a handle, an address or a whole number, and all of those travel as 64-bit words."""
        return getattr(self._library, function)(*map(ctypes.c_uint64, arguments))

    def call(self, function: str, *arguments: int) -> None:
        if status := self.status(function, *arguments):
            raise self.error(function, status)

    def address_of(self, function: str) -> int:
        """For native code to call."""
        return ctypes.cast(getattr(self._library, function), ctypes.c_void_p).value or 0

    def result(self, function: str, *arguments: int) -> int:
        """Call a function that writes its result through its first argument."""
        word = ctypes.c_uint64()
        self.call(function, ctypes.addressof(word), *arguments)
        return word.value

    def release_with(self, owner: object, function: str, handle: int) -> None:
        weakref.finalize(owner, self._release, function, handle).atexit = False

    def _release(self, function: str, handle: int) -> None:
        with suppress(DeviceError), self:  # After a fork or a fault there is nothing left to release.
            self.call(function, handle)

    def error(self, function: str, status: int) -> DeviceError:
        if status == _OUT_OF_MEMORY:
            return DeviceError(
                f"The {self.name} (cuda:{self.index}) is out of memory. Use a smaller batch or a narrower precision, "
                "or free what other programs hold there (in PyTorch, with torch.cuda.empty_cache())."
            )
        text = ctypes.c_char_p()
        self.status("cuGetErrorString", status, ctypes.addressof(text))
        return DeviceError(
            f"The NVIDIA driver failed in {function}: {(text.value or b'unknown error').decode()} (error {status}). "
            "Check the card with nvidia-smi. A process that was forked after using CUDA cannot use it: spawn it."
        )


@cache
def open_gpu(index: int) -> Gpu:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise DeviceError(f"There is no NVIDIA driver here (libcuda.so.1 cannot be loaded). {_USE_THE_CPU}") from None
    return Gpu(library, index)


class Memory:
    def __init__(self, gpu: Gpu, nbytes: int) -> None:
        self.nbytes, self.address = nbytes, gpu.result("cuMemAlloc_v2", max(nbytes, 1))
        gpu.release_with(self, "cuMemFree_v2", self.address)


class Pinned:
    """Host memory that the GPU can copy to and from, and that kernels can address."""

    def __init__(self, gpu: Gpu, nbytes: int) -> None:
        self.nbytes, self.address = nbytes, gpu.result("cuMemHostAlloc", max(nbytes, 1), _MAPPED)
        block = (ctypes.c_uint8 * nbytes).from_address(self.address)
        gpu.release_with(block, "cuMemFreeHost", self.address)
        self._bytes = np.ctypeslib.as_array(block)

    def view(self, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return np.ndarray(shape, dtype, self._bytes, offset)


class Rows(NamedTuple):
    """One side of a copy of evenly spaced rows."""

    address: int
    pitch: int
    is_on_gpu: bool

    @property
    def words(self) -> tuple[int, ...]:
        """Its half of a CUDA_MEMCPY2D."""
        memory = (_DEVICE, 0, self.address) if self.is_on_gpu else (_HOST, self.address, 0)
        return 0, 0, *memory, 0, self.pitch


class Stream:
    """A queue of work: a new one, or the caller's if a handle is given."""

    def __init__(self, gpu: Gpu, handle: int | None = None) -> None:
        self.gpu = gpu
        self.handle = gpu.result("cuStreamCreate", _NON_BLOCKING) if handle is None else handle
        if handle is None:
            gpu.release_with(self, "cuStreamDestroy_v2", self.handle)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        if nbytes:
            self.gpu.call("cuMemcpyAsync", target, source, nbytes, self.handle)

    def copy_rows(self, target: Rows, source: Rows, nbytes: int, count: int) -> None:
        copy = (ctypes.c_uint64 * 16)(*source.words, *target.words, nbytes, count)
        self.gpu.call("cuMemcpy2DAsync_v2", ctypes.addressof(copy), self.handle)

    def finish(self) -> None:
        self.gpu.call("cuStreamSynchronize", self.handle)

    def wait_for(self, event: "Event") -> None:
        self.gpu.call("cuStreamWaitEvent", self.handle, event.handle, 0)


class Event:
    def __init__(self, gpu: Gpu, timed: bool = True) -> None:
        self._gpu, self.handle = gpu, gpu.result("cuEventCreate", 0 if timed else _UNTIMED)
        gpu.release_with(self, "cuEventDestroy_v2", self.handle)

    def record(self, stream: Stream) -> None:
        self._gpu.call("cuEventRecord", self.handle, stream.handle)

    def wait(self) -> None:
        self._gpu.call("cuEventSynchronize", self.handle)

    @property
    def has_happened(self) -> bool:
        return self._gpu.status("cuEventQuery", self.handle) != _NOT_READY

    def seconds_since(self, start: "Event") -> float:
        milliseconds = ctypes.c_float()
        self._gpu.call("cuEventElapsedTime", ctypes.addressof(milliseconds), start.handle, self.handle)
        return milliseconds.value / 1000


def upload(gpu: Gpu, array: np.ndarray) -> Memory:
    array = np.ascontiguousarray(array)
    memory, stream = Memory(gpu, array.nbytes), Stream(gpu)
    stream.copy(memory.address, array.ctypes.data, array.nbytes)
    stream.finish()
    return memory
