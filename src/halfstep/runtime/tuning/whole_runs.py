"""The last rounds of tuning, timed in whole runs: each layer's best few tactics, and then the schedules.

A layer timed alone misses what its neighbours do to the caches, and to a processor that slows down under sustained
heavy instructions.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from halfstep.backends.base import SCHEDULE, Backend, Program
from halfstep.deadline import OutOfTimeError, check_time
from halfstep.errors import DataError
from halfstep.layers.kinds import Concat, Layer, Network, Segment
from halfstep.progress import track
from halfstep.runtime.tuning.trials import noise

_MOST_RETIMED = 4
_ROUNDS = 5
_TURN_SECONDS = 0.001
_WORTH_A_CHANGE = 0.98  # A tactic must beat the one ahead of it in line by more than noise.
# Each tactic that is timed again packs the weights once more and runs the whole network, so large networks skip it.
_MOST_WEIGHT_BYTES = 128 << 20
_MOST_MACS = 2e10


def fastest_first(seconds: Mapping[str, list[float]]) -> list[str]:
    """By the mean of each one's fastest few runs, as other work on the machine only ever adds time."""
    first = next(iter(seconds))

    def cost(tactic: str) -> float:
        return statistics.fmean(sorted(seconds[tactic])[:3] or [0]) * (_WORTH_A_CHANGE if tactic == first else 1)

    return sorted(seconds, key=cost)


def rerank_in_context(
    backend: Backend,
    network: Network,
    keys: Mapping[Layer, str],
    rankings: Mapping[str, list[str]],
    rng: np.random.Generator,
) -> dict[str, list[str]]:
    """New rankings, by signature, or none if the network is too large or cannot run on noise."""
    weights = sum(tensor.nbytes for layer in keys for tensor in layer.inputs if tensor.value is not None)
    is_large = weights > _MOST_WEIGHT_BYTES or sum(layer.macs for layer in keys) > _MOST_MACS
    places = min(_MOST_RETIMED, max(map(len, rankings.values())))
    if is_large or places < 2 or any(tensor.opaque for tensor in network.inputs):
        return {}
    picks = [{key: ranking[place % len(ranking)] for key, ranking in rankings.items()} for place in range(places)]
    programs = [backend.compile(network, {layer.name: pick[key] for layer, key in keys.items()}) for pick in picks]
    inputs = [noise(tensor, rng) for tensor in network.inputs]
    seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    try:
        for _ in track(range(_ROUNDS), "Timing the finalists"):
            check_time()
            for pick, program in zip(picks, programs, strict=True):
                program.run(inputs)  # So that the caches hold what they would in service.
                totals = dict.fromkeys(pick, 0.0)
                for (layer, _), taken in zip(program.layers, program.profile(inputs), strict=True):
                    if layer in keys:
                        totals[keys[layer]] += taken
                for key, total in totals.items():
                    seconds[key][pick[key]].append(total)
    except (DataError, OutOfTimeError):
        return {}
    return {key: fastest_first(each) for key, each in seconds.items()}


def has_schedules(backend: Backend, network: Network) -> bool:
    """Whether there is a choice, and whole runs on noise are quick enough to time it."""
    if any(tensor.opaque for tensor in network.inputs):
        return False
    kernels = [layer for layer in network.layers if not isinstance(layer.core, Segment | Concat)]
    is_quick = sum(layer.macs for layer in kernels) <= _MOST_MACS
    return is_quick and len(kernels) > 1 and len(backend.schedules(network)) > 1


def fastest_schedule(backend: Backend, network: Network, tactics: Mapping[str, str], rng: np.random.Generator) -> str:
    """Whole calls are timed, as a small network can lose more in calling on other threads than they save it."""
    programs = {name: backend.compile(network, {**tactics, SCHEDULE: name}) for name in backend.schedules(network)}
    inputs = [noise(tensor, rng) for tensor in network.inputs]
    seconds: dict[str, list[float]] = {name: [] for name in programs}
    with suppress(DataError, OutOfTimeError):
        for _ in track(range(_ROUNDS), "Timing the schedules"):
            check_time()
            for name, program in programs.items():
                seconds[name].append(_seconds_per_call(program, inputs))
        return fastest_first(seconds)[0]
    return next(iter(programs))


def _seconds_per_call(program: Program, inputs: list[np.ndarray]) -> float:
    program.run(inputs)
    times: list[float] = []
    while sum(times) < _TURN_SECONDS:
        started = time.perf_counter()
        program.run(inputs)
        times.append(time.perf_counter() - started)
    return statistics.median(times)
