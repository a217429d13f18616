import numpy as np

from halfstep.model.graph import TensorSpec


def spec(name, *shape, dtype="f4"):
    return TensorSpec(name, np.dtype(dtype), shape)


def values_of(dataset, name="x"):
    return np.concatenate([batch.feed[name][: batch.count] for batch in dataset.batches(3)])


def labels_of(dataset):
    return [label for batch in dataset.batches(3) for label in batch.labels]
