"""What `optimize` maximises on a device that cannot be timed. On any other, it maximises measured speed."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from halfstep.findings import Finding
from halfstep.layers.kinds import Layer


class Objective(Protocol):
    """Ranks engines by their layers alone. The engines are built with every fallback allowed."""

    precisions: Mapping[str, str | None]
    """The precisions to plan, each with the one that its layers may be widened to."""
    goal: str
    """What the chosen engine does best, in words that follow its name."""
    budget_missed: Finding
    """What to tell the user when no plan is within the budget."""

    def shares(self, layers: Sequence[Layer]) -> dict[str, float]:
        """The figures to maximise, the most important first, by their JSON keys."""

    def refusal(self, layers: Sequence[Layer]) -> str:
        """Why the user's options bar an engine with these layers. Empty if they allow it."""

    def require_allowed(self, layers: Sequence[Layer]) -> None:
        """Raise `DeviceError` if they bar it."""
