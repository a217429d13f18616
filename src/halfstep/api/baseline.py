"""Notices a baseline that is wrong itself, beside which any engine looks right."""

from collections.abc import Mapping

from halfstep.findings import Finding

_LOWEST = {"top1": ("top-1", 15.0), "map": ("mAP", 2.0)}
"""A little above what guessing scores among ten classes, and with boxes."""
_FEWEST_SAMPLES = 10


def doubt_baseline(name: str, metrics: Mapping[str, float], samples: int) -> list[Finding]:
    return [
        Finding(
            "low-baseline",
            f"{name} itself scores only {metrics[key]:.2f}% {title}, so no engine can lose much against it.",
            "Check that the preprocessing (--task, --mean, --std, --channel-order) and the labels are this model's.",
        )
        for key, (title, lowest) in _LOWEST.items()
        if samples >= _FEWEST_SAMPLES and metrics.get(key, lowest) < lowest
    ]
