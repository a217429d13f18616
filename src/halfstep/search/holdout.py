"""Keeps the samples that a search sees apart from those that its winner is scored on."""

import math
import time
from dataclasses import dataclass

import numpy as np

from halfstep import progress
from halfstep.data.dataset import Dataset
from halfstep.errors import DataError
from halfstep.findings import Finding

_SHARE_SET_ASIDE = 0.2
_MOST_SET_ASIDE = 256
_FEWEST_WANTED = 32


@dataclass(frozen=True)
class Holdout:
    """Both sets are shuffled, so that any first part of one is a fair sample even if the source is sorted by class."""

    calibration: Dataset
    scoring: Dataset
    seen: frozenset[bytes]
    """Digests of the calibration samples, which scoring must pass over."""
    is_split: bool
    offered: int
    """The samples that there were to calibrate on. `calibration` has fewer if there was no time to read them."""
    findings: tuple[Finding, ...] = ()


def hold_out(data: Dataset, calibration: Dataset | None, seed: int, deadline: float = math.inf) -> Holdout:
    rng = np.random.default_rng(seed)
    data = data.subset(rng.permutation(len(data)).tolist())
    findings: tuple[Finding, ...] = ()
    if calibration is not None:
        used, seen = _read_in_time(calibration.subset(rng.permutation(len(calibration)).tolist()), deadline)
        if _has_unseen(data, seen):
            return Holdout(used, data, seen, False, len(calibration))
        findings = (overlap_finding("Every sample of --data is also in --calib, so --data was split in two instead."),)
    wanted = max(round(len(data) * _SHARE_SET_ASIDE), min(_FEWEST_WANTED, len(data) // 2))
    count = min(wanted, _MOST_SET_ASIDE)
    calibration, seen = _read_in_time(data.subset(range(count)), deadline)
    scoring = data.subset(range(count, len(data)))
    if not count or not _has_unseen(scoring, seen):
        raise DataError(
            "--data has too few different samples to calibrate on some and score on others. "
            "Give more, or other samples with --calib."
        )
    return Holdout(calibration, scoring, seen, True, count, findings)


def overlap_finding(message: str) -> Finding:
    return Finding("data-overlap", message, "Calibrate on other samples, such as training data.")


def digests(dataset: Dataset) -> frozenset[bytes]:
    return _read_in_time(dataset, math.inf)[1]


def _read_in_time(dataset: Dataset, deadline: float) -> tuple[Dataset, frozenset[bytes]]:
    """The first samples, and their digests."""
    found: list[bytes] = []
    for index in progress.track(dataset.indices, "Reading samples"):
        found.append(dataset.read(index).digest)
        if len(found) >= _FEWEST_WANTED and time.monotonic() > deadline:
            break
    return dataset.subset(range(len(found))), frozenset(found)


def _has_unseen(dataset: Dataset, seen: frozenset[bytes]) -> bool:
    return any(dataset.read(index).digest not in seen for index in dataset.indices)
