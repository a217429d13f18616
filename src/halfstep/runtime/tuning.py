"""Picks each layer's tactic: check against the reference, time alone, then time the best few in whole runs.

A layer timed alone misses what its neighbours do to the caches, and to a CPU that slows down under sustained heavy
instructions.
"""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import numpy as np
from xxhash import xxh3_128_intdigest

from halfstep.backends.base import SCHEDULE, Backend, Program
from halfstep.backends.overflow import overflow_ignored
from halfstep.deadline import OutOfTimeError, check_time
from halfstep.errors import DataError, DeviceError
from halfstep.ir.state import state_pairs
from halfstep.layers.kinds import BlockedMatMul, Concat, Layer, MatMul, Network, Segment
from halfstep.progress import track
from halfstep.runtime.chain_tuning import tune_chains
from halfstep.runtime.compiler import Compiler
from halfstep.runtime.engine import Engine
from halfstep.runtime.file import EngineFile
from halfstep.runtime.flow.remainder import before_remainder
from halfstep.runtime.target import Target
from halfstep.runtime.timing_cache import TimingCache
from halfstep.runtime.trials import Trial, departure, isolated, network_signature, noise, signature, without_epilogue

_FEW_ROWS = 8
_SECOND_CHANCES = 4
_ROUNDS = 9
_FEWEST_ROUNDS = 3  # For a layer that takes longer than `_LONG_SECONDS`, whose timings vary less.
_LONG_SECONDS = 0.015
_ROUNDS_BEFORE_PRUNING = 2
_HOPELESS = 1.3  # A tactic this many times slower than the best is timed no more.
_BYTES_AT_ONCE = 128 << 20  # The weights and activations of the layers that are timed together.
_MOST_RETIMED = 4
_WHOLE_RUN_ROUNDS = 5
_TURN_SECONDS = 0.001
_WORTH_A_CHANGE = 0.98  # A tactic must beat the one ahead of it in line by more than noise.
# Each tactic that is timed again packs the weights once more and runs the whole network, so large networks skip it.
_MOST_WEIGHT_BYTES = 128 << 20
_MOST_MACS = 2e10


class Sizes(Enum):
    """Which sizes the tactics are to serve."""

    FIXED = auto()
    FREE = auto()
    STEPWISE = auto()
    """They are free, and most calls bring one token."""


def tune_engine(file: EngineFile, target: Target, seed: int = 0) -> Engine:
    """The engine with tactics timed for this target, unless time runs out. Those of other targets are kept."""
    file = target.recorded_in(file)
    compiler = Compiler(file, target)
    network = compiler.first_network()
    if network is not None:
        name, metadata = compiler.backend.target, file.metadata
        tactics, cache = metadata.tactics, TimingCache(target.timing_cache, name)
        free = Sizes.STEPWISE if state_pairs(file.graph) else Sizes.FREE
        sizes = free if compiler.has_free_sizes else Sizes.FIXED
        with suppress(OutOfTimeError):
            chosen = tune(compiler.backend, before_remainder(network), cache, seed, sizes)
            if _predicts_lengths(network):
                chosen = {layer: each for layer, each in chosen.items() if not compiler.backend.rounds_more(each)}
            tactics = tactics | {name: chosen}
            for _, region, is_certain in (
                compiler.flow.rehearsal.regions if compiler.flow and compiler.flow.rehearsal else ()
            ):
                chosen |= tune_layers(compiler.backend, region, cache, seed, sizes if is_certain else free) | chosen
        shapes = compiler.by_name(tuple(tensor.shape for tensor in network.inputs))
        compiler.file = replace(file, metadata=replace(metadata, shapes=shapes, tactics=tactics))
    return Engine(compiler, network)


def _predicts_lengths(network: Network) -> bool:
    """Whether sizes are computed from tokens, as speech synthesis does. All that follows magnifies rounding there."""
    has_tokens = any(tensor.dtype.kind == "i" and len(tensor.shape) > 1 for tensor in network.inputs)
    return has_tokens and len(before_remainder(network).layers) < len(network.layers)


@dataclass
class _Candidate:
    tactic: str
    program: Program
    seconds: list[float] = field(default_factory=list)


