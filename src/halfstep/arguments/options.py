"""Every option, declared once: its keyword, type, default, check, flag and help.

A command's function and its command line both take `**options: Unpack[SomeOptions]`. The keys' order, bases first, is
that of `--help`. A key with no `Option` is for Python alone. This module imports nothing heavy, as `--help` reads it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

from halfstep.arguments.checks import LayerPrecision, Shapes, StatePatterns, check_amount, check_count
from halfstep.arguments.declaration import Operand, Option, output_file, switch
from halfstep.overwrites import FilePath

if TYPE_CHECKING:
    from halfstep.arguments.plugins import PluginLike
    from halfstep.data.feeds import Data
    from halfstep.data.labels import LabelsLike
    from halfstep.runtime.engine import Engine
    from halfstep.runtime.file import ModelFile

TensorRanges = Mapping[str, float | Sequence[float]]

DATA_FORMS = "an .npz, .npy, IDX, text or data.yaml file, or a folder of .npz feeds, images or texts"

MODEL = Operand("MODEL", "An ONNX model, or hf://ORG/NAME[/FILE.onnx].")
ENGINE = Operand("ENGINE", "An engine, a plain ONNX model, or hf://ORG/NAME[/FILE.onnx].")
ENGINES = Operand("A [B ...]", "Engines or ONNX models. A is the baseline.")
PAIR = Operand("A B", "Engines or ONNX models. A is taken as right.")

_ACCURACY_MARGIN = Option("X", "Accuracy within this many points is the same.", 0.5, check=check_amount)
_BATCH = Option("N", "Samples in each call. Default: the model's fixed batch, or 1.", check=check_count)
_DEVICE = Option("NAME", "cpu, cuda, cuda:N, dla-sim, or reference for plain NumPy.", flag_default="cpu")
_LABELS = Option("FILE", "Labels for --data: IDX, a text or CSV list, COCO JSON, or a folder of YOLO files or masks.")
_RAY = Option("ADDRESS", "Share calibration and scoring with a Ray cluster. local starts one.")
_REPORT = output_file("R.html", "Also write a report: one HTML file that works offline.")
_SAVE_PLAN = output_file("PLAN.json", "Also write the precision plan, for `build --plan`.")
_SEED = Option("N", "Seeds whatever is random.", 0, check=partial(check_count, least=0))
_SHAPES = Option("NAME:1x3x224x224", "Sizes for free dimensions. Repeat, or use commas.", repeats=True)
_STRICT = Option(None, "The whole 95% interval must pass, not just the estimate.", True, flags="--strict/--no-strict")
_THREADS = Option("N", "Default: every allowed core.")


# Groups that several commands share.


class _Plugins(TypedDict, total=False):
    plugins: Annotated[
        "PluginLike | Sequence[PluginLike] | None",
        Option(
            "FILE",
            "Your own operators: a .py file, ONNX functions or an ONNX Runtime library. Repeat.",
            flags="--plugin",
            repeats=True,
        ),
    ]


class _Target(TypedDict, total=False):
    device: Annotated[str | None, _DEVICE]
    threads: Annotated[int | None, _THREADS]
    timing_cache: Annotated[FilePath | None, Option("FILE", "Keeps the fastest tactics between builds.")]
    min_segment_size: Annotated[int, Option("N", "Leave native islands of fewer nodes to ONNX Runtime.", 1)]
    no_fallback: Annotated[bool, switch("Fail rather than let ONNX Runtime run a node.")]
    dla: Annotated[str | None, Option("xavier|orin", "For dla-sim: whose layer rules. Default: as built, or orin.")]
    dla_arithmetic: Annotated[
        str | None, Option("NAME", "nvdla (the default), gpu, fp16-rescale or int16-accumulator.")
    ]
    dla_max_batch: Annotated[int | None, Option("N", "Larger batches are split. Default: 4096; early Xavier had 32.")]
    allow_gpu_fallback: Annotated[
        bool | None,
        Option(None, "Give layers that the DLA refuses to the GPU.", flags="--allow-gpu-fallback/--no-gpu-fallback"),
    ]
    outputs: Annotated[
        str | Sequence[str] | None,
        Option("NAME", "Cut the model at these tensors, which become its outputs. Repeat.", repeats=True),
    ]
    weights: Annotated[
        FilePath | None, Option("FILE", "For a Caffe .prototxt. Default: the .caffemodel of the same name.")
    ]


class TargetOptions(_Target, _Plugins, total=False):
    """Where an engine runs, and how its model is read."""


class _Task(TypedDict, total=False):
    task: Annotated[
        object,
        Option(
            "NAME",
            "How to read files and score outputs: imagenet, yolo, yolox, detr, dino, segmentation, embedding, "
            "language or FILE.py:NAME.",
        ),
    ]
    tokenizer: Annotated[
        FilePath | None,
        Option("FILE", "For text data: a tokenizer.json, or hf://ORG/NAME. Default: the one beside the model."),
    ]


class Preprocessing(TypedDict, total=False):
    """Overrides of a task's recipe."""

    resize: Annotated[
        int | Sequence[int] | str | None, Option("SIZE", "Scale the short side to N pixels, or the image to HxW.")
    ]
    crop: Annotated[int | Sequence[int] | str | None, Option("SIZE", "Cut N or HxW pixels from the centre.")]
    letterbox: Annotated[
        bool | None, Option(None, "Keep the image's proportions, and pad the rest.", flags="--letterbox/--no-letterbox")
    ]
    mean: Annotated[float | Sequence[float] | str | None, Option("R,G,B", "Subtracted from each channel.")]
    std: Annotated[float | Sequence[float] | str | None, Option("R,G,B", "Divides each channel.")]
    channel_order: Annotated[str | None, Option("rgb|bgr", "The order of the model's colour channels.")]
    layout: Annotated[str | None, Option("nchw|nhwc", "The order of the model's input axes.")]


