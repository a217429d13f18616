"""Reads a GPU's clock, and what is holding it down, through NVML or a Jetson's sysfs. Nothing is ever set."""

import ctypes
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from halfstep.backends.cuda.driver import Gpu

_SM_CLOCK = 1
_THROTTLES = {0x4: "its power limit", 0x8: "a hardware slowdown", 0x60: "heat", 0x80: "a power brake"}
_JETSON_GPU = re.compile(r"[0-9a-f]+\.(gpu|ga10b)|gpu-gpc-0")


class Clock(NamedTuple):
    megahertz: int
    throttled_by: tuple[str, ...]
    power_mode: str | None = None
    """A Jetson's."""


def read_clock(gpu: Gpu, root: Path = Path("/")) -> Clock | None:
    """None where nothing will say. A Jetson may have NVML, but that knows nothing of its clock."""
    return _from_nvml(gpu) or _from_jetson(root)


def _from_nvml(gpu: Gpu) -> Clock | None:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if nvml.nvmlInit_v2():
        return None
    try:
        device, megahertz, reasons = ctypes.c_void_p(), ctypes.c_uint(), ctypes.c_uint64()
        failed = (
            nvml.nvmlDeviceGetHandleByPciBusId_v2(gpu.bus_address, ctypes.byref(device))
            or nvml.nvmlDeviceGetClockInfo(device, _SM_CLOCK, ctypes.byref(megahertz))
            or nvml.nvmlDeviceGetCurrentClocksThrottleReasons(device, ctypes.byref(reasons))
        )
    finally:
        nvml.nvmlShutdown()
    causes = tuple(cause for bits, cause in _THROTTLES.items() if reasons.value & bits)
    return None if failed else Clock(megahertz.value, causes)


def _from_jetson(root: Path) -> Clock | None:
    folders = [each for each in sorted(root.glob("sys/class/devfreq/*")) if _JETSON_GPU.fullmatch(each.name)]
    if not folders:
        return None
    now, least, most, offered = (
        [int(hertz) // 10**6 for hertz in re.findall(r"[0-9]+", _text(folders[0] / name))]
        for name in ("cur_freq", "min_freq", "max_freq", "available_frequencies")
    )
    if not (now and least and most):
        return None
    mode, causes = _power_mode(root), []
    coolers = (each for each in root.glob("sys/class/thermal/cooling_device*") if _cools_gpu(_text(each / "type")))
    if any(_text(each / "cur_state") not in ("", "0") for each in coolers):
        causes.append("heat")
    elif most[0] < max(offered, default=0):
        causes.append(f"its power mode ({mode})" if mode else "its power mode")
    if least < most:
        causes.append(f"a governor that moves it between {least[0]} and {most[0]} MHz (`jetson_clocks` stops that)")
    return Clock(now[0], tuple(causes), mode)


def _cools_gpu(kind: str) -> bool:
    return "gpu" in kind.lower() or "ga10b" in kind


def _power_mode(root: Path) -> str | None:
    """The name that `nvpmodel -q` gives, or else the number."""
    status = re.search(r"pmode:([0-9]+)", _text(root / "var/lib/nvpmodel/status"))
    if not status:
        return None
    number = int(status[1])
    named = re.search(rf"^\s*<\s*POWER_MODEL\s+ID={number}\s+NAME=(\w+)", _text(root / "etc/nvpmodel.conf"), re.M)
    return named[1] if named else str(number)


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""
