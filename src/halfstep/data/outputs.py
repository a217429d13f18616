"""Runs a model over a data set."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

import numpy as np

from halfstep.data.dataset import Batch, Dataset
from halfstep.errors import DataError
from halfstep.model.graph import Feed, Graph
from halfstep.model.shapes import infer


def run_dataset(
    run: Callable[[Feed], Feed], dataset: Dataset, batch: int | None = None
) -> Iterator[tuple[Batch, dict[str, np.ndarray]]]:
    for each in dataset.batches(batch):
        yield each, real_rows(run(each.feed), each)


def batch_first(outputs: Feed, axes: Mapping[str, int]) -> dict[str, np.ndarray]:
    return {name: np.moveaxis(value, axes[name], 0) if name in axes else value for name, value in outputs.items()}


def later_batch_axes(graph: Graph, dataset: Dataset) -> dict[str, int]:
    """The outputs that count samples on an axis other than the first, as a recurrent layer's do, and that axis."""
    batching = dataset.batching
    if not batching.has_axis or batching.fixed == 1:
        return {}
    sizes = [batching.fixed] if batching.fixed else [batching.least + 1, batching.least + 2]
    sample, axes = dataset.read(dataset.indices[0]), {}
    with suppress(DataError):
        feeds = {size: Batch([sample], batching, size).feed for size in sizes}
        types = {size: infer(graph, {name: v.shape for name, v in feed.items()}).types for size, feed in feeds.items()}
        for name in (spec.name for spec in graph.outputs if all(spec.name in each for each in types.values())):
            matching = ({axis for axis, n in enumerate(types[size][name].shape) if n == size} for size in sizes)
            if axis := min(set.intersection(*matching), default=0):
                axes[name] = axis
    return axes


def batchless_outputs(graph: Graph, dataset: Dataset) -> set[str]:
    """Those whose first axis cannot count samples, even in a call that has as many."""
    is_free = dataset.batching.has_axis and not dataset.batching.fixed
    return {
        spec.name
        for spec in graph.outputs
        if spec.shape and isinstance(spec.shape[0], int) and spec.shape[0] > 1
        if is_free or spec.name in graph.constants
    }


def real_rows(outputs: Feed, batch: Batch) -> dict[str, np.ndarray]:
    """The outputs without the rows that only filled the batch. A model with no batch axis is given one."""
    if not batch.batching.has_axis:
        return {name: np.asarray(value)[np.newaxis] for name, value in outputs.items()}
    if batch.count == batch.size:
        return dict(outputs)
    return {name: _trimmed(value, batch) for name, value in outputs.items()}


def _trimmed(value: np.ndarray, batch: Batch) -> np.ndarray:
    """An output with no axis of the batch's size, such as a table of anchors, is kept whole."""
    if batch.size not in value.shape:
        return value
    return np.take(value, range(batch.count), axis=value.shape.index(batch.size))
