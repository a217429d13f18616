"""The shapes and values of the inputs that the flags ask for."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import cycle
from typing import NamedTuple, TypeVar

import numpy as np

from halfstep.errors import DataError, UsageError
from halfstep.ir.feeds import check_feed, check_values, format_shape
from halfstep.ir.graph import Graph, Shape, TensorSpec, ValueRange
from halfstep.ir.limits import check_tensor_size
from halfstep.ops.shapes import check_tunable, default_shapes
from halfstep.runtime.file import EngineFile
from halfstep.runtime.synthetic_inputs import synthetic_feed
from halfstep.tensorrt.trtexec.exports import type_name
from halfstep.tensorrt.trtexec.flags import Flags, matches
from halfstep.tensorrt.trtexec.log import Log
from halfstep.tensorrt.trtexec.shape_tensors import split_values
from halfstep.text import read_bytes

SHAPE_FLAGS = ("minShapes", "optShapes", "maxShapes", "shapes")

_PLAIN_TYPES = {"fp32": "float32", "fp16": "float16", "int32": "int32", "int64": "int64"}
_Value = TypeVar("_Value")


class Profile(NamedTuple):
    least: dict[str, Shape]
    usual: dict[str, Shape]
    most: dict[str, Shape]
    values: dict[str, ValueRange]
    """Of the shape tensors."""


def build_profile(flags: Flags, graph: Graph, log: Log) -> Profile:
    """Missing ones are filled as trtexec fills them."""
    given = {flag: _shapes_and_values(flag, flags, graph) for flag in SHAPE_FLAGS}
    for flag in ("optShapes", "shapes"):
        check_tunable(f"--{flag}", graph, given[flag][0])
    least, usual, most, running = (shapes | values for shapes, values in given.values())
    implicit = _with_implicit_batch(flags, graph, flags.count("maxBatch", flags.count("batch", 0)))
    profile = Profile({}, implicit, {}, {})
    for name in least | usual | most | running:
        low = (running | most | usual | least)[name]
        best = (running | least | most | usual)[name]
        high = (running | least | usual | most)[name]
        if is_values := any(name in values for _, values in given.values()):
            profile.values[name] = ValueRange(low, best, high)
            check_values(name, best, profile.values[name])
        else:
            profile.least[name], profile.usual[name], profile.most[name] = low, best, high
        shapes = f"MIN={format_shape(low)} OPT={format_shape(best)} MAX={format_shape(high)}"
        if len({name in each for each in (least, usual, most)}) > 1:
            message = f"Only some of the three build shapes were given for {name}, so it has {shapes}."
            log.warn("shapes-filled", message, "Give --minShapes, --optShapes and --maxShapes.")
        subject = "input shape tensor" if is_values else "shape of input tensor"
        log.info(f"Set {subject} {name} for optimization profile 0 to: {shapes}")
    return profile


def _shapes_and_values(flag: str, flags: Flags, graph: Graph) -> tuple[dict[str, Shape], dict[str, Shape]]:
    return split_values(flag, by_input(flag, flags.shapes(flag), graph), graph)


def run_shapes(flags: Flags, graph: Graph, tuned: Mapping[str, Shape], log: Log) -> dict[str, Shape]:
    batch = flags.count("batch", 0)
    given = _with_implicit_batch(flags, graph, batch) | _shapes_and_values("shapes", flags, graph)[0]
    check_tunable("--shapes", graph, given)
    if batch > 1 and not runs_batch(batch, {**default_shapes(graph), **given}):
        log.warn(
            "flag-ignored", f"--batch={batch} is not followed: the model or --shapes sets the batch.", "Leave it out."
        )
    free = {spec.name: {size for size in spec.shape or () if isinstance(size, str)} for spec in graph.inputs}
    resized = {size for name in given for size in free[name]}
    tuned = {name: shape for name, shape in tuned.items() if resized.isdisjoint(free[name])}
    shapes = default_shapes(graph, {**tuned, **given})
    for spec in graph.inputs:
        if (
            spec.name in shapes
            and spec.name not in given
            and spec.max_shape is None
            and spec.shape != shapes[spec.name]
        ):
            log.warn(
                "shapes-filled",
                f"Dynamic dimensions required for input: {spec.name}, but no shapes were provided. "
                f"Automatically overriding shape to: {format_shape(shapes[spec.name])}.",
                "Give --shapes.",
            )
    return shapes


def runs_batch(batch: int, shapes: Mapping[str, Shape]) -> bool:
    return any(shape[:1] == (batch,) for shape in shapes.values())


def by_input(flag: str, given: Mapping[str, _Value], graph: Graph) -> dict[str, _Value]:
    """An exact name beats a pattern, and a later pattern an earlier one."""
    names = [spec.name for spec in graph.inputs]
    values: dict[str, _Value] = {}
    for pattern, value in sorted(given.items(), key=lambda item: item[0] in names):
        if not (matched := [name for name in names if name == pattern or matches(pattern, name)]):
            raise UsageError(f"--{flag} names {pattern!r}, but the model's inputs are {', '.join(map(repr, names))}.")
        values |= dict.fromkeys(matched, value)
    return values


def _with_implicit_batch(flags: Flags, graph: Graph, batch: int) -> dict[str, Shape]:
    """For --batch, and for --uffInput=name,C,H,W, which older models take in place of shapes."""
    sides = {name: sizes for name, *sizes in (text.split(",") for text in flags.all("uffInput"))}
    names = [spec.name for spec in graph.inputs]
    if unknown := [name for name in sides if name not in names]:
        raise UsageError(f"--uffInput names {unknown[0]!r}, but the model's inputs are {', '.join(map(repr, names))}.")
    shapes = {}
    for spec in graph.inputs:
        if (batch or spec.name in sides) and spec.shape and isinstance(spec.shape[0], str):
            if not all(size.isdecimal() for size in sides.get(spec.name, ())):
                raise UsageError(f"--uffInput gives {spec.name!r} sizes that are not numbers. Write NAME,C,H,W.")
            rest = tuple(map(int, sides.get(spec.name, ())))
            if rest and "uffNHWC" not in flags and spec.shape[-1] == rest[0] != spec.shape[1]:
                rest = (*rest[1:], rest[0])
            shapes[spec.name] = (batch or 1, *(rest or default_shapes(graph)[spec.name][1:]))
    return shapes


def make_feed(flags: Flags, file: EngineFile, shapes: Mapping[str, Shape], log: Log) -> dict[str, np.ndarray]:
    """Floats are uniform from -1 to 1, as in trtexec. Its integers, from -128 to 127, are no valid index or mask."""
    graph = file.graph
    values = {spec.name: spec.value_range.usual for spec in graph.inputs if spec.value_range}
    values |= _shapes_and_values("shapes", flags, graph)[1]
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
        if spec.name in values:
            log.info(f"Set input shape tensor {spec.name} to: {format_shape(values[spec.name])}")
            feed |= check_feed(
                [spec], {spec.name: np.squeeze(values[spec.name]) if spec.shape == () else values[spec.name]}
            )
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
