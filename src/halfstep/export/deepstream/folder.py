"""Writes an engine for DeepStream: behind Triton for `nvinferserver`, and as a model for `nvinfer`'s TensorRT."""

import os
import re
import shlex
from pathlib import Path

import numpy as np
import onnx

from halfstep.arguments.engines import Source
from halfstep.errors import ModelError
from halfstep.export.deepstream.frames import Frames, frames_for
from halfstep.export.deepstream.labels import Labels, labels_for
from halfstep.export.folder import files_in, new_folder
from halfstep.export.protobuf_text import Enum, Message, protobuf_text
from halfstep.export.tensorrt.model import export_model
from halfstep.export.triton.folder import Serving, server_command, write_model_folder
from halfstep.export.triton.interface import interface_of
from halfstep.files import write_text
from halfstep.findings import Finding
from halfstep.ir.feeds import format_shape
from halfstep.overwrites import FilePath
from halfstep.results import ExportResult
from halfstep.tasks.presets import resolve_task

_LABELS, _MODEL, _REPOSITORY = "labels.txt", "model.onnx", "triton"
_TRITON_GRPC = "localhost:8001"
_COLOR_FORMATS = ("RGB", "BGR", "GRAY")
_NETWORK_MODES = ("fp32", "int8", "fp16")
"""Each of these two is in the order of `nvinfer`'s numbers."""
_CLASSIFIER, _RAW_TENSORS = 1, 100
_PLAIN_NAME = re.compile(r"[\w./-]+", re.ASCII)
_SHAPE_FLAGS = ("--minShapes", "--optShapes", "--maxShapes")


def export_deepstream(source: Source, output: FilePath, serving: Serving) -> ExportResult:
    graph, metadata = source.file.graph, source.file.metadata
    if (task := resolve_task(None, None, metadata.task, graph.header.properties)) is None:
        raise ModelError(
            f"{source.name} does not say how an image becomes its input. "
            "Build it with a preset --task, or with --resize, --mean and --std."
        )
    frames, interface = frames_for(source, task.recipe), interface_of(source, serving.max_batch)
    labels, batch = labels_for(graph, interface.outputs, task), interface.max_batch or 1
    findings, model, name = [*frames.findings, *interface.findings], None, Path(output).resolve().name
    commands = [server_command(Path(output).resolve() / _REPOSITORY / name)]
    with new_folder(output) as folder:
        write_model_folder(source, interface, serving, folder / _REPOSITORY / name)
        write_text(folder / "nvinferserver.txt", protobuf_text(_nvinferserver(name, frames, labels, batch)))
        if labels.text:
            write_text(folder / _LABELS, labels.text)
        try:
            model = _write_for_tensorrt(source, frames, folder / _MODEL)
        except ModelError as error:
            findings.append(
                Finding("not-exportable", f"Nothing was written for nvinfer. {error}", "Use nvinferserver.")
            )
        else:
            write_text(folder / "nvinfer.txt", _nvinfer(frames, labels, batch, model))
            commands.append(_trtexec(Path(output), frames, batch, model))
            findings += model.findings
    return ExportResult(
        format="deepstream",
        output=os.fspath(output),
        opset=model.opset if model else None,
        command="\n".join(commands),
        layer_precisions=model.layer_precisions if model else {},
        files=files_in(output),
        findings=tuple(findings),
    )


def _nvinferserver(name: str, frames: Frames, labels: Labels, batch: int) -> Message:
    image = frames.image
    is_free = any(isinstance(size, str) for size in (image.spec.shape or ())[1:])
    parser: Message = {"classification": {"threshold": 0}} if labels.classifies else {"other": {}}
    return {
        "infer_config": {
            "unique_id": 1,
            "gpu_ids": [0],
            "max_batch_size": batch,
            "backend": {
                "inputs": {"name": image.spec.name, "dims": [*frames.shape]} if is_free else None,
                "triton": {"model_name": name, "version": -1, "grpc": {"url": _TRITON_GRPC}},
            },
            "preprocess": {
                "network_format": Enum(f"IMAGE_FORMAT_{frames.color}"),
                "tensor_order": Enum("TENSOR_ORDER_NHWC" if image.channels_last else "TENSOR_ORDER_LINEAR"),
                "tensor_name": image.spec.name,
                "maintain_aspect_ratio": int(frames.keeps_aspect),
                "symmetric_padding": int(frames.is_centred),
                "frame_scaling_filter": frames.filter,
                "normalize": {"scale_factor": frames.scale, "channel_offsets": [*frames.offsets]},
            },
            "postprocess": {"labelfile_path": _LABELS if labels.text else None, **parser},
        },
        "input_control": {"process_mode": Enum("PROCESS_MODE_FULL_FRAME")},
        "output_control": {"output_tensor_meta": True},
    }


