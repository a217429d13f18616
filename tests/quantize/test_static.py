"""Static INT8: where values are rounded, and with what scales."""

from dataclasses import replace

import numpy as np
import pytest

from halfstep.errors import UsageError
from halfstep.quantize.apply import apply_plan
from halfstep.quantize.calibration.statistics import Statistics, TensorStatistics
from halfstep.quantize.planning.planner import make_plan
from tests.quantize.models import error_of, feed_for, narrow, parse, residual_cnn, rounded_tensors, run, transformer


def test_a_cnn_is_rounded_between_fused_layers_and_nowhere_else():
    graph = residual_cnn()
    plan, explicit = narrow(graph)

    assert rounded_tensors(explicit) == {"x", "stem", "pooled", "inner", "block", "mean", "flat"}
    assert plan.reasons == {}
    assert plan.tensors["stem"] == plan.tensors["pooled"]
    assert plan.tensors["mean"] == plan.tensors["flat"]
    assert plan.tensors["inner"].zero_point == 0
    assert explicit.producers["d"].inputs == ("c", explicit.producers["b"].inputs[0])
    assert explicit.constants[explicit.producers["a"].inputs[2]].dtype == np.float32
    assert not {"w1", "w2", "w3", "w4"} & set(explicit.constants)
    assert error_of(graph, explicit) < 0.01


