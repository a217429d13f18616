"""Decides whether `optimize` times on one shape, or replays its data because the shapes there differ."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from halfstep.data.dataset import Batch, Dataset
from halfstep.ir.graph import Graph
from halfstep.measure.speed.replay import request_batches

_MOST_REQUESTS = 500
_FEWEST_COMPARED = 8
_LARGEST_REQUEST = 64
"""A feed of more samples is taken for a shard of a data set, and not for one call."""


@dataclass(frozen=True)
class Requests:
    """The data's first calls, in its order. They are read anew for each pass."""

    data: Dataset
    batch: int | None

    def __iter__(self) -> Iterator[Batch]:
        return islice(request_batches(self.data, self.batch), _MOST_REQUESTS)


def varied_requests(graph: Graph, data: Dataset, batch: int | None, enough: float) -> Requests | None:
    """None if all calls have one shape, as far as can be seen by the time `enough`."""
    axes = data.batching.axes
    limits = [spec.max_shape[axis] for spec in graph.inputs if spec.max_shape and (axis := axes[spec.name]) is not None]
    if batch is None and max(data.feed_sizes) > min([_LARGEST_REQUEST, *limits]):
        batch = 1
    requests = Requests(data, batch)
    return requests if _samples_differ(graph, data, enough) or _batches_differ(requests, enough) else None


def _samples_differ(graph: Graph, data: Dataset, enough: float) -> bool:
    """They are drawn from all of the data, which may be sorted by size."""
    axes = data.batching.axes
    if not any(
        spec.shape is None or any(isinstance(dim, str) and at != axes[spec.name] for at, dim in enumerate(spec.shape))
        for spec in graph.inputs
    ):
        return False
    shapes = set()
    for count, place in enumerate(np.random.default_rng(0).permutation(len(data))[:_MOST_REQUESTS].tolist(), 1):
        shapes.add(tuple(value.shape for value in data.read(data.indices[place]).values.values()))
        if len(shapes) > 1 or (count >= _FEWEST_COMPARED and time.monotonic() > enough):
            break
    return len(shapes) > 1


def _batches_differ(requests: Requests, enough: float) -> bool:
    """The last feed does not count, as it holds whatever was left over."""
    if requests.batch or len(requests.data.feed_sizes) == 1:
        return False
    sizes = []
    for request in requests:
        sizes.append(request.size)
        if len(set(sizes[:-1])) > 1 or (len(sizes) >= _FEWEST_COMPARED and time.monotonic() > enough):
            break
    return len(set(sizes[:-1])) > 1
