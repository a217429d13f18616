from types import SimpleNamespace

import numpy as np
import pytest

from halfstep.findings import Finding
from halfstep.measure.speed.profile import time_layers
from halfstep.runtime.synthetic_inputs import synthetic_feed
from tests.models import Net


def layer(name, precision, backend="cpu", conversion=False):
    names = {"name": name, "nodes": (name,), "kind": "copy", "tactic": "plain", "reason": None}
    return SimpleNamespace(**names, precision=precision, backend=backend, conversion=conversion)


@pytest.mark.parametrize(("copy_ms", "codes"), [(1, []), (4, ["conversion-overhead"])])
def test_shares_and_findings(monkeypatch, copy_ms, codes):
    timed = [
        (layer("conv", "int8"), 7 - copy_ms),
        (layer("copy", "int8", conversion=True), copy_ms),
        (layer("lstm", "fp32", "onnxruntime"), 3),
    ]
    monkeypatch.setattr("halfstep.measure.speed.profile.profile_layers", lambda *_: timed)
    engine = SimpleNamespace(findings=[Finding("float-fallback", "One layer is wide.", "", ("lstm",))])
    profile, (fallback, *others) = time_layers(engine, {}, 1)
    assert profile.time_by_precision == {"int8": 70, "fp32": 30}
    assert profile.time_by_backend == {"cpu": 70, "onnxruntime": 30}
    assert "30.0% of the time" in fallback.message
    assert [finding.code for finding in others] == codes


def test_made_up_integers_are_valid_indices_and_masks():
    net = Net()
    ids, mask = net.input("ids", [1, 64], np.int32), net.input("mask", [1, 64], np.int64)
    rows = net.Gather(net.weight(7, 4), net.Cast(ids, to=7))
    graph = net.graph(rows, net.Neg(mask), net.Log(net.input("x", [1, 64])))
    feed = synthetic_feed(graph, dict.fromkeys(["ids", "mask", "x"], (1, 64)), seed=0)
    assert (set(feed["ids"].flat), set(feed["mask"].flat)) == (set(range(7)), {1})
    assert (feed["ids"].dtype, feed["x"].dtype, feed["x"].min() > 0) == (np.int32, np.float32, True)
