"""Rotary position embeddings, ONNX's and ONNX Runtime's."""

from halfstep.ir.graph import Node
from halfstep.passes.editor import Editor, Steps
from halfstep.passes.fused.heads import has_only, head_depth, known_size

_KINDS: dict[str, type] = dict.fromkeys(("interleaved", "num_heads", "rotary_embedding_dim"), int)


def rotary(editor: Editor, node: Node, steps: Steps) -> str | None:
    x, cos, sin, positions = node.padded_inputs(4)
    if not has_only(node, _KINDS) or (editor.rank(x) == 3 and node.attributes.get("num_heads", 0) < 1):
        return None
    return _rotate_input(editor, node, steps, cos, sin, positions)


def microsoft_rotary(editor: Editor, node: Node, steps: Steps) -> str | None:
    """A lone position is that of the first token."""
    x, positions, cos, sin = node.padded_inputs(4)
    if not has_only(node, _KINDS, is_packed_batching=0, scale=1.0) or not (cos and sin):
        return None
    if editor.rank(positions) in (0, 1):
        following = steps.add(
            "Add", steps.count_to(steps.size(x, -2)), steps.add("Reshape", positions, steps.integers(1))
        )
        return _rotate_input(editor, node, steps, cos, sin, steps.unsqueeze(following, 0))
    return _rotate_input(editor, node, steps, cos, sin, positions) if editor.rank(positions) == 2 else None


def _rotate_input(editor: Editor, node: Node, steps: Steps, cos: str, sin: str, positions: str) -> str | None:
    x, options = node.inputs[0], node.attributes
    rank, heads, half = editor.rank(x), options.get("num_heads", 0), known_size(editor, cos, -1)
    depth = known_size(editor, x, -1) if rank == 4 else head_depth(editor, x, heads) if heads > 0 else half and 2 * half
    width = options.get("rotary_embedding_dim") or depth
    if rank not in (3, 4) or (half and width and 2 * half != width):
        return None
    if rank == 3 and heads < 1 and options.get("rotary_embedding_dim"):
        return None
    editor.known.types.setdefault(node.outputs[0], editor.known.types[x])  # The tables may be an If's, with no types.

    if rank == 3:
        x = steps.add("Reshape", x, _split_shape(editor, steps, x, heads, cos))
    if positions:
        cos, sin = (steps.add("Gather", table, positions) for table in (cos, sin))
    cos, sin = (steps.unsqueeze(angles, 1 if rank == 4 else 2) for angles in (cos, sin))
    is_whole = not options.get("rotary_embedding_dim") or width == depth
    result = rotated(steps, x, cos, sin, bool(options.get("interleaved")), is_whole)
    if rank == 3:
        steps.add("Reshape", result, steps.integers(0, 0, known_size(editor, node.inputs[0], 2) or -1))
    return result


def _split_shape(editor: Editor, steps: Steps, x: str, heads: int, cos: str) -> str:
    """Without a count of heads, each is as deep as the angles turn."""
    if heads > 0:
        return steps.integers(0, 0, heads, head_depth(editor, x, heads) or -1)
    depth = steps.add("Mul", steps.size(cos, -1), steps.integers(2))
    return steps.add("Concat", steps.integers(0, 0), steps.add("Div", steps.size(x, -1), depth), depth, axis=0)


def rotated(steps: Steps, x: str, cos: str, sin: str, is_interleaved: bool, is_whole: bool) -> str:
    """`x` has four axes. Each angle turns one pair along the last, and what lies beyond the pairs stays as it is."""
    half = steps.size(cos, -1)
    width = steps.add("Add", half, half)
    if is_interleaved:
        first, second = (steps.slice(x, -1, start, width, 2) for start in range(2))
    else:
        first, second = steps.slice(x, -1, 0, half), steps.slice(x, -1, half, width)
    pieces = [
        steps.add("Sub", steps.add("Mul", first, cos), steps.add("Mul", second, sin)),
        steps.add("Add", steps.add("Mul", first, sin), steps.add("Mul", second, cos)),
    ]
    if is_interleaved:
        pairs = steps.add("Concat", *(steps.unsqueeze(piece, -1) for piece in pieces), axis=-1)
        pieces = [steps.add("Reshape", pairs, steps.add("Concat", steps.integers(0, 0, 0), width, axis=0))]
    if not is_whole:
        pieces.append(steps.slice(x, -1, width))
    return steps.add("Concat", *pieces, axis=-1)
