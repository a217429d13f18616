"""The inputs that a run is timed on."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import cycle

import numpy as np

from halfstep.errors import DataError
from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Graph, Shape, TensorSpec
from halfstep.ir.limits import check_tensor_size
from halfstep.runtime.synthetic_inputs import synthetic_feed
from halfstep.tensorrt.trtexec.exports import type_name
from halfstep.tensorrt.trtexec.flags import Flags
from halfstep.tensorrt.trtexec.log import Log
from halfstep.tensorrt.trtexec.shapes import by_input
from halfstep.text import read_bytes

_PLAIN_TYPES = {"fp32": "float32", "fp16": "float16", "int32": "int32", "int64": "int64"}


def make_feed(flags: Flags, graph: Graph, shapes: Mapping[str, Shape], log: Log) -> dict[str, np.ndarray]:
    """Floats are uniform from -1 to 1, as in trtexec. Its integers, from -128 to 127, are no valid index or mask."""
    files = by_input("loadInputs", flags.pairs("loadInputs"), graph)
    for spec in graph.inputs:
        check_tensor_size(spec.name, spec.dtype, shapes.get(spec.name, ()), DataError)
    feed, random = synthetic_feed(graph, shapes, 0), np.random.default_rng(0)
    formats = ",".join(flags.all("inputIOFormats")).split(",")
    for spec, written in zip(graph.inputs, cycle(formats), strict=False):
        if spec.name in files:
            log.info(f"Using values loaded from {files[spec.name]} for input {spec.name}")
            stored = replace(spec, dtype=_stored_type(written, spec))
            feed[spec.name] = read_raw("loadInputs", files[spec.name], stored, shapes[spec.name]).astype(spec.dtype)
            continue
        log.info(f"Using random values for input {spec.name}")
        if "float" in spec.dtype.name:
            feed[spec.name] = np.asarray(random.uniform(-1, 1, shapes[spec.name]), spec.dtype)
    return feed


def _stored_type(io_format: str, spec: TensorSpec) -> np.dtype:
    """--inputIOFormats says how the bytes of --loadInputs are laid out."""
    kind, _, layout = io_format.rpartition(":")
    if layout in ("", "chw") and kind in ("", type_name(np.empty(0, spec.dtype))):
        return spec.dtype
    if layout == "chw" and kind in _PLAIN_TYPES:
        return np.dtype(_PLAIN_TYPES[kind])
    raise DataError(
        f"--loadInputs cannot read {spec.name!r} as {io_format}. Write it as plain {spec.dtype}, and leave out "
        "--inputIOFormats."
    )


def read_raw(flag: str, path: str, spec: TensorSpec, shape: Shape) -> np.ndarray:
    content, size = read_bytes(path), math.prod(shape) * spec.dtype.itemsize
    needs = f"{spec.name!r} takes {size:,} ({format_shape(shape)} of {spec.dtype})"
    if content.startswith(b"\x93NUMPY"):
        raise DataError(f"{path} is a .npy file, but --{flag} takes bytes with no header. Write it with `tofile`.")
    if len(content) != size:
        raise DataError(f"{path} has {len(content):,} bytes, but {needs}. Check its shape and type.")
    return np.frombuffer(content, spec.dtype).reshape(shape)
