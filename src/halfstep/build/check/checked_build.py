"""A narrow build that checks itself against FP32, and mends what is ruined before anything is written."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from halfstep import progress
from halfstep.build.check.self_check import SelfCheck, Trouble
from halfstep.build.check.unseen_samples import UnseenSamples
from halfstep.build.repair.repairs import MeasuredPlan, refine, repair_layers
from halfstep.build.repair.row_scales import back_to_rows, static_inputs
from halfstep.build.repair.steering import Divergence, LayerNoise, Noise, ending_at
from halfstep.build.repair.widening import Costs, Widening, widening_order
from halfstep.diagnose.sample_budget import work_of
from halfstep.errors import ModelError
from halfstep.findings import Finding, listed
from halfstep.ir.graph import Feed, Graph
from halfstep.measure.accuracy.ruin import Harm
from halfstep.quantize.apply import apply_plan
from halfstep.quantize.calibration.calibrate import calibrate
from halfstep.quantize.calibration.statistics import Samples
from halfstep.quantize.formats.table import FORMATS, format_named
from halfstep.quantize.plan import Adjustments, Plan
from halfstep.quantize.planning.planner import Planner
from halfstep.quantize.planning.structure import Layer
from halfstep.runtime.engine import Engine
from halfstep.runtime.findings import check_evidence
from halfstep.runtime.introspect import attach_evidence, describe_layers
from halfstep.runtime.probe import variant
from halfstep.runtime.target import Target

_MOST_WIDENED_FOR_ODD_SAMPLES = 0.5
"""If serving them would take more of the work out of the narrow format, they are left out of the ranges."""
_NAMED_LAYERS = 3
_AIM = 0.7
"""The share of the ruin limit to get under. Repairs are chosen on the check's samples, so others fare worse."""
_HARMLESS = 0.4
"""The share of the ruin limit above which a transformer's static scales are held against scales by row."""
_WORTH_REFINING = 0.2
"""The share of the ruin limit above which an engine of the `tensorrt` scheme is refined."""
_SLACK = 1.1
"""The factor allowed over the harm that the layers which the user has set do on their own."""


