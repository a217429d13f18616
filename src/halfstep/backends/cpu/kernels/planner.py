"""How a kind of layer is put on the CPU."""

from collections.abc import Callable
from typing import NamedTuple

from halfstep.backends.cpu.isa import Isa
from halfstep.backends.cpu.launch import Launch, Machine
from halfstep.backends.layout import Needs, PlacedLayer
from halfstep.layers.kinds import Layer


class Planner(NamedTuple):
    needs: Callable[[Layer], Needs]
    tactics: Callable[[Layer, Isa], list[str]]
    """The first is the choice by rule. None may depend on a free dimension, or a new shape would repack weights."""
    launch: Callable[[PlacedLayer, str, Machine], Launch]
    granule: Callable[[Layer, str, Isa], int] = lambda layer, tactic, isa: 1
    """A part of the layer gives the whole's very bits if it starts at a multiple of this many rows."""


def only_tactic(name: str) -> Callable[[Layer, Isa], list[str]]:
    return lambda layer, isa: [f"{name}_{isa.name}"]
