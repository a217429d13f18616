"""Where and why B departs from A, as figures and as findings: what happens where, what it costs, and what to paste."""

import math
import shlex
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest

import numpy as np

from halfstep import progress
from halfstep.backends.overflow import overflow_ignored
from halfstep.data.dataset import Dataset
from halfstep.deadline import check_time
from halfstep.diagnose.diff.alignment import Pair
from halfstep.diagnose.diff.culprits import Blame, find_culprits
from halfstep.diagnose.diff.error_sums import Effect
from halfstep.diagnose.diff.layers import LayerComparison, Row
from halfstep.diagnose.figures import Culprit, LayerError
from halfstep.diagnose.sample_budget import affordable
from halfstep.findings import PASTE, Finding
from halfstep.ir.feeds import shapes_of
from halfstep.measure.accuracy.tally import random_nodes
from halfstep.measure.figures import AccuracyComparison, ChangedSample
from halfstep.quantize.formats.table import format_named
from halfstep.runtime.engine import Engine
from halfstep.runtime.introspect import file_of

_MOST_BATCHES = 32
_MOST_CHANGED = 4
_UNRELATED = 50
"""An own error, in per cent, that no rounding of the same float layer makes."""
_PLACES_SPELLED_OUT = 4
_NODES_IN_A_PLACE = 4
_RUINED = 1000
_REMEDIES = {
    "overflow": "Use BF16, which has FP32's range",
    "underflow": "Use BF16, which has FP32's range",
    "clipping": "Calibrate with min/max ranges on data that holds such values",
}
_FOR_OWN_WEIGHTS = "An engine holds only rounded weights, so run `halfstep build MODEL --plan ENGINE -o NEW`"
_FIXED_ADVICE = {
    "data-mismatch": "Preprocess the calibration data exactly as this data, and build again.",
    "layer-differs": "Check that both models have the same weights. If so, run B with --device-b reference: "
    "if the difference goes, a kernel is at fault.",
}


@dataclass(frozen=True)
class Diagnosis:
    """Without layers, the findings say why there are none."""

    layers: tuple[LayerError, ...] = ()
    culprits: tuple[Culprit, ...] = ()
    findings: tuple[Finding, ...] = ()
    samples: int = 0
    effect_samples: int = 0


