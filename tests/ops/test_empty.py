"""Each of these ends the process in a plain session of ONNX Runtime, or gives memory that was never written."""

import numpy as np
import pytest
from onnx import numpy_helper, parser

from halfstep.errors import DataError
from halfstep.passes.load import load_model
from halfstep.quantize.calibration.calibrate import calibrate
from tests.engines import engine_of
from tests.models import run_onnxruntime

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def model_of(text, opset=21, **constants):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]> model {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(each), key) for key, each in constants.items())
    return model


def recurrent_weights(op):
    return {"w": noise(1, GATES[op] * 3, 4), "r": noise(1, GATES[op] * 3, 3)}


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (2, 0)])
def test_with_no_steps_the_last_state_is_the_first(op, steps, batch):
    text = f"""(float[t,b,4] x, float[1,b,3] h) => (y, last) {{ y, last = {op}<hidden_size=3>(x, w, r, "", "", h) }}"""
    model = model_of(text, **recurrent_weights(op))
    engine, first = engine_of(model), noise(1, batch, 3)
    found = engine.run({"x": noise(steps, batch, 4), "h": first})
    assert found["y"].shape == (steps, 1, batch, 3)
    np.testing.assert_array_equal(found["last"], first, strict=True)
    feed = {"x": noise(5, 2, 4), "h": noise(1, 2, 3)}
    np.testing.assert_allclose(engine.run(feed)["y"], run_onnxruntime(model, feed)["y"], atol=1e-6)


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ('y = Einsum<equation="bld,bmd,bld->blm">(e, e, e)', np.zeros((0, 2, 2))),
        ('y = Einsum<equation="bld,bmd,bld->lm">(e, e, e)', np.zeros((2, 2))),
        ("t = Transpose<perm=[1,0,2]>(e)  y = GRU<hidden_size=3>(t, w, r)", np.zeros((2, 1, 0, 3))),
        ("t = Transpose<perm=[2,1,0]>(e)  y = ConvTranspose(t, k, b)", np.broadcast_to([[5], [7]], (4, 2, 2))),
        ("t = Transpose<perm=[2,1,0]>(e)  y = InstanceNormalization(t, b, b)", np.zeros((4, 2, 0))),
        ("t = Transpose<perm=[2,1,0]>(e)  y = MaxPool<kernel_shape=[1]>(t)", np.zeros((4, 2, 0))),
        ("y = Unique<axis=1>(e)", np.zeros((0, 1, 4))),
        ("y, i = TopK(e, one)", np.zeros((0, 2, 1))),
        ("y = ReduceSum(e, last)", np.zeros((0, 2, 1))),
        ("y = Attention<q_num_heads=1, kv_num_heads=1, softmax_precision=1>(e, e, e)", np.zeros((0, 2, 4))),
        ("f = Flatten(e)  q = Cast<to=2>(f)  t = Transpose(q)  y = MatMulInteger(t, q)", np.zeros((8, 8))),
    ],
)
def test_a_tensor_may_become_empty_within_a_segment(nodes, expected):
    text = f"(float[3,2,4] x, bool[3] wanted) => (y) {{ e = Compress<axis=0>(x, wanted)  {nodes} }}"
    constants = {"k": noise(2, 2, 3), "b": np.float32([5, 7]), "one": np.int64([1]), "last": np.int64([-1])}
    engine = engine_of(model_of(text, 23, **constants, **recurrent_weights("GRU")))
    assert engine.run({"x": noise(3, 2, 4), "wanted": np.ones(3, bool)})["y"].size
    found = engine.run({"x": noise(3, 2, 4), "wanted": np.zeros(3, bool)})["y"]
    np.testing.assert_array_equal(found.astype(float), expected.astype(float), strict=True)


def test_where_there_is_no_result_the_error_names_the_node():
    model = model_of(
        "(float[1,16,1] x, float[n] window) => (y) { [spectrum] y = STFT(x, hop, window) }", hop=np.int64(4)
    )
    with pytest.raises(DataError, match=r"'spectrum' \(STFT\) has no result"):
        engine_of(model).run({"x": noise(1, 16, 1), "window": noise(0)})


