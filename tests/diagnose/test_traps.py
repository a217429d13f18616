import json

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import CalibrationMethod, QuantFormat, QuantType

import halfstep
from tests.commands import pretend_speeds
from tests.diagnose.faults import all_fp16, codes, quantised
from tests.quantize.models import worst_channel_error

REPAIRED = {
    "boxes_and_scores": "mixed-ranges",
    "depthwise_ranges": "mixed-ranges",
    "late_bad_layer": "mixed-ranges",
    "mask_constant": "mixed-ranges",
    "rare_spikes": "clipping",
}
ORT_WAYS = {
    "default": {},
    "per channel": {"per_channel": True, "activation_type": QuantType.QUInt8},
    "operators": {"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8},
}
PERCENTILE = {"calibrate_method": CalibrationMethod.Percentile, "extra_options": {"CalibPercentile": 99.9}}


class Trap:
    def __init__(self, shared, name):
        folder = shared / "traps" / name
        self.model, self.case = folder / "model.onnx", json.loads((folder / "case.json").read_text())
        self.calib, self.test, self.expected = (
            dict(np.load(folder / f"{n}.npz")) for n in ("calib", "test", "expected")
        )

    def is_within(self, engine):
        error = worst_channel_error(engine.run(self.test), self.expected, self.case["channel_axis"])
        return error <= self.case["max_error"]

    def diff(self, rival):
        return halfstep.diff(self.model, rival, data=self.test, batch=32, threads=1)

    def check_named(self, rival, code):
        first = self.diff(rival).findings[0]
        assert first.code == code
        assert set(first.nodes) & set(self.case["culprits"])
        assert len(set(first.nodes) - set(self.case["culprits"])) <= 2


@pytest.mark.parametrize("way", ORT_WAYS)
@pytest.mark.parametrize("name", REPAIRED)
def test_diff_names_the_culprit_in_onnxruntimes_model(shared, tmp_path, name, way):
    trap = Trap(shared, name)
    options = ORT_WAYS[way] | (PERCENTILE if name == "rare_spikes" else {})
    trap.check_named(quantised(trap.model, trap.calib, tmp_path, **options), REPAIRED[name])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("rare_spikes", {"calibrator": "entropy"}),
        ("depthwise_ranges", {"scheme": "tensorrt"}),
        ("late_bad_layer", {"scheme": "tensorrt"}),
    ],
)
def test_diff_names_the_culprit_where_our_own_build_is_wrong(shared, name, options):
    trap = Trap(shared, name)
    engine = halfstep.build(trap.model, precision="int8", calib=trap.calib, threads=1, no_check=True, **options)
    assert not trap.is_within(engine)
    trap.check_named(engine, REPAIRED[name])


@pytest.mark.parametrize(("name", "code"), [("mask_constant", "overflow"), ("epsilon_underflow", "underflow")])
def test_diff_names_the_culprit_in_a_naive_fp16_model(shared, name, code):
    trap = Trap(shared, name)
    trap.check_named(all_fp16(onnx.load(trap.model)), code)


@pytest.mark.parametrize("name", REPAIRED)
def test_the_plain_build_is_right_and_gets_no_finding(shared, name):
    trap = Trap(shared, name)
    engine = halfstep.build(trap.model, precision=trap.case["precision"], calib=trap.calib, threads=1)
    assert trap.is_within(engine)
    assert codes(trap.diff(engine)) == []


@pytest.mark.parametrize("name", REPAIRED)
def test_optimize_is_within_the_error_even_if_int8_is_faster(shared, monkeypatch, name):
    pretend_speeds(monkeypatch, fp32=2, int8=1)
    trap = Trap(shared, name)
    assert trap.is_within(halfstep.optimize(trap.model, trap.test, calib=trap.calib, threads=1).engine)


def test_calibration_at_another_scale_blames_the_data(shared):
    trap = Trap(shared, "calibration_scale")
    searched = halfstep.optimize(trap.model, trap.test, calib=trap.calib, threads=1)
    assert trap.is_within(searched.engine)
    for result in (searched, trap.diff(halfstep.build(trap.model, precision="int8", calib=trap.calib, threads=1))):
        assert (result.findings[0].code, result.findings[0].nodes) == ("data-mismatch", ())
        assert "0 to 255" in result.findings[0].message
        assert not any(finding.nodes for finding in result.findings if finding.code in REPAIRED.values())
