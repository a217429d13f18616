"""Sequence taggers with random weights: an embedding, one bidirectional recurrent layer and a linear head."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

GATES = {"lstm": 4, "gru": 3}
WORDS, TAGS, STEPS = 5000, 17, 50


def tagger(name, hidden=256, features=128):
    """With the nodes that PyTorch's exporter writes for `batch_first=True`."""
    rng, width = np.random.default_rng(0), GATES[name] * hidden

    def uniform(*shape):
        return (rng.uniform(-1, 1, shape) / np.sqrt(hidden)).astype(np.float32)

    constants = {
        "table": rng.standard_normal((WORDS, features), np.float32),
        "w": uniform(2, width, features),
        "r": uniform(2, width, hidden),
        "b": uniform(2, 2 * width),
        "joined_shape": np.int64([0, 0, -1]),
        "head": uniform(2 * hidden, TAGS),
        "head_bias": uniform(TAGS),
    }
    settings = {"hidden_size": hidden, "direction": "bidirectional"}
    settings |= {"linear_before_reset": 1} if name == "gru" else {}
    nodes = [
        helper.make_node("Gather", ["table", "tokens"], ["embedded"]),
        helper.make_node("Transpose", ["embedded"], ["by_step"], perm=[1, 0, 2]),
        helper.make_node(name.upper(), ["by_step", "w", "r", "b"], ["states"], **settings),
        helper.make_node("Transpose", ["states"], ["by_sample"], perm=[0, 2, 1, 3]),
        helper.make_node("Reshape", ["by_sample", "joined_shape"], ["joined"]),
        helper.make_node("Transpose", ["joined"], ["batch_first"], perm=[1, 0, 2]),
        helper.make_node("MatMul", ["batch_first", "head"], ["scores"]),
        helper.make_node("Add", ["scores", "head_bias"], ["logits"]),
    ]
    graph = helper.make_graph(
        nodes,
        name,
        [helper.make_tensor_value_info("tokens", TensorProto.INT64, ["batch", "steps"])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", "steps", TAGS])],
        [numpy_helper.from_array(value, key) for key, value in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
