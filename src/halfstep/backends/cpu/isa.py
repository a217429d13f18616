"""The instruction sets that kernels are generated for, and which of them this processor has."""

import ctypes
import hashlib
import os
import platform
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile
from pathlib import Path

import llvmlite
import numpy as np

from halfstep.cache import cache_folder, read_entry, write_entry
from halfstep.errors import UsageError

AT_HWCAP = 16
ARM_CAPABILITY_BITS = {"fullfp16": 10, "dotprod": 20, "fp16fml": 23}


@dataclass(frozen=True)
class Isa:
    name: str
    triple: str
    cpu: str
    features: tuple[str, ...]
    lanes: int
    """Float32 values in a vector register."""
    registers: int

    def has(self, feature: str) -> bool:
        return feature in self.features

    def extended(self, name: str, *features: str) -> "Isa":
        return replace(self, name=name, features=self.features + features)


def portable(triple: str) -> Isa:
    """Plain vector IR with no intrinsics, for any processor that LLVM knows."""
    if triple.startswith("x86_64"):
        return Isa("generic", triple, "x86-64-v2", (), 4, 16)
    is_arm = triple.startswith(("aarch64", "arm64"))
    return Isa("generic", triple, "generic", ("neon",) if is_arm else (), 4, 32)


def arm_family(triple: str) -> list[Isa]:
    """Beyond plain NEON, which already converts FP16. GEMMs with FP16 sums are of no use, so Xavier gets neither."""
    dot = portable(triple).extended("neondot", "dotprod")
    return [dot, dot.extended("neonfhm", "fullfp16", "fp16fml")]


def arm_isas(triple: str, capabilities: int) -> tuple[Isa, ...]:
    """For a processor with these bits of Linux's AT_HWCAP."""
    features = {"neon", *(feature for feature, bit in ARM_CAPABILITY_BITS.items() if capabilities >> bit & 1)}
    return portable(triple), *(isa for isa in arm_family(triple) if features.issuperset(isa.features))


def x86_family(triple: str) -> list[Isa]:
    """From the oldest to the newest."""
    avx2 = Isa("avx2", triple, "x86-64-v3", ("avx2", "fma", "f16c", "bmi2"), 8, 16)
    avx512 = Isa("avx512", triple, "x86-64-v4", (*avx2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl"), 16, 32)
    vnni = avx512.extended("avx512vnni", "avx512vnni")
    bf16 = vnni.extended("avx512bf16", "avx512bf16")
    return [
        avx2,
        avx2.extended("avxvnni", "avxvnni"),
        avx512,
        vnni,
        bf16,
        bf16.extended("amx", "amx-tile", "amx-int8", "amx-bf16"),
    ]


@cache
def host_isas() -> tuple[Isa, ...]:
    """What this processor can run, from the oldest to the newest."""
    triple, _, *flags = _host()
    if not triple.startswith("x86_64"):
        plain = portable(triple)
        return arm_isas(triple, _arm_capabilities()) if plain.has("neon") else (plain,)
    usable = [isa for isa in x86_family(triple) if all(feature in flags for feature in isa.features)]
    return portable(triple), *(isa for isa in usable if not isa.has("amx-tile") or _amx_granted())


@cache
def _host() -> list[str]:
    """LLVM's triple, its name for the processor, and the features. They are cached, to save importing it."""
    path = (key := _processor_key()) and cache_folder() / "code" / f"host_{key}"
    if path and (known := read_entry(path)):
        return known.decode().split(",")
    import llvmlite.binding as llvm

    triple = llvm.get_process_triple()
    features = llvm.get_host_cpu_features() if triple.startswith("x86_64") else {}
    found = [triple, llvm.get_host_cpu_name(), *(name for name, is_present in features.items() if is_present)]
    if path:
        write_entry(path, ",".join(found).encode())
    return found


def _processor_key() -> str:
    """What Linux says of an x86 processor, and what NumPy found in it, which differs under an emulator. Or nothing."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as file:
        lines = [
            line for line in takewhile(str.strip, file) if line.startswith(("vendor", "cpu family", "model", "flags"))
        ]
        if platform.machine() == "x86_64" and lines:
            detected = np.show_config(mode="dicts").get("SIMD Extensions")
            facts = llvmlite.__version__, platform.libc_ver(), lines, detected
            return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
    return ""


def _arm_capabilities() -> int:
    """LLVM does not report these features of Arm's. Every Mac has them all."""
    if sys.platform != "linux":
        return -1 if sys.platform == "darwin" else 0
    return ctypes.CDLL(None).getauxval(ctypes.c_ulong(AT_HWCAP))


def _amx_granted() -> bool:
    """Linux lets a process use the tile registers only once it has asked."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0


def current_isa() -> Isa:
    """The newest that the processor has and HALFSTEP_ISA allows."""
    names = ["generic", *(isa.name for isa in (*arm_family(""), *x86_family("")))]
    cap = os.environ.get("HALFSTEP_ISA", "").strip().lower() or names[-1]
    if cap not in names:
        raise UsageError(f"HALFSTEP_ISA is {cap!r}. Unset it, or choose from: {', '.join(names)}.")
    return [isa for isa in host_isas() if names.index(isa.name) <= names.index(cap)][-1]


def processor_name() -> str:
    return _host()[1] or platform.machine()


@cache
def level2_bytes() -> int:
    with suppress(OSError, ValueError):
        return int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip().removesuffix("K")) << 10
    return 1 << 20
