from typing import Any, Unpack

from halfstep.api.builder import Builder, Settings
from halfstep.api.checks import FilePath, check_count, check_output
from halfstep.api.options import LayerPrecision, Options, Shapes, make_target
from halfstep.api.samples import Data
from halfstep.data.open import open_data
from halfstep.engine.engine import Engine
from halfstep.errors import UsageError
from halfstep.precision.plan import PRECISIONS, check_choice


def build(
    model: Any,
    output: FilePath | None = None,
    *,
    precision: str = "fp32",
    calib: Data = None,
    calibrator: str | None = None,
    scheme: str | None = None,
    layer_precision: LayerPrecision | None = None,
    shapes: Shapes | None = None,
    min_shapes: Shapes | None = None,
    max_shapes: Shapes | None = None,
    example_inputs: Any = None,
    task: str | None = None,
    device: str = "cpu",
    threads: int | None = None,
    seed: int = 0,
    **options: Unpack[Options],
) -> Engine:
    """Compile a path, a `ModelProto`, or a PyTorch module with `example_inputs`. Save it too if `output` is given."""
    check_output(output, model, calib, options.get("timing_cache"))
    check_choice("precision", precision, PRECISIONS)
    check_count("--seed", seed, 0)
    settings = Settings.parse(shapes, min_shapes, max_shapes, calibrator, scheme, layer_precision)
    builder = Builder.read(model, example_inputs, make_target(device, threads, options), settings, task, options, seed)
    changes_precision = precision != "fp32" or bool(settings.overrides)
    if changes_precision and (own := builder.file.metadata.precision) != "fp32":
        raise UsageError(
            f"This is already an {own} engine, so its precision cannot change. Build from the original model."
        )
    statistics = None
    if calib is not None:
        dataset = open_data(calib, builder.graph.inputs, task=builder.task)
        builder = builder.tuned_for(dataset.shapes)
        statistics = builder.calibrate(dataset) if changes_precision else None
    engine = builder.build(builder.plan(precision, statistics, calibrator) if changes_precision else None)
    if output is not None:
        engine.save(output)
    return engine
