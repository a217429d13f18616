"""Runs a model over a data set."""

from collections.abc import Callable, Iterator

import numpy as np

from halfstep.data.dataset import Batch, Dataset
from halfstep.ir.graph import Feed


def run_dataset(
    run: Callable[[Feed], Feed], dataset: Dataset, batch: int | None = None
) -> Iterator[tuple[Batch, dict[str, np.ndarray]]]:
    for each in dataset.batches(batch):
        yield each, real_rows(run(each.feed), each)


def real_rows(outputs: Feed, batch: Batch) -> dict[str, np.ndarray]:
    """Each tensor with one row for each sample, on its first axis, and none for what only filled the batch."""
    return {
        name: _rows(value, batch.batching.output_axis(name), batch) if isinstance(value, np.ndarray) else value
        for name, value in outputs.items()
    }


def _rows(value: np.ndarray, axis: int | None, batch: Batch) -> np.ndarray:
    """Each sample gets all of an output that has no batch axis, such as a table of anchors."""
    if axis is None or value.shape[axis : axis + 1] != (batch.size,):
        return np.broadcast_to(value, (batch.count, *value.shape))
    return np.moveaxis(value, axis, 0)[: batch.count]
