"""What a plan does differently for a GPU. Planning touches no device, so the plans are run on the CPU."""

import numpy as np
import pytest

import halfstep
from halfstep.backends.cuda.backend import CudaBackend
from halfstep.ir.onnx.proto import to_proto
from halfstep.layers.tensor import F8, F16, F32, I8
from halfstep.lowering.lower import Lowerer
from halfstep.ops.shapes import default_shapes
from halfstep.quantize.apply import apply_plan
from halfstep.quantize.calibration.calibrate import calibrate
from halfstep.quantize.plan import Adjustments, Treatment
from halfstep.quantize.plan_reader import plan_from_json
from halfstep.quantize.planning.planner import Planner
from halfstep.runtime.introspect import describe_layers
from tests.quantize.models import error_of, feed_for, narrow, parse, residual_cnn, run, transformer


def planner_for(graph, feed=None, batch=1, **options):
    shapes = {spec.name: (batch, *spec.shape[1:]) for spec in graph.inputs}
    statistics = calibrate(graph, [feed or feed_for(graph)], threads=1)
    return Planner(graph, statistics, fast_half="fp16", costs=CudaBackend.cost_model(), shapes=shapes, **options)


def layers_of(graph, plan):
    lowerer = Lowerer(apply_plan(graph, plan), I8, abilities=CudaBackend.abilities)
    return lowerer.joined(lowerer.lower(default_shapes(graph, {}))).layers


def stored_types(layers):
    return [[tensor.dtype for tensor in layer.outputs] for layer in layers]


def mlp(width=32, hidden=64, gamma=None):
    return parse(
        f"""(float[N,8,{width}] x) => (float[N,8,{width}] y) {{
            normed = LayerNormalization(x, gamma)
            up = MatMul(normed, w1)
            biased = Add(up, b1)
            hidden = Relu(biased)
            down = MatMul(hidden, w2)
            y = Add(down, b2)
        }}""",
        gamma=np.ones(width, "f") if gamma is None else gamma,
        w1=(width, hidden),
        b1=(hidden,),
        w2=(hidden, width),
        b2=(width,),
    )


def test_each_layer_of_a_transformer_writes_the_bytes_that_the_next_reads():
    graph = transformer()
    plan = planner_for(graph).plan("int8")

    layers = layers_of(graph, plan)

    assert stored_types(layers) == [[I8], [F16], [I8], [F16], [I8], [I8], [F32]]
    assert {"to_q", "to_k", "to_v"} <= {node.name for node in layers[1].nodes}
    assert error_of(graph, apply_plan(graph, plan), feed_for(graph, seed=2), axis=-1) < 0.03
    assert plan_from_json(plan.to_json()) == plan
    assert narrow(graph)[0].nodes["to_down"].scaling == "row"


def test_a_sample_gives_the_same_result_beside_a_huge_one():
    graph = transformer()
    explicit, feed = apply_plan(graph, planner_for(graph).plan("int8")), feed_for(graph, samples=2)
    other = feed | {"x": feed["x"] * np.float32([1, 100])[:, None, None]}

    np.testing.assert_array_equal(run(explicit, feed)["y"][0], run(explicit, other)["y"][0])


def test_ranges_leave_room_for_new_data_unless_a_calibrator_is_to_clip():
    graph = mlp()
    planners = [planner_for(graph, calibrator=name) for name in ("minmax", "percentile")]
    largest = planners[0].statistics.tensors["hidden"].high

    roomy, clipped = (255 * each.plan("int8").tensors["hidden"].scale for each in planners)

    assert clipped <= 1.001 * largest and 1.1 * largest < roomy < 1.5 * largest


def test_a_range_from_few_rows_gets_more_room():
    graph = mlp()
    planner = planner_for(graph, feed_for(graph, samples=4))

    covered = 255 * planner.plan("int8").tensors["hidden"].scale

    assert covered > 1.6 * planner.statistics.tensors["hidden"].high


def test_huge_channels_get_scales_of_their_own():
    gamma = np.where(np.arange(32) % 16, 1, 40).astype("f")
    graph = transformer(gamma)

    plan = planner_for(graph).plan("int8")

    assert {plan.nodes[name].scaling for name in ("to_q", "to_k", "to_v")} == {"channel"}
    assert error_of(graph, apply_plan(graph, plan), axis=-1) < 0.04


def test_a_head_that_reads_one_token_gets_its_bytes_from_the_norm():
    graph = parse(
        """(float[N,8,32] x) => (float[N,16] y) {
            first = MatMul(x, w1)
            normed = LayerNormalization(first, gamma)
            token = Gather<axis=1>(normed, zero)
            y = MatMul(token, w2)
        }""",
        w1=(32, 32),
        gamma=np.linspace(0.7, 1.4, 32, dtype="f"),
        zero=np.int64(0),
        w2=(32, 16),
    )
    plan = planner_for(graph, feed_for(graph, samples=128)).plan("int8")
    assert stored_types(layers_of(graph, plan)) == [[I8], [F16], [I8], [F32]]


def test_rows_of_unlike_sizes_keep_scales_by_row():
    graph = parse(
        """(float[N,8,32] x) => (float[N,8,32] y) {
            first = MatMul(x, w)
            normed = LayerNormalization(first, gamma)
            y = MatMul(normed, w)
        }""",
        w=(32, 32),
        gamma=np.ones(32, "f"),
    )
    feed = feed_for(graph)
    feed["x"][:, 0] /= 50

    plan = planner_for(graph, feed).plan("int8")

    assert plan.nodes["to_first"].scaling == "row" != plan.nodes["to_y"].scaling
    assert error_of(graph, apply_plan(graph, plan), feed, axis=1) < 0.03


