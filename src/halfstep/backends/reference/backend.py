"""Runs a network one layer at a time in NumPy."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Self

import numpy as np

from halfstep.backends.base import Backend, Program, Request
from halfstep.backends.executor import Executor, HostStep, index_error, read
from halfstep.backends.overflow import overflow_error, watched_call
from halfstep.backends.reference.cores import compute_core
from halfstep.backends.reference.formulas import evaluate
from halfstep.backends.segments import Segments
from halfstep.layers.kinds import Abilities, Layer, Network, Segment
from halfstep.layers.tensor import U8, Tensor


def run_layer(layer: Layer, stored: Mapping[Tensor, np.ndarray]) -> list[np.ndarray]:
    """A native layer's outputs, given the stored tensors that it reads."""
    return _compute(layer, [read(tensor, stored) for tensor in layer.reads])


def _compute(layer: Layer, values: Sequence[np.ndarray]) -> list[np.ndarray]:
    inputs, operands = list(values[: len(layer.inputs)]), list(values[len(layer.inputs) :])
    try:
        with np.errstate(all="ignore"):
            core = compute_core(layer.core, inputs, layer.shape)
    except IndexError:
        raise index_error(layer) from None
    results = evaluate(layer.epilogue, operands, core)
    return [np.broadcast_to(result, tensor.shape) for result, tensor in zip(results, layer.outputs, strict=True)]


def _compute_watched(layer: Layer, network: Network, values: Sequence[np.ndarray]) -> list[np.ndarray]:
    try:
        return _compute(layer, values)
    except OverflowError:
        raise overflow_error(layer, network.layers) from None


class ReferenceBackend(Backend):
    name = target = "reference"
    appends_in_place = True
    byte_dtype = U8
    fast_precisions = ("fp32",)
    abilities = Abilities(moves_products=True, channel_vectors=True, blocked_weights=True, rounds_blocks=True)

    def __init__(self, segments: Segments) -> None:
        self._segments = segments

    @classmethod
    def open(cls, segments: Segments, request: Request) -> Self:
        return cls(segments)

    def tactics(self, layer: Layer) -> list[str]:
        return ["numpy"]

    def compile(self, network: Network, tactics: Mapping[str, str]) -> Program:
        layers, steps = [], []
        for position, layer in enumerate(network.layers):
            if isinstance(layer.core, Segment):
                tactic, compute = layer.core.runner, watched_call(self._segments, layer, network.layers)
            else:
                tactic, compute = "numpy", partial(_compute_watched, layer, network)
            layers.append((layer, tactic))
            steps.append(HostStep.unplaced(position, layer, compute))
        return Executor(network, layers, steps)
