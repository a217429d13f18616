"""Times engines on data in its order, each from a fresh load, so that the first call at every shape counts."""

import gc
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import NamedTuple

from halfstep import progress
from halfstep.data.dataset import Batch, Dataset
from halfstep.deadline import check_time
from halfstep.errors import UsageError
from halfstep.ir.graph import Feed
from halfstep.measure.figures import Traffic
from halfstep.measure.named_engines import NamedEngine
from halfstep.measure.speed.latency import SECONDS_EACH
from halfstep.measure.statistics import MIN_ROUNDS
from halfstep.runtime.engine import serving_engine
from halfstep.runtime.introspect import file_of, target_of
from halfstep.timer import Timing

_MOST_ROUNDS = 10
_FEWEST_CALLS = MIN_ROUNDS


class Request(NamedTuple):
    feeds: Sequence[Feed]
    """One for each engine."""
    samples: int


class Replay(NamedTuple):
    timings: list[Timing]
    """A round is one pass, with a time for each request."""
    traffic: Traffic


def request_batches(dataset: Dataset, batch: int | None) -> Iterator[Batch]:
    """Without `batch`, each of the user's feeds is one call, and so is each sample of a stack or a folder of images."""
    if batch or dataset.batching.fixed:
        yield from dataset.batches(batch)
        return
    for feed, group in groupby(map(dataset.read, dataset.indices), lambda sample: sample.feed):
        for samples in ([sample] for sample in group) if feed is None else [list(group)]:
            yield Batch(samples, dataset.batching, max(len(samples), dataset.batching.least))


def reloaded(named: NamedEngine) -> NamedEngine:
    """Another engine with the same tactics, as `load` would give it."""
    return NamedEngine(named.name, serving_engine(file_of(named.engine), target_of(named.engine)))


def replay_engines(
    engines: Sequence[NamedEngine],
    requests: Callable[[], Iterable[Request]],
    rounds: int | None = None,
    seconds: float = math.inf,
) -> Replay:
    """Only copies of the engines run. If the requests would take over `seconds` in all, the first ones serve.

    The first pass is the warm-up. It compiles the kernels that the code cache lacks, which engines share, so that
    their cost falls on none of them in the rounds.
    """
    start = time.monotonic()
    warmups, traffic = _play(engines, requests(), 0, seconds / 2)
    pass_s = max(time.monotonic() - start, 1e-9)
    fewest = math.ceil(_FEWEST_CALLS / traffic.requests)
    if rounds is None:
        rounds = max(fewest, min(int(min(SECONDS_EACH * len(engines), seconds - pass_s) / pass_s), _MOST_ROUNDS))
    elif rounds < fewest:
        raise UsageError(f"An interval needs {_FEWEST_CALLS} calls. Give more data, or --rounds {fewest} or more.")
    timings = [Timing(warmup) for warmup in warmups]
    for index in progress.track(range(rounds), "Timing"):
        times, _ = _play(engines, islice(requests(), traffic.requests), index)
        for timing, calls in zip(timings, times, strict=True):
            timing.rounds.append(calls)
    return Replay(timings, traffic)


def _play(
    engines: Sequence[NamedEngine], requests: Iterable[Request], first: int, seconds: float = math.inf
) -> tuple[list[list[float]], Traffic]:
    """One request is held at a time, and goes to each engine in rotating order.

    The garbage collector stays on, as it is in service.
    """
    gc.collect()  # The last pass's engines hold a copy of the weights.
    runs = []
    for named in engines:
        check_time()
        runs.append(reloaded(named).engine.run)
    times: list[list[float]] = [[] for _ in engines]
    samples, shapes = 0, set()
    enough = time.monotonic() + seconds  # Loading does not count, or it could leave time for too few requests.
    for number, request in enumerate(progress.track(requests, "Replaying")):
        for place in range(len(runs)):
            rival = (first + number + place) % len(runs)
            check_time()
            start = time.perf_counter()
            runs[rival](request.feeds[rival])
            times[rival].append(time.perf_counter() - start)
        samples += request.samples
        shapes.add(tuple(value.shape for value in request.feeds[0].values()))
        if number + 1 >= _FEWEST_CALLS and time.monotonic() > enough:
            break
    return times, Traffic(len(times[0]), samples, len(shapes))
