"""The processors that a library can be built for, and what `create` must find in each."""

import sys

from halfstep.backends.cpu.isa import ARM_CAPABILITY_BITS, Isa, arm_family, current_isa, portable, x86_family
from halfstep.errors import UsageError, check_choice

_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_NAMED = {isa.name: isa for isa in (*x86_family(_X86), *arm_family(_ARM))}
TARGETS = {
    "x86-64-v2": portable(_X86),
    "x86-64-v3": _NAMED.pop("avx2"),
    "x86-64-v4": _NAMED.pop("avx512"),
    "aarch64": portable(_ARM),
    **_NAMED,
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
    """One of `TARGETS`. The default is this machine's."""
    if target is None:
        isa = current_isa()
        own = [name for name, each in TARGETS.items() if (each.name, machine_of(each)) == (isa.name, machine_of(isa))]
        if sys.platform != "linux" or not own:
            raise UsageError("A C library is for Linux on x86-64 or AArch64. Name its processor with --target.")
        return own[0]
    if str(target).startswith("cuda"):
        raise UsageError(f"A C library cannot use a GPU yet. Give --target a processor: {', '.join(TARGETS)}.")
    return check_choice("--target", target, TARGETS)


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
