"""TensorRT's tools take the GPU without being asked."""

import ctypes
from importlib.util import find_spec

from halfstep.errors import DeviceError


def default_device(gpu: int = 0) -> str:
    """That GPU, or the CPU on a machine that has none."""
    if _has_gpu():
        return f"cuda:{gpu}" if gpu else "cuda"
    if gpu:
        raise DeviceError(f"There is no CUDA device {gpu} that Halfstep can use. Ask for device 0 to use the CPU.")
    return "cpu"


def _has_gpu() -> bool:
    """One that is too old counts too, so that opening it says why."""
    if not find_spec("triton"):
        return False
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return False
    return not (driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))) and count.value > 0
