"""A 1x1 convolution goes where it meets the fewest pixels, on a backend that wants that."""

import numpy as np
import pytest

import halfstep
from halfstep.layers.kinds import Abilities
from halfstep.runtime.introspect import describe_layers
from tests.engines import kinds_of
from tests.lowering.checks import lowered
from tests.models import relative_error, run_onnxruntime

MOVING = Abilities(moves_products=True)
WIDTH = 256


def macs(network):
    return sum(layer.macs for layer in network.layers)


def pointwise(net, x, inputs, outputs, **options):
    return net.Conv(x, net.weight(outputs, inputs, 1, 1), net.weight(outputs), **options)


def upsampled(net, x, factor, mode="linear"):
    return net.Resize(x, None, [1.0, 1.0, factor, factor], mode=mode)


def segmentation_head(net):
    """Tokens of three sizes, each widened by a linear layer, as in SegFormer."""
    maps = []
    for side, depth in ((2, 24), (4, 16), (8, 8)):
        tokens = net.MatMul(net.input(f"x{side}", ["batch", side * side, depth]), net.weight(depth, WIDTH))
        image = net.Reshape(net.Transpose(net.Add(tokens, net.weight(WIDTH)), perm=[0, 2, 1]), [0, WIDTH, side, side])
        maps.append(upsampled(net, image, 8 / side))
    mixed = net.Relu(pointwise(net, net.Concat(*maps, axis=1), 3 * WIDTH, WIDTH, name="mix"))
    return pointwise(net, mixed, WIDTH, 5, name="classify")


def test_a_head_mixes_each_map_at_its_own_size(net):
    network = lowered(net, segmentation_head(net), abilities=MOVING)
    assert kinds_of(network) == [*["convolution"] * 2, *["resize"] * 2, *["convolution"] * 2]
    assert macs(network) == 2 * WIDTH * (4 * 24 + 16 * 16 + 64 * 8 + 64 * 5)


def test_a_resize_keeps_its_name_when_convolutions_go_before_it(net):
    wide = pointwise(net, net.input("x", [1, 8, 6, 6]), 8, 96)
    large = net.Resize(wide, None, [1.0, 1.0, 3.0, 3.0], name="upsample")
    network = lowered(net, pointwise(net, large, 96, 5, name="mix"), abilities=MOVING)
    assert [(layer.core.kind, layer.name) for layer in network.layers] == [
        ("convolution", "mix"),
        ("resize", "upsample"),
    ]


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_pieces_that_are_not_upsampled_share_a_convolution(net, mode):
    x, small = net.input("x", [2, 8, 6, 6]), net.input("small", [2, 96, 3, 3])
    joined = net.Concat(net.Relu(x), upsampled(net, small, 2.0, mode), net.Neg(x), axis=1)
    assert macs(lowered(net, pointwise(net, joined, 112, 7), abilities=MOVING)) == 2 * 7 * (36 * 16 + 9 * 96)


@pytest.mark.parametrize(
    "between",
    [
        lambda net, x: net.Relu(upsampled(net, x, 2.0)),
        lambda net, x: upsampled(net, x, 0.5),
        lambda net, x: net.Resize(net.Slice(x, [0], [48], [1]), None, [1.0, 2.0, 2.0, 2.0], mode="nearest"),
        lambda net, x: net.Concat(*[upsampled(net, x, 2.0)] * 2, axis=2),
    ],
)
def test_nothing_moves_past_what_is_not_an_upsampling_of_each_channel(net, between):
    y = pointwise(net, between(net, net.input("x", [2, 96, 4, 4])), 96, 7)
    assert macs(lowered(net, y, abilities=MOVING)) == macs(lowered(net, y))


@pytest.mark.parametrize("added", [(96,), (96, 1, 1), (96, 96, 96), ()])
def test_only_a_bias_for_each_channel_is_folded(net, added):
    wide = net.Conv(net.input("x", [1, 4, 96, 96]), net.weight(96, 4, 1, 1))
    wide = net.Transpose(net.Add(wide, net.random.random(added, np.float32)), perm=[0, 1, 3, 2])
    lowered(net, pointwise(net, upsampled(net, wide, 2.0), 96, 2), abilities=MOVING)


@pytest.mark.parametrize(("pads", "is_read_twice", "pixels"), [(0, False, 9), (1, False, 36), (0, True, 36)])
def test_an_average_goes_before_a_convolution_that_nothing_else_reads(net, pads, is_read_twice, pixels):
    y = pointwise(net, net.input("x", [2, 9, 6, 6]), 9, 32)
    pooled = net.AveragePool(y, kernel_shape=[2, 2], strides=[2, 2], pads=[pads] * 4, count_include_pad=1)
    network = lowered(net, pooled, *[net.Neg(y)] * is_read_twice, abilities=MOVING)
    assert macs(network) == 2 * pixels * 9 * 32


def test_int8_leaves_such_a_head_in_fp32_unless_the_user_names_it(net):
    model, feed = net.model(segmentation_head(net)), net.feed(batch=3)
    ((name, expected),) = run_onnxruntime(model, feed).items()
    options = {"precision": "int8", "calib": [feed], "threads": 1, "no_check": True}
    for overrides, precision in (({}, "fp32"), ({"mix": "int8"}, "int8")):
        engine = halfstep.build(model, layer_precision=overrides, **options)
        precisions = {layer.name: layer.precision for layer in describe_layers(engine) if layer.kind == "convolution"}
        assert precisions.pop("classify") == "int8" and set(precisions.values()) == {precision}
        assert relative_error(engine.run(feed)[name], expected) < 0.05
        assert halfstep.verify(engine).passed
