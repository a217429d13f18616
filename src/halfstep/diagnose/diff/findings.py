"""Culprits as findings: what happens where, what it costs, and what to paste."""

import shlex
from collections.abc import Iterable, Sequence

from halfstep.diagnose.diff.culprits import Blame
from halfstep.diagnose.figures import Culprit, LayerError
from halfstep.findings import PASTE, Finding
from halfstep.quantize.formats.table import format_named

_PLACES_SPELLED_OUT = 4
_NODES_IN_A_PLACE = 4
_RUINED = 1000
_REMEDIES = {
    "overflow": "Use BF16, which has FP32's range",
    "underflow": "Use BF16, which has FP32's range",
    "clipping": "Calibrate with min/max ranges on data that holds such values",
}
_FIXED_ADVICE = {
    "data-mismatch": "Preprocess the calibration data exactly as this data, and build again.",
    "layer-differs": "Check that both models have the same weights. If so, run B with --device-b reference: "
    "if the difference goes, a kernel is at fault.",
}


def explain(blamed: Sequence[Blame], planned_by_us: bool) -> list[Finding]:
    """One finding for each of the worst places, and then one for each cause among the rest."""
    if mismatched := [each for each in blamed if each.culprit.code == "data-mismatch"]:
        blamed = mismatched  # Every later scale is wrong for the same reason.
    places = _places(blamed)
    rest: dict[str, list[Blame]] = {}
    for place in places[_PLACES_SPELLED_OUT:]:
        rest.setdefault(place[0].culprit.code, []).extend(place)
    findings = [_finding(_message(place[0].culprit), place, planned_by_us) for place in places[:_PLACES_SPELLED_OUT]]
    return findings + [_finding(_summary(group), group, planned_by_us) for group in rest.values()]


def trace_non_finite(layers: Sequence[LayerError], finding: Finding) -> Finding:
    """Add to a finding of NaN or infinity in the outputs where they began."""
    first = next((layer for layer in layers if layer.non_finite or layer.total == float("inf")), None)
    if first is None:
        return finding
    how = "even from the right inputs" if first.non_finite else "from the errors that it inherits"
    message = f"{finding.message} They begin in {first.name}, which makes them {how}."
    return Finding(finding.code, message, finding.advice, first.nodes)


def _places(blamed: Iterable[Blame]) -> list[list[Blame]]:
    """Roundings on both sides of a node, with one cause, are one fault."""
    places: list[list[Blame]] = []
    for each in blamed:
        for place in places:
            ours, theirs = set(each.culprit.nodes), set(_union(other.culprit.nodes for other in place))
            is_near = bool(ours & theirs) and len(ours | theirs) <= max(_NODES_IN_A_PLACE, len(theirs))
            if is_near and place[0].culprit.code == each.culprit.code:
                place.append(each)
                break
        else:
            places.append([each])
    return places


def _finding(message: str, group: Sequence[Blame], planned_by_us: bool) -> Finding:
    first, nodes = group[0].culprit, _union(each.culprit.nodes for each in group)
    if first.code in _FIXED_ADVICE:
        return Finding(first.code, message, _FIXED_ADVICE[first.code], nodes)
    if planned_by_us:
        how = " ".join(f"--layer-precision {shlex.quote(f'{name}=fp32')}" for name in _union(e.widen for e in group))
    else:
        keyword = "nodes_to_exclude" if format_named(first.precision).has_scales else "node_block_list"
        how = f"{keyword}={list(nodes)!r}"
    keep = f"{_REMEDIES[first.code]}, or keep" if first.code in _REMEDIES else "Keep"
    return Finding(first.code, message, f"{keep} this in FP32{PASTE}{how}", nodes)


def _message(culprit: Culprit) -> str:
    if culprit.tensor is None:
        subject = f"The layer at {culprit.nodes[0]}"
    else:
        subject = f"{'Input' if culprit.code == 'data-mismatch' else 'Tensor'} '{culprit.tensor}'"
    if culprit.effect >= _RUINED:
        return f"{subject} {culprit.evidence}. This alone ruins the outputs."
    worst = "ruins the worst" if culprit.worst_effect >= _RUINED else f"the worst by {_amount(culprit.worst_effect)}"
    typical = f"moves a typical output channel by {_amount(culprit.effect)}"
    return f"{subject} {culprit.evidence}. This alone {typical}, and {worst}."


def _summary(group: Sequence[Blame]) -> str:
    if len(group) == 1:
        return _message(group[0].culprit)
    effects = [each.culprit.effect for each in group]
    return (
        f"{len(group)} more tensors or layers have this fault, each moving a typical output channel by "
        f"{_amount(min(effects))} to {_amount(max(effects))}. The worst of them: {_message(group[0].culprit)}"
    )


def _amount(per_cent: float) -> str:
    return f"{per_cent:,.0f}%" if per_cent >= 10 else f"{per_cent:.2g}%"


def _union(groups: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for group in groups for name in group))
