from typing import Any, Unpack

from halfstep import progress
from halfstep.api.builder import Builder, Settings
from halfstep.api.checks import FilePath, check_count, check_output
from halfstep.api.options import LayerPrecision, Options, Shapes, make_target
from halfstep.api.samples import Data, find_task
from halfstep.data.open import open_data
from halfstep.engine.engine import Engine
from halfstep.model.load import load_model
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
    target, found_task = make_target(device, threads, options), find_task(task, options)
    with progress.step("Reading the model"):
        builder = Builder(load_model(model, example_inputs), target, settings, found_task, seed).check()
    changes_precision = precision != "fp32" or bool(settings.overrides)
    statistics = None
    if calib is not None:
        dataset = open_data(calib, builder.inputs, task=found_task)
        builder = builder.tuned_for(dataset.shapes)
        statistics = builder.calibrate(dataset) if changes_precision else None
    engine = builder.build(builder.plan(precision, statistics, calibrator) if changes_precision else None)
    if output is not None:
        engine.save(output)
    return engine