class TaskOptions(_Task, Preprocessing, total=False):
    pass


class _Shapes(TypedDict, total=False):
    shapes: Annotated[Shapes | None, _SHAPES]


class _ShapeRange(_Shapes, total=False):
    min_shapes: Annotated[
        Shapes | None, Option("NAME:SHAPE", "The smallest inputs that the engine accepts.", repeats=True)
    ]
    max_shapes: Annotated[
        Shapes | None, Option("NAME:SHAPE", "The largest inputs that the engine accepts.", repeats=True)
    ]


class _Quantization(TypedDict, total=False):
    calibrator: Annotated[str | None, Option("NAME", "minmax, percentile, entropy or mse: how INT8 ranges are found.")]
    scheme: Annotated[str | None, Option("NAME", "tensorrt keeps INT8 to static symmetric per-tensor scales.")]
    layer_precision: Annotated[
        LayerPrecision | None, Option("PATTERN=fp32", "A precision for layers whose nodes match. Repeat.", repeats=True)
    ]


class _State(TypedDict, total=False):
    state: Annotated[
        StatePatterns | None,
        Option("OUTPUT=INPUT", "An output that a context feeds to an input. * matches any text. Repeat.", repeats=True),
    ]


class LoadOptions(_State, TargetOptions, total=False):
    pass


class _ModelInputs(TypedDict, total=False):
    example_inputs: object
    raw_input: Annotated[bool, switch("Take uint8 RGB pixels in NHWC order, and normalise them in the engine.")]


class PipelineOptions(_ShapeRange, _Quantization, TaskOptions, _ModelInputs, _State, TargetOptions, total=False):
    """What the build pipeline reads, for `build` and `optimize` alike."""

    device: Annotated[str | None, replace(_DEVICE, default="cpu")]
    seed: Annotated[int, _SEED]
    ray: Annotated[str | None, _RAY]


class _Sides(TypedDict, total=False):
    device_a: Annotated[str | None, Option("NAME", "The device for A alone.")]
    device_b: Annotated[str | None, Option("NAME", "The device for B alone.")]


# Each command's own options, and then all that it takes.


