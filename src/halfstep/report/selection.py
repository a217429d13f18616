"""Which of a result's findings a reader sees at first. JSON and Python results hold them all."""

import re
from dataclasses import replace
from typing import NamedTuple

from halfstep.findings import CAUSES, Finding
from halfstep.results import BenchResult, BuildResult, EvalResult, OptimizeResult, Result, VerifyResult

MOST_IN_FULL = 3
_NO_MATTER_ONCE_PASSED = {
    *CAUSES,
    *("non-finite", "ruined-output", "unscorable", "shape-mismatch", "rounding", "repaired", "not-exportable"),
    *("float-fallback", "onnxruntime-segment", "conversion-overhead", "untuned-target", "unstable-timing"),
    *("enqueue-bound", "transfer-bound", "memory-bound", "no-speedup", "budget-missed"),
}
"""Errors that the verdict has weighed, faults of engines that lost, and speed still to be won. Any other finding
limits what the verdict proves or what the engine can do, so it is shown even then."""
_SYMPTOMS = ("no-speedup", "unstable-timing")
"""The verdict and the tables show these already, so they follow whatever may explain them."""


class Selection(NamedTuple):
    shown: tuple[Finding, ...]
    held_back: tuple[Finding, ...]
    has_passed: bool


def select(result: Result, verbose: bool) -> Selection:
    has_passed = _has_passed(result)
    no_matter = _NO_MATTER_ONCE_PASSED if has_passed else set()
    if has_passed and isinstance(result, OptimizeResult | BenchResult):  # A measured gain overrules that forecast.
        no_matter = no_matter | {"no-native-precision"}
    causes_first = sorted(result.findings, key=lambda each: each.code in _SYMPTOMS)
    shown, held_back = list[Finding](), list[Finding]()
    for finding in (_for_this_command(each, result) for each in causes_first):
        is_spare = len(shown) >= MOST_IN_FULL or finding.code in no_matter
        (held_back if is_spare and not verbose else shown).append(finding)
    return Selection(tuple(shown), tuple(held_back), has_passed)


def command_of(result: Result) -> str:
    return type(result).__name__.removesuffix("Result").lower()


def _has_passed(result: Result) -> bool:
    match result:
        case OptimizeResult():
            return result.chosen != result.candidates[0].name
        case BuildResult():
            return all(each.code != "ruined-output" for each in result.findings)
        case VerifyResult():
            return result.passed
        case EvalResult() | BenchResult():
            verdicts = {each.budget or each.verdict for each in result.comparisons}
            good = {"met", "faster"} if isinstance(result, BenchResult) else {"met", "same", "better"}
            return bool(verdicts) and verdicts <= good
    return False


def _for_this_command(finding: Finding, result: Result) -> Finding:
    """Without the sentences that recommend the command which has just run, or one for an engine that was not kept."""
    losers = (
        [each.name for each in result.candidates if each.name != result.chosen]
        if isinstance(result, OptimizeResult)
        else []
    )
    is_gone = finding.message.startswith(tuple(f"{name}{mark}" for name in losers for mark in " :"))
    useless = r"\w+" if is_gone else command_of(result)
    return replace(finding, advice=re.sub(rf"(?:^|(?<=\. ))`halfstep {useless}` [^.]*\. ?", "", finding.advice).strip())
