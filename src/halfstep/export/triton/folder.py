"""Writes an engine as one model's folder in a Triton repository."""

import os
import shlex
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from halfstep.arguments.engines import Source
from halfstep.errors import UsageError
from halfstep.export.folder import files_in, new_folder
from halfstep.export.protobuf_text import Enum, Message, protobuf_text
from halfstep.export.triton.interface import TYPES, Interface, interface_of
from halfstep.files import write_text
from halfstep.ir.graph import Node, TensorSpec
from halfstep.overwrites import FilePath
from halfstep.results import ExportResult
from halfstep.runtime.file import write_engine_file
from halfstep.runtime.target import Target

_IDLE_MICROSECONDS = 60_000_000
_ENGINE = "model.engine.onnx"
_MODEL = """\
import halfstep
from halfstep.export.triton.model import EngineModel


class TritonPythonModel(EngineModel):
    def load(self, folder, **options):
        return halfstep.load(folder / "{engine}", {plugins}**options)
"""


@dataclass(frozen=True)
class Serving:
    """How the server is to run an engine. None leaves a choice to the default."""

    device: str | None = None
    threads: int | None = None
    instances: int | None = None
    max_batch: int | None = None
    plugins: object = None

    def __post_init__(self) -> None:
        if Target(self.device or "cpu", self.threads).gpu is None and self.device not in (None, "cpu"):
            raise UsageError(f"Triton's instances cannot be on {self.device}. Give --device cpu, cuda or cuda:N.")


def export_triton(source: Source, output: FilePath, serving: Serving) -> ExportResult:
    interface = interface_of(source, serving.max_batch)
    with new_folder(output) as folder:
        write_model_folder(source, interface, serving, folder)
    return ExportResult(
        format="triton",
        output=os.fspath(output),
        command=server_command(Path(output).resolve()),
        files=files_in(output),
        findings=interface.findings,
    )


def server_command(model: Path) -> str:
    only_this = ["--model-control-mode", "explicit", "--load-model", model.name]
    return shlex.join(["tritonserver", "--model-repository", str(model.parent), *only_this])


def write_model_folder(source: Source, interface: Interface, serving: Serving, folder: Path) -> None:
    if serving.plugins is None and (node := next(filter(_uses_plugin, source.file.graph.nodes), None)):
        raise UsageError(f"Node {node.name!r} of {source.name} needs a plugin. Give its file with --plugin.")
    version = folder / "1"
    version.mkdir(parents=True)
    copies = ", ".join(f"folder / {name!r}" for name in _copy_plugins(serving.plugins, version))
    write_text(version / "model.py", _MODEL.format(engine=_ENGINE, plugins=f"plugins=[{copies}], " if copies else ""))
    write_text(folder / "config.pbtxt", protobuf_text(_config(source, interface, serving)))
    write_engine_file(source.file, version / _ENGINE)


def _uses_plugin(node: Node) -> bool:
    return bool(node.plugins and (node.plugins.python or node.plugins.libraries))


def _copy_plugins(given: object, version: Path) -> list[str]:
    """Each has a folder to itself, as two may share a name."""
    is_one = isinstance(given, str | os.PathLike) or not isinstance(given, Iterable)
    plugins: Sequence[object] = [] if given is None else [given] if is_one else [*given]  # type: ignore[misc]
    names = []
    for number, plugin in enumerate(plugins, start=1):
        if not isinstance(plugin, str | os.PathLike):
            raise UsageError("The server loads plugins from files. Give the path of each plugin, and not the object.")
        names.append(f"plugins/{number}/{Path(plugin).name}")
        (version / names[-1]).parent.mkdir(parents=True)
        shutil.copyfile(plugin, version / names[-1])
    return names


def _config(source: Source, interface: Interface, serving: Serving) -> Message:
    """It has no name, so the folder's counts."""
    is_batched, gpu = interface.max_batch > 0, Target(serving.device or "cpu").gpu
    inputs = [_tensor(spec, is_batched) for spec in interface.inputs]
    for each in inputs:
        if is_batched and -1 in each["dims"]:
            each["allow_ragged_batch"] = True
    instances = {
        "count": serving.instances or 1,
        "kind": Enum("KIND_CPU" if gpu is None else "KIND_GPU"),
        "gpus": None if gpu is None else [gpu],
    }
    properties = source.file.graph.header.properties
    parameters = {
        "threads": serving.threads,
        "metadata": dict(properties) if "names" in properties else None,  # Ultralytics' client reads it.
    }
    sequences = {
        "max_sequence_idle_microseconds": _IDLE_MICROSECONDS,
        "oldest": {"max_candidate_sequences": interface.streams},
    }
    return {
        "backend": "python",
        "max_batch_size": interface.max_batch,
        "input": inputs,
        "output": [_tensor(spec, is_batched) for spec in interface.outputs],
        "instance_group": instances,
        "dynamic_batching": {"max_queue_delay_microseconds": 0} if is_batched and not interface.streams else None,
        "sequence_batching": sequences if interface.streams else None,
        "parameters": [{"key": key, "value": {"string_value": str(each)}} for key, each in parameters.items() if each],
    }


def _tensor(spec: TensorSpec, is_batched: bool) -> dict:
    dims = [size if isinstance(size, int) and size > 0 else -1 for size in (spec.shape or ())[is_batched:]]
    return {"name": spec.name, "data_type": Enum(TYPES[spec.dtype.name]), "dims": dims or [1]}
