import pytest

import halfstep
from halfstep.backends.reference.backend import ReferenceBackend
from halfstep.build.pipeline import Builder
from halfstep.errors import ModelError
from tests.commands import call, classifier, pretend_speeds, samples, write_workspace
from tests.diagnose.faults import codes, quantised


@pytest.mark.parametrize(
    ("options", "int8_ms", "is_noted", "is_exportable"),
    [
        ("", 1, True, False),
        ("", 3, True, True),
        ("--quiet", 1, False, False),
        ("--scheme tensorrt", 1, False, True),
        ("--layer-precision *=fp32", 1, False, True),
        ("--scheme tensorrt --layer-precision head=fp8", 1, True, False),
    ],
)
def test_optimize_foretells_what_export_does(tmp_path, monkeypatch, capsys, options, int8_ms, is_noted, is_exportable):
    write_workspace(tmp_path)
    monkeypatch.chdir(tmp_path)
    pretend_speeds(monkeypatch, fp32=2, int8=int8_ms)
    said, calibrate = [], Builder.calibrate
    monkeypatch.setattr(Builder, "calibrate", lambda *given: said.append(capsys.readouterr().err) or calibrate(*given))
    line = "optimize model.onnx --data data.npz --max-drop 30 --calibrator minmax --device reference -o e.onnx --json -"
    found = [each["code"] for each in call(capsys, *line.split(), *options.split()).json["findings"]]

    assert ("cannot be exported" in said[0] and "--scheme tensorrt" in said[0]) == is_noted
    assert ("not-exportable" not in found) == is_exportable
    assert (call(capsys, "export", "e.onnx", "-o", "qdq.onnx").status == 0) == is_exportable


def test_another_tools_scales_cannot_be_mended_by_an_option(tmp_path):
    model = quantised(classifier(), {"x": samples(16)["x"]}, tmp_path)
    result = halfstep.optimize(model, samples(60), scheme="tensorrt", device="reference")
    assert "float model" in result.findings[codes(result).index("not-exportable")].advice
    with pytest.raises(ModelError, match="would refuse"):
        halfstep.export(result.engine, tmp_path / "qdq.onnx")


@pytest.mark.parametrize(("scheme", "tries_fp8"), [(None, True), ("tensorrt", False)])
def test_the_scheme_leaves_out_a_format_that_cannot_be_exported(monkeypatch, scheme, tries_fp8):
    pretend_speeds(monkeypatch, fp32=2, int8=1)
    monkeypatch.setattr(ReferenceBackend, "fast_precisions", ("fp32", "int8", "fp8"))
    result = halfstep.optimize(
        classifier(), samples(60), scheme=scheme, calibrator="minmax", max_drop=30, device="reference"
    )
    assert ("fp8" in [each.name for each in result.candidates]) == tries_fp8
