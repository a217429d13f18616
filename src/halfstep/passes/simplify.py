"""Rules that remove work: constants, nodes that change nothing, duplicates, and branches that are never taken."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from halfstep.ir.graph import Graph, Node
from halfstep.ir.onnx.bodies import branch_taken, inlined_branch
from halfstep.ir.quantization import WIDENING_OPS
from halfstep.ir.tensors import onnx_type
from halfstep.ops.evaluate import is_repeatable
from halfstep.ops.operators import op_of
from halfstep.ops.shapes import widens
from halfstep.ops.types import signature
from halfstep.passes.editor import Editor, Rule

_MAX_COMPARED_ELEMENTS = 64


def simplified(graph: Graph) -> Editor:
    """Each round inlines one more level of Ifs with known conditions."""
    while True:
        editor = Editor(graph)
        editor.apply(simplify)
        if not any(_taken_branch(editor, node) for node in editor.finish().nodes):
            return editor
        editor.apply(_inline_branch)
        graph = editor.finish()


def simplify(editor: Editor, node: Node) -> Sequence[Node] | None:
    """Folds constants and drops no-ops in one sweep, as each makes work for the other."""
    if node.op == "CastLike" and (dtype := editor.dtype(node.inputs[1])) is not None:
        cast = replace(node, op="Cast", inputs=node.inputs[:1], attributes={**node.attributes, "to": onnx_type(dtype)})
        editor.learn(cast)
        return [cast] if (simpler := simplify(editor, cast)) is None else simpler
    if _changes_nothing(editor, node) and not editor.is_pinned(node.outputs[0]):
        return editor.alias(node, node.inputs[:1])
    if _is_foldable(editor, node):
        editor.constants |= {name: editor.known.values[name] for name in node.outputs if name}
        return []
    if _changes_nothing(editor, node):
        if (source := editor.sole_producer(node.inputs[0])) and len(source.outputs) == 1:
            return [replace(source, outputs=node.outputs[:1])]
        return [replace(node, op="Identity", inputs=node.inputs[:1], outputs=node.outputs[:1], attributes={})]
    return _with_scalar_bounds(editor, node) if node.op == "Range" else None


def _with_scalar_bounds(editor: Editor, node: Node) -> list[Node] | None:
    """ONNX Runtime runs a Range on vectors of one element, but refuses to load one whose vectors are constants."""
    vectors = [name for name in node.inputs if name in editor.constants and editor.constants[name].shape == (1,)]
    scalars = {name: editor.new_constant(f"{name}/scalar", editor.constants[name].reshape(())) for name in vectors}
    return [node.reading(scalars)] if scalars else None


def _is_foldable(editor: Editor, node: Node) -> bool:
    """A narrow weight stays narrow."""
    values = editor.known.values
    if not node.outputs or not all(name in values for name in node.outputs if name):
        return False
    if op_of(node).reads_only_shapes or node.op == "Constant":
        return True
    if not all(name in editor.constants for name in node.reads):
        return False
    if node.op not in WIDENING_OPS:
        return True
    source = values[node.inputs[0]]
    return node.op == "Cast" and (source.ndim < 2 or not widens(node, source.dtype, values[node.outputs[0]].dtype))


def _changes_nothing(editor: Editor, node: Node) -> bool:
    if not node.inputs or not node.outputs:
        return False
    source, result = (editor.known.types.get(name) for name in (node.inputs[0], node.outputs[0]))
    match node.op:
        case "Identity":
            return True
        case "Dropout":
            is_training = any(node.inputs[2:]) and editor.scalar(node.inputs[2]) != 0
            return not is_training and not any(map(editor.is_read, node.outputs[1:]))
        case "Cast":
            return source is not None and result is not None and source.dtype == result.dtype
        case "Concat" | "Sum":
            return len(node.inputs) == 1
        case "Transpose":
            order = node.attributes.get("perm")
            return order is not None and order == tuple(range(len(order)))
        case "Resize":
            scales = editor.constants.get(node.inputs[2]) if len(node.inputs) == 3 else None
            is_aligned = node.attributes.get("coordinate_transformation_mode") == "asymmetric"
            return is_aligned and scales is not None and scales.size > 0 and bool((scales == 1).all())
        case "Reshape" | "Expand" | "Flatten":
            return source is not None and source == result and source.shape is not None and None not in source.shape
    return False


def unflatten_softmax(editor: Editor, node: Node) -> Sequence[Node] | None:
    """Flatten, Softmax, Reshape is how an old Softmax is raised. Where one axis has all the values, it is one node."""
    if node.op != "Reshape":
        return None
    softmax = editor.sole_producer(node.inputs[0], "Softmax", "LogSoftmax", "Hardmax")
    flatten = softmax and editor.sole_producer(softmax.inputs[0], "Flatten")
    if not softmax or not flatten or softmax.attributes.get("axis", -1) not in (1, -1):
        return None
    source = flatten.inputs[0]
    shape, target = editor.known.shape(source), editor.producer(node.inputs[1], "Shape")
    if target and target.inputs == (source,) and not target.attributes:
        restores = True
    else:
        restores = shape is not None and None not in shape and shape == editor.known.shape(node.outputs[0])
    if not shape or not restores:
        return None
    axes = range(len(shape))[flatten.attributes.get("axis", 1) :]
    long_axes = [axis for axis in axes if shape[axis] != 1] or axes[-1:]
    if len(long_axes) != 1:
        return None
    axis = -1 if long_axes[0] == len(shape) - 1 else long_axes[0]
    return [replace(softmax, inputs=(source,), outputs=node.outputs, attributes={"axis": axis})]


def drop_idle_ceil_mode(editor: Editor, node: Node) -> Sequence[Node] | None:
    """ONNX's shape inference counts a last window that no runtime computes, and may then refuse the graph."""
    given = node.attributes
    if node.op not in ("AveragePool", "LpPool", "MaxPool") or not given.get("ceil_mode"):
        return None
    source, result = (editor.known.shape(name) for name in (node.inputs[0], node.outputs[0]))
    if not source or not result or None in source[2:] or given.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    rank = len(source) - 2
    padded = np.array(source[2:]) + np.reshape(given.get("pads", [0] * 2 * rank), (2, rank)).sum(axis=0)
    extent = (np.array(given["kernel_shape"]) - 1) * given.get("dilations", 1) + 1
    rounded_down = (padded - extent) // given.get("strides", 1) + 1
    return [node.with_attributes(ceil_mode=0)] if tuple(rounded_down) == result[2:] else None


