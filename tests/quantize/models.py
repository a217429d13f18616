"""Small models in ONNX's text form, and ways to narrow and score them."""

import numpy as np
import onnx
from onnx import numpy_helper, parser

from halfstep.ir.onnx.proto import to_proto
from halfstep.ops.onnxruntime.session import Session
from halfstep.passes.load import load_model
from halfstep.quantize.apply import apply_plan
from halfstep.quantize.calibration.calibrate import calibrate
from halfstep.quantize.planning.planner import make_plan


def parse(text, **constants):
    """A constant given as a shape gets seeded weights. Each node is named `to_` and its first output."""
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]> model {text}')
    random = np.random.default_rng(0)
    for name, value in constants.items():
        if isinstance(value, tuple):
            value = (random.standard_normal(value) / np.sqrt(np.prod(value[1:]) if value[1:] else 10)).astype("f")
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    for node in model.graph.node:
        node.name = f"to_{node.output[0]}"
    return load_model(model)


def feed_for(graph, samples=32, seed=1):
    random = np.random.default_rng(seed)
    return {spec.name: random.standard_normal((samples, *spec.shape[1:])).astype(spec.dtype) for spec in graph.inputs}


def narrow(graph, precision="int8", feed=None, **options):
    plan = make_plan(graph, precision, calibrate(graph, [feed or feed_for(graph)]), **options)
    return plan, apply_plan(graph, plan)


def run(graph, feed):
    """As the oracle runs it, after checking that the graph is valid and that the optimiser accepts it too."""
    onnx.checker.check_model(to_proto(graph), full_check=True)
    Session(graph, threads=1).run(feed)
    return Session(graph, threads=1, optimize=False).run(feed)


def worst_channel_error(actual, expected, axis=1):
    def rms(values):
        by_channel = np.moveaxis(values.astype(np.float64), axis, 0).reshape(values.shape[axis], -1)
        return np.sqrt(np.mean(by_channel**2, axis=1))

    return np.max([(rms(actual[name] - want) / np.maximum(rms(want), 1e-6)).max() for name, want in expected.items()])


def error_of(graph, explicit, feed=None, axis=1):
    feed = feed or feed_for(graph)
    return worst_channel_error(run(explicit, feed), run(graph, feed), axis)


def rounded_tensors(explicit):
    """The tensors that an inserted node narrows."""
    narrowing = [
        node
        for node in explicit.nodes
        if node.op == "QuantizeLinear" or (node.op == "Cast" and node.attributes["to"] != onnx.TensorProto.FLOAT)
    ]
    return {node.inputs[0] for node in narrowing if not node.user_names}


def residual_cnn():
    return parse(
        """(float[N,3,12,12] x) => (float[N,5] y) {
            a = Conv<pads=[1,1,1,1]>(x, w1, b1)
            stem = Relu(a)
            pooled = MaxPool<kernel_shape=[2,2], strides=[2,2]>(stem)
            b = Conv<pads=[1,1,1,1]>(pooled, w2)
            inner = Relu(b)
            c = Conv(inner, w3)
            d = Add(c, pooled)
            block = Relu(d)
            mean = GlobalAveragePool(block)
            flat = Flatten(mean)
            y = Gemm<transB=1>(flat, w4, b4)
        }""",
        w1=(8, 3, 3, 3),
        b1=(8,),
        w2=(8, 8, 3, 3),
        w3=(8, 8, 1, 1),
        w4=(5, 8),
        b4=np.full(5, 4, "f"),
    )


def transformer(gamma=None):
    return parse(
        """(float[N,6,32] x, float[N,1,6] mask) => (float[N,6,32] y) {
            normed = LayerNormalization(x, gamma, beta)
            q = MatMul(normed, wq)
            k = MatMul(normed, wk)
            v = MatMul(normed, wv)
            kt = Transpose<perm=[0,2,1]>(k)
            scores = MatMul(q, kt)
            scaled = Mul(scores, small)
            masked = Add(scaled, mask)
            shares = Softmax(masked)
            context = MatMul(shares, v)
            projected = MatMul(context, wo)
            stream = Add(projected, x)
            normed2 = LayerNormalization(stream, ones, beta)
            up = MatMul(normed2, w1)
            hidden = Gelu(up)
            down = MatMul(hidden, w2)
            y = Add(down, stream)
        }""",
        gamma=np.ones(32, "f") if gamma is None else gamma,
        ones=np.ones(32, "f"),
        beta=(32,),
        small=np.float32(0.125),
        w1=(32, 48),
        w2=(48, 32),
        **{
            name: (np.random.default_rng(seed).standard_normal((32, 32)) / 6).astype("f")
            / (1 if gamma is None or name == "wo" else gamma[:, None])
            for seed, name in enumerate(("wq", "wk", "wv", "wo"))
        },
    )