@dataclass(frozen=True)
class CheckedBuild:
    planner: Planner
    feeds: Sequence[Feed]
    """The feeds that the planner was calibrated on."""
    build: Callable[[Plan], Engine]
    target: Target
    seed: int
    other_calibrators: bool
    """Whether a repair may use others than the planner's."""
    widths: Sequence[str]
    """The formats that a layer may be widened to, the quickest first."""

    def run(self, plan: Plan) -> Engine:
        engine = self.build(plan)
        formats = [format_named(decision.precision) for decision in plan.nodes.values()]
        if not any(each.is_narrow for each in formats):
            return engine
        coarsest = max(formats, key=lambda each: each.ruin_limit)
        check = SelfCheck(self.planner.structure, self.feeds, coarsest.name, self.target, self.seed)
        if (before := check.first_look(engine)).ruined:
            mended, left_out = self._mend(check, plan, engine)
        elif before.ratio > _HARMLESS and static_inputs(self.planner, plan):
            mended, left_out = Mender(check, self.planner, plan, check.trouble_in(engine)).confirm_scales(), []
            if mended.plan == plan:
                return engine
        elif before.ratio > _WORTH_REFINING and self.planner.refines and plan.tensors:
            mended, left_out = self._refine(check, plan, engine), []
            if mended.plan == plan:
                return engine
        else:
            return engine
        engine = engine if mended.plan == plan else self.build(mended.plan)
        findings = self._findings(check, mended, left_out, before, check.harm(engine))
        attach_evidence(engine, check_evidence(list(findings)))
        return engine

    def _refine(self, check: SelfCheck, plan: Plan, engine: Engine) -> MeasuredPlan:
        check.prepare_to_steer()
        check.set_apart(check.find_odd_samples(plan.tensors))
        mender = Mender(check, self.planner, plan, check.trouble_in(engine))
        return mender.refined(MeasuredPlan(plan, Adjustments()), self.other_calibrators)

    def _mend(self, check: SelfCheck, plan: Plan, engine: Engine) -> tuple[MeasuredPlan, list[int]]:
        """The mended plan, and the samples that its ranges leave out."""
        graph, threads = check.structure.model, self.target.thread_count
        odd = check.find_odd_samples([*plan.tensors, *plan.channels, *plan.fp8_scales])
        check.set_apart(odd)
        trouble = check.trouble_in(engine)
        mender = Mender(check, self.planner, plan, trouble)
        mended = mender.mend(self.other_calibrators, self.widths)
        if odd and mender.share_widened(mended) > _MOST_WIDENED_FOR_ODD_SAMPLES:
            usual = (feed for place, feed in enumerate(self.feeds) if place not in odd)
            checked = Samples([self.feeds[place] for place in check.cases], threads)
            planner = self.planner.with_statistics(replace(calibrate(graph, usual, threads), source=checked))
            check.set_apart([])
            without = Mender(check, planner, planner.plan(plan.precision), trouble)
            other = without.mend(self.other_calibrators, self.widths)
            if without.share_widened(other) < mender.share_widened(mended) / 2:
                return other, odd
        return mended, []

    def _findings(
        self, check: SelfCheck, mended: MeasuredPlan, left_out: Sequence[int], before: Harm, after: Harm
    ) -> Iterator[Finding]:
        name, structure = mended.plan.precision.upper(), check.structure
        fault = f"In plain {name}, {self._subject(before)} {before.description} on the calibration data"
        if after.ruined and not self.planner.patterns:
            raise ModelError(
                f"{fault}, and no repair mends it: it still {after.description}. "
                "Choose a wider --precision, or add --no-check to build it anyway."
            )
        if after.ruined:
            yield Finding(
                "ruined-output",
                f"With the precisions that you set by layer, {self._subject(after)} {after.description} on the "
                "calibration data.",
                "Without that --layer-precision, the build gives a higher precision to the layers that need one.",
                tuple(each for layer in self.planner.patterns for each in layer.anchor.user_names),
            )
        if left_out:
            places = ", ".join(str(place + 1) for place in left_out[:10]) + (" and more" if len(left_out) > 10 else "")
            which = f"(number {places}) reaches" if len(left_out) == 1 else f"(numbers {places}) reach"
            yield Finding(
                "odd-samples",
                f"{fault}, because {len(left_out)} of its {len(self.feeds)} samples {which} values far beyond all the "
                "others. The ranges now leave such values out, so inputs that have them are clipped.",
                "If such inputs are real and must be answered rightly, build in fp16, bf16 or fp32.",
            )
        repaired = {tensor for each in mended.repairs for tensor in each.tensors}
        rescaled = [node for node, layer in structure.weighted.items() if layer.source in repaired]
        anchors = {layer.anchor.name: layer.anchor for layer in structure.layers}
        widened = sorted(
            map(anchors.__getitem__, mended.adjustments.widened), key=lambda node: node not in structure.weighted
        )
        rescaled = [node for node in rescaled if node not in widened]
        changes = []
        if rescaled:
            kinds = "; ".join(dict.fromkeys(each.in_words for each in mended.repairs))
            changes.append(f"repaired {_some([node.name for node in rescaled])} ({kinds})")
        if widened:
            wide = mended.plan.nodes[widened[0].name].precision.upper()
            changes.append(f"kept {_some([node.name for node in widened])} in {wide}")
        if changes:
            now = f" Now, at worst, {self._subject(after)} {after.description}." if after.ratio else ""
            yield Finding(
                "repaired",
                f"{fault}, so the build {' and '.join(changes)}.{now}",
                "`halfstep optimize` weighs speed against your own metric instead. --no-check builds it unchanged.",
                tuple(each for node in widened + rescaled for each in node.user_names),
            )

    def _subject(self, harm: Harm) -> str:
        return f"the {'output' if harm.output in self.planner.structure.outputs else 'tensor'} {harm.output!r}"


def _some(names: Sequence[str]) -> str:
    return listed([*map(repr, names)], _NAMED_LAYERS) + " layers" * (len(names) > _NAMED_LAYERS)


@dataclass(frozen=True)
class _SteadyGauge:
    """Compares plans that are not far apart, where one changed answer more or less must not decide."""

    check: SelfCheck
    mender: "Mender"

    def divergence(self, plan: Plan, deadline: float = math.inf) -> Divergence:
        with progress.step("Checking static scales"):
            usual, odd = self.check.steady_ratios(apply_plan(self.check.structure.model, plan), plan.precision)
        return Divergence(usual, max(usual, odd))

    def noise(self, plan: Plan, deadline: float, *, effects: bool) -> dict[Layer, Noise]:
        return self.mender.noise(plan, deadline, effects=effects)


