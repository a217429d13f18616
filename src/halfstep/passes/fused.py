"""Write fused operators, ONNX's newer ones and ONNX Runtime's own, as the plain nodes that lowering fuses itself.

Forms that are not simple to write out stay for ONNX Runtime.
"""

import math
import string
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from halfstep.ir.graph import Node
from halfstep.ir.quantization import QDQ_OPS
from halfstep.ir.tensors import onnx_type
from halfstep.passes.editor import Editor, Steps

_MICROSOFT = "com.microsoft"
_FLOATS = (np.float32, np.float16)
_END = np.iinfo(np.int64).max

Expansion = Callable[[Editor, Node, Steps], str | None]
"""Adds the steps and returns the main one's output, or returns None to leave the node alone."""


def expand_fused(editor: Editor, node: Node) -> Sequence[Node] | None:
    if node.domain == _MICROSOFT and node.op in QDQ_OPS:
        return [replace(node, domain="")]
    expansion = _EXPANSIONS.get((node.domain, node.op))
    if not expansion or not node.inputs or editor.dtype(node.inputs[0]) not in _FLOATS:
        return None
    steps = Steps(editor, node)
    replacement = steps.finish(main) if (main := expansion(editor, node, steps)) else []
    made = {name for step in replacement for name in step.outputs}
    return replacement if main and not any(map(editor.is_read, set(node.outputs) - made)) else None


def _gelu(editor: Editor, node: Node, steps: Steps) -> str:
    x = steps.add("Add", *node.inputs) if any(node.inputs[1:]) else node.inputs[0]
    return steps.add("Gelu", x, approximate="tanh" if node.op == "FastGelu" else "none")


def _swish(editor: Editor, node: Node, steps: Steps) -> str:
    x, alpha = node.inputs[0], node.attributes.get("alpha", 1.702 if node.op == "QuickGelu" else 1)
    return steps.add("Mul", x, steps.add("Sigmoid", _times(steps, x, alpha, editor.dtype(x))))


def _times(steps: Steps, x: str, factor: float, dtype: np.dtype | None) -> str:
    """A factor that would be subnormal or infinite in `dtype` is applied in steps, the first of them powers of two."""
    limits = np.finfo(np.dtype(dtype))
    while factor and math.isfinite(factor) and not float(limits.tiny) <= abs(factor) <= float(limits.max):
        step = float(limits.tiny) ** (1 if abs(factor) < 1 else -1)
        x, factor = steps.add("Mul", x, steps.constant(step, dtype)), factor / step
    return x if factor == 1 else steps.add("Mul", x, steps.constant(factor, dtype))


def _fused_matmul(editor: Editor, node: Node, steps: Steps) -> str | None:
    if node.attributes.get("transBatchA") or node.attributes.get("transBatchB"):
        return None
    operands = []
    for name, key in zip(node.inputs, ("transA", "transB"), strict=False):
        if node.attributes.get(key) and (rank := editor.rank(name)) != 1:
            if rank is None:
                return None
            name = steps.add("Transpose", name, perm=(*range(rank - 2), rank - 1, rank - 2))
        operands.append(name)
    matmul = steps.add("MatMul", *operands)
    _times(steps, matmul, node.attributes.get("alpha", 1), editor.dtype(node.inputs[0]))
    return matmul


def _with_activation(editor: Editor, node: Node, steps: Steps) -> str | None:
    """FusedConv, whose fourth input is added before the activation, and FusedGemm."""
    activation = node.attributes.get("activation")
    parameters = node.attributes.get("activation_params") or tuple(
        node.attributes[key] for key in ("activation_alpha", "activation_beta") if key in node.attributes
    )
    if activation not in (None, "Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid", "Clip"):
        return None
    attributes = {key: value for key, value in node.attributes.items() if not key.startswith("activation")}
    layer = steps.add(node.op.removeprefix("Fused"), *node.inputs[:3], **attributes)
    total = steps.add("Add", layer, node.inputs[3]) if any(node.inputs[3:]) else layer
    if activation == "Clip":
        steps.add("Clip", total, *(steps.constant(bound, editor.dtype(node.inputs[0])) for bound in parameters))
    elif activation:
        keys = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")}.get(activation, ())
        steps.add(activation, total, **dict(zip(keys, parameters, strict=False)))
    return layer


