import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import halfstep
from halfstep.build.amend import amended_engine, amended_plan
from halfstep.build.float_form import float_form
from halfstep.errors import DataError, UsageError
from halfstep.findings import PASTE
from halfstep.ops.onnxruntime.session import Session
from halfstep.quantize.apply import apply_plan
from halfstep.quantize.calibration.calibrate import calibrate
from halfstep.quantize.plan import Adjustments, Treatment
from halfstep.quantize.planning.planner import Planner
from halfstep.runtime.file import EngineFile
from halfstep.runtime.introspect import describe_layers, file_of
from tests.diagnose.faults import cancelled_offsets, chain, codes, diff, noise
from tests.models import Net, relative_error
from tests.quantize.models import error_of, feed_for, parse, residual_cnn, transformer
from tests.quantize.test_bodies import layered, samples

RELEASED = Path(__file__).parents[1] / "release" / "format1"


def linear_layers():
    return parse(
        """(float[N,32] x) => (float[N,32] y) {
            a = Gemm<transB=1, alpha=0.5, beta=2.0>(x, w1, b1)
            b = Relu(a)
            c = MatMul(b, shared)
            d = Add(c, b2)
            e = Tanh(d)
            f = Gemm(e, w2)
            g = Relu(f)
            y = MatMul(g, shared)
        }""",
        w1=(32, 32),
        b1=(32,),
        shared=(32, 32),
        b2=(32,),
        w2=(32, 32),
    )


def grouped_layers():
    return parse(
        """(float[N,8,8,8] x) => (float[N,8,8,8] y) {
            spread = Conv(x, w1)
            pooled = MaxPool<kernel_shape=[2,2], strides=[2,2]>(spread)
            filtered = Conv<group=8>(pooled, w2)
            y = ConvTranspose<group=2, strides=[2,2]>(filtered, w3, b3)
        }""",
        w1=np.diag(np.logspace(-2, 1, 8, dtype="f"))[:, :, None, None],
        w2=np.logspace(2, -1, 8, dtype="f").reshape(8, 1, 1, 1),
        w3=(8, 4, 2, 2),
        b3=(8,),
    )


