"""Whether calibration data is like the data that an engine is used on."""

import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from halfstep import progress
from halfstep.data.dataset import Dataset
from halfstep.deadline import part_way
from halfstep.diagnose.diff.causes import range_text
from halfstep.findings import Finding

_SAMPLES = 128
_FEWEST = 16
_SPREAD_RATIO = 2.5
_MOST_SAMPLES = 0.75
_FAR_BEYOND = 0.25
"""As a share of a range's width."""
_UNEVEN_COLOURS = 0.2
_SIGNIFICANT = 4.5
"""In standard errors. Many inputs may be tested, and a false alarm costs trust."""
_ADVICE = "Preprocess --calib exactly as --data, and calibrate again."


class _Summary(NamedTuple):
    """One input. The arrays have an entry for each sample."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    spread: np.ndarray
    colours: np.ndarray
    """The mean of each colour channel, or zeros if the input is not a colour image."""
    colour_spreads: np.ndarray


def compare_inputs(calibration: Dataset, data: Dataset, deadline: float = math.inf) -> list[Finding]:
    """The two are only described. No scale or choice of layers depends on what is seen here."""
    seen, used = _summarise(calibration, part_way(deadline, 0.5)), _summarise(data, deadline)
    findings = []
    for name in (name for name in seen if name in used):
        if message := _other_scale(seen[name], used[name]) or _other_colour_order(seen[name], used[name]):
            findings.append(Finding("data-mismatch", f"Input '{name}' {message}", _ADVICE))
    if len(calibration) < _FEWEST and not findings:
        findings += _too_few(len(calibration), seen, used)
    return findings


def _summarise(dataset: Dataset, deadline: float) -> dict[str, _Summary]:
    rows: dict[str, list[tuple]] = {}
    spread_out = dataset.indices[:: -(-len(dataset) // _SAMPLES)]
    for count, index in enumerate(progress.track(spread_out, "Comparing the data")):
        if count >= _FEWEST and time.monotonic() > deadline:
            break
        for name, value in dataset.read(index).values.items():
            is_signal = value.dtype.kind == "f" or value.dtype == np.uint8
            if is_signal and (finite := value[np.isfinite(value)].astype(np.float64)).size:
                row = finite.min(), finite.max(), finite.mean(), finite.std(), *_colour_moments(value)
                rows.setdefault(name, []).append(row)
    return {name: _Summary(*map(np.array, zip(*each, strict=True))) for name, each in rows.items()}


def _colour_moments(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    axis = next((axis for axis in (0, 2) if image.ndim == 3 and image.shape[axis] == 3), None)
    if axis is None or not np.isfinite(image).all():
        return np.zeros(3), np.zeros(3)
    planes = np.moveaxis(image, axis, 0)
    return planes.mean(axis=(1, 2), dtype=np.float64), planes.std(axis=(1, 2), dtype=np.float64)


def _other_scale(seen: _Summary, used: _Summary) -> str:
    """Medians over samples, so that a few odd ones raise no alarm."""
    spreads = [float(np.median(np.hypot(each.spread, each.mean - np.median(each.mean)))) for each in (seen, used)]
    means = [float(np.median(each.mean)) for each in (seen, used)]
    apart = seen.spread.max() < np.median(used.spread) or used.spread.max() < np.median(seen.spread)
    if max(spreads) > _SPREAD_RATIO * min(spreads) > 0 and (apart or not seen.spread.any()):
        way = "larger" if spreads[0] > spreads[1] else "smaller"
        how = f"its standard deviation is {max(spreads) / min(spreads):.3g} times {way} in calibration"
    elif abs(means[0] - means[1]) > max(spreads) and _is_significant(seen.mean, used.mean):
        how = f"its mean is {means[0]:.3g} against {means[1]:.3g}"
    elif _mostly_beyond(used, seen):
        how = "most test samples go far beyond the calibration data's range"
    elif _mostly_beyond(seen, used):
        how = "most calibration samples go far beyond the test data's range"
    else:
        return ""
    ranges = [range_text(each.low.min(), each.high.max()) for each in (seen, used)]
    return f"has ranges that disagree, {ranges[0]} in the calibration data and {ranges[1]} in the test data: {how}."


def _mostly_beyond(samples: _Summary, others: _Summary) -> bool:
    """Tells 0 to 1 from -1 to 1, whose spreads and means are too close to tell."""
    if min(len(samples.low), len(others.low)) < _FEWEST:
        return False
    low, high = others.low.min(), others.high.max()
    margin = _FAR_BEYOND * (high - low)
    return bool(np.mean((samples.low < low - margin) | (samples.high > high + margin)) >= _MOST_SAMPLES)


def _other_colour_order(seen: _Summary, used: _Summary) -> str:
    if _are_means_swapped(seen.colours, used.colours):
        figure, sides = "means", (seen.colours, used.colours)
    elif _are_spreads_swapped(seen.colour_spreads, used.colour_spreads):
        figure, sides = "standard deviations", (seen.colour_spreads, used.colour_spreads)
    else:
        return ""
    listed = [", ".join(f"{value:.3g}" for value in each.mean(axis=0)) for each in sides]
    return (
        f"has channel {figure} of {listed[0]} in the calibration data and {listed[1]} in the test data: "
        "probably one is RGB and the other BGR."
    )


def _are_means_swapped(seen: np.ndarray, used: np.ndarray) -> bool:
    """Photographs are redder than they are blue, so a swap moves those two means opposite ways from green's."""
    first, middle, last = seen.mean(axis=0) - used.mean(axis=0)
    return _is_significant(*map(_red_less_blue, (seen, used))) and (first - middle) * (last - middle) < 0


def _are_spreads_swapped(seen: np.ndarray, used: np.ndarray) -> bool:
    """For channels that were each centred on zero."""
    gaps = [_red_less_blue(each) for each in (seen, used)]
    shares = [gap.mean() / (each.mean() or 1) for gap, each in zip(gaps, (seen, used), strict=True)]
    return min(shares) < -_UNEVEN_COLOURS and max(shares) > _UNEVEN_COLOURS and _is_significant(*gaps)


def _red_less_blue(colours: np.ndarray) -> np.ndarray:
    return colours[:, 0] - colours[:, 2]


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
