"""The same figures, as people paste and type them."""

import textwrap

import pytest

from halfstep import DataError, explain

FP16 = [f".{micro}" for micro in (620, 526, 633, 579, 593, 541, 582, 587, 582, 565)]
FP32 = [f".{micro}" for micro in (502, 553, 464, 358, 400, 530, 383, 531, 454, 447)]
STAMP = "[08/01/2023-10:00:00] [I] "


@pytest.fixture
def read(tmp_path):
    def explained(*texts):
        paths = [tmp_path / f"file{place}" for place in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        return explain(*paths)

    return explained


def summary(qps, compute, enqueue, prefix=STAMP):
    def figures(median):
        return f"min = {median - 1:g} ms, max = 60 ms, mean = 55 ms, median = {median} ms, percentile(90%) = 56 ms"

    lines = [f"Throughput: {qps} qps", f"Enqueue Time: {figures(enqueue)}", f"GPU Compute Time: {figures(compute)}"]
    return "".join(f"{prefix}{line}\n" for line in lines)


def both(first="FP16", second="INT8", prefix=STAMP):
    return f"{first}\n{summary(19.5, 50.7, 51.21, prefix)}{second}\n{summary(18.95, 52.61, 52.59, prefix)}"


def rows(pattern):
    return "".join(pattern.format(*pair) + "\n" for pair in zip(FP16, FP32, strict=True))


@pytest.mark.parametrize(
    "text",
    [
        both(prefix=""),
        both(prefix="> " + STAMP),
        both(prefix="trt_1  | 2024-01-01T10:00:00Z [I] "),
        both("**FP16**", "**INT8**", "- "),
        both("Here is the result with fp16:", "And when I use int8 with calibration I get this on my L4:"),
        both("$ trtexec --onnx=m.onnx --fp16", "$ trtexec --onnx=m.onnx --fp16 --int8"),
        both().replace(" ", "\xa0"),
        both().replace("s\n[", "s ["),
        "\n".join(textwrap.fill(line, 70) for line in both().split("\n")),
        "FP16 (19.50 qps, median compute 50.70 ms, enqueue 51.21 ms) and INT8 (18.95 qps, 52.61 ms, 52.59 ms)",
        "On an L4 at batch 8, 19.5 qps, 50.7 ms compute, 51.21 ms enqueue with fp16.\n"
        "At batch 8 again, 18.95 qps, 52.61 ms compute and 52.59 ms enqueue with int8.",
        "| | qps | Compute (ms) | Enqueue (ms) |\n|-|-|-|-|\n| FP16 | 19.5 | 50.7 | 51.21 |\n|INT8|18.95|52.61|52.59|",
        "metric,FP16,INT8\nthroughput,19.5,18.95\ncompute,50.7,52.61\nenqueue,51.21,52.59",
        "metric;FP16;INT8\nthroughput;19,5;18,95\ncompute;50,7;52,61\nenqueue;51,21;52,59",
        "FP16,INT8,metric\n19.5,18.95,throughput\n50.7,52.61,compute\n51.21,52.59,enqueue",
    ],
    ids=lambda _: "",
)
def test_two_summaries(read, text):
    result = read(text)
    figures = [(run.name, run.summary.throughput, run.median_ms, run.summary.median("enqueue")) for run in result.runs]
    assert figures == [("FP16", 19.5, 50.7, 51.21), ("INT8", 18.95, 52.61, 52.59)]
    assert {finding.code for finding in result.findings} == {"no-speedup", "enqueue-bound", "layers-unknown"}


def test_a_stage_that_comes_again_starts_another_run(read):
    result = read("".join(f"[I] GPU Compute\n[I] min: 7 ms\n[I] median: {median} ms\n" for median in (9.17, 8.1)))
    assert [run.median_ms for run in result.runs] == [9.17, 8.1]


@pytest.mark.parametrize(
    "texts",
    [
        [f"FP16 ({' '.join(FP16)} ms) and FP32 ({' '.join(FP32)})"],
        [f"fp16 times (ms): {', '.join(FP16)}\nfp32 times (ms): {', '.join(FP32)}"],
        [str({"fp16": list(map(float, FP16)), "fp32": list(map(float, FP32))})],
        ["| FP16 | FP32 |\n|---|---|\n" + rows("| {} | {} |")],
        ["My 10 timings\nFP16 (ms)  FP32 (ms)\n" + rows("{}  {}")],
        ["FP16 FP32\n" + rows("{} ms {} ms")],
        ["FP16;FP32\n" + rows("0{};0{}").replace(".", ",")],
        ["\n".join(["# FP16", *FP16, "# FP32", *FP32])],
        ["FP16\n" + rows("Run 1: {}") + "mean: 0.58 ms\ntotal: 5.8 ms", "FP32\n" + rows("Latency: {1} ms")],
        ["FP16\n" + rows("Average over 1 runs is 0{} ms.") + "FP32\n" + rows("Average over 1 runs is 0{1} ms.")],
        ["FP16 (us)\n" + rows("{}").replace(".", ""), "FP32\n" + rows("{1} s").replace(".", ".000")],
    ],
    ids=lambda _: "",
)
def test_two_lists(read, texts):
    result = read(*texts)
    assert [(run.name, run.summary.queries) for run in result.runs] == [("FP16", 10), ("FP32", 10)]
    assert [run.median_ms for run in result.runs] == pytest.approx([0.582, 0.459])
    assert "launch-cost" in [finding.code for finding in result.findings]


@pytest.mark.parametrize(
    "texts",
    [
        ["Top-1 .9904 and top-5 1.0 on 40,000 images against .9326 and .9664 on 12,800"],
        ["top1: 0.9904\ntop5: 1.0\nimages: 40000", "Top-1 accuracy: 93.26%\nTop-5 accuracy: 96.64%\n12800 images"],
        ["GPU: Top1: 0.9904, Top5: 1 (40000 images)\nDLA: Top1: 0.9326, Top5: 0.9664 (12800 images)"],
        [
            "FP32 run:400 batches of size 100 starting at 100\nTop1: 0.9904, Top5: 1",
            "FP16 run:400 batches of size 100 starting at 100\n"
            "Requested batch size 100 is greater than the max DLA batch size of 32.\nTop1: 0.9326, Top5: 0.9664",
        ],
    ],
    ids=lambda _: "",
)
def test_two_scores(read, texts):
    result = read(*texts)
    assert [(*run.metrics.values(), run.samples) for run in result.runs] == [(99.04, 100, 40000), (93.26, 96.64, 12800)]
    assert [finding.code for finding in result.findings] == ["unrelated-outputs", "different-samples"]


def test_a_table_with_gaps_words_and_run_numbers(read):
    table = "FP16,note,FP32,run\n0.6,cold,0.5,1\n0.5,warm,,2\nn/a,warm,0.4,3\n0.7,warm,0.3,4\n"
    assert [(run.name, run.median_ms) for run in read(table).runs] == [("FP16", 0.6), ("FP32", 0.4)]
    with pytest.raises(DataError, match=r"column 1: '0\.7x' is not a time"):
        read(table.replace("0.7", "0.7x"))


def test_a_table_of_ranges_is_no_list_of_times(read):
    with pytest.raises(DataError, match="holds nothing"):
        read("".join(f"{name} 3.5\n" for name in [*range(100, 140), *"abcdefghijkl"]))


def test_undecided_says_what_would_settle_it(read):
    (speed,) = read("1.0 1.2 0.9 1.1", "1.1 1.3 0.9 1.2").comparisons
    (accuracy,) = read("top-1 0.90 on 500 images", "top-1 0.91 on 500 images").comparisons
    assert (speed.verdict, accuracy.accuracy_verdict) == ("undecided", "undecided")
    assert 30 < speed.runs_to_settle < 200
    assert 6000 < accuracy.samples_to_settle < 8000  # 2 x 0.905 x 0.095 x (1.96 / 0.01)^2 = 6,600


def test_an_export_in_a_code_fence(read):
    assert read('```json\n[{"count": 1}, {"name": "a", "averageMs": 2}]\n```').runs[0].median_ms == 2


def test_only_like_times_are_compared(read):
    assert read("Throughput: 19.5 qps", summary(19.5, 5, 1)).comparisons[0].speedup == 1
    unlike = read("Throughput: 19.5 qps", "GPU Compute Time: 5 ms")
    assert (unlike.comparisons, unlike.findings[0].code) == ((), "different-measures")


def test_several_streams_are_judged_by_throughput(read):
    result = read(summary(100, 10, 1), "&&&& RUNNING TensorRT.trtexec # trtexec --streams=4\n" + summary(200, 20, 1))
    assert (result.comparisons[0].speedup, result.comparisons[0].verdict) == (2, "faster")


@pytest.mark.parametrize(
    "table",
    [
        "Layer   Time (ms)   Avg. Time (ms)   Time %\nnode 12   20.11   0.2011   100.0",
        "Layer   Time (ms)   Avg. Time (ms)   Median Time (ms)   Time %\nnode 12   20.11   0.2011   0.2000   100.0",
        "Time(ms)   Avg.(ms)   Median(ms)   Time(%)   Layer\n20.11   0.2011   0.2000   100.0   node 12",
    ],
    ids=lambda _: "",
)
def test_profile_tables_of_every_age(read, table):
    result = read(table)
    assert ([(layer.name, layer.time_ms) for layer in result.runs[0].layers], result.findings) == (
        [("node 12", 0.2011)],
        (),
    )


def test_dumped_layers_and_bare_errors(read):
    dumped = "Name: c, LayerType: CaskConvolution, Inputs: [ { Name: x, Dimensions: [1,3], Format/Datatype: Half }]"
    assert [(layer.name, layer.precision) for layer in read(dumped).runs[0].layers] == [("c", "fp16")]
    (finding,) = read("[E] Error Code 4: no profile\n[E] Building engine failed").findings
    assert (finding.code, "no profile" in finding.message) == ("run-failed", True)


@pytest.mark.parametrize(
    "table",
    [
        'run,FP16,FP32\n1,"1,240.5",928.0\n2,"1,052.5","1,060.0"\n3,"1,266.5",716.0\n',
        "run;FP16;FP32\n1;1 240,5;928,0\n2;1 052,5;1 060,0\n3;1 266,5;716,0\n",
        "FP16;FP32\n1.240,5;928\n1.052,5;1.060\n1.266,5;716\n",
        "FP16\tFP32\n1'240.5 ms\t928 ms\n1'052.5 ms\t1'060 ms\n1'266.5 ms\t716 ms\n",
    ],
)
def test_numbers_as_spreadsheets_write_them(read, table):
    assert [(run.name, run.median_ms) for run in read(table).runs] == [("FP16", 1240.5), ("FP32", 928)]


def test_a_comma_that_could_mean_either(read):
    assert read("1,240.5\n928.0\n1,266.5\n").runs[0].median_ms == 1240.5
    with pytest.raises(DataError, match="'1,240' may mark decimals or thousands"):
        read("FP16\tFP32\n1,240\t1,004\n1,052\t1,106\n")


@pytest.mark.parametrize("gap", ["", "n/a", "#DIV/0!"])
def test_a_table_of_figures_with_a_gap_is_no_list_of_times(read, gap):
    with pytest.raises(DataError, match="one figure each of compute, enqueue, throughput"):
        read(f"metric,FP16,INT8\nthroughput,{gap},18.95\ncompute,50.7,52.61\nenqueue,51.21,52.59")
