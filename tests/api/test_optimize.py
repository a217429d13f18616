import numpy as np
import pytest

import halfstep
from halfstep.build.pipeline import Builder
from tests.commands import classifier, pretend_speeds, samples
from tests.models import Net


@pytest.fixture(autouse=True)
def int8_is_faster(monkeypatch):
    pretend_speeds(monkeypatch, fp32=2, int8=1)


def optimize(data, **options):
    return halfstep.optimize(classifier(), data, **{"threads": 1, "calibrator": "minmax"} | options)


def codes(result):
    return [finding.code for finding in result.findings]


def test_part_of_the_data_is_set_aside_and_never_scored(monkeypatch):
    data, calibrated = samples(200), []
    calibrate = Builder.calibrate

    def spy(builder, dataset, deadline):
        calibrated.extend(dataset.indices)
        return calibrate(builder, dataset, deadline)

    monkeypatch.setattr(Builder, "calibrate", spy)
    first = optimize(data, max_drop=20)
    assert (first.chosen, first.budget, first.plans_scored) == ("int8", "met", 1)
    assert (first.calibration_samples, first.samples, first.engine.precision) == (40, 160, "int8")
    data["labels"][calibrated] = (data["labels"][calibrated] + 1) % 10
    assert optimize(data).candidates[0].metrics["top1"] == 100


def test_copies_of_calibration_samples_are_not_scored_either():
    result = optimize({name: np.concatenate([value] * 2) for name, value in samples(100).items()})
    assert 60 <= result.samples <= 80
    assert "data-overlap" not in codes(result)


def test_overlap_with_the_calibration_data_is_left_out():
    data = samples(100)
    result = optimize(data, calib={"x": data["x"][:30]})
    assert (result.samples, codes(result)[0]) == (70, "data-overlap")


def test_the_same_data_twice_is_split():
    result = optimize(samples(100), calib=samples(100))
    assert (result.samples + result.calibration_samples, codes(result)[0]) == (100, "data-overlap")


def test_a_missed_budget_keeps_fp32():
    result = optimize(samples(100), calib={"x": samples(20, seed=1)["x"] / 100})
    assert (result.chosen, result.budget, result.engine.precision) == ("fp32", "met", "fp32")
    assert result.candidates[1].eval.budget == "missed"
    assert "budget-missed" in codes(result)


@pytest.mark.parametrize(("strict", "chosen", "budget"), [(False, "int8", "unproven"), (True, "fp32", "met")])
def test_strict_demands_proof(strict, chosen, budget):
    result = optimize(samples(12), calib=samples(50, seed=1), max_drop=10, strict=strict)
    assert (result.chosen, result.budget) == (chosen, budget)


def test_fp32_stays_when_nothing_is_faster(monkeypatch):
    pretend_speeds(monkeypatch, fp32=1, int8=0.995)
    result = optimize(samples(60), max_drop=50)
    assert (result.chosen, result.plans_scored) == ("fp32", 0)
    assert result.candidates[0].reason == "nothing narrow is faster"
    assert "no-speedup" in codes(result)


@pytest.mark.parametrize(("max_drop", "chosen"), [(10, "int8"), (0.1, "fp32")])
def test_without_labels_the_budget_is_in_output_error(max_drop, chosen):
    result = optimize({"x": samples(100)["x"]}, max_drop=max_drop)
    assert (result.chosen, result.candidates[1].eval.metric) == (chosen, "divergence")


def test_the_calibrator_is_chosen_by_divergence():
    """One rare, large value decides the output, so clipping it is ruinous."""
    net = Net()
    model = net.model(net.Conv(net.input("x", ["batch", 1, 32, 32]), net.weight(8, 1, 32, 32)))
    x = np.random.default_rng(0).standard_normal((96, 1, 32, 32), np.float32)
    x[[5, 70], 0, 0, :2] = 40
    data = {"calib": {"x": x[:48]}, "data": {"x": x[48:]}, "threads": 1}
    chosen = halfstep.optimize(model, **data).candidates[1]
    clipped = halfstep.optimize(model, **data, calibrator="percentile").candidates[1]
    assert chosen.calibrator in ("minmax", "mse")
    assert chosen.eval.divergence < clipped.eval.divergence / 2


def test_a_model_with_nothing_to_narrow():
    net = Net()
    result = halfstep.optimize(net.model(net.Relu(net.input("x", ["batch", 3, 8, 8]))), {"x": samples(8)["x"]})
    assert [(each.name, each.reason) for each in result.candidates] == [("fp32", "no layer can be made narrower")]


def test_out_of_time_keeps_the_best_so_far():
    result = optimize(samples(100), time_limit=1e-9)
    assert (result.chosen, codes(result)[0]) == ("fp32", "time-limit")


def test_the_engine_holds_evidence_but_no_sample(tmp_path):
    data = samples(60)
    optimize(data, max_drop=50, output=tmp_path / "best.onnx")
    assert halfstep.inspect(tmp_path / "best.onnx").evidence["samples"] == 30
    content = (tmp_path / "best.onnx").read_bytes()
    assert not any(sample[0, 0].tobytes() in content for sample in data["x"])
