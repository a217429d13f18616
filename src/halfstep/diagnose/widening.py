"""The order in which to widen layers: most error removed for each millisecond added."""

from collections.abc import Mapping
from typing import NamedTuple

from halfstep.diagnose.costs import Costs
from halfstep.precision.structure import Layer

_LEAST_COST = 1e-4
"""As a share of the engine's time. Below it, a measured difference is noise."""


class Step(NamedTuple):
    layer: Layer
    error_left: float
    """The share of the outputs' squared error that remains once this layer and those before it are wide."""
    time: float
    """The engine's predicted time then, as a multiple of its time with none widened."""


def widening_order(effects: Mapping[Layer, float], costs: Costs) -> list[Step]:
    errors = {layer: effect**2 for layer, effect in effects.items()}
    total, unit = sum(errors.values()) or 1, costs.total or 1
    widened: set[Layer] = set()
    steps, time = [], 1.0

    def worth(layer: Layer) -> tuple[bool, float]:
        """Layers that are faster wide come first, as they cost nothing."""
        cost = costs.of(layer, widened) / unit
        return cost < -_LEAST_COST, errors[layer] / max(cost, _LEAST_COST)

    while errors:
        layer = max(errors, key=worth)
        time += costs.of(layer, widened) / unit
        widened.add(layer)
        del errors[layer]
        steps.append(Step(layer, sum(errors.values()) / total, time))
    return steps
