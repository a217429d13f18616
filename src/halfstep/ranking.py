"""The order of findings."""

from collections.abc import Iterable
from dataclasses import replace

from halfstep.findings import Finding

_CAUSES = ("overflow", "underflow", "mixed-ranges", "clipping", "sensitive-layer", "layer-differs")
"""These share a rank, as a diagnosis has already sorted them by harm."""
_ORDER = (
    "run-failed",
    "layer-departs",
    "outputs-depart",
    "random-outputs",
    "shape-mismatch",
    "invented-ranges",
    "unrelated-outputs",
    "data-mismatch",
    _CAUSES[0],
    "non-finite",
    "ruined-output",
    "odd-samples",
    "low-baseline",
    "not-aligned",
    "missing-output",
    "data-overlap",
    "labels-unused",
    "unchecked-ranges",
    "unused-options",
    "repaired",
    "different-samples",
    "different-shapes",
    "unit-shapes",
    "time-limit",
    "interrupted",
    "budget-missed",
    "no-speedup",
    "launch-cost",
    "enqueue-bound",
    "no-native-precision",
    "gpu-fallback",
    "float-fallback",
    "onnxruntime-segment",
    "conversion-overhead",
    None,
    "unstable-timing",
)
"""Wrong answers, then doubts about the evidence, then speed. None stands for every other code."""


def ranked(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    def rank(finding: Finding) -> int:
        code = _CAUSES[0] if finding.code in _CAUSES else finding.code
        return _ORDER.index(code if code in _ORDER else None)

    return tuple(sorted(findings, key=rank))


def about(name: str, findings: Iterable[Finding]) -> list[Finding]:
    """For a result that covers several engines."""
    return [replace(finding, message=f"{name}: {finding.message}") for finding in findings]
