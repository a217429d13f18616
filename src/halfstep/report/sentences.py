"""Numbers in words, and the phrases that several reports share."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from halfstep.findings import PASTE, counted
from halfstep.measure.figures import AccuracyComparison, Traffic, outputs_text

_IN_PER_CENT = {"top1": "top-1", "top5": "top-5", "map": "mAP", "miou": "mIoU", "cosine": "cosine"}
_AGREEMENTS = {"miou": "Same pixels", "cosine": "Same neighbour", "perplexity": "Same next token"}
_RUINED = 9999

_MOST_NAMED_ALIKE = 4


def figure(value: float) -> str:
    """Three significant digits, and no exponent unless the value is tiny or huge."""
    if value == 0 or not 1e-4 <= abs(value) < 1e9:
        return f"{value:.2g}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def points(value: float) -> str:
    """With its sign, and enough digits to tell a bound near zero from zero."""
    return f"{value:+.2f}" if abs(value) >= 0.005 else f"{value:+.1g}" if value else "0.00"


def per_cent(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}%"


def metric_name(key: str) -> str:
    return _IN_PER_CENT.get(key, key)


def metric_text(key: str, value: float) -> str:
    """Only the built-in metrics are known to be in per cent."""
    if math.isnan(value):
        return "not scored"
    return per_cent(value) if key in _IN_PER_CENT else f"{value:,.2f}" if abs(value) >= 1 else figure(value)


def agreement_name(comparison: AccuracyComparison) -> str:
    return _AGREEMENTS.get(comparison.metric, "Same class")


def agreement_text(comparison: AccuracyComparison) -> str:
    return per_cent(comparison.agreement if comparison.has_answers else None)


def metric_change(comparison: AccuracyComparison) -> str:
    """As the metric itself moves, so that a rise in word errors has a plus."""
    return points(-comparison.difference if comparison.lower_is_better else comparison.difference)


def distance_text(value: float | None) -> str:
    if value is None:
        return ""
    return "not finite" if not math.isfinite(value) else f"{figure(value)}%" if value else "0"


def error_text(error: float | None) -> str:
    if error is None:
        return ""
    if not error < _RUINED:
        return "ruined" if math.isfinite(error) else "not finite"
    return f"{figure(error)}%" if error >= 0.01 else "<0.01%" if error else "0"


def shape_text(shape: Sequence[int | str] | None) -> str:
    if not shape:
        return "any shape" if shape is None else "scalar"
    return ("x" if all(isinstance(size, int) for size in shape) else " x ").join(map(str, shape))


def shapes_text(shapes: Mapping[str, Sequence[int]]) -> str:
    """Many inputs of one shape, as a cache has, stand under the first one's name."""
    parts = []
    for text, run in groupby(shapes, lambda name: shape_text(shapes[name])):
        first, *others = names = list(run)
        is_many = len(names) > _MOST_NAMED_ALIKE
        parts += [f"{first} and {len(others)} more {text}"] if is_many else [f"{name} {text}" for name in names]
    return ", ".join(parts)


def precisions_text(precisions: Iterable[str]) -> str:
    """Of some layers, as in "8 in INT8, 1 in FP32"."""
    counts = Counter(precisions).most_common()
    return ", ".join(f"{count if len(counts) > 1 else 'all'} in {name.upper()}" for name, count in counts)


def traffic_text(traffic: Traffic) -> str:
    return f"a replay of {counted(traffic.requests, 'request')} in {counted(traffic.distinct_shapes, 'shape')}"


def target_text(device: str, threads: int) -> str:
    return f"{device} with {counted(threads, 'thread')}" if device == "cpu" else device


def split_advice(advice: str) -> tuple[str, str]:
    """The words, and the code to paste if there is any."""
    words, lead_in, code = advice.partition(PASTE)
    return words + lead_in.rstrip(), code


def interval_text(comparison: AccuracyComparison) -> str:
    low, high = comparison.interval
    if comparison.metric == "divergence":
        return f"{figure(abs(high))} to {figure(abs(low))}"
    if (low, high) == (-math.inf, math.inf):
        return "unknown"
    return f"{points(-high)} to {points(-low)}" if comparison.lower_is_better else f"{points(low)} to {points(high)}"


def change_text(comparison: AccuracyComparison) -> str:
    interval = f"95% interval {interval_text(comparison)}"
    if comparison.metric != "divergence":
        if comparison.difference == -math.inf:
            return "its outputs cannot be scored"
        against = f" against {comparison.baseline}'s answers" * comparison.stand_in_labels
        interval += "; lower is better" * comparison.lower_is_better
        return f"{metric_name(comparison.metric)}{against} changes by {metric_change(comparison)} points ({interval})"
    if comparison.overflows:
        return "it overflows FP16"
    if math.isinf(comparison.divergence):
        return "some of its outputs are not finite or have another shape"
    if not comparison.divergence:
        return "the outputs are identical"
    return f"its worst output channel is off by {figure(comparison.divergence)}% ({interval})"


def amount_text(value: float, comparison: AccuracyComparison) -> str:
    return f"{value:g}%" if comparison.metric == "divergence" else f"{value:g} point{'' if value == 1 else 's'}"


def budget_text(max_drop: float, comparison: AccuracyComparison) -> str:
    return f"accuracy budget of {amount_text(max_drop, comparison)} (--max-drop)"


def is_blind(comparison: AccuracyComparison) -> bool:
    """Whether the figures say nothing, as there are only outputs to go by, and those cannot be compared."""
    return comparison.metric == "divergence" and bool(comparison.unchecked) and comparison.budget != "unproven"


def cannot_compare(comparison: AccuracyComparison) -> str:
    return (
        f"{comparison.name} cannot be compared with {comparison.baseline} in {outputs_text(comparison.incomparable)}: "
        f"{comparison.obstacle}."
    )


def why_unproven(comparison: AccuracyComparison) -> str:
    if comparison.unchecked:
        return f"{outputs_text(comparison.unchecked)} cannot be compared, as {comparison.obstacle}"
    return "the estimate is inside it, but the 95% interval is not"


def way_out(comparison: AccuracyComparison, verb: str) -> str:
    """The end of a sentence that calls a budget unproven, and what to do then."""
    if comparison.unchecked:
        return f": {why_unproven(comparison)}. --no-strict {verb} it now."
    count = f"About {comparison.samples_to_prove:,}" if comparison.samples_to_prove else "Only more"
    return f", as the interval reaches past it. {count} samples would settle it, and --no-strict {verb} it now."
