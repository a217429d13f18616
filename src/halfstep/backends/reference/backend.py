"""Runs a network one layer at a time in NumPy."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from halfstep.backends.base import Backend, Request, deliver, index_error
from halfstep.backends.overflow import overflow_error, overflow_ignored, watched_call
from halfstep.backends.reference.cores import compute_core
from halfstep.backends.reference.formulas import evaluate
from halfstep.backends.segments import Segments
from halfstep.layers.kinds import Layer, Network, Segment
from halfstep.layers.tensor import U8, Tensor


def read(tensor: Tensor, stored: Mapping[Tensor, Any]) -> Any:
    if tensor.value is not None:
        return tensor.value
    array = stored[tensor.root]
    for view in tensor.views:
        array = view.apply(array)
    return array


def run_layer(layer: Layer, stored: Mapping[Tensor, Any]) -> list[np.ndarray]:
    """A native layer's outputs, given the stored tensors that it reads."""
    try:
        with np.errstate(all="ignore"):
            core = compute_core(layer.core, [read(tensor, stored) for tensor in layer.inputs], layer.shape)
    except IndexError:
        raise index_error(layer) from None
    results = evaluate(layer.epilogue, [read(tensor, stored) for tensor in layer.operands], core)
    return [np.broadcast_to(result, tensor.shape) for result, tensor in zip(results, layer.outputs, strict=True)]


class ReferenceProgram:
    def __init__(self, network: Network, segments: Segments) -> None:
        self._network = network
        self._calls = {
            layer: watched_call(segments, layer, network.layers)
            for layer in network.layers
            if isinstance(layer.core, Segment)
        }
        self.layers = [(layer, "onnxruntime" if layer in self._calls else "numpy") for layer in network.layers]
        self._last_readers = {tensor.root: layer for layer in network.layers for tensor in layer.reads}
        for tensor in network.outputs.values():
            self._last_readers.pop(tensor.root, None)

    def _steps(self, inputs: Sequence[Any], stored: dict[Tensor, Any]) -> Iterator[None]:
        stored.update(zip(self._network.inputs, inputs, strict=True))
        for layer in self._network.layers:
            if layer in self._calls:
                results = self._calls[layer]([read(tensor, stored) for tensor in layer.inputs])
            else:
                try:
                    results = run_layer(layer, stored)
                except OverflowError:
                    raise overflow_error(layer, self._network.layers) from None
            stored.update(zip(layer.outputs, results, strict=True))
            for tensor in layer.reads:
                if self._last_readers.get(tensor.root) is layer:
                    stored.pop(tensor.root, None)
            yield

    def run(self, inputs: Sequence[Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        stored: dict[Tensor, Any] = {}
        for _ in self._steps(inputs, stored):
            pass
        results = {name: read(tensor, stored) for name, tensor in self._network.outputs.items()}
        owned = {name: each.copy() if isinstance(each, np.ndarray) else each for name, each in results.items()}
        return {name: deliver(name, result, out) for name, result in owned.items()}

    @overflow_ignored()
    def profile(self, inputs: Sequence[Any]) -> list[float]:
        start = time.perf_counter()
        return np.diff([start, *(time.perf_counter() for _ in self._steps(inputs, {}))]).tolist()


class ReferenceBackend(Backend):
    name = target = "reference"
    byte_dtype = U8
    fast_precisions = ("fp32",)

    def __init__(self, segments: Segments) -> None:
        self._segments = segments

    @classmethod
    def open(cls, segments: Segments, request: Request) -> Self:
        return cls(segments)

    def tactics(self, layer: Layer) -> list[str]:
        return ["numpy"]

    def compile(self, network: Network, tactics: Mapping[str, str]) -> ReferenceProgram:
        return ReferenceProgram(network, self._segments)
