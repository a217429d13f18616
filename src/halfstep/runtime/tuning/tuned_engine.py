"""Makes tuned engines: from a graph and a plan, or from a saved file."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from halfstep.deadline import OutOfTimeError
from halfstep.ir.graph import Graph, Shape
from halfstep.ops.shapes import default_shapes
from halfstep.runtime.compiler import Compiler
from halfstep.runtime.engine import Engine
from halfstep.runtime.file import EngineFile, Metadata
from halfstep.runtime.shape_ranges import with_ranges
from halfstep.runtime.target import Target

if TYPE_CHECKING:
    from halfstep.quantize.plan import Plan

_Shapes = Mapping[str, Shape] | None


def build_engine(
    graph: Graph,
    target: Target,
    *,
    plan: "Plan | None" = None,
    shapes: _Shapes = None,
    min_shapes: _Shapes = None,
    max_shapes: _Shapes = None,
    task: dict[str, Any] | None = None,
    seed: int = 0,
) -> Engine:
    """Write the plan into the graph, or with no plan take the graph as it is, and tune it for the target."""
    from halfstep.quantize.apply import apply_plan
    from halfstep.quantize.planning.plan_check import tied_to_weights

    graph = with_ranges(graph, min_shapes or {}, max_shapes or {})
    metadata = Metadata(shapes=dict(shapes or {}), task=task)
    if plan is not None:
        graph, plan = apply_plan(graph, plan), tied_to_weights(plan, graph)
        metadata = replace(metadata, precision=plan.precision, plan=plan.to_json(), reasons=plan.reasons)
    return tune_engine(EngineFile(graph, metadata), target, seed)


def tune_engine(file: EngineFile, target: Target, seed: int = 0) -> Engine:
    """The engine with tactics timed for this target, unless time runs out. Those of other targets are kept."""
    from halfstep.runtime.tuning.tactics import tune
    from halfstep.runtime.tuning.timing_cache import TimingCache

    file = target.recorded_in(file)
    compiler = Compiler(file, target)
    network = compiler.first_network()
    if network is not None:
        name, metadata = compiler.backend.target, file.metadata
        tactics = metadata.tactics
        with suppress(OutOfTimeError):
            tactics = tactics | {name: tune(compiler.backend, network, TimingCache(target.timing_cache, name), seed)}
        shapes = default_shapes(file.graph, metadata.shapes)
        compiler.file = replace(file, metadata=replace(metadata, shapes=shapes, tactics=tactics))
    return Engine(compiler, network)
