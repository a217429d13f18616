"""Holds Halfstep and its peers to an older instruction set, in the processes that are started afterwards."""

import os
import shutil
import subprocess
from pathlib import Path

from llvmlite import binding

ONEDNN_ISA = {
    "generic": "SSE41",
    "avx2": "AVX2",
    "avx512": "AVX512_CORE",
    "avx512vnni": "AVX512_CORE_VNNI",
    "avx512bf16": "AVX512_CORE_BF16",
    "amx": "AVX512_CORE_AMX",
}


def cap(isa, folder):
    """OpenVINO's switch misses its own MLAS kernels, and ONNX Runtime has none. So this hides features if it can."""
    os.environ |= {"HALFSTEP_ISA": isa, "ONEDNN_MAX_CPU_ISA": ONEDNN_ISA[isa]}
    processor = Path("/proc/cpuinfo")
    if isa == "avx2" and shutil.which("cc") and processor.exists() and "cpuid_fault" in processor.read_text():
        library, source = Path(folder, "avx2_only.so").resolve(), Path(__file__).with_name("avx2_only.c")
        library.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source], check=True)
        os.environ["LD_PRELOAD"] = str(library)


def onnxruntime_exceeds(isa, precision):
    """Whether this process sees instructions that `isa` forbids, and that ONNX Runtime would use."""
    needs = {"avx2": "avx2", "avx512": "avx512f"}
    if precision == "int8":
        needs |= {"avx512vnni": "avx512vnni", "amx": "amx-int8"}
    features, levels = binding.get_host_cpu_features(), list(ONEDNN_ISA)
    return any(features.get(feature) and levels.index(level) > levels.index(isa) for level, feature in needs.items())
