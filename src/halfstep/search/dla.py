"""`optimize` for the DLA. Nothing is timed: plans are ranked by the work that they keep on it, and then in INT8."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from halfstep.backends.dla.options import DEVICE as DLA
from halfstep.backends.dla.placement import AssignedLayer, forbid_fallback
from halfstep.backends.dla.subgraphs import share
from halfstep.build.pipeline import Builder
from halfstep.build.repair.costs import Costs
from halfstep.build.repair.repairs import Draft
from halfstep.build.repair.steering import Steering
from halfstep.deadline import OutOfTimeError, part_way
from halfstep.diagnose.diff.data_mismatch import compare_inputs
from halfstep.findings import Finding, ranked
from halfstep.measure.accuracy.evaluation import Evaluation, Memory, Scoring, evaluate, find_meaning
from halfstep.measure.entrants import Entrant
from halfstep.measure.figures import AccuracyComparison
from halfstep.measure.gate import check_baseline, check_baseline_early, doubt_baseline
from halfstep.measure.speed.profile import list_layers
from halfstep.quantize.planning.structure import Layer
from halfstep.results import Candidate, OptimizeResult
from halfstep.runtime.introspect import file_of, layers_of
from halfstep.runtime.tuning.tuned_engine import tune_engine
from halfstep.search.choice import veto
from halfstep.search.focus import before_decisions
from halfstep.search.holdout import Holdout
from halfstep.search.ladder import Ladder
from halfstep.search.search import draft_name

_WIDER = {"int8": "fp16", "fp16": "fp32"}


@dataclass(frozen=True)
class _Entry:
    entrant: Entrant
    layers: Sequence[AssignedLayer]
    draft: Draft | None = None
    ladder: Ladder | None = None

    @property
    def shares(self) -> tuple[float, float]:
        """The per cent of the arithmetic that is on the DLA, and that is there in INT8."""
        on_dla = [layer for layer in self.layers if layer.unit == DLA]
        return share(on_dla, self.layers), share((each for each in on_dla if each.precision == "int8"), self.layers)

    @property
    def refusal(self) -> str:
        return next((f"{layer.name}: {layer.refusal}" for layer in self.layers if layer.refusal), "")


class DlaContest:
    def __init__(self, builder: Builder, holdout: Holdout, scoring: Scoring, strict: bool, deadline: float) -> None:
        self._holdout, self._strict, self._deadline = holdout, strict, deadline
        self._target = builder.target
        self._may_fall_back = builder.target.dla.gpu_fallback
        lenient = replace(builder.target.dla, gpu_fallback=True)  # So that misfits can be listed, and FP32 run at all.
        self._builder = replace(builder, target=replace(builder.target, dla=lenient))
        self._baseline = self._entry(None, None)
        meaning = find_meaning(self._baseline.entrant, holdout.scoring, scoring.task)
        self._scoring, self._by_metric = replace(scoring, meaning=meaning), meaning.new_metric is not None
        if deadline == math.inf:
            check_baseline_early(self._baseline.entrant, holdout.scoring, self._scoring)
        self._unproven: AccuracyComparison | None = None
        """Of the first plan that only `strict` refused."""
        self._memory = Memory()
        self._evaluation: Evaluation | None = None
        self._candidates: list[Candidate] = []
        self._calibrated = 0

    def run(self) -> OptimizeResult:
        holdout, winner = self._holdout, None
        findings = [
            *holdout.findings,
            *([] if holdout.is_split else compare_inputs(holdout.calibration, holdout.scoring)),
        ]
        try:
            winner = self._search()
        except OutOfTimeError:
            findings.append(Finding("time-limit", "Time ran out before a plan passed.", "Raise --time-limit."))
        except KeyboardInterrupt:
            findings.append(Finding("interrupted", "No plan had passed yet.", "Run it again to the end."))
        else:
            if not winner and self._candidates and not self._unproven:
                advice = "Raise --max-drop" + ("." if self._may_fall_back else ", or add --allow-gpu-fallback.")
                findings.append(Finding("budget-missed", "No plan for the DLA is within the budget.", advice))
        evaluation = self._evaluation or self._evaluate([])
        reason = (
            "is the baseline" if winner else f"is all that is {'proven to be ' * bool(self._unproven)}within the budget"
        )
        baseline = self._candidate(
            self._baseline, replace(evaluation, engines=evaluation.engines[:1], comparisons=()), reason
        )
        chosen = (winner or self._baseline).entrant
        # The winner is stored with the user's options. FP32 runs only with the fallback.
        engine = tune_engine(file_of(chosen.engine), self._target) if winner else chosen.engine
        accuracy = self._candidates[-1].eval if winner else None
        return OptimizeResult(
            chosen=chosen.name,
            budget=(accuracy and accuracy.budget) or "met",
            candidates=(baseline, *self._candidates),
            plans_scored=sum(each.eval is not None for each in self._candidates),
            max_drop=self._scoring.max_drop or 0,
            samples=evaluation.samples,
            calibration_samples=self._calibrated,
            rounds=0,
            shapes=dict(self._builder.settings.shapes),
            device=DLA,
            threads=chosen.engine.threads,
            timings_cached=False,
            diagnosed=None,
            layers=(),
            culprits=(),
            output=None,
            engine=engine,
            unproven=self._unproven.name if self._unproven else None,
            samples_to_prove=self._unproven.samples_to_prove if self._unproven else None,
            findings=ranked([*findings, *evaluation.findings, *doubt_baseline(evaluation), *chosen.engine.findings]),
        )

    def _search(self) -> _Entry | None:
        """Always scores the plan that keeps most on the DLA. One that misses gives way to its next safer form."""
        waiting = [self._entry(ladder.top, ladder) for ladder in self._ladders()]
        if not self._may_fall_back and all(entry.refusal for entry in waiting):
            forbid_fallback((waiting or [self._baseline])[-1].layers)
        while waiting:
            waiting.remove(entry := max(waiting, key=lambda each: each.shares))
            if entry.refusal and not self._may_fall_back:
                self._candidates.append(self._candidate(entry, None, f"needs --allow-gpu-fallback for {entry.refusal}"))
                continue
            evaluation = self._evaluation = self._evaluate([entry.entrant])
            check_baseline(evaluation)
            objection = veto(evaluation.comparisons[0], self._strict)
            reason = objection or "keeps most on the DLA within the budget"
            self._candidates.append(self._candidate(entry, evaluation, reason))
            if not objection:
                return entry
            if evaluation.comparisons[0].budget == "unproven":
                self._unproven = self._unproven or evaluation.comparisons[0]
                if not evaluation.can_prove:
                    break
            waiting += self._safer(entry)
        return None

    def _ladders(self) -> Iterator[Ladder]:
        builder, calibration, baseline = self._builder, self._holdout.calibration, self._baseline.entrant
        statistics = builder.calibrate(calibration, part_way(self._deadline, 0.25))
        self._calibrated = min(statistics.samples, len(calibration))
        planner = builder.planner(statistics)
        focus = before_decisions(planner.structure, calibration.shapes) if self._by_metric else ()
        steering = Steering(baseline, planner.structure, calibration, focus)
        budget = None if self._by_metric else self._scoring.max_drop
        for precision in _WIDER:
            if (ladder := Ladder(precision, planner, steering, budget)).narrows:
                with suppress(OutOfTimeError):
                    ladder.repair(builder.settings.calibrator is None, part_way(self._deadline, 0.3))
                yield ladder

    def _safer(self, entry: _Entry) -> list[_Entry]:
        assert entry.ladder
        wide = _WIDER[entry.ladder.top.plan.precision]
        if wide == "fp32" and not self._may_fall_back:
            return []
        work: Counter[str] = Counter()
        for each in self._baseline.layers:
            work.update({node.name: each.macs for node in each.nodes})

        def costs(layers: Sequence[Layer]) -> Costs:
            """In multiplications, where other devices have milliseconds."""
            extra = {layer: float(work[layer.anchor.name]) for layer in layers}
            return Costs(sum(extra.values()), extra, {layer: {} for layer in layers})

        entry.ladder.order_layers(wide, costs, self._deadline)
        draft = entry.ladder.safer(math.inf, self._deadline)
        return [self._entry(draft, entry.ladder)] if draft else []

    def _entry(self, draft: Draft | None, ladder: Ladder | None) -> _Entry:
        engine = self._builder.build(draft.plan if draft else None, part_way(self._deadline, 0.2))
        layers = [layer for layer, _ in layers_of(engine) if isinstance(layer, AssignedLayer)]
        is_narrow = any(layer.precision != "fp32" for layer in layers)
        name = draft_name(draft) if draft else "original" if is_narrow else "fp32"
        return _Entry(Entrant(name, engine), layers, draft, ladder)

    def _evaluate(self, rivals: Sequence[Entrant]) -> Evaluation:
        """All are scored on the same samples, or not at all."""
        holdout, entrants = self._holdout, [self._baseline.entrant, *rivals]
        found = evaluate(
            entrants, holdout.scoring, self._scoring, skip=holdout.seen, deadline=self._deadline, memory=self._memory
        )
        if rivals and found.visited < len(holdout.scoring):
            raise OutOfTimeError
        return found

    def _candidate(self, entry: _Entry, evaluation: Evaluation | None, reason: str) -> Candidate:
        draft, (on_dla, in_int8) = entry.draft, entry.shares
        return Candidate(
            name=entry.entrant.name,
            precision=entry.entrant.engine.precision,
            calibrator=draft.plan.calibrator if draft else None,
            median_ms=math.nan,
            metrics=evaluation.engines[-1].metrics if evaluation else {},
            bench=None,
            eval=evaluation.comparisons[0] if evaluation and evaluation.comparisons else None,
            reason=reason,
            repairs=draft.repairs if draft else (),
            widened=tuple(draft.adjustments.widened) if draft else (),
            layers=list_layers(entry.entrant.engine)[0].layers,
            dla_share=on_dla,
            int8_share=in_int8,
        )
