"""TensorFlow's frozen graphs and SavedModels, through tf2onnx in a process of its own."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from halfstep.errors import ModelError, how_to_install
from halfstep.frontend.assembly import check_outputs, needed_layers
from halfstep.frontend.messages import Binary
from halfstep.ir.onnx.stored import StoredModel, read_stored
from halfstep.overwrites import note_read
from halfstep.text import read_bytes

_OPSET = 17
_NEVER_RESULTS = re.compile("Assert|Assign.*|Const|NoOp|Placeholder.*|Save.*|Restore.*|.*Summary")
_REACH_OUTSIDE = re.compile(
    r"(Eager)?PyFunc.*|(Read|Write)File|MatchingFiles.*|PrintV2|ImmutableConst|Debug.*Identity.*|.*Dataset(V\d)?"
    r"|.*Reader(V\d)?|.*Rpc.*|Create.*Writer|InitializeTableFromTextFile.*"
)
"""TensorFlow runs parts of a graph while it loads and folds it. These operators touch files, networks or Python."""
_WRITES_CHECKPOINTS = re.compile("Save(V2|Slices)?|MergeV2Checkpoints")


def import_frozen_graph(path: Path, outputs: Sequence[str]) -> StoredModel:
    graph = Binary(read_bytes(path, ModelError))
    nodes = {node.text(1): node for node in graph.children(1)}
    _refuse_unsafe(path, graph, _REACH_OUTSIDE, _WRITES_CHECKPOINTS)
    check_outputs(path, map(_node_name, outputs), list(nodes))
    outputs = outputs or _unread(nodes)
    needed = needed_layers(map(_node_name, outputs), lambda name: list(map(_node_name, nodes[name].texts(3))))
    if variable := next((name for name in needed if nodes[name].text(2).startswith(("Variable", "VarHandle"))), None):
        raise ModelError(f"{path} is not frozen: {variable!r} is a variable. Freeze it, or give a SavedModel.")
    inputs = [name for name, node in nodes.items() if name in needed and node.text(2) == "Placeholder"]
    if not inputs:
        raise ModelError(f"No output of {path} depends on a Placeholder. Name its outputs with --outputs.")
    return _convert(path, f"--graphdef={path}", f"--inputs={_tensors(inputs)}", f"--outputs={_tensors(outputs)}")


def import_saved_model(folder: Path, outputs: Sequence[str]) -> StoredModel:
    """`outputs` are keys of the serving signature."""
    note_read(*(folder / "variables").glob("*"), *(folder / "assets").glob("*"))  # Another process reads them.
    for meta_graph in Binary(read_bytes(folder / "saved_model.pb", ModelError)).children(2):
        _refuse_unsafe(folder, meta_graph.child(2), _REACH_OUTSIDE)
    stored = _convert(folder, f"--saved-model={folder}")
    if outputs:
        results = {value.name: value for value in stored.proto.graph.output}
        check_outputs(folder, outputs, list(results))
        stored.proto.graph.ClearField("output")
        stored.proto.graph.output.extend(results[name] for name in outputs)
    return stored


def _node_name(tensor: str) -> str:
    return re.sub(r"^\^|:\d+$", "", tensor)


def _tensors(names: Sequence[str]) -> str:
    return ",".join(f"{name}:0" if name == _node_name(name) else name for name in names)


def _unread(nodes: dict[str, Binary]) -> list[str]:
    read = {_node_name(name) for node in nodes.values() for name in node.texts(3) if not name.startswith("^")}
    return [name for name, node in nodes.items() if name not in read and not _NEVER_RESULTS.fullmatch(node.text(2))]


def _refuse_unsafe(path: Path, graph: Binary, *patterns: re.Pattern[str]) -> None:
    in_functions = [node for function in graph.child(2).children(1) for node in function.children(3)]
    for node in graph.children(1) + in_functions:
        if any(pattern.fullmatch(node.text(2)) for pattern in patterns):
            raise ModelError(
                f"{path}: the layer {node.text(1)!r} ({node.text(2)}) is not supported, as it reaches outside the "
                "model. Save the model without it."
            )


def _convert(path: Path, *arguments: str) -> StoredModel:
    if not (find_spec("tensorflow") and find_spec("tf2onnx")):
        raise ModelError(f"{path} is a TensorFlow model, which needs tf2onnx. {how_to_install('tensorflow')}")
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "model.onnx"
        command = [sys.executable, "-P", "-m", "tf2onnx.convert", *arguments, f"--opset={_OPSET}", f"--output={result}"]
        environment = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3", "CUDA_VISIBLE_DEVICES": ""}
        finished = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
        if unsupported := re.search(r"Tensorflow op \[(.*): (\w+)\] is not supported", finished.stderr):
            raise ModelError(
                f"{path}: the layer {unsupported[1]!r} ({unsupported[2]}) is not supported by tf2onnx. "
                "Cut the model before it with --outputs."
            )
        if finished.returncode or not result.exists():
            cause = (finished.stderr.strip().splitlines() or [f"exit status {finished.returncode}"])[-1]
            raise ModelError(f"tf2onnx cannot convert {path}: {cause:.300}. Check --outputs, or export it again.")
        return read_stored(result)