WAYS = {
    "int8": ("int8", {}, Treatment()),
    "balanced": ("int8", {}, Treatment(balanced=True)),
    "rows": ("int8", {}, Treatment(balanced=True, by_row=True)),
    "tensorrt": ("int8", {"scheme": "tensorrt"}, Treatment()),
    "gpu": ("int8", {"fast_half": "fp16"}, Treatment()),
    "fp16": ("fp16", {}, Treatment()),
    "fp8": ("fp8", {}, Treatment()),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("model", [residual_cnn, transformer, linear_layers, grouped_layers])
def test_an_engine_is_taken_apart_and_the_layers_that_stay_keep_their_bytes(model, way):
    graph, (precision, options, treatment) = model(), WAYS[way]
    feed = feed_for(graph)
    planner = Planner(graph, calibrate(graph, [feed]), **options)
    plan = planner.plan(precision, Adjustments(dict.fromkeys(graph.tensor_names, treatment)))
    engine = apply_plan(graph, plan)
    recovered = float_form(engine, plan)

    assert [(node.name, node.outputs) for node in recovered.nodes] == [
        (node.name, node.outputs) for node in graph.nodes
    ]
    assert error_of(graph, recovered, feed, axis=0) < {"fp16": 2e-3, "int8": 0.04, "fp8": 0.12}[precision]

    first = next(iter(planner.structure.weighted)).name
    amended = amended_engine(EngineFile(engine), plan, {first: "fp32"}).graph
    from_the_model = apply_plan(graph, amended_plan(plan, graph, {first: "fp32"}))
    assert [node.op for node in amended.nodes] == [node.op for node in from_the_model.nodes]
    for ours, theirs in zip(amended.nodes, from_the_model.nodes, strict=True):
        for name, other in zip(ours.inputs, theirs.inputs, strict=True) if ours.name != first else ():
            if name in amended.constants:
                np.testing.assert_array_equal(amended.constants[name], from_the_model.constants[other])
    unchanged = amended_engine(EngineFile(engine), plan, {first: plan.nodes[first].precision}).graph
    np.testing.assert_equal(*(Session(each, threads=1, optimize=False).run(feed) for each in (unchanged, engine)))


def build(model, output=None, **options):
    return halfstep.build(model, output, device="reference", **options)


def int8(model, **options):
    return build(model, precision="int8", calib=noise(16), no_check=True, **options)


def precisions(engine):
    return {layer.name: layer.precision for layer in describe_layers(engine) if layer.macs}


def pasted(finding):
    words = shlex.split(finding.advice.partition(PASTE)[2])
    assert set(words[::2]) == {"--layer-precision"}
    return words[1::2]


def test_the_advice_of_diff_mends_the_engine_that_it_describes(tmp_path):
    model, path = cancelled_offsets(2), tmp_path / "engine.onnx"
    engine = int8(model, output=path, shapes="x:4x8x6x6", max_shapes="x:16x8x6x6")
    before = diff(model, engine, device="reference")
    mended = build(path, layer_precision=pasted(before.findings[0]))

    assert precisions(mended) == precisions(engine) | {"conv3": "fp32"}
    assert diff(model, mended, device="reference").outputs.divergence < before.outputs.divergence / 4
    assert (mended.precision, mended.inputs) == ("int8", engine.inputs)
    old, new = (file_of(each).metadata for each in (engine, mended))
    assert (new.shapes, new.plan["tensors"], new.plan["weights"]) == (
        old.shapes,
        old.plan["tensors"],
        old.plan["weights"],
    )


def test_rounded_weights_are_owned_up_to_with_a_command_that_restores_them():
    model, feed = chain(3), noise(4, seed=2)
    once = build(int8(model), layer_precision="conv0=fp32")
    twice = build(once, precision="int8", layer_precision="conv[12]=fp32")
    (finding,) = (each for each in twice.findings if each.code == "rounded-weights")
    assert (finding.nodes, finding.advice.endswith("MODEL --plan ENGINE -o NEW")) == (("conv0", "conv1", "conv2"), True)

    restored = build(model, plan=twice)
    at_once = build(model, plan=once, layer_precision="conv*=fp32")
    exact, rounded, *others = (next(iter(each.run(feed).values())) for each in (build(model), twice, restored, at_once))
    assert 1e-4 < relative_error(rounded, exact) < 0.02
    assert max(relative_error(each, exact) for each in others) < 1e-6
    assert "rounded-weights" not in codes(restored)
    assert {each.advice for each in diff(model, twice, device="reference").findings} == {finding.advice}


def test_what_the_check_repaired_stays_repaired():
    engine = build(cancelled_offsets(2), precision="int8", calib=noise(32))
    amended = build(engine, layer_precision="conv8=fp32")
    assert precisions(engine)["conv3"] != "int8"
    assert precisions(amended) == precisions(engine) | {"conv8": "fp32"}
    assert "repaired" in codes(amended)


def test_the_advice_of_an_overflow_mends_the_engine():
    net = Net()
    x = net.MatMul(net.input("x", ["batch", 4]), np.eye(4, dtype="f") * 1024, name="up")
    engine = build(net.model(net.MatMul(x, np.eye(4, dtype="f") / 1024, name="down")), precision="fp16")
    feed = {"x": np.full((1, 4), 100, "f")}
    with pytest.raises(DataError, match="--layer-precision 'down=fp32'"):
        engine.run(feed)
    np.testing.assert_array_equal(*build(engine, layer_precision="down=fp32").run(feed).values(), feed["x"])


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_layers_in_bodies_can_change_even_if_they_share_weights(precision, tmp_path):
    net, model = layered()
    feeds, path = samples(net, True, False), tmp_path / "engine.onnx"
    engine = build(model, path, precision=precision, calib=feeds, no_check=True)
    amended = build(path, layer_precision="step_shared=fp32")
    assert precisions(amended) == precisions(engine) | {"step_shared": "fp32"}
    np.testing.assert_equal(amended.run(feeds[1]), engine.run(feeds[1]))
    assert 0 < relative_error(*amended.run(feeds[0]).values(), *engine.run(feeds[0]).values()) < 0.05


@pytest.mark.parametrize("name", ["tf32", "int8-per-row-fp16", "raw-input", "imported-ranges", "optimized"])
def test_an_engine_of_the_first_release_can_change(name):
    engine, example = (
        halfstep.load(RELEASED / f"{name}.onnx", device="reference"),
        dict(np.load(RELEASED / f"{name}.npz")),
    )
    amended = build(RELEASED / f"{name}.onnx", layer_precision="*=fp32")
    old, new = (file_of(each).metadata for each in (engine, amended))

    assert set(precisions(amended).values()) == {"fp32"}
    assert (new.task, new.raw_input, new.shapes) == (old.task, old.raw_input, old.shapes)
    assert new.evidence.get("imported_ranges") == old.evidence.get("imported_ranges")
    assert "summary" not in new.evidence  # It was measured on another engine.
    for output, values in amended.run({"x": example["x"]}).items():
        assert relative_error(values, example[output]) < 0.05


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"layer_precision": "conv0=int8"}, "takes calibration"),
        ({"precision": "fp16"}, "only --layer-precision"),
        ({"layer_precision": "conv1=fp32", "scheme": "tensorrt"}, "only --layer-precision"),
        ({"layer_precision": "cnv1=fp32"}, "matches no node"),
    ],
)
def test_what_an_engine_cannot_give_is_refused(options, words):
    with pytest.raises(UsageError, match=words):
        build(int8(chain(2), layer_precision="conv0=fp32"), **options)


def test_an_engine_that_its_plan_does_not_explain_is_refused():
    graph = residual_cnn()
    plan = Planner(graph).plan("fp16")
    other = replace(plan, nodes={**plan.nodes, "to_b": replace(plan.nodes["to_b"], precision="fp32")})
    with pytest.raises(UsageError, match="halfstep build MODEL --plan ENGINE"):
        amended_engine(EngineFile(apply_plan(graph, other)), plan, {"to_a": "fp32"})
