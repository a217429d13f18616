"""Cases for what only the CUDA kernels have: aligned blocks, every tiling, and layers that are taken in pieces."""

from functools import cache, partial

import numpy as np

from halfstep.ir.nibbles import INT4, UINT4
from halfstep.layers.tensor import BF16, F8, F16, F32, I8, U8
from tests.backends import cases

_SAME = {"pads": [1, 1, 1, 1]}
_VECTORS = (2, 32, 12, 12)  # Enough for each thread to load whole vectors.


def residual_bytes(c, x, outputs, kernel, zero, **attributes):
    """As a ResNet's layers are, with the zero points that have their own instructions."""
    y = c.Conv(c.activation(x, I8, -128), c.weights((outputs, x[1], *kernel), I8), c.weight(outputs), **attributes)
    c.keep(c.narrowed(c.Relu(c.Add(y, c.activation((x[0], outputs, *x[2:]), I8, 9))), I8, zero))


def joined_bytes(c):
    """A narrow convolution that writes into half of each pixel of a concatenation, as YOLOv5's do."""
    x = c.activation((2, 16, 21, 28), I8, 3)
    halves = (c.narrowed(c.Conv(x, c.weights((16, 16, 3, 3), I8), c.weight(16), **_SAME), I8) for _ in range(2))
    joined = c.narrowed(c.Concat(*(c.DequantizeLinear(each, 0.02, I8.type(0)) for each in halves), axis=1), I8)
    c.keep(c.narrowed(c.Conv(c.DequantizeLinear(joined, 0.02, I8.type(0)), c.weights((16, 32, 1, 1), I8)), I8))


def depthwise(c, x, **options):
    cases.convolution(c, x, x[1], group=x[1], **options)


def shared_weights(c, channels, kernel, *ways):
    """Each way is a stride and a number of groups. The weights are packed differently for each, to the same size."""
    weights = c.weights((8, channels, *kernel), I8)
    for stride, groups in ways:
        x = c.activation((1, channels * groups, 9, 8), I8, 3)
        c.keep(c.narrowed(c.Conv(x, weights, strides=[stride] * 2, group=groups), I8))


def silu_bytes(c):
    y = c.Conv(c.activation((2, 32, 9, 8), I8, 3), c.weights((32, 32, 1, 1), I8), c.weight(32))
    c.keep(c.narrowed(c.Mul(y, c.Sigmoid(y)), I8, -100), c.narrowed(c.HardSwish(y), I8, 11))
    c.exact = False


def quantising_near_ties(c):
    """Each value is within two last bits of a tie, where a division that rounds wrongly gives another byte."""
    c.exact = True
    scales = np.append(c.random.uniform(0.001, 3, 11).astype(F32), np.nextafter(np.float32(2**-11), np.float32(0)))
    for scale, zero in zip(scales, (0, -128, 7) * 4, strict=True):
        ties = (np.arange(-256, 256, dtype=F32) + 0.5) * scale
        near = (ties.view(np.int32)[:, None] + np.arange(-2, 2, dtype=np.int32)).view(F32).ravel()
        near[:3] = np.nan, np.inf, -np.inf
        c.keep(c.QuantizeLinear(c.array(near), scale, np.int8(zero)))


def image_stem(c, dtype):
    """The conversion of the input is taken into the stem's copy."""
    x = c.narrowed(c.floats(2, 3, 11, 14), dtype, 4)
    x = c.DequantizeLinear(x, 0.02, dtype.type(4)) if dtype == I8 else c.to(x, F32)
    c.exact = dtype == I8
    c.keep(c.narrowed(c.Conv(x, c.weights((16, 3, 7, 7), dtype), strides=[2, 2], pads=[3] * 4), dtype, -128))


def heads(c, dtype, tokens, depth):
    q, k, v = (c.floats(1, 2, tokens, depth, dtype=dtype) for _ in range(3))
    scores = c.Mul(c.MatMul(q, c.Transpose(k, perm=[0, 1, 3, 2])), depth**-0.5)
    c.keep(c.narrowed(c.MatMul(c.Softmax(scores), v), dtype))


def blocked(c, x, columns, block, levels, dtype=F16, **options):
    cases.blocked_linear(c, x, columns, block, levels, rounds=False, dtype=dtype, **options)


