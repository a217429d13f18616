"""The geometry that convolution and pooling share."""

from typing import Any

from halfstep.ir.graph import Node, Shape
from halfstep.ir.limits import check_tensor_size
from halfstep.layers.kinds import Window
from halfstep.ops.builder import Builder, require
from halfstep.ops.types import PartialShape


def stated_pads(b: Builder, totals: list[int]) -> list[tuple[int, int]]:
    """The node's padding. `totals` is how much each axis needs when that is left to `auto_pad`."""
    mode = b.attribute("auto_pad", "NOTSET")
    if mode == "SAME_UPPER":
        return [(total // 2, total - total // 2) for total in totals]
    if mode == "SAME_LOWER":
        return [(total - total // 2, total // 2) for total in totals]
    pads = b.attribute("pads") if mode != "VALID" and b.attribute("pads") else [0] * 2 * len(totals)
    return list(zip(pads[: len(totals)], pads[len(totals) :], strict=True))


def strides_and_dilations(b: Builder, rank: int) -> tuple[Shape, Shape]:
    return tuple(b.attribute("strides") or [1] * rank), tuple(b.attribute("dilations") or [1] * rank)


def window_of(b: Builder, sizes: Shape, kernel: Shape) -> tuple[Window, list[tuple[int, int]]]:
    """The window that gives the node's output, and the padding that the node states."""
    strides, dilations = strides_and_dilations(b, len(kernel))
    totals = [
        (count - 1) * stride + (extent - 1) * dilation + 1 - size
        for size, count, extent, stride, dilation in zip(sizes, b.shape[2:], kernel, strides, dilations, strict=True)
    ]
    stated = stated_pads(b, [max(total, 0) for total in totals])
    require(min(min(pair) for pair in stated) >= 0, "its padding is negative")
    pads = tuple((before, max(total - before, 0)) for (before, _), total in zip(stated, totals, strict=True))
    padded = (size + before + after for size, (before, after) in zip(sizes, pads, strict=True))
    check_tensor_size(f"{b.node.inputs[0]}, padded", b.input(0).tensor.dtype, (*b.input(0).shape[:2], *padded))
    return Window(kernel, strides, dilations, pads), stated


def window_axes(node: Node, shape: PartialShape, kernel: PartialShape) -> list[tuple[Any, ...]]:
    """For each spatial axis: its size, the dilated kernel's, the padding before and after, and the stride."""
    rank = len(kernel)
    pads = node.attributes.get("pads") or (0,) * 2 * rank
    strides, dilations = (node.attributes.get(key) or (1,) * rank for key in ("strides", "dilations"))
    reaches = [size and (size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=False)]
    return list(zip(shape[2:], reaches, pads[:rank], pads[rank:], strides, strict=False))
