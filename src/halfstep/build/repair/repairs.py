"""Repairs that leave every layer in INT8.

Each kind is tried on all tensors at once, and kept for those whose readers then err less. The outputs have the last
word, since a layer's error can fall while what matters in it is lost, as when rare large values are clipped.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from halfstep.build.repair.steering import Divergence, Gauge, Noise
from halfstep.diagnose.figures import Repair
from halfstep.quantize.calibration.calibrators import CALIBRATORS
from halfstep.quantize.plan import Adjustments, Plan
from halfstep.quantize.planning.planner import Planner
from halfstep.quantize.planning.structure import Layer

_WORTH_A_TRIAL = 0.02
"""The share of the outputs' squared error that a kind of repair must bear on."""
_WORTH_A_CHANGE = 0.002
"""The share that a tensor's repair must be predicted to remove."""
_LEAST_LOCAL_GAIN = 0.05
_LEAST_GAIN = 0.01
_WORST_CHANNEL_SLACK = 1.1


class _Kind(NamedTuple):
    name: str
    scalings: tuple[str, ...]
    """It bears on the inputs of layers that are scaled in these ways."""
    change: Mapping[str, Any]


BY_ROW = _Kind("scales by row", ("tensor", "channel"), {"by_row": True})


@dataclass(frozen=True)
class MeasuredPlan:
    """A plan, with what calibration data shows of it."""

    plan: Plan
    adjustments: Adjustments
    divergence: Divergence | None = None
    noise: Mapping[Layer, Noise] | None = None
    repairs: tuple[Repair, ...] = ()


def repair(
    measured: MeasuredPlan, planner: Planner, steering: Gauge, calibrators: bool, deadline: float
) -> Iterator[MeasuredPlan]:
    """Better and better plans. `calibrators` allows others than the planner's."""
    for kind in _kinds(planner, calibrators):
        if better := _try(kind, measured, planner, steering, deadline):
            measured = better
            yield measured


def _kinds(planner: Planner, calibrators: bool) -> Iterator[_Kind]:
    if planner.scheme != "tensorrt":
        yield _Kind("channel scales", ("tensor",), {"balanced": True})
        yield _Kind("smoothing", ("row",), {"balanced": True})
        yield _Kind("no smoothing", ("row",), {"balanced": False})
        if not planner.prefers_static_scales:
            yield BY_ROW
    for name in CALIBRATORS if calibrators else ():
        if name != planner.calibrator:
            yield _Kind(f"{name} calibration", ("tensor",), {"calibrator": name})
    if planner.scheme != "tensorrt":
        yield _Kind("no bias correction", ("tensor", "channel"), {"corrected": False})


def _try(
    kind: _Kind, measured: MeasuredPlan, planner: Planner, steering: Gauge, deadline: float
) -> MeasuredPlan | None:
    noise, before = measured.noise or {}, measured.divergence
    assert before is not None
    readers = _readers(kind, measured, planner)
    total = sum(each.effect**2 for each in noise.values())
    if sum(noise[layer].effect ** 2 for layers in readers.values() for layer in layers) <= _WORTH_A_TRIAL * total:
        return None
    everywhere = planner.plan(measured.plan.precision, treated(measured.adjustments, kind, list(readers)))
    if everywhere == measured.plan:
        return None
    tried = steering.noise(everywhere, deadline, effects=False)
    after = {layer: rescaled(noise[layer], tried[layer].own) for layer in noise if layer in tried}

    def helps(layers: list[Layer]) -> bool:
        old = sum(noise[layer].effect ** 2 for layer in layers)
        new = sum(after.get(layer, noise[layer]).effect ** 2 for layer in layers)
        return old - new > max(_WORTH_A_CHANGE * total, _LEAST_LOCAL_GAIN * old)

    if not (tensors := [tensor for tensor, layers in readers.items() if helps(layers)]):
        return None
    adjustments = treated(measured.adjustments, kind, tensors)
    plan = planner.plan(measured.plan.precision, adjustments)
    found = steering.divergence(plan, deadline)
    if not (found.typical < before.typical * (1 - _LEAST_GAIN) and found.worst < before.worst * _WORST_CHANNEL_SLACK):
        return None
    mended = {layer: after.get(layer, noise[layer]) for tensor in tensors for layer in readers[tensor]}
    done = Repair(kind.name, tuple(tensors), before.typical, found.typical)
    return MeasuredPlan(plan, adjustments, found, {**noise, **mended}, (*measured.repairs, done))


def _readers(kind: _Kind, measured: MeasuredPlan, planner: Planner) -> dict[str, list[Layer]]:
    readers: dict[str, list[Layer]] = {}
    for layer in measured.noise or ():
        if measured.plan.nodes[layer.anchor.name].scaling in kind.scalings:
            weighted = planner.structure.weighted[layer.anchor]
            if weighted.input_channels > 1 or "balanced" not in kind.change:
                readers.setdefault(weighted.source, []).append(layer)
    return readers


def treated(adjustments: Adjustments, kind: _Kind, tensors: list[str]) -> Adjustments:
    changed = {tensor: replace(adjustments.treatment(tensor), **kind.change) for tensor in tensors}
    return replace(adjustments, treatments={**adjustments.treatments, **changed})


def rescaled(noise: Noise, own: float) -> Noise:
    """A layer's effect is taken to go with its own error, which saves running the rest of the model again."""
    return Noise(own, noise.effect * own / noise.own) if 0 < noise.own < float("inf") else noise
