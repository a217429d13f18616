"""Where a call's time goes on a GPU, and what bounds it."""

import statistics
from collections.abc import Iterator, Sequence

from halfstep.backends.cuda.clocks import read_clock
from halfstep.backends.cuda.program import CudaProgram
from halfstep.findings import Finding
from halfstep.ir.graph import Feed
from halfstep.measure.figures import GpuTime
from halfstep.runtime.engine import Engine, compiler_of
from halfstep.runtime.introspect import profile_layers

_REPEATS = 15
_LAUNCH_MS = 0.0025
"""A kernel that takes no longer than this is mostly the cost of starting it."""
_STREAMING = 0.5
"""The share of the GPU's peak bandwidth from which a layer counts as waiting for memory."""


def time_on_gpu(engine: Engine, feed: Feed) -> tuple[GpuTime | None, list[Finding]]:
    """Nothing, for an engine on another device, or one whose launches the data decides."""
    program, arrays = compiler_of(engine).prepare(feed)
    if not isinstance(program, CudaProgram):
        return None, []
    samples = [program.breakdown(arrays) for _ in range(_REPEATS)]
    clock = read_clock(program.gpu)
    *seconds, kernels = zip(*samples, strict=True)
    enqueue, copies, compute = (1000 * statistics.median(each) for each in seconds)
    megahertz, mode = (clock.megahertz, clock.power_mode) if clock else (None, None)
    time = GpuTime(program.gpu.name, enqueue, copies, compute, kernels[0], megahertz, mode)
    layers = [
        (layer.bytes_moved, ms) for layer, ms in profile_layers(engine, feed, 1) if layer.backend == engine.device
    ]
    findings = list(find_bounds(time, layers, program.gpu.bytes_per_second))
    if clock and clock.throttled_by:
        message = f"The GPU was held to {clock.megahertz} MHz by {' and '.join(clock.throttled_by)}."
        findings.append(Finding("unstable-timing", message, "Compare engines in one run, where they share its state."))
    return time, findings


def find_bounds(time: GpuTime, layers: Sequence[tuple[int, float]], bytes_per_second: float) -> Iterator[Finding]:
    """`layers` are the bytes that each moves and its milliseconds."""
    if not time.kernels:
        return
    if time.compute_ms <= max(time.enqueue_ms, time.kernels * _LAUNCH_MS):
        yield Finding(
            "enqueue-bound",
            f"The GPU works for {1000 * time.compute_ms:.0f} µs in {time.kernels} kernels, and launching them takes "
            f"{1000 * time.enqueue_ms:.0f} µs. That time goes to starting work, which no narrower precision shortens.",
            "Use a larger batch, or --device cpu.",
        )
        return
    if time.copies_ms > time.compute_ms:
        yield Finding(
            "transfer-bound",
            f"Copies to and from the GPU take {time.copies_ms:.3g} ms, and its work {time.compute_ms:.3g} ms.",
            "Pass CUDA tensors to `engine.run`, which then copies nothing through the host.",
        )
    streaming = sum(ms for moved, ms in layers if 1000 * moved >= _STREAMING * bytes_per_second * ms)
    if bytes_per_second and (share := streaming / (sum(ms for _, ms in layers) or 1)) > 0.5:
        yield Finding(
            "memory-bound",
            f"{share:.0%} of the GPU's time goes to layers that use over {_STREAMING:.0%} of its memory bandwidth.",
            "A narrower precision moves fewer bytes. Faster arithmetic alone would not help.",
        )
