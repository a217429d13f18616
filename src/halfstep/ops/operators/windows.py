"""The windows that convolutions and pools slide: their padding, and how many fit along an axis."""

from typing import Any

from halfstep.ir.graph import Node, Shape
from halfstep.ir.limits import check_tensor_size
from halfstep.ir.sizes.arithmetic import divide_up, is_fixed, largest, upper_bound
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
    if b.attribute("auto_pad", "").startswith("SAME"):  # The same totals, written so that their bounds show.
        axes = zip(totals, sizes, kernel, strides, dilations, strict=True)
        totals = [each if is_fixed(each) else (k - 1) * gap - (size - 1) % step for each, size, k, step, gap in axes]
    stated = stated_pads(b, [largest(total, 0) for total in totals])
    require(all(pad >= 0 for pair in stated for pad in pair), "its padding is negative")
    pads = tuple(
        (before, _padding_after(b, total - before, after, stride))
        for (before, after), total, stride in zip(stated, totals, strides, strict=True)
    )
    padded = (size + before + after for size, (before, after) in zip(sizes, pads, strict=True))
    check_tensor_size(f"{b.node.inputs[0]}, padded", b.input(0).tensor.dtype, (*b.input(0).shape[:2], *padded))
    return Window(kernel, strides, dilations, pads), stated


def _padding_after(b: Builder, needed: int, stated: int, stride: int) -> int:
    """What the last window needs, or the most that it can need if that changes with a free dimension."""
    if is_fixed(needed):
        return max(needed, 0)
    most = upper_bound(stated)
    if b.attribute("ceil_mode") or needed > most:  # A pool's one window may also overhang a small input.
        most += stride - 1
    return most if needed <= most else int(needed)


def window_count(node: Node, size: int, reach: int, before: int, after: int, stride: int) -> int:
    """The outputs along an axis. A window that would start in the padding is dropped."""
    if node.attributes.get("auto_pad", "").startswith("SAME"):
        return divide_up(size, stride)
    if not node.attributes.get("ceil_mode"):
        return (size + before + after - reach) // stride + 1
    count = divide_up(size + before + after - reach, stride) + 1
    may_start_in_padding = after + stride > reach
    return count - ((count - 1) * stride >= size + before) if may_start_in_padding and count else count


def window_axes(node: Node, shape: PartialShape, kernel: PartialShape) -> list[tuple[Any, ...]]:
    """For each spatial axis: its size, the dilated kernel's, the padding before and after, and the stride."""
    rank = len(kernel)
    pads = node.attributes.get("pads") or (0,) * 2 * rank
    strides, dilations = (node.attributes.get(key) or (1,) * rank for key in ("strides", "dilations"))
    reaches = [size and (size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=False)]
    return list(zip(shape[2:], reaches, pads[:rank], pads[rank:], strides, strict=False))