def _rms_norm(editor: Editor, node: Node, steps: Steps) -> str | None:
    x, axis = node.inputs[0], node.attributes.get("axis", -1)
    if (rank := editor.rank(x)) is None and axis >= 0:
        return None
    if len(node.inputs) != 2 or editor.dtype(node.inputs[1]) != editor.dtype(x):
        return None
    axes = range(axis - (rank or 0) if axis >= 0 else axis, 0)
    return _scale_by_rms(steps, x, node.inputs[1], list(axes), node.attributes.get("epsilon", 1e-5), editor.dtype(x))


def _scale_by_rms(steps: Steps, x: str, scale: str, axes: list[int], epsilon: float, dtype: np.dtype | None) -> str:
    wide = steps.add("Cast", x, to=onnx_type(np.dtype(np.float32)))
    mean_square = steps.add("ReduceMean", steps.add("Mul", wide, wide), steps.constant(axes, np.int64))
    root = steps.add("Sqrt", steps.add("Add", mean_square, steps.constant(epsilon, np.float32)))
    return steps.add("Mul", steps.add("Cast", steps.add("Div", wide, root), to=onnx_type(np.dtype(dtype))), scale)


def _skip_norm(editor: Editor, node: Node, steps: Steps) -> str | None:
    """The fourth output is the sum before it is normalised."""
    if len(node.inputs) < 3:
        return None
    is_rms = node.op == "SkipSimplifiedLayerNormalization"
    x, skip, scale, *rest = (*node.inputs, "", "")
    shift, bias = ("", rest[0]) if is_rms else rest[:2]
    total = steps.add("Add", steps.add("Add", x, bias) if bias else x, skip)
    if any(node.outputs[3:]):
        total = steps.rename_last(node.outputs[3])
    epsilon = node.attributes.get("epsilon", 1e-12)
    if is_rms:
        return _scale_by_rms(steps, total, scale, [-1], epsilon, editor.dtype(x))
    return steps.add("LayerNormalization", *filter(None, (total, scale, shift)), axis=-1, epsilon=epsilon)


def _attention(editor: Editor, node: Node, steps: Steps) -> str | None:
    """Without a cache of keys or a window. A row with nothing to attend to gives zeros."""
    query, key, value, mask, *cache = (*node.inputs, "")
    options = node.attributes
    simple = {"is_causal", "scale", "softcap", "q_num_heads", "kv_num_heads", "qk_matmul_output_mode"}
    if any(cache) or not simple.issuperset(options) or editor.dtype(query) != np.float32:
        return None
    if (rank := editor.rank(query)) not in (3, 4) or (mask and not _is_whole_mask(editor, mask, key)):
        return None

    if rank == 3:
        counts = [options.get(name, 0) for name in ("q_num_heads", "kv_num_heads", "kv_num_heads")]
        splits = (
            steps.add("Reshape", x, steps.integers(0, 0, n, -1))
            for x, n in zip((query, key, value), counts, strict=True)
        )
        query, key, value = (steps.add("Transpose", x, perm=(0, 2, 1, 3)) for x in splits)
    else:
        counts = [(editor.known.shape(x) or (None, None))[1] for x in (query, key)]
    if counts[0] != counts[1] or counts[0] is None:
        key, value = (_repeat_heads(steps, x, query) for x in (key, value))

    scores = _scores(editor, node, steps, query, key)
    weights = softmax = steps.add("Softmax", scores, axis=-1)
    if mask:
        weights = steps.add("Where", steps.add("IsNaN", softmax), steps.constant(0, np.float32), softmax)
    result = steps.add("MatMul", weights, value)
    if rank == 3:
        steps.add("Reshape", steps.add("Transpose", result, perm=(0, 2, 1, 3)), steps.integers(0, 0, -1))
    return softmax


