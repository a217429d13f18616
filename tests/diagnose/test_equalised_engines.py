"""`diff` must not take a gain for a fault, whichever side has it."""

import numpy as np
import pytest

import halfstep
from tests.build.test_refinements import build, plan_of, refined
from tests.models import Net
from tests.quantize.uneven_models import MODELS, SAMPLES


def culprits(a, b, data=SAMPLES):
    return halfstep.diff(a, b, data=data, device="reference").culprits


def test_a_baseline_with_the_same_gains_finds_the_roundings_that_the_model_does():
    model, engine, louder = MODELS["mobile"](), refined("mobile"), {"x": 3 * SAMPLES["x"]}
    wide = halfstep.build(model, plan=engine, layer_precision={"*": "fp32"}, device="reference")
    expected, found = ({each.tensor: each.effect for each in culprits(a, engine, louder)} for a in (model, wide))
    assert len(expected.keys() - {None, "x"}) > 1
    assert found == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("op", ["Gemm", "MatMul"])
def test_the_models_weights_are_not_held_against_scales_with_gains_in_them(op, tmp_path):
    """Each channel of `inner` uses all of its levels. It is sensitive, as its twin inputs all but cancel."""
    net, sizes = Net(), np.float32([1, 1, *[1 / 256] * 14])
    signs = np.repeat(net.random.standard_normal((8, 16), np.float32), 2, axis=0) * np.float32([[1], [-1]] * 8)
    x, weight = net.input("x", ["batch", 16]), (signs + 0.01 * net.random.standard_normal((16, 16), np.float32)) * sizes
    product = net.node(op, x, weight, name="inner")
    x = net.Add(product, 0.001 * sizes) if op == "MatMul" else product
    model = net.model(net.MatMul(net.Relu(x), np.diag(1 / sizes)))
    data = {"x": np.repeat(net.random.standard_normal((64, 8), np.float32), 2, axis=1)}
    plan = plan_of(build(model, data, no_check=True)) | {"gains": {x: {"factors": (1 / sizes).tolist(), "axis": -1}}}
    export = halfstep.export(halfstep.build(model, plan=plan, device="reference"), tmp_path / "qdq.onnx").output
    found = [each.code for each in culprits(model, export, data) if each.tensor is None and "inner" in each.nodes]
    assert found == ["sensitive-layer"]
