"""Where and why B departs from A, as figures and as findings."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest

import numpy as np

from halfstep import progress
from halfstep.backends.overflow import overflow_ignored
from halfstep.data.dataset import Dataset
from halfstep.deadline import check_time
from halfstep.diagnose.diff.alignment import Pair
from halfstep.diagnose.diff.culprits import Blame, find_culprits
from halfstep.diagnose.diff.error_sums import Effect
from halfstep.diagnose.diff.explanation import explain
from halfstep.diagnose.diff.layers import LayerComparison, Row
from halfstep.diagnose.figures import Culprit, LayerError
from halfstep.diagnose.sample_budget import affordable
from halfstep.findings import Finding
from halfstep.ir.feeds import shapes_of
from halfstep.measure.accuracy.tally import random_nodes
from halfstep.measure.figures import AccuracyComparison, ChangedSample
from halfstep.runtime.engine import Engine

_MOST_BATCHES = 32
_MOST_CHANGED = 4
_UNRELATED = 50
"""An own error, in per cent, that no rounding of the same float layer makes."""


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
        tuple(explain(blamed, b, overall)),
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


def trace_non_finite(layers: Sequence[LayerError], finding: Finding) -> Finding:
    """Add to a finding of NaN or infinity in the outputs where they began."""
    first = next((layer for layer in layers if layer.non_finite or layer.total == float("inf")), None)
    if first is None:
        return finding
    how = "even from the right inputs" if first.non_finite else "from the errors that it inherits"
    message = f"{finding.message} They begin in {first.name}, which makes them {how}."
    return Finding(finding.code, message, finding.advice, first.nodes)
