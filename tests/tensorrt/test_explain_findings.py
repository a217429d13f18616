import pytest

import halfstep

NO_CALIBRATOR = "[W] [TRT] Calibrator is not being used. Users must provide dynamic range for all tensors."


def log(ms=1.0, layers=(), warning="", ending="PASSED"):
    lines = ["&&&& RUNNING TensorRT.trtexec # trtexec --onnx=m.onnx --int8", warning]
    lines += [
        f"Layer(CaskConvolution): c{n}, Tactic: 0x1, a ({each}[1,4]) -> b ({each}[1,4])"
        for n, each in enumerate(layers)
    ]
    if ending == "PASSED":
        lines += ["[I] === Performance summary ===", f"[I] GPU Compute Time: min = {ms} ms, median = {ms} ms"]
    return "\n".join([*lines, f"&&&& {ending} TensorRT.trtexec # trtexec --onnx=m.onnx --int8", ""])


def messages(folder, code, *logs):
    for number, text in enumerate(logs):
        (folder / f"{number}.log").write_text(text)
    return [each.message for each in halfstep.explain(*sorted(folder.iterdir())).findings if each.code == code]


@pytest.mark.parametrize(
    ("options", "claim"),
    [
        ({"layers": ["Int8", "Float"]}, "It has INT8 layers"),
        ({}, "if any layer is INT8"),
        ({"layers": ["Half", "Float"]}, None),
        ({"ending": "FAILED"}, None),
    ],
)
def test_invented_ranges_matter_only_to_int8_layers(tmp_path, options, claim):
    found = messages(tmp_path, "invented-ranges", log(warning=NO_CALIBRATOR, **options))
    assert [claim in each for each in found] == [True] * bool(claim)


def test_a_finding_that_several_runs_share_is_given_once_and_names_them(tmp_path):
    (message,) = messages(tmp_path, "layers-unknown", log(1.0, ["Int8"]), log(2.0), log(4.0))
    assert message.startswith("1.log, 2.log: ")


def test_a_row_of_units_does_not_take_the_runs_names(tmp_path):
    (tmp_path / "times.csv").write_text("FP32,INT8\nms,ms\n2.5,1.25\n2.6,1.3\n2.4,1.2\n")
    assert [run.name for run in halfstep.explain(tmp_path / "times.csv").runs] == ["FP32", "INT8"]


@pytest.mark.parametrize("flag", ["", " --useCudaGraph"])
def test_a_flag_that_the_run_had_is_not_advised(tmp_path, flag):
    text = log().replace("--int8", f"--fp16{flag}")
    (tmp_path / "a.log").write_text(text.replace("[I] GPU", "[I] Enqueue Time: min = 1 ms, median = 1 ms\n[I] GPU"))
    (advice,) = (each.advice for each in halfstep.explain(tmp_path / "a.log").findings if each.code == "enqueue-bound")
    assert ("--useCudaGraph" in advice) == (not flag)
