"""Options that several commands share. Each reaches the command's function as the keyword of the same name."""

from inspect import Parameter
from typing import Annotated, Any

import typer


def option(name: str, kind: Any, metavar: str | None, help: str, default: Any = None, short: str = "") -> Parameter:
    flags = filter(None, [short, "--" + name.replace("_", "-")])
    info = typer.Option(*flags, metavar=metavar, help=help)
    return Parameter(name.partition("/")[0], Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, info])


def required(name: str, metavar: str, help: str, short: str = "") -> Parameter:
    return option(name, str, metavar, help, Parameter.empty, short)


def flag(name: str, help: str) -> Parameter:
    return option(name, bool, None, help, False)


Model = Annotated[str, typer.Argument(metavar="MODEL", help="An ONNX model.")]
Engine = Annotated[str, typer.Argument(metavar="ENGINE", help="An engine, or a plain ONNX model.")]
Engines = Annotated[list[str], typer.Argument(metavar="A [B ...]", help="Engines or ONNX models. A is the baseline.")]
Pair = Annotated[list[str], typer.Argument(metavar="A B", help="Engines or ONNX models. A is taken as right.")]

DATA_FORMS = "an .npz, .npy or IDX file, or a folder of .npz feeds or of images"

LABELS = option("labels", str | None, "FILE", "Labels for --data: IDX, a text or CSV list, or COCO JSON.")
BATCH = option("batch", int | None, "N", "Samples in each call. Default: the model's fixed batch, or 1.")
REPORT = option("report", str | None, "R.html", "Also write a report: one HTML file that works offline.")
SAVE_PLAN = option("save_plan", str | None, "PLAN.json", "Also write the precision plan, for `build --plan`.")
SEED = option("seed", int, "N", "Seeds whatever is random.", 0)
RAY = option("ray", str | None, "ADDRESS", "Share calibration and scoring with a Ray cluster. local starts one.")
STRICT = option("strict/--no-strict", bool, None, "The whole 95% interval must pass, not just the estimate.", True)
RAW_INPUT = flag("raw_input", "Take uint8 RGB pixels in NHWC order, and normalise them in the engine.")
SHAPES = option("shapes", list[str] | None, "NAME:1x3x224x224", "Sizes for free dimensions. Repeat, or use commas.")

SHAPE_RANGE = (
    option("min_shapes", list[str] | None, "NAME:SHAPE", "The smallest inputs that the engine accepts."),
    option("max_shapes", list[str] | None, "NAME:SHAPE", "The largest inputs that the engine accepts."),
)
QUANTISATION = (
    option("calibrator", str | None, "NAME", "minmax, percentile, entropy or mse: how INT8 ranges are found."),
    option("scheme", str | None, "NAME", "tensorrt keeps INT8 to static symmetric per-tensor scales."),
    option("layer_precision", list[str] | None, "PATTERN=fp32", "A precision for layers whose nodes match. Repeat."),
)
SIDES = (
    option("device_a", str | None, "NAME", "The device for A alone."),
    option("device_b", str | None, "NAME", "The device for B alone."),
)
TARGET = (
    option("device", str, "NAME", "cpu, cuda, cuda:N, dla-sim, or reference for plain NumPy.", "cpu"),
    option("threads", int | None, "N", "Default: every allowed core."),
    option("timing_cache", str | None, "FILE", "Keeps the fastest tactics between builds."),
    option("min_segment_size", int, "N", "Leave native islands of fewer nodes to ONNX Runtime.", 1),
    flag("no_fallback", "Fail rather than let ONNX Runtime run a node."),
    option("dla", str | None, "xavier|orin", "For dla-sim: whose layer rules. Default: as built, or orin."),
    option("dla_arithmetic", str | None, "NAME", "nvdla (the default), gpu, fp16-rescale or int16-accumulator."),
    option("dla_max_batch", int | None, "N", "Larger batches are split. Default: 4096; early Xavier had 32."),
    option("allow_gpu_fallback/--no-gpu-fallback", bool | None, None, "Give layers that the DLA refuses to the GPU."),
    option("outputs", list[str] | None, "NAME", "For a TensorFlow, UFF or Caffe model: its outputs. Repeat."),
    option("weights", str | None, "FILE", "For a Caffe .prototxt. Default: the .caffemodel of the same name."),
)
TASK = (
    option("task", str | None, "NAME", "imagenet, yolox, detr, dino or FILE.py:NAME: how to read images and score."),
    option("resize", str | None, "SIZE", "Scale the short side to N pixels, or the image to HxW."),
    option("crop", str | None, "SIZE", "Cut N or HxW pixels from the centre."),
    option("letterbox/--no-letterbox", bool | None, None, "Keep the image's proportions, and pad the rest."),
    option("mean", str | None, "R,G,B", "Subtracted from each channel."),
    option("std", str | None, "R,G,B", "Divides each channel."),
    option("channel_order", str | None, "rgb|bgr", "The order of the model's colour channels."),
    option("layout", str | None, "nchw|nhwc", "The order of the model's input axes."),
)
REPORTING = (
    option("json", str | None, "FILE", "Also write the result as JSON. With -, print only the JSON."),
    option("quiet", bool, None, "Show no progress.", False, "-q"),
)
