"""TensorRT's tools take the GPU without being asked."""

import ctypes
import sys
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
    if not (find_spec("torch") and find_spec("triton")):
        return False
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")  # Far quicker than importing torch.
    except OSError:
        return False
    import torch

    return torch.cuda.is_available()
