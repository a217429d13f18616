"""Replace an If whose condition is known by the branch that it takes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx

from halfstep.ir.graph import Node
from halfstep.ir.onnx.nodes import node_from_proto
from halfstep.ir.onnx.stored import all_nodes, subgraphs
from halfstep.ir.structure import name_nodes, sort_nodes
from halfstep.ir.tensors import to_array
from halfstep.passes.editor import Editor


def taken_branch(editor: Editor, node: Node) -> onnx.GraphProto | None:
    condition = editor.known.values.get(node.inputs[0]) if node.op == "If" and not node.domain else None
    if condition is None or condition.size != 1:
        return None
    branch = node.attributes["then_branch" if condition.item() else "else_branch"]
    return branch if len(branch.output) == len(node.outputs) and not branch.sparse_initializer else None


def inline_branch(editor: Editor, node: Node) -> Sequence[Node] | None:
    """The branch's tensors get the If's name before theirs, as other branches may use the same names."""
    if (original := taken_branch(editor, node)) is None:
        return None
    branch = onnx.GraphProto()
    branch.CopyFrom(original)
    names = {each.name: editor.constant(f"{node.name}/{each.name}", to_array(each)) for each in branch.initializer}
    names |= {name: editor.tensor_names.fresh(f"{node.name}/{name}") for n in branch.node for name in n.output if name}
    _rename(branch, names)
    results = [value.name for value in branch.output]
    inner = name_nodes([node_from_proto(each) for each in branch.node])
    ordered = sort_nodes(inner, {*node.captures, *(names[each.name] for each in original.initializer)}, results)
    nodes = [replace(each, name=editor.node_names.fresh(each.name)) for each in ordered]
    pairs = zip(results, node.outputs, strict=True)
    return nodes + [replace(editor.node("Identity", node, result), outputs=(name,)) for result, name in pairs if name]


def _rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    graphs = [graph]
    for node in all_nodes(graph.node):
        graphs += subgraphs(node)
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    for each in graphs:
        for value in (*each.input, *each.output, *each.initializer, *each.value_info):
            value.name = names.get(value.name, value.name)
