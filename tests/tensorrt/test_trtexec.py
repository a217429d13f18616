import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import halfstep as package
from halfstep.runtime.introspect import file_of
from halfstep.tensorrt.timings import percentile
from halfstep.tensorrt.trtexec.flags import Flags
from tests.commands import classifier
from tests.models import Net, run_onnxruntime

QUICK = "trtexec --warmUp=0 --duration=0 --device=reference"
BUILD = f"{QUICK} --onnx=model.onnx"
NUMBER = r"[\d.e+-]+"
STATISTICS = ", ".join(
    f"{name} = {NUMBER} ms"
    for name in ("min", "max", "mean", "median", *(rf"percentile\({p}%\)" for p in (90, 95, 99)))
)


def build(*flags):
    return package.trtexec("--onnx=model.onnx", "--device=reference", "--skipInference", *flags)


@pytest.mark.parametrize(("count", "per_cent", "index"), [(10, 90, 8), (100, 99, 99), (10, 99, 9), (7, 0, 0)])
def test_percentiles_use_the_float32_index(count, per_cent, index):
    assert percentile(np.arange(count), per_cent) == index


def test_shapes_are_cut_at_the_last_colon_or_after_quotes():
    flags = Flags(["--shapes=input:0:1x3,'a:1':2,s:scalar,t:", r"--loadInputs='x':C:\x.bin"])
    assert flags.shapes("shapes") == {"input:0": (1, 3), "a:1": (2,), "s": (), "t": ()}
    assert flags.pairs("loadInputs") == {"x": r"C:\x.bin"}


def test_the_log_keeps_its_layout_and_says_what_ran(halfstep):
    outcome = halfstep("trtexec --onnx=model.onnx --warmUp=1 --duration=0 --iterations=20 --useCudaGraph")
    first, *middle, last = outcome.out.splitlines()
    assert re.fullmatch(r"&&&& RUNNING TensorRT\.trtexec \[Halfstep v[\d.]+\] # halfstep trtexec --onnx.*", first)
    assert (outcome.status, last) == (0, first.replace("RUNNING", "PASSED"))
    lines = [re.fullmatch(r"\[\d\d/\d\d/\d{4}-\d\d:\d\d:\d\d\] \[I\] (.*)", line)[1] for line in middle]
    stages = ("Latency", "Enqueue Time", "H2D Latency", "GPU Compute Time", "D2H Latency")
    patterns = [
        f"Throughput: {NUMBER} qps",
        *(f"{stage}: {STATISTICS}" for stage in stages),
        f"Total Host Walltime: {NUMBER} s",
        f"Total GPU Compute Time: {NUMBER} s",
    ]
    for pattern, line in zip(patterns, lines[lines.index("=== Performance summary ===") + 1 :], strict=False):
        assert re.fullmatch(pattern, line)
    assert "Timing trace has 20 queries" in outcome.out
    assert outcome.out.count("Average on 10 runs") == 2
    assert "Selected Device: cpu" in outcome.out
    assert "Note: --useCudaGraph has no effect" in outcome.out


