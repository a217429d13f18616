"""Runs a model over a data set."""

from collections.abc import Callable, Iterator

import numpy as np

from halfstep.data.dataset import Batch, Dataset
from halfstep.model.graph import Feed


def run_dataset(
    run: Callable[[Feed], Feed], dataset: Dataset, batch: int | None = None
) -> Iterator[tuple[Batch, dict[str, np.ndarray]]]:
    for each in dataset.batches(batch):
        yield each, real_rows(run(each.feed), each)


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
