"""A model as it is stored, from a file or a `ModelProto`: a small message, and the weights' bytes apart from it."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

from halfstep.errors import ModelError
from halfstep.ir.limits import check_nesting, check_node_count
from halfstep.ir.onnx import wire
from halfstep.ir.tensors import stored_size
from halfstep.overwrites import note_read
from halfstep.text import LFS_POINTER, read_bytes

ONNX_START = b"\x08"
"""Every ONNX writer starts with the IR version."""
_PLAN_MARKS = (b"ftrt", b"ptrt")
_PLAN_HEADER_BYTES = 1 << 16
"""Some exporters put their own JSON before the plan."""
_PICKLE = "is a Python pickle, such as a PyTorch checkpoint, and pickles are never loaded. Export the model to ONNX."
_LOOKALIKES = {
    LFS_POINTER: "is a Git LFS pointer, not the model itself. Run `git lfs pull` to fetch the model.",
    b"/annex/objects": "is a git-annex pointer, not the model itself. Run `git annex get` to fetch the model.",
    b"PK\x03\x04": "is a zip archive, such as a PyTorch or Keras checkpoint. Unpack it, or export the model to ONNX.",
    b"\x1f\x8b": "is compressed with gzip. Unpack it first.",
    b"\x89HDF": "is an HDF5 file, such as a Keras model. Export the model to ONNX.",
    b"\x80\x02": _PICKLE,
    b"\x80\x03": _PICKLE,
    b"\x80\x04": _PICKLE,
    b"\x80\x05": _PICKLE,
    b"<!doctype": "is a web page, not a model. Download the raw file.",
    b"<html": "is a web page, not a model. Download the raw file.",
}
_SHARED_STORE_MARK = ".huggingface-shared-blobs"


class StoredModel(NamedTuple):
    """`raw` has the bytes of the main graph's initializers, which `proto` then lacks. Nothing is left external."""

    proto: onnx.ModelProto
    raw: dict[str, np.ndarray]


def read_stored(source: str | os.PathLike[str]) -> StoredModel:
    path = Path(source)
    with _reading(path):
        if path.is_dir():
            found = ", ".join(sorted(child.name for child in path.glob("*.onnx"))[:5])
            raise ModelError(f"{path} is a folder. Name an ONNX file" + (f" in it: {found}." if found else "."))
        if path.exists() and not path.is_file():
            raise ModelError(f"{path} is not a regular file. Save the model to a file first.")
        note_read(path)
        stored = _parse(path)
        _load_external_data(stored, _data_folders(path))
    return stored


def split_proto(model: onnx.ModelProto, folder: str | os.PathLike[str] | None = None) -> StoredModel:
    """`model` is left as it is, and is never serialised, so it may be over 2 GB."""
    if not model.graph.output:
        raise ModelError("The model has no outputs. Export it again.")
    for body in (model.graph, *model.functions):  # Before copying, which protobuf gives up on at some depth.
        check_node_count(sum(1 for _ in all_nodes(body.node)))
    stored = StoredModel(onnx.ModelProto(**_fields(model, but="graph")), {})
    stored.proto.graph.CopyFrom(onnx.GraphProto(**_fields(model.graph, but="initializer")))
    for tensor in model.graph.initializer:
        stored.proto.graph.initializer.add(**_fields(tensor, but="raw_data"))
        if tensor.HasField("raw_data"):
            stored.raw[tensor.name] = np.frombuffer(tensor.raw_data, np.uint8)
    _load_external_data(stored, [] if folder is None else [Path(folder)])
    return stored


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_nodes(nodes: Iterable[onnx.NodeProto], depth: int = 0) -> Iterator[onnx.NodeProto]:
    """The nodes, and those of their subgraphs at any depth."""
    check_nesting(depth)
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node, depth + 1)


def _fields(message: Message, but: str) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields() if field.name != but}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise ModelError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror or error}.") from error
    except EOFError:
        raise ModelError(f"{path} was cut short while it was being read. Try again.") from None
    except MemoryError:
        raise ModelError(f"There is not enough memory to read {path}.") from None


def _parse(path: Path) -> StoredModel:
    with path.open("rb") as file:
        start = file.read(_PLAN_HEADER_BYTES)
        if not start:
            raise ModelError(f"{path} is empty. Export or download the model again.")
        for magic, problem in _LOOKALIKES.items():
            if start.lstrip().lower().startswith(magic.lower()):
                raise ModelError(f"{path} {problem}")
        file.seek(0)
        try:
            stored = StoredModel(*wire.read_model(file, os.fstat(file.fileno()).st_size))
            if stored.proto.graph.output and (stored.proto.opset_import or stored.proto.ir_version < 3):
                return stored
            problem = "is cut short or damaged"
        except EOFError:
            problem = "is cut short or damaged"
        except DecodeError as error:
            problem = "nests subgraphs deeper than the limit" if "depth" in str(error).lower() else "is damaged"
    if not start.startswith(ONNX_START):
        if any(mark in start for mark in _PLAN_MARKS):
            raise ModelError(
                f"{path} is a TensorRT plan file: GPU code for one TensorRT version, with no model in it that can be "
                "read. Use the ONNX file that it was built from."
            )
        raise ModelError(f"{path} is not an ONNX model. Export the model to ONNX first.")
    raise ModelError(f"{path} {problem}, so it is not a valid ONNX model. Copy, download or export it again.")