def test_exports_hold_the_models_outputs_and_explain_reads_them(halfstep):
    x = np.random.default_rng(0).standard_normal((2, 3, 8, 8), np.float32)
    x.tofile("x.bin")
    exports = "--exportTimes=t.json --exportProfile=p.json --exportLayerInfo=l.json --exportOutput=o.json"
    dumps = "--dumpProfile --dumpOutput --dumpRawBindingsToFile --verbose --profilingVerbosity=detailed"
    outcome = halfstep(f"{BUILD} --fp16 --shapes=x:2x3x8x8 --loadInputs=x:x.bin {exports} {dumps} --json=r.json")
    times, profile, layers, (output,), result = (json.loads(Path(f"{name}.json").read_text()) for name in "tplor")
    assert (output["name"], output["dimensions"]) == ("scores", "2x10")
    np.testing.assert_allclose(output["values"], run_onnxruntime(classifier(), {"x": x})["scores"].ravel(), atol=0.01)
    assert Path("x.input.2.3.8.8.fp32.raw").read_bytes() == x.tobytes()
    assert list(times[0])[:3] + list(times[0])[-2:] == ["startEnqMs", "endEnqMs", "startH2dMs", "d2hMs", "latencyMs"]
    assert list(profile[1]) == ["name", "timeMs", "averageMs", "medianMs", "percentage"]
    assert [layer["Name"] for layer in layers["Layers"]] == [layer["name"] for layer in profile[1:]]
    Path("run.log").write_text(outcome.out)
    for files in ("run.log", "run.log t.json l.json p.json"):
        (run,) = halfstep(f"explain {files} --json -").json["runs"]
        assert run["median_ms"] == pytest.approx(result["summary"]["stages"]["compute"]["median"], rel=1e-4)
        assert (run["precision"], run["status"], run["summary"]["queries"]) == ("fp16", "passed", 10)
        assert len(run["layers"]) == len(layers["Layers"])
        assert "fp16" in run["time_by_precision"]


def test_streams_each_meet_the_minimum(halfstep):
    result = halfstep(f"{BUILD} --infStreams=2 --percentile=50 --json=-").json
    assert result["summary"]["queries"] == 20
    assert "p50" in result["summary"]["stages"]["latency"]
    assert "several-streams" in [each["code"] for each in result["findings"]]


def test_invented_ranges_can_be_timed_and_nothing_else(halfstep):
    outcome = halfstep(f"{BUILD} --best --saveEngine=e")
    assert (outcome.status, "ranges are invented" in outcome.err) == (0, True)
    assert "ranges are invented" in halfstep(f"{QUICK} --loadEngine=e").err
    assert halfstep("inspect e --device reference --json -").json["findings"][0]["code"] == "invented-ranges"
    halfstep("build e -o retuned --device reference")
    Path("e.engine").write_bytes(Path("e").read_bytes())
    reuse = "build model.onnx -o o --plan e.engine"
    for command in ("run e --input data.npz -o o.npz", "eval retuned --data data.npz", "export e -o o.onnx", reuse):
        refusal = halfstep(command)
        assert (refusal.status, "invented INT8 ranges" in refusal.err) == (2, True)


def test_the_dla_places_layers_and_reports_no_speed(halfstep):
    net = Net()
    features = net.Conv(net.input("x", [1, 3, 8, 8]), net.weight(4, 3, 3, 3), name="conv")
    onnx.save(net.model(net.InstanceNormalization(features, net.weight(4), net.weight(4), name="norm")), "dla.onnx")
    assert halfstep("trtexec --onnx=dla.onnx --useDLACore=0").status == 2
    outcome = halfstep("trtexec --onnx=dla.onnx --useDLACore=0 --allowGPUFallback --dla=xavier --dumpOutput")
    assert (outcome.status, "Throughput" in outcome.out, "(1x4x6x6)" in outcome.out) == (0, False, True)
    Path("dla.log").write_text(outcome.out)
    layers = halfstep("explain dla.log --json -").json["runs"][0]["layers"]
    assert {"conv": "dla", "norm": "gpu"}.items() <= {layer["name"]: layer["device"] for layer in layers}.items()


def test_missing_build_shapes_are_filled_and_inference_uses_opt(halfstep):
    result = build("--minShapes=*:2x3x8x8", "--maxShapes=x:6x3x8x8")
    (spec,) = result.engine.inputs
    assert (spec.min_shape[0], result.shapes["x"][0], spec.max_shape[0]) == (2, 6, 6)
    assert "shapes-filled" in [each.code for each in result.findings]


def test_build_shapes_belong_to_the_profile_before_them(halfstep):
    profiles = ["--profile=0", "--optShapes=x:2x3x8x8", "--profile=1", "--optShapes=x:5x3x8x8"]
    assert [build(*profiles, *used).shapes["x"][0] for used in ([], ["--useProfile=1"])] == [2, 5]


