"""Models with known faults, and other tools' ways of narrowing them."""

import logging

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

import halfstep
from tests.models import Net

IMAGE = ["batch", 8, 6, 6]


def noise(count, seed=0, shape=IMAGE[1:]):
    return {"x": np.random.default_rng(seed).standard_normal((count, *shape), np.float32)}


def chain(depth=6, edit=lambda weights: None, prefix=""):
    """1x1 convolutions that keep their input's size. `edit` may change the list of [output, input] weights."""
    net = Net()
    weights = [np.linalg.qr(net.random.standard_normal((8, 8)))[0] * 1.2 for _ in range(depth)]
    edit(weights)
    x = net.input("x", IMAGE)
    for index, weight in enumerate(weights):
        x = net.Conv(x, weight.astype(np.float32).reshape(8, 8, 1, 1), name=f"{prefix}conv{index}")
        x = net.LeakyRelu(x, alpha=0.6, name=f"{prefix}act{index}")
    return net.model(x)


def one_huge_channel(weights):
    weights[3][0] *= 300
    weights[4][:, 0] /= 300


def cancelled_offsets(*places, depth=10, prefix=""):
    """After each of `places`, all channels carry one large offset that the next layer cancels. No scale can help."""
    net = Net()
    x, centring = net.input("x", IMAGE), np.eye(8) - 1 / 8
    for index in range(depth):
        weight = np.linalg.qr(net.random.standard_normal((8, 8)))[0]
        weight = weight @ centring if index - 1 in places else weight
        bias = np.full(8, 150 if index in places else 0, np.float32)
        x = net.Conv(x, weight.astype(np.float32).reshape(8, 8, 1, 1), bias, name=f"{prefix}conv{index}")
    return net.model(x)


def quantised(model, calib, folder, **options):
    """By ONNX Runtime's `quantize_static`."""
    count = len(next(iter(calib.values())))
    feeds = ({name: value[start : start + 8] for name, value in calib.items()} for start in range(0, count, 8))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    if isinstance(model, onnx.ModelProto):
        onnx.save(model, folder / "float.onnx")
        model = folder / "float.onnx"
    logging.disable(logging.WARNING)
    try:
        quantization.quantize_static(model, folder / "quantised.onnx", Reader(), **options)
    finally:
        logging.disable(logging.NOTSET)
    return folder / "quantised.onnx"


def all_fp16(model):
    """As a naive converter does it: every constant and tensor is FP16, with casts at the model's edges."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    graph = model.graph
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.FLOAT:
            with np.errstate(over="ignore"):
                tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name))
    inputs, outputs = (
        [each.name for each in side if each.type.tensor_type.elem_type == TensorProto.FLOAT]
        for side in (graph.input, graph.output)
    )
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [f"{name}_half" if name in inputs + outputs else name for name in names]
        if node.op_type == "Cast" and node.attribute[0].i == TensorProto.FLOAT:
            node.attribute[0].i = TensorProto.FLOAT16
    for name in inputs:
        graph.node.insert(0, helper.make_node("Cast", [name], [f"{name}_half"], to=TensorProto.FLOAT16))
    for name in outputs:
        graph.node.append(helper.make_node("Cast", [f"{name}_half"], [name], to=TensorProto.FLOAT))
    graph.ClearField("value_info")
    return model


def diff(a, b, data=None, **options):
    return halfstep.diff(a, b, data=data or noise(16, seed=1), **{"batch": 16, "threads": 1} | options)


def int8(model, calib=None, **options):
    return halfstep.build(model, precision="int8", calib=calib or noise(32), threads=1, no_check=True, **options)


def codes(result):
    return [finding.code for finding in result.findings]
