"""One query on a GPU, with its copies and its compute time told apart by CUDA events."""

from collections.abc import Callable

import torch

from halfstep.errors import DeviceError
from halfstep.ir.graph import Feed
from halfstep.runtime.engine import Engine
from halfstep.tensorrt.timings import Query, Span


class GpuStream:
    def __init__(self, engine: Engine, feed: Feed, gpu: int, transfers: bool, now: Callable[[], float]) -> None:
        self._engine, self._transfers, self._now = engine, transfers, now
        self._stream = torch.cuda.Stream(gpu)
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
        try:
            self._host_inputs = {name: torch.from_numpy(value).pin_memory() for name, value in feed.items()}
        except TypeError as error:
            raise DeviceError(f"An input cannot be put on the GPU: {error}. Use `halfstep bench`.") from error
        with torch.cuda.stream(self._stream):
            self._inputs = {name: value.to(f"cuda:{gpu}") for name, value in self._host_inputs.items()}
            outputs = engine.run(self._inputs)
        self._stream.synchronize()
        self._host_outputs = {
            name: value.cpu().pin_memory() for name, value in outputs.items() if isinstance(value, torch.Tensor)
        }

    def run_query(self) -> Query:
        first, copied, computed, last = self._events
        start = self._now()
        with torch.cuda.stream(self._stream):
            first.record()
            for name, value in self._host_inputs.items() if self._transfers else ():
                self._inputs[name].copy_(value, non_blocking=True)
            copied.record()
            before = self._now()
            outputs = self._engine.run(self._inputs)
            enqueue = Span(before, self._now())
            computed.record()
            for name, value in self._host_outputs.items() if self._transfers else ():
                value.copy_(outputs[name], non_blocking=True)
            last.record()
        last.synchronize()
        begun, ended, done = (start + first.elapsed_time(event) for event in (copied, computed, last))
        if not self._transfers:
            start, done = begun, ended
        return Query(enqueue, Span(start, begun), Span(begun, ended), Span(ended, done))
