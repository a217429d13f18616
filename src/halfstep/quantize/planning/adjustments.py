"""A search's departures from the planner's own choices, and the results that all its plans share."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from halfstep.quantize.plan import Decision

T = TypeVar("T")


@dataclass(frozen=True)
class Treatment:
    """How the input of some weighted INT8 layers is rounded. None leaves a choice to the planner."""

    calibrator: str | None = None
    balanced: bool | None = None
    """Whether its channels are evened out: by scales of their own, or by smoothing if its rows are scaled."""
    corrected: bool = True
    """Whether its readers' biases are corrected."""
    by_row: bool = False
    """Whether the linear layers that read it find each row's scale at run time, as a transformer's do."""


@dataclass(frozen=True)
class Adjustments:
    treatments: Mapping[str, Treatment] = field(default_factory=dict)
    """By tensor."""
    widened: Mapping[str, Decision] = field(default_factory=dict)
    """By the node that heads a layer."""

    def treatment(self, tensor: str) -> Treatment:
        return self.treatments.get(tensor, Treatment())


class Memo(dict[Hashable, Any]):
    """Results that are made once for each key, such as the costly parts of planning that most plans share."""

    def recall(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self:
            self[key] = make()
        return self[key]
