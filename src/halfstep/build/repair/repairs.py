"""Repairs that leave every layer in INT8.

Each kind is tried on all tensors at once, and kept for those whose readers then err less. The outputs have the last
word, since a layer's error can fall while what matters in it is lost, as when rare large values are clipped.

The `tensorrt` scheme first gets refinements, which stand in for the channel scales and zero points that it lacks.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from halfstep.build.repair.steering import Divergence, Gauge, Noise
from halfstep.deadline import until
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
_LEAST_GAIN_FOR_NEW_NODES = 0.1
_WORTH_CLIPPING, _LEAST_CLIPPING_GAIN = 0.08, 0.05
"""The share of the outputs' squared error that a tensor's readers must make, and what clipping must then gain."""
_MOST_CLIPPED = 3
_KEPT_SHARES = tuple(2 ** (-step / 4) for step in range(2, 7))


class _Kind(NamedTuple):
    name: str
    scalings: tuple[str, ...]
    """It bears on the inputs of layers that are scaled in these ways."""
    change: Mapping[str, Any]


BY_ROW = _Kind("scales by row", ("tensor", "channel"), {"by_row": True})
_EQUALISED = _Kind("equalisation", ("tensor",), {"balanced": True})
_MULTIPLIED = _EQUALISED._replace(name="equalisation after activations")
_COMPENSATED = _Kind("compensated rounding", ("tensor",), {"compensated": True})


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
    for measured in refine(measured, planner, steering, calibrators, deadline):  # noqa: B020
        yield measured
    yield from repair_layers(measured, planner, steering, calibrators, deadline)


def refine(
    measured: MeasuredPlan,
    planner: Planner,
    gauge: Gauge,
    clips: bool,
    deadline: float,
    generalises: Callable[[MeasuredPlan, MeasuredPlan], bool] = lambda trial, before: True,
) -> Iterator[MeasuredPlan]:
    """Better and better plans of the `tensorrt` scheme, judged only by their outputs. `clips` allows other ranges.

    `generalises` may refuse new gains. A search needs none, as it scores its plans on other data.
    """
    if not planner.refines:
        return
    inputs = [
        each.source for node, each in planner.structure.weighted.items() if measured.plan.nodes[node.name].scaling
    ]
    folding = {tensor for group in planner.channel_groups if group.folds for tensor in group.readers}
    others = {tensor for group in planner.channel_groups if not group.folds for tensor in group.readers}
    for kind, tensors, least_gain in (
        (_EQUALISED, filter(folding.__contains__, inputs), _LEAST_GAIN),
        (_MULTIPLIED, filter(others.__contains__, inputs), _LEAST_GAIN_FOR_NEW_NODES),
        (_COMPENSATED, inputs, _LEAST_GAIN),
    ):
        trial = _trial(kind, list(dict.fromkeys(tensors)), measured, planner, gauge, deadline)
        if _is_better(trial, measured, least_gain) and (kind is _COMPENSATED or generalises(trial, measured)):
            yield (measured := trial)
    if clips:
        yield from _clip(measured, planner, gauge, deadline)


def _clip(measured: MeasuredPlan, planner: Planner, gauge: Gauge, deadline: float) -> Iterator[MeasuredPlan]:
    """Narrower ranges for the few tensors that matter most.

    A layer's own error cannot choose them. It takes rare large values too lightly, and so too an error of one sign
    over a whole image, as when a SiLU's negative values all round to zero.
    """
    yield (measured := _with_noise(measured, gauge, deadline))
    noise = measured.noise or {}
    readers = _readers(_COMPENSATED, measured, planner)
    errors = {tensor: sum(noise[layer].effect ** 2 for layer in layers) for tensor, layers in readers.items()}
    for tensor in sorted(errors, key=lambda name: -errors[name])[:_MOST_CLIPPED]:
        if not errors[tensor] > _WORTH_CLIPPING * sum(errors.values()):
            break
        best = measured
        for share in _KEPT_SHARES:
            kind = _Kind("clipping", ("tensor",), {"kept_share": share})
            trial = _trial(kind, [tensor], measured, planner, gauge, deadline)
            if _is_better(trial, measured, _LEAST_CLIPPING_GAIN) and _is_better(trial, best, 0):
                best = trial
            elif _is_better(best, trial, _LEAST_GAIN_FOR_NEW_NODES):
                break
        if best is not measured:
            yield (measured := best)


def _trial(
    kind: _Kind, tensors: Sequence[str], measured: MeasuredPlan, planner: Planner, gauge: Gauge, deadline: float
) -> MeasuredPlan:
    """The plan with those tensors changed, whose layers are yet to be measured."""
    assert measured.divergence is not None
    adjustments = treated(measured.adjustments, kind, tensors)
    with until(deadline):
        plan = planner.plan(measured.plan.precision, adjustments) if tensors else measured.plan
    if plan == measured.plan:
        return measured
    found = gauge.divergence(plan, deadline)
    done = Repair(kind.name, tuple(tensors), measured.divergence.typical, found.typical)
    return MeasuredPlan(plan, adjustments, found, repairs=(*measured.repairs, done))


def _is_better(trial: MeasuredPlan, measured: MeasuredPlan, least_gain: float) -> bool:
    found, before = trial.divergence, measured.divergence
    assert found is not None
    assert before is not None
    return found.typical < before.typical * (1 - least_gain) and found.worst < before.worst * _WORST_CHANNEL_SLACK


def _with_noise(measured: MeasuredPlan, gauge: Gauge, deadline: float) -> MeasuredPlan:
    noise = gauge.noise(measured.plan, deadline, effects=True) if measured.noise is None else measured.noise
    return replace(measured, noise=noise)


def repair_layers(
    measured: MeasuredPlan, planner: Planner, steering: Gauge, calibrators: bool, deadline: float
) -> Iterator[MeasuredPlan]:
    """The repairs that go by each layer's own error."""
    if measured.noise is None:
        yield (measured := _with_noise(measured, steering, deadline))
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
    noise = measured.noise or {}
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
    trial = _trial(kind, tensors, measured, planner, steering, deadline)
    if not _is_better(trial, measured, _LEAST_GAIN):
        return None
    mended = {layer: after.get(layer, noise[layer]) for tensor in tensors for layer in readers[tensor]}
    return replace(trial, noise={**noise, **mended})


def _readers(kind: _Kind, measured: MeasuredPlan, planner: Planner) -> dict[str, list[Layer]]:
    readers: dict[str, list[Layer]] = {}
    for layer in measured.noise or ():
        if measured.plan.nodes[layer.anchor.name].scaling in kind.scalings:
            weighted = planner.structure.weighted[layer.anchor]
            if weighted.input_channels > 1 or "balanced" not in kind.change:
                readers.setdefault(weighted.source, []).append(layer)
    return readers


def treated(adjustments: Adjustments, kind: _Kind, tensors: Sequence[str]) -> Adjustments:
    changed = {tensor: replace(adjustments.treatment(tensor), **kind.change) for tensor in tensors}
    return replace(adjustments, treatments={**adjustments.treatments, **changed})


def rescaled(noise: Noise, own: float) -> Noise:
    """A layer's effect is taken to go with its own error, which saves running the rest of the model again."""
    return Noise(own, noise.effect * own / noise.own) if 0 < noise.own < float("inf") else noise