class _Build(TypedDict, total=False):
    precision: Annotated[str, Option("NAME", "fp32, tf32, fp16, bf16, fp8, int8 or int4.", "fp32")]
    calib: Annotated[
        "Data | None",
        Option("DATA", f"Samples to calibrate a narrow engine on, and to check it against FP32: {DATA_FORMS}."),
    ]
    calib_cache: Annotated[
        FilePath | None, Option("FILE", "INT8 ranges from a TensorRT cache, or from another tool's table.")
    ]
    ranges: TensorRanges | None
    plan: Annotated[
        "FilePath | Mapping[str, Any] | Engine | None",
        Option("FILE", "Build by a saved plan, or by another engine's. It needs no data."),
    ]
    no_check: Annotated[bool, switch("Do not check the engine against FP32 on --calib, nor repair what is ruined.")]
    save_plan: Annotated[FilePath | None, _SAVE_PLAN]


class BuildOptions(_Build, _Quantization, PipelineOptions, total=False):
    pass


class _Optimize(TypedDict, total=False):
    labels: Annotated["LabelsLike | None", _LABELS]
    calib: Annotated["Data | None", Option("DATA", "Samples to calibrate on. Default: a part of --data, set aside.")]
    output: Annotated[FilePath | None, output_file("ENGINE", "Where to save the chosen engine.", flags="-o --output")]
    save_plan: Annotated[FilePath | None, _SAVE_PLAN]
    report: Annotated[FilePath | None, _REPORT]
    max_drop: Annotated[
        float,
        Option(
            "X", "Points of the metric to spend; with no metric, per cent of output error.", 1.0, check=check_amount
        ),
    ]
    strict: Annotated[bool, _STRICT]
    margin: Annotated[float, _ACCURACY_MARGIN]
    time_limit: Annotated[
        float | None,
        Option(
            "SECONDS",
            "Try fewer plans and samples, so as to end in about this time.",
            check=partial(check_amount, zero=False),
        ),
    ]
    batch: Annotated[int | None, _BATCH]


class OptimizeOptions(_Optimize, PipelineOptions, total=False):
    pass


class _Run(TypedDict, total=False):
    draw: Annotated[FilePath | None, Option("FOLDER", "Also draw the boxes or masks on the images, in this folder.")]
    batch: Annotated[int | None, _BATCH]


class RunOptions(_Run, TaskOptions, TargetOptions, total=False):
    pass


class _Bench(TypedDict, total=False):
    min_speedup: Annotated[float | None, Option("X", "Exit with 1 unless each engine is X times as fast as A.")]
    strict: Annotated[bool, _STRICT]
    margin: Annotated[float, Option("X", "Speeds within this many per cent are the same.", 2.0, check=check_amount)]
    rounds: Annotated[
        int | None, Option("N", "Default: as many as fit in 1.5 s for each engine; at least 30, unless replaying.")
    ]
    data: Annotated["Data | None", Option("DATA", "Time on the first batch of these samples. Default: made-up inputs.")]
    replay: Annotated[bool, switch("Time all of --data in its order, from a fresh load, and judge the total time.")]
    batch: Annotated[int | None, _BATCH]
    shapes: Annotated[Shapes | None, _SHAPES]
    streams: Annotated[
        int | None,
        Option("N", "Time N callers at once, and judge throughput. They share out the cores.", check=check_count),
    ]
    profile: Annotated[bool, switch("List every layer: on the CPU against measured limits, by the time to be won.")]
    report: Annotated[FilePath | None, _REPORT]


class BenchOptions(_Bench, TaskOptions, TargetOptions, total=False):
    seed: Annotated[int, _SEED]


class _Eval(TypedDict, total=False):
    labels: Annotated["LabelsLike | None", _LABELS]
    max_drop: Annotated[
        float | None, Option("X", "Exit with 1 if an engine loses more points; with no metric, per cent.")
    ]
    strict: Annotated[bool, _STRICT]
    margin: Annotated[float, _ACCURACY_MARGIN]
    batch: Annotated[int | None, _BATCH]
    report: Annotated[FilePath | None, _REPORT]


class EvalOptions(_Eval, TaskOptions, TargetOptions, total=False):
    seed: Annotated[int, _SEED]
    ray: Annotated[str | None, _RAY]