def _load_external_data(stored: StoredModel, folders: Sequence[Path]) -> None:
    for tensor in stored.proto.graph.initializer:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            stored.raw[tensor.name] = _take_external(tensor, folders)
        elif tensor.data_location == onnx.TensorProto.DEFAULT:
            tensor.ClearField("data_location")
    for tensor in _inner_tensors(stored.proto):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.raw_data = _take_external(tensor, folders).tobytes()


def external_files(model: onnx.ModelProto) -> list[str]:
    """As the model names them, from its own folder."""
    tensors = (*model.graph.initializer, *_inner_tensors(model))
    external = (tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL)
    return sorted({str(each.value) for tensor in external for each in tensor.external_data if each.key == "location"})


def _inner_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every tensor but the main graph's dense initializers."""
    sparse = list(model.graph.sparse_initializer)
    attributes: list[onnx.AttributeProto] = []
    for nodes in (model.graph.node, *map(_with_defaults, model.functions)):
        for node in all_nodes(nodes):
            attributes += node.attribute
            for graph in subgraphs(node):
                yield from graph.initializer
                sparse += graph.sparse_initializer
    for attribute in attributes:
        if any(field.message_type for field, _ in attribute.ListFields()):  # Whatever type it claims to have.
            yield from (attribute.t, *attribute.tensors)
            sparse += (attribute.sparse_tensor, *attribute.sparse_tensors)
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


def _with_defaults(function: onnx.FunctionProto) -> list[Any]:
    """The function's nodes, and a stand-in node that holds its attributes' defaults, which may be graphs."""
    return [*function.node, SimpleNamespace(attribute=function.attribute_proto)]


def _take_external(tensor: onnx.TensorProto, folders: Sequence[Path]) -> np.ndarray:
    """Read a tensor's external bytes, and strike out its reference to them."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    path = _locate(tensor.name, str(entries.get("location", "")), folders)
    note_read(path)
    size, offset = stored_size(tensor), entries.get("offset") or "0"
    if not (offset.isascii() and offset.isdigit() and len(offset) < 20):
        raise ModelError(f"Tensor {tensor.name!r} has the offset {offset!r} in {path}. Export the model again.")
    with _reading(path), path.open("rb") as file:
        read_bytes(path, ModelError, limit=0)  # It refuses a Git LFS pointer.
        if (present := os.fstat(file.fileno()).st_size) < int(offset) + size:
            raise ModelError(
                f"The external data file {path} is cut short: it has {present:,} bytes, and tensor {tensor.name!r} "
                f"ends at {int(offset) + size:,}. Copy or download it again."
            )
        file.seek(int(offset))
        data = wire.read_bytes(file, size)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    return data


def _data_folders(model: Path) -> list[Path]:
    """The model's folder, and those that it links into, as a Hugging Face download is all links.

    They lead to the repository's folder `blobs`, and some from there to a store that repositories share.
    """
    folders = [model.parent, model.resolve().parent]
    if model.is_symlink() and (blobs := (model.parent / model.readlink()).parent.resolve()).name == "blobs":
        store = blobs.parent.parent / "blobs"
        folders += [blobs, store] if (store / _SHARED_STORE_MARK).is_file() else []
    return folders


def _locate(tensor: str, location: str, folders: Sequence[Path]) -> Path:
    """The name must stay inside a folder, and so must the file that it links to."""
    if not folders:
        raise ModelError(f"Tensor {tensor!r} is in the external data file {location!r}. Pass the model's path instead.")
    if not location or "\0" in location:
        raise ModelError(f"Tensor {tensor!r} is external, but names no valid file. Export the model again.")
    allowed = [Path(os.path.realpath(folder)) for folder in folders]
    for folder, real_folder in zip(folders[:2], allowed, strict=False):
        named, target = Path(os.path.normpath(real_folder / location)), Path(os.path.realpath(folder / location))
        if not named.is_relative_to(real_folder) or not any(target.is_relative_to(root) for root in allowed):
            raise ModelError(
                f"The external data file {location!r} lies outside the model's folder, so it is not read. "
                "Keep it beside the model, under a relative name."
            )
        if target.is_file():
            return folder / location
    raise ModelError(f"The external data file {folders[0] / location} is missing. Put it beside the model.")
