"""Empty axes, dimensions that only share a name, and free axes that the weights fix."""

import numpy as np
import pytest
from PIL import Image

import halfstep
from halfstep.lowering.grouping import grouping_of
from halfstep.ops.onnxruntime.session import Session
from halfstep.ops.shapes import default_shapes
from halfstep.runtime.introspect import file_of
from tests.commands import call
from tests.models import Net, relative_error, run_onnxruntime

FIRST_STEP = {"step": (1, 3, 8), "cache": (1, 0, 8)}


def decoder():
    net = Net()
    step, cache = net.input("step", ["n", "new", 8]), net.input("cache", ["n", "old", 8])
    keys = net.Concat(cache, net.MatMul(step, net.weight(8, 8)), axis=1, outputs=["keys"])
    scores = net.Softmax(net.MatMul(step, net.Transpose(keys, perm=[0, 2, 1])))
    return net, net.model(net.MatMul(scores, keys, outputs=["y"]), keys, net.Relu(cache, outputs=["old"]))


def test_an_engine_tuned_on_an_empty_cache_is_saved_verified_and_run(tmp_path):
    (net, model), path = decoder(), tmp_path / "decoder.engine"
    halfstep.build(model, path, shapes=FIRST_STEP, min_shapes="cache:1x0x8", max_shapes="cache:1x9x8", threads=1)
    engine = halfstep.load(path, threads=1)
    (fingerprint,) = file_of(engine).metadata.evidence["fingerprints"].values()
    assert (file_of(engine).metadata.shapes, fingerprint["shapes"]["cache"]) == (FIRST_STEP, [1, 0, 8])
    assert halfstep.verify(path, threads=1).passed
    for old in (0, 5):
        feed = net.feed(n=1, old=old)
        assert relative_error(engine.run(feed)["y"], run_onnxruntime(model, feed)["y"]) < 1e-5


@pytest.mark.parametrize(
    "command",
    [
        "bench decoder.onnx --shapes {} --profile --threads 1 --rounds 6",
        "inspect decoder.onnx --shapes {} --threads 1",
        "verify decoder.onnx --shapes {} --threads 1",
        "build decoder.onnx -o half.onnx --precision fp16 --shapes {} --threads 1",
        "trtexec --onnx=decoder.onnx --shapes={} --duration=0 --warmUp=0 --device=cpu --dumpProfile --dumpOutput",
    ],
)
def test_commands_take_an_empty_axis(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "decoder.onnx").write_bytes(decoder()[1].SerializeToString())
    outcome = call(capsys, *command.format("step:1x3x8,cache:1x0x8").split())
    assert outcome.status == 0, outcome.err


def matcher():
    """Both inputs call their length `length`, and ONNX Runtime would give their results one buffer."""
    net = Net()
    queries, keys = (net.input(name, ["n", "length", 8]) for name in ("queries", "keys"))
    summary = net.ReduceMax(net.Sin(net.Cos(net.MatMul(keys, net.weight(8, 8)))), [1])
    rows = net.Sin(net.Cos(net.MatMul(net.Mul(queries, summary), net.weight(8, 8))))
    return net, net.model(net.Neg(rows, outputs=["y"]))


def unequal(net, queries=7, keys=3):
    return {"queries": net.feed(length=queries)["queries"], "keys": net.feed(length=keys)["keys"]}


def test_namesakes_may_differ_in_calls_calibration_and_onnx_runtime():
    net, model = matcher()
    feed = unequal(net)
    expected = Session(net.graph("y")).run(feed)["y"]
    assert expected.shape == (2, 7, 8)
    assert relative_error(halfstep.build(model, threads=1).run(feed)["y"], expected) < 1e-5
    narrow = halfstep.build(model, precision="int8", calib=[unequal(net) for _ in range(8)] + [feed], threads=1)
    assert relative_error(narrow.run(feed)["y"], expected) < 0.1


