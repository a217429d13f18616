"""The input shapes that the flags ask for."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from halfstep.errors import UsageError
from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Graph, Shape
from halfstep.ops.shapes import default_shapes
from halfstep.tensorrt.trtexec.flags import Flags, matches
from halfstep.tensorrt.trtexec.log import Log

_Value = TypeVar("_Value")


class Profile(NamedTuple):
    least: dict[str, Shape]
    usual: dict[str, Shape]
    most: dict[str, Shape]


def build_profile(flags: Flags, graph: Graph, log: Log) -> Profile:
    """Missing ones are filled as trtexec fills them."""
    least, usual, most = (_by_input(flags, name, graph) for name in ("minShapes", "optShapes", "maxShapes"))
    running = _by_input(flags, "shapes", graph)
    profile = Profile({}, _with_implicit_batch(flags, graph, flags.count("maxBatch", flags.count("batch", 0))), {})
    for name in least | usual | most | running:
        low = (running | most | usual | least)[name]
        best = (running | least | most | usual)[name]
        high = (running | least | usual | most)[name]
        profile.least[name], profile.usual[name], profile.most[name] = low, best, high
        shapes = f"MIN={format_shape(low)} OPT={format_shape(best)} MAX={format_shape(high)}"
        if len({name in each for each in (least, usual, most)}) > 1:
            message = f"Only some of the three build shapes were given for {name}, so it has {shapes}."
            log.warn("shapes-filled", message, "Give --minShapes, --optShapes and --maxShapes.")
        log.info(f"Set shape of input tensor {name} for optimization profile 0 to: {shapes}")
    return profile


def run_shapes(flags: Flags, graph: Graph, tuned: Mapping[str, Shape], log: Log) -> dict[str, Shape]:
    given = _with_implicit_batch(flags, graph, flags.count("batch", 0)) | _by_input(flags, "shapes", graph)
    batch = flags.count("batch", 0)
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


def _by_input(flags: Flags, flag: str, graph: Graph) -> dict[str, Shape]:
    return by_input(flag, flags.shapes(flag), graph)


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
