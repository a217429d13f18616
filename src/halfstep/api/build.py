from typing import Unpack

from halfstep.arguments.checks import claim_output
from halfstep.arguments.data import open_calibration
from halfstep.arguments.declaration import command
from halfstep.arguments.engines import ModelLike
from halfstep.arguments.options import BuildOptions
from halfstep.build.amend import amended_plan
from halfstep.build.pipeline import Builder
from halfstep.build.plan_files import clash_with, given_plan, plan_of, write_plan
from halfstep.errors import UsageError, check_choice
from halfstep.overwrites import FilePath
from halfstep.quantize.formats.table import PRECISIONS, format_named
from halfstep.runtime.engine import Engine, ready_to_serve
from halfstep.runtime.findings import UNCHECKED, unused_evidence
from halfstep.runtime.introspect import attach_evidence, file_of
from halfstep.tensorrt.ranges.plans import build_with_ranges, gather_ranges


@command
def build(model: ModelLike, output: FilePath | None = None, **options: Unpack[BuildOptions]) -> Engine:
    """Compile a path, a `ModelProto`, or a PyTorch module with `example_inputs`. Save it too if `output` is given."""
    claim_output(output, "output")
    precision, calib = check_choice("--precision", options["precision"], PRECISIONS), options["calib"]
    plan, ranges = given_plan(options), gather_ranges(options)
    builder = Builder.read(model, options)
    changes_precision = precision != "fp32" or bool(builder.overrides) or plan is not None
    amends = changes_precision and _amends_engine(builder, options, has_scales=bool(plan or ranges))
    dataset = None if calib is None else open_calibration(calib, builder.graph, builder.task, options["seed"])
    if amends:
        builder = builder.amended(plan_of(builder.file))
    if dataset is not None:
        builder = builder.fed_by(dataset).tuned_for(dataset.shapes)
    if ranges:
        engine = build_with_ranges(builder, precision, ranges, dataset)
    elif plan is not None:
        plan = amended_plan(plan, builder.graph, builder.overrides) if builder.overrides else plan
        engine = builder.build_by(plan, dataset)
    elif changes_precision and not amends:
        engine = builder.build_in(precision, dataset, check=not options["no_check"])
    else:
        engine = builder.build(None)
    engine = builder.finish(engine)
    follows_plan, asked = amends or plan is not None, {precision, *builder.overrides.values()}
    if precision == "int4" and not follows_plan and plan_of(file_of(engine)).storage == "fp16":
        asked.add("fp16")
    if "fp16" in (builder.overrides.values() if follows_plan else asked) and (follows_plan or calib is None):
        attach_evidence(engine, {UNCHECKED: True})
    attach_evidence(
        engine, unused_evidence(_unused_flags(options, asked, follows_plan, bool(plan and plan.compensated)))
    )
    if output is not None:
        engine.save(output)
    write_plan(engine, options["save_plan"])
    return ready_to_serve(engine)


def _amends_engine(builder: Builder, options: BuildOptions, has_scales: bool) -> bool:
    """Whether the model is a narrow engine, of which only single layers can change. `has_scales` is of the options."""
    metadata, overrides = builder.file.metadata, builder.overrides
    if metadata.precision == "fp32":
        is_planned = has_scales or options["precision"] != "fp32" or options["calib"] is not None
        return bool(metadata.plan) and not is_planned
    if has_scales or not overrides or clash_with(plan_of(builder.file), options):
        raise UsageError(
            f"This is already an {metadata.precision} engine, so only --layer-precision can change it. "
            "For another precision, plan or ranges, build from the original model."
        )
    return True


def _unused_flags(options: BuildOptions, precisions: set[str], follows_plan: bool, rounds_again: bool) -> list[str]:
    """Whoever gives them most likely forgot --precision. Samples still give the shapes to tune for."""
    is_narrow = any(format_named(each).is_narrow for each in precisions)
    lacks_int8 = "int8" not in precisions and not follows_plan
    unused = {
        "--calib": options["calib"] is not None and (follows_plan or not is_narrow) and not rounds_again,
        "--calibrator": options["calibrator"] and lacks_int8,
        "--scheme": options["scheme"] and lacks_int8 and "int4" not in precisions,
    }
    return [flag for flag, is_unused in unused.items() if is_unused]
