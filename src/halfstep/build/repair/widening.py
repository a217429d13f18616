"""The order in which to widen layers: most error removed for each millisecond added."""

from collections.abc import Iterable, Mapping
from functools import partial
from statistics import median
from typing import NamedTuple

from halfstep.build.repair.costs import Costs
from halfstep.quantize.plan import Decision
from halfstep.quantize.planning.structure import Layer

_LEAST_COST = 1e-4
_NOISE = 0.2
"""A cost under the first share of the engine's time, or the second of a typical layer's cost, is noise."""
_NEGLIGIBLE = 0.1
"""A layer waits while another has so much more error, however cheap it is: alone it would not end the search."""


class Step(NamedTuple):
    layer: Layer
    error_left: float
    """The share of the outputs' squared error that remains once this layer and those before it are wide."""
    time: float
    """The engine's predicted time then, as a multiple of its time with none widened."""


def widened_by(steps: Iterable[Step], wide: str, precision: str, chooser: str) -> dict[str, Decision]:
    """The first steps of an order, as a plan's adjustments take them."""
    widened, left = {}, 1.0
    for step in steps:
        share, left = left - step.error_left, step.error_left
        reason = f"widened by {chooser}, as it made {share:.1%} of the outputs' squared error in {precision}"
        widened[step.layer.anchor.name] = Decision(wide, reason)
    return widened


def widening_order(effects: Mapping[Layer, float], costs: Costs) -> list[Step]:
    errors = {layer: effect**2 for layer, effect in effects.items()}
    total, unit = sum(errors.values()) or 1, costs.total or 1
    widened: set[Layer] = set()
    steps, time = [], 1.0
    least = max(_LEAST_COST, _NOISE * median(abs(costs.extra[layer]) for layer in errors) / unit)

    def worth(largest: float, layer: Layer) -> tuple[bool, bool, float]:
        """Layers that are faster wide come first, as they cost nothing."""
        cost = costs.of(layer, widened) / unit
        return cost < -least, errors[layer] >= _NEGLIGIBLE * largest, errors[layer] / max(cost, least)

    while errors:
        layer = max(errors, key=partial(worth, max(errors.values())))
        time += costs.of(layer, widened) / unit
        widened.add(layer)
        del errors[layer]
        steps.append(Step(layer, sum(errors.values()) / total, time))
    return steps
