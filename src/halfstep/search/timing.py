"""Times a search's engines and their layers.

Times that decide a plan are kept in the timing cache, so that the same cache gives the same plan.
"""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from halfstep import progress
from halfstep.backends.overflow import overflow_ignored
from halfstep.build.repair.widening import Costs
from halfstep.deadline import check_time
from halfstep.findings import Finding
from halfstep.ir.feeds import shapes_of
from halfstep.ir.graph import Feed, Graph, Node, TensorSpec
from halfstep.ir.quantization import QUANTIZE
from halfstep.layers.tensor import F32
from halfstep.measure.figures import Profile, Traffic
from halfstep.measure.named_engines import NamedEngine
from halfstep.measure.speed.latency import SECONDS_EACH, time_engines
from halfstep.measure.speed.profile import time_layers
from halfstep.measure.speed.replay import Replay, Request, replay_engines
from halfstep.measure.statistics import MIN_ROUNDS
from halfstep.ops.op import Role
from halfstep.ops.shapes import infer
from halfstep.quantize.planning.structure import Layer, Structure
from halfstep.runtime.engine import Engine
from halfstep.runtime.introspect import describe_layers, profile_layers
from halfstep.runtime.probe import variant
from halfstep.runtime.timing_cache import TimingCache
from halfstep.search.search import GRACE_S, Candidate, Search
from halfstep.search.traffic import Requests
from halfstep.timer import Timing

_SHARE_FOR_TIMING = 0.2
_USUAL_ROUNDS = 30
_LONG_TIMING_S = 10.0
"""Slow calls vary little, so a timing that would take longer than this gets fewer rounds."""
_REPLAY_S_EACH = 8.0
_REQUESTS_IN_KEY = 16
_PROFILE_REPEATS, _PROFILE_S = 5, 2.0
_TURNS, _REPEATS = 3, 2
_CONVERTED_VALUES = 1 << 18

Table = list[list[float]]


class Times(NamedTuple):
    timings: list[Timing]
    """The baseline's, and then each candidate's."""
    traffic: Traffic | None
    """None if they are of one shape."""
    cached: bool


