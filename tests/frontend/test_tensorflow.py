import numpy as np
import pytest

import halfstep
from tests.frontend.wire import message

IMAGE = np.random.default_rng(0).uniform(0, 255, (1, 32, 32, 3)).astype(np.float32)


@pytest.fixture(scope="module")
def tf():
    pytest.importorskip("tf2onnx")
    return pytest.importorskip("tensorflow")


def detector(tf, image):
    """An SSD in small: a separable backbone, heads on two levels, anchors, and non-maximum suppression."""
    random = np.random.default_rng(1)

    def weight(*shape):
        return (random.standard_normal(shape) / np.sqrt(np.prod(shape[:3]))).astype(np.float32)

    features, codes, logits = tf.nn.conv2d(image / 127.5 - 1, weight(3, 3, 3, 8), 2, "SAME"), [], []
    for _ in range(2):
        features = tf.nn.depthwise_conv2d(tf.nn.relu6(features), 3 * weight(3, 3, 8, 1), [1, 2, 2, 1], "SAME")
        features = tf.nn.bias_add(tf.nn.conv2d(tf.nn.relu6(features), 2 * weight(1, 1, 8, 8), 1, "SAME"), weight(8))
        codes.append(tf.reshape(tf.nn.conv2d(features, weight(3, 3, 8, 8), 1, "SAME"), [-1, 4]))
        logits.append(tf.reshape(tf.nn.conv2d(features, weight(3, 3, 8, 6), 1, "SAME"), [-1, 3]))
    code, scores = tf.concat(codes, 0), tf.reduce_max(tf.sigmoid(tf.concat(logits, 0)), 1)
    centres, sizes = random.uniform(0, 1, (160, 2)).astype(np.float32) + code[:, :2] / 50, tf.exp(code[:, 2:] / 5) / 6
    boxes = tf.concat([centres - sizes, centres + sizes], 1)
    kept = tf.image.non_max_suppression(boxes, scores, 100, 0.3, 0.5)
    return {"boxes": tf.gather(boxes, kept, name="boxes"), "scores": tf.gather(scores, kept, name="scores")}


def test_a_frozen_ssd_matches_tensorflow_and_is_all_native(tf, tmp_path):
    with tf.Graph().as_default() as graph:
        found = detector(tf, tf.compat.v1.placeholder(tf.float32, [1, 32, 32, 3], "image"))
    (tmp_path / "ssd.pb").write_bytes(graph.as_graph_def().SerializeToString())
    engine = halfstep.build(tmp_path / "ssd.pb", outputs="boxes,scores:0", no_fallback=True)
    outputs = engine.run({"image:0": IMAGE})
    expected = tf.compat.v1.Session(graph=graph).run(found, {"image:0": IMAGE})
    assert 5 < len(expected["scores"]) < 100
    for name, value in expected.items():
        np.testing.assert_allclose(outputs[f"{name}:0"], value, atol=1e-5)
    layers = halfstep.inspect(engine).layers
    convolutions = [node.name for node in graph.get_operations() if "Conv2" in node.type]
    native = [layer for layer in layers if layer.backend == "cpu" and layer.kind in ("convolution", "depthwise")]
    assert len(native) == len(convolutions) == 9


def test_a_saved_model(tf, tmp_path):
    module = tf.Module()
    module.gain = tf.Variable(0.5)
    serve = tf.function(lambda image: detector(tf, image * module.gain), autograph=False)
    signature = serve.get_concrete_function(tf.TensorSpec([1, 32, 32, 3], name="image"))
    tf.saved_model.save(module, tmp_path, signature)
    outputs = halfstep.load(tmp_path, outputs="scores").run({"image": IMAGE})
    assert list(outputs) == ["scores"]
    np.testing.assert_allclose(outputs["scores"], serve(IMAGE)["scores"], atol=1e-5)


def test_an_operator_that_tf2onnx_lacks_is_named(tf, tmp_path):
    with tf.Graph().as_default() as graph:
        tf.math.digamma(tf.compat.v1.placeholder(tf.float32, [2], "x"), name="odd")
    (tmp_path / "odd.pb").write_bytes(graph.as_graph_def().SerializeToString())
    with pytest.raises(halfstep.ModelError, match=r"'odd' \(Digamma\)"):
        halfstep.load(tmp_path / "odd.pb")


@pytest.mark.parametrize(
    ("op", "outputs", "problem"),
    [
        ("Relu", None, r"pip install '\.\[tensorflow\]'"),
        ("Relu", "z", "'z', which"),
        ("VariableV2", None, "is not frozen"),
        ("WriteFile", None, r"'y' \(WriteFile\) is not supported"),
    ],
)
def test_what_is_told_without_tensorflow(tmp_path, monkeypatch, op, outputs, problem):
    monkeypatch.setattr("halfstep.frontend.tensorflow.find_spec", lambda name: None)
    nodes = message((1, "x"), (2, "Placeholder")), message((1, "y"), (2, op), (3, "x"))
    (tmp_path / "graph.pb").write_bytes(message(*((1, node) for node in nodes)))
    with pytest.raises(halfstep.HalfstepError, match=problem):
        halfstep.load(tmp_path / "graph.pb", outputs=outputs)
