"""Goes through every region and body without data, to find the layers that a call is likely to run.

Tensors are blanks, or None where not even a shape is known. A size that the data would decide is guessed.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from halfstep.backends.base import Program
from halfstep.backends.overflow import overflow_ignored
from halfstep.errors import DataError, ModelError
from halfstep.ir.lazy import cached_property
from halfstep.ir.sizes.solving import at_shapes
from halfstep.layers.expression import Formula
from halfstep.layers.kinds import ControlFlow, Layer, Network
from halfstep.layers.tensor import Tensor
from halfstep.runtime.flow.region import RegionCall, RegionRunner, Tensors, blank, is_blank
from halfstep.runtime.flow.runner import ControlRunner, Walker

USUAL_GUESSES = (64, 8, 1, 2, 0, -1)
_MOST_GUESSED_ELEMENTS = 1 << 25
HOST = "host"


class Rehearsed(NamedTuple):
    call: RegionCall
    network: Network
    is_certain: bool
    """Whether no guess came before it."""


class Rehearsal(Walker):
    def __init__(self, guesses: tuple[int, ...] = USUAL_GUESSES) -> None:
        self._guesses, self._is_certain = guesses, True
        self.steps: list[Rehearsed | Layer] = []
        self.misfits = 0
        """How many regions could not take their inputs."""

    @property
    def regions(self) -> list[Rehearsed]:
        return [step for step in self.steps if isinstance(step, Rehearsed)]

    def region(self, runner: RegionRunner, tensors: Tensors) -> None:
        region = runner.region
        is_reached = all(tensors[name] is not None for name in region.reads)
        tensors.update(dict.fromkeys(region.outputs))
        if not is_reached:
            return
        unknown = [name for name in region.sizes if is_blank(tensors[name])]
        self._is_certain &= not unknown
        for guess in self._guesses if unknown else (0,):
            guessed = {name: np.full(tensors[name].shape, guess).astype(tensors[name].dtype) for name in unknown}
            call = runner.call_for(tensors | guessed)
            try:
                network = call.compiler.lower_freely(call.compiler.by_name(call.shapes))
            except (DataError, ModelError):  # A branch may be meant for other shapes, and is then never taken.
                continue
            if guess > 1 and _grows_huge(network):
                continue
            self.steps.append(Rehearsed(call, call.compiler.permitted(network), self._is_certain))
            tensors.update(guessed | self.results_of(network, call.compiler.compile))
            return
        self.misfits += 1

    def control(self, runner: ControlRunner, tensors: Tensors) -> None:
        node = runner.node
        self.steps.append(Layer(node.name, (node,), ControlFlow(), (), (), Formula((), ()), (), ()))
        results = [None] * len(node.outputs)
        if all(tensors[name] is not None for name in node.inputs if name):
            with suppress(DataError):
                results = runner.run_once(tensors, self)
        # A constant that a body gave is only one of the values that the node can give.
        blanks = (None if each is None else blank(each.shape, each.dtype) for each in results)
        tensors.update(zip(node.outputs, blanks, strict=True))

    @cached_property
    def layers(self) -> list[tuple[Layer, str]]:
        """Each with its tactic, in the programs that would run them."""
        layers: list[tuple[Layer, str]] = []
        for step in self.steps:
            if isinstance(step, Layer):
                layers.append((step, HOST))
            else:
                layers += at_shapes(step.call.compiler.program_for(step.call.shapes).layers, step.call.shapes)
        return layers

    def results_of(self, network: Network, compile_: Callable[[Network], Program]) -> Tensors:
        """What only ONNX Runtime can size is found by running it on zeros, unless those could keep a loop going."""
        results = {name: stand_in(tensor) for name, tensor in network.outputs.items()}
        unsized = [name for name, each in results.items() if each is None]
        self._is_certain &= not unsized
        has_loops = any(node.bodies for layer in network.layers for node in layer.nodes)
        if unsized and not has_loops and not any(tensor.is_unsized for tensor in network.inputs):
            with suppress(DataError), overflow_ignored():
                found = compile_(network).run([blank(tensor.shape, tensor.dtype) for tensor in network.inputs])
                arrays = [name for name in unsized if isinstance(found[name], np.ndarray)]
                results |= {name: blank(found[name].shape, found[name].dtype) for name in arrays}
        return results


def _grows_huge(network: Network) -> bool:
    """Guesses multiply, and tuning runs each layer at the size that they give it."""
    return is_huge(network, max([_MOST_GUESSED_ELEMENTS, *(tensor.size for tensor in network.inputs)]))


def is_huge(network: Network, most: int = _MOST_GUESSED_ELEMENTS) -> bool:
    """For sizes that are only guessed. Weights do not count."""
    used = (tensor for layer in network.layers for tensor in layer.reads + layer.outputs if tensor.root.value is None)
    return any(tensor.size > most for tensor in (*network.outputs.values(), *used))


def stand_in(tensor: Tensor) -> np.ndarray | None:
    if tensor.value is not None:
        return tensor.value
    return None if tensor.is_unsized else blank(tensor.shape, tensor.dtype)