def test_a_batch_that_did_not_run_does_not_multiply_the_throughput(halfstep):
    build("--shapes=x:2x3x8x8", "--saveEngine=e")
    for flags, factor in (("--batch=2", 2), ("--batch=8 --shapes=x:2x3x8x8", 1)):
        summary = halfstep(f"{QUICK} --loadEngine=e {flags} --json=-").json["summary"]
        assert summary["throughput"] == pytest.approx(factor * summary["queries"] / summary["walltime_s"])


def test_inputs_are_read_in_the_type_of_their_io_format(halfstep):
    x = np.random.default_rng(0).standard_normal((1, 3, 8, 8)).astype(np.float16)
    x.tofile("x.bin")
    halfstep(f"{BUILD} --inputIOFormats=fp16:chw --loadInputs=*:x.bin --dumpRawBindingsToFile")
    np.testing.assert_array_equal(np.fromfile("x.input.1.3.8.8.fp32.raw", np.float32), x.ravel())


def test_spellings_of_other_versions(halfstep):
    types = ["--precisionConstraints=obey", "--layerPrecisions=conv:int64"]
    assert build("--useDLACore=-1", "--nvtxMode=verbose", "--exportLayerInfo=l.json", *types).device == "reference"
    assert "LayerType" in json.loads(Path("l.json").read_text())["Layers"][0]


def test_layer_precisions_need_constraints_and_an_exact_name_wins(halfstep):
    def precisions(*flags):
        nodes = file_of(build("--fp16", "--layerPrecisions=head:fp16,*:fp32", *flags).engine).metadata.plan["nodes"]
        return nodes["conv"]["precision"], nodes["head"]["precision"]

    assert precisions() == ("fp16", "fp16")
    assert precisions("--precisionConstraints=obey") == ("fp32", "fp16")


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--fp16=false", "turns the switch on"),
        ("--memPoolSize=workspace:1024MiB", "is 1024 bytes"),
        ("--calib=data.npz", "--calib is not used"),
        ("--layerPrecisions=conv:fp16", "is ignored"),
        ("--safe --consistency", "--consistency asks for a check that is not made"),
        ("--dumpProfile", "--separateProfileRun"),
        ("--timingCacheFile=data.npz", "neither read nor written"),
    ],
)
def test_traps_are_warned_of(halfstep, flags, warning):
    outcome = halfstep(f"{BUILD} --skipInference {flags}")
    assert (outcome.status, warning in outcome.err) == (0, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--onnx=model.onnx --fp61", "Unknown option: --fp61. Did you mean --fp16?"),
        ("--onnx model.onnx", "needs a value"),
        ("--fp16", "Model missing"),
        ("--loadEngine=model.onnx --saveEngine=e", "exclude each other"),
        ("--onnx=model.onnx --saveEngine=model.onnx", "also uses that file"),
        ("--onnx=model.onnx --int8 --calib=none.bin", "would calibrate on noise"),
        ("--onnx=model.onnx --shapes=y:1x3", "inputs are 'x'"),
        ("--onnx=model.onnx --shapes=x:1xa", "the shape '1xa'"),
        ("--onnx=model.onnx --loadInputs=x:plan", "takes 768"),
        ("--onnx=model.onnx --iterations=many", "--iterations cannot be"),
        ("--onnx=model.onnx --useDLACore=2", "no DLA core 2"),
        ("--onnx=model.onnx --device=1", "no CUDA device 1"),
        ("--onnx=model.onnx --inputIOFormats=fp17:chw", "cannot hold 'fp17:chw'"),
        ("--onnx=model.onnx --inputIOFormats=fp16:hwc8 --loadInputs=x:plan", "cannot read 'x' as fp16:hwc8"),
        ("--onnx=model.onnx --maxShapes=x:2x3x8x8 --shapes=x:3x3x8x8", "larger --maxShapes"),
        ("--onnx=model.onnx --useProfile=1", "names no --profile"),
        ("--onnx=model.onnx --uffInput=y,3,8,8", "--uffInput names 'y'"),
        ("--onnx=model.onnx --shapes=x:0x3x8x8", "1 or more"),
        ("--onnx=model.onnx --loadRefOutputs=scores:c", "Add --accuracyThreshold"),
        ("--onnx=model.onnx --accuracyThreshold=1", "nothing to check"),
        ("--onnx=model.onnx --loadRefOutputs=scores:c --accuracyThreshold=1 --skipInference", "inference is skipped"),
        ("--onnx=model.onnx --loadRefOutputs=y:c --accuracyThreshold=1", "outputs are 'scores'"),
        ("--onnx=model.onnx --loadRefOutputs=scores:c --accuracyThreshold=1 --exportTimes=c", "also uses that file"),
        ("--onnx=model.onnx --dryRun", "build routes"),
        ("--onnx=model.onnx --enableUInt8AsymmetricQuantizationDLA", "mean --uint8AsymmetricQuantizationDLA?"),
        ("--loadEngine=plan", "is a TensorRT plan file"),
        (
            "--onnx=model.onnx --int8 --calib=c --precisionConstraints=obey --layerPrecisions=he*:int8",
            "obey cannot make 'head' int8",
        ),
    ],
)
def test_a_failure_is_one_error_line_and_failed(halfstep, flags, message):
    Path("plan").write_bytes(b"ftrt" + bytes(100))
    Path("c").write_text("1\nx: 3c010204\n")
    outcome = halfstep(f"{QUICK} {flags}")
    (error,) = (line for line in outcome.err.splitlines() if "[E]" in line)
    assert (outcome.status, message in error) == (2, True)
    assert outcome.out.splitlines()[-1].startswith("&&&& FAILED TensorRT.trtexec")
    onnx.load("model.onnx")


