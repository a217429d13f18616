import numpy as np
import pytest

from halfstep.quantize.apply import apply_plan
from halfstep.quantize.planning.planner import make_plan
from tests.quantize.models import error_of, feed_for, narrow, parse, residual_cnn, rounded_tensors, transformer


@pytest.mark.parametrize(("precision", "dtype", "step"), [("fp16", "float16", 2**-11), ("bf16", "bfloat16", 2**-8)])
def test_stored_tensors_and_weights_are_narrow(precision, dtype, step):
    graph = residual_cnn()
    explicit = apply_plan(graph, make_plan(graph, precision))

    assert rounded_tensors(explicit) == {"x", "stem", "pooled", "inner", "block", "mean", "flat"}
    assert {value.dtype.name for value in explicit.constants.values() if value.ndim > 1} == {dtype}
    assert step / 50 < error_of(graph, explicit) < step


def test_attention_reads_narrow_operands_and_rounds_nothing_inside():
    graph = transformer()
    explicit = apply_plan(graph, make_plan(graph, "fp16"))
    feed = feed_for(graph)
    feed["mask"][0] = -1e30

    assert rounded_tensors(explicit) == {"normed", "q", "k", "kt", "v", "context", "stream", "normed2", "hidden"}
    assert error_of(graph, explicit, feed, axis=-1) < 2e-3


def test_a_spelled_out_norm_reads_one_float_tensor():
    graph = parse(
        """(float[N,16] x) => (float[N,16] y) {
            a = MatMul(x, w)
            squares = Mul(a, a)
            mean = ReduceMean(squares, last)
            guarded = Add(mean, epsilon)
            root = Sqrt(guarded)
            normed = Div(a, root)
            y = MatMul(normed, w)
        }""",
        w=(16, 16),
        last=np.array([-1]),
        epsilon=np.float32(1e-12),
    )
    explicit = apply_plan(graph, make_plan(graph, "fp16"))

    assert rounded_tensors(explicit) == {"x", "normed"}
    assert error_of(graph, explicit, {"x": feed_for(graph)["x"] * 1000}) < 2e-3


def test_an_embedding_is_stored_narrow_but_a_table_of_results_is_not():
    graph = parse(
        """(int64[N] ids) => (float[N,4] y, float[N,4] anchor) {
            row = Gather(words, ids)
            y = MatMul(row, w)
            anchor = Gather(anchors, ids)
        }""",
        words=(3000, 4),
        anchors=(3000, 4),
        w=(4, 4),
    )
    explicit = apply_plan(graph, make_plan(graph, "fp16"))

    assert "words" not in explicit.constants and "anchors" in explicit.constants
    assert error_of(graph, explicit, {"ids": np.arange(2049, 2999)}) < 2e-3


@pytest.mark.parametrize("size", [1e6, 1e-7])
def test_weights_outside_fp16_stay_fp32(size):
    graph = parse("(float[N,4] x) => (float[N,4] y) { y = MatMul(x, w) }", w=np.eye(4, dtype="f") * np.float32(size))

    assert "FP16" in make_plan(graph, "fp16").reasons["to_y"]
    assert make_plan(graph, "bf16").reasons == {}


def test_an_input_seen_to_overflow_fp16_stays_fp32():
    graph = parse("(float[N,4] x) => (float[N,4] y) { y = MatMul(x, w) }", w=(4, 4))
    assert "65504" in narrow(graph, "fp16", {"x": np.full((1, 4), 1e5, "f")})[0].reasons["to_y"]


@pytest.mark.parametrize(
    "between",
    [
        "small = LayerNormalization(huge, ones)",
        "mean = GlobalAveragePool(huge) small = Tanh(mean)",
        "unit = Tanh(x) side = Conv(unit, w) sum = Add(side, huge) small = LayerNormalization(sum, ones)",
        "pooled = MaxPool<kernel_shape=[2,2]>(huge) small = Tanh(pooled)",
    ],
)
def test_no_kind_of_layer_reads_in_fp16_what_was_seen_to_overflow(between):
    graph = parse(
        f"(float[N,4,4,4] x) => (float[N,4,H,W] y) {{ huge = Conv(x, large) {between} y = Conv(small, w) }}",
        large=np.eye(4, dtype="f").reshape(4, 4, 1, 1) * 5000,
        w=(4, 4, 1, 1),
        ones=np.ones(4, "f"),
    )
    feed = {"x": np.random.default_rng(0).normal(0, 100, (2, 4, 4, 4)).astype("f")}
    plan, narrowed = narrow(graph, "fp16", feed)

    assert any("65504" in reason for reason in plan.reasons.values())
    assert plan.nodes["to_y"].precision == "fp16"
    assert error_of(graph, narrowed, feed) < 0.01


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_wide_precisions_change_nothing(precision):
    graph = transformer()
    plan = make_plan(graph, precision)

    assert {decision.precision for decision in plan.nodes.values()} == {precision}
    assert [vars(node) for node in apply_plan(graph, plan).nodes] == [vars(node) for node in graph.nodes]


@pytest.mark.parametrize(("square", "root"), [("Mul(a, a)", "Sqrt(guarded)"), ("Pow(a, two)", "Pow(guarded, half)")])
def test_a_mean_square_written_as_a_product_stays_fp32(square, root):
    graph = parse(
        f"""(float[N,16] x) => (float[N,16] y) {{
            a = MatMul(x, w)
            squares = {square}
            mean = MatMul(squares, sixteenths)
            spread = MatMul(mean, ones)
            guarded = Add(spread, half)
            root = {root}
            normed = Div(a, root)
            y = MatMul(normed, w)
        }}""",
        w=(16, 16),
        sixteenths=np.full((16, 1), 1 / 16, "f"),
        ones=np.ones((1, 16), "f"),
        two=np.float32(2),
        half=np.float32(0.5),
    )
    explicit = apply_plan(graph, make_plan(graph, "fp16"))

    assert rounded_tensors(explicit) == {"x", "normed"}
    assert error_of(graph, explicit, {"x": feed_for(graph)["x"] * 1000}) < 2e-3


def test_a_squared_activation_still_feeds_a_narrow_layer():
    graph = parse("(float[N,4] x) => (float[N,4] y) { squares = Mul(x, x) y = MatMul(squares, w) }", w=(4, 4))
    assert make_plan(graph, "fp16").nodes["to_y"].precision == "fp16"


def test_a_sampled_map_is_narrow_and_its_positions_are_not():
    graph = parse(
        """(float[N,4,6,6] x) => (float[N,8,6,6] y) {
            map = Conv(x, w)
            offsets = Conv(x, v)
            grid = Transpose<perm = [0, 2, 3, 1]>(offsets)
            y = GridSample(map, grid)
        }""",
        w=(8, 4, 1, 1),
        v=(2, 4, 1, 1),
    )
    assert rounded_tensors(apply_plan(graph, make_plan(graph, "fp16"))) == {"x", "map"}