class Mender:
    """Mends a plan that failed its check: by the search's repairs, and then by widening the fewest layers.

    Costs are counted in work and not timed, so that a build can be repeated.
    """

    def __init__(self, check: SelfCheck, planner: Planner, plan: Plan, trouble: Trouble) -> None:
        def view(graph: Graph) -> Graph:
            return ending_at(trouble.outputs, check.comparable.view(graph))

        self._check, self._planner, self._plan = check, planner, plan
        shapes = {name: np.shape(value) for name, value in trouble.feeds[0].items()}
        baseline = variant(check.baseline, view(check.structure.model))
        self._layer_noise = LayerNoise(baseline, check.structure, shapes, lambda: trouble.feeds, view)
        self._layers = [
            layer
            for layer in check.structure.layers
            if format_named(plan.nodes[layer.anchor.name].precision).is_narrow and layer not in planner.patterns
        ]
        work = {name: work_of(info) for info in describe_layers(check.baseline, shapes) for name in info.nodes}
        self._costs = Costs.in_work(
            {each: max((work.get(name, 0) for name in each.anchor.user_names), default=0) for each in self._layers}
        )

    def confirm_scales(self) -> MeasuredPlan:
        """The plan, with scales by row wherever static ones that were chosen for speed prove to cost accuracy."""
        plain = MeasuredPlan(self._plan, Adjustments())
        if not static_inputs(self._planner, self._plan):
            return plain
        gauge = _SteadyGauge(self._check, self)
        plain = replace(plain, divergence=gauge.divergence(self._plan))
        return back_to_rows(plain, self._planner, gauge, self._harm, _HARMLESS, math.inf) or plain

    def refined(self, measured: MeasuredPlan, clips: bool) -> MeasuredPlan:
        """With every refinement of the `tensorrt` scheme that lowers the error. None of them widens a layer."""
        if not (self._planner.refines and measured.plan.tensors):
            return measured
        gauge = _SteadyGauge(self._check, self)
        measured = replace(measured, divergence=gauge.divergence(measured.plan))
        unseen = UnseenSamples(self._check, self._planner, _AIM)
        return [measured, *refine(measured, self._planner, gauge, clips, math.inf, unseen.are_served)][-1]

    def mend(self, other_calibrators: bool, widths: Sequence[str]) -> MeasuredPlan:
        """`widths` are the formats that a layer may be widened to, the quickest first."""
        measured = self.refined(self.confirm_scales(), other_calibrators)
        measured = replace(measured, divergence=self.divergence(measured.plan))
        if self._harm(measured) <= _AIM or not self._layers:
            return measured
        measured = replace(measured, noise=measured.noise or self.noise(measured.plan, math.inf, effects=True))
        if FORMATS[self._plan.precision].is_integer:
            for measured in repair_layers(measured, self._planner, self, other_calibrators, math.inf):  # noqa: B020
                if self._harm(measured) <= _AIM:
                    return measured
        return self._widen(measured, widths)

    def share_widened(self, measured: MeasuredPlan) -> float:
        """Of the work in the layers that were narrow."""
        widened = [layer for layer in self._layers if layer.anchor.name in measured.adjustments.widened]
        return sum(self._costs.extra[layer] for layer in widened) / (self._costs.total or 1)

    def divergence(self, plan: Plan, deadline: float = math.inf) -> Divergence:
        """The check's own figure stands in for divergence, so that a repair is kept only if it helps there."""
        with progress.step("Trying a repair"):
            ratio = self._check.harm_of_graph(apply_plan(self._check.structure.model, plan), plan.precision).ratio
        return Divergence(ratio, ratio)

    def noise(self, plan: Plan, deadline: float, *, effects: bool) -> dict[Layer, Noise]:
        return self._layer_noise.measure(plan, self._layers, deadline, effects=effects)

    def _widen(self, measured: MeasuredPlan, widths: Sequence[str]) -> MeasuredPlan:
        noise = measured.noise or {}
        steps = widening_order(
            {layer: noise[layer].effect if layer in noise else 0 for layer in self._layers}, self._costs
        )
        widening = Widening(measured, steps, widths[-1], self._planner, self, "the build's check")
        aim = max(_AIM, _SLACK * self._harm(widening.plan(len(steps)))) if self._planner.patterns else _AIM

        def is_mended(plan: MeasuredPlan) -> bool:
            return self._harm(plan) <= aim

        if is_mended(measured):
            return measured
        share = aim / self._harm(measured)
        low, high = 1, widening.predicted_count(share**2) if share > 0 else 1
        while high < len(steps) and not is_mended(widening.plan(high)):
            low, high = high + 1, min(2 * high, len(steps))
        count = low + widening.bisect(range(low, high), is_mended)
        return next(filter(is_mended, (widening.plan(count, wide=wide) for wide in widths)), widening.plan(count))

    @staticmethod
    def _harm(measured: MeasuredPlan) -> float:
        assert measured.divergence is not None
        return measured.divergence.worst