def _write_for_tensorrt(source: Source, frames: Frames, path: Path) -> ExportResult:
    """`nvinfer` feeds FP32. A raw engine's export begins with a cast to it, and so can take its pixels as floats."""
    spec, is_raw = frames.image.spec, bool(source.file.metadata.raw_input)
    if spec.dtype != np.float32 and not is_raw:
        raise ModelError(f"It feeds FP32, and input {spec.name!r} is {spec.dtype}.")
    result = export_model(source, path, None, cache_is_named=False)
    if is_raw:
        model = onnx.load(path, load_external_data=False)
        (pixels,) = (each for each in model.graph.input if each.name == spec.name)
        pixels.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        onnx.save(model, path)
    return result


def _network_mode(model: ExportResult) -> tuple[str, list[str]]:
    """With the layers that must stay FP32 in it. If the file cannot name one of them safely, all layers stay FP32."""
    flags = shlex.split(model.command)
    mode = next((each for each in _NETWORK_MODES if f"--{each}" in flags), "fp32")
    wide = [name for name, each in model.layer_precisions.items() if mode == "fp16" and each in ("fp32", "bf16")]
    return (mode, wide) if all(map(_PLAIN_NAME.fullmatch, wide)) else ("fp32", [])


def _engine_file(batch: int, model: ExportResult) -> str:
    """The name under which `nvinfer` saves one that it builds itself."""
    return f"{_MODEL}_b{batch}_gpu0_{_network_mode(model)[0]}.engine"


def _trtexec(folder: Path, frames: Frames, batch: int, model: ExportResult) -> str:
    """Left to build the engine itself, `nvinfer` drops INT8 for FP16 where it has no calibration cache."""
    spec, replaced = frames.image.spec, ("--onnx", *_SHAPE_FLAGS)
    flags = [flag for flag in shlex.split(model.command)[1:] if not flag.startswith(replaced)]
    if spec.shape != (1, *frames.shape):
        shapes = (format_shape((rows, *frames.shape)) for rows in (1, batch, batch))
        flags += (f"{flag}={spec.name}:{shape}" for flag, shape in zip(_SHAPE_FLAGS, shapes, strict=True))
    engine = folder / _engine_file(batch, model)
    return shlex.join(["trtexec", f"--onnx={folder / _MODEL}", *flags, f"--saveEngine={engine}"])


def _nvinfer(frames: Frames, labels: Labels, batch: int, model: ExportResult) -> str:
    mode, wide = _network_mode(model)
    properties = {
        "gie-unique-id": 1,
        "gpu-id": 0,
        "process-mode": 1,
        "onnx-file": _MODEL,
        "model-engine-file": _engine_file(batch, model),
        "network-mode": _NETWORK_MODES.index(mode),
        "layer-device-precision": ";".join(f"{name}:fp32:gpu" for name in wide) or None,
        "batch-size": batch,
        "infer-dims": f"{frames.image.channels};{frames.height};{frames.width}",
        "network-input-order": int(frames.image.channels_last),
        "model-color-format": _COLOR_FORMATS.index(frames.color),
        "net-scale-factor": frames.scale,
        "offsets": ";".join(map(str, frames.offsets)),
        "maintain-aspect-ratio": int(frames.keeps_aspect),
        "symmetric-padding": int(frames.is_centred),
        "scaling-filter": frames.filter,
        "network-type": _CLASSIFIER if labels.classifies else _RAW_TENSORS,
        "classifier-threshold": 0 if labels.classifies else None,
        "labelfile-path": _LABELS if labels.text else None,
        "output-tensor-meta": 1,
    }
    return "[property]\n" + "".join(f"{key}={value}\n" for key, value in properties.items() if value is not None)
