"""Serves the calls of one graph, with an engine for each set of weights that it is given."""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from halfstep.api.build import build
from halfstep.dynamo.boundary import Arguments, Boundary
from halfstep.dynamo.notices import leave_to_pytorch, warn_once
from halfstep.dynamo.settings import Settings
from halfstep.dynamo.weights import Watch
from halfstep.errors import HalfstepError
from halfstep.frontend.aten.values import NUMPY_TYPES, to_array
from halfstep.frontend.pytorch import MOST_ERROR, agree
from halfstep.ir.onnx.proto import to_proto
from halfstep.quantize.formats.table import format_named, format_of_type
from halfstep.runtime.engine import Engine

_CHECKED_SHAPES = 2
_CALLS_WORTH_A_BUILD = 100
_MOST_WASTED_BUILDS = 5
_TOLD_FINDINGS = "onnxruntime-segment", "repaired", "ruined-output"
_shape = attrgetter("shape")


class _Instance:
    """One set of weights, while they stay as they are."""

    def __init__(self, weights: Sequence[torch.Tensor], wait: int, on_death: Callable[[object], None]) -> None:
        self.watch = Watch(weights)
        self._references = [weakref.ref(weight, on_death) for weight in weights]
        self.calls, self.wait = 0, wait
        """No engine is built for the first `wait` calls."""
        self.samples: list[dict[str, np.ndarray]] = []
        self.engine: Engine | None = None
        self.is_refused = False
        self.checked_shapes: set[tuple] = set()


class Runner:
    """Dynamo passes parameters and buffers as arguments, and reuses a graph for every module of the same form."""

    _boxed_call = True
    """AOTAutograd then passes the arguments as one list."""

    def __init__(self, boundary: Boundary, settings: Settings) -> None:
        self._boundary, self._settings = boundary, settings
        self._weight_places = list(boundary.weights.values())
        self._instances: dict[tuple[int, ...], _Instance] = {}
        """By the identities of their weights."""
        self._wasted_builds = 0
        """In a row."""
        self._lock = threading.Lock()

    def __call__(self, arguments: Arguments) -> Sequence[Any]:
        weights = [*map(arguments.__getitem__, self._weight_places)]
        instance = self._instances.get(key := (*map(id, weights),))
        if not (instance and instance.engine and instance.watch.is_unchanged(weights)):
            with self._lock:
                instance = self._prepared(key, weights, arguments)
        instance.calls += 1
        if not (engine := instance.engine):
            return self._boundary.module(*arguments)
        feed = self._boundary.feed(arguments)
        try:
            results = self._boundary.results(engine.run(feed), arguments)
        except HalfstepError as error:
            expected = self._boundary.module(*arguments)  # It raises its own error for a bad index.
            leave_to_pytorch(self._settings, "the calls that the engine refuses", str(error))
            return expected
        checked = instance.checked_shapes
        if len(checked) >= _CHECKED_SHAPES or (shapes := (*map(_shape, feed.values()),)) in checked:
            return results
        return self._checked(instance, shapes, results, arguments)

    @property
    def _threads(self) -> int:
        return self._settings.threads or torch.get_num_threads()

    def _prepared(self, key: tuple[int, ...], weights: Sequence[torch.Tensor], arguments: Arguments) -> _Instance:
        instance = self._instances.get(key)
        if not (instance and instance.watch.is_unchanged(weights)):
            self._retire(key)
            is_restless = self._wasted_builds >= _MOST_WASTED_BUILDS and not self._settings.no_fallback
            if is_restless:
                reason = f"An engine is built once they stay the same for {_CALLS_WORTH_A_BUILD} calls"
                leave_to_pytorch(self._settings, "a graph whose weights keep changing", reason)
            instance = _Instance(weights, _CALLS_WORTH_A_BUILD * is_restless, lambda _: self._retire(key))
            self._instances[key] = instance
        if instance.engine or instance.is_refused or instance.calls < instance.wait:
            return instance
        feed = self._boundary.feed(arguments)
        if len(instance.samples) < (self._settings.calib_calls or 0):
            instance.samples.append({name: _host_copy(value) for name, value in feed.items()})
            return instance
        if self._settings.weight_check == "values":
            instance.watch.compare_values(weights, self._threads)
        try:
            instance.engine = self._build(weights, feed, instance.samples)
        except HalfstepError as error:
            self._refuse(instance, f"Its engine could not be built. {error}")
        instance.samples = []
        return instance

    def _retire(self, key: tuple[int, ...]) -> None:
        """The garbage collector may call this, so it takes no lock."""
        if (instance := self._instances.pop(key, None)) and (instance.engine or instance.is_refused):
            is_wasted = instance.calls - instance.wait < _CALLS_WORTH_A_BUILD
            self._wasted_builds = self._wasted_builds + 1 if is_wasted else 0

    def _build(self, weights: Sequence[torch.Tensor], feed: Mapping[str, Any], samples: Sequence[Any]) -> Engine:
        settings, graph, device = self._settings, self._boundary.graph, self._boundary.device
        arrays = {node.name: to_array(weight) for node, weight in zip(self._boundary.weights, weights, strict=True)}
        engine = build(
            to_proto(replace(graph, constants={**graph.constants, **arrays})),
            precision=settings.precision,
            calib=samples or None,
            calibrator=settings.calibrator,
            shapes={name: tuple(value.shape) for name, value in feed.items() if value.ndim},
            device=str(device) if device.type == "cuda" else "cpu",
            threads=self._threads,
            timing_cache=settings.timing_cache,
            # ONNX Runtime works on the host, and going there costs more than PyTorch's whole graph would.
            no_fallback=settings.no_fallback or device.type == "cuda",
        )
        for finding in engine.findings:
            if finding.code in _TOLD_FINDINGS:
                warn_once(finding.message)
        return engine

    def _checked(self, instance: _Instance, shapes: tuple, results: list[Any], arguments: Arguments) -> Sequence[Any]:
        expected = self._boundary.module(*arguments)
        formats = [format_of_type(NUMPY_TYPES[each]) for each in self._boundary.dtypes & NUMPY_TYPES.keys()]
        limits = (each.ruin_limit / 100 for each in formats if not each.is_integer)
        asked = format_named(self._settings.precision).ruin_limit / 100
        # The build has held a calibrated engine to its limit over many samples, and a single one may be further off.
        most_error = max(MOST_ERROR, *limits, asked * (2 if self._settings.calib_calls else 1))
        found, wanted = ([each for each in side if isinstance(each, torch.Tensor)] for side in (results, expected))
        if agree(found, wanted, most_error):
            instance.checked_shapes.add(shapes)
            return results
        precision = self._settings.precision.upper()
        self._refuse(instance, f"Its {precision} engine differs from PyTorch by over {most_error:.0%}")
        return expected

    def _refuse(self, instance: _Instance, reason: str) -> None:
        leave_to_pytorch(self._settings, "a graph", reason)
        instance.engine, instance.is_refused = None, True


def _host_copy(value: np.ndarray | torch.Tensor) -> np.ndarray:
    return (to_array(value) if isinstance(value, torch.Tensor) else value).copy()
