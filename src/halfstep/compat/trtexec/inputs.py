"""The inputs that a run is timed on."""

import math
from collections.abc import Mapping

import numpy as np

from halfstep.compat.trtexec.flags import Flags
from halfstep.compat.trtexec.log import Log
from halfstep.errors import DataError, UsageError
from halfstep.measure.synthetic import synthetic_feed
from halfstep.model.feeds import format_shape
from halfstep.model.graph import Graph, Shape, TensorSpec
from halfstep.model.limits import check_tensor_size
from halfstep.text import read_bytes


def make_feed(flags: Flags, graph: Graph, shapes: Mapping[str, Shape], log: Log) -> dict[str, np.ndarray]:
    """Floats are uniform from -1 to 1, as in trtexec. Its integers, from -128 to 127, are no valid index or mask."""
    files = flags.pairs("loadInputs")
    names = [spec.name for spec in graph.inputs]
    if unknown := [name for name in files if name not in names]:
        raise UsageError(f"--loadInputs names {unknown[0]!r}, but the inputs are {', '.join(map(repr, names))}.")
    for spec in graph.inputs:
        check_tensor_size(spec.name, spec.dtype, shapes.get(spec.name, ()), DataError)
    feed, random = synthetic_feed(graph, shapes, 0), np.random.default_rng(0)
    for spec in graph.inputs:
        if spec.name in files:
            log.info(f"Using values loaded from {files[spec.name]} for input {spec.name}")
            feed[spec.name] = _read_raw(files[spec.name], spec, shapes[spec.name], log)
            continue
        log.info(f"Using random values for input {spec.name}")
        if "float" in spec.dtype.name:
            feed[spec.name] = np.asarray(random.uniform(-1, 1, shapes[spec.name]), spec.dtype)
    return feed


def _read_raw(path: str, spec: TensorSpec, shape: Shape, log: Log) -> np.ndarray:
    content, size = read_bytes(path), math.prod(shape) * spec.dtype.itemsize
    needs = f"input {spec.name!r} takes {size:,} ({format_shape(shape)} of {spec.dtype})"
    if content.startswith(b"\x93NUMPY"):
        raise DataError(f"{path} is a .npy file, but --loadInputs takes bytes with no header. Write it with `tofile`.")
    if len(content) not in (size, 2 * size):
        raise DataError(f"{path} has {len(content):,} bytes, but {needs}. Check its shape and type.")
    if len(content) != size:
        message = f"{path} has {len(content):,} bytes, but {needs}, so only its first half is read."
        log.warn("input-size", message, "If it holds a wider type, these values are nonsense: convert it.")
    return np.frombuffer(content[:size], spec.dtype).reshape(shape).copy()