def _scores(editor: Editor, node: Node, steps: Steps, query: str, key: str) -> str:
    options, mask = node.attributes, (*node.inputs, "")[3]
    scores = steps.add("MatMul", query, steps.add("Transpose", key, perm=(0, 1, 3, 2)))
    if "scale" in options:
        scores = steps.add("Mul", scores, steps.constant(options["scale"], np.float32))
    else:
        depth = steps.add("Squeeze", steps.add("Shape", query, start=-1))
        scores = steps.add("Mul", scores, steps.add("Reciprocal", steps.add("Sqrt", steps.add("Cast", depth, to=1))))
    if cap := options.get("softcap"):
        limit = steps.constant(cap, np.float32)
        scores = steps.add("Mul", steps.add("Tanh", steps.add("Div", scores, limit)), limit)
    zero, minus_infinity = steps.constant(0, np.float32), steps.constant(-np.inf, np.float32)
    if options.get("is_causal"):
        square = steps.add("Expand", minus_infinity, steps.add("Shape", scores, start=-2))
        scores = steps.add("Add", scores, steps.add("Trilu", square, steps.constant(1, np.int64)))
    if mask:
        bias = steps.add("Where", mask, zero, minus_infinity) if editor.dtype(mask) == np.bool_ else mask
        scores = steps.add("Add", scores, bias)
    return scores


def _is_whole_mask(editor: Editor, mask: str, key: str) -> bool:
    """From opset 24 a mask may be shorter than the keys, and is then padded."""
    mask_shape, key_shape = editor.known.shape(mask), editor.known.shape(key)
    if editor.dtype(mask) not in (np.bool_, np.float32) or not mask_shape or not key_shape:
        return False
    return editor.opset < 24 or (mask_shape[-1] is not None and mask_shape[-1] == key_shape[-2])


def _repeat_heads(steps: Steps, x: str, query: str) -> str:
    """Each head of keys or values serves several of queries. How many may be known only from the inputs' shapes."""
    wanted, present = (steps.add("Squeeze", steps.add("Shape", name, start=1, end=2)) for name in (query, x))
    heads = steps.add("Range", steps.constant(0, np.int64), wanted, steps.constant(1, np.int64))
    return steps.add("Gather", x, steps.add("Div", heads, steps.add("Div", wanted, present)), axis=1)


def _rotary(editor: Editor, node: Node, steps: Steps) -> str | None:
    """Where the two halves of a whole head are rotated against each other."""
    x, cos, sin, positions, *_ = (*node.inputs, "")
    options, shape = node.attributes, editor.known.shape(x)
    if options.get("interleaved") or shape is None or len(shape) not in (3, 4):
        return None
    heads = options.get("num_heads") if len(shape) == 3 else 1
    rotated = options.get("rotary_embedding_dim")
    if not heads or (rotated and rotated * heads != shape[-1]):
        return None

    half = steps.add("Shape", cos, start=-1)
    if positions:
        cos, sin = (steps.add("Gather", table, positions) for table in (cos, sin))
    cos, sin = (steps.add("Unsqueeze", angles, steps.integers(1 if len(shape) == 4 else 2)) for angles in (cos, sin))
    if len(shape) == 3:
        x = steps.add("Reshape", x, steps.integers(0, 0, heads, -1))
    first = steps.add("Slice", x, steps.integers(0), half, steps.integers(-1))
    second = steps.add("Slice", x, half, steps.integers(_END), steps.integers(-1))
    real = steps.add("Sub", steps.add("Mul", first, cos), steps.add("Mul", second, sin))
    imaginary = steps.add("Add", steps.add("Mul", first, sin), steps.add("Mul", second, cos))
    result = steps.add("Concat", real, imaginary, axis=-1)
    if len(shape) == 3:
        steps.add("Reshape", result, steps.integers(0, 0, -1))
    return result


