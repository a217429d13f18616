"""What `optimize` maximises for the DLA: the work that stays on it, and then the work that it does in INT8."""

from collections.abc import Mapping, Sequence

from halfstep.backends.dla.options import DEVICE, DlaOptions
from halfstep.backends.dla.placement import AssignedLayer, forbid_fallback
from halfstep.backends.dla.subgraphs import share
from halfstep.findings import Finding
from halfstep.layers.kinds import Layer


class DlaObjective:
    goal = "keeps most on the DLA"

    def __init__(self, options: DlaOptions) -> None:
        self._may_fall_back = options.gpu_fallback
        self.precisions: Mapping[str, str | None] = {"int8": "fp16", "fp16": "fp32" if options.gpu_fallback else None}
        advice = "Raise --max-drop." if options.gpu_fallback else "Raise --max-drop, or add --allow-gpu-fallback."
        self.budget_missed = Finding("budget-missed", "No plan for the DLA is within the budget.", advice)

    def shares(self, layers: Sequence[Layer]) -> dict[str, float]:
        placed = _placed(layers)
        on_dla = [layer for layer in placed if layer.unit == DEVICE]
        in_int8 = [layer for layer in on_dla if layer.precision == "int8"]
        return {"dla_share": share(on_dla, placed), "int8_share": share(in_int8, placed)}

    def refusal(self, layers: Sequence[Layer]) -> str:
        misfit = next((layer for layer in _placed(layers) if layer.refusal), None)
        if misfit is None or self._may_fall_back:
            return ""
        return f"needs --allow-gpu-fallback for {misfit.name}: {misfit.refusal}"

    def require_allowed(self, layers: Sequence[Layer]) -> None:
        if not self._may_fall_back:
            forbid_fallback(_placed(layers))


def _placed(layers: Sequence[Layer]) -> list[AssignedLayer]:
    return [layer for layer in layers if isinstance(layer, AssignedLayer)]
