"""A rotary embedding is one layer, and what only looks like one is left as it is."""

import numpy as np
import pytest

import halfstep
from tests.engines import kinds_of
from tests.lowering.checks import lowered
from tests.models import relative_error, run_onnxruntime


def embedded(net, first=(0, 4), second=(4, 8), angles=8, dtype=np.float32, tokens=5):
    x = net.Transpose(net.input("x", [2, tokens, 3, 8], dtype), perm=[0, 2, 1, 3])
    cos, sin = (net.input(name, [2, 1, tokens, angles], dtype) for name in ("cos", "sin"))
    x1, x2 = (net.Slice(x, [start], [end], [-1]) for start, end in (first, second))
    return net.Add(net.Mul(x, cos), net.Mul(sin, net.Concat(net.Neg(x2), x1, axis=-1)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 0), (np.float16, 2e-3)])
def test_a_rotary_embedding_is_one_layer(net, dtype, tolerance):
    lowered(net, embedded(net, dtype=dtype), kinds=["elementwise"], tolerance=tolerance)


@pytest.mark.parametrize("unlike", [{"first": (0, 3), "second": (3, 8)}, {"first": (1, 5)}, {"angles": 1}], ids=str)
def test_other_pieces_or_angles_keep_their_concatenation(net, unlike):
    assert "concat" in kinds_of(lowered(net, embedded(net, **unlike)))


def test_the_cpu_rotates_any_number_of_tokens(net):
    model, rng = net.model(embedded(net, tokens="tokens")), np.random.default_rng(0)
    engine = halfstep.load(model, threads=1)
    for tokens in (1, 7):
        shapes = {"x": (2, tokens, 3, 8), "cos": (2, 1, tokens, 8), "sin": (2, 1, tokens, 8)}
        feed = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        ((name, expected),) = run_onnxruntime(model, feed).items()
        assert relative_error(engine.run(feed)[name], expected) < 1e-6
