"""How many samples an experiment can afford. It is counted in work, not seconds, so that a result can be repeated."""

from collections.abc import Mapping

from halfstep.ir.graph import Shape
from halfstep.runtime.engine import Engine
from halfstep.runtime.introspect import LayerInfo, describe_layers

_BUDGET = 6e11
"""Multiply-adds for one experiment: some ten seconds of one core."""
_PER_BYTE = 8
_PER_LAYER = 2e6


def work_of(layer: LayerInfo) -> float:
    return layer.macs + _PER_BYTE * layer.bytes_moved


def affordable(engine: Engine, shapes: Mapping[str, Shape], runs: float, least: int, most: int) -> int:
    """The number of batches, if each takes `runs` runs of the engine."""
    work = sum(work_of(layer) + _PER_LAYER for layer in describe_layers(engine, shapes))
    return min(max(int(_BUDGET / max(work * runs, 1)), least), most)
