"""Read a model, from whatever form it comes in, and run the passes over it in order."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import onnx

from halfstep.errors import ModelError, UsageError
from halfstep.frontend.detect import read_model_file
from halfstep.ir.default_inputs import keeping_defaults
from halfstep.ir.graph import OPSET, Graph, Node, Shape
from halfstep.ir.onnx.proto import from_stored
from halfstep.ir.onnx.stored import StoredModel, split_proto
from halfstep.ir.structure import without_dead_nodes
from halfstep.passes.blocked_weights import expand_blocked
from halfstep.passes.bodies import prepare_bodies
from halfstep.passes.checks import check_operators, narrow_stray_doubles, with_true_outputs
from halfstep.passes.cut import cut_at, uncut
from halfstep.passes.editor import Editor
from halfstep.passes.fused import expand_fused
from halfstep.passes.opsets import raise_opset
from halfstep.passes.plugin_functions import inline_plugin_functions
from halfstep.passes.quantised import expand_quantised
from halfstep.passes.recognition import recognise_activation, recognise_layer_norm
from halfstep.passes.simplify import drop_idle_ceil_mode, merge_duplicates, simplified, simplify, unflatten_softmax
from halfstep.passes.trt_quantisers import standardise_quantiser
from halfstep.passes.unsigned_weights import with_signed_weights
from halfstep.passes.weights import fold_into_weights, fold_padding, transpose_narrow_weight


def load_model(source: object, example_inputs: object = None, shapes: Sequence[Mapping[str, Shape]] = ()) -> Graph:
    """The prepared graph of a model file, a `ModelProto`, or a PyTorch module that must take all of `shapes`."""
    source, outputs = uncut(source)
    return prepared(open_source(source, example_inputs, shapes), outputs)


def prepared(stored: StoredModel, outputs: Sequence[str] = ()) -> Graph:
    graph = cut_at(from_stored(stored), outputs) if outputs else from_stored(stored)
    return replace(keeping_defaults(_prepare, graph), header=graph.header)


def open_source(
    source: object, example_inputs: object = None, shapes: Sequence[Mapping[str, Shape]] = ()
) -> StoredModel:
    if "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module):
        from halfstep.frontend.pytorch import export_module

        return export_module(source, example_inputs, shapes)
    if example_inputs is not None:
        raise UsageError("Example inputs are only for a PyTorch module. For an ONNX model, give shapes instead.")
    if isinstance(source, onnx.ModelProto):
        return split_proto(source)
    if isinstance(source, str | os.PathLike):
        return read_model_file(source)
    raise ModelError(f"A model is a path, an onnx.ModelProto or a torch.nn.Module, not {type(source).__name__}.")


def _prepare(graph: Graph) -> Graph:
    """Only constants and idle nodes are removed from a graph whose opset cannot be raised."""
    graph = without_dead_nodes(with_signed_weights(graph))
    check_operators(graph)
    editor = simplified(narrow_stray_doubles(inline_plugin_functions(raise_opset(graph))))
    if editor.opset >= OPSET:
        editor.apply(_expand, domains=("", "com.microsoft", "trt"))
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
            partial(prepare_bodies, _prepare),
        ):
            editor.apply(rule)
    return with_true_outputs(editor.finish(), editor.known)


def _expand(editor: Editor, node: Node) -> Sequence[Node] | None:
    """Quantised and fused operators share a sweep, as the types below such a node are known once it is expanded."""
    rules = expand_quantised, expand_blocked, standardise_quantiser, expand_fused
    return next(filter(None, (rule(editor, node) for rule in rules)), None)
