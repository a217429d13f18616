"""`diff` across devices and against saved outputs."""

import numpy as np
import pytest

import halfstep
from halfstep.backends.dla.options import ARITHMETICS
from halfstep.report.terminal import terminal_text
from tests.devices import chain, chain_engine, noise
from tests.models import run_onnxruntime

DATA = noise(8, seed=1)


def outputs_under(arithmetic):
    return halfstep.run(chain_engine("int8"), DATA, device="dla-sim", dla_arithmetic=arithmetic).outputs


def summed_error(got, expected):
    (got,), (expected,) = got.values(), expected.values()
    return 100 * np.abs(got - expected).sum() / np.abs(expected).sum()


def test_drift_by_depth_agrees_with_the_outputs_and_names_the_worse_side(tmp_path):
    engine, report = chain_engine("int8"), tmp_path / "r.html"
    result = halfstep.diff(
        engine,
        engine,
        data=DATA,
        device_b="dla-sim",
        dla_arithmetic="int16-accumulator",
        fp32_model=chain(),
        report=report,
    )
    drift, on_cpu, exact = result.drift, halfstep.run(engine, DATA).outputs, run_onnxruntime(chain(), DATA)
    first, last = drift.layers[0], drift.layers[-1]
    assert [each.name for each in drift.layers] == ["conv0", "conv1", "conv2", "conv3"]
    expected = {name: summed_error(outputs_under(name), on_cpu) for name in ARITHMETICS}
    assert last.by_arithmetic == pytest.approx(expected, rel=1e-3) and expected["gpu"] == 0
    assert last.a_from_fp32 == pytest.approx(summed_error(on_cpu, exact), rel=1e-3)
    assert last.b_from_fp32 == pytest.approx(summed_error(outputs_under("int16-accumulator"), exact), rel=1e-3)
    assert sum(first.steps.values()) == pytest.approx(100) and 50 < first.steps["0"] < 100 and last.steps is None
    assert (drift.worse, drift.fp32, drift.samples) == ("b", "model", 8)
    assert "dla-sim is the worse" in " ".join(terminal_text(result).split())
    assert "INT8 steps" in report.read_text()


def test_without_the_float_model_the_engine_stands_in_and_one_device_has_no_drift():
    engine = chain_engine("int8")
    drift = halfstep.diff(engine, engine, data=noise(1), device_b="reference").drift
    assert (drift.fp32, drift.worse) == ("dequantised", "neither")
    assert all(each.steps["0"] == 100 and 0.1 < each.a_from_fp32 < 10 for each in drift.layers[:-1])
    assert halfstep.diff(engine, engine, data=noise(1)).drift is None


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
def test_saved_outputs_give_their_arithmetic_away(arithmetic):
    fit = halfstep.diff(chain_engine("int8"), outputs_under(arithmetic), data=DATA).fit
    assert [each.arithmetic for each in fit.arithmetics if each.fits] == [arithmetic] == [fit.best]


def test_outputs_in_int8_steps_still_do_and_a_stranger_fits_none():
    ((name, values),) = outputs_under("fp16-rescale").items()
    step = values.max() / 127
    assert (
        halfstep.diff(chain_engine("int8"), {name: np.rint(values / step) * step}, data=DATA).fit.best == "fp16-rescale"
    )
    stranger = halfstep.diff(chain_engine("int8"), {name: values * 1.004}, data=DATA)
    assert stranger.fit.best is None and "No arithmetic fits" in terminal_text(stranger)


def test_an_engine_with_nothing_on_the_dla_is_said_to_be_the_wrong_one_to_fit():
    result = halfstep.diff(chain_engine("fp32"), outputs_under("nvdla"), data=DATA)
    assert "built with --device dla-sim" in " ".join(terminal_text(result).split())


def test_two_sides_on_one_device_are_told_apart():
    a, b = (halfstep.load(chain_engine("int8"), device="dla-sim", dla_arithmetic=x) for x in ("gpu", "nvdla"))
    assert "B drifts from A" in terminal_text(halfstep.diff(a, b, data=DATA))