def test_namesakes_keep_ranges_of_their_own():
    net, model = matcher()
    engine = halfstep.build(model, min_shapes="keys:1x5x8", max_shapes="queries:2x4x8,keys:2x9x8", threads=1)
    assert file_of(engine).metadata.shapes == {"queries": (1, 4, 8), "keys": (1, 5, 8)}
    with pytest.raises(halfstep.DataError, match=r"'queries'.*maximum"):
        engine.run(unequal(net, keys=6))


CLASHES = {
    "Add": (["n", 4], ["n", 4], {}),
    "Concat": (["n", 4], ["n", 4], {"axis": 1}),
    "MatMul": ([4, "n"], ["n", 4], {}),
    "Gemm": ([4, "n"], ["n", 4], {}),
    "Einsum": ([4, "n"], ["n", 4], {"equation": "ij,jk->ik"}),
    "PRelu": ([4, "n"], ["n"], {}),
    "LayerNormalization": ([4, "n"], ["n"], {}),
    "Conv": ([1, "n", 4], [2, "n", 1], {}),
    "GridSample": (["n", 1, 4, 4], ["n", 2, 2, 2], {}),
}


@pytest.mark.parametrize("op", CLASHES)
def test_a_real_clash_is_refused_before_anything_runs(op):
    net, (first, second, attributes) = Net(), CLASHES[op]
    y = net.node(op, net.input("a", first), net.input("b", second), name="culprit", **attributes)
    feed = {"a": net.feed(n=5)["a"], "b": net.feed(n=3)["b"]}
    for attempt in (
        lambda: halfstep.build(net.model(y), device="reference").run(feed),
        lambda: halfstep.build(net.model(y), shapes={name: value.shape for name, value in feed.items()}),
        lambda: Session(net.graph(y)).run(feed),
    ):
        with pytest.raises(halfstep.DataError, match=r"'n' is 5 in input 'a' but 3 in input 'b'.*equal.*'culprit'"):
            attempt()


def test_one_name_for_every_axis_still_leaves_a_batch():
    net = Net()
    y = net.Conv(net.input("x", ["any"] * 4), net.weight(4, 3, 3, 3), outputs=["y"])
    assert default_shapes(net.graph(y)) == {"x": (1, 3, 64, 64)}
    x = net.random.random((5, 3, 6, 9), np.float32)
    result = halfstep.run(net.model(y), {"x": x}, device="reference")
    assert result.samples == 5
    assert relative_error(result.outputs["y"], run_onnxruntime(net.model(y), {"x": x})["y"]) < 1e-5


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        (lambda net, x: net.Conv(x, net.weight(4, 1, 5, 5)), (1, 1, 64, 64)),
        (lambda net, x: net.Conv(x, net.weight(6, 2, 1, 1), group=3), (1, 6, 1, 1)),
        (lambda net, x: net.Conv(net.Sub(x, net.weight(3, 1, 1)), net.weight(4, 3, 3, 3)), (1, 3, 64, 64)),
        (lambda net, x: net.Conv(net.Transpose(x, perm=[0, 3, 1, 2]), net.weight(4, 3, 3, 3)), (1, 64, 64, 3)),
        (lambda net, x: net.Conv(net.Concat(x, net.Neg(x), axis=1), net.weight(4, 6, 1, 1)), (1, 3, 1, 1)),
        (lambda net, x: net.MatMul(net.Conv(x, net.weight(4, 3, 1, 1)), net.weight(80, 2)), (1, 3, 1, 80)),
    ],
)
def test_the_weights_size_a_free_axis(layers, shape):
    net = Net()
    graph = net.graph(layers(net, net.input("x", ["n", "a", "b", "c"])))
    assert default_shapes(graph) == {"x": shape}
    assert any(node.op == "Conv" for node in grouping_of(graph).layers)


def test_images_take_the_channels_that_the_weights_have(tmp_path):
    net = Net()
    maps = net.Conv(net.input("x", ["n", "channels", "height", "width"]), net.weight(4, 1, 3, 3))
    model = net.model(net.Flatten(net.GlobalAveragePool(maps), outputs=["y"]))
    Image.new("RGB", (12, 10), "red").save(tmp_path / "red.png")
    assert halfstep.run(model, tmp_path, task="imagenet", mean=0, std=1, device="reference").outputs["y"].shape == (
        1,
        4,
    )