def scales_beyond_fp16(c):
    """The input is FP16, which holds neither the first weights nor the second."""
    x = c.floats(2, 64, dtype=F16)
    for scale in (np.float16(30000), np.float32(1e-9)):
        levels, scales = c.random.integers(-8, 8, (64, 20)).astype(INT4), np.full((2, 20), scale)
        w = c.DequantizeLinear(levels, c.widened(c.constant(scales), scale.dtype), axis=0, block_size=32)
        c.keep(c.MatMul(x, w))


def decoder_block(c, x, weights, is_interleaved=False, dtype=F16):
    """A norm, projections, a rotary embedding and a gated MLP. `weights` is given a layer's depth and columns."""

    def stored(y):
        return c.widened(c.narrowed(y, dtype), dtype)

    def normalised(y):
        return stored(c.RMSNormalization(y, c.weight(200)))

    row = normalised(x)
    products = (c.MatMul(row, weights(200, columns)) for columns in (72, 24, 20))
    products = products if is_interleaved else iter([*products])
    for heads in (3, 1):
        y = c.Transpose(c.Reshape(stored(next(products)), [0, 0, heads, 24]), perm=[0, 2, 1, 3])
        turned = c.Concat(c.Neg(c.Slice(y, [12], [24], [3])), c.Slice(y, [0], [12], [3]), axis=3)
        c.keep(c.narrowed(c.Add(c.Mul(y, c.weight(24)), c.Mul(turned, c.weight(24))), dtype))
    x = c.Add(x, c.MatMul(stored(next(products)), weights(20, 200)))
    row = normalised(x)
    gate = c.MatMul(row, weights(200, 40))
    gated = c.Mul(stored(c.Mul(gate, c.Sigmoid(gate))), c.MatMul(row, weights(200, 40)))
    c.keep(c.narrowed(c.Add(x, c.MatMul(stored(gated), weights(40, 200))), dtype))


def dense_weights(c, dtype=F16):
    return lambda depth, columns: c.weights((depth, columns), dtype, 1)


def mixed_blocks(c):
    """The narrowest layer has 8 bits, and the others 4."""

    def weights(depth, columns):
        levels = I8 if columns == 20 else UINT4
        return c.Transpose(cases.in_blocks(c, columns, depth, 32, levels, zero=levels != I8, scale=F16))

    return weights


def cached_heads(c, q, k, v, mask, dtype):
    """The queries are [batch, heads, group, tokens, depth]."""
    scores = c.Add(c.Mul(c.MatMul(q, c.Transpose(k, perm=[0, 1, 2, 4, 3])), 0.25), mask)
    c.keep(c.narrowed(c.MatMul(c.Softmax(scores), v), dtype))


def long_cache(c, dtype, group, tokens, keys, values=16):
    """The mask hides the first 200 keys, and so all that some programs take."""
    k, v = (c.floats(1, 2, 1, keys, width, dtype=dtype) for width in (16, values))
    k = c.Expand(k, [1, 2, group, keys, 16])
    mask = np.where(np.arange(keys) < 200, -np.inf, c.random.standard_normal((group, tokens, keys))).astype(F32)
    cached_heads(c, c.floats(1, 2, group, tokens, 16, dtype=dtype), k, v, c.array(mask), dtype)


def rows_of_patches(c):
    """A norm that gathers each row from four pixels, and stores it as floats and as bytes."""
    patches = c.Transpose(c.array(c.random.standard_normal((2, 2, 2, 2, 2, 96)).astype(F16)), perm=[0, 1, 3, 4, 2, 5])
    y = c.LayerNormalization(c.widened(c.Reshape(patches, [2, 2, 2, 384]), F16), c.weight(384), c.weight(384))
    c.keep(c.narrowed(y, F16), c.narrowed(y, I8))


def long_rows(c):
    x = c.floats(2, 8200)
    c.keep(c.Softmax(x), c.LayerNormalization(x, c.weight(8200)), c.ReduceMax(x, [-1]))


def long_reductions(c):
    c.keep(c.ReduceSum(c.floats(1100, 70), [0]), c.ReduceMax(c.floats(2, 260, 270), [1, 2]))


def gelu(c):
    c.keep(c.to(c.Gelu(c.MatMul(c.floats(40, 32, dtype=F16), c.weights((32, 48), F16, 1))), F16))


