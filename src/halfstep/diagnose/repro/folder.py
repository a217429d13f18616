"""The folder that a repro is sent in."""

import json
import os
import platform
import shlex
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from itertools import chain, count
from pathlib import Path

import numpy as np

from halfstep.backends.cpu.isa import current_isa, processor_name
from halfstep.diagnose.repro.trial import Symptom
from halfstep.errors import OutputError
from halfstep.files import atomic_write, write_text
from halfstep.findings import Finding
from halfstep.ir.graph import Feed, Header
from halfstep.overwrites import reserve_output
from halfstep.runtime.file import EngineFile, write_engine_file
from halfstep.runtime.fingerprint import is_numeric
from halfstep.runtime.target import Target

_MODELS, _OUTPUTS = ("a.onnx", "b.onnx"), ("outputs_a.npz", "outputs_b.npz")
_INPUT, _VERSIONS, _COMMAND = "input.npz", "versions.json", "rerun.sh"
_FILES = (*_MODELS, _INPUT, *_OUTPUTS, _VERSIONS, _COMMAND)
_PACKAGES = ("halfstep", "numpy", "onnx", "onnxruntime", "llvmlite", "torch", "triton")


def free_folder() -> str:
    names = chain(["repro"], (f"repro-{number}" for number in count(2)))
    return next(name for name in names if not os.path.lexists(name))


def check_folder(folder: Path) -> None:
    """Only an earlier repro is ever overwritten."""
    try:
        if folder.is_dir():
            present = {entry.name for entry in folder.iterdir()}
            problem = "it holds other files" if present and not present >= {_COMMAND, *_MODELS, _VERSIONS} else ""
        else:
            problem = "it is a file" if folder.exists() else "" if folder.parent.is_dir() else "its parent is missing"
    except OSError as error:
        problem = str(error.strerror)
    if problem:
        raise OutputError(f"Cannot write a repro to the folder {folder}: {problem}. Choose another with -o.")
    for name in _FILES:
        reserve_output(folder / name, "repro")


def rerun_command(a: Target, b: Target, tolerance: float) -> str:
    """To be run inside the folder. It exits with 1 for as long as the symptom is there."""
    words = ["halfstep", "repro", *_MODELS, "--data", _INPUT, "--check", "--tolerance", f"{tolerance:g}"]
    words += ["--device-a", a.device, "--device-b", b.device, "--threads", str(b.thread_count)]
    words += ["--min-segment-size", str(b.min_segment_size)] * (b.min_segment_size > 1)
    words += ["--no-fallback"] * (not b.fallback)
    isa = os.environ.get("HALFSTEP_ISA")
    return (f"HALFSTEP_ISA={shlex.quote(isa)} " if isa else "") + shlex.join(words)


def write_folder(folder: Path, symptom: Symptom, targets: Sequence[Target], command: str) -> tuple[str, ...]:
    """The names of the files. A side that crashed has no outputs."""
    try:
        folder.mkdir(exist_ok=True)
        for name in _OUTPUTS:
            (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise OutputError(f"Cannot write {folder}: {error.strerror}. Choose another folder with -o.") from error
    write_text(folder / _COMMAND, f'#!/bin/sh\ncd "$(dirname "$0")" && {command}\n')
    with suppress(OSError):
        (folder / _COMMAND).chmod(0o755)
    for name, file, target in zip(_MODELS, symptom.case.files, targets, strict=True):
        write_engine_file(target.recorded_in(file, alone=True), folder / name)
    _write_arrays(folder / _INPUT, symptom.case.feed)
    for name, outcome in zip(_OUTPUTS, (symptom.a, symptom.b), strict=True):
        if not outcome.crash:
            _write_arrays(folder / name, outcome.outputs)
    write_text(folder / _VERSIONS, json.dumps(_versions(symptom, targets), indent=2) + "\n")
    return tuple(name for name in _FILES if (folder / name).exists())


def _versions(symptom: Symptom, targets: Sequence[Target]) -> dict[str, object]:
    versions: dict[str, object] = {"python": platform.python_version(), "system": platform.platform()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    versions |= {"processor": processor_name(), "instruction_set": current_isa().name}
    for side, target, outcome in zip("ab", targets, (symptom.a, symptom.b), strict=True):
        versions[side] = {"device": target.device, "target": outcome.target, "crash": outcome.failure}
    return versions


def _write_arrays(path: Path, arrays: Feed) -> None:
    """Not by `np.savez`, which cannot store an array named `file`."""
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, value in arrays.items():
            array = value if is_numeric(value) else np.asarray(value, object).astype(str)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array.astype(np.float32) if array.dtype.kind == "V" else array)


def anonymous(file: EngineFile) -> EngineFile:
    """A repro goes to strangers, who need none of what the model says of itself."""
    return replace(file, graph=replace(file.graph, defaults=(), header=Header()))


def privacy_findings(private: tuple[str, ...] | None) -> Iterator[Finding]:
    if private is None:
        message = "The folder holds some of your weights, and an input computed from your data if you gave any."
        yield Finding("private-data", message, "Add --scramble to replace them with random values.")
    elif private:
        message = f"The folder holds the real values of {', '.join(private)}, which the symptom or the model needs."
        yield Finding("private-data", message, "Check that you may share those, or try another --seed.")
