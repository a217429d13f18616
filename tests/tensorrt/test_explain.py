import json
from pathlib import Path

import numpy as np
import pytest

from halfstep import DataError, explain

FP16_MS = ".620 .526 .633 .579 .593 .541 .582 .587 .582 .565"
FP32_MS = ".502 .553 .464 .358 .400 .530 .383 .531 .454 .447"


@pytest.fixture
def read(tmp_path):
    def explained(**texts):
        for name, text in texts.items():
            (tmp_path / name).write_text(text)
        return explain(*(tmp_path / name for name in texts))

    return explained


def codes(result):
    return [finding.code for finding in result.findings]


def finding(result, code):
    return next(each for each in result.findings if each.code == code)


def summary(qps, compute, enqueue):
    lines = ["=== Performance summary ===", f"Throughput: {qps} qps"]
    lines += [f"Enqueue Time: median = {enqueue} ms", f"GPU Compute Time: median = {compute} ms"]
    return "".join(f"[08/01/2023-10:00:00] [I] {line}\n" for line in lines)


def sample_run(precision, top1, top5, images, ms=0.01):
    return (
        f"{precision} run:400 batches of size 100 starting at 100\n........\nTop1: {top1}, Top5: {top5}\n"
        f"Processing {images} images averaged {ms} ms/image and 1 ms/batch.\n"
    )


def test_a_real_verbose_log(real):
    result = explain(real / "logs" / "mnist-fp16.trt8401.verbose.log")
    (run,) = result.runs
    assert (run.version, run.device, run.precision) == ("TensorRT 8.4.1", "NVIDIA GeForce GTX 1070", "fp16")
    assert (run.median_ms, run.summary.throughput, run.summary.queries) == (0.154663, 6106.55, 18323)
    assert (len(run.layers), sum(layer.reformat for layer in run.layers), run.bound) == (12, 2, "compute")
    assert "4 of 4" in finding(result, "float-fallback").message


def test_a_real_log_of_version_10(real):
    result = explain(real / "logs" / "mnist.trt101601.log")
    (run,) = result.runs
    assert (run.version, run.summary.variation, codes(result)) == ("TensorRT 10.16.1", 6.58751, ["unstable-timing"])
    assert run.summary.stages["compute"]["p95"] == 0.0371094


def test_real_dla_logs(real):
    failed = explain(real / "logs" / "dla-failed.trt8502.log")
    assert (failed.runs[0].device, failed.runs[0].precision, codes(failed)) == ("Xavier", "int8", ["run-failed"])
    placed = explain(real / "logs" / "dla-fallback.excerpt.log")
    assert [layer.device for layer in placed.runs[0].layers] == ["dla"] * 5 + ["gpu"] * 6
    assert finding(placed, "dla-fallback").nodes[1] == "InstanceNormalization_5"


def test_real_layer_information_joins_its_profile_and_no_other(real):
    folder = real / "layerinfo"
    names = ("mnist.trt1016.graph.json", "resnet-qat.profile.json", "resnet-qat.graph.json")
    result = explain(*(folder / name for name in names))
    mnist, resnet = result.runs
    assert [layer.precision for layer in mnist.layers] == ["fp32"] * 8 + [None]
    shares = {"int8": 64.9, "reformat": 25.4, "fp32": 8.7, "fp16": 1.0}
    assert resnet.time_by_precision == pytest.approx(shares, abs=0.06)
    assert finding(result, "conversion-overhead").nodes[0] == "QuantizeLinear_2"


def test_a_real_trace(real):
    path = real / "timing" / "resnet50-fp32.timing.json"
    times = sorted(record["computeMs"] for record in json.loads(path.read_text()))
    (run,) = explain(path).runs
    assert (run.summary.queries, run.median_ms, run.summary.stages["compute"]["p99"]) == (263, times[131], times[260])
    assert (round(run.summary.throughput, 1), run.bound) == (81.8, "compute")


@pytest.mark.parametrize(
    "name", ["logs/mnist.trt101601.log", "timing/resnet50-fp32.timing.json", "layerinfo/resnet-qat.graph.json"]
)
def test_a_cut_file_gives_what_it_holds(real, read, name):
    text = (real / name).read_text()
    for length in np.linspace(1500, len(text) - 400, 6).astype(int):
        assert "incomplete-log" in codes(read(cut=text[:length]))


def test_int8_that_is_no_faster_and_enqueue_bound(halfstep):
    Path("fp16.log").write_text(summary(19.50, 50.70, 51.21))
    Path("int8.log").write_text(summary(18.95, 52.61, 52.59))
    words = halfstep("explain fp16.log int8.log --report r.html").words
    assert words.startswith("INT8 is no faster than FP16: 0.96x")
    assert words.count("enqueue-bound: FP16") == words.count("enqueue-bound: INT8") == 1
    assert "--profilingVerbosity=detailed --exportLayerInfo" in words
    assert "INT8 is no faster" in Path("r.html").read_text()


def test_runs_of_unknown_precision_are_named_by_file_and_get_the_same_advice(read):
    result = read(a=summary(19.50, 50.70, 51.21), b=summary(18.95, 52.61, 52.59))
    assert (result.comparisons[0].name, sorted(codes(result))) == ("b", ["enqueue-bound"] * 2 + ["layers-unknown"])


