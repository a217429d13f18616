import numpy as np
import pytest

import halfstep
from halfstep.build.repair import steering
from halfstep.build.repair.steering import Steering
from halfstep.build.repair.widening import Costs
from halfstep.quantize.planning.structure import Structure
from halfstep.runtime.introspect import file_of
from halfstep.search.block_order import paying_blocks, reweighed
from halfstep.search.blocks import Block, find_blocks
from tests.diagnose.faults import IMAGE, chain, noise
from tests.models import Net
from tests.search.test_search import chosen, pretend


def optimize(model, **options):
    options |= {"calibrator": "minmax", "scheme": "tensorrt", "device": "reference"}
    return halfstep.optimize(model, noise(24, seed=1), calib=noise(16), **options)


def blocks_of(graph):
    structure = Structure(graph)
    layers = [structure.layer_of[node] for node in structure.weighted]
    found = find_blocks(structure, layers)
    assert sorted(each.anchor.name for block in found for each in block.layers) == sorted(
        n.name for n in structure.weighted
    )
    return {block.name: [each.anchor.name for each in block.layers] for block in found if block.name}


def detector(tower=0, offset=0.0):
    """A stem, four stages that fork and join, and two branches, whose last layers cancel the `offset`."""
    net = Net()

    def conv(x, name, after=np.eye(8)):  # noqa: B008
        weight = np.linalg.qr(net.random.standard_normal((8, 8)))[0] @ after
        return net.Conv(x, weight.astype("f").reshape(8, 8, 1, 1), name=name)

    x, levels = conv(conv(net.input("x", IMAGE), "s0"), "s1"), []
    for stage in range(4):
        x = conv(net.Add(conv(x, f"l{stage}"), conv(x, f"r{stage}")), f"j{stage}", after=np.eye(8) * 0.5**0.5)
        levels.append(x)
    ends = []
    for level, y in enumerate(levels[2:]):
        for depth in range(tower):
            y = conv(y, f"t{level}{depth}")
        ends.append(conv(net.Tanh(y) if not offset else net.Add(y, offset), f"h{level}", after=np.eye(8) - 1 / 8))
    return net, net.Concat(*ends, axis=1, outputs=["y"])


def test_the_stem_ends_at_the_first_fork_and_the_head_begins_after_the_last_join():
    net, y = detector()
    assert blocks_of(net.graph(y)) == {"the head": ["h0", "h1"], "the stem": ["s0", "s1"]}
    net, y = detector(tower=2)
    assert blocks_of(net.graph(y))["the head's towers"] == ["t00", "t01", "t10", "t11"]


def test_a_plain_chain_keeps_a_trunk():
    found = blocks_of(file_of(halfstep.build(chain(9), device="reference")).graph)
    assert found == {"the head": ["conv8"], "the head's towers": ["conv6", "conv7"], "the stem": ["conv0", "conv1"]}


BLOCKS = [Block("the head", ("a", "b")), Block("", ("c", "d"))]


def test_measured_blocks_outweigh_the_layers_effects():
    effects = {"a": 0.1, "b": 0.2, "c": 3, "d": 4}
    weighed = reweighed(effects, BLOCKS, 5, lambda block: 3 if block.name else 4)
    assert weighed["a"] ** 2 + weighed["b"] ** 2 == pytest.approx(0.8 * 16 / 25, abs=1e-3)
    assert (weighed["b"] / weighed["a"], weighed["d"] / weighed["c"]) == pytest.approx((2, 4 / 3))
    assert reweighed(effects, BLOCKS, 5, lambda _: 6) == effects


@pytest.mark.parametrize(
    ("effects", "cost", "is_whole", "pays"),
    [
        ((1, 1, 1, 1), 1, False, True),
        ((1, 1, 1, 1), 2, False, False),
        ((1, 1, 3, 1), 0.1, False, False),
        ((3, 1, 1, 1), 1, False, False),
        ((3, 1, 1, 1), 1, True, True),
        ((3, 0, 1, 1), 1, True, False),
    ],
)
def test_a_block_goes_first_if_its_error_is_large_spread_and_cheap(effects, cost, is_whole, pays):
    costs = Costs.in_work({"a": cost, "b": cost, "c": 1, "d": 1})
    assert paying_blocks(dict(zip("abcd", effects, strict=True)), BLOCKS, costs, is_whole) == BLOCKS[:pays]


def test_the_head_is_widened_as_one(monkeypatch):
    pretend(monkeypatch, cost=lambda name: 0.05)
    net, y = detector(offset=300.0)
    result = optimize(net.model(y), max_drop=15)
    assert chosen(result).widened == ("h0", "h1")
    assert "with the rest of the head" in file_of(result.engine).metadata.reasons["h1"]


def two_faults():
    """One spoils eight channels of the output, and the other the only one that the task reads."""
    net = Net()
    x, ends = net.input("x", IMAGE), []
    for name, channels, offset in (("unread", 8, 600), ("read", 1, 150)):
        weight = (net.random.standard_normal((channels, 8)) @ (np.eye(8) - 1 / 8)).astype("f")
        shifted = net.Conv(x, np.eye(8, dtype="f")[..., None, None], np.full(8, offset, "f"), name=f"{name}_shift")
        spoiled = net.Conv(shifted, weight[..., None, None], name=name)
        ends.append(net.Conv(net.LeakyRelu(spoiled, alpha=0.9), np.eye(channels, dtype="f")[..., None, None]))
    return net.model(net.Concat(*ends, axis=1, outputs=["y"]))


class LastChannel:
    metric = "close"

    def decode(self, outputs, context):
        return outputs["y"][-1]

    def score(self, answer, label):
        return -100 * float(np.linalg.norm(answer - label) / np.linalg.norm(label))


def test_the_search_steers_by_the_answers_and_sees_no_labels(monkeypatch):
    pretend(monkeypatch)
    seen, evaluate = [], steering.evaluate
    monkeypatch.setattr(steering, "evaluate", lambda *given, **more: seen.append(given[1]) or evaluate(*given, **more))
    result = optimize(two_faults(), task=LastChannel(), max_drop=8)
    assert (result.budget, chosen(result).widened) == ("met", ("read",))
    assert seen and not any(data.labelled for data in seen)


def test_a_plan_far_within_the_budget_is_not_measured_by_layer(monkeypatch):
    pretend(monkeypatch)
    calls, measure = [], Steering.noise
    monkeypatch.setattr(Steering, "noise", lambda *given, **more: calls.append(1) or measure(*given, **more))
    assert (optimize(chain(2), task="embedding").chosen, calls) == ("int8", [])
    optimize(chain(2), task="embedding", max_drop=0.001)
    assert calls