def test_flags_of_other_versions_are_taken_with_a_note(halfstep):
    flags = "--pi --ni --nativeInstanceNorm --uint8AsymmetricQuantizationDLA --dumpKernelText --setBuildRoute=-a=on"
    outcome = halfstep(f"{BUILD} --skipInference {flags}")
    assert (outcome.status, outcome.out.count("has no effect here")) == (0, 6)


@pytest.mark.parametrize(
    ("algorithm", "loss"), [("l0", 0.25), ("l1", 0.5), ("l2", 1), ("lInf", 2), ("cos", 1 - 6 / 48**0.5)]
)
def test_outputs_are_checked_against_references(halfstep, algorithm, loss):
    net = Net()
    onnx.save(net.model(net.Relu(net.input("x", [4]), outputs=["y"])), "relu.onnx")
    for name, values in {"ones": [1, 1, 1, 1], "off": [1, 1, 1, 3], "nan": [1, 1, 1, np.nan]}.items():
        np.float32(values).tofile(name)

    def status(threshold, *pairs):
        flags = (f"--refPair={n} --loadInputs=x:{x} --loadRefOutputs=y:{y}" for n, (x, y) in enumerate(pairs))
        limit = f"--accuracyAlgorithm={algorithm} --accuracyThreshold={threshold}"
        return halfstep(f"{QUICK} --onnx=relu.onnx {limit} {' '.join(flags)}").status

    assert status(0, ("ones", "ones"), ("off", "off")) == 0
    assert status(loss * 1.01, ("ones", "off")) == 0
    assert status(loss * 0.99, ("ones", "off"), ("off", "off")) == 2
    assert status(100, ("ones", "nan")) == 2


