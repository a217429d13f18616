"""How a graph holds weights that have a scale for each block, and rounds the inputs that meet them to bytes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from halfstep.ir.graph import Graph, Node
from halfstep.ir.nibbles import NIBBLE_TYPES, compact
from halfstep.ir.quantization import DEQUANTIZE
from halfstep.ir.writer import GraphWriter

TOP_LEVEL = 127.0
"""What the largest magnitude in a block of an input is rounded to."""
LEAST_TOP = 1e-30
"""Stands in for a smaller largest magnitude, whose reciprocal might overflow."""
ROUNDED_BLOCKS = range(16, 257, 16)
"""The sizes of block in which kernels round an input."""
SCALE_TYPES = (np.float32, np.float16)

_LEVEL_TYPES = (*NIBBLE_TYPES, np.dtype(np.int8), np.dtype(np.uint8))
_BLOCK_MULTIPLE = 16
_MOST_STEPS_AFTER = 4


@dataclass(frozen=True, eq=False)
class BlockedWeights:
    """A matrix of (levels - zero_points) * scales, in which each scale serves `block` neighbours along `axis`."""

    levels: np.ndarray
    scales: np.ndarray
    zero_points: np.ndarray | None
    axis: int
    block: int
    nodes: tuple[Node, ...]
    """Those that make it from the constants."""

    @property
    def bits(self) -> int:
        return bits_of(self.levels.dtype)

    def transposed(self) -> "BlockedWeights":
        zero_points = None if self.zero_points is None else self.zero_points.T
        return replace(self, levels=self.levels.T, scales=self.scales.T, zero_points=zero_points, axis=1 - self.axis)


class RoundedBlocks(NamedTuple):
    """`source` rounded to 255 levels, with a scale for each `block` values along its last axis."""

    source: str
    block: int
    nodes: tuple[Node, ...]


def bits_of(levels: np.dtype) -> int:
    return 4 if levels in NIBBLE_TYPES else 8


def fit_in_blocks(
    levels: np.ndarray, scales: np.ndarray, zero_points: np.ndarray | None, axis: int, block: int
) -> bool:
    """Whether there is a scale for each block, and a zero point of the levels' type if there are any."""
    blocks = tuple(-(-size // block) if each == axis else size for each, size in enumerate(levels.shape))
    zero_points_fit = zero_points is None or (zero_points.shape, zero_points.dtype) == (blocks, levels.dtype)
    return scales.shape == blocks and zero_points_fit


def store_blocks(
    writer: GraphWriter, hint: str, levels: np.ndarray, scales: np.ndarray, zero_points: np.ndarray | None
) -> tuple[str, ...]:
    """The names of the new constants."""
    names = [writer.fresh(f"{hint}/levels"), writer.new_constant(f"{hint}/scales", scales)]
    writer.constants[names[0]] = compact(levels)
    if zero_points is not None:
        names.append(writer.new_constant(f"{hint}/zero_points", zero_points))
    return tuple(names)


def write_blocked_weights(writer: GraphWriter, hint: str, stored: tuple[str, ...], axis: int, block: int) -> str:
    """An FP32 tensor of what `store_blocks` gave. FP16 scales are widened first, as a DQ gives its scales' type."""
    levels, scales, *zero_points = stored
    if writer.constants[scales].dtype != np.float32:
        scales = writer.insert("Cast", f"{hint}/wide_scales", scales, to=TensorProto.FLOAT)
    return writer.insert(DEQUANTIZE, f"{hint}/dequantized", levels, scales, *zero_points, axis=axis, block_size=block)


def blocked_weights_of(graph: Graph, tensor: str) -> BlockedWeights | None:
    """What a DQ of constants makes, perhaps through transposes and widening casts. None if no kernel could read it."""
    after: list[Node] = []
    while node := _writer(graph, tensor, "Transpose") or _cast_to_fp32(graph, tensor):
        if tuple(node.attributes.get("perm", (1, 0))) != (1, 0) or len(after) == _MOST_STEPS_AFTER:
            return None
        after, tensor = [node, *after], node.inputs[0]
    if not (node := _writer(graph, tensor, DEQUANTIZE)) or not (found := _dequantized(graph, node)):
        return None
    found = replace(found, nodes=(*found.nodes, *after))
    return found.transposed() if sum(each.op == "Transpose" for each in after) % 2 else found


def _dequantized(graph: Graph, node: Node) -> BlockedWeights | None:
    levels_name, scales_name, zero_name = node.padded_inputs(3)
    widening = _cast_to_fp32(graph, scales_name)
    names = levels_name, widening.inputs[0] if widening else scales_name, zero_name
    levels, scales, zero_points = map(graph.constants.get, names)
    axis, block = node.attributes.get("axis", 1), node.attributes.get("block_size", 0)
    if levels is None or scales is None or (zero_name and zero_points is None):
        return None
    if levels.dtype not in _LEVEL_TYPES or scales.dtype not in SCALE_TYPES or levels.ndim != 2 or not levels.size:
        return None
    if block < 1 or block % _BLOCK_MULTIPLE or not -2 <= axis < 2 or node.attributes.get("output_dtype"):
        return None
    axis %= 2
    if not fit_in_blocks(levels, scales, zero_points, axis, block):
        return None
    # A block that is longer than its axis would only be padded.
    block = min(block, max(-(-levels.shape[axis] // _BLOCK_MULTIPLE) * _BLOCK_MULTIPLE, ROUNDED_BLOCKS[-1]))
    return BlockedWeights(levels, scales, zero_points, axis, block, (widening, node) if widening else (node,))


def _writer(graph: Graph, tensor: str, op: str) -> Node | None:
    node = graph.producers.get(tensor)
    return node if node and (node.op, node.domain) == (op, "") and node.inputs and not node.plugins else None


def _cast_to_fp32(graph: Graph, tensor: str) -> Node | None:
    node = _writer(graph, tensor, "Cast")
    return node if node and node.attributes.get("to") == TensorProto.FLOAT else None


def levels_and_steps(x: np.ndarray, block: int) -> tuple[np.ndarray, np.ndarray]:
    """The rounding of an input: whole numbers [..., blocks, block], with zeros past the end, and each block's step."""
    padded = np.pad(x.astype(np.float32), [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % block)])
    blocks = padded.reshape(*x.shape[:-1], padded.shape[-1] // block, block)
    top = np.maximum(np.abs(blocks).max(-1, keepdims=True), np.float32(LEAST_TOP))
    return np.rint(blocks * (np.float32(TOP_LEVEL) / top)), top / np.float32(TOP_LEVEL)


def rounded_blocks(x: np.ndarray, block: int) -> np.ndarray:
    """What the nodes of `write_rounded_blocks` compute."""
    levels, steps = levels_and_steps(x, block)
    return (levels * steps).reshape(*x.shape[:-1], levels.shape[-2] * block)[..., : x.shape[-1]]


def rounding_steps(add: Callable[..., Any], x: Any, rank: int, depth: int, block: int) -> Any:
    """Calls `add(op, *inputs)` for each node of the rounding, with arrays for its constants."""

    def integers(*values: int) -> np.ndarray:
        return np.array(values, np.int64)

    missing, kept, top_level = -depth % block, [0] * (rank - 1), np.array(TOP_LEVEL, np.float32)
    padded = add("Pad", x, integers(*[0] * (2 * rank - 1), missing)) if missing else x
    blocks = add("Reshape", padded, integers(*kept, (depth + missing) // block, block))
    top = add("Max", add("ReduceMax", add("Abs", blocks), integers(-1)), np.array(LEAST_TOP, np.float32))
    levels = add("Round", add("Mul", blocks, add("Div", top_level, top)))
    rounded = add("Reshape", add("Mul", levels, add("Div", top, top_level)), integers(*kept, depth + missing))
    return add("Slice", rounded, integers(0), integers(depth), integers(-1)) if missing else rounded


def write_rounded_blocks(writer: GraphWriter, tensor: str, rank: int, depth: int, block: int) -> str:
    """The FP32 tensor, whose last axis has `depth` values, as it would be after passing through bytes."""

    def add(op: str, *inputs: str | np.ndarray) -> str:
        names = (each if isinstance(each, str) else writer.constant("blocks/number", each) for each in inputs)
        return writer.insert(op, f"{tensor}/blocks/{op}", *names)

    return rounding_steps(add, tensor, rank, depth, block)


class _Step(NamedTuple):
    op: str
    inputs: tuple["_Step | str | np.ndarray", ...]


_CHAIN = ("Reshape", "Mul", "Round", "Mul", "Reshape")
_DEFAULTS = {"allowzero": 0, "keepdims": 1, "mode": "constant", "noop_with_empty_axes": 0}


def rounded_blocks_of(graph: Graph, tensor: str) -> RoundedBlocks | None:
    """If the tensor is made by just the nodes of `rounding_steps`, or is their result cast back to FP16."""
    if (cast := _writer(graph, tensor, "Cast")) and cast.attributes.get("to") == TensorProto.FLOAT16:
        found = _rounded(graph, cast.inputs[0])
        return found._replace(nodes=(*found.nodes, cast)) if found and _cast_to_fp32(graph, found.source) else None
    return _rounded(graph, tensor)


def _rounded(graph: Graph, tensor: str) -> RoundedBlocks | None:
    """The chain of first inputs gives the sizes, and the steps for those sizes are then compared whole."""
    chain, source, cut = {}, tensor, _writer(graph, tensor, "Slice")
    for op in ("Slice", *_CHAIN, "Pad") if cut else _CHAIN:
        if not (node := _writer(graph, source, op)):
            return None
        chain[op], source = node, node.inputs[0]
    shape = graph.constants.get(chain["Reshape"].inputs[-1])
    if shape is None or shape.ndim != 1 or shape.size < 2 or (block := int(shape[-1])) not in ROUNDED_BLOCKS:
        return None
    end = graph.constants.get(cut.padded_inputs(3)[2]) if cut else shape[-2] * shape[-1:]
    if end is None or end.size != 1:
        return None
    last = rounding_steps(lambda op, *inputs: _Step(op, inputs), source, shape.size - 1, int(end.item()), block)
    nodes: dict[Node, None] = {}
    return RoundedBlocks(source, block, tuple(nodes)) if _matches(graph, tensor, last, nodes) else None


def _matches(graph: Graph, tensor: str, wanted: _Step | str | np.ndarray, nodes: dict[Node, None]) -> bool:
    if isinstance(wanted, str):
        return tensor == wanted
    if isinstance(wanted, np.ndarray):
        given = graph.constants.get(tensor)
        return given is not None and (given.dtype, given.tolist()) == (wanted.dtype, wanted.tolist())
    node = _writer(graph, tensor, wanted.op)
    if not node or len(node.inputs) != len(wanted.inputs):
        return False
    if any(_DEFAULTS.get(key) != value for key, value in node.attributes.items()):
        return False
    if not all(_matches(graph, name, each, nodes) for name, each in zip(node.inputs, wanted.inputs, strict=True)):
        return False
    nodes[node] = None
    return True
