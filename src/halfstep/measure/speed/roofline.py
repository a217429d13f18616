"""Each layer against the least time that this machine's measured limits allow it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from halfstep import progress
from halfstep.backends.base import IN_CHAIN, MERGED, Limits, Program
from halfstep.ir.graph import Feed, Shape
from halfstep.ir.sizes.solving import at_shapes
from halfstep.layers.kinds import BlockedGather, Concat, Gather, Layer, Segment
from halfstep.layers.tensor import Tensor
from halfstep.measure.figures import Bandwidth, KindLimit, LayerLimit, Roofline
from halfstep.runtime.compiler import shapes_in
from halfstep.runtime.engine import Engine, compiler_of
from halfstep.runtime.flow.remainder import first_program

_ROUNDS = 11
_SMALLEST_READ, _LARGEST_READ = 16 << 10, 256 << 20


class _Demand(NamedTuple):
    """`weights` and `activations` are in bytes."""

    operand_types: str | None
    macs: float
    weights: int
    activations: int


def measure_roofline(engine: Engine, feed: Feed, rounds: int = _ROUNDS) -> Roofline | None:
    """Nothing, on a device whose limits are not measured. Limits and layers are timed in turn, as machines drift."""
    compiler = compiler_of(engine)
    if (limits := compiler.backend.limits) is None:
        return None
    program, arrays = compiler.prepare(feed)
    timed, first = at_shapes(program.layers, shapes_in(arrays)), first_program(program)
    shares = (_shares_computed(first, limits, shapes_in(arrays)) if first else []) + [1.0] * len(timed)
    demands = {
        index: _demand(layer, tactic, limits, shares[index])
        for index, (layer, tactic) in enumerate(timed)
        if not isinstance(layer.core, Segment | Concat)
    }
    demands = _with_chains_joined(timed, _with_launches_merged(timed, demands))
    # A run passes over all the weights before it comes back to any. A layer's activations have only just been used.
    all_weights = _size_class(sum(each.weights for each in demands.values()))
    sizes = sorted({all_weights, *(_size_class(each.activations) for each in demands.values())})
    multiplied = list(dict.fromkeys(each.operand_types for each in demands.values() if each.operand_types))
    probes = [*map(limits.compute_probe, multiplied), *limits.bandwidth_probes(sizes)]

    times, rates = [], []
    for _ in progress.track(range(rounds), "Profiling"):
        program.run(arrays)  # The probes have emptied the caches.
        times.append(program.profile(arrays))
        rates.append([probe() for probe in probes])
    seconds, medians = np.median(times, axis=0).tolist(), np.median(rates, axis=0).tolist()
    peaks = dict(zip(multiplied, medians, strict=False))
    bandwidths = dict(zip(sizes, medians[len(multiplied) :], strict=True))

    layers = [
        _limit(*timed[index], seconds[index], demand, peaks, bandwidths, all_weights)
        for index, demand in demands.items()
        if seconds[index] > 0
    ]
    return Roofline(
        limits.name,
        {types: rate / 1e9 for types, rate in peaks.items()},
        tuple(Bandwidth(size, rate / 1e9) for size, rate in bandwidths.items()),
        _by_kind(layers),
        tuple(sorted(layers, key=lambda layer: -layer.to_win_ms)),
    )


def _shares_computed(program: Program, limits: Limits, shapes: Sequence[Shape]) -> list[float]:
    pairs = list(zip((layer.shape for layer, _ in program.layers), limits.computed_shapes(program), strict=True))
    return [math.prod(computed) / max(math.prod(whole), 1) for whole, computed in at_shapes(pairs, shapes)]


def _demand(layer: Layer, tactic: str, limits: Limits, share: float) -> _Demand:
    operand_types, macs = limits.multiplies(layer, tactic) if layer.macs else (None, 0)
    read_whole = () if isinstance(layer.core, Gather | BlockedGather) else layer.reads
    weights = sum(tensor.nbytes for tensor in read_whole if tensor.value is not None)
    return _Demand(operand_types, macs * share, weights, round((layer.bytes_moved - weights) * share))


def _with_launches_merged(timed: Sequence[tuple[Layer, str]], demands: Mapping[int, _Demand]) -> dict[int, _Demand]:
    merged, sharing = {}, list[_Demand]()
    for index, demand in demands.items():
        sharing.append(demand)
        if timed[index][1] != MERGED:
            types, *amounts = zip(*sharing, strict=True)
            merged[index], sharing = _Demand(next(filter(None, types), None), *map(sum, amounts)), []
    return merged


def _with_chains_joined(timed: Sequence[tuple[Layer, str]], demands: Mapping[int, _Demand]) -> dict[int, _Demand]:
    """A layer that has no kernel of its own hands its work to its reader. What passes between them need not move."""
    joined, waiting = {}, dict[Tensor, _Demand]()
    for index, demand in demands.items():
        layer, tactic = timed[index]
        if passed := next((each.root for each in layer.reads if each.root in waiting), None):
            earlier = waiting[passed]
            waiting = {tensor: each for tensor, each in waiting.items() if each is not earlier}
            macs = demand.macs + earlier.macs * (demand.operand_types in (None, earlier.operand_types))
            activations = max(demand.activations + earlier.activations - 2 * passed.nbytes, 0)
            types = demand.operand_types or earlier.operand_types
            demand = _Demand(types, macs, demand.weights + earlier.weights, activations)
        if tactic == IN_CHAIN:
            waiting |= dict.fromkeys(layer.outputs, demand)
        else:
            joined[index] = demand
    return joined


def _size_class(nbytes: int) -> int:
    """The power of two below, as less data is read no slower."""
    return 1 << min(max(nbytes, _SMALLEST_READ), _LARGEST_READ).bit_length() - 1


def _limit(
    layer: Layer,
    tactic: str,
    seconds: float,
    demand: _Demand,
    peaks: Mapping[str, float],
    bandwidths: Mapping[int, float],
    all_weights: int,
) -> LayerLimit:
    multiplying = demand.macs / peaks[demand.operand_types] if demand.operand_types else 0
    moving = demand.weights / bandwidths[all_weights] + demand.activations / bandwidths[_size_class(demand.activations)]
    least = max(multiplying, moving)
    return LayerLimit(
        name=layer.name,
        kind=layer.core.kind,
        precision=layer.precision,
        tactic=tactic,
        time_ms=1000 * seconds,
        product=demand.operand_types,
        share_of_peak=100 * multiplying / seconds if demand.operand_types else None,
        share_of_bandwidth=100 * moving / seconds,
        bound="compute" if multiplying > moving else "memory",
        least_ms=1000 * least,
        to_win_ms=1000 * max(seconds - least, 0),
    )


def _by_kind(layers: Iterable[LayerLimit]) -> tuple[KindLimit, ...]:
    groups: dict[tuple[str, str], list[LayerLimit]] = {}
    for layer in layers:
        groups.setdefault((layer.kind, layer.precision), []).append(layer)
    kinds = []
    for (kind, precision), group in groups.items():
        time_ms = sum(each.time_ms for each in group)
        share = sum(each.time_ms * (each.share_of_peak or 0) for each in group) / time_ms
        kinds.append(
            KindLimit(kind, precision, len(group), time_ms, share or None, sum(each.to_win_ms for each in group))
        )
    return tuple(sorted(kinds, key=lambda each: -each.to_win_ms))