def _einsum(editor: Editor, node: Node, steps: Steps) -> str | None:
    """As a MatMul between transposes. Diagonals, outer products and sums over one side stay for ONNX Runtime."""
    if len(node.inputs) != 2 or not (
        terms := _einsum_terms(node.attributes["equation"], *map(editor.rank, node.inputs))
    ):
        return None
    left, right, result = terms
    summed = [letter for letter in left if letter not in result]
    if not summed or set(summed) != set(right) - set(result):
        return None
    left_sizes, right_sizes = (
        dict(zip(term, editor.known.shape(name) or (), strict=True))
        for term, name in zip(terms, node.inputs, strict=False)
    )
    if any((left_sizes[letter] == 1) != (right_sizes[letter] == 1) for letter in summed):
        return None
    row = [letter for letter in result if letter not in right][-1:]
    column = [letter for letter in result if letter not in left][-1:]
    batch = [letter for letter in result if letter not in row + column]

    def matrices(name: str, letters: str, kept: list[str]) -> tuple[str, int]:
        """As [batch..., kept, summed], with size 1 where it lacks a letter. Leading ones are left to broadcasting."""
        wanted = batch + (kept or [""])
        while wanted[0] not in [*letters, ""]:
            wanted = wanted[1:]
        present = [letter for letter in wanted if letter and letter in letters]
        name = steps.add("Transpose", name, perm=tuple(letters.index(letter) for letter in present + summed))
        if len(summed) > 1:
            name = steps.add("Reshape", name, steps.integers(*[0] * len(present), -1))
        if absent := [axis for axis, letter in enumerate(wanted) if letter not in present]:
            name = steps.add("Unsqueeze", name, steps.integers(*absent))
        return name, len(wanted) + 1

    (a, _), (b, rank) = matrices(node.inputs[0], left, row), matrices(node.inputs[1], right, column)
    y = matmul = steps.add("MatMul", a, steps.add("Transpose", b, perm=(*range(rank - 2), rank - 1, rank - 2)))
    if spare := [axis for axis, letters in ((-2, row), (-1, column)) if not letters]:
        y = steps.add("Squeeze", y, steps.integers(*spare))
    if (order := batch + row + column) != list(result):
        steps.add("Transpose", y, perm=tuple(map(order.index, result)))
    return matmul


def _einsum_terms(equation: str, *ranks: int | None) -> tuple[str, str, str] | None:
    """The letters of each input and of the result, with an ellipsis spelled out."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    known = [rank for rank in ranks if rank is not None]
    if not len(terms) == len(known) == 2:
        return None
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, known, strict=True)]
    spare = string.digits[: max(hidden)]
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))
    left, right = (term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden, strict=True))
    result = result.replace("...", spare)
    is_plain = all(len(set(term)) == len(term) for term in (left, right, result)) and set(result) <= set(left + right)
    return (left, right, result) if is_plain and [len(left), len(right)] == known else None


_EXPANSIONS: dict[tuple[str, str], Expansion] = {
    ("", "Attention"): _attention,
    ("", "Einsum"): _einsum,
    ("", "RMSNormalization"): _rms_norm,
    ("", "RotaryEmbedding"): _rotary,
    ("", "SimplifiedLayerNormalization"): _rms_norm,
    ("", "Swish"): _swish,
    (_MICROSOFT, "BiasGelu"): _gelu,
    (_MICROSOFT, "FastGelu"): _gelu,
    (_MICROSOFT, "FusedConv"): _with_activation,
    (_MICROSOFT, "FusedGemm"): _with_activation,
    (_MICROSOFT, "FusedMatMul"): _fused_matmul,
    (_MICROSOFT, "Gelu"): _gelu,
    (_MICROSOFT, "QuickGelu"): _swish,
    (_MICROSOFT, "SkipLayerNormalization"): _skip_norm,
    (_MICROSOFT, "SkipSimplifiedLayerNormalization"): _skip_norm,
}