def merge_duplicates() -> Rule:
    """A rule for one sweep. Small constants are compared by value."""
    seen: dict[Hashable, Node] = {}

    def identity(editor: Editor, name: str) -> Hashable:
        value = editor.constants.get(name)
        if value is None or value.size > _MAX_COMPARED_ELEMENTS or value.dtype == object:
            return name
        return value.dtype, value.shape, value.tobytes()

    def rule(editor: Editor, node: Node) -> Sequence[Node] | None:
        if not is_repeatable(node):
            return None
        first = seen.setdefault((signature(node), *(identity(editor, name) for name in node.inputs)), node)
        if first is node or any(map(editor.is_pinned, node.outputs)):
            return None
        return editor.alias(node, first.outputs)

    return rule


def _taken_branch(editor: Editor, node: Node) -> str | None:
    return branch_taken(node, editor.known.values.get(node.inputs[0])) if node.op == "If" else None


def _inline_branch(editor: Editor, node: Node) -> Sequence[Node] | None:
    if (key := _taken_branch(editor, node)) is None:
        return None
    branch = inlined_branch(node, key, editor.original.opsets, editor.fresh, editor.fresh_node_name)
    for name, value in branch.constants.items():
        editor.constants[name] = value
        editor.known.set_value(name, value)
    return branch.nodes
