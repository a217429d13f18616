"""Times that decide a plan are kept in the timing cache, so that the same cache gives the same plan."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from halfstep.ir.graph import Shape
from halfstep.runtime.engine import Engine
from halfstep.runtime.introspect import describe_layers, file_of
from halfstep.runtime.target import Target
from halfstep.runtime.tuning.timing_cache import TimingCache

Table = list[list[float]]


class KeptTimings:
    def __init__(self, target: Target, baseline: Engine, shapes: Mapping[str, Shape]) -> None:
        backend = target.open_backend(file_of(baseline).graph)
        self._cache = TimingCache(target.timing_cache, f"{backend.target}: whole engines")
        self._shapes = shapes

    def recall(self, what: str, engines: Sequence[Engine], measure: Callable[[], Table]) -> tuple[Table, bool]:
        """A row of times for each engine, and whether they come from the cache."""
        layers = [
            [
                (each.name, each.precision, each.tactic, each.bytes_moved)
                for each in describe_layers(engine, self._shapes)
            ]
            for engine in engines
        ]
        key = hashlib.sha256(repr((what, sorted(self._shapes.items()), layers)).encode()).hexdigest()[:24]
        with suppress(KeyError, TypeError, ValueError):
            kept = [[float(value) for value in row] for row in json.loads(self._cache.choices[key])]
            if len(kept) == len(engines) and len({len(row) for row in kept}) == 1:
                return kept, True
        table = [[float(f"{value:.4g}") for value in row] for row in measure()]
        self._cache.add({key: json.dumps(table, separators=(",", ":"))})
        return table, False
