"""Models with free dimensions, for each kind of kernel. Each gives the sizes to run it at. The first is the hint."""

from functools import partial

import numpy as np

from halfstep.ir.nibbles import UINT4
from halfstep.layers.tensor import F16, F32, I8, I64
from tests.backends.cases import Case, in_blocks
from tests.backends.cuda.cases import cached_heads, decoder_block, dense_weights, mixed_blocks

_SAME = {"pads": [1, 1, 1, 1]}
_IMAGES = [{"n": n, "h": h, "w": w} for n, h, w in [(2, 6, 5), (1, 1, 1), (3, 9, 12), (1, 2, 7)]]


class FreeCase(Case):
    def free(self, *shape, dtype=F32, zero=0):
        name = self.input(f"input_{len(self.inputs)}", shape, dtype)
        if dtype != I8:
            return name if dtype == I64 else self.widened(name, dtype)
        self.exact = True
        return self.DequantizeLinear(name, 0.02, np.int8(zero))

    def feed(self, **sizes):
        feed = super().feed(**sizes)
        return feed | {name: self.extreme(array.shape, I8) for name, array in feed.items() if array.dtype == I8}


def pairs(first, second, *sizes):
    return [{first: a, second: b} for a, b in sizes]


def linear(c, dtype):
    y = c.Add(c.MatMul(c.free("n", "s", 272, dtype=dtype, zero=3), c.weights((272, 128), dtype, 1)), c.weight(128))
    c.keep(c.narrowed(c.Add(y, c.free("n", "s", 128, dtype=dtype)), dtype))
    return pairs("n", "s", (2, 9), (1, 1), (3, 91), (1, 70), (5, 1))


def products(c):
    c.keep(c.MatMul(c.free("n", "m", "k"), c.free("n", "k", "l")))
    return [dict(zip("nmkl", sizes, strict=True)) for sizes in [(2, 5, 7, 3), (1, 1, 1, 1), (3, 70, 40, 33)]]


def convolutions(c, dtype):
    x = c.free("n", 16, "h", "w", dtype=dtype, zero=-7)
    for kernel, attributes in [(3, _SAME), (3, {"auto_pad": "SAME_UPPER", "strides": [2, 2]}), (1, {})]:
        c.keep(c.narrowed(c.Conv(x, c.weights((32, 16, kernel, kernel), dtype), c.weight(32), **attributes), dtype))
    return _IMAGES


def stem(c, dtype):
    x = c.free("n", 3, "h", "w", dtype=dtype, zero=4)
    for attributes in ({"pads": [2] * 4}, {"auto_pad": "SAME_LOWER"}):
        c.keep(c.narrowed(c.Conv(x, c.weights((16, 3, 5, 5), dtype), strides=[2, 2], **attributes), dtype))
    return _IMAGES


def windows(c, dtype):
    x = c.free("n", 16, "h", "w", dtype=dtype, zero=7)
    depthwise = c.Conv(x, c.weights((16, 1, 3, 3), dtype), group=16, **_SAME)
    pools = (c.node(op, x, kernel_shape=[3, 3], strides=[2, 1], **_SAME) for op in ("MaxPool", "AveragePool"))
    c.keep(*(c.narrowed(y, dtype, 7) for y in (depthwise, *pools)))
    return _IMAGES


def attention(c, dtype):
    q, k, v = (c.free("n", 2, length, 16, dtype=dtype) for length in "qkk")
    scores = c.Add(c.Mul(c.MatMul(q, c.Transpose(k, perm=[0, 1, 3, 2])), 0.25), c.free("n", 1, 1, "k"))
    c.keep(c.narrowed(c.MatMul(c.Softmax(scores), v), dtype))
    sizes = [(2, 40, 36), (1, 1, 1), (1, 17, 64), (1, 1, 150), (1, 70, 65), (2, 33, 129)]
    return [dict(zip("nqk", point, strict=True)) for point in sizes]


def masked_attention(c):
    q, k, v = (c.free("n", 2, "s", 16, dtype=F16) for _ in range(3))
    scores = c.Add(c.MatMul(q, c.Transpose(k, perm=[0, 1, 3, 2])), c.free("n", 1, "s", "s"))
    c.keep(c.to(c.MatMul(c.Softmax(scores), v), F16))
    return pairs("n", "s", (2, 72), (1, 1), (1, 136), (1, 73), (1, 130))


def cache(c):
    """A decoder's keys, of which there are none at first."""
    new = c.free("n", 2, "s", 16)
    keys = c.Concat(c.free("n", 2, "past", 16), new, axis=2)
    c.keep(keys, c.MatMul(c.Softmax(c.MatMul(new, c.Transpose(keys, perm=[0, 1, 3, 2]))), keys))
    return [{"n": n, "s": s, "past": past} for n, s, past in [(2, 3, 5), (1, 7, 0), (1, 1, 7), (1, 1, 0), (3, 1, 40)]]


def grouped_cache(c):
    q, k, v = (c.free("n", 1, *sizes, 16, dtype=F16) for sizes in [(3, "q"), (1, "k"), (1, "k")])
    cached_heads(c, q, k, v, c.free("n", 1, 1, "q", "k"), F16)
    sizes = [(1, 2, 40), (1, 1, 1), (1, 1, 257), (2, 5, 330), (3, 1, 270), (1, 6, 260)]
    return [dict(zip("nqk", point, strict=True)) for point in sizes]


def blocks(c, dtype):
    table = in_blocks(c, 70, 72, 32, UINT4, zero=True, scale=F16)
    c.keep(
        c.Gather(table, c.free("n", "s", dtype=I64)), c.MatMul(c.free("n", "s", 72, dtype=dtype), c.Transpose(table))
    )
    return pairs("n", "s", (2, 5), (1, 1), (1, 3), (1, 17), (1, 70), (3, 130 if dtype == F16 else 1))


