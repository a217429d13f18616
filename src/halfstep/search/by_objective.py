"""The strategy for a device that cannot be timed: its backend's objective ranks the candidates by their layers.

Only the best one left is scored. The first within the budget wins, and one that misses gives way to a safer plan.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from halfstep import results
from halfstep.backends.base import Objective
from halfstep.build.repair.widening import Costs
from halfstep.findings import Finding
from halfstep.layers.kinds import Layer
from halfstep.measure.gate import doubt_baseline
from halfstep.measure.named_engines import NamedEngine
from halfstep.measure.speed.profile import list_layers
from halfstep.runtime.introspect import file_of, layers_of
from halfstep.runtime.target import Target
from halfstep.runtime.tuning import tune_engine
from halfstep.search.search import RAISE_THE_LIMIT, Candidate, Search, veto


class ByObjective:
    def __init__(self, search: Search, objective: Objective, target: Target) -> None:
        """`target` is the user's. The search's own allows every fallback, so that misfits can be listed."""
        self._search, self._objective, self._target = search, objective, target
        self.precisions: Sequence[str] = list(objective.precisions)
        self._refused: dict[str, str] = {}
        """The reason for each candidate that the user's options bar."""
        self._tried: dict[str, Candidate] = {}
        """The candidates that were refused or offered for scoring, in that order."""

    def next_candidates(self) -> list[Candidate]:
        search, objective = self._search, self._objective
        if not search.rounds:
            tops = [_layers(search.build(ladder, ladder.top)) for ladder in search.ladders]
            if all(map(objective.refusal, tops)):
                objective.require_allowed(tops[-1] if tops else _layers(search.baseline))
        elif any(not veto(each.accuracy, search.demands_proof) for each in search.scored):
            return []
        elif search.scored:
            self._build_safer(search.scored[-1])
        done = {*self._refused, *(each.name for each in search.scored)}
        waiting = [each for name, each in search.built.items() if name not in done]
        for best in sorted(waiting, key=lambda each: [-share for share in objective.shares(_layers(each)).values()]):
            self._tried[best.name] = best
            if not (refusal := objective.refusal(_layers(best))):
                return [best]
            self._refused[best.name] = refusal
        return []

    def result(self) -> results.OptimizeResult:
        search, scored = self._search, {each.name: each for each in self._search.scored}
        vetoes = {name: veto(each.accuracy, search.strict) for name, each in scored.items()}
        winner = next((each for name, each in scored.items() if not vetoes[name]), None)
        refused_by_strict = (each for each in search.scored if vetoes[each.name] and each.accuracy.budget == "unproven")
        unproven = next(refused_by_strict, None)
        reasons = self._refused | vetoes
        if winner:
            reasons |= {name: f"ranks below {winner.name}" for name in scored if not vetoes[name]}
            reasons[winner.name] = f"{self._objective.goal} within the budget"
        proven = "proven to be " * bool(unproven)
        candidates = [
            self._figures(
                search.baseline, "is the baseline" if winner else f"is all that is {proven}within the budget"
            ),
            *(
                self._figures(scored.get(name, each), reasons[name])
                for name, each in self._tried.items()
                if name in reasons
            ),
        ]
        evaluation = search.rounds[-1].evaluation
        findings = [
            *search.holdout.findings,
            *search.mismatches,
            *(search.early_stop() if winner else self._why_none_passed(is_missed=bool(reasons) and not unproven)),
            *evaluation.findings,
            *doubt_baseline(evaluation),
            *(winner or search.baseline).engine.findings,
        ]
        result = search.result(winner, unproven, candidates, findings)
        # The winner is stored with the user's options. The baseline may run only with the fallback.
        return replace(result, engine=tune_engine(file_of(winner.engine), self._target)) if winner else result

    def _build_safer(self, failed: Candidate) -> None:
        """Widening a layer costs its multiplications, where a device that is timed has milliseconds."""
        search, ladder = self._search, failed.ladder
        if wide := self._objective.precisions[failed.measured.plan.precision]:
            macs: Counter[str] = Counter()
            for layer in _layers(search.baseline):
                macs.update({node.name: layer.macs for node in layer.nodes})
            ladder.price_layers(wide, lambda layers: Costs.in_work({each: macs[each.anchor.name] for each in layers}))
            if safer := ladder.safer(math.inf, search.deadline):
                search.build(ladder, safer)

    def _figures(self, engine: NamedEngine, reason: str) -> results.Candidate:
        figures = self._search.figures(engine, reason, list_layers(engine.engine)[0].layers)
        shares = self._objective.shares(_layers(engine))
        return replace(figures, **shares)  # type: ignore[arg-type]

    def _why_none_passed(self, is_missed: bool) -> list[Finding]:
        if self._search.interrupted:
            return [
                Finding(
                    "interrupted", "Ctrl-C stopped the search before any engine had passed.", "Run it again to the end."
                )
            ]
        if self._search.early_stop():
            message = "To be sure to end within --time-limit, the search did less, and no engine that it tried passed."
            return [Finding("time-limit", message, RAISE_THE_LIMIT)]
        return [self._objective.budget_missed] if is_missed else []


def _layers(engine: NamedEngine) -> list[Layer]:
    return [layer for layer, _ in layers_of(engine.engine)]