@overflow_ignored()
def tune(
    backend: Backend, network: Network, cache: TimingCache, seed: int, sizes: Sizes = Sizes.FIXED
) -> dict[str, str]:
    """The tactics of layers and of chains, and the network's schedule."""
    chosen = tune_layers(backend, network, cache, seed, sizes)
    chosen |= tune_chains(backend, network, chosen, cache, np.random.default_rng(seed))
    if _has_schedules(backend, network):
        if (key := network_signature(network)) not in cache.choices:
            cache.add({key: _fastest_schedule(backend, network, chosen, np.random.default_rng(seed))})
        chosen[SCHEDULE] = cache.choices[key]
    return chosen


@overflow_ignored()
def tune_layers(backend: Backend, network: Network, cache: TimingCache, seed: int, sizes: Sizes) -> dict[str, str]:
    """The tactic of each layer that has a choice. On an accelerator, whose compiler is not ours, all are checked."""
    fewest = 1 if backend.has_own_memory else 2
    offered = {layer: tactics for layer in _kernel_layers(network) if len(tactics := backend.tactics(layer)) >= fewest}
    if sizes is not Sizes.FIXED and not backend.has_own_memory:
        offered = {layer: tactics for layer, tactics in offered.items() if not _is_left_to_the_rule(layer, sizes)}
    keys = {layer: signature(layer, tactics) for layer, tactics in offered.items()}
    unknown = {key: layer for layer, key in keys.items() if cache.choices.get(key) not in offered[layer]}
    rng = np.random.default_rng(seed)
    rankings: dict[str, list[str]] = {}
    choices = ((layer, tactic) for layer in unknown.values() for tactic in offered[layer])
    backend.precompile((isolated(layer), {layer.name: tactic}) for layer, tactic in choices)
    for group in _groups(list(unknown.values())):
        rankings |= zip((keys[layer] for layer in group), _rank(backend, group, rng), strict=True)
    if rankings:
        if not backend.has_own_memory:
            known = {key: [cache.choices[key]] for key in keys.values() if key not in rankings}
            rankings |= _rerank_in_context(backend, network, keys, known | rankings, rng)
        cache.add({key: ranking[0] for key, ranking in rankings.items()})
    return {layer.name: cache.choices[key] for layer, key in keys.items()}


def _kernel_layers(network: Network) -> list[Layer]:
    return [layer for layer in network.layers if not isinstance(layer.core, Segment | Concat)]


def _is_left_to_the_rule(layer: Layer, sizes: Sizes) -> bool:
    """The choice by rule serves both few rows and many, where a winner at either may be slow at the other."""
    if isinstance(layer.core, MatMul) and sizes is Sizes.STEPWISE:
        return True
    return isinstance(layer.core, MatMul | BlockedMatMul) and math.prod(layer.shape[:-1]) <= _FEW_ROWS


def _rank(backend: Backend, layers: list[Layer], rng: np.random.Generator) -> list[list[str]]:
    """For each layer on its own, the tactics that are right and not far behind, the fastest first."""
    trials = [Trial.of(layer, rng) for layer in layers]
    choices = [(trial, _checked_candidates(backend, trial, rng)) for trial in track(trials, "Checking kernels")]
    _time_interleaved(
        [(trial.layer, [*map(backend.resident, trial.inputs)], candidates) for trial, candidates in choices]
    )
    return [
        _fastest_first({candidate.tactic: candidate.seconds for candidate in candidates}) for _, candidates in choices
    ]


def _groups(layers: list[Layer]) -> Iterator[list[Layer]]:
    group: list[Layer] = []
    for layer in layers:
        group.append(layer)
        if sum(each.bytes_moved for each in group) > _BYTES_AT_ONCE:
            yield group
            group = []
    if group:
        yield group


def _checked_candidates(backend: Backend, trial: Trial, rng: np.random.Generator) -> list[_Candidate]:
    """The tactics that agree with the reference.

    On noise, an epilogue such as log(1 - sigmoid(x)), or one sum that happens to cancel, can magnify rounding past any
    tolerance. So if no tactic agrees, their cores are checked alone, on other noise.
    """
    check_time()
    layer = trial.layer
    programs = {tactic: backend.compile(trial.network, {layer.name: tactic}) for tactic in backend.tactics(layer)}
    faults = _faults(backend, trial, programs)
    for _ in range(_SECOND_CHANCES):
        if not all(faults.values()):
            break
        if (core := without_epilogue(layer)) is None:
            faults[next(iter(faults))] = ""  # There is nothing less to check, so the choice by rule stands.
        else:
            bare = Trial.of(core, rng)
            faults = _faults(
                backend, bare, {each: backend.compile(bare.network, {layer.name: each}) for each in programs}
            )
    if all(faults.values()):
        tactic, fault = next(iter(faults.items()))
        raise DeviceError(
            f"No kernel for layer {layer.name!r} agrees with the reference on {backend.target} ({tactic}: {fault}). "
            "This is a fault in Halfstep or in the hardware. Use another device or HALFSTEP_ISA, and report it."
        )
    return [_Candidate(tactic, program) for tactic, program in programs.items() if not faults[tactic]]


