"""The processors and GPUs that a library can be built for, and what `create` must find in each."""

import platform
import re
import sys
from collections.abc import Iterable
from typing import NamedTuple

from halfstep.backends.cpu.isa import ARM_CAPABILITY_BITS, Isa, arm_family, current_isa, portable, x86_family
from halfstep.backends.cuda import driver
from halfstep.backends.cuda.driver import Hardware
from halfstep.errors import DeviceError, UsageError, check_choice

_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_NAMED = {isa.name: isa for isa in (*x86_family(_X86), *arm_family(_ARM))}
TARGETS = {
    "x86-64-v2": portable(_X86),
    "x86-64-v3": _NAMED.pop("avx2"),
    "x86-64-v4": _NAMED.pop("avx512"),
    "aarch64": portable(_ARM),
    **_NAMED,
}


class GpuTarget(NamedTuple):
    name: str
    hardware: Hardware
    """The count of SMs affects only speed."""
    host: Isa
    models: str
    """A pattern for the names of such GPUs."""
    driver_version: int = 0
    """Known only for one of this machine's."""

    @property
    def architecture(self) -> str:
        return f"cuda:sm_{self.hardware.capability}"

    def tuned_as(self, targets: Iterable[str]) -> str | None:
        """Of an engine's tuned targets, the latest on this very GPU, or else on one of its architecture."""
        timed = [each for each in targets if re.match(rf"cuda .*\b({self.models})(\b.*)? driver ", each)]
        own = [each for each in timed if each.startswith(f"cuda {self.name} driver ")]
        return next(reversed(own or timed), None)


def _gpu(capability: int, sm_count: int, shared_kib: int, triple: str, models: str) -> GpuTarget:
    return GpuTarget(f"sm_{capability} GPU", Hardware(capability, sm_count, shared_kib << 10), portable(triple), models)


GPU_TARGETS = {
    each.architecture: each
    for each in (
        _gpu(80, 108, 163, _X86, "A100|A800|A30"),
        _gpu(86, 72, 99, _X86, r"A2|A10G?|A16|A40|RTX 30[5-9]0|RTX A\d+"),
        _gpu(87, 16, 163, _ARM, "Orin"),
        _gpu(89, 58, 99, _X86, "L4|L20|L40S?|RTX 40[5-9]0|Ada"),
        _gpu(90, 132, 227, _X86, "H20|H100|H800|G?H200"),
    )
}

_EAX, _EBX, _ECX, _EDX = range(4)
_CPUID_BITS = {
    (1, 0, _ECX): {
        "sse3": 0,
        "ssse3": 9,
        "cx16": 13,
        "sse4.1": 19,
        "sse4.2": 20,
        "popcnt": 23,
        "fma": 12,
        "movbe": 22,
        "osxsave": 27,
        "avx": 28,
        "f16c": 29,
    },
    (0x80000001, 0, _ECX): {"sahf": 0, "lzcnt": 5},
    (7, 0, _EBX): {"bmi": 3, "avx2": 5, "bmi2": 8},
    (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5},
    (7, 0, _ECX): {"avx512vnni": 11},
    (7, 0, _EDX): {"amx-bf16": 22, "amx-tile": 24, "amx-int8": 25},
}
_CPUID_BITS[7, 0, _EBX] |= {"avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31}
"""By leaf, subleaf and register."""
_V2 = ("sse3", "ssse3", "cx16", "sse4.1", "sse4.2", "popcnt", "sahf")
_V3 = (*_V2, "avx", "osxsave", "movbe", "lzcnt", "bmi")
_IMPLIED = {"x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": (*_V3, "avx512cd")}
_XCR0_BITS = {"avx2": 0x6, "avx512f": 0xE0, "amx-tile": 0x60000}


def target_name(target: str | None) -> str:
    """A processor's, in `TARGETS`. The default is this machine's."""
    if target is None:
        isa = current_isa()
        own = [name for name, each in TARGETS.items() if (each.name, machine_of(each)) == (isa.name, machine_of(isa))]
        if sys.platform != "linux" or not own:
            raise UsageError("A C library is for Linux on x86-64 or AArch64. Name its processor with --target.")
        return own[0]
    return check_choice("--target", target, (*TARGETS, "cuda", *GPU_TARGETS))


def gpu_target(target: str | None) -> GpuTarget | None:
    """None unless it names an architecture, or one of this machine's GPUs."""
    if not (own := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", str(target))):
        return GPU_TARGETS.get(str(target))
    try:
        gpu = driver.open_gpu(int(own[1] or 0))
    except DeviceError as error:
        raise DeviceError(
            f"{str(error).partition('. ')[0].rstrip('.')}. To export for another machine's GPU, name it with --target: "
            f"{', '.join(GPU_TARGETS)}. For a CPU, give --device cpu."
        ) from None
    known = GPU_TARGETS.get(f"cuda:sm_{gpu.hardware.capability}")
    models = "|".join([re.escape(gpu.name), *([known.models] if known else [])])
    host = portable(_ARM if platform.machine() == "aarch64" else _X86)
    return GpuTarget(gpu.name, gpu.hardware, host, models, gpu.driver_version)


def machine_of(isa: Isa) -> str:
    return isa.triple.partition("-")[0]


def feature_bits(isa: Isa) -> list[tuple[str, int, int, int, int]]:
    """Each feature with CPUID's leaf, subleaf, register and bit. On Arm, with three zeros and its bit of AT_HWCAP."""
    if isa.has("neon"):
        return [(name, 0, 0, 0, ARM_CAPABILITY_BITS[name]) for name in isa.features if name != "neon"]
    places = {name: (*place, bit) for place, bits in _CPUID_BITS.items() for name, bit in bits.items()}
    return [(name, *places[name]) for name in (*isa.features, *_IMPLIED[isa.cpu])]


def saved_registers(isa: Isa) -> int:
    """The bits of XCR0 with which an x86 system says that it keeps the registers that the kernels use."""
    return sum(bits for feature, bits in _XCR0_BITS.items() if isa.has(feature))
