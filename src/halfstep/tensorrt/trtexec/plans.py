"""The precision plan that the flags ask for."""

import glob
import os
from collections.abc import Mapping

from halfstep.errors import DataError, UsageError
from halfstep.ir.graph import Graph
from halfstep.quantize.formats.narrow_models import is_quantised
from halfstep.quantize.plan import Plan
from halfstep.quantize.planning.planner import make_plan
from halfstep.quantize.planning.structure import Structure
from halfstep.tensorrt.ranges.files import read_ranges
from halfstep.tensorrt.ranges.plans import RangedPlan, plan_with_invented_ranges, plan_with_ranges
from halfstep.tensorrt.trtexec.flags import Flags, matches
from halfstep.tensorrt.trtexec.log import Log

_NARROW = ("fp16", "bf16", "int8", "fp8", "int4")
_MODELS_OWN_TYPES = ("int32", "int64", "uint8", "bool", "fp8", "int4")
_LAYER_TYPES = ("fp32", "fp16", "bf16", "int8", *_MODELS_OWN_TYPES)


def permitted(flags: Flags) -> list[str]:
    """The narrow precisions, widest first. The DLA has no FP32."""
    implied = {"fp16", "int8"} if "best" in flags else {"fp16"} if "useDLACore" in flags else set()
    return [name for name in _NARROW if name in flags or name in implied]


def plan_for(flags: Flags, graph: Graph, device: str, log: Log) -> RangedPlan:
    """trtexec only permits a precision, and may not use it. Here the narrowest that is permitted is used."""
    allowed = permitted(flags)
    if "stronglyTyped" in flags and allowed:
        raise UsageError(f"--stronglyTyped takes every type from the model. Leave it out, or leave out --{allowed[0]}.")
    for name in {"fp8", "int4"}.intersection(allowed):
        log.info(f"Note: --{name} has no effect here: as in TensorRT, only a model's own Q/DQ nodes choose it.")
    half = next((name for name in allowed if name in ("fp16", "bf16")), "fp32")
    overrides = _overrides(flags, graph, "int8" in allowed, log)
    if "calib" in flags and (is_quantised(graph) or "int8" not in allowed):
        cause = "the model has its own Q/DQ scales" if is_quantised(graph) else "neither --int8 nor --best is given"
        log.warn("flag-ignored", f"--calib is not used, as {cause}.", "Check the command.")
    if is_quantised(graph):
        planned = RangedPlan(make_plan(graph, "int8", overrides=overrides), {})
    elif "int8" in allowed:
        planned = _int8_plan(flags, graph, overrides, "fp32" if device == "cpu" else half)
    else:
        planned = RangedPlan(make_plan(graph, half, overrides=overrides), {})
    if flags.text("precisionConstraints") == "obey":
        _check_obeyed(graph, planned.plan, flags.pairs("layerPrecisions"))
    return planned


def _int8_plan(flags: Flags, graph: Graph, overrides: Mapping[str, str], otherwise: str) -> RangedPlan:
    if (cache := flags.text("calib")) is None:
        return plan_with_invented_ranges(graph, overrides, otherwise)
    if not os.path.lexists(cache):
        raise DataError(
            f"The calibration cache {cache} does not exist. TensorRT's trtexec would calibrate on noise without a "
            "word, and write no cache. Check the path, or make one with `halfstep tao` or `halfstep export`."
        )
    return plan_with_ranges(graph, read_ranges(cache), overrides=overrides, otherwise=otherwise)


def _overrides(flags: Flags, graph: Graph, has_int8: bool, log: Log) -> dict[str, str]:
    """As Halfstep's patterns, of which the last wins: a lone `*`, then other patterns, then exact names."""
    given = flags.pairs("layerPrecisions")
    for pattern, kind in given.items():
        if kind not in _LAYER_TYPES:
            raise UsageError(f"--layerPrecisions makes {pattern!r} {kind!r}. Choose from {', '.join(_LAYER_TYPES)}.")
    if flags.choice("precisionConstraints", "none", "prefer", "obey") == "none" and "useDLACore" not in flags:
        if given:
            message = "--layerPrecisions is ignored, as it is by TensorRT, without --precisionConstraints."
            log.warn("flag-ignored", message, "Add --precisionConstraints=prefer or obey.")
        return {}
    if "int8" in given.values() and not has_int8:
        raise UsageError("--layerPrecisions asks for int8, which is not permitted. Add --int8.")
    names = {name for node in graph.nodes for name in (node.name, *node.user_names)}
    overrides = {}
    for pattern in sorted(given, key=lambda each: (each in names, each != "*")):
        if pattern not in names and not any(matches(pattern, name) for name in names):
            log.warn("flag-ignored", f"--layerPrecisions names {pattern!r}, which matches no layer.", "Check the name.")
        elif given[pattern] in _MODELS_OWN_TYPES:
            log.info(f"Note: --layerPrecisions has no effect on {pattern!r}: only the model chooses {given[pattern]}.")
        else:
            escaped = pattern if pattern in names else "*".join(map(glob.escape, pattern.split("*", 1)))
            overrides[escaped] = given[pattern]
    return overrides


def _check_obeyed(graph: Graph, plan: Plan, given: Mapping[str, str]) -> None:
    for node in Structure(graph).weighted:
        wanted = given.get(node.name) or next(
            (given[each] for each in sorted(given, key="*".__ne__)[::-1] if matches(each, node.name)), None
        )
        decision = plan.nodes[node.name]
        if wanted not in (None, *_MODELS_OWN_TYPES, decision.precision) and "layer pattern" not in decision.reason:
            raise UsageError(
                f"--precisionConstraints=obey cannot make {node.name!r} {wanted}: {decision.reason or 'it is fused'}. "
                "Use prefer, or change --layerPrecisions."
            )
