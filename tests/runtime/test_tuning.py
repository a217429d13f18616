import json

import numpy as np
import pytest

import halfstep
from halfstep.backends.reference.backend import ReferenceBackend
from halfstep.backends.segments import Segments
from halfstep.errors import DeviceError, UsageError
from halfstep.layers.tensor import I8, U8
from halfstep.runtime import trials
from halfstep.runtime.introspect import file_of
from halfstep.runtime.timing_cache import TimingCache
from halfstep.runtime.tuning import tune
from tests.engines import network_of
from tests.models import Net, relative_error, run_onnxruntime


class Rivals(ReferenceBackend):
    """Each tactic takes a stated time, and spoils its results in a stated way."""

    def __init__(self, graph, **tactics):
        super().__init__(Segments(1))
        self.offered, self.compiled = tactics, 0

    def tactics(self, layer):
        return list(self.offered)

    def compile(self, network, tactics):
        program = super().compile(network, tactics)
        ((seconds, spoil),), run = map(self.offered.get, tactics.values()), program.run
        program.run = lambda inputs: {name: spoil(result) for name, result in run(inputs).items()}
        program.profile = lambda inputs: [seconds]
        self.compiled += 1
        return program


def right(result):
    return result


def one_step_off(result):
    result.flat[0] += 1
    return result


def product(is_int8=False):
    net = Net()
    if is_int8:
        return net.graph(net.MatMulInteger(net.input("x", [2, 8], U8), np.ones((8, 4), I8), name="product"))
    return net.graph(net.MatMul(net.input("x", [2, 8]), net.weight(8, 4), name="product"))


def winner(backend, graph, path):
    return tune(backend, network_of(graph), TimingCache(path, backend.target), 0)["product"]


@pytest.mark.parametrize(
    ("is_int8", "spoil"), [(False, lambda x: x * 1.001), (False, lambda x: x * np.nan), (True, one_step_off)]
)
def test_the_fastest_tactic_that_is_right_wins(tmp_path, is_int8, spoil):
    graph = product(is_int8)
    backend = Rivals(graph, slow=(3, right), wrong=(1, spoil), quick=(2, right))
    assert winner(backend, graph, tmp_path / "cache") == "quick"


def test_noise_does_not_unseat_the_choice_by_rule(tmp_path):
    graph = product()
    assert winner(Rivals(graph, rule=(1, right), other=(0.995, right)), graph, tmp_path / "cache") == "rule"


def test_a_layer_with_no_right_tactic_is_an_error(tmp_path):
    graph = product()
    with pytest.raises(DeviceError, match="'product'"):
        winner(Rivals(graph, a=(1, np.negative), b=(1, np.negative)), graph, tmp_path / "cache")


def test_the_timing_cache_saves_timing_again_on_the_same_target(tmp_path):
    graph, path = product(), tmp_path / "cache"
    winner(Rivals(graph, a=(2, right), b=(1, right)), graph, path)

    again = Rivals(graph, a=(1, right), b=(2, right))
    assert (winner(again, graph, path), again.compiled) == ("b", 0)
    again.target = "elsewhere"
    assert winner(again, graph, path) == "a"
    assert set(json.loads(path.read_text())["targets"]) == {"reference", "elsewhere"}


def test_a_cached_tactic_that_is_no_longer_offered_is_ignored(tmp_path):
    graph, path = product(), tmp_path / "cache"
    winner(Rivals(graph, a=(2, right), gone=(1, right)), graph, path)
    assert winner(Rivals(graph, a=(2, right), b=(1, right)), graph, path) == "b"


@pytest.mark.parametrize("text", ["{", "[]", '{"format_version": 99, "targets": {}}'])
def test_a_damaged_timing_cache_is_an_error_only_if_the_user_named_it(tmp_path, monkeypatch, text):
    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path))
    (tmp_path / "timing.json").write_text(text)

    assert TimingCache(None, "target").choices == {}
    with pytest.raises(UsageError, match=r"timing\.json"):
        TimingCache(tmp_path / "timing.json", "target")
    assert (tmp_path / "timing.json").read_text() == text


def test_an_epilogue_that_magnifies_rounding_does_not_fail_the_build():
    net = Net()
    logits = net.MatMul(net.input("x", [64, 32]), net.constant(net.random.normal(0, 2, (32, 16)).astype(np.float32)))
    model = net.model(net.Log(net.Max(net.Sub(1.0, net.Sigmoid(logits)), 1e-9)))
    feed = {"x": net.feed()["x"] / 20}
    (got,), (want,) = halfstep.build(model).run(feed).values(), run_onnxruntime(model, feed).values()
    assert relative_error(got, want) < 1e-5


@pytest.mark.parametrize(("most_macs", "heads"), [(1 << 30, [0, 1, 2, 3, 4]), (0, [0, 4])])
def test_a_large_attention_is_checked_on_its_first_and_last_heads(monkeypatch, most_macs, heads):
    monkeypatch.setattr(trials, "_MOST_MACS_CHECKED", most_macs)
    net = Net()
    q, k, v = (net.input(name, [3, 5, 5, 8]) for name in "qkv")
    scores = net.Add(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2])), net.input("bias", [5, 5, 5]))
    layer = network_of(net.graph(net.MatMul(net.Softmax(scores), v))).layers[-1]
    assert layer.core.kind == "attention"
    trial = trials.Trial.of(layer, np.random.default_rng(0))
    picked, (expected,) = trial.spot_check()
    (whole,) = trial.expected()
    np.testing.assert_array_equal(whole[picked], whole[[0, 2]][:, heads])
    np.testing.assert_allclose(expected, whole[picked], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("has_state", [False, True])
def test_linear_layers_keep_the_choice_by_rule_if_most_calls_bring_one_token(has_state):
    net = Net()
    y = net.MatMul(net.input("x", [1, "tokens", 16]), net.weight(16, 24), name="product")
    model = net.model(y, net.Add(net.input("total", [1, 24]), net.ReduceSum(y, [1], keepdims=0), outputs=["sum"]))
    engine = halfstep.build(model, shapes={"x": (1, 40, 16)}, **({"state": {"sum": "total"}} if has_state else {}))
    (tactics,) = file_of(engine).metadata.tactics.values()
    assert ("product" in tactics) != has_state


@pytest.mark.parametrize("predicts_lengths", [False, True])
def test_layers_that_predict_lengths_from_tokens_keep_plain_products(predicts_lengths, monkeypatch):
    def last_tactics(backend, network, *_):
        return {layer.name: backend.tactics(layer)[-1] for layer in network.layers}

    monkeypatch.setattr("halfstep.runtime.tuning.tune", last_tactics)
    net = Net()
    embedded = net.Transpose(net.Gather(net.weight(5, 8), net.input("ids", [1, 20], np.int64)), perm=[0, 2, 1])
    y = net.Conv(embedded, net.weight(8, 8, 3), name="encoder")
    engine = halfstep.build(net.model(net.NonZero(net.Relu(y)) if predicts_lengths else y))
    (tactics,) = file_of(engine).metadata.tactics.values()
    assert tactics.get("encoder", "").startswith("winograd") != predicts_lengths
