from typing import Unpack

from halfstep.arguments.checks import claim_output
from halfstep.arguments.data import open_data
from halfstep.arguments.declaration import command
from halfstep.arguments.engines import ModelLike
from halfstep.arguments.options import BuildOptions
from halfstep.build.pipeline import Builder
from halfstep.build.plan_files import given_plan, write_plan
from halfstep.errors import UsageError, check_choice
from halfstep.overwrites import FilePath
from halfstep.quantize.formats.table import PRECISIONS, format_named
from halfstep.runtime.engine import Engine, ready_to_serve
from halfstep.runtime.findings import UNCHECKED, unused_evidence
from halfstep.runtime.introspect import attach_evidence
from halfstep.tensorrt.ranges.plans import build_with_ranges, gather_ranges


@command
def build(model: ModelLike, output: FilePath | None = None, **options: Unpack[BuildOptions]) -> Engine:
    """Compile a path, a `ModelProto`, or a PyTorch module with `example_inputs`. Save it too if `output` is given."""
    claim_output(output, "output")
    precision, calib = check_choice("--precision", options["precision"], PRECISIONS), options["calib"]
    plan, ranges = given_plan(options), gather_ranges(options)
    builder = Builder.read(model, options)
    changes_precision = precision != "fp32" or bool(builder.overrides) or plan is not None
    if changes_precision and (own := builder.file.metadata.precision) != "fp32":
        raise UsageError(
            f"This is already an {own} engine, so its precision cannot change. Build from the original model."
        )
    dataset = None if calib is None else open_data(calib, builder.graph, task=builder.task)
    if dataset is not None:
        builder = builder.fed_by(dataset).tuned_for(dataset.shapes)
    if ranges:
        engine = build_with_ranges(builder, precision, ranges, dataset)
    elif changes_precision and plan is None:
        engine = builder.build_in(precision, dataset, check=not options["no_check"])
    else:
        engine = builder.build(plan)
    engine = builder.finish(engine)
    asked = {precision, *builder.overrides.values()}
    if calib is None and "fp16" in asked and plan is None:
        attach_evidence(engine, {UNCHECKED: True})
    attach_evidence(engine, unused_evidence(_unused_flags(options, asked)))
    if output is not None:
        engine.save(output)
    write_plan(engine, options["save_plan"])
    return ready_to_serve(engine)


def _unused_flags(options: BuildOptions, precisions: set[str]) -> list[str]:
    """Whoever gives them most likely forgot --precision. Samples still give the shapes to tune for."""
    is_narrow = any(format_named(each).is_narrow for each in precisions)
    unused = {
        "--calib": options["calib"] is not None and (options["plan"] is not None or not is_narrow),
        "--calibrator": options["calibrator"] and "int8" not in precisions,
        "--scheme": options["scheme"] and "int8" not in precisions,
    }
    return [flag for flag, is_unused in unused.items() if is_unused]
