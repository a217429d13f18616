"""Decides which chains of layers run as one kernel: those that give their layers' results in less time."""

import hashlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from halfstep.backends.base import Backend, Chain, Program, chain_key
from halfstep.deadline import check_time
from halfstep.layers.kinds import Layer, Network
from halfstep.layers.tensor import Tensor
from halfstep.progress import track
from halfstep.runtime.timing_cache import TimingCache
from halfstep.runtime.trials import departure, isolated, noise, signature

_APART = "apart"
_ROUNDS = 5
_WORTH_A_CHAIN = 0.98


class _Choice(NamedTuple):
    tactic: str
    seconds_saved: float


def tune_chains(
    backend: Backend, network: Network, tactics: Mapping[str, str], cache: TimingCache, rng: np.random.Generator
) -> dict[str, str]:
    """`tactics` are those of the layers on their own."""
    chains = backend.chains(network)
    reads = Counter(each.root for each in (*network.outputs.values(), *(t for at in network.layers for t in at.reads)))
    trials = [isolated(*chain.layers, unread={t for t, count in reads.items() if count == 1}) for chain in chains]
    keys = [_signature(chain, trial, tactics) for chain, trial in zip(chains, trials, strict=True)]
    unknown = {key: (chains[at], trials[at]) for at, key in enumerate(keys) if not _recalled(cache, key)}
    backend.precompile(
        (trial, _with(tactics, chain, name)) for chain, trial in unknown.values() for name in (_APART, *chain.tactics)
    )
    for key, (chain, trial) in track(unknown.items(), "Timing chains of layers") if unknown else ():
        check_time()
        tactic, saved = _fastest(backend, chain, trial, tactics, rng)
        cache.add({key: f"{tactic} {saved:.3g}"})
    choices = [_recalled(cache, key) or _Choice(_APART, 0) for key in keys]
    return {chain_key(chains[at].layers[0]): choices[at].tactic for at in _most_saving(chains, choices)}


def _signature(chain: Chain, trial: Network, tactics: Mapping[str, str]) -> str:
    layers = [signature(layer, [tactics.get(layer.name, "")]) for layer in chain.layers]
    return hashlib.sha256(repr((layers, list(trial.outputs), chain.tactics)).encode()).hexdigest()[:24]


def _recalled(cache: TimingCache, key: str) -> _Choice | None:
    try:
        tactic, saved = cache.choices[key].split()
        return _Choice(tactic, float(saved))
    except (KeyError, ValueError):
        return None


def _with(tactics: Mapping[str, str], chain: Chain, name: str) -> dict[str, str]:
    return {**tactics, chain_key(chain.layers[0]): name}


def _fastest(
    backend: Backend, chain: Chain, trial: Network, tactics: Mapping[str, str], rng: np.random.Generator
) -> _Choice:
    programs = {name: backend.compile(trial, _with(tactics, chain, name)) for name in (_APART, *chain.tactics)}
    inputs = [noise(tensor, rng) for tensor in trial.inputs]
    expected = programs[_APART].run(inputs)
    right = {
        name: program
        for name, program in programs.items()
        if name == _APART
        or (dict(program.layers)[trial.layers[-1]] == name and _agrees(trial, program.run(inputs), expected))
    }
    resident = [*map(backend.resident, inputs)]
    rounds = [{name: _seconds(trial, program, resident) for name, program in right.items()} for _ in range(_ROUNDS)]
    seconds = {name: min(each[name] for each in rounds) for name in right}
    best = min(seconds, key=lambda name: seconds[name] * (_WORTH_A_CHAIN if name == _APART else 1))
    return _Choice(best, seconds[_APART] - seconds[best])


def _seconds(trial: Network, program: Program, inputs: Sequence[object]) -> float:
    times = zip(program.layers, program.profile(inputs), strict=True)
    return sum(seconds for (layer, _), seconds in times if layer in trial.layers)


def _agrees(trial: Network, results: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray]) -> bool:
    """Of a batch, the first and the last sample are enough."""
    writers: dict[Tensor, Layer] = {tensor: layer for layer in trial.layers for tensor in layer.outputs}
    for name, tensor in trial.outputs.items():
        ends = np.s_[:: max(tensor.shape[0] - 1, 1)] if len(tensor.shape) > 2 else ...
        if departure(replace(writers[tensor], outputs=(tensor,)), [results[name][ends]], [expected[name][ends]]):
            return False
    return True


def _most_saving(chains: Sequence[Chain], choices: Sequence[_Choice]) -> list[int]:
    """The positions of chains that share no layer. Chains are in the order of their first layers."""
    best: dict[frozenset[Layer], tuple[float, list[int]]] = {frozenset(): (0, [])}
    """By the layers that are taken, and that a later chain has too."""
    last_use = {layer: at for at, chain in enumerate(chains) for layer in chain.layers}
    for at, (chain, choice) in enumerate(zip(chains, choices, strict=True)):
        earlier, best = best, {}
        for taken, (saved, picked) in earlier.items():
            ways = [(taken, saved, picked)]
            if choice.tactic in chain.tactics and taken.isdisjoint(chain.layers):
                ways.append((taken | set(chain.layers), saved + choice.seconds_saved, [*picked, at]))
            for layers, total, positions in ways:
                key = frozenset(layer for layer in layers if last_use[layer] > at)
                if total > best.get(key, (-math.inf, []))[0]:
                    best[key] = total, positions
    return best[frozenset()][1]
