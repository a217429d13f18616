import numpy as np

from halfstep.arguments.data import open_data
from halfstep.ir.graph import Graph, TensorSpec


def open_for(source, inputs, **options):
    """For a model that has these inputs and does nothing."""
    return open_data(source, Graph((), tuple(inputs), (), {}, {}), **options)


def spec(name, *shape, dtype="f4"):
    return TensorSpec(name, np.dtype(dtype), shape)


def values_of(dataset, name="x"):
    return np.concatenate([batch.feed[name][: batch.count] for batch in dataset.batches(3)])


def labels_of(dataset):
    return [label for batch in dataset.batches(3) for label in batch.labels]


def write_files(folder, files):
    """Each is text, bytes, an array or an image."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str | bytes):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        elif isinstance(content, np.ndarray):
            np.save(path, content)
        else:
            content.save(path)
    return folder
