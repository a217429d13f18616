"""Where and how an engine is to run."""

import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from halfstep.backends.base import Backend
from halfstep.backends.dla.options import DEVICE as DLA
from halfstep.backends.dla.options import DlaOptions
from halfstep.backends.segments import Segments
from halfstep.errors import UsageError
from halfstep.ir.graph import Graph

DEVICES = ("cpu", "cuda", DLA, "reference")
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
        if self.device not in DEVICES and self.card is None:
            raise UsageError(
                f"There is no device {self.device!r}. Choose from: {', '.join(DEVICES)}, or cuda:N for card N."
            )
        if self.threads is not None and not (isinstance(self.threads, int) and 1 <= self.threads <= _MOST_THREADS):
            raise UsageError(f"--threads must be a whole number from 1 to {_MOST_THREADS}, not {self.threads!r}.")
        if self.min_segment_size < 1:
            raise UsageError(f"--min-segment-size must be at least 1, not {self.min_segment_size}.")

    @property
    def card(self) -> int | None:
        """Which NVIDIA card, if the device is one."""
        found = re.fullmatch(r"cuda(?::([0-9]{1,4}))?", self.device) if isinstance(self.device, str) else None
        return int(found[1] or 0) if found else None

    @property
    def fast_half(self) -> str:
        """The 16-bit format that the device multiplies faster than FP32, if it has one."""
        if self.device == "cpu":
            from halfstep.backends.cpu.isa import current_isa

            return "bf16" if current_isa().has("avx512bf16") else ""
        return "" if self.card is None else "fp16"

    @property
    def thread_count(self) -> int:
        return self.threads or allowed_cores()

    def open_backend(self, graph: Graph, precision: str = "fp32") -> Backend:
        segments = Segments(graph, self.thread_count)
        if self.device == "reference":
            from halfstep.backends.reference.backend import ReferenceBackend

            return ReferenceBackend(segments)
        if self.device == DLA:
            from halfstep.backends.dla.backend import DlaBackend

            return DlaBackend(segments, self.thread_count, self.dla, precision)
        if self.card is not None:
            from halfstep.backends.cuda import compiler, driver
            from halfstep.backends.cuda.backend import CudaBackend

            card = driver.open_card(self.card)
            compiler.check_driver(card)
            return CudaBackend(segments, card, precision, allowed_cores())
        from halfstep.backends.cpu.backend import CpuBackend

        return CpuBackend(segments, self.thread_count)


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
