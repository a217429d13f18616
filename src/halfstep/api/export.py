import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from halfstep.arguments.checks import claim_output
from halfstep.arguments.declaration import command, completed, flag_of
from halfstep.arguments.engines import EngineLike, Source, read_sources
from halfstep.arguments.options import ExportOptions, ServingOptions, TargetOptions
from halfstep.errors import UsageError, check_choice
from halfstep.export.c.library import export_library
from halfstep.export.deepstream.folder import export_deepstream
from halfstep.export.folder import claim_folder
from halfstep.export.tensorrt.model import export_model
from halfstep.export.triton.folder import Serving, export_triton
from halfstep.overwrites import FilePath
from halfstep.quantize.formats.table import own_precision
from halfstep.results import ExportResult
from halfstep.runtime.engine import Engine
from halfstep.runtime.target import Target

_SERVED = {"triton": export_triton, "deepstream": export_deepstream}
FORMATS = ("qdq", "cache", *_SERVED, "c")


@command
def export(engine: EngineLike, output: FilePath, **options: Unpack[ExportOptions]) -> ExportResult:
    """Write an engine for TensorRT: as a Q/DQ model (`qdq`), or as a float model and a calibration cache (`cache`).

    With `triton` or `deepstream`, `output` is a new or empty folder, which gets all that the server or pipeline needs.
    With `c` it gets a shared library, with its weights and header, for this machine's CPU or GPU, or for `target`.
    """
    format, calib_cache = options["format"], options["calib_cache"]
    if format is not None:
        check_choice("--format", format, FORMATS)
    serving: dict[str, Any] = {name: value for name, value in options.items() if name in ServingOptions.__annotations__}
    if options["target"] is not None and format != "c":
        raise UsageError("--target is for a C library. Leave it out, or use --format c.")
    if format in (*_SERVED, "c"):
        if calib_cache is not None:
            raise UsageError(f"--format {format} writes no calibration cache. Leave out --calib-cache.")
        claim_folder(output)
    if format in _SERVED:
        settings = Serving(**serving, plugins=options["plugins"])
        (source,) = read_sources([engine], completed(TargetOptions, {}))
        return _with_precision(_SERVED[format](source, output, settings), source)
    device = serving.pop("device") if format == "c" else None
    if unused := [name for name, value in serving.items() if value is not None]:
        raise UsageError(f"{flag_of(unused[0])} is for Triton. Leave it out, or use --format triton or deepstream.")
    if format == "c":
        (source,) = read_sources([engine], completed(TargetOptions, {}), needs_plugins=False)
        target = _library_target(engine, source, device, options["target"])
        return _with_precision(export_library(source.file, output, target, source.target.threads), source)
    claim_output(output, "output")
    format = format or ("qdq" if calib_cache is None else "cache")
    if format == "qdq" and calib_cache is not None:
        raise UsageError("A Q/DQ model holds its own scales. Leave out --calib-cache, or use --format cache.")
    cache = None if format == "qdq" else os.fspath(calib_cache or Path(output).parent / f"{Path(output).stem}.cache")
    claim_output(cache, "calib_cache")
    (source,) = read_sources([engine], completed(TargetOptions, {}), needs_plugins=False)
    return _with_precision(export_model(source, output, cache, cache_is_named=calib_cache is not None), source)


def _with_precision(result: ExportResult, source: Source) -> ExportResult:
    graph, precision = source.file.graph, source.file.metadata.precision
    sets_its_own = precision == "fp32" and any(own_precision(graph, node) for node in graph.nodes)
    return replace(result, precision=None if sets_its_own else precision)


def _library_target(engine: EngineLike, source: Source, device: str | None, target: str | None) -> str | None:
    """None for this machine's CPU. By default a library is for the device on which its engine runs, or was tuned."""
    if device is not None:
        is_gpu = Target(device).gpu is not None
        if not is_gpu and device != "cpu":
            raise UsageError(f"A C library cannot run on {device}. Give --device cpu, cuda or cuda:N.")
        if target is not None and str(target).startswith("cuda") != is_gpu:
            raise UsageError(f"--target {target} is not a kind of --device {device}. Leave out one of them.")
    elif isinstance(engine, Engine):
        device = engine.device
    elif {each.partition(" ")[0] for each in source.file.metadata.tactics} == {"cuda"}:
        device = "cuda"
    return device if target is None and Target(device or "cpu").gpu is not None else target