@pytest.mark.parametrize(
    ("node", "image", "weight"),
    [
        ("Conv<strides=[2,2], pads=[1,1,1,1]>", "8,8", (6, 4, 3, 3)),
        ("Conv<group=2>", "8,8", (6, 2, 3, 3)),
        ("Conv<group=4>", "8,8", (8, 1, 3, 3)),
        ("Conv<dilations=[2]>", "20", (6, 4, 3)),
        ("Conv<group=4>", "20", (4, 1, 3)),
        ("Conv", "4,4,4", (6, 4, 2, 2, 2)),
        ("ConvTranspose<strides=[2,2]>", "8,8", (4, 6, 2, 2)),
        ("ConvTranspose<group=2>", "8,8", (4, 3, 2, 2)),
        ("ConvTranspose<group=4>", "8,8", (4, 1, 2, 2)),
    ],
)
def test_every_output_channel_of_a_convolution_has_its_own_scale(node, image, weight):
    values = np.random.default_rng(2).standard_normal(weight).astype("f")
    groups = int(node.split("group=")[1][0]) if "group" in node else 1
    if "Transpose" in node:
        sizes = np.logspace(0, 5, groups * weight[1], dtype="f")
        values *= np.repeat(sizes.reshape(groups, -1), weight[0] // groups, axis=0)[:, :, None, None]
    else:
        sizes = np.logspace(0, 5, weight[0], dtype="f")
        values *= sizes.reshape(-1, *[1] * (len(weight) - 1))
    free = ",".join("?" * (len(weight) - 1))
    graph = parse(f"(float[N,4,{image}] x) => (float[N,{free}] y) {{ y = {node}(x, w, b) }}", w=values, b=sizes / 3)

    plan, explicit = narrow(graph)

    assert plan.nodes["to_y"].precision == "int8"
    assert 1e-4 < error_of(graph, explicit) < 0.02


def test_a_depthwise_input_has_a_scale_per_channel_which_its_residual_shares():
    sizes = np.logspace(-3, 1, 8, dtype="f").reshape(-1, 1, 1, 1)
    graph = parse(
        """(float[N,8,8,8] x) => (float[N,8,8,8] y) {
            spread = Conv(x, w1)
            filtered = Conv<group=8, pads=[1,1,1,1]>(spread, w2)
            y = Add(filtered, spread)
        }""",
        w1=np.eye(8, dtype="f")[:, :, None, None] * sizes,
        w2=(8, 1, 3, 3),
    )
    plan, explicit = narrow(graph)

    assert (set(plan.tensors), set(plan.channels)) == ({"x"}, {"spread"})
    assert all(explicit.constants[node.inputs[1]].ndim == 0 for node in explicit.nodes if node.op == "QuantizeLinear")
    assert error_of(graph, explicit) < 0.025


def test_a_gate_multiplies_the_copy_with_channel_scales():
    graph = parse(
        """(float[N,8,8,8] x) => (float[N,8,8,8] y) {
            spread = Conv(x, w1)
            filtered = Conv<group=8, pads=[1,1,1,1]>(spread, w2)
            gate = Sigmoid(filtered)
            y = Mul(spread, gate)
        }""",
        w1=np.diag(np.logspace(-3, 0, 8, dtype="f"))[:, :, None, None],
        w2=(8, 1, 3, 3),
    )
    explicit = narrow(graph)[1]

    assert rounded_tensors(explicit) == {"x", "spread/in_steps"}
    assert error_of(graph, explicit) < 0.025


@pytest.mark.parametrize(
    ("node", "shape", "weight"),
    [
        ("Conv", "16,4,4", (16, 16, 1, 1)),
        ("ConvTranspose<group=2, strides=[2,2]>", "16,4,4", (16, 4, 2, 2)),
        ("MatMul", "16", (16, 16)),
        ("Gemm<alpha=3.0, transB=1>", "16", (16, 16)),
    ],
)
def test_the_bias_takes_back_the_mean_error_of_the_weights(node, shape, weight):
    graph = parse(
        f"(float[N,{shape}] x) => (float[N,{shape.replace('16', '?').replace('4', '?')}] y) {{ y = {node}(x, w) }}",
        w=weight,
    )
    feed = {"x": feed_for(graph, 2000)["x"] + np.float32(20)}
    plan, explicit = narrow(graph, feed=feed)

    def shift(candidate):
        difference = run(candidate, feed)["y"] - run(graph, feed)["y"]
        return np.abs(np.moveaxis(difference, 1, 0).reshape(difference.shape[1], -1).mean(axis=1)).max()

    assert shift(explicit) < 0.1 * shift(apply_plan(graph, replace(plan, corrections={})))


def test_channel_scales_pass_through_max_pooling():
    graph = parse(
        """(float[N,8,8,8] x) => (float[N,8,4,4] y) {
            spread = Conv(x, w1)
            pooled = MaxPool<kernel_shape=[2,2], strides=[2,2]>(spread)
            filtered = Conv<group=8>(pooled, w2)
            y = Add(filtered, pooled)
        }""",
        w1=np.diag(np.logspace(-3, 1, 8, dtype="f"))[:, :, None, None],
        w2=np.ones((8, 1, 1, 1), "f"),
    )
    plan, explicit = narrow(graph)

    pool = next(node for node in explicit.nodes if node.op == "MaxPool")
    assert explicit.producers[pool.inputs[0]].op == "DequantizeLinear"
    assert (set(plan.tensors), set(plan.channels), plan.reasons) == ({"x"}, {"pooled"}, {})
    assert error_of(graph, explicit) < 0.02


def test_a_channel_that_barely_fired_in_calibration_keeps_room():
    graph = parse("(float[N,3,8,8] x) => (float[N,3,8,8] y) { y = Conv<group=3>(x, w) }", w=np.ones((3, 1, 1, 1), "f"))
    images = np.abs(feed_for(graph)["x"]) * np.array([1, 0, 0], "f")[:, None, None]
    images[0, 1, 0, 0] = 0.01

    busy, seldom, never = narrow(graph, feed={"x": images})[0].channels["x"].scales

    assert 255 * seldom > 0.3
    assert never == busy


@pytest.mark.parametrize(("spread", "scaling"), [(0, "tensor"), (3, "channel")])
def test_other_convolutions_get_channel_scales_only_where_they_gain(spread, scaling):
    sizes = np.logspace(0, spread, 8, dtype="f").reshape(-1, 1, 1)
    weight = np.random.default_rng(0).standard_normal((6, 8, 1, 1)).astype("f") / sizes
    graph = parse("(float[N,8,8,8] x) => (float[N,6,8,8] y) { y = Conv(x, w) }", w=weight)
    feed = {"x": feed_for(graph)["x"] * sizes}

    plan, explicit = narrow(graph, feed=feed)

    assert plan.nodes["to_y"].scaling == scaling
    assert error_of(graph, explicit, feed) < 0.02


def test_silu_squeeze_excite_resize_and_concat_stay_in_bytes():
    graph = parse(
        """(float[N,3,8,8] x) => (float[N,4,8,8] y) {
            a = Conv(x, w1)
            b = Sigmoid(a)
            silu = Mul(a, b)
            mean = GlobalAveragePool(silu)
            c = Conv(mean, w2)
            gate = Sigmoid(c)
            excited = Mul(silu, gate)
            small = Conv<strides=[2,2]>(excited, w3)
            large = Resize<mode="nearest">(small, "", twice)
            joined = Concat<axis=1>(large, excited)
            y = Conv(joined, w4)
        }""",
        w1=(8, 3, 1, 1),
        w2=(8, 8, 1, 1),
        w3=(8, 8, 1, 1),
        w4=(4, 16, 1, 1),
        twice=np.array([1, 1, 2, 2], "f"),
    )
    plan, explicit = narrow(graph)

    assert rounded_tensors(explicit) == {"x", "silu", "mean", "excited", "small", "large", "joined"}
    assert len({plan.tensors[name] for name in ("excited", "small", "large", "joined")}) == 1
    assert error_of(graph, explicit) < 0.04


def test_outputs_and_what_only_leads_to_them_stay_float():
    graph = parse(
        """(float[N,3,4,4] x) => (float[N,4,4,4] features, float[N,64] flat, float[N,7,4,4] head) {
            features = Conv(x, w1)
            flat = Flatten(features)
            boxes = Conv(features, w2)
            head = Concat<axis=1>(boxes, x)
        }""",
        w1=(4, 3, 1, 1),
        w2=(4, 4, 1, 1),
    )
    plan, explicit = narrow(graph)

    assert rounded_tensors(explicit) == {"x", "features"}
    assert explicit.producers["features"].op == "Conv"
    assert explicit.producers["flat"].inputs[0] == "features"
    assert explicit.producers["head"].inputs == ("boxes", "x")
    assert set(plan.reasons) == {"to_flat", "to_head"}


def test_masks_and_divisors_are_not_rounded():
    graph = parse(
        """(float[N,4] x, float[N,4] mask) => (float[N,4] y) {
            divisor = MatMul(x, w1)
            a = MatMul(x, w2)
            masked = Mul(a, mask)
            ratio = Div(masked, divisor)
            y = MatMul(ratio, w1)
        }""",
        w1=(4, 4),
        w2=(4, 4),
    )
    assert rounded_tensors(narrow(graph)[1]) == {"x", "ratio"}


def test_a_tensor_that_was_always_zero_stays_float():
    graph = parse(
        "(float[N,4] x) => (float[N,4] y) { a = Gemm(x, w, b) silent = Relu(a) y = MatMul(silent, w) }",
        w=(4, 4),
        b=np.full(4, -100, "f"),
    )
    plan, explicit = narrow(graph)

    assert rounded_tensors(explicit) == {"x"}
    assert "'silent' was zero throughout calibration" in plan.reasons["to_y"]


@pytest.mark.parametrize(
    "join",
    [
        "joined = Add(seen, silent)",
        "joined = Concat<axis=0>(seen, silent)",
        "more = Gemm(silent, w, small) steady = Relu(more) last = MatMul(steady, w) joined = Add(seen, last)",
    ],
)
def test_a_range_that_lacks_a_silent_branch_is_not_used(join):
    graph = parse(
        "(float[N,4] x) => (float[M,4] y) { seen = MatMul(x, w) a = Gemm(x, sums, b) silent = Relu(a) "
        f"{join} y = MatMul(joined, w) }}",
        w=(4, 4),
        sums=np.full((4, 4), 10, "f"),
        b=np.full(4, -1, "f"),
        small=np.full(4, 0.1, "f"),
    )
    firing = feed_for(graph)["x"].clip(-1, 1)
    balanced = np.concatenate([firing[:, :2], -firing[:, :2]], axis=1)
    plan, explicit = narrow(graph, feed={"x": balanced})

    assert "depends on 'silent'" in plan.reasons["to_y"]
    assert plan.nodes["to_seen"].precision == "int8"
    assert error_of(graph, explicit, {"x": firing}) < 0.02


def test_int8_without_statistics_is_an_error():
    with pytest.raises(UsageError, match="--calib"):
        make_plan(residual_cnn(), "int8")
    with pytest.raises(UsageError, match="--calib"):
        make_plan(residual_cnn(), "fp16", overrides={"to_a": "int8"})


def test_bare_ranges_are_enough_and_layers_without_one_stay_float():
    graph = residual_cnn()
    plan = make_plan(graph, "int8", Statistics({"x": TensorStatistics(-4, 4), "pooled": TensorStatistics(0, 5.1)}))

    assert plan.tensors["pooled"].scale == pytest.approx(0.02)
    assert "no range" in plan.reasons["to_c"]
    assert error_of(graph, apply_plan(graph, plan)) < 0.01


def test_a_sum_that_could_overflow_int32_stays_float():
    graph = parse("(float[N,70000] x) => (float[N,1] y) { y = MatMul(x, w) }", w=np.ones((70000, 1), "f"))
    assert "INT32" in narrow(graph, feed=feed_for(graph, 1))[0].reasons["to_y"]


def test_a_shared_weight_is_stored_once():
    graph = parse("(float[N,8] x) => (float[N,8] y) { a = MatMul(x, w) b = Relu(a) y = MatMul(b, w) }", w=(8, 8))
    assert [value.dtype for value in narrow(graph)[1].constants.values() if value.ndim == 2] == [np.int8]


def test_inserted_names_avoid_the_users():
    text = '(float[N,8] x) => (float[N,8] y) { "x/int8" = MatMul(x, v) y = MatMul("x/int8", w) }'
    graph = parse(text, v=(8, 8), w=(8, 8))
    assert error_of(graph, narrow(graph)[1]) < 0.05


@pytest.mark.parametrize("model", [residual_cnn, transformer])
def test_the_tensorrt_scheme_is_static_symmetric_and_per_tensor(model):
    graph = model()
    plan, explicit = narrow(graph, scheme="tensorrt")

    assert not plan.channels and not plan.smoothing
    assert "MatMulInteger" not in {node.op for node in explicit.nodes}
    zero_points = [explicit.constants[node.inputs[2]] for node in explicit.nodes if node.op == "DequantizeLinear"]
    assert zero_points and all(value.dtype == np.int8 and not value.any() for value in zero_points)
    assert error_of(graph, explicit, axis=-1) < 0.05


def test_control_flow_and_foreign_operators_leave_the_rest_to_be_planned():
    graph = parse(
        """(float[N,8] x) => (float[N,8] y) {
            a = MatMul(x, w1)
            total = ReduceSum<keepdims=0>(x)
            positive = Greater(total, zero)
            chosen = If(positive) <
                then_branch = yes () => (float[N,8] b) { b = MatMul(a, w1) },
                else_branch = no () => (float[N,8] c) { c = Neg(a) }
            >
            foreign = com.microsoft.QuickGelu(chosen)
            y = MatMul(foreign, w2)
        }""",
        w1=(8, 8),
        w2=(8, 8),
        zero=np.float32(0),
    )
    plan, explicit = narrow(graph)

    assert plan.nodes["to_a"].precision == plan.nodes["to_y"].precision == "int8"
    assert "If" in plan.reasons["to_chosen"]
    assert error_of(graph, explicit) < 0.05
