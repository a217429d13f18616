"""Finds the few calibration samples that stretch a range far beyond what all the others need."""

from collections.abc import Collection, Sequence

import numpy as np

from halfstep import progress
from halfstep.ir.feeds import check_feed
from halfstep.ir.graph import Feed, Graph
from halfstep.ops.onnxruntime.session import Session
from halfstep.quantize.calibration.statistics import finite_magnitude

_STRETCH = 4
"""Such a sample costs the others two bits."""
_FEWEST_SAMPLES = 4
_MOST_SHARE = 0.05


def find_odd_samples(graph: Graph, feeds: Sequence[Feed], tensors: Collection[str], threads: int) -> list[int]:
    """Their places among the feeds. `tensors` are those that have a fixed scale."""
    if len(feeds) < _FEWEST_SAMPLES or not tensors:
        return []
    session = Session(graph, [name for name in tensors if name in graph.producers], threads)

    def magnitudes(feed: Feed) -> list[float]:
        values = check_feed(graph.inputs, feed)
        values |= session.run(values)
        return [finite_magnitude(values[name]) for name in tensors]

    peaks = np.array([magnitudes(feed) for feed in progress.track(feeds, "Looking for odd samples")])
    most = max(int(_MOST_SHARE * len(feeds)), 1)
    usual = np.sort(peaks, axis=0)[-most - 1]
    stretch = (peaks / np.where(usual > 0, usual, np.inf)).max(axis=1)
    return sorted(int(place) for place in np.argsort(-stretch)[:most] if stretch[place] > _STRETCH)
