"""Whether calibration data is like the data that an engine is used on."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from halfstep import progress
from halfstep.data.dataset import Dataset
from halfstep.diagnose.damage import range_text
from halfstep.findings import Finding

_SAMPLES = 128
_FEWEST = 16
_SPREAD_RATIO = 2.5
_SIGNIFICANT = 4.5
"""In standard errors. Many inputs may be tested, and a false alarm costs trust."""
_ADVICE = "Preprocess --calib exactly as --data, or leave --calib out so that a part of --data is used."


class _Summary(NamedTuple):
    """One input. The arrays have an entry for each sample."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    spread: np.ndarray
    colours: np.ndarray
    """The mean of each colour channel, or nothing if the input is not a colour image."""


def compare_inputs(calibration: Dataset, data: Dataset) -> list[Finding]:
    """The two are only described. No scale or choice of layers depends on what is seen here."""
    seen, used = _summarise(calibration), _summarise(data)
    findings = []
    for name in (name for name in seen if name in used):
        if message := _other_scale(seen[name], used[name]) or _other_colour_order(seen[name], used[name]):
            findings.append(Finding("data-mismatch", f"Input '{name}' {message}", _ADVICE))
    if len(calibration) < _FEWEST and not findings:
        findings += _too_few(len(calibration), seen, used)
    return findings


def _summarise(dataset: Dataset) -> dict[str, _Summary]:
    rows: dict[str, list[tuple]] = {}
    spread_out = dataset.indices[:: -(-len(dataset) // _SAMPLES)]
    for index in progress.track(spread_out, "Comparing the data"):
        for name, value in dataset.read(index).values.items():
            is_signal = value.dtype.kind == "f" or value.dtype == np.uint8
            if is_signal and (finite := value[np.isfinite(value)].astype(np.float64)).size:
                row = finite.min(), finite.max(), finite.mean(), finite.std(), _colour_means(value)
                rows.setdefault(name, []).append(row)
    return {name: _Summary(*map(np.array, zip(*each, strict=True))) for name, each in rows.items()}


def _colour_means(image: np.ndarray) -> np.ndarray:
    axis = next((axis for axis in (0, 2) if image.ndim == 3 and image.shape[axis] == 3), None)
    return np.zeros(3) if axis is None else np.moveaxis(image, axis, 0).mean(axis=(1, 2), dtype=np.float64)


def _other_scale(seen: _Summary, used: _Summary) -> str:
    """Medians over samples, so that a few odd ones raise no alarm."""
    spreads = [float(np.median(np.hypot(each.spread, each.mean - np.median(each.mean)))) for each in (seen, used)]
    means = [float(np.median(each.mean)) for each in (seen, used)]
    apart = seen.spread.max() < np.median(used.spread) or used.spread.max() < np.median(seen.spread)
    if max(spreads) > _SPREAD_RATIO * min(spreads) > 0 and (apart or not seen.spread.any()):
        way = "larger" if spreads[0] > spreads[1] else "smaller"
        how = f"its spread is {max(spreads) / min(spreads):.3g} times {way} in calibration"
    elif abs(means[0] - means[1]) > max(spreads) and _is_significant(seen.mean, used.mean):
        how = f"its mean is {means[0]:.3g} against {means[1]:.3g}"
    else:
        return ""
    ranges = [range_text(each.low.min(), each.high.max()) for each in (seen, used)]
    return f"has ranges that disagree, {ranges[0]} in the calibration data and {ranges[1]} in the test data: {how}."


def _other_colour_order(seen: _Summary, used: _Summary) -> str:
    """Photographs are redder than they are blue, so a swap moves those two means opposite ways from green's."""
    warmth = [each.colours[:, 0] - each.colours[:, 2] for each in (seen, used)]
    first, middle, last = seen.colours.mean(axis=0) - used.colours.mean(axis=0)
    if not (_is_significant(*warmth) and (first - middle) * (last - middle) < 0):
        return ""
    means = [", ".join(f"{value:.3g}" for value in each.colours.mean(axis=0)) for each in (seen, used)]
    return (
        f"has channel means of {means[0]} in the calibration data and {means[1]} in the test data: "
        "probably one is RGB and the other BGR."
    )


def _too_few(count: int, seen: dict[str, _Summary], used: dict[str, _Summary]) -> Iterator[Finding]:
    message = (
        f"Calibration saw only {count} sample{'s' * (count != 1)}, too few to find the ranges of a model's tensors."
    )
    for name in (name for name in seen if name in used):
        if share := np.mean((used[name].low < seen[name].low.min()) | (used[name].high > seen[name].high.max())):
            message += f" At input '{name}', {share:.0%} of the test samples go beyond them."
            break
    if seen:
        yield Finding("data-mismatch", message, "Give --calib about a hundred typical samples.")


def _is_significant(first: np.ndarray, second: np.ndarray) -> bool:
    if min(len(first), len(second)) < _FEWEST / 2:
        return False
    error = np.sqrt(first.var(ddof=1) / len(first) + second.var(ddof=1) / len(second))
    return bool(abs(first.mean() - second.mean()) > _SIGNIFICANT * error)
