"""The order of findings."""

from collections.abc import Iterable
from dataclasses import replace

from halfstep.findings import Finding

_ORDER = (
    "non-finite",
    "shape-mismatch",
    "data-overlap",
    "labels-unused",
    "different-shapes",
    "unit-shapes",
    "time-limit",
    "budget-missed",
    "no-speedup",
    "no-native-precision",
    "float-fallback",
    "onnxruntime-segment",
    "conversion-overhead",
    None,
    "unstable-timing",
)
"""Wrong answers, then doubts about the evidence, then speed. None stands for every other code."""


def ranked(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda each: _ORDER.index(each.code if each.code in _ORDER else None)))


def about(name: str, findings: Iterable[Finding]) -> list[Finding]:
    """For a result that covers several engines."""
    return [replace(finding, message=f"{name}: {finding.message}") for finding in findings]
