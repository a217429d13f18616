import json

import numpy as np
import pytest

import halfstep
from halfstep.backends.cpu.isa import host_isas
from halfstep.runtime.introspect import describe_layers
from tests.quantize.models import worst_channel_error

ACCURATE = [
    "batch_mates",
    "bias_overflow",
    "conv_transpose_axis",
    "epsilon_underflow",
    "hidden_tf32",
    "integer_ids",
    "layernorm_overflow",
    "logits_scale",
    "nan_in_padding",
    "outlier_channels",
    "pair_saturation",
    "resize_ties",
    "zero_in_calibration",
]


@pytest.mark.parametrize("isa", [isa.name for isa in host_isas()])
@pytest.mark.parametrize("name", ACCURATE)
def test_a_plain_build_is_narrow_and_accurate(shared, name, isa, monkeypatch):
    monkeypatch.setenv("HALFSTEP_ISA", isa)
    folder = shared / "traps" / name
    case = json.loads((folder / "case.json").read_text())
    test, expected = (dict(np.load(folder / f"{part}.npz")) for part in ("test", "expected"))

    engine = halfstep.build(folder / "model.onnx", precision=case["precision"], calib=folder / "calib.npz", threads=1)

    assert worst_channel_error(engine.run(test), expected, case["channel_axis"]) <= case["max_error"]
    layers = describe_layers(engine)
    assert "segment" not in {layer.kind for layer in layers}
    assert case["precision"] in {layer.precision for layer in layers if layer.macs or case["precision"] == "fp32"}
