"""A GPU's static scales go back to scales by row where the outputs show that they cost accuracy."""

import numpy as np
import pytest

import halfstep
from halfstep.backends.cpu.backend import CpuBackend
from halfstep.backends.cuda.backend import CudaBackend
from halfstep.ir.graph import TensorSpec
from halfstep.layers.tensor import F32
from halfstep.measure.accuracy.ruin import Ruin
from halfstep.runtime.introspect import file_of
from tests.build.test_checked_build import build, error, finding
from tests.models import Net
from tests.search.test_search import pretend


@pytest.fixture(autouse=True)
def planned_as_for_a_gpu(monkeypatch):
    monkeypatch.setattr(CpuBackend, "cost_model", CudaBackend.cost_model)
    monkeypatch.setattr(CpuBackend, "fast_half", CudaBackend.fast_half)


def with_differences(size, seed=0):
    """The first output is the small differences of a layer's channels, of which its own error tells nothing."""
    net = Net()
    x = net.input("x", ["n", 8, 32])
    copied = net.MatMul(x, np.eye(32, dtype="f"), name="delicate")
    differences = net.Sub(*(net.Slice(copied, *np.array([[start], [start + 4], [-1]])) for start in (0, 4)))
    sound = net.MatMul(net.LayerNormalization(x, np.ones(32, "f")), net.weight(32, 32), name="sound")
    values = np.random.default_rng(seed).standard_normal((48, 8, 32)).astype("f")
    values[..., :4] = values[..., 4:8] + size * values[..., :4]
    return net.model(differences, sound), {"x": values}


def by_row(engine):
    return [name for name, node in file_of(engine).metadata.plan["nodes"].items() if node.get("scaling") == "row"]


def test_the_check_restores_them_well_before_ruin_and_only_where_they_help():
    model, data = with_differences(0.22)
    plain = build(model, data, no_check=True)
    assert not by_row(plain) and 0.05 < error(plain, model, data) < 0.08

    engine = build(model, data)

    assert by_row(engine) == ["delicate"] and error(engine, model, data) < 0.035
    assert finding(engine, "repaired").nodes == ("delicate",)


def test_the_check_leaves_static_scales_that_do_no_harm():
    engine = build(*with_differences(1))
    assert not by_row(engine) and not finding(engine, "repaired")


@pytest.mark.parametrize(("max_drop", "name", "rows"), [(12, "int8", []), (4.5, "int8+rows", ["delicate"])])
def test_the_search_restores_them_only_if_the_budget_needs_it(monkeypatch, max_drop, name, rows):
    pretend(monkeypatch)
    (model, calib), (_, data) = with_differences(0.22), with_differences(0.22, seed=1)

    result = halfstep.optimize(model, data, calib=calib, max_drop=max_drop, threads=1)

    assert (result.chosen, by_row(result.engine)) == (name, rows)


def test_near_ties_do_not_count_when_scales_are_compared():
    scores = np.random.default_rng(0).standard_normal((8, 100)).astype("f") + 50
    scores[:, 0] = scores.max(axis=1) + 0.01
    moved = scores + 0.08 * np.random.default_rng(1).standard_normal(scores.shape).astype("f")
    moved[:, 0] -= 0.3
    ruin = Ruin([TensorSpec("y", F32, ("n", 100))], "int8")

    ruin.add({"y": scores}, {"y": moved})

    assert ruin.worst.is_counted and ruin.steady_ratio < 0.1 and ruin.worst.ratio > 0.7
