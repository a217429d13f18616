from collections.abc import Mapping
from typing import Any, Unpack

from halfstep.arguments.checks import FilePath, check_count, writes
from halfstep.arguments.data import open_data
from halfstep.arguments.options import LayerPrecision, Options, Shapes, make_target
from halfstep.arguments.ray import on_ray
from halfstep.arguments.task import Data
from halfstep.build.default_inputs import fed_by, with_defaults_restored
from halfstep.build.pipeline import Builder, Settings
from halfstep.build.plan_files import PlanLike, read_plan, write_plan
from halfstep.errors import UsageError, check_choice
from halfstep.measure.accuracy.ruin import LIMITS
from halfstep.quantize.formats.table import PRECISIONS
from halfstep.quantize.plan import Plan
from halfstep.runtime.engine import Engine
from halfstep.runtime.findings import UNCHECKED, unused_evidence
from halfstep.runtime.introspect import attach_evidence
from halfstep.tasks.raw_input import finish_engine
from halfstep.tensorrt.ranges.build import build_with_ranges, gather_ranges


@writes("output", "save_plan")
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
    no_check: bool = False,
    device: str = "cpu",
    threads: int | None = None,
    seed: int = 0,
    ray: str | None = None,
    **options: Unpack[Options],
) -> Engine:
    """Compile a path, a `ModelProto`, or a PyTorch module with `example_inputs`. Save it too if `output` is given."""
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
    dataset = None if calib is None else open_data(calib, builder.graph, task=builder.task)
    original, builder = builder, builder if dataset is None else fed_by(builder, dataset).tuned_for(dataset.shapes)
    plans = changes_precision and not given
    statistics = builder.calibrate(dataset) if dataset is not None and plans else None
    if imported:
        engine = build_with_ranges(builder, precision, imported, statistics)
    elif plans and dataset is not None and not no_check:
        engine = builder.build_checked(precision, statistics, dataset)
    else:
        engine = builder.build(builder.plan(precision, statistics) if plans else given)
    engine = finish_engine(with_defaults_restored(engine, original), builder.task, builder.target)
    asked = {precision, *settings.overrides.values()}
    if calib is None and "fp16" in asked and not given:
        attach_evidence(engine, {UNCHECKED: True})
    attach_evidence(engine, unused_evidence(_unused_options(asked, settings, calib is not None, given is not None)))
    if output is not None:
        engine.save(output)
    write_plan(engine, save_plan)
    return engine


def _unused_options(precisions: set[str], settings: Settings, has_samples: bool, has_plan: bool) -> list[str]:
    """Whoever gives them most likely forgot --precision. Samples still give the shapes to tune for."""
    unused = {
        "--calib": has_samples and (has_plan or precisions.isdisjoint(LIMITS)),
        "--calibrator": settings.calibrator and "int8" not in precisions,
        "--scheme": settings.scheme and "int8" not in precisions,
    }
    return [option for option, is_unused in unused.items() if is_unused]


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
