"""ONNX Runtime and OpenVINO, each at its fastest settings and with its own quantiser."""

import contextlib
import io
import logging
import tempfile
from pathlib import Path

import onnxruntime

from benchmarks.cases import MNIST, SMALL, TAGGERS, TRANSFORMERS
from benchmarks.loaders import onnxruntime_runner, openvino_runner

onnxruntime.set_default_logger_severity(4)

PER_CHANNEL_OPSET = 13


def runners(case, precision, threads, shapes, samples):
    """For each of the peers' ways to run this precision, a loader, which gives None if the CPU cannot."""

    def ort(path):
        return lambda: onnxruntime_runner(path, threads, shapes)

    def openvino(path, float_type):
        return lambda: openvino_runner(path, threads, shapes, float_type)

    if precision == "fp32":
        return {"ort": ort(case.path), "openvino": openvino(case.path, "f32")}
    if precision == "bf16":
        return {"openvino": openvino(case.path, "bf16")}
    files = {name: quantised_path(case, name, samples) for name in quantisers_for(case)}
    files = {name: path for name, path in files.items() if path.exists()}
    loaders = {name: ort(path) for name, path in files.items() if name != "nncf"}
    if "nncf" in files:
        loaders |= {"openvino": openvino(files["nncf"], "f32"), "openvino-bf16": openvino(files["nncf"], "bf16")}
    if case.name in SMALL:  # On these, a peer's INT8 is often slower than its FP32.
        loaders |= {"ort-fp32": ort(case.path), "openvino-fp32": openvino(case.path, "f32")}
    return loaders


def quantisers_for(case):
    if case.name == MNIST:  # Both peers' quantisers fail on its last layer.
        return []
    if case.family == "deformable_detr":  # ONNX Runtime's static calibration of it takes over 11 GB.
        return ["nncf", "ort-dynamic"]
    if case.name in TAGGERS:  # ONNX Runtime has only a dynamic INT8 form of LSTM, and none of GRU.
        return ["nncf", "ort-dynamic"]
    return ["nncf", "ort", *(["ort-dynamic"] if case.family in TRANSFORMERS else [])]


def quantised_path(case, quantiser, samples):
    source = "real" if case.has_samples else "random" if case.random_weights else "synthetic"
    suffix = "xml" if quantiser == "nncf" else "onnx"
    return case.folder / "quantised" / f"{case.name}.{quantiser}.{source}{samples}" / f"model.{suffix}"


def quantise(case, quantiser, samples):
    target = quantised_path(case, quantiser, samples)
    target.parent.parent.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory(dir=target.parent.parent) as scratch, contextlib.redirect_stdout(io.StringIO()):
        result = Path(scratch, "result", target.name)
        result.parent.mkdir()
        if quantiser == "nncf":
            _quantise_with_nncf(case, list(case.feeds(samples)), result)
        elif quantiser == "ort":
            _quantise_statically(preprocessed(case, Path(scratch)), case.feeds(samples), result)
        else:
            _quantise_dynamically(preprocessed(case, Path(scratch)), result)
        result.parent.rename(target.parent)
    return target


def _quantise_with_nncf(case, feeds, target):
    import nncf
    import openvino

    model = openvino.Core().read_model(case.path)
    kind = nncf.ModelType.TRANSFORMER if case.family in TRANSFORMERS else None
    # Bias correction changes values and not speed, and takes most of the time.
    advanced = nncf.AdvancedQuantizationParameters(disable_bias_correction=True)
    model = nncf.quantize(
        model, nncf.Dataset(feeds), subset_size=len(feeds), model_type=kind, advanced_parameters=advanced
    )
    openvino.save_model(model, target, compress_to_fp16=False)


def preprocessed(case, scratch):
    """What `quant_pre_process` does. In 1.30 it drops the optimised model unless it infers symbolic shapes."""
    import onnx

    model = onnx.load(case.path)
    weights = {tensor.name for tensor in model.graph.initializer}
    for value in [value for value in model.graph.input if value.name in weights]:
        model.graph.input.remove(value)
    model.ir_version = max(model.ir_version, 7)
    if max(opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")) < PER_CHANNEL_OPSET:
        model = onnx.version_converter.convert_version(model, PER_CHANNEL_OPSET)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(scratch / "ready.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return scratch / "ready.onnx"


def _quantise_statically(source, feeds, target):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    quantization.quantize_static(
        source, target, Reader(), per_channel=True, activation_type=quantization.QuantType.QUInt8
    )


def _quantise_dynamically(source, target):
    from onnxruntime import quantization

    quantization.quantize_dynamic(source, target, op_types_to_quantize=["MatMul", "Gemm", "LSTM"], per_channel=True)
