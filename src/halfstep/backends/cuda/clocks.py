"""Reads a card's clock, and what is holding it down, through NVML. Nothing is ever set."""

import ctypes
from typing import NamedTuple

from halfstep.backends.cuda.driver import Card

_PROCESSOR_CLOCK = 1
_THROTTLES = {0x4: "its power limit", 0x8: "a hardware slowdown", 0x60: "heat", 0x80: "a power brake"}


class Clock(NamedTuple):
    megahertz: int
    throttled_by: tuple[str, ...]


def read_clock(card: Card) -> Clock | None:
    """None where there is no NVML, or it will not say."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if nvml.nvmlInit_v2():
        return None
    try:
        device, megahertz, reasons = ctypes.c_void_p(), ctypes.c_uint(), ctypes.c_uint64()
        failed = (
            nvml.nvmlDeviceGetHandleByPciBusId_v2(card.bus_address, ctypes.byref(device))
            or nvml.nvmlDeviceGetClockInfo(device, _PROCESSOR_CLOCK, ctypes.byref(megahertz))
            or nvml.nvmlDeviceGetCurrentClocksThrottleReasons(device, ctypes.byref(reasons))
        )
    finally:
        nvml.nvmlShutdown()
    causes = tuple(cause for bits, cause in _THROTTLES.items() if reasons.value & bits)
    return None if failed else Clock(megahertz.value, causes)
