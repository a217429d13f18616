"""What the backend asks of each kind of layer: the layout that it needs, its tactics and their kernels."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from halfstep.backends.cuda.launch import Launch, Machine
from halfstep.backends.layout import Needs, PlacedLayer
from halfstep.ir.sizes.arithmetic import round_up
from halfstep.ir.sizes.terms import hint_of
from halfstep.layers.kinds import Layer


class KernelGenerator(NamedTuple):
    needs: Callable[[Layer], Needs]
    tactics: Callable[[Layer, Machine], Mapping[str, Any]]
    """By name, with the choice by rule first. Weights are packed alike for all, so they may depend on the batch size.

    Where sizes are terms, these are the tactics for their hints.
    """
    launches: Callable[[PlacedLayer, Any, Machine], list[Launch]]
    ranges: Callable[[Layer, Any, Machine], Sequence[tuple[Any, Any]]] = lambda layer, tuned, machine: ()
    """Given the tuned tactic or None: conditions on the sizes, each with a tactic that has a `name`.

    A call uses the first that holds. There are none if each of `tactics` suits all of the layer's sizes.
    """


class Member(NamedTuple):
    """One of the layers that a kernel runs."""

    placed: PlacedLayer
    ticket_shift: int = 0
    """See `Source.ticket_shift`."""


def only_tactic(name: str) -> Callable[[Layer, Machine], Mapping[str, None]]:
    return lambda layer, machine: {name: None}


def most_near_hint(size: int, block: int) -> int:
    return 2 * round_up(hint_of(size), block)


def is_near_hint(size: int, block: int) -> Any:
    """Whether a tactic that was tuned at the hint, and takes so many at a time, is likely to suit the size too."""
    return (2 * size >= hint_of(size)) & (size <= most_near_hint(size, block))


def channel_axis(layer: Layer) -> int:
    """Axis 1, counted from the end."""
    return 1 - len(layer.shape)