def in_fp8(c, x, scale=2.0**-5):
    return c.DequantizeLinear(c.QuantizeLinear(x, scale, np.zeros((), F8)), scale, np.zeros((), F8))


def fp8_weights(c, shape, axis):
    values = (c.random.standard_normal(shape) * 60).astype(F8)
    return c.DequantizeLinear(values, c.random.uniform(1e-3, 2e-3, shape[axis]).astype(F32), axis=axis)


def linear_fp8(c, rows=20, depth=160, columns=272):
    y = c.MatMul(in_fp8(c, c.floats(2, rows, depth, dtype=F16)), fp8_weights(c, (depth, columns), 1))
    c.keep(c.to(c.Add(y, c.weight(columns)), F16))


def convolution_fp8(c):
    y = c.Conv(in_fp8(c, c.floats(1, 32, 7, 6, dtype=F16)), fp8_weights(c, (24, 32, 3, 3), 0), c.weight(24), **_SAME)
    c.keep(c.to(c.Relu(y), F16))


def rounding_to_fp8(c):
    """Every FP16 value, which takes in all of FP8's ties and both of its ends."""
    c.exact = True
    c.keep(in_fp8(c, c.array(np.arange(1 << 16, dtype=np.uint16).view(F16).astype(F32)[::4].copy()), 2.0))


def siblings(c, dtype):
    """As queries, keys and values are: one has no bias, and two have a factor."""
    x = c.activation((2, 9, 48), dtype)
    c.exact = False
    q, k, v = (c.MatMul(x, c.weights((48, width), dtype, 1)) for width in (32, 32, 16))
    q, k, v = c.Mul(c.Add(q, c.weight(32)), 0.3), c.Mul(k, 0.3), c.Add(v, c.weight(16))
    c.keep(c.Softmax(q), c.Softmax(k), c.Softmax(v))


def static_siblings(c):
    """Their float results have the CPU's bits, however many constants follow the product."""
    x = c.activation((9, 32), I8)
    products = (c.Mul(c.MatMul(x, c.weights((32, 16), I8, 1)), c.weight(16)) for _ in range(2))
    c.keep(c.Concat(*(c.Mul(c.Add(each, c.weight(16)), 0.3) for each in products), axis=0))


def rows_in_pieces(c):
    x = c.floats(23, 384, dtype=F16)
    c.keep(c.LayerNormalization(x, c.weight(384), c.weight(384)), c.ReduceMin(x, [-1]))


def top_k(c):
    c.exact = True
    tied = np.rint(c.random.standard_normal((2, 300)) * 9).astype(F32)
    tied[0, :6] = np.nan, np.inf, -np.inf, -0.0, np.nan, 0.0
    c.keep(*c.node("TopK", c.array(tied), [170], outputs=2))
    c.keep(*c.node("TopK", c.floats(2, 5, 3, dtype=F16), [2], axis=1, largest=0, outputs=2))
    c.keep(*c.node("TopK", c.array(tied[:, :33].copy()), [33], largest=0, sorted=0, outputs=2))
    c.keep(*c.node("TopK", c.floats(3, 1), [1], outputs=2))


