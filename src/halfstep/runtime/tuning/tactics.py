"""Picks each layer's tactic: check against the reference, then time."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from halfstep.backends.base import SCHEDULE, Backend, Program
from halfstep.backends.overflow import overflow_ignored
from halfstep.deadline import check_time
from halfstep.errors import DeviceError
from halfstep.layers.kinds import Concat, Layer, Network, Segment
from halfstep.progress import track
from halfstep.runtime.tuning.timing_cache import TimingCache
from halfstep.runtime.tuning.trials import Trial, departure, isolated, network_signature, signature, without_epilogue
from halfstep.runtime.tuning.whole_runs import fastest_first, fastest_schedule, has_schedules, rerank_in_context

_SECOND_CHANCES = 4
_ROUNDS = 9
_FEWEST_ROUNDS = 3  # For a layer that takes longer than this, whose timings vary less:
_LONG_SECONDS = 0.015
_ROUNDS_BEFORE_PRUNING = 2
_HOPELESS = 1.3  # A tactic this many times slower than the best is timed no more.
_BYTES_AT_ONCE = 128 << 20  # The weights and activations of the layers that are timed together.


@dataclass
class _Candidate:
    tactic: str
    program: Program
    seconds: list[float] = field(default_factory=list)


@overflow_ignored()
def tune(backend: Backend, network: Network, cache: TimingCache, seed: int) -> dict[str, str]:
    """The tactic of each layer that has a choice. On an accelerator, whose compiler is not ours, all are checked."""
    fewest = 1 if backend.has_own_memory else 2
    kernels = (layer for layer in network.layers if not isinstance(layer.core, Segment | Concat))
    offered = {layer: tactics for layer in kernels if len(tactics := backend.tactics(layer)) >= fewest}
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
            rankings |= rerank_in_context(backend, network, keys, known | rankings, rng)
        cache.add({key: ranking[0] for key, ranking in rankings.items()})
    chosen = {layer.name: cache.choices[key] for layer, key in keys.items()}
    if has_schedules(backend, network):
        if (key := network_signature(network)) not in cache.choices:
            cache.add({key: fastest_schedule(backend, network, chosen, rng)})
        chosen[SCHEDULE] = cache.choices[key]
    return chosen


def _rank(backend: Backend, layers: list[Layer], rng: np.random.Generator) -> list[list[str]]:
    """For each layer on its own, the tactics that are right and not far behind, the fastest first."""
    trials = [Trial.of(layer, rng) for layer in layers]
    choices = [(trial, _checked_candidates(backend, trial, rng)) for trial in track(trials, "Checking kernels")]
    _time_interleaved(
        [(trial.layer, [*map(backend.resident, trial.inputs)], candidates) for trial, candidates in choices]
    )
    return [
        fastest_first({candidate.tactic: candidate.seconds for candidate in candidates}) for _, candidates in choices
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

    def fault(tactic: str, program: Program) -> str:
        results = [result[samples] if result.ndim else result for result in program.run(trial.inputs).values()]
        if backend.has_own_memory and dict(program.layers).get(trial.layer, tactic) != tactic:
            return "it cannot run here, and another took its place"
        return departure(trial.layer, results, expected, backend.tf32)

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
