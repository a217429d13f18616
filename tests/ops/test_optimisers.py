import re

import numpy as np
import onnxruntime
import pytest

from halfstep.ir.onnx.proto import from_proto
from halfstep.ops.onnxruntime import known_faults
from halfstep.ops.onnxruntime.session import Session
from tests.engines import engine_of
from tests.models import Net, run_onnxruntime


def test_every_rewrite_of_this_release_has_been_judged(capfd):
    net, options = Net(), onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 0, 1
    onnxruntime.InferenceSession(net.model(net.Relu(net.input("x", [1]))).SerializeToString(), options)
    applied = set(re.findall(r"GraphTransformer (\w+) modified", capfd.readouterr().err))
    assert "ConstantFolding" in applied
    assert applied <= {
        *known_faults.KEPT,
        *known_faults.BLOCKED_LAYOUT,
        *known_faults.QUANTISED,
        *known_faults.LEFT_OUT,
    }


def norm(net, x, keepdims=1, power=2.0, reverse=False, axis=-1):
    mean = net.ReduceMean(x, [-1], keepdims=keepdims)
    centred = net.Sub(mean, x) if reverse else net.Sub(x, mean)
    spread = net.Sqrt(net.Add(net.ReduceMean(net.Pow(centred, power), [axis], keepdims=keepdims), 1e-5))
    return net.Add(net.Mul(net.Div(centred, spread), net.weight(16)), net.weight(16))


def resized(net, x, *inputs, **attributes):
    return net.Resize(net.Conv(x, net.weight(16, 16, 1, 1)), None, *inputs, mode="linear", **attributes)


NEAR_MISSES = {
    "mean_without_its_axis": lambda net, x: norm(net, x, keepdims=0),
    "fourth_moment": lambda net, x: norm(net, x, power=4.0),
    "mean_less_x": lambda net, x: norm(net, x, reverse=True),
    "variance_along_another_axis": lambda net, x: norm(net, x, axis=1),
    "reciprocal_that_adds_an_axis": lambda net, x: net.Mul(net.Div(np.ones([1] * 5, np.float32), x), net.Neg(x)),
    "norm_of_a_sum_over_two_axes": lambda net, x: net.LayerNormalization(
        net.Add(net.Squeeze(x, [0]), net.Squeeze(net.Abs(x), [0])), net.weight(16), net.weight(16), axis=1
    ),
    "resize_by_axes": lambda net, x: resized(net, x, [1.0, 1, 2, 3], axes=[0, 1, 3, 2]),
    "resize_that_keeps_its_aspect": lambda net, x: resized(
        net, x, None, [1, 16, 32, 48], keep_aspect_ratio_policy="not_larger"
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_only_resembles_a_pattern_keeps_its_meaning(name):
    net = Net()
    y = NEAR_MISSES[name](net, net.input("x", [1, 16, 16, 16]))
    model, feed = net.model(y), net.feed()
    expected = run_onnxruntime(model, feed)[y]
    for runner in (Session(from_proto(model), threads=1), engine_of(model, "reference")):
        np.testing.assert_allclose(runner.run(feed)[y], expected, rtol=1e-3, atol=1e-4, strict=True)
