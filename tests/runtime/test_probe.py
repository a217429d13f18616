import numpy as np
import pytest

import halfstep
from halfstep.layers.tensor import F32, Tensor
from halfstep.runtime.probe import Probe, overwritten
from tests.models import Net


def branching():
    net = Net()
    x = net.Relu(net.Conv(net.input("x", ["batch", 4, 8, 8]), net.weight(8, 4, 3, 3), pads=[1] * 4), outputs=["stem"])
    left, right = net.Split(x, axis=1, num_outputs=2, outputs=2)
    left = net.Conv(left, net.weight(4, 1, 3, 3), group=4, pads=[1] * 4)
    x = net.MaxPool(net.Concat(left, right, axis=1), kernel_shape=[2, 2], strides=[2, 2])
    rows = net.Transpose(net.Reshape(x, [0, 8, 16]), perm=[0, 2, 1])
    return net, net.model(net.MatMul(rows, net.weight(8, 5), outputs=["y"]))


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_layer_by_layer_gives_the_whole_engines_bytes(device):
    net, model = branching()
    engine, feed = halfstep.build(model, precision="int8", calib=net.feed(batch=8), device=device), net.feed()
    probe = Probe(engine, {"x": feed["x"].shape})
    np.testing.assert_equal(probe.outputs(probe.run(feed)), engine.run(feed))


def test_a_changed_tensor_reaches_the_outputs_and_leaves_the_run_alone():
    net, model = branching()
    feed = net.feed()
    probe = Probe(halfstep.load(model), {"x": feed["x"].shape})
    stored, stem = probe.run(feed), probe.network.tensors["stem"].tensor
    before = probe.outputs(stored)["y"].copy()
    np.testing.assert_allclose(probe.outputs_with({stem: 2 * stored[stem]}, stored)["y"], 2 * before)
    np.testing.assert_equal(probe.outputs(stored)["y"], before)


def test_writing_through_views():
    root, content = Tensor("t", (2, 3, 4), F32), np.arange(24, dtype=F32).reshape(2, 3, 4)
    view = root.transpose([2, 0, 1]).reshape([4, 6]).slice(0, range(1, 3))
    expected = content.copy()
    expected[..., 1:3] = np.arange(12).reshape(2, 2, 3).transpose(1, 2, 0)
    np.testing.assert_equal(overwritten(view, np.arange(12, dtype=F32).reshape(2, 6), {root: content}), expected)
