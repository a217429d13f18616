"""Models whose operators the first release left to ONNX Runtime. With that release first on the path, this writes
each with its INT8 plan into format1/plans/. Run it as `python -m tests.release.older_plans`."""

from pathlib import Path

import numpy as np
import onnx

import halfstep
from tests.bodies import branch
from tests.models import Net

FOLDER = Path(__file__).with_name("format1") / "plans"


def _recurrent(net, x):
    return net.Squeeze(net.LSTM(x, net.weight(1, 32, 8), net.weight(1, 32, 8), hidden_size=8), [1])


def _attention(net, x):
    mixed = net.Attention(x, net.weight(8, 24), net.weight(24), num_heads=2, domain="com.microsoft")
    return net.SkipLayerNormalization(mixed, x, net.weight(8), net.weight(8), domain="com.microsoft")


def _branch(net, x):
    is_high = net.Greater(net.ReduceMax(x, keepdims=0), 0.0)
    return branch(net, is_high, lambda b: b.Relu(b.MatMul(x, b.weight(8, 8))), lambda b: b.Neg(x))


def _batch_norm(net, x):
    parts = [np.abs(net.random.standard_normal(8, np.float32)) + 0.5 for _ in range(4)]
    rows = net.Reshape(x, net.Concat([-1], net.Shape(net.Relu(x), start=2), axis=0))
    return net.Reshape(net.BatchNormalization(rows, *parts), net.Shape(x))


MIDDLES = {"recurrent": _recurrent, "attention": _attention, "branch": _branch, "batch-norm": _batch_norm}


def samples():
    return [{"x": np.random.default_rng(seed).standard_normal((3, 5, 8), np.float32)} for seed in range(4)]


def main():
    for name, middle in MIDDLES.items():
        net = Net()
        x = net.MatMul(net.input("x", ["batch", "length", 8]), net.weight(8, 8), name="first")
        model = net.model(net.MatMul(middle(net, x), net.weight(8, 4), name="last", outputs=["y"]))
        model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None))
        onnx.save(model, FOLDER / f"{name}.onnx")
        engine = halfstep.build(model, precision="int8", calib=samples(), save_plan=FOLDER / f"{name}.json", threads=1)
        np.save(FOLDER / f"{name}.npy", engine.run(samples()[0])["y"])


if __name__ == "__main__":
    main()