@overflow_ignored()
def diagnose(
    a: Engine,
    b: Engine,
    dataset: Dataset,
    outputs: AccuracyComparison,
    *,
    samples: int | None = None,
    batch: int | None = None,
    deadline: float = math.inf,
) -> Diagnosis:
    """`outputs` compares the two on all of `dataset`. `samples` overrides the counts that are picked by cost."""
    if outputs.incomparable and not (outputs.non_finite or outputs.overflows):
        return Diagnosis()  # Any layer's rounding would seem to cause that difference.
    pair = Pair(a, b)
    dataset = dataset.subset(_telling_order(len(dataset), outputs.changed)[:samples])
    first = next(dataset.batches(batch))
    shapes = shapes_of(first.feed)
    if reason := _why_not_aligned(pair):
        return _not_aligned(reason)
    layer_count = len(pair.at(first.feed).b.network.layers)
    batches = samples or affordable(a, shapes, runs=1, least=8, most=_MOST_BATCHES)
    with_effects = samples or affordable(a, shapes, runs=layer_count / 2, least=2, most=batches)

    comparison, counts = LayerComparison(pair), list[int]()
    total = min(batches, -(-len(dataset) // first.count))
    for each in progress.track(islice(dataset.batches(batch), batches), "Comparing layers", total):
        check_time()
        comparison.add(each.feed, effects=len(counts) < with_effects)
        counts.append(each.count)
        if time.monotonic() > deadline:
            break
    rows, with_effects = comparison.rows(), min(with_effects, len(counts))
    telling = dataset.subset(range(sum(counts[:with_effects])))
    overall = Effect(outputs.mean_divergence, outputs.divergence)
    blamed = find_culprits(pair, rows, comparison.signal, overall, telling, batch)
    noisy = {*random_nodes(pair.graph_a), *random_nodes(pair.graph_b)}
    blamed = [each for each in blamed if each.culprit.tensor or noisy.isdisjoint(each.culprit.nodes)]
    if outputs.incomparable:
        blamed = [each for each in blamed if each.culprit.code == "overflow"]
    if _are_other_models(rows, blamed):
        return _not_aligned("their tensors share names, but most layers compute unrelated values from the same inputs")
    return Diagnosis(
        tuple(row.figures for row in rows),
        tuple(each.culprit for each in blamed),
        tuple(_with_known_cause(each, b) for each in _explain(blamed, planned_by_us=bool(file_of(b).metadata.plan))),
        sum(counts),
        len(telling),
    )


def _telling_order(count: int, changed: Sequence[ChangedSample]) -> list[int]:
    """The samples that changed most take turns with ordinary ones, which are drawn from all over the data."""
    worst = sorted(changed, key=lambda each: -each.divergence)[:_MOST_CHANGED]
    turns = zip_longest([each.position for each in worst], np.random.default_rng(0).permutation(count).tolist())
    return [position for position in dict.fromkeys(chain.from_iterable(turns)) if position is not None]


def _why_not_aligned(pair: Pair) -> str:
    a, b = pair.graph_a, pair.graph_b
    ends = {spec.name for spec in a.inputs + a.outputs}
    shares_a_tensor = any(meaning.original not in ends for meaning in pair.meanings_b.values())
    shares_a_node = not {(node.name, node.op) for node in a.nodes}.isdisjoint((node.name, node.op) for node in b.nodes)
    return "" if shares_a_tensor or shares_a_node else "they share no node or tensor name between inputs and outputs"


def _are_other_models(rows: Sequence[Row], blamed: Sequence[Blame]) -> bool:
    errors = [row.figures.own for row in rows if row.figures.own]
    unexplained = sum(each.culprit.code == "layer-differs" for each in blamed)
    compared = sum(row.figures.own is not None for row in rows)
    return unexplained > 1 and sum(error > _UNRELATED for error in errors) > compared / 2


def _not_aligned(reason: str) -> Diagnosis:
    message = f"Only the outputs were compared. The two models' layers cannot be aligned: {reason}."
    advice = "Compare an engine with the very model that it was built or quantised from, with its names unchanged."
    return Diagnosis(findings=(Finding("not-aligned", message, advice),))


def _explain(blamed: Sequence[Blame], planned_by_us: bool) -> list[Finding]:
    """One finding for each of the worst places, and then one for each cause among the rest."""
    if mismatched := [each for each in blamed if each.culprit.code == "data-mismatch"]:
        blamed = mismatched  # Every later scale is wrong for the same reason.
    places = _places(blamed)
    rest: dict[str, list[Blame]] = {}
    for place in places[_PLACES_SPELLED_OUT:]:
        rest.setdefault(place[0].culprit.code, []).extend(place)
    findings = [_finding(_message(place[0].culprit), place, planned_by_us) for place in places[:_PLACES_SPELLED_OUT]]
    return findings + [_finding(_summary(group), group, planned_by_us) for group in rest.values()]


def _with_known_cause(finding: Finding, engine: Engine) -> Finding:
    """A float layer that differs is no mystery if it was widened in an engine, and kept that one's weights."""
    for known in engine.findings if finding.code == "layer-differs" else ():
        if known.code == "rounded-weights" and not set(known.nodes).isdisjoint(finding.nodes):
            return replace(finding, message=f"{finding.message} {known.message}", advice=known.advice)
    return finding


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
    wide = "int8" if planned_by_us and all(each.culprit.precision == "int4" for each in group) else "fp32"
    if planned_by_us:
        how = " ".join(f"--layer-precision {shlex.quote(f'{name}={wide}')}" for name in _union(e.widen for e in group))
    else:
        keyword = "nodes_to_exclude" if format_named(first.precision).has_scales else "node_block_list"
        how = f"{keyword}={list(nodes)!r}"
    keep = f"{_REMEDIES[first.code]}, or keep" if first.code in _REMEDIES else "Keep"
    if planned_by_us and any(each.culprit.tensor is None for each in group):
        return Finding(first.code, message, f"{keep} this in {wide.upper()}. {_FOR_OWN_WEIGHTS}{PASTE}{how}", nodes)
    return Finding(first.code, message, f"{keep} this in {wide.upper()}{PASTE}{how}", nodes)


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
