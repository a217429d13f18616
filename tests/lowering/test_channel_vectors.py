"""Norms, resizes and transposed convolutions on a backend whose vectors run along the channels."""

import numpy as np
import pytest

from halfstep.layers.kinds import Abilities
from halfstep.runtime.introspect import layers_of
from tests.engines import engine_of, kinds_of
from tests.lowering.checks import lowered
from tests.models import relative_error

ABILITIES = Abilities(channel_vectors=True)


def exported_group_norm(net, x, shape, groups):
    grouped = net.InstanceNormalization(net.Reshape(x, [0, groups, -1]), net.weight(groups), net.weight(groups))
    return net.Mul(net.Reshape(grouped, shape), net.weight(shape[1], *[1] * (len(shape) - 2)))


@pytest.mark.parametrize("shape", [(2, 12, 5, 4), (2, 12, 80, 70), (1, 12, 3, 45, 44), (3, 12, 6), (2, 12, 1, 5500)])
@pytest.mark.parametrize("groups", [1, 4, 12, 24])
def test_an_exported_group_norm_is_right_whether_or_not_groups_are_whole_channels(net, shape, groups):
    lowered(net, exported_group_norm(net, net.input("x", shape), shape, groups), abilities=ABILITIES)


def test_between_convolutions_no_image_is_transposed(net):
    def convolved(x):
        return net.Conv(x, net.weight(16, 16, 3, 3), pads=[1] * 4)

    shape = (1, 16, 64, 64)
    y = net.GlobalAveragePool(convolved(exported_group_norm(net, convolved(net.input("x", shape)), shape, 4)))
    layers = layers_of(engine_of(net.model(y)))
    assert sum(layer.core.kind == "copy" and layer.outputs[0].size > 16 for layer, _ in layers) == 1


def test_a_large_mean_does_not_swamp_the_variance(net):
    x = net.input("x", [1, 4, 300, 300])
    y = net.InstanceNormalization(x, np.ones(4, np.float32), np.zeros(4, np.float32))
    image = net.feed()["x"] + np.float32(1000)
    centred = image - image.mean((2, 3), np.float64, keepdims=True)
    expected = centred / np.sqrt(np.square(centred).mean((2, 3), keepdims=True) + 1e-5)
    assert relative_error(engine_of(net.model(y)).run({"x": image})[y], expected) < 3e-4


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize(("channels", "is_convolved", "layers"), [(9, False, 2), (3, True, 2), (9, True, 1)])
def test_an_upsampling_goes_by_planes_if_it_is_narrow_or_last(net, mode, channels, is_convolved, layers):
    y = net.Resize(net.input("x", [2, channels, 4, 5]), None, [1.0, 1.0, 2.5, 3.0], mode=mode)
    y = net.Conv(y, net.weight(2, channels, 3, 3)) if is_convolved else net.Sigmoid(y)
    assert kinds_of(lowered(net, y, abilities=ABILITIES)).count("resize") == layers


def test_a_depthwise_transposed_convolution_is_a_layer_for_each_phase(net):
    y = net.ConvTranspose(net.input("x", [2, 6, 4, 5]), net.weight(6, 1, 4, 4), group=6, strides=[2, 2], pads=[1] * 4)
    layers = lowered(net, y, abilities=ABILITIES).layers
    assert [layer.shape[1] for layer in layers if layer.macs] == [6] * 4
