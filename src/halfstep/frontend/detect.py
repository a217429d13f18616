"""Tells the model formats that TensorRT used to take from ONNX, and imports them."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from halfstep.errors import ModelError, UsageError
from halfstep.ir.graph import Shape
from halfstep.ir.onnx.stored import StoredModel, read_stored

_GRAPH_DEF_START = b"\x0a"
"""A GraphDef starts with a node, and an ONNX model with its IR version."""


@dataclass(frozen=True)
class OlderModel(os.PathLike[str]):
    """A path, with what its importer may need to be told."""

    path: Path
    outputs: tuple[str, ...] = ()
    weights: Path | None = None
    shapes: Sequence[Mapping[str, Shape]] = ()
    """The input shapes that it is asked to take."""

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def is_older_format(model: object) -> bool:
    return isinstance(model, str | os.PathLike) and _importer(Path(model)) is not None


def with_import_options(
    models: Sequence[Any],
    outputs: tuple[str, ...],
    weights: str | os.PathLike[str] | None,
    shapes: Sequence[Mapping[str, Shape]],
) -> list[Any]:
    """Each option goes to the models that can use it. A missing file is left for its reader to report."""
    importers = [_importer(Path(model)) if isinstance(model, str | os.PathLike) else None for model in models]
    if all(not isinstance(model, str | os.PathLike) or os.path.lexists(model) for model in models):
        if weights and _caffe not in importers:
            raise UsageError("Only a Caffe .prototxt takes a file of weights. Leave it out.")
        if outputs and not any(importers):
            raise UsageError("Outputs are named only for TensorFlow, UFF and Caffe models. Leave them out.")
    return [
        OlderModel(Path(model), outputs, Path(weights) if weights else None, shapes) if importer else model
        for model, importer in zip(models, importers, strict=True)
    ]


def read_model_file(source: str | os.PathLike[str]) -> StoredModel:
    """A file that no importer takes is read as ONNX."""
    model = source if isinstance(source, OlderModel) else OlderModel(Path(source))
    if (importer := _importer(model.path)) is None:
        return read_stored(source)
    try:
        with np.errstate(all="ignore"):
            return importer(model)
    except (ValueError, LookupError, AttributeError, TypeError, ArithmeticError) as error:
        cause = f"it refers to {error}, which it lacks" if isinstance(error, KeyError) else error
        raise ModelError(f"{model.path} is cut short or damaged: {cause}. Copy or convert it again.") from error


def _importer(path: Path) -> Callable[[OlderModel], StoredModel] | None:
    if os.path.isfile(path / "saved_model.pb"):  # noqa: PTH113, as this one never raises.
        return _saved_model
    if not os.path.isfile(path):  # noqa: PTH113
        return None
    if path.name == "saved_model.pb":
        return _saved_model
    suffix = path.suffix.lower()
    if suffix in (".pb", ".graphdef") and os.access(path, os.R_OK):
        with path.open("rb") as file:
            return _frozen_graph if file.read(1) == _GRAPH_DEF_START else None
    return {".uff": _uff, ".prototxt": _caffe, ".caffemodel": _caffe}.get(suffix)


def _saved_model(model: OlderModel) -> StoredModel:
    from halfstep.frontend.tensorflow import import_saved_model

    return import_saved_model(model.path if model.path.is_dir() else model.path.parent, model.outputs)


def _frozen_graph(model: OlderModel) -> StoredModel:
    from halfstep.frontend.tensorflow import import_frozen_graph

    return import_frozen_graph(model.path, model.outputs)


def _uff(model: OlderModel) -> StoredModel:
    from halfstep.frontend.uff import import_uff

    return import_uff(model.path, model.outputs)


def _caffe(model: OlderModel) -> StoredModel:
    from halfstep.frontend.caffe import import_caffe

    path = model.path
    if path.suffix.lower() == ".caffemodel":
        if not (network := path.with_suffix(".prototxt")).exists():
            raise ModelError(f"{path} holds only weights. Give the .prototxt as the model, and this file as --weights.")
        return import_caffe(network, path, model.outputs, model.shapes)
    weights = model.weights or path.with_suffix(".caffemodel")
    if not model.weights and not weights.exists():
        raise ModelError(f"{path} holds no weights, and {weights} does not exist. Name the file with --weights.")
    return import_caffe(path, weights, model.outputs, model.shapes)
