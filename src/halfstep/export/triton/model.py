"""What an exported `model.py` runs, inside Triton's Python backend.

Exported folders import `EngineModel` and override `load`, so later releases must keep both.

Tensors cross by DLPack. Under NumPy 2, the `as_numpy` of servers up to 2.51 repeats an input's first element, and
their `Tensor(name, array)` sends zeros, both without an error.
"""

import gc
import json
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from halfstep.errors import DataError, UsageError
from halfstep.export.triton.joining import Answer, Joiner, attempt, keeps_rows_apart, likely_shapes
from halfstep.export.triton.streams import Streams, Turn
from halfstep.ir.graph import Feed
from halfstep.ops.shapes import default_shapes
from halfstep.runtime.engine import Engine
from halfstep.runtime.introspect import file_of
from halfstep.runtime.synthetic_inputs import accepted_feed
from halfstep.runtime.target import allowed_cores

_PROVING_SECONDS = 3
_PATIENCE = 2
"""A context is kept this many times as long as Triton keeps an idle sequence, whose next request may be queued."""


class EngineModel(ABC):
    @abstractmethod
    def load(self, folder: Path, **options: Any) -> Engine:
        """`folder` is the version's, and `options` are for `halfstep.load`."""

    def initialize(self, arguments: Mapping[str, str]) -> None:
        self._triton = import_module("triton_python_backend_utils")
        config = json.loads(arguments["model_config"])
        is_on_gpu = arguments["model_instance_kind"] == "GPU"
        device = f"cuda:{arguments['model_instance_device_id']}" if is_on_gpu else "cpu"
        sys.unraisablehook = partial(_unless_capsule_name, sys.unraisablehook)
        self._most_rows = int(config["max_batch_size"])
        self._padded: set[str] = set()
        """The inputs that Triton has with a last axis of 1, as it takes none without dimensions."""
        self._streams: Streams | None = None
        self.start(self.load(Path(self._triton.get_model_dir()), device=device, threads=_threads(config)), config)
        gc.collect()
        gc.freeze()  # A full collection would hold requests up while it went through the engine's objects.

    def start(self, engine: Engine, config: Mapping[str, Any]) -> None:
        graph = file_of(engine).graph
        self._padded = {spec.name for spec in engine.inputs if len(spec.shape or ()) == bool(self._most_rows)}
        self._joiner = Joiner(engine.run, self._most_rows, partial(keeps_rows_apart, graph))
        if sequences := config.get("sequence_batching"):
            self._streams = Streams(engine.context, _PATIENCE * int(sequences["max_sequence_idle_microseconds"]) / 1e6)
        self._warm_up(engine)

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        feeds = [self._feed(request) for request in requests]
        if (streams := self._streams) is None:
            answers = self._joiner.answer(feeds)
        else:
            answers = [*map(attempt, (partial(streams.run, self._turn(each)) for each in requests), feeds)]
        return [*map(self._response, requests, answers)]

    def _warm_up(self, engine: Engine) -> None:
        """Before the server calls the model ready. A model that takes no made-up inputs is served all the same."""
        file = file_of(engine)
        context = None if self._streams is None else engine.context()
        tuned = default_shapes(file.graph, file.metadata.shapes)
        if self._most_rows and not context:
            deadline = time.monotonic() + _PROVING_SECONDS
            for shapes in takewhile(lambda _: time.monotonic() < deadline, likely_shapes(file.graph, tuned)):
                self._joiner.prove(shapes)
        with suppress(DataError):
            feed, _ = accepted_feed(engine, tuned, seed=0)
            if context:
                context.run({spec.name: feed[spec.name] for spec in context.inputs})
            elif self._most_rows:
                for count in (1, 2):
                    self._joiner.answer([{name: value[:1] for name, value in feed.items()}] * count)

    def _feed(self, request: Any) -> Feed:
        feed = {
            tensor.name(): np.require(np.from_dlpack(tensor), requirements=["C", "A"]) for tensor in request.inputs()
        }
        return {name: value[..., 0] if name in self._padded else value for name, value in feed.items()}

    def _turn(self, request: Any) -> Turn:
        flags, triton = request.flags(), self._triton
        starts, ends = triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START, triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END
        return Turn(request.correlation_id(), bool(flags & starts), bool(flags & ends))

    def _response(self, request: Any, answer: Answer) -> Any:
        triton = self._triton
        if isinstance(answer, Exception):
            code = triton.TritonError.INVALID_ARG if isinstance(answer, DataError | UsageError) else None
            error = triton.TritonError(str(answer) or repr(answer), code or triton.TritonError.INTERNAL)
            return triton.InferenceResponse(error=error)
        return triton.InferenceResponse([self._tensor(name, answer[name]) for name in request.requested_output_names()])

    def _tensor(self, name: str, value: np.ndarray) -> Any:
        shaped = value[..., None] if value.ndim == bool(self._most_rows) else value
        # Reshaping gives an axis of size 1 its usual stride, without which Triton thinks that there are gaps.
        flat = np.require(shaped, requirements=["C", "W"]).reshape(-1)
        return self._triton.Tensor.from_dlpack(name, flat.reshape(shaped.shape))


def _threads(config: Mapping[str, Any]) -> int:
    """By default the instances share the cores."""
    if given := config.get("parameters", {}).get("threads"):
        return int(given["string_value"])
    return max(allowed_cores() // sum(int(group["count"]) for group in config["instance_group"]), 1)


def _unless_capsule_name(report: Any, unraisable: Any) -> None:
    """Triton marks a DLPack capsule as used in a way that NumPy complains of, once for every output. It is harmless."""
    if "PyCapsule_GetPointer called with incorrect name" not in str(unraisable.exc_value):
        report(unraisable)
