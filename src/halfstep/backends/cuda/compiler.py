"""Compiles kernels in parallel, and keeps the binaries in the cache folder. This process never imports Triton."""

import base64
import hashlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from halfstep.backends.cuda.driver import Gpu
from halfstep.backends.cuda.launch import Kernel
from halfstep.cache import cache_folder, read_entry, write_entry
from halfstep.deadline import check_time
from halfstep.errors import DeviceError, how_to_install
from halfstep.progress import track

_OLDEST_TRITON, _NEWEST_TRITON = (3, 6), (3, 9)  # The worker leans on Triton's insides. As in pyproject.toml.
_TRITON_WITH_CUDA_13_ON_HOPPER = (3, 9)
_HOPPER, _BLACKWELL = 90, 100
_MOST_PROCESSES = 32


class OverlapError(DeviceError):
    """A kernel with overlapped INT8 dots did not compile. Plain dots give the same sums."""


class Binary(NamedTuple):
    name: str
    cubin: bytes
    threads: int
    shared_bytes: int
    parameters: int
    """How many the machine code takes. Triton adds its own after ours."""
    boxes: list[tuple[list[int], int]]
    """The block and the swizzle that it expects of each descriptor."""


@cache
def triton_version() -> str:
    install = how_to_install("cuda")
    try:
        version = metadata.version("triton")
    except metadata.PackageNotFoundError:
        raise DeviceError(f"--device cuda needs Triton, which is not installed. {install}") from None
    if not _OLDEST_TRITON <= _release(version) <= _NEWEST_TRITON:
        tested = " to ".join("{}.{}".format(*each) for each in (_OLDEST_TRITON, _NEWEST_TRITON))
        raise DeviceError(f"--device cuda needs a Triton from {tested}, and {version} is installed. {install}")
    return version


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def assembler_release(capability: int) -> tuple[int, ...]:
    """The CUDA release of the ptxas that Triton uses for a GPU. Empty if it is not where Triton's wheels keep it."""
    first_for_newer = _BLACKWELL if _release(triton_version()) < _TRITON_WITH_CUDA_13_ON_HOPPER else _HOPPER
    name = "ptxas-blackwell" if capability >= first_for_newer else "ptxas"
    bundled = metadata.distribution("triton").locate_file(f"triton/backends/nvidia/bin/{name}")
    chosen = os.environ.get(f"TRITON_{name.upper().replace('-', '_')}_PATH")
    return (_ptxas_release(chosen) if chosen else ()) or _ptxas_release(str(bundled))


@cache
def _ptxas_release(path: str) -> tuple[int, ...]:
    try:
        banner = subprocess.run([path, "--version"], capture_output=True, text=True, errors="replace").stdout
    except OSError:
        return ()
    return _release(banner.partition("release")[2])


def check_driver(gpu: Gpu) -> None:
    """A driver loads the machine code of any CUDA release up to the last of its own major version."""
    capability, driver = gpu.hardware.capability, gpu.driver_version // 1000
    if (assembler := assembler_release(capability)) and assembler[0] > driver:
        needed = f"CUDA {assembler[0]}" + " (driver 580 or newer)" * (assembler[0] == 13)
        older = way_to_older_assembler(capability)
        raise DeviceError(
            f"The NVIDIA driver is too old for Triton {triton_version()}, which assembles kernels for the {gpu.name} "
            f"with CUDA {assembler[0]}.{assembler[1]}. The driver runs only those of CUDA {driver}. "
            f"Update it to one for {needed}, " + (older and f"{older}, ") + "or use --device cpu."
        )


def way_to_older_assembler(capability: int) -> str:
    """Empty unless another Triton would use CUDA 12 where this one uses 13."""
    has_older = _release(triton_version()) >= _TRITON_WITH_CUDA_13_ON_HOPPER and _HOPPER <= capability < _BLACKWELL
    return "install 'triton<3.9'" * has_older


@cache
def _compiler_digest(capability: int) -> bytes:
    texts = (Path(__file__).with_name(name).read_bytes() for name in ("intrinsics.py", "worker.py"))
    return hashlib.sha256(f"{triton_version()} {assembler_release(capability)}".encode() + b"".join(texts)).digest()


def compile_kernels(kernels: Iterable[Kernel], capability: int, processes: int) -> dict[Kernel, Binary]:
    paths = {kernel: _path(kernel, capability) for kernel in kernels}
    records = {kernel: _read(path) for kernel, path in paths.items()}
    if missing := sorted((kernel for kernel, record in records.items() if not record), key=lambda k: -k.warps):
        for position, record in track(_compile(missing, capability, processes), "Compiling kernels", len(missing)):
            check_time()
            if "error" in record:
                raise (OverlapError if missing[position].overlaps_int8 else DeviceError)(
                    f"Triton {triton_version()} could not compile a kernel for sm_{capability} ({record['error']}). "
                    "This is a fault in Halfstep or in Triton. Use another version of Triton, and report it."
                )
            records[missing[position]] = record
            write_entry(paths[missing[position]], json.dumps(record).encode())
    return {kernel: Binary(**each)._replace(cubin=base64.b64decode(each["cubin"])) for kernel, each in records.items()}


def _path(kernel: Kernel, capability: int) -> Path:
    name = hashlib.sha256(_compiler_digest(capability) + repr(kernel).encode()).hexdigest()[:40]
    return cache_folder() / "cuda" / f"sm_{capability}" / name


def _read(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    return json.loads(read_entry(path) or "{}")


def _compile(kernels: list[Kernel], capability: int, processes: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each kernel's position and what the worker made of it, as they are finished."""
    job = {"capability": capability, "processes": min(processes, len(kernels), _MOST_PROCESSES), "kernels": kernels}
    with tempfile.TemporaryDirectory(prefix="halfstep-") as folder, tempfile.TemporaryFile("w+") as job_file:
        json.dump(job, job_file)
        job_file.seek(0)
        settings = {"TRITON_CACHE_DIR": folder, "TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "halfstep.backends.cuda.worker"],
            stdin=job_file,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | settings | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            text=True,
            errors="replace",
            process_group=0,
        ) as worker:
            try:
                yield from _results(worker, len(kernels))
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(worker.pid, signal.SIGKILL)


def _results(worker: subprocess.Popen, count: int) -> Iterator[tuple[int, dict[str, Any]]]:
    last_words = ""
    for line in worker.stdout or ():
        if line.startswith("binary "):
            yield tuple(json.loads(line.removeprefix("binary ")))
            if not (count := count - 1):
                return
        last_words = line.strip()[:300] or last_words
    raise DeviceError(f"Triton's compiler stopped ({last_words}). Check that it is installed whole, and has memory.")
