"""Write ONNX Runtime's operators on weights that are quantised in blocks as a blocked DQ and the float operator."""

from collections.abc import Sequence

import numpy as np

from halfstep.ir.blocks import ROUNDED_BLOCKS, SCALE_TYPES, fit_in_blocks, rounding_steps
from halfstep.ir.graph import Node
from halfstep.ir.nibbles import INT4, NIBBLE_TYPES, UINT4, compact, nibbles_in
from halfstep.ir.quantization import DEQUANTIZE
from halfstep.passes.editor import Editor, Steps

_BITS = (2, 4, 8)
_INPUT_IN_BYTES = 4


def expand_blocked(editor: Editor, node: Node) -> Sequence[Node] | None:
    """Only with constant weights whose parts fit each other. Other nodes stay for ONNX Runtime."""
    expand = {"MatMulNBits": _matmul, "GatherBlockQuantized": _gather}.get(node.op)
    if node.domain != "com.microsoft" or not expand or not all(type(each) is int for each in node.attributes.values()):
        return None
    steps = Steps(editor, node)
    return steps.finish(main) if (main := expand(editor, node, steps)) else None


def _matmul(editor: Editor, node: Node, steps: Steps) -> str | None:
    """Of the roundings that `accuracy_level` allows the input, only that to bytes saves time."""
    x, packed_name, scale_name, zero_name, groups, bias = node.padded_inputs(6)
    depth, outputs, block = (node.attributes.get(key, 0) for key in ("K", "N", "block_size"))
    bits = node.attributes.get("bits", 4)
    if min(depth, outputs, block) < 1 or bits not in _BITS or node.attributes.get("weight_prepacked"):
        return None
    if not all(name in editor.constants for name in (packed_name, scale_name, *filter(None, (zero_name, groups)))):
        return None
    packed, scale, blocks = editor.constants[packed_name], editor.constants[scale_name], -(-depth // block)
    if packed.dtype != np.uint8 or 8 * packed.size != outputs * blocks * block * bits or packed.size % outputs:
        return None
    if scale.dtype not in SCALE_TYPES or scale.size != outputs * blocks:
        return None
    if groups and not np.array_equal(editor.constants[groups].ravel()[:depth], np.arange(depth) // block):
        return None
    zero = None
    if zero_name and (zero := _zero_points(editor.constants[zero_name], outputs, blocks, bits)) is None:
        return None
    operands = _narrow(packed.reshape(outputs, -1), depth, zero, bits)
    weights = steps.add("Transpose", _dequantized(steps, *operands, scale.reshape(outputs, blocks), 1, block))
    if node.attributes.get("accuracy_level") == _INPUT_IN_BYTES and block in ROUNDED_BLOCKS:
        x = _rounded(editor, steps, x, depth, block)
    product = steps.add("MatMul", x, weights)
    if bias:
        steps.add("Add", product, bias)
    return product


def _rounded(editor: Editor, steps: Steps, x: str, depth: int, block: int) -> str:
    def add(op: str, *inputs: str | np.ndarray) -> str:
        return steps.add(op, *(each if isinstance(each, str) else steps.constant(each, None) for each in inputs))

    rank, dtype = editor.rank(x), editor.dtype(x)
    if not rank or dtype not in SCALE_TYPES:
        return x
    if dtype == np.float32:
        return rounding_steps(add, x, rank, depth, block)
    return steps.cast(rounding_steps(add, steps.cast(x, np.float32), rank, depth, block), dtype)


def _gather(editor: Editor, node: Node, steps: Steps) -> str | None:
    """Bytes are packed along their last axis. Values that have a 4-bit type are as ONNX holds them."""
    table_name, indices, scale_name, zero_name = node.padded_inputs(4)
    if not indices or not all(
        name in editor.constants for name in (table_name, scale_name, *filter(None, [zero_name]))
    ):
        return None
    levels, scale, zero = editor.constants[table_name], editor.constants[scale_name], editor.constants.get(zero_name)
    axis, block, bits = (
        node.attributes.get(*each) for each in (("quantize_axis", 1), ("block_size", 128), ("bits", 4))
    )
    if block < 1 or not -levels.ndim <= axis < levels.ndim or scale.dtype not in SCALE_TYPES or not scale.size:
        return None
    axis %= levels.ndim
    if levels.dtype == np.uint8 and bits in _BITS and axis == levels.ndim - 1 == scale.ndim - 1:
        if zero is not None:
            if (zero := _zero_points(zero, scale.size // scale.shape[-1], scale.shape[-1], bits)) is None:
                return None
            zero = zero.reshape(scale.shape)
        levels, zero = _narrow(levels, levels.shape[-1] * 8 // bits, zero, bits)
    elif levels.dtype not in NIBBLE_TYPES:
        return None
    if not fit_in_blocks(levels, scale, zero, axis, block):
        return None
    table = _dequantized(steps, levels, zero, scale, axis, block)
    return steps.add("Gather", table, indices, axis=node.attributes.get("gather_axis", 0))


def _unpacked(packed: np.ndarray, bits: int) -> np.ndarray:
    """Along the last axis. A byte's lowest bits come first."""
    parts = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(parts, -1).reshape(*packed.shape[:-1], packed.shape[-1] * len(parts))


def _zero_points(zero: np.ndarray, rows: int, blocks: int, bits: int) -> np.ndarray | None:
    """They are packed, with each row in whole bytes, or are floats. A DQ takes only those that are levels."""
    if zero.dtype == np.uint8:
        fits = zero.size == rows * -(-blocks * bits // 8)
        return _unpacked(zero.reshape(rows, -1), bits)[:, :blocks] if fits else None
    fits = zero.dtype in SCALE_TYPES and zero.size == rows * blocks and bool(np.isin(zero, np.arange(2**bits)).all())
    return zero.reshape(rows, blocks).astype(np.uint8) if fits else None


def _narrow(packed: np.ndarray, depth: int, zero: np.ndarray | None, bits: int) -> tuple[np.ndarray, np.ndarray | None]:
    """The first `depth` levels of each row. Without zero points the middle one is zero, so they become signed."""
    if bits == 4 and packed.ndim == 2 and 2 * packed.shape[1] == depth:
        return (
            (nibbles_in(packed, INT4, 0x88), None) if zero is None else (nibbles_in(packed, UINT4), zero.astype(UINT4))
        )
    levels = _unpacked(packed, bits)[..., :depth]
    if zero is None:
        signed = (levels - np.uint8(2 ** (bits - 1))).view(np.int8)
        return signed.astype(np.int8 if bits == 8 else INT4), None
    dtype = np.uint8 if bits == 8 else UINT4
    return levels.astype(dtype), zero.astype(dtype)


def _dequantized(
    steps: Steps, levels: np.ndarray, zero: np.ndarray | None, scale: np.ndarray, axis: int, block: int
) -> str:
    operands = (steps.constant(each, None) for each in (compact(levels), scale, zero) if each is not None)
    return steps.add(DEQUANTIZE, *operands, axis=axis, block_size=block)
