"""A narrow build with samples checks itself. Each case is first shown to be ruined without the check."""

import numpy as np
import onnx
import pytest

import halfstep
from halfstep.build.check.checked_build import Mender
from halfstep.runtime.introspect import describe_layers, file_of
from tests.models import Net, relative_error, run_onnxruntime


def build(model, data, precision="int8", **options):
    return halfstep.build(model, precision=precision, calib=data, threads=1, **options)


def error(engine, model, data, output=0, rows=slice(None)):
    name = model.graph.output[output].name
    return relative_error(engine.run(data)[name][rows], run_onnxruntime(model, data)[name][rows])


def precisions(engine):
    return {layer.name: layer.precision for layer in describe_layers(engine) if layer.macs}


def finding(engine, code):
    return next((each for each in engine.findings if each.code == code), None)


def cancelling(net, x, width=32):
    """Pairs of nearly equal channels, and then their differences, which rounding drowns."""
    weight = net.random.standard_normal((width, width)).astype("f") / width**0.5
    weight[:, 1::2] = weight[:, ::2] + 0.003 * net.random.standard_normal((width, width // 2)) / width**0.5
    differences = np.kron(np.eye(width // 2), [[1], [-1]]).astype("f")
    return net.MatMul(net.MatMul(x, weight, name="pairs"), differences, name="differences")


def two_heads():
    net = Net()
    x = net.input("x", ["n", 32])
    sound = net.MatMul(net.Relu(net.MatMul(x, net.weight(32, 64), name="body")), net.weight(64, 10), name="head")
    return net.model(sound, cancelling(net, x)), net.feed(n=64)


@pytest.mark.parametrize("precision", ["int8", "fp8", "bf16", "fp16"])
def test_a_ruined_second_output_is_widened_and_the_sound_layers_stay(precision, tmp_path):
    model, data = two_heads()
    assert error(build(model, data, precision, no_check=True), model, data, 1) > 0.1
    build(model, data, precision).save(tmp_path / "e.onnx")
    engine = halfstep.load(tmp_path / "e.onnx", threads=1)
    assert error(engine, model, data, 1) < 0.01
    plan = file_of(engine).metadata.plan["nodes"]
    assert [plan[name]["precision"] for name in ("body", "head", "pairs")] == [precision, precision, "fp32"]
    assert set(finding(engine, "repaired").nodes[:2]) == {"pairs", "differences"}
    assert "head" not in finding(engine, "repaired").nodes


def test_a_healthy_model_is_built_as_without_the_check(tmp_path):
    net = Net()
    x = net.Relu(net.Conv(net.input("x", ["n", 3, 8, 8]), net.weight(16, 3, 3, 3)))
    model, data = net.model(net.Conv(x, net.weight(8, 16, 1, 1))), net.feed(n=32)
    build(model, data).save(tmp_path / "a.onnx")
    build(model, data, no_check=True).save(tmp_path / "b.onnx")
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()


def test_fp8_keeps_the_answers_of_a_model_whose_inputs_have_offsets():
    net = Net()
    first = net.random.standard_normal((16, 32)).astype("f") / 4
    hidden = net.Relu(net.Gemm(net.input("x", ["n", 16]), first, -40 * first.sum(axis=0)))
    model = net.model(net.MatMul(hidden, net.weight(32, 10)))
    data = {"x": net.feed(n=200)["x"] + 40}
    (expected,) = run_onnxruntime(model, data).values()

    def agreement(engine):
        return np.mean(next(iter(engine.run(data).values())).argmax(1) == expected.argmax(1))

    assert agreement(build(model, data, "fp8", no_check=True)) < 0.6
    assert agreement(build(model, data, "fp8")) > 0.9


def test_a_regression_is_judged_by_what_its_values_vary_by():
    net = Net()
    model = net.model(net.Add(cancelling(net, net.input("x", ["n", 32])), 5.0))
    data = net.feed(n=64)
    (expected,) = run_onnxruntime(model, data).values()
    assert error(build(model, data, no_check=True), model, data) < 0.01
    assert relative_error(next(iter(build(model, data).run(data).values())) - 5, expected - 5) < 0.05


@pytest.mark.parametrize("is_pooled", [False, True])
def test_a_wide_or_pooled_regression_is_judged_by_its_spread_too(is_pooled):
    net = Net()
    x = net.input("x", ["n", 64, 2, 2] if is_pooled else ["n", 64])
    x = net.Flatten(net.GlobalAveragePool(x)) if is_pooled else x
    offsets = np.arange(5, 37, dtype="f")
    model, data = net.model(net.Add(cancelling(net, x, 64), offsets)), net.feed(n=64)
    (expected,) = run_onnxruntime(model, data).values()

    def error_in_spread(engine):
        return relative_error(next(iter(engine.run(data).values())) - offsets, expected - offsets)

    assert error_in_spread(build(model, data, no_check=True)) > 1
    assert error_in_spread(build(model, data)) < 0.05


def test_faint_rows_that_underflow_fp16_are_found():
    """The tensor's largest value is ordinary, so no range gives it away."""
    net = Net()
    x = net.MatMul(net.input("x", ["n", 16]), net.weight(16, 16))
    model = net.model(net.MatMul(net.LpNormalization(x), net.weight(16, 8), name="head"))
    data = net.feed(n=32)
    data["x"][::2] *= 1e-7
    assert error(build(model, data, "fp16", no_check=True), model, data) > 0.1
    engine = build(model, data, "fp16")
    assert error(engine, model, data) < 0.005
    assert precisions(engine)["head"] == "fp16"


def test_one_huge_sample_gives_a_linear_model_scales_by_row():
    net = Net()
    model = net.model(
        net.MatMul(net.Relu(net.MatMul(net.input("x", ["n", 32]), net.weight(32, 32))), net.weight(32, 8))
    )
    data = net.feed(n=100)
    data["x"][0] *= 1000
    assert error(build(model, data, no_check=True), model, data, rows=slice(1, None)) > 0.5
    engine = build(model, data)
    assert set(precisions(engine).values()) == {"int8"}
    assert max(error(engine, model, data, rows=rows) for rows in (slice(1), slice(1, None))) < 0.03


def test_one_huge_image_is_left_out_of_the_ranges_and_named():
    net = Net()
    x = net.Relu(net.Conv(net.input("x", ["n", 3, 8, 8]), net.weight(16, 3, 3, 3)))
    model, data = net.model(net.Conv(x, net.weight(8, 16, 3, 3))), net.feed(n=60)
    data["x"][-1] *= 255
    assert error(build(model, data, no_check=True), model, data, rows=slice(-1)) > 0.5
    engine = build(model, data)
    assert set(precisions(engine).values()) == {"int8"}
    assert error(engine, model, data, rows=slice(-1)) < 0.03
    assert "(number 60)" in finding(engine, "odd-samples").message


def test_a_precision_set_by_name_is_obeyed_and_its_harm_is_told():
    model, data = two_heads()
    engine = build(model, data, layer_precision={"pairs": "int8"})
    assert (precisions(engine)["pairs"], precisions(engine)["body"]) == ("int8", "int8")
    assert finding(engine, "ruined-output").nodes == ("pairs",)


def test_a_plan_is_obeyed():
    model, data = two_heads()
    engine = halfstep.build(model, plan=build(model, data, no_check=True), calib=data, threads=1)
    assert set(precisions(engine).values()) == {"int8"}


def test_nothing_is_written_if_no_repair_helps(monkeypatch, tmp_path):
    model, data = two_heads()
    monkeypatch.setattr(Mender, "_widen", lambda self, plan, widths: plan)
    with pytest.raises(halfstep.ModelError, match="no repair mends it"):
        build(model, data, output=tmp_path / "e.onnx")
    assert not list(tmp_path.iterdir())


def test_noise_and_reordered_choices_are_not_taken_for_ruin():
    net = Net()
    scores = net.MatMul(net.input("x", ["n", 32]), net.weight(32, 200), name="scores")
    _, best = net.TopK(scores, [100], outputs=2)
    chosen = net.MatMul(net.Gather(net.weight(200, 16), best), net.weight(16, 16), name="after")
    model = net.model(best, chosen, net.Add(scores, net.RandomNormalLike(scores)))
    engine = build(model, net.feed(n=32))
    assert precisions(engine) == {"scores": "int8", "after": "int8"}


def test_the_scores_behind_a_class_index_are_checked():
    net = Net()
    model = net.model(net.ArgMax(cancelling(net, net.input("x", ["n", 32])), axis=1))
    data = net.feed(n=64)
    (expected,) = run_onnxruntime(model, data).values()
    assert np.mean(next(iter(build(model, data).run(data).values())) == expected) > 0.95


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8"])
def test_positions_become_angles_exactly_beyond_those_of_calibration(precision):
    net = Net()
    places = net.Cast(net.input("positions", ["n", 1], np.int64), to=onnx.TensorProto.FLOAT)
    angles = net.MatMul(places, (10000.0 ** -np.linspace(0, 1, 16, dtype="f"))[None])
    model = net.model(net.MatMul(net.Cos(net.Concat(angles, angles, axis=1)), net.weight(32, 8)))
    engine = build(model, {"positions": np.arange(64)[:, None]}, precision)
    assert error(engine, model, {"positions": np.arange(5001, 5033)[:, None]}) < 0.02


@pytest.mark.parametrize(("precision", "fill"), [("fp16", -1e9), ("bf16", np.finfo("f").min), ("int8", -1e4)])
def test_a_fully_masked_maximum_is_right_though_calibration_had_none(precision, fill):
    net = Net()
    x = net.MatMul(net.input("x", ["n", 6, 8]), net.weight(8, 16))
    pooled = net.ReduceMax(net.Where(net.input("kept", ["n", 6, 1], bool), x, np.float32(fill)), [1], keepdims=0)
    model = net.model(net.Tanh(net.MatMul(pooled, net.random.standard_normal((16, 4)).astype("f") / 50)))
    data = net.feed(n=32) | {"kept": np.ones((32, 6, 1), bool)}
    engine = build(model, data, precision)
    data["kept"][0] = False
    assert error(engine, model, data, rows=slice(1)) < 1e-4


def test_options_that_change_nothing_are_named():
    model, data = two_heads()
    assert "--calib, --scheme" in finding(build(model, data, "fp32", scheme="tensorrt"), "unused-options").message
    assert finding(build(model, data, "int8", scheme="tensorrt"), "unused-options") is None
    assert finding(halfstep.build(model, precision="fp16", threads=1), "unchecked-ranges")


@pytest.mark.parametrize(("batch", "samples"), [(16, 16), ("n", 2)])
def test_a_huge_image_hides_no_others_in_a_fixed_batch_or_a_pair(batch, samples):
    net = Net()
    x = net.Relu(net.Conv(net.input("x", [batch, 3, 8, 8]), net.weight(16, 3, 3, 3)))
    model, data = net.model(net.Conv(x, net.weight(8, 16, 3, 3))), net.feed(n=samples)
    data["x"][0] *= 300
    assert error(build(model, data, no_check=True), model, data, rows=slice(1, None)) > 0.5
    assert error(build(model, data), model, data, rows=slice(1, None)) < 0.03


@pytest.mark.parametrize("kind", ["sequence", "maps"])
def test_outputs_that_are_not_tensors_are_checked(kind):
    net = Net()
    scores = cancelling(net, net.input("x", ["n", 32]))
    if kind == "sequence":
        output = net.SplitToSequence(scores, np.array(8), axis=1)
    else:
        output = net.ZipMap(scores, domain="ai.onnx.ml", classlabels_int64s=list(range(16)))
    assert precisions(build(net.model(output), net.feed(n=32)))["pairs"] == "fp32"


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_an_id_that_a_product_computes_stays_the_same_id(precision):
    net = Net()
    ids = net.MatMul(net.input("digits", ["n", 3]), [[100.0], [10.0], [1.0]])
    model = net.model(net.Gather(net.weight(1100, 8), net.Cast(ids, to=onnx.TensorProto.INT64)))
    data = {"digits": net.random.integers(0, 10, (64, 3)).astype("f")}
    assert error(build(model, data, precision, no_check=True), model, data) > 0.5
    assert error(build(model, data, precision), model, data) < 0.01


def test_class_scores_that_a_pool_makes_alike_are_left_alone():
    net = Net()
    x = net.Relu(net.Conv(net.input("x", ["n", 3, 32, 32]), net.weight(32, 3, 3, 3)))
    pooled = net.Flatten(net.GlobalAveragePool(net.Relu(net.Conv(x, net.weight(32, 32, 1, 1)))))
    model = net.model(net.MatMul(pooled, net.weight(32, 10)))
    assert finding(build(model, net.feed(n=32), "fp8"), "repaired") is None


def test_decisions_given_as_floats_are_not_taken_for_ruin():
    net = Net()
    scores = net.MatMul(net.Relu(net.MatMul(net.input("x", ["n", 32]), net.weight(32, 32))), net.weight(32, 8))
    model = net.model(net.Where(net.Greater(scores, 1.0), 1.0, 0.0), net.Sign(scores), net.Hardmax(scores))
    assert set(precisions(build(model, net.feed(n=64))).values()) == {"int8"}


def test_an_empty_first_sample_does_not_set_the_shapes_to_tune_for():
    net = Net()
    model = net.model(net.MatMul(net.input("x", ["n", "t", 32]), net.weight(32, 8), name="layer"))
    assert precisions(build(model, [net.feed(n=1, t=length) for length in (0, 5, 7)])) == {"layer": "int8"}


def test_a_ruined_faint_channel_is_found_behind_a_pool_too():
    net = Net()
    pooled = net.ReduceMean(net.MatMul(net.input("x", ["n", 4, 32]), net.weight(32, 32)), [1], keepdims=0)
    model = net.model(net.Concat(net.MatMul(pooled, net.weight(32, 24)), cancelling(net, pooled), axis=1))
    assert precisions(build(model, net.feed(n=64)))["pairs"] != "int8"


def test_a_precision_set_by_name_is_obeyed_for_positions_too():
    net = Net()
    places = net.Cast(net.input("positions", ["n", 1], np.int64), to=onnx.TensorProto.FLOAT)
    angles = net.MatMul(places, (10000.0 ** -np.linspace(0, 1, 16, dtype="f"))[None], name="angles")
    data = {"positions": np.arange(5001, 5033)[:, None]}
    engine = build(net.model(net.Cos(angles)), data, "fp16", layer_precision={"angles": "fp16"})
    assert precisions(engine) == {"angles": "fp16"}
    assert finding(engine, "ruined-output").nodes == ("angles",)
