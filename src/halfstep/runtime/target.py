"""Where and how an engine is to run."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Self

from halfstep.backends.base import Backend, Request
from halfstep.backends.dla.options import ARITHMETICS, DEVICE, KEYWORDS, DlaOptions
from halfstep.backends.segments import Segments
from halfstep.errors import UsageError
from halfstep.ops.plugins.calls import needs_python, with_plugin_arrays
from halfstep.runtime.file import EngineFile, Metadata

SIMULATOR = DEVICE
DEVICES = {
    "cpu": "halfstep.backends.cpu.backend:CpuBackend",
    "cuda": "halfstep.backends.cuda.backend:CudaBackend",
    SIMULATOR: "halfstep.backends.dla.backend:DlaBackend",
    "reference": "halfstep.backends.reference.backend:ReferenceBackend",
}
"""A backend is imported only when its device is asked for."""
_MOST_THREADS = 256


@dataclass(frozen=True)
class Target:
    device: str = "cpu"
    threads: int | None = None
    """None for every allowed core."""
    timing_cache: str | os.PathLike[str] | None = None
    min_segment_size: int = 1
    fallback: bool = True
    dla: DlaOptions = field(default_factory=DlaOptions)

    def __post_init__(self) -> None:
        if self.device not in tuple(DEVICES) and self.gpu is None:
            raise UsageError(
                f"There is no device {self.device!r}. Choose from: {', '.join(DEVICES)}, or cuda:N for card N."
            )
        if self.threads is not None and not (isinstance(self.threads, int) and 1 <= self.threads <= _MOST_THREADS):
            raise UsageError(f"--threads must be a whole number from 1 to {_MOST_THREADS}, not {self.threads!r}.")
        if self.min_segment_size < 1:
            raise UsageError(f"--min-segment-size must be at least 1, not {self.min_segment_size}.")

    @property
    def gpu(self) -> int | None:
        """Which NVIDIA GPU, if the device is one."""
        found = re.fullmatch(r"cuda(?::([0-9]{1,4}))?", self.device) if isinstance(self.device, str) else None
        return int(found[1] or 0) if found else None

    @property
    def backend(self) -> type[Backend]:
        return resolve_name(DEVICES[self.device.partition(":")[0]])

    @property
    def thread_count(self) -> int:
        return self.threads or allowed_cores()

    @property
    def may_fall_back(self) -> bool:
        """Whether the GPU may take the layers that the device refuses."""
        return self.dla.gpu_fallback

    @property
    def lenient(self) -> Self:
        """The same target, made to run any layer, as a float baseline needs."""
        return replace(self, dla=replace(self.dla, gpu_fallback=True)) if self.device == SIMULATOR else self

    def open_backend(self, precision: str = "fp32") -> Backend:
        request = Request(precision, self.thread_count, allowed_cores(), self.gpu or 0, self.dla)
        return self.backend.open(Segments(request.threads), request)

    def with_device_options(self, keywords: Mapping[str, object], like: "Target | Metadata | None" = None) -> Self:
        """The devices' own options as the keywords give them, or else as `like` has them, or else as they are."""
        return replace(self, dla=((like and like.dla) or self.dla).updated(keywords))

    def recorded_in(self, file: EngineFile, alone: bool = False) -> EngineFile:
        """The file with this device's own options. Those of another device are kept, unless `alone`."""
        options = self.dla if self.device == SIMULATOR else None if alone else file.metadata.dla
        return replace(file, metadata=replace(file.metadata, dla=options))

    def serving_plugins(self, file: EngineFile) -> EngineFile:
        """The file, whose Python plugins get this device's arrays wherever it runs, as in calibration."""
        if not any(map(needs_python, file.graph.nodes)):
            return file
        graph = with_plugin_arrays(file.graph, self.backend.plugin_arrays(self.gpu or 0))
        return file if graph is file.graph else replace(file, graph=graph)

    def simulations(self) -> dict[str, Self]:
        """A lenient target on the simulator for each of its arithmetics."""
        simulator = replace(self, device=SIMULATOR).lenient
        return {name: replace(simulator, dla=replace(simulator.dla, arithmetic=name)) for name in ARITHMETICS}


def check_device_options(keywords: Mapping[str, object], devices: Iterable[str | None]) -> None:
    """Refuse an option that belongs to none of the devices in use."""
    if SIMULATOR not in devices and (given := [name for name in KEYWORDS if keywords.get(name)]):
        raise UsageError(f"--{given[0].replace('_', '-')} is for the DLA. Add --device {SIMULATOR}.")


def allowed_cores(root: Path = Path("/")) -> int:
    """The cores that this process may run on, or fewer if its control group has a quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_THREADS, *(max(1, math.ceil(quota)) for quota in _quotas(root)))


def _quotas(root: Path) -> list[float]:
    """The CPU quota, in cores, of this process's control group and of each above it, under either version."""
    mount = root / "sys/fs/cgroup"
    folders = [mount, mount / "cpu"]
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = Path(name.lstrip("/"))
                folders += [mount / controllers / each for each in (group, *group.parents)]
    quotas = []
    for folder in folders:
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError, ZeroDivisionError):
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                quotas.append(int(quota) / int(period))
    return [quota for quota in quotas if quota > 0]