def test_summaries_pasted_under_headings(read):
    result = read(both=f"FP16:\n{summary(19.5, 50.7, 1)}\n## INT8\n{summary(39, 25, 1)}")
    assert [(run.name, run.bound) for run in result.runs] == [("FP16", "compute"), ("INT8", "compute")]
    assert (result.comparisons[0].verdict, result.comparisons[0].interval) == ("faster", None)


@pytest.mark.parametrize(
    "texts",
    [
        {"fp32.txt": FP32_MS.replace(" ", "\n"), "fp16.txt": FP16_MS.replace(" ", ", ")},
        {"fp32.txt": FP32_MS.replace(".", "0,").replace(" ", "\n"), "fp16.txt": f"[{FP16_MS.replace(' ', ',')}]"},
        {"both": f"FP32: {FP32_MS} ms\nFP16: {FP16_MS} ms\n"},
        {"both": "\n".join(["FP32", *(f"run 1 took {ms} ms" for ms in FP32_MS.split()), "FP16", *FP16_MS.split()])},
        {
            "both": "run,FP32,FP16\n"
            + "\n".join(f"{n},{a},{b}" for n, a, b in zip(range(10), FP32_MS.split(), FP16_MS.split(), strict=True))
        },
    ],
)
def test_ten_cold_runs(read, texts):
    result = read(**texts)
    (comparison,) = result.comparisons
    assert (comparison.name, comparison.baseline, comparison.verdict) == ("FP16", "FP32", "slower")
    assert comparison.interval == pytest.approx((0.706, 0.881), abs=0.005)
    assert "cold runs of so small a net measure launch cost" in finding(result, "launch-cost").message


def test_other_samples_and_a_loss_that_rounding_cannot_cause(read):
    cut = "Requested batch size 100 is greater than the max DLA batch size of 32. Reducing batch size accordingly.\n"
    log = sample_run("FP32", 0.9904, 1, 40000) + cut + sample_run("FP16", 0.9326, 0.9664, 12800)
    result = read(log=log + sample_run("INT8", 0.9909, 1, 40000))
    assert [run.scored for run in result.runs] == [(10000, 49999), (3200, 15999), (10000, 49999)]
    assert [(each.same_samples, each.accuracy_verdict) for each in result.comparisons] == [
        (False, "worse"),
        (True, "same"),
    ]
    assert codes(result)[:2] == ["unrelated-outputs", "different-samples"]
    assert "Rounding does not explain the top-5 loss of 3.36 points" in result.findings[0].message


def test_an_ordinary_top5_loss_is_left_to_rounding(read):
    result = read(a="Top1: 0.761, Top5: 0.929 on 50,000 images", b="Top-1 74.0%, top-5 91.5% on 50,000 images")
    assert (result.comparisons[0].accuracy_verdict, codes(result)) == ("worse", [])


def test_fallback_lines_of_every_age(read):
    lines = [
        "WARNING: [TRT]: Missing scale and zero-point for tensor a b, expect fall back to non-int8 implementation",
        "[TRT] [W] Default DLA is enabled but layer prob is not running on DLA, falling back to GPU.",
        "[W] [TRT] pool: DLA cores do not support more than 8 windows.",
        "[W] [TRT] Layer 'pool' (POOLING): Unsupported on DLA. Switching this layer's device type to GPU.",
    ]
    result = read(log="\n".join(lines))
    assert finding(result, "float-fallback").nodes == ("a b",)
    assert finding(result, "dla-fallback").nodes == ("prob", "pool")
    assert "more than 8 windows" in finding(result, "dla-fallback").message
    old = "[I] [TRT] ----- Layers running on DLA:\n[I] [TRT] {a,b}, \n----- Layers running on GPU:\nc, d,\n"
    assert finding(read(log=old), "dla-fallback").nodes == ("c", "d")


def test_a_build_only_log_and_names_that_stay_text(read, tmp_path):
    banner = "TensorRT.trtexec [TensorRT v8503] # trtexec --onnx=m --int8 --buildOnly\n"
    layer = "Layer(Myelin): {ForeignNode[<script>]}, Tactic: 0x0, 191 (Half[1,64:32,56,56]) -> y (Half[1,2])\n"
    assert sorted(codes(read(log=f"&&&& RUNNING {banner}{layer}&&&& PASSED {banner}"))) == [
        "not-timed",
        "opaque-region",
    ]
    explain(tmp_path / "log", report=tmp_path / "r.html")
    assert "[&lt;script&gt;]" in (tmp_path / "r.html").read_text()


def test_unescaped_profile_names(read):
    text = '[\n  { "count" : 2 }\n, { "name" : "a"b\\c", "timeMs" : 2, "averageMs" : 1, "percentage" : 100 }\n]\n'
    result = read(profile=text)
    assert ([layer.name for layer in result.runs[0].layers], codes(result)) == (['a"b\\c'], [])


def test_a_profile_record_with_no_name_keeps_its_time(read):
    result = read(profile='[{"count": 2}, {"name": "a", "averageMs": 1}, {"averageMs": 3}]')
    assert [layer.time_ms for layer in result.runs[0].layers] == [1, 3]


@pytest.mark.parametrize("text", ["", "Dear reader,\nnothing here.\n", '{"a": 1}', "[{}]", "42\n"])
def test_only_a_file_with_nothing_known_is_an_error(read, text):
    with pytest.raises(DataError, match="holds nothing"):
        read(file=text)
