from collections.abc import Mapping
from typing import Any, Unpack

from halfstep.api.builder import Builder, Settings
from halfstep.api.checks import FilePath, check_count, check_outputs
from halfstep.api.cluster import on_ray
from halfstep.api.options import LayerPrecision, Options, Shapes, make_target
from halfstep.api.plans import PlanLike, read_plan, write_plan
from halfstep.api.ranges import build_with_ranges, gather_ranges
from halfstep.api.raw_input import finish_engine
from halfstep.api.samples import Data
from halfstep.compat.range_notes import UNCHECKED
from halfstep.data.open import open_data
from halfstep.engine.engine import Engine
from halfstep.engine.introspect import attach_evidence
from halfstep.errors import UsageError, check_choice
from halfstep.precision.plan import PRECISIONS, Plan


@on_ray
def build(
    model: Any,
    output: FilePath | None = None,
    *,
    precision: str = "fp32",
    calib: Data = None,
    calib_cache: FilePath | None = None,
    ranges: Mapping[str, Any] | None = None,
    plan: PlanLike | None = None,
    save_plan: FilePath | None = None,
    calibrator: str | None = None,
    scheme: str | None = None,
    layer_precision: LayerPrecision | None = None,
    shapes: Shapes | None = None,
    min_shapes: Shapes | None = None,
    max_shapes: Shapes | None = None,
    example_inputs: Any = None,
    task: str | None = None,
    raw_input: bool = False,
    device: str = "cpu",
    threads: int | None = None,
    seed: int = 0,
    ray: str | None = None,
    **options: Unpack[Options],
) -> Engine:
    """Compile a path, a `ModelProto`, or a PyTorch module with `example_inputs`. Save it too if `output` is given."""
    check_outputs(
        [output, save_plan], model, calib, calib_cache, plan, options.get("weights"), options.get("timing_cache")
    )
    check_choice("--precision", precision, PRECISIONS)
    check_count("--seed", seed, 0)
    settings = Settings.parse(shapes, min_shapes, max_shapes, calibrator, scheme, layer_precision)
    given = None if plan is None else _given_plan(plan, precision, settings)
    clashes = {"--plan": given, "--calib": calib_cache and calib is not None, "--scheme": scheme == "halfstep"}
    imported = gather_ranges(calib_cache, ranges, clashes, "int8" in (precision, *settings.overrides.values()))
    builder = Builder.read(
        model, example_inputs, make_target(device, threads, options), settings, task, options, seed, raw_input
    )
    changes_precision = precision != "fp32" or bool(settings.overrides) or given is not None
    if changes_precision and (own := builder.file.metadata.precision) != "fp32":
        raise UsageError(
            f"This is already an {own} engine, so its precision cannot change. Build from the original model."
        )
    statistics = None
    if calib is not None:
        dataset = open_data(calib, builder.graph.inputs, task=builder.task)
        builder = builder.tuned_for(dataset.shapes)
        statistics = builder.calibrate(dataset) if changes_precision and not given else None
    if imported:
        engine = build_with_ranges(builder, precision, imported, statistics)
    else:
        engine = builder.build(given or (builder.plan(precision, statistics) if changes_precision else None))
    engine = finish_engine(engine, builder.task, builder.target)
    if calib is None and "fp16" in (precision, *settings.overrides.values()) and not given:
        attach_evidence(engine, {UNCHECKED: True})
    if output is not None:
        engine.save(output)
    write_plan(engine, save_plan)
    return engine


def _given_plan(source: PlanLike, precision: str, settings: Settings) -> Plan:
    plan = read_plan(source)
    clashes = {
        "--precision": precision not in ("fp32", plan.precision),
        "--calibrator": settings.calibrator,
        "--scheme": settings.scheme,
        "--layer-precision": settings.overrides,
    }
    if option := next((name for name, given in clashes.items() if given), None):
        raise UsageError(f"--plan already sets every precision and scale. Leave out {option}, or edit the plan.")
    return plan
