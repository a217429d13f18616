"""Between [batch, tokens, width] and [batch, heads, tokens, depth], and the checks that such operators share."""

from collections.abc import Mapping

from halfstep.ir.graph import Node
from halfstep.passes.editor import Editor, Steps

SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)
_LARGEST_ATTRIBUTE = 2**31 - 1


def has_only(node: Node, kinds: Mapping[str, type], **fixed: object) -> bool:
    """Whether each attribute is of its kind, or else has its `fixed` value. A later one may change the meaning."""
    if any(isinstance(value, int) and abs(value) > _LARGEST_ATTRIBUTE for value in node.attributes.values()):
        return False
    return all(
        isinstance(value, kinds[key]) if key in kinds else type(value) is type(fixed.get(key)) and value == fixed[key]
        for key, value in node.attributes.items()
    )


def known_size(editor: Editor, tensor: str, axis: int) -> int | None:
    shape = editor.known.shape(tensor) or ()
    return shape[axis] if -len(shape) <= axis < len(shape) else None


def head_depth(editor: Editor, tensor: str, heads: int) -> int | None:
    width = known_size(editor, tensor, -1)
    return width // heads if width and width % heads == 0 else None


def split_heads(steps: Steps, x: str, heads: int, depth: int | None) -> str:
    """Without the depth, an empty tensor cannot be split."""
    return steps.add(
        "Transpose", steps.add("Reshape", x, steps.integers(0, 0, heads, depth or -1)), perm=SWAP_HEADS_AND_TOKENS
    )


def join_heads(steps: Steps, x: str, width: int | None) -> str:
    return steps.add(
        "Reshape", steps.add("Transpose", x, perm=SWAP_HEADS_AND_TOKENS), steps.integers(0, 0, width or -1)
    )
