"""Culprits as findings: what happens where, what it costs, and what to paste."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace

from halfstep.diagnose.diff.culprits import Blame
from halfstep.diagnose.diff.error_sums import Effect
from halfstep.diagnose.figures import Culprit
from halfstep.findings import PASTE, Finding
from halfstep.quantize.formats.table import format_named
from halfstep.runtime.engine import Engine
from halfstep.runtime.introspect import file_of

_PLACES_SPELLED_OUT = 4
_NODES_IN_A_PLACE = 4
_MOST_NODES_TO_PASTE = 6
_RUINED = 1000


def explain(blamed: Sequence[Blame], engine: Engine, overall: Effect) -> list[Finding]:
    """One finding for each of the worst places, and then one for each cause among the rest.

    `overall` is how far the engine's outputs are off on all the data.
    """
    if mismatched := [each for each in blamed if each.culprit.code == "data-mismatch"]:
        blamed = mismatched  # Every later scale is wrong for the same reason.
    places = _places(blamed)
    rest: dict[str, list[Blame]] = {}
    for place in places[_PLACES_SPELLED_OUT:]:
        rest.setdefault(place[0].culprit.code, []).extend(place)
    told = [(_message(place[0].culprit, overall), place) for place in places[:_PLACES_SPELLED_OUT]]
    told += [(_summary(group, overall), group) for group in rest.values()]
    findings = (
        Finding(group[0].culprit.code, message, _advice(group, engine), _nodes(group)) for message, group in told
    )
    return [_with_known_cause(each, engine) for each in findings]


def _places(blamed: Iterable[Blame]) -> list[list[Blame]]:
    """Roundings on both sides of a node, with one cause, are one fault."""
    places: list[list[Blame]] = []
    for each in blamed:
        for place in places:
            ours, theirs = set(each.culprit.nodes), set(_nodes(place))
            is_near = bool(ours & theirs) and len(ours | theirs) <= max(_NODES_IN_A_PLACE, len(theirs))
            if is_near and place[0].culprit.code == each.culprit.code:
                place.append(each)
                break
        else:
            places.append([each])
    return places


def _with_known_cause(finding: Finding, engine: Engine) -> Finding:
    """A float layer that differs is no mystery if it was widened in an engine, and kept that one's weights."""
    for known in engine.findings if finding.code == "layer-differs" else ():
        if known.code == "rounded-weights" and not set(known.nodes).isdisjoint(finding.nodes):
            return replace(finding, message=f"{finding.message} {known.message}", advice=known.advice)
    return finding


def _advice(group: Sequence[Blame], engine: Engine) -> str:
    first, plan = group[0].culprit, file_of(engine).metadata.plan
    if first.code == "data-mismatch":
        return "Preprocess the calibration data exactly as this data, and build again."
    if first.code == "layer-differs":
        kernel = (
            " If so, and the difference goes away on the reference device (--device-b reference), a kernel is wrong."
        )
        return "Check that both models have the same weights." + kernel * (engine.device != "reference")
    remedy = _remedy(first, plan.get("calibrator") if plan else None)
    keep = f"{remedy}, or keep" if remedy else "Keep"
    if not plan:
        return _in_another_tool(group, keep)
    wide = "int8" if all(each.culprit.precision == "int4" for each in group) else "fp32"
    names = _union(each.widen for each in group)
    if len(names) > _MOST_NODES_TO_PASTE:
        return f"{keep} some of these {len(names)} nodes in {wide.upper()}. `halfstep optimize` finds which."
    flags = " ".join(f"--layer-precision {shlex.quote(f'{name}={wide}')}" for name in names)
    if any(each.culprit.tensor is None for each in group):
        whence = "An engine holds only rounded weights, so build from the original model"
        return f"{keep} this in {wide.upper()}. {whence}{PASTE}{flags}"
    return f"{keep} this in {wide.upper()}{PASTE}{flags}"


def _remedy(culprit: Culprit, calibrator: object) -> str:
    """What cures the fault and leaves the layer narrow, if anything does."""
    if culprit.code == "clipping":
        return f"Calibrate {'with min/max ranges ' * (calibrator != 'minmax')}on data that holds such values"
    has_short_range = culprit.code in ("overflow", "underflow") and culprit.precision == "fp16"
    return "Use BF16, which has FP32's range" * has_short_range


def _in_another_tool(group: Sequence[Blame], keep: str) -> str:
    nodes = _nodes(group)
    is_quantised = format_named(group[0].culprit.precision).has_scales
    tool, keyword = ("quantiser", "nodes_to_exclude") if is_quantised else ("FP16 converter", "node_block_list")
    if len(nodes) > _MOST_NODES_TO_PASTE:
        return f"{keep} these {len(nodes)} nodes in FP32, by the {keyword} of ONNX Runtime's {tool}. --json lists them."
    return f"{keep} this in FP32. ONNX Runtime's {tool} does that{PASTE}{keyword}={list(nodes)!r}"


def _message(culprit: Culprit, overall: Effect) -> str:
    if culprit.tensor is None:
        subject = f"The layer at {culprit.nodes[0]}"
    else:
        subject = f"{'Input' if culprit.code == 'data-mismatch' else 'Tensor'} '{culprit.tensor}'"
    return f"{subject} {culprit.evidence}. {_cost(culprit, overall)}"


def _cost(culprit: Culprit, overall: Effect) -> str:
    """Effects are measured on samples that lean towards the worst, so none above the whole engine's is given."""
    if min(culprit.effect, overall.typical) >= _RUINED:
        return "This alone ruins the outputs."
    if culprit.effect >= overall.typical:
        return "This alone is enough to explain the error in the outputs."
    if culprit.worst_effect >= overall.worst:
        return "This alone is enough to explain the error in the worst output channel."
    worst = "ruins the worst" if culprit.worst_effect >= _RUINED else f"of {_amount(culprit.worst_effect)} in the worst"
    return f"This alone makes an error of {_amount(culprit.effect)} in a typical output channel, and {worst}."


def _summary(group: Sequence[Blame], overall: Effect) -> str:
    worst = _message(group[0].culprit, overall)
    return worst if len(group) == 1 else f"{len(group)} more tensors or layers have this fault. The worst: {worst}"


def _amount(per_cent: float) -> str:
    return f"{per_cent:,.0f}%" if per_cent >= 10 else f"{per_cent:.2g}%"


def _nodes(group: Iterable[Blame]) -> tuple[str, ...]:
    return _union(each.culprit.nodes for each in group)


def _union(groups: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for group in groups for name in group))
