import json
from xml.etree import ElementTree

import pytest

from benchmarks import chart
from benchmarks.cases import SMALL


def results(path, speedups, wrong=False):
    rows = [
        {"model": model, "precision": "int8", "threads": 1, "batch": 1, "wrong": wrong, "peer": "ort-fp32"}
        | {"speedup": speedup, "interval": [speedup - 0.1, speedup + 0.1], "sides": {"halfstep": {"median_ms": 2.5}}}
        for model, speedup in speedups.items()
    ]
    path.write_text(json.dumps({"cpu": "<zen>", "isa": None, "rows": rows}))
    return str(path)


def test_losses_are_drawn_and_later_files_win(tmp_path):
    first = results(tmp_path / "a.json", dict(zip(SMALL, (9, 4, 4, 2), strict=True)))
    found = chart.read_results([first, results(tmp_path / "b.json", {SMALL[0]: 0.5})])

    lines = chart.table_lines(found)
    assert lines[2] == "| YOLOX-nano | INT8 | <zen> | 2.50 ms | 0.50 (0.40\N{EN DASH}0.60) | ONNX Runtime in FP32 |"
    assert lines[-1] == "| The four above, geometric mean | INT8 | <zen> |  | 2.00 |  |"
    loss, _, _, gain = ElementTree.fromstring(chart.svg_text(found)).findall("{*}rect")[-4:]
    assert float(loss.get("x")) + float(loss.get("width")) == pytest.approx(float(gain.get("x")), abs=0.1)
    assert float(loss.get("width")) == pytest.approx(float(gain.get("width")), abs=0.2)


def test_a_wrong_output_has_no_speed(tmp_path):
    with pytest.raises(ValueError, match="wrong output"):
        chart.read_results([results(tmp_path / "a.json", {"resnet50": 2}, wrong=True)])
