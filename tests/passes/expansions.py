"""Holds an operator that the passes write out to ONNX Runtime's own kernel for it."""

import numpy as np

import halfstep
from halfstep.passes.load import load_model
from tests.engines import engine_of, kinds_of, network_of
from tests.models import run_onnxruntime

MICROSOFT = "com.microsoft"


def assert_matches(got, expected, tolerance=2e-5):
    assert list(got) == list(expected)
    for name, want in expected.items():
        assert (got[name].shape, got[name].dtype) == (want.shape, want.dtype), name
        np.testing.assert_allclose(got[name], want, rtol=tolerance, atol=tolerance, err_msg=name)


def check_native(model, feeds, device="reference", tolerance=2e-5, oracle=None):
    engine = engine_of(model, device, fallback=False)
    for feed in feeds:
        assert_matches(engine.run(feed), oracle(feed) if oracle else run_onnxruntime(model, feed), tolerance)


def check_one_attention(model, feed):
    kinds = kinds_of(network_of(load_model(model), **{name: value.shape for name, value in feed.items()}))
    assert kinds.count("attention") == 1
    assert "normalization" not in kinds


def check_left_alone(model, feed, op):
    assert op in {node.op for node in load_model(model).nodes}
    assert_matches(halfstep.load(model, device="reference").run(feed), run_onnxruntime(model, feed))
