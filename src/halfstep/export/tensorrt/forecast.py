"""Whether `export` will take an engine: told from the options before a search, and from the engine after it."""

from collections.abc import Mapping
from functools import partial

from halfstep.errors import ModelError
from halfstep.export.tensorrt.graphs import exported_graph
from halfstep.findings import Finding
from halfstep.lowering.flow.open_bodies import throughout
from halfstep.quantize.formats.table import format_named, is_quantised
from halfstep.quantize.plan import Plan
from halfstep.quantize.plan_reader import plan_from_json
from halfstep.quantize.planning.planner import match_overrides
from halfstep.quantize.planning.structure import Structure
from halfstep.runtime.file import EngineFile

_OTHER_SCHEME = "If it is to run in TensorRT, add --scheme tensorrt."


def obstacle_before_search(model: EngineFile, scheme: str | None, overrides: Mapping[str, str]) -> Finding | None:
    """None if every engine that the search could choose has scales and formats that `export` writes."""
    if _is_refused(model):
        message = "The result cannot be exported for TensorRT, as the model has narrow layers that `export` refuses."
        return _not_exportable(message, "If it is to run there, start from the float model, with --scheme tensorrt.")
    structure = Structure(model.graph)
    if is_quantised(structure.graph):
        return None
    patterns = match_overrides(structure, overrides)
    wanted = {overrides.get(patterns.get(structure.layer_of[node], ""), "int8") for node in structure.weighted}
    if unwritable := sorted(name for name in wanted if not format_named(name).tensorrt_type):
        message = f"The result cannot be exported for TensorRT, as `export` does not write {unwritable[0].upper()}."
        return _not_exportable(message, "Give those layers another --layer-precision, and use --scheme tensorrt.")
    if scheme != "tensorrt" and (integer := next((each for each in ("int8", "int4") if each in wanted), None)):
        message = f"With these options, an {integer.upper()} result cannot be exported for TensorRT."
        return _not_exportable(message, _OTHER_SCHEME)
    return None


def obstacle_after_search(engine: EngineFile, foreseen: Finding | None) -> Finding | None:
    """What was foreseen, unless the chosen engine escapes it, as FP32 does."""
    if foreseen is None or not _is_refused(engine):
        return None
    if foreseen.advice != _OTHER_SCHEME:
        return foreseen
    message = f"`export` cannot write this {engine.metadata.precision.upper()} engine for TensorRT."
    return _not_exportable(message, "If it is to run there, run `optimize` again with --scheme tensorrt.")


def _is_refused(file: EngineFile) -> bool:
    plan = plan_from_json(file.metadata.plan) if file.metadata.plan else Plan("fp32", {})
    try:
        throughout(file.graph, partial(exported_graph, "", plan=plan, format="qdq"))
    except ModelError:
        return True
    return False


def _not_exportable(message: str, advice: str) -> Finding:
    return Finding("not-exportable", message, advice)
