"""A layer at fault is found after a size or a branch that the data decides."""

import numpy as np
import pytest

import halfstep
from halfstep.runtime.introspect import describe_layers
from tests.bodies import Body, branch
from tests.models import Net


def one_bad_layer(net, x):
    """An offset, which is taken off again, hides the values that `bad` reads."""
    weight = (net.random.standard_normal((32, 32)) / 6).astype(np.float32)
    x = net.Tanh(net.MatMul(x, net.weight(32, 32), name="before"))
    x = net.Tanh(net.Sub(net.MatMul(net.Add(x, 300.0), weight, name="bad"), 300 * weight.sum(0)))
    return net.MatMul(x, net.weight(32, 32), name="after")


def after_a_size(net, x):
    return one_bad_layer(net, net.Compress(x, net.input("keep", ["batch"], np.bool_), axis=0))


def in_a_branch(net, x):
    return branch(net, net.Greater(net.ReduceMax(x, keepdims=0), 0.0), lambda b: one_bad_layer(b, x), lambda b: x)


def in_a_loop(net, x):
    body = Body(net, loop=True)
    return net.Loop(np.int64(2), None, x, body=body.of(body.condition, one_bad_layer(body, body.input("h"))))


def model_and_feeds(tail):
    net = Net()
    model = net.model(tail(net, net.MatMul(net.input("x", ["batch", 32]), net.weight(32, 32), name="first")))
    return model, [net.feed(batch=16) for _ in range(4)]


@pytest.mark.parametrize(("tail", "precision"), [(after_a_size, "int8"), (in_a_branch, "bf16"), (in_a_loop, "bf16")])
def test_the_check_widens_only_that_layer(tail, precision):
    model, feeds = model_and_feeds(tail)
    engine = halfstep.build(model, precision=precision, calib=feeds, threads=1)

    assert [layer.name for layer in describe_layers(engine) if layer.macs and layer.precision != precision] == ["bad"]


@pytest.mark.parametrize(("tail", "precision"), [(after_a_size, "bf16"), (in_a_loop, "int8")])
def test_diff_names_it_with_advice_that_mends_it(tail, precision):
    model, feeds = model_and_feeds(tail)
    options = {"precision": precision, "calib": feeds, "no_check": True, "threads": 1}
    result = halfstep.diff(model, halfstep.build(model, **options), data=feeds)

    assert [(culprit.code, culprit.nodes) for culprit in result.culprits] == [("sensitive-layer", ("bad",))]
    assert any(finding.advice.endswith("--layer-precision bad=fp32") for finding in result.findings)
    mended = halfstep.build(model, layer_precision=["bad=fp32"], **options)
    assert halfstep.diff(model, mended, data=feeds).culprits == ()


def test_a_plan_is_not_tried_on_a_model_that_it_was_not_made_for():
    model, feeds = model_and_feeds(in_a_loop)
    a, b = (halfstep.build(model, precision=each, calib=feeds, no_check=True, threads=1) for each in ("fp16", "int8"))

    assert not any("bad" in culprit.nodes for culprit in halfstep.diff(a, b, data=feeds).culprits)