def _faults(backend: Backend, trial: Trial, programs: dict[str, Program]) -> dict[str, str]:
    samples, expected = trial.spot_check()
    by_digest: dict[tuple[int, ...], str] = {}
    """Tactics that add in one order give the same bits, and need only one check."""

    def fault(tactic: str, program: Program) -> str:
        results = [result[samples] if result.ndim else result for result in program.run(trial.inputs).values()]
        if backend.has_own_memory and dict(program.layers).get(trial.layer, tactic) != tactic:
            return "it cannot run here, and another took its place"
        if (digest := tuple(xxh3_128_intdigest(each.tobytes()) for each in results)) not in by_digest:
            by_digest[digest] = departure(trial.layer, results, expected, backend.tf32)
        return by_digest[digest]

    return {tactic: fault(tactic, program) for tactic, program in programs.items()}


def _time_interleaved(choices: list[tuple[Layer, list[object], list[_Candidate]]]) -> None:
    """Every other layer runs between two runs of one, so each meets its weights as cold as in a whole model."""
    for done in track(range(1, _ROUNDS + 1), "Timing kernels"):
        check_time()
        for turn in range(max(len(candidates) for *_, candidates in choices)):
            for timed, inputs, candidates in choices:
                if len(candidates) > max(turn, 1) and (
                    done <= _FEWEST_ROUNDS or candidates[0].seconds[0] < _LONG_SECONDS
                ):
                    candidate = candidates[(turn + done) % len(candidates)]
                    times = zip(candidate.program.layers, candidate.program.profile(inputs), strict=True)
                    candidate.seconds.append(sum(seconds for (layer, _), seconds in times if layer is timed))
        if done >= _ROUNDS_BEFORE_PRUNING:
            for *_, candidates in choices:
                if len(candidates) > 1:
                    best = min(min(candidate.seconds) for candidate in candidates)
                    candidates[:] = [
                        candidate for candidate in candidates if min(candidate.seconds) <= best * _HOPELESS
                    ]


def _fastest_first(seconds: Mapping[str, list[float]]) -> list[str]:
    """By the mean of each one's fastest few runs, as other work on the machine only ever adds time."""
    first = next(iter(seconds))

    def cost(tactic: str) -> float:
        return statistics.fmean(sorted(seconds[tactic])[:3] or [0]) * (_WORTH_A_CHANGE if tactic == first else 1)

    return sorted(seconds, key=cost)


def _rerank_in_context(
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
        for _ in track(range(_WHOLE_RUN_ROUNDS), "Timing the finalists"):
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
    return {key: _fastest_first(each) for key, each in seconds.items()}


def _has_schedules(backend: Backend, network: Network) -> bool:
    """Whether there is a choice, and whole runs on noise are quick enough to time it."""
    if any(tensor.opaque for tensor in network.inputs):
        return False
    kernels = _kernel_layers(network)
    is_quick = sum(layer.macs for layer in kernels) <= _MOST_MACS
    return is_quick and len(kernels) > 1 and len(backend.schedules(network)) > 1


def _fastest_schedule(backend: Backend, network: Network, tactics: Mapping[str, str], rng: np.random.Generator) -> str:
    """Whole calls are timed, as a small network can lose more in calling on other threads than they save it."""
    programs = {name: backend.compile(network, {**tactics, SCHEDULE: name}) for name in backend.schedules(network)}
    inputs = [noise(tensor, rng) for tensor in network.inputs]
    seconds: dict[str, list[float]] = {name: [] for name in programs}
    with suppress(DataError, OutOfTimeError):
        for _ in track(range(_WHOLE_RUN_ROUNDS), "Timing the schedules"):
            check_time()
            for name, program in programs.items():
                seconds[name].append(_seconds_per_call(program, inputs))
        return _fastest_first(seconds)[0]
    return next(iter(programs))


def _seconds_per_call(program: Program, inputs: list[np.ndarray]) -> float:
    program.run(inputs)
    times: list[float] = []
    while sum(times) < _TURN_SECONDS:
        started = time.perf_counter()
        program.run(inputs)
        times.append(time.perf_counter() - started)
    return statistics.median(times)