def test_a_refit_takes_the_other_models_weights(halfstep):
    for name in ("old", "new"):
        net = Net()
        weight = np.eye(4, dtype=np.float32) * (name == "new")
        onnx.save(net.model(net.MatMul(net.input("x", [1, 4]), weight, outputs=["y"])), name)
    halfstep(f"{QUICK} --onnx=old --fp16 --saveEngine=e --skipInference")
    engine = package.trtexec("--loadEngine=e", "--refitFromOnnx=new", "--skipInference", "--device=reference").engine
    assert (engine.precision, engine.run({"x": [[1, 2, 3, 4]]})["y"].tolist()) == ("fp16", [[1, 2, 3, 4]])
    assert "other inputs" in halfstep(f"{QUICK} --loadEngine=e --refitFromOnnx=model.onnx").err


def test_raw_dumps_name_scalars_and_change_no_file(halfstep):
    net = Net()
    onnx.save(net.model(net.Neg(net.input("s", []), outputs=["y"])), "scalar.onnx")
    command = f"{QUICK} --onnx=scalar.onnx --dumpRawBindingsToFile"
    assert halfstep(command).status == halfstep(f"{command} --loadInputs=s:s.input..fp32.raw").status == 0
    assert np.fromfile("y.output..fp32.raw", np.float32) == -np.fromfile("s.input..fp32.raw", np.float32)
    Path("y.output..fp32.raw").write_bytes(b"mine")
    assert "no option names it" in halfstep(command).err
    assert Path("y.output..fp32.raw").read_bytes() == b"mine"


def test_an_overflow_on_random_inputs_is_timed_and_one_on_real_inputs_fails(halfstep):
    net, large = Net(), np.eye(8, dtype=np.float32) * 6e4
    onnx.save(net.model(net.MatMul(net.MatMul(net.MatMul(net.input("x", [1, 8]), large), large), large)), "large")
    command = "trtexec --onnx=large --fp16 --device=cpu --warmUp=0 --duration=0 --infStreams=2"
    outcome = halfstep(command)
    assert (outcome.status, "Throughput:" in outcome.out, "the times hold" in outcome.err) == (0, True, True)
    np.ones(8, np.float32).tofile("x.bin")
    assert halfstep(f"{command} --loadInputs=x:x.bin").status == 2


def test_the_shape_flags_give_a_shape_tensors_values(halfstep):
    net = Net()
    x, sides, count = net.input("x", ["n", 1, 1]), net.input("sides", [2], np.int32), net.input("count", [], np.int64)
    y = net.Expand(x, net.Cast(sides, to=7), outputs=["y"])
    onnx.save(net.model(y, net.Range(0, count, 1, outputs=["steps"])), "sized.onnx")
    profile = [
        f"--{flag}Shapes=x:{n}x1x1,sides:{n}x{2 * n},count:{n}" for flag, n in (("min", 1), ("opt", 3), ("max", 5))
    ]
    built = halfstep(f"{QUICK} --onnx=sized.onnx --saveEngine=sized.engine {' '.join(profile)}")
    assert re.search(r"for y with dimensions 3x3x6 .*for steps with dimensions 3 ", built.out, re.DOTALL)
    load = f"{QUICK} --loadEngine=sized.engine"
    assert "for y with dimensions 3x3x6 " in halfstep(load).out
    assert "for y with dimensions 3x3x6 " in halfstep(f"{load} --shapes=sides:2").out
    assert "for y with dimensions 3x4x9 " in halfstep(f"{load} --shapes=sides:4x9").out
    for values, message in (("6x6", "outside its profile of 1x2 to 5x10"), ("2x2x2", "Give 2 of them")):
        refused = halfstep(f"{load} --shapes=sides:{values}")
        assert refused.status != 0
        assert message in refused.out + refused.err

    engine, feed = package.load("sized.engine"), {"x": np.ones((1, 1, 1), np.float32), "count": np.int64(2)}
    assert engine.run({**feed, "sides": np.int32([5, 10])})["y"].shape == (1, 5, 10)
    with pytest.raises(package.DataError, match="'sides' is given 5x11, outside its profile"):
        engine.run({**feed, "sides": np.int32([5, 11])})
    assert package.bench("sized.engine", rounds=6, device="reference").engines
    assert package.export("sized.engine", output="again.onnx").command.endswith(" ".join(profile))