def decoder(c, weights):
    decoder_block(c, c.free("n", "s", 200, dtype=F16), weights(c))
    return pairs("n", "s", (2, 3), (1, 1), (2, 1))


def scaled_rows(c):
    """For a single row, the small layers share a launch, in which the row's scale is one number."""
    x, scale = c.free("n", 24), c.free("n", 1)
    c.keep(c.MatMul(c.Concat(c.Mul(x, scale), c.Exp(x), c.Sigmoid(scale), axis=1), c.weight(49, 5)))
    return [{"n": rows} for rows in (2, 1)]


def norms(c):
    c.keep(c.to(c.LayerNormalization(c.free("n", "s", 384, dtype=F16), c.weight(384), c.weight(384)), F16))
    return pairs("n", "s", (2, 3), (1, 1), (3, 17))


def free_rows(c):
    x = c.free("n", "s")
    c.keep(c.Softmax(x), c.Sub(x, c.ReduceMean(x, [-1])), c.ReduceMax(x, [-1]))
    return pairs("n", "s", (3, 20), (1, 1), (2, 4097), (9, 64), (2, 65), (1, 1000), (1, 1025))


def reductions(c):
    x = c.free("n", "s", 8)
    c.keep(c.ReduceMean(x, [1]), c.ReduceMax(x, [0, 1]), c.ReduceSum(c.Abs(x), [0, 2]))
    return pairs("n", "s", (2, 5), (1, 1), (1, 8500), (7, 3))


def moves(c):
    x, c.exact = c.free("n", "h", "w"), True
    c.keep(c.Transpose(x, perm=[0, 2, 1]), c.Add(x, c.free("h", 1)), c.Neg(c.Slice(x, [-1], [-99], [2], [-2])))
    c.keep(c.Pad(x, [0, 1, 2, 0, 2, 1], 0.5), c.Concat(x, c.Abs(x), axis=1))
    return _IMAGES


def transposed_bytes(c):
    """The bytes pass between threads in shared memory."""
    x, c.exact = c.Transpose(c.free("n", "h", "w"), perm=[0, 2, 1]), True
    y = c.DequantizeLinear(c.QuantizeLinear(x, 0.1, np.int8(0)), 0.1, np.int8(0))
    c.keep(c.Mul(y, y))
    return _IMAGES


def positions(c):
    """Tables, and views of constants."""
    ids, c.exact = c.free("n", "s", dtype=I64), True
    length = c.Shape(ids, start=1)
    places = c.Range(0, c.Squeeze(length), 1)
    rows = c.Add(c.Gather(c.weight(4, 16), ids), c.Gather(c.weight(50, 16), places))
    c.keep(c.Mul(c.Add(rows, c.Slice(c.weight(50, 16), [0], length)), c.to(length, F32)), c.Add(ids, length))
    c.keep(c.Add(c.to(ids, F32), c.Slice(c.weight(51), length, c.Add(length, 1))))
    return pairs("n", "s", (2, 5), (1, 1), (3, 50), (2, 5))


def gathers(c):
    c.exact = True
    c.keep(c.Gather(c.free("n", "s", "w"), c.Neg(c.Min(c.free("k", dtype=I64), 1)), axis=1))
    return [dict(zip("nswk", sizes, strict=True)) for sizes in [(2, 5, 3, 4), (1, 1, 1, 1), (3, 9, 40, 17)]]


def resizes(c):
    x = c.free("n", 8, "h", "w")
    c.keep(*(c.Resize(x, None, [1.0, 1.0, 2.0, 1.5], mode=mode) for mode in ("nearest", "linear")))
    return _IMAGES


def grid_samples(c):
    x, grid = c.free("n", 4, "h", "w"), c.free("n", "w", 3, 2)
    c.keep(c.GridSample(x, grid), c.GridSample(x, grid, padding_mode="border", align_corners=1))
    return _IMAGES


def deformable(c):
    inputs = c.free("n", 26, 3, 8), [[4, 5], [2, 3]], [0, 20], c.free("n", "q", 3, 2, 2, 2), c.free("n", "q", 3, 2, 2)
    c.keep(c.MultiscaleDeformableAttnPlugin_TRT(*inputs, domain="trt"))
    return pairs("n", "q", (2, 7), (1, 1), (3, 20))


def top_k(c):
    c.exact = True
    c.keep(*c.node("TopK", c.free("n", "s"), [1], outputs=2), *c.node("TopK", c.free("n", 9), [4], outputs=2))
    return pairs("n", "s", (2, 7), (1, 1), (2, 300), (3, 33))


def _typed(build, *dtypes):
    return {f"{build.__name__}-{dtype}": lambda c, dtype=dtype: build(c, dtype) for dtype in dtypes}


_UNTYPED = products, cache, norms, free_rows, reductions, moves, positions, gathers, resizes, grid_samples, deformable
FREE_CASES = {build.__name__: build for build in (*_UNTYPED, masked_attention, transposed_bytes, top_k)}
FREE_CASES |= {f"decoder-{each.__name__}": partial(decoder, weights=each) for each in (dense_weights, mixed_blocks)}
FREE_CASES |= {"grouped_cache": grouped_cache, "scaled_rows": scaled_rows} | _typed(blocks, F32, F16)
FREE_CASES |= _typed(linear, F32, F16, I8) | _typed(attention, F32, F16)
FREE_CASES |= _typed(convolutions, F16, I8) | _typed(stem, F16, I8) | _typed(windows, F32, I8)
