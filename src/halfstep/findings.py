"""What Halfstep has to tell the user about an engine or a measurement, and in what order."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

PASTE = " with: "
"""What follows this in a finding's advice is code, which reports keep on one line."""
CAUSES = ("overflow", "underflow", "mixed-ranges", "clipping", "sensitive-layer", "layer-differs")
"""A diagnosis's causes share one rank, as it has already sorted them by harm."""
_ORDER = (
    "run-failed",
    "layer-departs",
    "outputs-depart",
    "random-outputs",
    "shape-mismatch",
    "invented-ranges",
    "unrelated-outputs",
    "data-mismatch",
    CAUSES[0],
    "non-finite",
    "ruined-output",
    "unscorable",
    "odd-samples",
    "low-baseline",
    "loose-budget",
    "no-task",
    "not-aligned",
    "missing-output",
    "data-overlap",
    "labels-unused",
    "rounded-weights",
    "unchecked-ranges",
    "uncalibrated-weights",
    "unused-options",
    "repaired",
    "different-samples",
    "different-shapes",
    "unit-shapes",
    "decoding-not-timed",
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


@dataclass(frozen=True)
class Finding:
    code: str
    message: str
    advice: str
    nodes: tuple[str, ...] = ()


def ranked(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    def rank(finding: Finding) -> int:
        code = CAUSES[0] if finding.code in CAUSES else finding.code
        return _ORDER.index(code if code in _ORDER else None)

    return tuple(sorted(findings, key=rank))


def about(name: str, findings: Iterable[Finding]) -> list[Finding]:
    """For a result that covers several engines."""
    return [replace(finding, message=f"{name}: {finding.message}") for finding in findings]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def target_in_words(target: str) -> str:
    """A CPU's target ends in its threads, as in `x2`."""
    return re.sub(r"^(cpu .*) x(\d+)$", lambda found: f"{found[1]} with {counted(int(found[2]), 'thread')}", target)


def listed(names: Sequence[str], most: int) -> str:
    """The first few names, and a count of the rest."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
