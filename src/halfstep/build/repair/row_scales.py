"""Gives scales by row back to those of a transformer's linear layers whose static scales cost real accuracy.

That costs time on the devices that get static scales, so it is no free repair, and it is done to few tensors.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import accumulate

from halfstep.build.repair.repairs import BY_ROW, MeasuredPlan, rescaled, treated
from halfstep.build.repair.steering import Gauge
from halfstep.diagnose.figures import Repair
from halfstep.quantize.formats.int8_linear_inputs import is_normalised
from halfstep.quantize.plan import Plan
from halfstep.quantize.planning.planner import Planner
from halfstep.quantize.planning.structure import Layer

_SLACK = 1.2
"""Static scales stay while the outputs' error is within this factor of what scales by row give."""
_PASS_COST = 4
"""Of finding row scales in a kernel of their own, where finding them inside a norm costs 1."""


def static_inputs(planner: Planner, plan: Plan) -> dict[str, list[Layer]]:
    """The tensors that have static scales only for speed, each with the layers that read it."""
    readers: dict[str, list[Layer]] = {}
    if planner.prefers_static_scales:
        for node, layer in planner.structure.weighted.items():
            if layer.is_linear and plan.nodes[node.name].scaling in BY_ROW.scalings:
                readers.setdefault(layer.source, []).append(planner.structure.layer_of[node])
    return readers


def back_to_rows(
    measured: MeasuredPlan,
    planner: Planner,
    gauge: Gauge,
    risk: Callable[[MeasuredPlan], float],
    harmless: float,
    deadline: float,
) -> MeasuredPlan | None:
    """None if the plan's risk is no more than `harmless`, or if scales by row would hardly lower it."""
    readers = static_inputs(planner, measured.plan)
    if not readers or risk(measured) <= harmless:
        return None

    def with_rows(tensors: Iterable[str], priced: bool = True) -> MeasuredPlan:
        assert measured.divergence is not None
        adjustments = treated(measured.adjustments, BY_ROW, chosen := list(tensors))
        plan = planner.plan(measured.plan.precision, adjustments, priced)
        found = gauge.divergence(plan, deadline)
        done = Repair(BY_ROW.name, tuple(chosen), measured.divergence.typical, found.typical)
        return MeasuredPlan(plan, adjustments, found, repairs=(*measured.repairs, done))

    # Pricing would turn many of these layers to FP16, and static scales would be blamed for all that INT8 loses.
    everywhere = with_rows(readers, priced=False)
    if risk(measured) <= (aim := max(harmless, _SLACK * risk(everywhere))):
        return None
    before = measured.noise or gauge.noise(measured.plan, deadline, effects=True)
    tried = gauge.noise(everywhere.plan, deadline, effects=False)
    after = {layer: rescaled(noise, tried[layer].own if layer in tried else 0) for layer, noise in before.items()}
    gains = {
        tensor: max(sum(before[each].effect ** 2 - after[each].effect ** 2 for each in layers if each in before), 0)
        for tensor, layers in readers.items()
    }
    order = sorted(gains, key=lambda name: -gains[name] / (1 if is_normalised(planner.structure, name) else _PASS_COST))
    share = 1 - (aim**2 - risk(everywhere) ** 2) / (risk(measured) ** 2 - risk(everywhere) ** 2)
    count = 1 + sum(gained < share * sum(gains.values()) for gained in accumulate(map(gains.__getitem__, order)))
    while risk(mended := with_rows(order[:count])) > aim and count < len(order):
        count += -(-count // 2)
    changed = (layer for tensor in order[:count] for layer in readers[tensor] if layer in after)
    return replace(mended, noise={**before, **{layer: after[layer] for layer in changed}})
