"""Runs the passes inside the bodies of If, Loop and Scan."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx

from halfstep.ir.graph import Graph, Node
from halfstep.ir.onnx.bodies import names_in, renamed_body, with_bodies, with_content
from halfstep.ops.bodies import is_control, typed_bodies
from halfstep.passes.editor import Editor

_MOST_ELEMENTS_INSIDE = 64


def prepare_bodies(prepare: Callable[[Graph], Graph], editor: Editor, node: Node) -> Sequence[Node] | None:
    """A body's weights move to the outer graph, where the engine's file keeps and maps them."""
    if not is_control(node):
        return None
    outer = replace(editor.original, constants=editor.constants)
    bodies = {
        key: _written_back(editor, node, node.attributes[key], prepare(body))
        for key, body in typed_bodies(outer, node, editor.known.types).items()
    }
    return [with_bodies(node, bodies, outer.opsets)]


def _written_back(editor: Editor, owner: Node, original: onnx.GraphProto, body: Graph) -> onnx.GraphProto:
    """The names that the passes have added must clash with none outside the body."""
    own = {name: value for name, value in body.constants.items() if editor.constants.get(name) is not value}
    large = [name for name in own if own[name].size > _MOST_ELEMENTS_INSIDE and name not in body.output_names]
    names = {name: editor.new_constant(f"{owner.name}/{name}", own.pop(name)) for name in large}
    written = with_content(original, replace(body, constants=own))
    added = sorted(names_in(written) - names_in(original))
    return renamed_body(written, names | {name: editor.fresh(name) for name in added})
