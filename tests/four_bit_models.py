"""Small models whose layers read correlated inputs, as those of real ones do."""

import numpy as np

from tests.models import Net

WIDTH, VOCABULARY = 64, 1000


def correlated(random, rows, width=WIDTH):
    mixing = np.random.default_rng(7).standard_normal((width, width)) * 0.88 ** np.arange(width)[:, None]
    return (random.standard_normal((rows, width)) @ mixing / 2).astype(np.float32)


def language_model(seed=0, last_only=False, input_name="input_ids"):
    """Its head is a transposed copy of its table. The small layer `loud` gives most of what the head reads."""
    net = Net(seed=seed)
    table = correlated(net.random, VOCABULARY)
    stream = net.Gather(table, net.input(input_name, ["batch", "length"], np.int64), name="embed")
    for block in range(2):
        normal = net.LayerNormalization(stream, np.ones(WIDTH, np.float32))
        up = net.Gelu(net.MatMul(normal, net.weight(WIDTH, 256), name=f"up{block}"))
        stream = net.Add(net.MatMul(up, net.weight(256, WIDTH), name=f"down{block}"), stream)
    spiky = net.random.standard_normal((WIDTH, WIDTH), np.float32) / 8
    quiet = np.where(np.arange(WIDTH) % 16, 1, 0.1).astype(np.float32)
    loud = net.MatMul(net.Mul(stream, quiet), spiky / quiet[:, None], name="loud")
    normal = net.LayerNormalization(loud, np.full(WIDTH, 0.2, np.float32))
    normal = net.Slice(normal, [-1], [2**31], [1]) if last_only else normal
    return net.model(net.MatMul(normal, np.ascontiguousarray(table.T), name="head", outputs=["y"]))


def texts(count, length=128, seed=1):
    return {"input_ids": np.random.default_rng(seed).integers(0, VOCABULARY, (count, length))}


def perceptron():
    """Each kind of linear node, and a head that is too small for blocks."""
    net = Net()
    x = net.input("x", ["batch", WIDTH])
    first = net.Relu(net.Gemm(x, net.weight(128, WIDTH), net.weight(128), transB=1, alpha=0.5, name="first"))
    second = net.Gemm(first, net.weight(128, WIDTH), net.weight(WIDTH), beta=2.0, name="second")
    third = net.MatMul(net.Add(second, x), net.weight(WIDTH, WIDTH), name="third")
    return net.model(net.MatMul(third, net.weight(WIDTH, 20), name="small", outputs=["y"]))


def rows(count, seed=1):
    return {"x": correlated(np.random.default_rng(seed), count)}
