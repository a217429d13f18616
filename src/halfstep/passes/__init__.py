"""Turn what an exporter wrote into the clean form that the later stages expect."""

from collections.abc import Sequence

from halfstep.ir.graph import OPSET, Graph, Node
from halfstep.ir.structure import without_dead_nodes
from halfstep.passes.activations import recognise_activation
from halfstep.passes.branches import inline_branch, taken_branch
from halfstep.passes.checks import check_operators, with_true_outputs
from halfstep.passes.doubles import narrow_stray_doubles
from halfstep.passes.editor import Editor
from halfstep.passes.fused import expand_fused
from halfstep.passes.layer_norm import recognise_layer_norm
from halfstep.passes.opsets import raise_opset
from halfstep.passes.quantised import expand_quantised
from halfstep.passes.simplify import drop_idle_ceil_mode, merge_duplicates, simplify, unflatten_softmax
from halfstep.passes.unsigned_weights import with_signed_weights
from halfstep.passes.weights import fold_into_weights, fold_padding, transpose_narrow_weight


def prepare(graph: Graph) -> Graph:
    """Only constants and idle nodes are removed from a graph whose opset cannot be raised."""
    graph = without_dead_nodes(with_signed_weights(graph))
    check_operators(graph)
    editor = _simplified(narrow_stray_doubles(raise_opset(graph)))
    if editor.opset >= OPSET:
        editor.apply(_expand, domains=("", "com.microsoft"))
        for rule in (
            simplify,
            unflatten_softmax,
            drop_idle_ceil_mode,
            merge_duplicates(),  # Before recognition: exporters write x - mean(x) twice.
            recognise_layer_norm,
            recognise_activation,
            fold_padding,
            fold_into_weights,
            transpose_narrow_weight,
        ):
            editor.apply(rule)
    return with_true_outputs(editor.finish(), editor.known)


def _simplified(graph: Graph) -> Editor:
    """Each round lays open one more level of Ifs with known conditions."""
    while True:
        editor = Editor(graph)
        editor.apply(simplify)
        if not any(taken_branch(editor, node) for node in editor.finish().nodes):
            return editor
        editor.apply(inline_branch)
        graph = editor.finish()


def _expand(editor: Editor, node: Node) -> Sequence[Node] | None:
    """One sweep for both, as the types below such a node are known only once it is expanded."""
    return expand_quantised(editor, node) or expand_fused(editor, node)