class SearchTimer:
    def __init__(self, search: Search, requests: Requests | None) -> None:
        """With `requests`, whole engines are timed by replaying them."""
        self._requests = requests
        self._search, target = search, search.builder.target
        backend = target.open_backend()
        self._cache = TimingCache(target.timing_cache, f"{backend.target}: whole engines")
        self._timed: dict[int, Times] = {}
        """By the number of candidates, since a search only adds to them."""

    @overflow_ignored()
    def time(self, candidates: Sequence[Candidate]) -> Times:
        """Only a cache that the user named answers for whole engines: the default one would keep a bad day for ever.

        The baseline alone is not replayed, as that decides nothing, and the time may have run out.
        """
        engines, count = [self._search.baseline, *candidates], len(candidates)
        if count not in self._timed:
            recalls = bool(candidates) and self._search.builder.target.timing_cache is not None
            if candidates and self._requests:
                self._timed[count] = self._time_replay(engines, self._requests, recalls)
            else:
                self._timed[count] = self._time_one_shape(engines, recalls)
        return self._timed[count]

    def profile(self, engines: Sequence[NamedEngine]) -> dict[str, tuple[Profile, list[Finding]]]:
        seconds = min(self._search.seconds_left / 2, _PROFILE_S)
        repeats = self._rounds_that_fit(len(engines), seconds, 1, _PROFILE_REPEATS)
        return {each.name: time_layers(each.engine, self._search.feed, repeats) for each in engines}

    def layer_costs(self, narrow: Candidate, wide: Engine, layers: Sequence[Layer]) -> Costs:
        """What widening each layer costs in milliseconds, conversions at its edges included."""
        feed, structure, engines = self._search.feed, narrow.ladder.structure, [narrow.engine, wide]

        def measure() -> Table:
            """The least of a few turns each, since other work on the machine only ever adds time."""
            turns = []
            for engine in progress.track(engines * _TURNS, "Timing layers"):
                check_time()
                turns.append(_layer_times(engine, layers, feed))
            per_value = _time_conversion(wide)
            return [[*row, per_value] for row in np.reshape(turns, (_TURNS, 2, -1)).min(axis=0).tolist()]

        # Even the default cache answers here, so one measurement serves every search of this model.
        ((*narrow_ms, total, per_value), (*wide_ms, _, _)), _ = self._recall(f"{len(layers)} layers", engines, measure)
        types = infer(structure.model, shapes_of(feed)).types
        edges: dict[Layer, dict[Layer, float]] = {layer: {} for layer in layers}
        for layer in layers:
            source = layer.anchor.inputs[0]
            if narrow.measured.plan.nodes[layer.anchor.name].scaling != "row" and source in types:
                writers = [writer for writer in _writers(structure, source) if writer in edges and writer is not layer]
                for writer in writers:
                    ms = per_value * math.prod(types[source].shape) / len(writers)
                    edges[layer][writer] = edges[writer][layer] = ms
        return Costs(total, {layer: b - a for layer, a, b in zip(layers, narrow_ms, wide_ms, strict=True)}, edges)

    def _time_one_shape(self, engines: Sequence[NamedEngine], recalls: bool) -> Times:
        def medians() -> Table:
            return [timing.round_medians for timing in self._measure(engines)]

        if not recalls:
            return Times(self._measure(engines), None, False)
        table, cached = self._recall("rounds", [each.engine for each in engines], medians)
        return Times([Timing([], [[seconds] for seconds in row]) for row in table], None, cached)

    def _time_replay(self, engines: Sequence[NamedEngine], requests: Requests, recalls: bool) -> Times:
        """In the cache, an engine's row is the traffic's figures and then the time of every call."""

        def for_all() -> Iterator[Request]:
            return (Request([each.feed] * len(engines), each.count) for each in requests)

        def replay() -> Replay:
            return replay_engines(engines, for_all, seconds=min(self._seconds(), _REPLAY_S_EACH * len(engines)))

        def rows() -> Table:
            timings, traffic = replay()
            return [[*astuple(traffic), *chain.from_iterable(timing.rounds)] for timing in timings]

        if not recalls:
            return Times(*replay(), False)
        shapes = [shapes_of(each.feed) for each in islice(requests, _REQUESTS_IN_KEY)]
        table, cached = self._recall(f"replay {len(requests.data)} {shapes}", [each.engine for each in engines], rows)
        traffic = Traffic(*map(int, table[0][:3]))
        timings = [Timing([], np.reshape(row[3:], (-1, traffic.requests)).tolist()) for row in table]
        return Times(timings, traffic, cached)

    def _seconds(self) -> float:
        """For one timing of all the engines."""
        search = self._search
        return _SHARE_FOR_TIMING * min(search.seconds_left, GRACE_S if search.interrupted else math.inf)

    def _measure(self, engines: Sequence[NamedEngine]) -> list[Timing]:
        search, count, seconds = self._search, len(engines), self._seconds()
        wanted = self._rounds_that_fit(count, _LONG_TIMING_S, 2 * MIN_ROUNDS, _USUAL_ROUNDS)
        rounds = self._rounds_that_fit(count, seconds, MIN_ROUNDS if count > 1 else 1, wanted)
        return time_engines(
            engines,
            [search.feed] * count,
            rounds=rounds if rounds < _USUAL_ROUNDS else None,
            seconds_each=min(SECONDS_EACH, seconds / count),
        )

    def _rounds_that_fit(self, engines: int, seconds: float, least: int, most: int) -> int:
        return max(int(min(seconds / (engines * self._search.run_s), most)), least)

    def _recall(self, what: str, engines: Sequence[Engine], measure: Callable[[], Table]) -> tuple[Table, bool]:
        """A row of times for each engine, and whether they come from the cache."""
        shapes = shapes_of(self._search.feed)
        layers = [
            [(each.name, each.precision, each.tactic, each.bytes_moved) for each in describe_layers(engine, shapes)]
            for engine in engines
        ]
        key = hashlib.sha256(repr((what, sorted(shapes.items()), layers)).encode()).hexdigest()[:24]
        with suppress(KeyError, TypeError, ValueError):
            kept = [[float(value) for value in row] for row in json.loads(self._cache.choices[key])]
            if len(kept) == len(engines) and len({len(row) for row in kept}) == 1:
                return kept, True
        table = [[value if isinstance(value, int) else float(f"{value:.4g}") for value in row] for row in measure()]
        self._cache.add({key: json.dumps(table, separators=(",", ":"))})
        return table, False


def _layer_times(engine: Engine, layers: Sequence[Layer], feed: Feed) -> list[float]:
    """With the copies and conversions made for each, and then the time of the whole engine."""
    timed = profile_layers(engine, feed, _REPEATS)
    by_node: dict[str, float] = defaultdict(float)
    unclaimed, heads = 0.0, {name for layer in layers for name in layer.anchor.user_names[:1]}
    for info, ms in timed:
        unclaimed += ms  # A layer with none of the user's nodes rounds the input of the next.
        joined = len(heads.intersection(info.nodes)) or 1  # A GPU runs sibling GEMMs as one layer.
        for name in info.nodes:
            by_node[name] += unclaimed / joined
        unclaimed = 0 if info.nodes else unclaimed
    times = [max((by_node[name] for name in layer.anchor.user_names), default=0) for layer in layers]
    return [*times, sum(ms for _, ms in timed)]


def _time_conversion(like: Engine) -> float:
    """Milliseconds for each value that is rounded to a byte on the engine's device."""
    node = Node(QUANTIZE, "round", ("x", "scale"), ("y",))
    x, y = TensorSpec("x", F32, (_CONVERTED_VALUES,)), TensorSpec("y", np.dtype(np.uint8), (_CONVERTED_VALUES,))
    engine = variant(like, Graph((node,), (x,), (y,), {"scale": np.array(0.5, F32)}, {"": 21}))
    timed = profile_layers(engine, {"x": np.ones(_CONVERTED_VALUES, F32)})
    return sum(ms for _, ms in timed) / _CONVERTED_VALUES


def _writers(structure: Structure, tensor: str) -> list[Layer]:
    """The layers that compute a tensor's values, looking past those that only move them."""
    found: dict[Layer, None] = {}
    waiting, seen = [tensor], {tensor}
    while waiting:
        if node := structure.graph.producers.get(waiting.pop()):
            if structure.roles[node] is Role.MOVE:
                waiting += [name for name in node.inputs if name not in seen]
                seen.update(node.inputs)
            else:
                found[structure.layer_of[node]] = None
    return list(found)
