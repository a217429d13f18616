"""Turn what an exporter wrote into the clean form that the later stages expect."""

from halfstep.model.graph import Graph
from halfstep.model.prepare.editor import Editor
from halfstep.model.prepare.opsets import raise_opset
from halfstep.model.prepare.simplify import merge_duplicates, simplify, unflatten_softmax


def prepare(graph: Graph) -> Graph:
    editor = Editor(raise_opset(graph))
    for rule in (unflatten_softmax, simplify, merge_duplicates()):
        editor.apply(rule)
    return editor.finish()
