"""Read a model, from whatever form it comes in."""

import os
import sys
from dataclasses import replace
from typing import Any

import onnx

from halfstep.errors import ModelError, UsageError
from halfstep.frontend.detect import import_older, is_older
from halfstep.ir.default_inputs import keeping_defaults
from halfstep.ir.graph import Graph
from halfstep.ir.onnx.proto import from_stored
from halfstep.ir.onnx.stored import StoredModel, read_stored, split_proto
from halfstep.passes import prepare


def load_model(source: Any, example_inputs: Any = None) -> Graph:
    """The prepared graph of a model file, a `ModelProto`, or a PyTorch module with example inputs."""
    return prepared(open_source(source, example_inputs))


def prepared(stored: StoredModel) -> Graph:
    graph = from_stored(stored)
    return replace(keeping_defaults(prepare, graph), header=graph.header)


def open_source(source: Any, example_inputs: Any = None) -> StoredModel:
    if "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module):
        from halfstep.frontend.pytorch import export_module

        return export_module(source, example_inputs)
    if example_inputs is not None:
        raise UsageError("Example inputs are only for a PyTorch module. For an ONNX model, give shapes instead.")
    if isinstance(source, onnx.ModelProto):
        return split_proto(source)
    if isinstance(source, str | os.PathLike):
        return import_older(source) if is_older(source) else read_stored(source)
    raise ModelError(f"A model is a path, an onnx.ModelProto or a torch.nn.Module, not {type(source).__name__}.")