def test_the_residual_stream_between_convolutions_and_linear_layers_is_fp16():
    block = """
        spread{n} = Conv<group=16, pads=[1,1,1,1]>(stream{n}, each)
        last{n} = Transpose<perm=[0,2,3,1]>(spread{n})
        normed{n} = LayerNormalization(last{n}, gamma)
        mixed{n} = MatMul(normed{n}, w)
        first{n} = Transpose<perm=[0,3,1,2]>(mixed{n})
        stream{next} = Add(first{n}, stream{n})
    """
    blocks = "".join(block.format(n=n, next=n + 1) for n in range(2))
    graph = parse(
        f"(float[N,16,6,6] x) => (float[N,16,6,6] y) {{ stream0 = Conv(x, point) {blocks} y = Conv(stream2, point) }}",
        point=(16, 16, 1, 1),
        each=(16, 1, 3, 3),
        gamma=np.ones(16, "f"),
        w=(16, 16),
    )

    layers = layers_of(graph, planner_for(graph).plan("int8"))

    assert {layer.precision for layer in layers if layer.macs} == {"int8"}
    assert {tensor.dtype for layer in layers[1:] for tensor in layer.operands if tensor.value is None} == {F16}
    assert not any(F32 in types for types in stored_types(layers[:-1]))


def test_a_cnn_gets_the_cpus_plan():
    graph = residual_cnn()
    assert planner_for(graph).plan("int8") == narrow(graph)[0]


def test_a_cnn_in_front_of_a_transformer_stays_bytes():
    graph = parse(
        """(float[N,16,4,4] x) => (float[N,16,4,4] y) {
            a = Conv(x, w)
            b = Conv(a, w)
            c = Add(b, a)
            d = Conv(c, w)
            y = LayerNormalization(d, gamma)
        }""",
        w=(16, 16, 1, 1),
        gamma=np.ones(4, "f"),
    )
    assert stored_types(layers_of(graph, planner_for(graph).plan("int8")))[:3] == [[I8]] * 3


def test_a_correction_joins_the_bias_that_follows_a_matmul():
    graph = mlp()
    plan = planner_for(graph).plan("int8")

    explicit = apply_plan(graph, plan)

    bias = explicit.constants[explicit.producers["y"].inputs[1]]
    np.testing.assert_array_equal(bias, graph.constants["b2"] + np.float32(plan.corrections["to_down"]))
    assert any(plan.corrections["to_down"]) and explicit.producers["down"].op == "MatMul"


BY_ROW = Adjustments({name: Treatment(by_row=True) for name in ("normed", "hidden")})


@pytest.mark.parametrize(("width", "batch", "precision"), [(2048, 4096, "int8"), (2048, 1, "fp16"), (64, 4096, "fp16")])
def test_row_scales_get_a_kernel_of_their_own_only_where_the_gemm_saves_more(width, batch, precision):
    graph = mlp(width, hidden=2048)

    plan = planner_for(graph, batch=batch).plan("int8", BY_ROW)

    assert (plan.nodes["to_up"].precision, plan.nodes["to_down"].precision) == ("int8", precision)
    assert ("rows' scales would take a kernel" in plan.nodes["to_down"].reason) == (precision == "fp16")


def test_a_precision_that_the_user_set_is_kept_however_slow():
    plan = planner_for(mlp(), overrides={"to_down": "int8"}).plan("int8", BY_ROW)
    assert (plan.nodes["to_down"].precision, plan.nodes["to_down"].scaling) == ("int8", "row")


def test_a_layer_that_is_wide_for_speed_has_a_reason_and_no_finding():
    graph = mlp()
    plan = planner_for(graph).plan("int8", BY_ROW)

    engine = halfstep.build(to_proto(graph), plan=plan.to_json(), device="reference")

    assert next(each for each in describe_layers(engine) if each.name == "to_down").reason.startswith("it is quicker")
    assert "float-fallback" not in [finding.code for finding in engine.findings]


@pytest.mark.parametrize(("kernel", "types"), [(1, [F16]), (5, [F8, F16])])
def test_an_fp8_input_is_stored_twice_only_for_a_layer_with_much_arithmetic(kernel, types):
    graph = parse(
        f"""(float[N,64,8,8] x) => (float[N,64,8,8] y) {{
            a = Conv(x, point)
            b = Conv<pads={[kernel // 2] * 4}>(a, w)
            c = Add(b, a)
            y = Conv(c, point)
        }}""",
        point=(64, 64, 1, 1),
        w=(64, 64, kernel, kernel),
    )

    plan = planner_for(graph, batch=1024).plan("fp8")

    assert set(stored_types(layers_of(graph, plan))[1]) == set(types)
    assert ("stored twice" in plan.nodes["to_b"].reason) == (kernel == 1)
    assert plan.nodes["to_a"].precision == plan.nodes["to_y"].precision == "fp8"


def test_a_residual_beside_its_norm_is_no_second_copy():
    graph = parse(
        """(float[N,8,32] x) => (float[N,8,32] y) {
            first = MatMul(x, w)
            stream = LayerNormalization(first, gamma)
            normed = LayerNormalization(stream, gamma)
            second = MatMul(normed, w)
            third = Add(second, stream)
            y = MatMul(third, w)
        }""",
        w=(32, 32),
        gamma=np.ones(32, "f"),
    )
    assert planner_for(graph, batch=4096).plan("int8").nodes["to_second"].precision == "int8"
