"""The engine file: an ordinary ONNX model, with a few metadata entries. See docs/engine-format.md."""

import hashlib
import json
import mmap
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from halfstep.backends.dla.options import DlaOptions
from halfstep.errors import ModelError, UsageError
from halfstep.files import atomic_write, is_partial, sole_writer
from halfstep.ir.graph import Graph, Header, Shape, ValueRange
from halfstep.ir.limits import MAX_RANK
from halfstep.ir.onnx.mapped import in_memory, reading, with_others_in_memory
from halfstep.ir.onnx.proto import from_stored, to_file_form
from halfstep.ir.onnx.stored import ONNX_START, StoredModel
from halfstep.ir.onnx.wire import write_model
from halfstep.lowering.flow.open_bodies import throughout
from halfstep.passes.checks import check_plugins_given
from halfstep.passes.cut import check_engine_outputs, uncut
from halfstep.passes.load import open_source, prepared
from halfstep.passes.unsigned_weights import with_signed_weights, with_unsigned_weights

FORMAT_VERSION = 1

_PRODUCER = "halfstep"
_VERSION_KEY = "halfstep.format_version"
_METADATA_KEY = "halfstep.metadata"
_CHECKSUM_KEY = "halfstep.checksum"
_MAX_MESSAGE_BYTES = 2**31 - 2**24  # Protobuf's limit, less room for the fields' framing.
_MIN_EXTERNAL_BYTES = 1 << 16
_EXTERNAL_ALIGNMENT = 4096
_PATIENCE_S = 600.0
_REREADS = 20

ModelFile = str | os.PathLike[str] | onnx.ModelProto


@dataclass(frozen=True)
class Metadata:
    precision: str = "fp32"
    """The precision that was asked for."""
    plan: dict[str, Any] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    """Why a node is not in `precision`, by its name."""
    shapes: dict[str, Shape] = field(default_factory=dict)
    """The input shapes that the tactics were tuned for."""
    task: dict[str, Any] | None = None
    tactics: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each target, each layer's tactic."""
    evidence: dict[str, Any] = field(default_factory=dict)
    dla: DlaOptions | None = None
    """The DLA that the engine was last built for."""
    raw_input: dict[str, str] = field(default_factory=dict)
    """For an input that takes pixels, the tensor that holds them as `task` normalises them."""


@dataclass(frozen=True)
class EngineFile:
    graph: Graph
    metadata: Metadata = field(default_factory=Metadata)


def read_engine_file(source: object, needs_plugins: bool = True) -> EngineFile:
    """An engine, verified; or any plain model, prepared and with default metadata."""
    source, outputs = uncut(source)
    stored = _open_latest(source)
    entries = {entry.key: entry.value for entry in stored.proto.metadata_props}
    # Any one mark will do, so that damage to another cannot make an engine pass for a plain model.
    if stored.proto.producer_name != _PRODUCER and entries.keys().isdisjoint((_VERSION_KEY, _CHECKSUM_KEY)):
        stored.raw.update({name: in_memory(raw) for name, raw in stored.raw.items()})
        return EngineFile(prepared(stored, outputs))
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The engine"
    version = str(entries.get(_VERSION_KEY))
    if re.fullmatch("[0-9]{1,9}", version) and int(version) > FORMAT_VERSION:
        raise ModelError(
            f"{name} has engine format version {version}, and this Halfstep reads up to version {FORMAT_VERSION}. "
            "Upgrade Halfstep, or build the engine again."
        )
    if entries.get(_CHECKSUM_KEY) != _checksum(stored):
        raise ModelError(f"{name} is damaged or was edited: its checksum does not match. Copy or build it again.")
    try:
        graph = throughout(from_stored(stored), with_signed_weights)
        if needs_plugins:
            check_plugins_given(graph, name)
        file = _decode(with_others_in_memory(graph), json.loads(entries[_METADATA_KEY]))
    except (KeyError, ValueError, TypeError, AttributeError, RecursionError, UsageError) as error:
        raise ModelError(f"{name} has metadata that cannot be read ({error!r}). Build it again.") from error
    if outputs:
        check_engine_outputs(file.graph, outputs)
    return file


def write_engine_file(file: EngineFile, path: str | os.PathLike[str]) -> None:
    """Whenever this stops, `path` is the old engine or the new one."""
    stored = to_file_form(throughout(file.graph, with_unsigned_weights))
    model = stored.proto
    model.producer_name = _PRODUCER
    model.metadata_props.add(key=_VERSION_KEY, value=str(FORMAT_VERSION))
    model.metadata_props.add(key=_METADATA_KEY, value=json.dumps(_encode(file), separators=(",", ":"), default=_plain))
    checksum = _checksum(stored)
    model.metadata_props.add(key=_CHECKSUM_KEY, value=checksum)

    # The weights' file is named after its contents, so the old engine's stays whole until the new engine is in place.
    target = Path(os.path.realpath(path))
    data_path = target.with_name(f"{target.name}.{checksum[-16:]}.data")
    with sole_writer(target, _PATIENCE_S):  # Another writer's tidying would take these weights for stale.
        try:
            if model.ByteSize() + sum(raw.size for raw in stored.raw.values()) > _MAX_MESSAGE_BYTES:
                _remove_stale_data(target)
                _move_weights_out(stored, data_path)
            with atomic_write(path) as output:
                write_model(output, *stored)
        finally:
            _remove_stale_data(target)


def stored_shape(sizes: Sequence[int]) -> Shape:
    """A shape from an engine's metadata, or a ValueError."""
    if not all(type(size) is int and 0 <= size < 2**63 for size in sizes) or len(sizes) > MAX_RANK:
        raise ValueError(f"{sizes!r:.60} is not a shape")
    return tuple(sizes)


