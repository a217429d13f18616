"""What the backend asks of each kind of layer: the layout that it needs, its tactics and their kernels."""

from collections.abc import Callable
from typing import NamedTuple

from halfstep.backends.cuda.launch import Launch, Machine
from halfstep.backends.layout import Needs, PlacedLayer
from halfstep.layers.kinds import Layer


class KernelGenerator(NamedTuple):
    needs: Callable[[Layer], Needs]
    tactics: Callable[[Layer, Machine], list[str]]
    """The first is the choice by rule. Weights are packed alike for all, so they may depend on the batch size."""
    launches: Callable[[PlacedLayer, str, Machine], list[Launch]]


def only_tactic(name: str) -> Callable[[Layer, Machine], list[str]]:
    return lambda layer, machine: [name]


def channel_axis(layer: Layer) -> int:
    """Axis 1, counted from the end."""
    return 1 - len(layer.shape)
