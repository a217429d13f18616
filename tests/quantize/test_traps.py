import json

import numpy as np
import pytest

from halfstep.passes.load import load_model
from tests.quantize.models import narrow, run, worst_channel_error

STAY_FLOAT = {"zero_in_calibration": {"Conv_5"}}
CASES = [
    "batch_mates",
    "bias_overflow",
    "boxes_and_scores",
    "conv_transpose_axis",
    "depthwise_ranges",
    "epsilon_underflow",
    "integer_ids",
    "late_bad_layer",
    "layernorm_overflow",
    "logits_scale",
    "mask_constant",
    "nan_in_padding",
    "outlier_channels",
    "pair_saturation",
    "rare_spikes",
    "zero_in_calibration",
]


@pytest.mark.parametrize("name", CASES)
def test_the_plain_plan_is_narrow_and_accurate(shared, name):
    folder = shared / "traps" / name
    case = json.loads((folder / "case.json").read_text())
    calib, test, expected = (dict(np.load(folder / f"{part}.npz")) for part in ("calib", "test", "expected"))
    graph = load_model(folder / "model.onnx")

    plan, explicit = narrow(graph, case["precision"], calib)

    assert worst_channel_error(run(explicit, test), expected, case["channel_axis"]) <= case["max_error"]
    products = [node for node in graph.nodes if node.op in ("Conv", "ConvTranspose", "Gemm", "MatMul")]
    weighted = [node.name for node in products if node.inputs[1] in graph.constants]
    wide = {node for node in weighted if plan.nodes[node].precision != case["precision"]}
    assert wide == STAY_FLOAT.get(name, set())