def _checksum(stored: StoredModel) -> str:
    """Covers everything but itself, and is the same whether the weights are inside the file or beside it."""
    model = onnx.ModelProto()
    model.CopyFrom(stored.proto)
    model.ClearField("metadata_props")
    model.metadata_props.extend(entry for entry in stored.proto.metadata_props if entry.key != _CHECKSUM_KEY)
    digest = hashlib.sha256(model.SerializeToString(deterministic=True))
    for tensor in model.graph.initializer:
        if tensor.name in stored.raw:
            with reading([stored.raw[tensor.name]]):
                digest.update(stored.raw[tensor.name].data)
    return f"sha256:{digest.hexdigest()}"


def _move_weights_out(stored: StoredModel, path: Path) -> None:
    with atomic_write(path) as output:
        for tensor in stored.proto.graph.initializer:
            if tensor.name in stored.raw and stored.raw[tensor.name].size >= _MIN_EXTERNAL_BYTES:
                raw = stored.raw.pop(tensor.name)
                output.write(bytes(-output.tell() % _EXTERNAL_ALIGNMENT))
                tensor.data_location = onnx.TensorProto.EXTERNAL
                for key, value in {"location": path.name, "offset": output.tell(), "length": raw.size}.items():
                    tensor.external_data.add(key=key, value=str(value))
                output.write(raw.data)


def _remove_stale_data(engine: Path) -> None:
    """An older engine's weights, or those of a writer that failed or was killed, unless a copy still needs them."""
    pattern = re.compile(re.escape(engine.name) + r"\.[0-9a-f]{16}\.data")
    with suppress(OSError, ValueError):
        siblings = [path for path in engine.parent.iterdir() if not is_partial(path.name)]
        for data in siblings:
            if pattern.fullmatch(data.name) and not any(_refers_to(model, data) for model in (engine, *siblings)):
                data.unlink()


def _refers_to(model: Path, data: Path) -> bool:
    if not model.is_file() or not os.access(model, os.R_OK) or not 0 < model.stat().st_size < 2**31:
        return False
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content[:1] == ONNX_START and content.find(os.fsencode(data.name)) >= 0


def _open_latest(source: object) -> StoredModel:
    """A writer that replaces an engine removes the old one's external weights, perhaps while they are being read."""
    for _ in range(_REREADS):
        before = _identity(source)
        try:
            return open_source(source)
        except ModelError:
            if _identity(source) == before:
                raise
    return open_source(source)


def _identity(source: object) -> tuple[int, int] | None:
    if isinstance(source, str | os.PathLike):
        with suppress(OSError, ValueError):
            status = Path(source).stat()
            return status.st_ino, status.st_mtime_ns
    return None


def _encode(file: EngineFile) -> dict[str, object]:
    inputs, header = file.graph.inputs, file.graph.header
    return vars(file.metadata) | {
        "dla": file.metadata.dla and vars(file.metadata.dla),
        "source": {key: getattr(header, key) for key in ("opset", "operators", "inputs_with_defaults")},
        "min_shapes": {spec.name: spec.min_shape for spec in inputs if spec.min_shape is not None},
        "max_shapes": {spec.name: spec.max_shape for spec in inputs if spec.max_shape is not None},
        "shape_values": {spec.name: spec.value_range for spec in inputs if spec.value_range},
        "state": {spec.name: spec.fed_by for spec in inputs if spec.fed_by},
    }


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"An engine's metadata must be plain data, not {type(value).__name__}")


def _known(kind: type, saved: dict[str, Any]) -> dict[str, Any]:
    names = {each.name for each in fields(kind)}
    return {name: value for name, value in saved.items() if name in names}


def _decode(graph: Graph, saved: dict[str, Any]) -> EngineFile:
    """Keys that a later release adds within this format version are ignored."""
    tuned, least, most = (
        {name: stored_shape(shape) for name, shape in saved.get(key, {}).items()}
        for key in ("shapes", "min_shapes", "max_shapes")
    )
    values = {name: ValueRange(*map(stored_shape, each)) for name, each in saved.get("shape_values", {}).items()}
    inputs = tuple(
        replace(spec, min_shape=least.get(spec.name), max_shape=most.get(spec.name), value_range=values.get(spec.name))
        for spec in graph.inputs
    )
    state = saved.get("state", {})
    inputs = tuple(replace(spec, fed_by=str(state.get(spec.name, ""))) for spec in inputs)
    dla = None if saved.get("dla") is None else DlaOptions(**_known(DlaOptions, saved["dla"]))
    metadata = replace(Metadata(**_known(Metadata, saved)), shapes=tuned, dla=dla)
    tables = [metadata.plan, metadata.reasons, metadata.task or {}, metadata.evidence, *metadata.tactics.values()]
    tables.append(metadata.raw_input)
    if not isinstance(metadata.precision, str) or not all(isinstance(table, dict) for table in tables):
        raise TypeError("an entry has the wrong type")
    return EngineFile(
        replace(graph, inputs=inputs, header=_with_source(graph.header, saved.get("source", {}))), metadata
    )


def _with_source(header: Header, source: dict[str, Any]) -> Header:
    """The engine's own opset and operators say nothing of the model that it was built from."""
    if (opset := source.get("opset")) is not None and type(opset) is not int:
        raise TypeError("the opset is not a number")
    operators, defaults = (tuple(map(str, source.get(key, ()))) for key in ("operators", "inputs_with_defaults"))
    return replace(header, opset=opset, operators=operators, inputs_with_defaults=defaults)