CONTROL_FLOW = """(float[t,b,4] x, float[3,2] rows, bool wanted) => (y, total, scanned, looped, listed) {
    y = If(wanted) <
        then_branch = a () => (float[?,?,?,?] states) { states = GRU<hidden_size=3>(x, w, r) },
        else_branch = b () => (float[?,?,?,?] none) { none = Unsqueeze(x, first) }>
    total, scanned = Scan(start, rows) <
        num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
        body = c (float[2] sum, float[2] row) => (float[2] next, float[2] shown) {
            next = Add(sum, row)  shown = Neg(next)
        }>
    nothing = SequenceEmpty()
    list, looped = Loop(three, "", nothing) <
        body = d (int64 i, bool go, seq(float[2]) before) => (bool again, seq(float[2]) after, float[2] item) {
            again = Less(i, one)  item = Gather(rows, i)  after = SequenceInsert(before, item)
        }>
    listed = ConcatFromSequence<axis=0>(list)
}"""


def test_control_flow_gives_the_same_results_beside_an_empty_tensor():
    numbers = {"first": np.int64([0]), "three": np.int64(3), "one": np.int64(1), "start": np.float32([1, 2])}
    model = model_of(CONTROL_FLOW, **numbers, **recurrent_weights("GRU"))
    feed = {"x": noise(2, 1, 4), "rows": noise(3, 2), "wanted": np.array(True)}
    expected = run_onnxruntime(model, feed) | {"y": np.empty((2, 1, 0, 3), np.float32)}
    for name, found in engine_of(model).run(feed | {"x": noise(2, 0, 4)}).items():
        np.testing.assert_array_equal(found, expected[name], strict=True)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("height", [4, "height"])
@pytest.mark.parametrize(
    "flow",
    [
        "y = If(go) <then_branch = a () => (float[?,?,?,?] p) { POOL }, "
        "else_branch = b () => (float[?,?,?,?] q) { q = Relu(x) }>",
        "y = Loop(once, go) <body = a (int64 i, bool c) => (bool d, float[?,?,?,?] p) { d = Identity(c)  POOL }>",
    ],
)
def test_a_pool_in_a_body_may_be_larger_than_its_image(op, height, flow):
    nodes = flow.replace("POOL", f"f = Conv(x, w)  p = {op}<kernel_shape=[5,3]>(f)")
    model = model_of(f"(float[1,16,{height},8] x, bool go) => (y) {{ {nodes} }}", w=noise(16, 16, 1, 1), once=1)
    assert engine_of(model).run({"x": noise(1, 16, 4, 8), "go": np.array(True)})["y"].shape[-4:] == (1, 16, 0, 6)


def test_calibration_takes_an_empty_sequence():
    text = "(float[t,b,4] x) => (y) { states = GRU<hidden_size=3>(x, w, r)  y = MatMul(states, v) }"
    graph = load_model(model_of(text, v=noise(3, 16), **recurrent_weights("GRU")))
    assert calibrate(graph, [{"x": noise(0, 2, 4)}, {"x": noise(5, 2, 4)}], threads=1).samples == 5


@pytest.mark.parametrize("opset", [8, 21])
@pytest.mark.parametrize("source", ["x", "always_empty"])
def test_a_tensor_may_be_empty_by_declaration(source, opset):
    """Scan keeps a model at opset 8."""
    scan = '"", rows' if opset == 8 else "rows"
    text = f"""(float[2,0,4] x, float[1,2,2] rows) => (y, z) {{
        y = GRU<hidden_size=3>({source}, w, r)
        z = Scan({scan}) <num_scan_inputs = 1, body = a (float[] row) => (float[] other) {{ other = Neg(row) }}>
    }}"""
    model = model_of(text, opset, always_empty=noise(2, 0, 4), **recurrent_weights("GRU"))
    assert engine_of(model).run({"x": noise(2, 0, 4), "rows": noise(1, 2, 2)})["y"].shape == (2, 1, 0, 3)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_the_least_integer_may_be_divided_by_minus_one(dtype):
    kind, least = dtype.__name__, np.iinfo(dtype).min
    model = model_of(f"({kind}[3] a, {kind}[3] b) => (q, r) {{ q = Div(a, b)  r = Mod(a, b) }}")
    found = engine_of(model).run({"a": dtype([least, 7, -7]), "b": dtype([-1, -1, 2])})
    assert (found["q"].tolist(), found["r"].tolist()) == ([least, -7, -3], [0, 0, 1])
