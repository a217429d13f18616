"""Attention. Many queries repay packing their keys and values, and a few read them where they lie."""

from functools import partial

from halfstep.backends.cpu.kernels.attention import in_place, packed
from halfstep.backends.cpu.kernels.attention.heads import Heads
from halfstep.backends.cpu.launch import KernelGenerator, Launch, Machine, launches_by_case, only_tactic
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.layers.kinds import Layer


def _launches(placed: PlacedLayer, tactic: str, machine: Machine) -> list[Launch]:
    heads = Heads.of(placed)
    are_few = in_place.suits(heads)
    parts = in_place.parts_for(heads, machine)
    return [
        *launches_by_case(
            (are_few, partial(in_place.launch, heads, parts, machine)), (1, partial(packed.launch, heads, machine))
        ),
        *launches_by_case((are_few * (parts.each_head > 1), partial(in_place.merging_launch, heads, parts, machine))),
    ]


def _needs(layer: Layer) -> Needs:
    return Needs(-1, (Need(-1), Need(-2), Need(-1)) + (Need(-1, loose=True),) * (len(layer.inputs) - 3))


GENERATOR = KernelGenerator(_needs, only_tactic("attention"), _launches)
