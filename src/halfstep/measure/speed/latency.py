"""Times whole calls of engines, as a user would make them."""

from collections.abc import Sequence
from functools import partial
from itertools import chain

import numpy as np

from halfstep.data.batching import batching_by_shapes
from halfstep.ir.graph import Feed
from halfstep.measure.figures import EngineSpeed, Profile
from halfstep.measure.named_engines import NamedEngine
from halfstep.measure.speed.speedup import rate_of
from halfstep.runtime.engine import Engine
from halfstep.runtime.introspect import file_of
from halfstep.timer import Timing, time_interleaved

SECONDS_EACH = 1.5
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}


def time_engines(
    engines: Sequence[NamedEngine], feeds: Sequence[Feed], rounds: int | None = None, seconds_each: float = SECONDS_EACH
) -> list[Timing]:
    calls = [partial(named.engine.run, feed) for named, feed in zip(engines, feeds, strict=True)]
    return time_interleaved(calls, seconds=seconds_each * len(calls), rounds=rounds)


def samples_in(engine: Engine, feed: Feed) -> int:
    axes = batching_by_shapes(file_of(engine).graph, {name: value.shape for name, value in feed.items()}).axes
    return next((feed[name].shape[axis] for name, axis in axes.items() if axis is not None), 1)


def engine_speed(
    named: NamedEngine, feed: Feed, timing: Timing, profile: Profile, pace: Timing | None = None
) -> EngineSpeed:
    """`pace` is the time between results, where calls overlap."""
    engine = named.engine
    calls_ms = 1000 * np.fromiter(chain.from_iterable(timing.rounds), float)
    percentiles = dict(zip(_PERCENTILES, np.percentile(calls_ms, list(_PERCENTILES.values())).tolist(), strict=True))
    samples = samples_in(engine, feed)
    throughput, interval = rate_of(pace, samples) if pace else (samples / timing.median, None)
    return EngineSpeed(
        **vars(profile),
        name=named.name,
        precision=engine.precision,
        device=engine.device,
        threads=engine.threads,
        shapes={name: value.shape for name, value in feed.items()},
        median_ms=1000 * timing.median,
        percentiles_ms=percentiles,
        throughput=throughput,
        throughput_interval=interval,
        calls=len(calls_ms),
        first_call_ms=1000 * timing.warmup[0],
        warmup_calls=len(timing.warmup),
        warmup_ms=1000 * sum(timing.warmup),
    )