_BUILDERS = {
    "tiles-pointwise-int8": partial(residual_bytes, x=(2, 144, 14, 10), outputs=272, kernel=(1, 1), zero=-128),
    "tiles-3x3-int8": partial(residual_bytes, x=(2, 128, 10, 7), outputs=80, kernel=(3, 3), zero=0, **_SAME),
    "tiles-thin-3x3-int8": partial(residual_bytes, x=(1, 24, 9, 8), outputs=16, kernel=(3, 3), zero=7, **_SAME),
    "tiles-3x3-fp16": partial(cases.convolution, x=(2, 32, 9, 8), outputs=72, kernel=(3, 3), dtype=F16, **_SAME),
    "tiles-linear-fp16": partial(cases.linear, x=(2, 135, 72), columns=264, dtype=F16),
    "tiles-wide-fp16": partial(cases.linear, x=(140, 1544), columns=512, dtype=F16),
    "tiles-wide-int8": partial(cases.linear, x=(140, 1552), columns=512, dtype=I8, zero=3),
    "tiles-linear-bf16": partial(cases.linear, x=(140, 136), columns=72, dtype=BF16),
    "tiles-linear-fp32": partial(cases.linear, x=(140, 40), columns=72),
    "tiles-small-int8": partial(cases.linear, x=(40, 1056), columns=48, dtype=I8, zero=3),
    "vectors-max-pool-int8": partial(cases.pooling, op="MaxPool", x=_VECTORS, dtype=I8, kernel_shape=[3, 3], **_SAME),
    "vectors-max-pool-fp16": partial(cases.pooling, op="MaxPool", x=_VECTORS, dtype=F16, kernel_shape=[3, 3], **_SAME),
    "vectors-average-uint8": partial(
        cases.pooling, op="AveragePool", x=_VECTORS, dtype=U8, kernel_shape=[2, 2], **_SAME
    ),
    "vectors-depthwise-int8": partial(
        cases.convolution, x=_VECTORS, outputs=32, kernel=(3, 3), dtype=I8, zero=-128, group=32, **_SAME
    ),
    "vectors-resize-int8": partial(cases.resize, x=(2, 32, 5, 6), size=[12, 12], mode="nearest", dtype=I8),
    "strips-7x7-fp16": partial(depthwise, x=(2, 12, 9, 15), kernel=(7, 7), dtype=F16, pads=[3] * 4),
    "strips-7x7-int8": partial(depthwise, x=(2, 12, 7, 7), kernel=(7, 7), dtype=I8, zero=-3, pads=[3] * 4),
    "strips-strided-int8": partial(
        depthwise, x=(1, 8, 11, 18), kernel=(5, 3), dtype=I8, strides=[2, 3], pads=[1, 0, 2, 1]
    ),
    "strips-dilated-int8": partial(
        depthwise, x=(1, 4, 12, 9), kernel=(3, 3), dtype=I8, zero=90, dilations=[3, 2], **_SAME
    ),
    "strips-1d-int8": partial(depthwise, x=(2, 20, 37), kernel=(15,), dtype=I8, zero=-128, pads=[7, 7]),
    "strips-residual-bf16": partial(depthwise, x=(2, 6, 5, 11), kernel=(3, 3), dtype=BF16, residual=True, **_SAME),
    "groups-merged-int8": partial(
        cases.convolution, x=(2, 48, 6, 7), outputs=72, kernel=(3, 3), dtype=I8, zero=5, group=12, **_SAME
    ),
    "groups-merged-fp16": partial(
        cases.convolution, x=(2, 64, 6, 7), outputs=32, kernel=(3, 3), dtype=F16, group=8, **_SAME
    ),
    "widened-3x3-int8": partial(residual_bytes, x=(2, 16, 21, 28), outputs=16, kernel=(3, 3), zero=5, **_SAME),
    "widened-strided-int8": partial(
        cases.convolution,
        x=(2, 24, 41, 27),
        outputs=24,
        kernel=(3, 5),
        dtype=I8,
        zero=-7,
        strides=[2, 2],
        pads=[1, 2, 1, 2],
    ),
    "widened-joined-int8": joined_bytes,
    "widened-stem-int8": partial(
        cases.convolution, x=(2, 3, 50, 48), outputs=16, kernel=(6, 6), dtype=I8, zero=4, strides=[2, 2], pads=[2] * 4
    ),
    "held-int8": partial(residual_bytes, x=(2, 48, 20, 15), outputs=208, kernel=(1, 1), zero=3),
    "held-fp16": partial(cases.linear, x=(2, 280, 24), columns=136, dtype=F16),
    "shared-stem-int8": lambda c: shared_weights(c, 3, (4, 4), (1, 1), (2, 1)),
    "shared-groups-int8": lambda c: shared_weights(c, 2, (1, 1), (1, 2), (1, 4)),
    "quantising-near-ties": quantising_near_ties,
    "silu-int8": silu_bytes,
    "stem-int8": partial(image_stem, dtype=I8),
    "stem-fp16": partial(image_stem, dtype=F16),
    "heads-fp16": partial(heads, dtype=F16, tokens=197, depth=64),
    "heads-deep-fp32": partial(heads, dtype=F32, tokens=20, depth=136),
    "matvec-fp16": partial(cases.linear, x=(1, 1, 2200), columns=21, dtype=F16),
    "matvec-bf16": partial(cases.linear, x=(40,), columns=37, dtype=BF16),
    "matvec-looping-fp16": partial(cases.linear, x=(1, 40001), columns=3, dtype=F16),
    "blocks-row-fp16": partial(blocked, x=(1, 1100), columns=20, block=32, levels=UINT4, zero=True, scale=F16),
    "blocks-row-short-fp16": partial(blocked, x=(1, 70), columns=33, block=16, levels=INT4, zero=True, scale=F16),
    "blocks-row-long-fp16": partial(blocked, x=(1, 600), columns=16, block=128, levels=INT4, scale=F16),
    "blocks-row-looping-fp16": partial(blocked, x=(1, 10000), columns=9, block=64, levels=I8, scale=F16),
    "blocks-rows-fp16": partial(blocked, x=(11, 300), columns=20, block=48, levels=U8, zero=True, scale=F16),
    "blocks-rows-bf16": partial(blocked, x=(2, 2, 256), columns=32, block=32, levels=UINT4, zero=True, dtype=BF16),
    "blocks-tiles-fp16": partial(blocked, x=(130, 200), columns=136, block=32, levels=UINT4, zero=True, scale=F16),
    "blocks-beyond-fp16": scales_beyond_fp16,
    "decoder-fp16": lambda c: decoder_block(c, c.floats(1, 1, 200, dtype=F16), dense_weights(c)),
    "decoder-blocks": lambda c: decoder_block(c, c.floats(1, 1, 200, dtype=F16), mixed_blocks(c), True),
    "cache-grouped-fp16": partial(long_cache, dtype=F16, group=3, tokens=2, keys=230),
    "cache-split-fp16": partial(long_cache, dtype=F16, group=4, tokens=1, keys=600),
    "cache-split-fp32": partial(long_cache, dtype=F32, group=1, tokens=3, keys=300, values=136),
    "rows-of-patches": rows_of_patches,
    "long-rows": long_rows,
    "long-reductions": long_reductions,
    "gelu-fp16": gelu,
    "linear-fp8": linear_fp8,
    "deep-fp8": partial(linear_fp8, rows=32, depth=3200, columns=16),
    "convolution-fp8": convolution_fp8,
    "rounding-to-fp8": rounding_to_fp8,
    "siblings-fp16": partial(siblings, dtype=F16),
    "siblings-int8": partial(siblings, dtype=I8),
    "siblings-static-int8": static_siblings,
    "rows-in-pieces": rows_in_pieces,
    "top-k": top_k,
    "split-small-fp16": partial(cases.linear, x=(1, 70, 1536), columns=64, dtype=F16),
    "split-small-int8": partial(cases.linear, x=(70, 3072), columns=64, dtype=I8),
    "direct-small-fp32": partial(cases.convolution, x=(1, 8, 5, 4), outputs=10, kernel=(3, 3), **_SAME),
    "heads-few-keys-fp16": partial(heads, dtype=F16, tokens=70, depth=24),
    "library-linear-fp32": partial(cases.linear, x=(2, 70, 515), columns=250),
    "library-linear-fp16": partial(cases.linear, x=(2, 70, 512), columns=256, dtype=F16),
    "library-linear-bf16": partial(cases.linear, x=(140, 512), columns=256, dtype=BF16),
    "library-linear-int8": partial(cases.linear, x=(140, 512), columns=256, dtype=I8),
    "library-linear-fp8": partial(linear_fp8, rows=200),
    "library-deep-fp8": partial(linear_fp8, rows=130, depth=4096, columns=256),
    "library-3x3-fp32": partial(cases.convolution, x=(1, 64, 23, 20), outputs=128, kernel=(3, 3), group=2, **_SAME),
    "library-stem-fp32": partial(cases.convolution, x=(2, 3, 70, 60), outputs=64, kernel=(7, 7), strides=[2, 2]),
}
CUDA_CASE_NAMES = tuple(_BUILDERS)
CASE_NAMES = (*cases.CASE_NAMES, *CUDA_CASE_NAMES)


@cache
def case_named(name):
    if name not in _BUILDERS:
        return cases.case_named(name)
    case = cases.Case()
    _BUILDERS[name](case)
    return case, case.graph(*case.outputs)
