import os
from pathlib import Path
from typing import Unpack

from halfstep.arguments.checks import claim_output
from halfstep.arguments.declaration import command, completed
from halfstep.arguments.engines import EngineLike, read_sources
from halfstep.arguments.options import ExportOptions, TargetOptions
from halfstep.errors import UsageError, check_choice
from halfstep.export.tensorrt.model import export_model
from halfstep.overwrites import FilePath
from halfstep.results import ExportResult

FORMATS = ("qdq", "cache")


@command
def export(engine: EngineLike, output: FilePath, **options: Unpack[ExportOptions]) -> ExportResult:
    """Write an engine for TensorRT: as a Q/DQ model (`qdq`), or as a float model and a calibration cache (`cache`)."""
    claim_output(output, "output")
    format, calib_cache = options["format"], options["calib_cache"]
    if format is not None:
        check_choice("--format", format, FORMATS)
    format = format or ("qdq" if calib_cache is None else "cache")
    if format == "qdq" and calib_cache is not None:
        raise UsageError("A Q/DQ model holds its own scales. Leave out --calib-cache, or use --format cache.")
    cache = None if format == "qdq" else os.fspath(calib_cache or Path(output).parent / f"{Path(output).stem}.cache")
    claim_output(cache, "calib_cache")
    (source,) = read_sources([engine], completed(TargetOptions, {}), needs_plugins=False)
    return export_model(source, output, cache, cache_is_named=calib_cache is not None)
