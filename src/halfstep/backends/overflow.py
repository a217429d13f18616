"""What a call does when a finite value is rounded to infinity in FP16."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from halfstep.backends.segments import SegmentCall, Segments
from halfstep.errors import Fp16OverflowError
from halfstep.layers.kinds import Concat, Layer
from halfstep.layers.tensor import F16
from halfstep.lowering.overflow import WatchedSegment, is_planned_rounding, overflows

_is_ignored = ContextVar("overflow_is_ignored", default=False)
is_overflow_ignored = _is_ignored.get


@contextmanager
def overflow_ignored() -> Iterator[None]:
    """This thread's calls go on with the infinity, as those on made-up inputs must. It is also a decorator."""
    token = _is_ignored.set(True)
    try:
        yield
    finally:
        _is_ignored.reset(token)


def overflow_error(layer: Layer, layers: Sequence[Layer], preface: str = "") -> Fp16OverflowError:
    """`layers` are the whole network's."""
    readers = _readers(layer, layers)
    own, reading = _user_nodes([layer]), _user_nodes(readers)
    names = [_head(each) for each in readers]
    place = f"layer {_head(layer)!r}" if own or not readers else f"the input of layer {names[0]!r}"
    if any(is_planned_rounding(node) for each in layers for node in each.nodes):
        flags = " ".join(f"--layer-precision {f'{name}=fp32'!r}" for name in names or [_head(layer)])
        way_out = f"Build the engine with --calib and data like this, or with --precision bf16, or add {flags}."
    else:
        way_out = "The model itself is float16. Check the inputs' scale, or export it in float32 or bfloat16."
    message = f"{preface}FP16 overflow in {place}: a value passed 65504 in size, and became infinite. {way_out}"
    return Fp16OverflowError(message, own or reading, reading)


def _user_nodes(layers: Sequence[Layer]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for layer in layers for node in layer.nodes for name in node.user_names))


def _head(layer: Layer) -> str:
    """A name for the layer that --layer-precision takes."""
    named = [node.name for node in layer.nodes if node.user_names]
    return layer.name if layer.name in named or not named else named[0]


def _readers(layer: Layer, layers: Sequence[Layer]) -> list[Layer]:
    """The layers that compute with what this one rounds. In a plan it is their precision that asks for FP16."""
    rounded = {tensor for tensor in layer.outputs if tensor.dtype == F16}
    epilogue = layer.epilogue
    reads_its_own = not rounded or any(epilogue.steps[arg].watch for step in epilogue.steps for arg in step.args)
    readers = [layer] if reads_its_own and _user_nodes([layer]) else []
    for each in layers:
        if any(tensor.root in rounded for tensor in each.reads):
            if isinstance(each.core, Concat) or not _user_nodes([each]):
                rounded.update(each.outputs)
            else:
                readers.append(each)
    return readers


def watched_call(segments: Segments, layer: Layer, layers: Sequence[Layer]) -> SegmentCall:
    """A segment's call. ONNX Runtime also hands back what a plan's Casts in it round, to be looked through here."""
    segment = layer.core
    if not isinstance(segment, WatchedSegment):
        return segments.call_for(layer)
    made = {name for node in segment.nodes for name in node.outputs}
    shown = tuple(dict.fromkeys([*segment.output_names, *(name for name, _ in segment.rounded if name in made)]))
    show = segments.call_for(replace(layer, core=replace(segment, output_names=shown)))

    def call(inputs: Sequence[Any]) -> list[Any]:
        results = show(inputs)
        seen = dict(zip(segment.input_names + shown, [*inputs, *results], strict=True))
        for name, watch in () if is_overflow_ignored() else segment.rounded:
            if name in seen and overflows(seen[name], watch):
                raise overflow_error(_around(layer, name), layers)
        return results[: len(layer.outputs)]

    return call


def _around(segment: Layer, tensor: str) -> Layer:
    """The part of a segment that rounds a tensor and computes with it."""
    reached, nodes = {tensor}, []
    for node in segment.nodes:
        if not reached.isdisjoint(node.inputs) and (tensor not in node.inputs or is_planned_rounding(node)):
            nodes.append(node)
            reached.update(() if node.user_names else node.outputs)
    return replace(segment, nodes=tuple(nodes))