class _Diff(TypedDict, total=False):
    labels: Annotated["LabelsLike | None", _LABELS]
    calib: Annotated["Data | None", Option("DATA", "What B was calibrated on, to check that it is like --data.")]
    samples: Annotated[
        int | None,
        Option("N", "Samples to compare layers on. Default: up to 32, fewer for a large model.", check=check_count),
    ]
    batch: Annotated[int | None, _BATCH]
    report: Annotated[FilePath | None, _REPORT]


class _FloatModel(TypedDict, total=False):
    fp32_model: Annotated[
        "ModelFile | None", Option("MODEL", "Across devices: the float model, to hold both sides against.")
    ]


class DiffOptions(_Diff, _Sides, _FloatModel, TaskOptions, TargetOptions, total=False):
    seed: Annotated[int, _SEED]
    ray: Annotated[str | None, _RAY]


class InspectOptions(_Shapes, TargetOptions, total=False):
    """For `verify` too."""

    seed: Annotated[int, _SEED]


class _Repro(TypedDict, total=False):
    data: Annotated["Data | None", Option("DATA", f"Samples that show it: {DATA_FORMS}. Default: made-up inputs.")]
    tolerance: Annotated[
        float | None,
        Option("X", "Per cent of output error that is no difference. Default: by precision.", check=check_amount),
    ]
    scramble: Annotated[bool, switch("Replace weights and data with random values, where the symptom survives that.")]
    check: Annotated[bool, switch("Only run both, and exit with 1 if they differ or one crashes.")]
    batch: Annotated[int | None, _BATCH]


class ReproOptions(_Repro, _Shapes, _Sides, TaskOptions, TargetOptions, total=False):
    seed: Annotated[int, _SEED]


class ServingOptions(TypedDict, total=False):
    """How Triton runs an exported engine."""

    device: Annotated[str | None, Option("NAME", "For Triton or a C library: cpu, cuda or cuda:N.")]
    threads: Annotated[int | None, Option("N", "For each of Triton's instances. Default: they share the cores.")]
    instances: Annotated[int | None, Option("N", "Triton's copies of the engine. Default: 1.", check=check_count)]
    max_batch: Annotated[
        int | None,
        Option("N", "Triton's largest batch, or its sequences. Default: the engine's, or 32.", check=check_count),
    ]


class ExportOptions(ServingOptions, _Plugins, total=False):
    format: Annotated[
        str | None,
        Option(
            "NAME",
            "For TensorRT: qdq (the default), or cache for a float model and a calibration cache. "
            "A folder: triton, deepstream or c.",
        ),
    ]
    target: Annotated[
        str | None,
        Option("NAME", "A C library's machine, such as x86-64-v3, aarch64 or cuda:sm_87. Default: this one."),
    ]
    calib_cache: Annotated[FilePath | None, Option("FILE", "Where to write the cache. Default: beside the model.")]


class ExplainOptions(TypedDict, total=False):
    report: Annotated[FilePath | None, _REPORT]


class TaoOptions(_Plugins, total=False):
    results_dir: Annotated[
        FilePath | None, Option("FOLDER", "Sets results_dir.", flags="-r --results-dir --results_dir")
    ]
    key: Annotated[
        str | None, Option("KEY", "Sets encryption_key, which an ONNX file does not need.", flags="-k --key")
    ]
    no_check: Annotated[bool, switch("Do not check an INT8 engine against FP32 on the calibration images.")]
    device: Annotated[str | None, Option("NAME", "Default: the GPU if there is one, or else cpu.")]
    threads: Annotated[int | None, _THREADS]
    seed: Annotated[int, _SEED]
    ray: Annotated[str | None, _RAY]


class ReportingOptions(TypedDict, total=False):
    """For the command line alone."""

    json: Annotated[str | None, Option("FILE", "Also write the result as JSON. With -, print only the JSON.")]
    quiet: Annotated[bool, Option(None, "Show no progress.", False, flags="-q --quiet")]
    verbose: Annotated[
        bool, switch("Show every finding. Default: up to three, and of a pass only those that limit it.")
    ]
