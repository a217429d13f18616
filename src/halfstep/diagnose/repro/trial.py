"""Whether a case shows the symptom."""

import math
from dataclasses import dataclass

from halfstep.diagnose.repro.cases import Case
from halfstep.diagnose.repro.runner import Outcome, Runner
from halfstep.errors import DataError, ModelError
from halfstep.runtime.fingerprint import distance

_FAINTEST_SHARE = 0.1
"""A smaller case must keep this much of the difference, or it may show some other one."""


@dataclass(frozen=True)
class Symptom:
    case: Case
    a: Outcome
    b: Outcome
    difference: float
    """Of the worst output, in per cent. Infinite for a crash on one side."""
    output: str

    @property
    def crashes(self) -> tuple[str, str]:
        return self.a.crash, self.b.crash

    def is_as_plain_as(self, earlier: "Symptom") -> bool:
        return self.difference > _FAINTEST_SHARE * min(earlier.difference, 100)


@dataclass(frozen=True)
class Judge:
    a: Runner
    b: Runner
    tolerance: float

    def observe(self, case: Case) -> Symptom:
        a, b = self.a.run(case.a, case.feed), self.b.run(case.b, case.feed)
        if a.refusal or b.refusal:
            return Symptom(case, a, b, 0, "")
        if a.crash or b.crash:
            return Symptom(case, a, b, math.inf, "")
        return Symptom(case, a, b, *distance(a.outputs, b.outputs))

    def confirm(self, case: Case, earlier: Symptom) -> Symptom | None:
        """The case's symptom, if it is the earlier one again."""
        found = self.trace(case, earlier)
        return found if found and found.is_as_plain_as(earlier) else None

    def trace(self, case: Case, earlier: Symptom) -> Symptom | None:
        """The case's symptom, if it is of the earlier one's kind, however faint."""
        try:
            _ = case.inferred
        except (DataError, ModelError):  # A cropped input may not fit.
            return None
        found = self.observe(case)
        return found if found.crashes == earlier.crashes and found.difference > self.tolerance else None
