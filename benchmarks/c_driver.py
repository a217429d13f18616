"""Builds c_driver.c against an exported library, and passes it arrays."""

import ctypes
import math
import os
import re
import struct
import subprocess
from importlib import metadata
from pathlib import Path

import numpy as np

WARNINGS = ("-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Werror")
_SHAPE = struct.Struct("<i8q")


def cuda_headers():
    """The folder of the cuda.h that comes with Triton."""
    return metadata.distribution("triton").locate_file("triton/backends/nvidia/include")


def installed_libcuda():
    ctypes.CDLL("libcuda.so.1")
    return Path(re.search(r"/\S*/libcuda\.so\S*", Path("/proc/self/maps").read_text())[0])


class Driver:
    def __init__(self, folder, compiler=("cc", "-std=c99"), libcuda=None):
        """With the path of the CUDA driver, the program uses a stream and device buffers."""
        self.folder, name = Path(folder), Path(folder).name
        self.program = self.folder / "driver"
        prefixes = f"#define LIBRARY(x) {name}_##x\n#define UPPER(x) {name.upper()}_##x\n"
        (self.folder / "library.h").write_text(f'#include "{name}.h"\n{prefixes}')
        source = Path(__file__).with_suffix(".c")
        linking = ["-L.", f"-l{name}", "-Wl,-rpath,$ORIGIN"]
        self._environment = {}
        if libcuda:
            linking += ["-DON_GPU", "-isystem", cuda_headers(), libcuda]
            self._environment = {name: value for name, value in os.environ.items() if name.startswith("CUDA_")}
            self._environment["LD_LIBRARY_PATH"] = f"{libcuda.parent}:{os.environ.get('LD_LIBRARY_PATH', '')}"
        subprocess.run(
            [*compiler, *WARNINGS, "-O2", "-g0", f"-I{self.folder.resolve()}", source, *linking, "-o", "driver"],
            cwd=folder,
            check=True,
        )
        ports = (self.folder / f"{name}.h").read_text().partition("_OUTPUT_PORTS")[2].partition("\n\n")[0]
        self._dtypes = [np.dtype(each) for each in re.findall(r'", "(\w+)", \d', ports)]

    def write_calls(self, calls):
        """Each is its inputs in order."""
        with (self.folder / "calls").open("wb") as file:
            for array in (array for call in calls for array in call):
                file.write(_SHAPE.pack(array.ndim, *array.shape, *[0] * (8 - array.ndim)) + array.tobytes())

    def start(self, threads=1, under=(), seconds=None):
        """With an empty environment, but for what finds the CUDA driver."""
        command = [*under, self.program, threads, self.folder / "calls", self.folder / "results"]
        command += [seconds] if seconds else []
        return subprocess.run([*map(str, command)], env=self._environment, cwd="/", capture_output=True, text=True)

    def results(self):
        """For each call, its outputs in order, or else its error code."""
        found = []
        with (self.folder / "results").open("rb") as file:
            while status := file.read(4):
                found.append(int.from_bytes(status, "little") or [_read_tensor(file, each) for each in self._dtypes])
        return found

    def run(self, calls, threads=1, under=()):
        self.write_calls(calls)
        self.process = self.start(threads, under)
        if self.process.returncode:
            raise RuntimeError(f"The driver ended with {self.process.returncode}: {self.process.stderr}")
        return self.results()


def _read_tensor(file, dtype):
    rank, *sizes = _SHAPE.unpack(file.read(_SHAPE.size))
    return np.frombuffer(file.read(math.prod(sizes[:rank]) * dtype.itemsize), dtype).reshape(sizes[:rank])
