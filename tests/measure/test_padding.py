import numpy as np
import pytest

import halfstep
from halfstep.measure.accuracy.padding import Padding
from tests.models import Net
from tests.tasks.helpers import evaluate, padded_tokens, token_model

TABLE = np.random.default_rng(0).standard_normal((50, 12))


@pytest.mark.parametrize("length", ["sequence", 12])
@pytest.mark.parametrize("features", [9, 12])
@pytest.mark.parametrize("left", [False, True])
def test_padding_neither_adds_an_error_nor_dilutes_one(length, features, left):
    table, data = TABLE[:, :features].copy(), padded_tokens(left=left)
    table[0] = 1000
    in_padding, in_last_feature = table.copy(), table.copy()
    in_padding[0], in_last_feature[1:, -1] = np.nan, 1.1 * table[1:, -1]
    models = (token_model(each, length) for each in (table, in_padding, in_last_feature))
    same, changed = evaluate(*models, data=data, max_drop=1).comparisons
    assert (same.divergence, same.budget, same.changed) == (0, "met", ())
    assert (changed.divergence, changed.budget) == (pytest.approx(10), "missed")


@pytest.mark.parametrize("length", ["sequence", 12])
def test_only_axes_of_positions_are_cut(length):
    net = Net()
    ids, _ = (net.input(name, [1, length], np.int64) for name in ("input_ids", "attention_mask"))
    states = net.Gather(net.weight(50, 12), ids, outputs=["states"])
    graph = net.graph(states, net.ReduceMean(states, [1], keepdims=0, outputs=["classes"]))
    feed = {name: value[:1] for name, value in padded_tokens().items()}
    kept = Padding(graph).strip(feed, {"states": np.zeros((1, 12, 12)), "classes": np.zeros((1, 12))})
    assert (kept["states"].shape, kept["classes"].shape) == ((1, feed["attention_mask"].sum(), 12), (1, 12))


@pytest.mark.parametrize("mask", [{"attention_mask": [[0, 0, -1e4]]}, {"key_padding_mask": [[0, 0, 1]]}])
def test_a_mask_in_which_zero_may_be_a_real_token_hides_nothing(mask):
    net = Net()
    graph = net.graph(net.Relu(net.input(*mask, [1, 3])))
    outputs = {"y": np.zeros((1, 3, 5))}
    assert Padding(graph).strip({name: np.array(value) for name, value in mask.items()}, outputs) is outputs


def faint_padding():
    """Padding's features round to zero in INT8, and are then divided by their own length."""
    net = Net()
    ids, _ = (net.input(name, [8, 12], np.int64) for name in ("input_ids", "attention_mask"))
    table = np.random.default_rng(0).standard_normal((50, 32)).astype(np.float32)
    table[0] = 1e-9
    hidden = net.MatMul(net.Gather(table, ids), net.weight(32, 32), name="linear")
    return net.model(net.Div(hidden, net.Sqrt(net.ReduceSumSquare(hidden, [2]))))


def test_neither_a_build_nor_a_diff_blames_a_layer_for_padding():
    data = padded_tokens(64)
    engine = halfstep.build(faint_padding(), precision="int8", scheme="tensorrt", calib=data, threads=1)
    assert "repaired" not in [finding.code for finding in engine.findings]
    assert 0 < max(layer.effect or 0 for layer in halfstep.diff(faint_padding(), engine, data=data).layers) < 5
