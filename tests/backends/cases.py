"""Small models that take every kind of layer to its edges. Any backend can be held to them: see `checks.py`.

Sizes lie just below, at and just past the tiles of 4, 8 and 16 lanes. A model's outputs are each one rounding away
from its inputs, so that differences do not compound.
"""

import math
from collections.abc import Callable
from functools import cache, partial

import ml_dtypes
import numpy as np
from onnx import helper

from halfstep.ir.blocks import rounding_steps
from halfstep.ir.nibbles import INT4, UINT4
from halfstep.layers.tensor import BF16, BOOL, F16, F32, I8, I32, I64, U8
from tests.models import Net


class Case(Net):
    """A model together with its inputs. With `exact`, every backend must give the same bits."""

    def __init__(self):
        super().__init__(opset=23)
        self.given, self.outputs = {}, []
        self.exact, self.each_value = False, False
        """`each_value` holds every value to its own size, and not to the largest of its tensor."""

    def array(self, values, batched=False):
        name = f"input_{len(self.given)}"
        self.given[name] = values
        return self.input(name, ["batch", *values.shape[1:]] if batched else values.shape, values.dtype)

    def floats(self, *shape, dtype=F32):
        return self.widened(self.array(self.random.standard_normal(shape).astype(dtype)), dtype)

    def widened(self, name, dtype):
        return name if dtype == F32 else self.to(name, F32)

    def to(self, name, dtype):
        return self.Cast(name, to=helper.np_dtype_to_tensor_dtype(dtype))

    def extreme(self, shape, dtype):
        """Random bytes, half of them at the ends of their range."""
        limits = np.iinfo(dtype)
        values = self.random.integers(limits.min, limits.max, shape, endpoint=True)
        ends = self.random.choice([limits.min, limits.max], shape)
        return np.where(self.random.random(shape) < 0.5, ends, values).astype(dtype)

    def activation(self, shape, dtype, zero=0):
        if dtype not in (U8, I8):
            return self.floats(*shape, dtype=dtype)
        self.exact = True
        return self.DequantizeLinear(self.array(self.extreme(shape, dtype), batched=True), 0.02, dtype.type(zero))

    def weights(self, shape, dtype, axis=0, zero=0):
        terms = math.prod(shape) // shape[axis]
        if dtype not in (U8, I8):
            return self.widened(self.constant((self.random.standard_normal(shape) / terms**0.5).astype(dtype)), dtype)
        scales = (self.random.uniform(0.5, 1, shape[axis]) / 200 / terms**0.5).astype(F32)
        return self.DequantizeLinear(self.extreme(shape, I8), scales, np.full(shape[axis], zero, I8), axis=axis)

    def narrowed(self, name, dtype, zero=0):
        if dtype in (U8, I8):
            return self.QuantizeLinear(name, 0.02, dtype.type(zero))
        return name if dtype == F32 else self.to(name, dtype)

    def keep(self, *names):
        self.outputs += names


def convolution(c, x, outputs, kernel, dtype=F32, zero=0, weight_zero=0, residual=False, op="Conv", **attributes):
    groups = attributes.get("group", 1)
    shape = (outputs, x[1] // groups, *kernel) if op == "Conv" else (x[1], outputs // groups, *kernel)
    w = c.weights(shape, dtype, int(op != "Conv"), weight_zero)
    y = c.node(op, c.activation(x, dtype, zero), w, c.weight(outputs), **attributes)
    if residual:
        y = c.Add(y, c.activation((x[0], outputs, *x[2:]), dtype, 9))
        c.keep(y)
    c.keep(c.narrowed(c.Relu(y) if residual else y, dtype, 100))


def depthwise_transposed(c, dtype):
    """With phases that have two taps, one, and none."""
    x, w = c.activation((2, 19, 4, 5), dtype, 9), c.weights((19, 1, 3, 2), dtype, axis=1)
    c.keep(c.narrowed(c.ConvTranspose(x, w, c.weight(19), group=19, strides=[2, 3], pads=[1, 0, 0, 1]), dtype, 9))


def linear(c, x, columns, dtype=F32, zero=0, weight_zero=0, batch=()):
    w = c.weights((*batch, x[-1], columns), dtype, len(batch) + 1, weight_zero)
    c.keep(c.narrowed(c.Add(c.MatMul(c.activation(x, dtype, zero), w), c.weight(columns)), dtype, 100))


def in_blocks(c, columns, depth, block, levels, zero=False, scale=F32, axis=1):
    """The DQ of [columns, depth], or with `axis` 0 of its transpose. Half of the levels are at their range's ends."""
    limits, blocks = ml_dtypes.iinfo(levels), (columns, -(-depth // block))

    def integers(shape):
        values = c.random.integers(limits.min, limits.max, shape, endpoint=True)
        return np.where(c.random.random(shape) < 0.5, c.random.choice([limits.min, limits.max], shape), values)

    parts = [integers((columns, depth)).astype(levels), (c.random.uniform(-1, 1, blocks) / limits.max).astype(scale)]
    parts += [integers(blocks).astype(levels)] * zero
    names = [c.constant(each if axis else each.T) for each in parts]
    return c.DequantizeLinear(names[0], c.widened(names[1], scale), *names[2:], axis=axis, block_size=block)


def blocked_linear(c, x, columns, block, levels, rounds=True, dtype=F32, axis=1, **options):
    w = in_blocks(c, columns, x[-1], block, levels, axis=axis, **options)
    values = c.random.standard_normal(x) * c.random.choice([1, 1, 1, 100], x[-1])
    values[..., :block] = np.sign(values[..., :block])  # Every level is then the highest or the lowest.
    values[..., -1, :block] = 0
    rows = c.widened(c.array(values.astype(dtype)), dtype)
    rows = rounding_steps(c.node, rows, len(x), x[-1], block) if rounds else rows
    y = c.Add(c.MatMul(rows, c.Transpose(w) if axis else w), c.weight(columns))
    c.keep(c.narrowed(c.Add(c.Relu(y), c.floats(*x[:-1], columns)), dtype))


def blocked_siblings(c, rows):
    """The second and the last need an earlier one's result: in their own columns, and in all."""
    x = rounding_steps(c.node, c.floats(rows, 64), 2, 64, 32)

    def product(columns, levels, **options):
        return c.Gemm(x, in_blocks(c, columns, 64, 32, levels, **options), transB=1)

    gated = c.Mul(c.Relu(product(100, INT4)), product(100, INT4))
    c.keep(gated, product(20, I8), product(130, UINT4, zero=True), product(40, UINT4, zero=True))
    c.keep(c.Add(c.Slice(gated, [-1], [-101], [1], [-1]), product(100, INT4)))


def blocked_special_values(c, rounds):
    """Each stays in its own row."""
    c.each_value = True
    x = c.random.uniform(1, 2, (6, 64)).astype(F32) * np.float32([[1], [1], [1], [1e30], [1e-38], [0]])
    x[1, 40], x[2, 3] = np.nan, -np.inf
    x = rounding_steps(c.node, c.array(x), 2, 64, 32) if rounds else c.array(x)
    levels, scales = c.random.integers(1, 8, (64, 9)).astype(INT4), np.ones((2, 9), F32)
    c.keep(c.MatMul(x, c.DequantizeLinear(levels, scales, axis=0, block_size=32)))


def blocked_table(c, rows, depth, block, levels, index_type=I64, **options):
    table = in_blocks(c, rows, depth, block, levels, **options)
    c.keep(c.Mul(c.Gather(table, c.array(c.random.integers(-rows, rows, (3, 7)).astype(index_type))), 3.0))
    c.keep(c.Gemm(c.floats(2, depth), table, transB=1))


def largest_sums(c, k, op):
    """Neighbouring products overflow 16 bits, and their sums are too long for a float32 to hold."""
    c.exact = True
    x = np.stack([np.full(k, 255), np.zeros(k), np.arange(k) % 2 * 255]).astype(U8)
    w = np.stack([np.full(k, 127), np.full(k, -128), np.arange(k) % 3 - 128], axis=1).astype(I8)
    for zero in (0, 255):
        if op == "matmul":
            c.keep(c.MatMulInteger(c.array(x, True), w, np.uint8(zero)))
        else:
            taps = w.T.reshape(3, 1, 1, k)
            images = c.array(np.repeat(x.reshape(3, 1, 1, k), 3, axis=1), True)
            c.keep(c.ConvInteger(images, taps, np.uint8(zero), group=3))


def extreme_patches(c, channels):
    """The largest transformed patches and filters. With 115 channels, a sum passes 2**25."""
    c.exact = True
    signs = np.array([[1, 1, 1, 1, 1, 1], [0, 0, 0, 0, 0, 0], [1, 0, 0, 1, 1, 0], [1, 1, 0, 0, 1, 1]])
    images = np.stack([a[:, None] == b for a in signs for b in signs] + [np.zeros((6, 6), bool)])
    x = np.repeat(images[:, None] * np.uint8(255), channels, axis=1)
    taps = np.array([[1, 1, 1], [1, 0, 1], [0, 1, 0], [0, 0, 0]])
    filters = np.stack([np.where(a[:, None] == b, -128, 127) for a in taps for b in taps]).astype(I8)
    w = np.repeat(filters[:, None], channels, axis=1)
    c.keep(*(c.ConvInteger(c.array(x, True), w, np.uint8(zero)) for zero in (0, 255)))


def row_counts(c, dtype):
    """One kernel, with every number of rows in its last tile."""
    w = c.weights((12, 24), dtype, 1)
    c.keep(*(c.MatMul(c.activation((2, rows, 12), dtype), w) for rows in (*range(1, 13), 15, 16, 17, 31, 33)))


def pooling(c, op, x, dtype=F32, **attributes):
    c.keep(c.narrowed(c.node(op, c.activation(x, dtype, 7), **attributes), dtype, 7))


def rolling_windows(c, dtype):
    """Pixels that share a load, each count of vectors in the last pass, and strides below, at and past the taps."""
    shapes = [
        (8, 21, 3, 3, 1),
        (28, 12, 3, 3, 2),
        (106, 5, 2, 2, 2),
        (4, 9, 3, 1, 3),
        (36, 4, 7, 6, 1),
        (65, 1, 1, 3, 1),
    ]
    for channels, length, lines, taps, stride in shapes:
        attributes = {"group": channels, "strides": [stride, stride], "pads": [lines // 2, taps // 2] * 2}
        convolution(c, (2, channels, 4, length), channels, (lines, taps), dtype, 77, **attributes)


def shared_halo(c, dtype):
    """Readers that want borders of other widths and values, around a tensor that is also a piece of another."""
    x = c.narrowed(c.Relu(c.activation((2, 5, 7, 6), dtype, 3)), dtype, 11)
    x = c.DequantizeLinear(x, 0.02, np.uint8(11)) if dtype == U8 else x
    c.keep(c.Conv(x, c.weights((4, 5, 3, 3), dtype), pads=[1, 1, 1, 1]), c.Concat(x, x, axis=1))
    c.keep(c.Conv(x, c.weights((5, 1, 5, 2), dtype), pads=[3, 0, 2, 4], group=5))
    c.keep(c.MaxPool(x, kernel_shape=[3, 3], pads=[1, 1, 1, 1]))


def halo_around_one_pixel(c):
    """Its axes of size 1 have strides, which a broadcast must not follow."""
    x = c.floats(2, 4, 3, 5)
    for pooled in (c.GlobalAveragePool(x), c.ReduceL2(x, [3])):
        c.keep(c.Conv(pooled, c.weights((2, 4, 3, 3), F32), **_SAME), c.Mul(c.floats(2, 4, 3, 5), pooled))


def transposes(c, dtype, shapes):
    c.exact = True
    for shape, order in shapes:
        c.keep(c.Transpose(c.array(c.random.integers(0, 200, shape).astype(dtype)), perm=order))


def strided_maps(c):
    c.exact = True
    x = c.floats(3, 37, 70)
    for step in (2, 3, 5, -1):
        c.keep(c.Neg(c.Slice(x, [0 if step > 0 else -1], [1000 * step], [2], [step])))
    c.keep(c.Add(c.Mul(x, c.floats(37, 1)), c.floats(3, 1, 70)), c.Add(x, c.Transpose(c.floats(70, 37, 3))))
    c.keep(*(c.Abs(c.floats(size)) for size in (1, 3, 5, 8, 17, 33, 4097, 8200)), c.Abs(c.floats()))


def narrow_rows_of_bytes(c):
    c.exact = True
    for rows, width in ((3, 16), (9, 8), (5, 19), (6, 32), (2, 70)):
        c.keep(c.QuantizeLinear(c.Max(c.floats(2, rows, width), c.floats(2, 1, width)), 0.5**5, np.uint8(9)))


def space_to_depth(c, dtype):
    """Slices that each fill a few channels of every pixel."""
    x = c.floats(2, 3, 6, 42)
    pieces = [c.Slice(x, [row, column], [99, 99], [2, 3], [2, 2]) for column in (1, 0) for row in (0, 1)]
    y = c.narrowed(c.Concat(*pieces, axis=1), dtype, 100)
    y = c.DequantizeLinear(y, 0.02, np.uint8(100)) if dtype == U8 else y
    c.keep(c.Conv(y, c.weights((16, 12, 3, 3), dtype), **_SAME))


def rows(c, op, dtype=F32):
    for length in (2, 4, 5, 8, 15, 16, 17, 31, 32, 33, 65, 200):
        x = c.floats(3, length, dtype=dtype)
        gains = [c.weight(length) for _ in range({"LayerNormalization": 2, "RMSNormalization": 1}.get(op, 0))]
        c.keep(c.narrowed(c.node(op, x, *gains), dtype))


def short_rows(c):
    for length in (2, 3, 4):
        x = c.floats(2, 19, length)
        c.keep(c.Softmax(x), c.LayerNormalization(c.Add(x, c.floats(19, 1)), c.weight(length)))
        peak = c.ReduceMax(c.Abs(x), [-1])
        c.keep(peak, c.Div(x, peak))


def row_groups(c):
    """Rows go in groups of up to a vector's lanes. Here each has operands and statistics of its own."""
    for count, length in ((15, 24), (16, 32), (35, 9), (7, 200)):
        x, hidden = c.floats(count, length), c.array(c.random.random((count, 1)) < 0.5)
        peak = c.Where(hidden, c.floats(count, 1, dtype=F16), c.ReduceMax(x, [-1]))
        c.keep(c.narrowed(peak, F16), c.LayerNormalization(c.Mul(x, peak), c.weight(length)))


def row_quantisation(c):
    for length in (7, 33, 64):
        x = c.LayerNormalization(c.floats(19, length), c.weight(length))
        scale = c.Div(c.ReduceMax(c.Abs(x), [-1]), 127.0)
        low = c.ReduceMin(x, [-1])
        c.keep(scale, c.QuantizeLinear(c.Div(x, scale), 1.0, np.int8(0)), low, c.ReduceMax(c.Sub(x, low), [-1]))


def reductions(c, op, sweeps, dtype=F32):
    c.keep(*(c.node(op, c.activation(shape, dtype, 200), axes) for shape, axes in sweeps))


def group_norms(c):
    """Large enough to go by slabs, far from zero, and also in the form that PyTorch exports."""
    for shape, groups in (((2, 18, 3, 35, 35), 3), ((2, 6, 5, 4), 6)):
        x, channels = c.Add(c.floats(*shape), 3.0), shape[1]
        c.keep(c.GroupNormalization(x, c.weight(channels), c.weight(channels), num_groups=groups))
        grouped = c.InstanceNormalization(c.Reshape(x, [0, groups, -1]), c.weight(groups), c.weight(groups))
        c.keep(c.Relu(c.Reshape(grouped, [0, channels, -1, *shape[3:]])))


def special_rows(c):
    x = c.random.standard_normal((6, 19)).astype(F32)
    x[0, 18], x[1, 0], x[2], x[3, 5:], x[4] = np.nan, np.inf, -np.inf, -np.inf, x[4] * 1e30
    x = c.array(x)
    c.keep(c.Softmax(x), *(c.node(op, x, [axis]) for op in ("ReduceMax", "ReduceMin") for axis in (0, 1)))


def gathers(c, dtype, index_type):
    c.exact = True
    for shape, axis in [((9, 1), 0), ((9, 17), 0), ((3, 9, 70), 1), ((5, 9), 1)]:
        data = c.array(c.random.integers(0, 200, shape).astype(dtype))
        c.keep(c.Gather(data, c.array(c.random.integers(-9, 9, (2, 7)).astype(index_type)), axis=axis))
    c.keep(c.GatherElements(data, c.array(c.random.integers(-5, 5, (7, 8)).astype(index_type))))


def resize(c, x, size, mode, dtype=F32):
    y = c.Resize(c.activation(x, dtype, 5), None, None, size, mode=mode, axes=list(range(-len(size), 0)))
    c.exact = mode == "nearest"
    c.keep(c.narrowed(y, dtype, 5))


def batched(c, dtype):
    shapes = [((2, 1, 1), (2, 1, 1)), ((3, 7, 5), (5, 17)), ((2, 1, 13, 33), (3, 33, 65)), ((33, 70), (2, 70, 8))]
    c.keep(*(c.MatMul(c.floats(*left, dtype=dtype), c.floats(*right, dtype=dtype)) for left, right in shapes))


def attention(c, dtype, mask=None, sizes=((1, 8, 2, 3), (7, 5, 17, 16), (33, 64, 65, 65), (13, 33, 31, 9))):
    for queries, depth, length, width in sizes:
        q, k, v = (
            c.floats(2, 3, *shape, dtype=dtype) for shape in [(queries, depth), (length, depth), (length, width)]
        )
        scores = c.Mul(c.MatMul(q, c.Transpose(k, perm=[0, 1, 3, 2])), depth**-0.5)
        if mask == "added":
            scores = c.Add(scores, c.floats(2, 1, 1, length))
        if mask == "causal":
            scores = c.Add(scores, c.array(np.float32(np.tri(queries, length, length - queries) - 1) * 1e30))
        if mask == "hiding":
            hidden = c.random.random((queries, length)) < 0.3
            hidden[0] = True
            scores = c.Where(c.array(hidden), -math.inf, scores)
        weights = c.Softmax(scores)
        c.keep(c.narrowed(c.MatMul(c.Where(c.IsNaN(weights), 0.0, weights) if mask == "hiding" else weights, v), dtype))


def recurrent(c, dtype):
    """Gates of 17 units straddle every panel, and 7 samples two tiles. The last is left to run alone."""
    x, lengths = c.activation((3, 7, 9), dtype), c.array(np.int32([2, 0, 1, 2, 2, 1, 3]))
    weights = (c.weights((2, 3 * 17, depth), dtype, axis=1) for depth in (9, 17))
    y, last = c.GRU(x, *weights, c.weight(2, 6 * 17), lengths, hidden_size=17, direction="bidirectional", outputs=2)
    c.exact = False
    c.keep(c.narrowed(c.Mul(y, 2.0), dtype, 128), last)


def grid_sample(c, channels, dtype=F32, **attributes):
    grid = c.random.uniform(-1.3, 1.3, (2, 3, 11, 2)).astype(F32)
    grid[0, 0, :6, 0] = -1, 1, 0, 1e9, -1e9, 3e30
    c.keep(c.GridSample(c.floats(2, channels, 5, 6, dtype=dtype), c.array(grid), **attributes))


def deformable(c, depth, points, dtype=F32):
    locations = c.random.uniform(-0.3, 1.3, (2, 7, 3, 2, points, 2)).astype(F32)
    locations[0, :4, 0, 0, 0, 0] = 0, 1, 1e9, -1e9
    inputs = c.floats(2, 26, 3, depth, dtype=dtype), [[4, 5], [2, 3]], [0, 20], c.array(locations)
    y = c.MultiscaleDeformableAttnPlugin_TRT(*inputs, c.floats(2, 7, 3, 2, points), domain="trt")
    c.keep(y)


_SPECIAL = [0, 1e-30, 1e-8, 1e-3, 0.3, 0.5, 1, 1.5, 2.5, 3, 3.95, 6, 9, 20, 80, 90, 1e4, 3e9, 3e38, math.inf]
SPECIAL = np.array([*_SPECIAL, *(-each for each in _SPECIAL), math.nan], F32)


def functions(c, ops, exact=False):
    c.exact, c.each_value = exact, True
    x = c.array(np.concatenate([SPECIAL, c.random.uniform(-6, 6, 300).astype(F32)]))
    c.keep(*(c.node(op, x) for op in ops.split()))


def gates(c):
    """GELUs, closely enough to meet each piece of a table; a formula that only resembles one; and SiLU."""
    c.each_value = True
    x = c.array(np.concatenate([SPECIAL, np.linspace(-6, 6, 999, dtype=F32)]))
    gate = c.Add(c.Mul(c.Erf(c.Mul(x, math.sqrt(0.5))), 0.5), 0.5)
    c.keep(c.Gelu(x), c.Gelu(x, approximate="tanh"), c.Mul(c.Abs(x), gate), c.Mul(x, c.Sigmoid(x)))


def pairs(c, ops, dtype, exact=True):
    """Every pair of special values."""
    c.exact, c.each_value = exact, True
    if dtype == F32:
        values = SPECIAL
    elif dtype == BOOL:
        values = np.array([False, True, True, False, True])
    else:
        limits = np.iinfo(dtype)
        values = np.array([limits.min, limits.min + 1, 0, 1, 2, 100, limits.max - 1, limits.max], dtype)
    a, b = c.array(np.repeat(values, len(values))), c.array(np.tile(values, len(values)))
    c.keep(*(c.node(op, a, b) for op in ops.split()))
    if exact and dtype != BOOL:
        c.keep(c.Where(c.Less(a, b), a, b), c.Abs(a), c.Sign(a))


def half_conversions(c, dtype):
    """Every value of the type, and the float32 values at and beside each tie between two of them."""
    c.exact = True
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = np.sort(every.astype(F32))
        ties = (wide[:-1] / 2 + wide[1:] / 2)[np.abs(wide[1:]) > 1e-36]
        near = [
            SPECIAL,
            np.array([65519.9, 65520, 65536], F32),
            ties,
            np.nextafter(ties, 0),
            np.nextafter(ties, ties * 2),
        ]
    c.keep(c.to(c.array(every), F32), c.to(c.array(np.concatenate(near)), dtype))


def integer_conversions(c):
    c.exact = True
    whole = np.array([0, 1, -1, 127, 128, 255, 256, -129, 2**24 + 1, -(2**31), 2**31 - 1, 2**40 + 1, -(2**62)])
    for source in (U8, I8, I32, I64, BOOL):
        x = c.array(whole.astype(source))
        c.keep(*(c.to(x, target) for target in (U8, I8, I32, I64, BOOL, F32) if target != source))
    x = c.array(np.array([0, -0.0, 0.9, -0.9, 1.5, -2.5, 2**24, -(2.0**31), 1e-30], F32))
    c.keep(*(c.to(x, target) for target in (I32, I64, BOOL)), c.to(c.array(SPECIAL), BOOL))


def quantisation(c):
    c.exact = True
    x = c.array(np.concatenate([SPECIAL, np.arange(-300, 300, 0.25, dtype=F32)]))
    for zero in (np.uint8(0), np.uint8(131), np.uint8(255), np.int8(-128), np.int8(0), np.int8(127)):
        c.keep(c.QuantizeLinear(x, 0.5, zero))
    scales, zeros = c.random.uniform(0.01, 0.1, 5).astype(F32), c.extreme(5, U8)
    c.keep(c.QuantizeLinear(c.floats(2, 5, 3), scales, zeros), c.QuantizeLinear(c.floats(3), 0.01))
    c.keep(c.DequantizeLinear(c.array(c.extreme((2, 5, 19), U8)), scales, zeros))


def gated_bytes(c):
    x = c.Conv(c.activation((1, 8, 5, 5), U8, 120), c.weights((24, 8, 1, 1), U8))
    c.exact = False
    c.keep(c.narrowed(c.Mul(x, c.Sigmoid(x)), U8, 14))


def gated_bytes_by_scale(c):
    """Steps that allow a rough activation, a closer one, or neither. Inputs reach far past where the gates close."""
    for scale, is_gelu in [(0.011, False), (0.004, False), (2e-4, False), (0.003, True), (3e-4, True)]:
        x = c.Mul(c.activation((1, 60, 32), U8, 120), np.geomspace(0.05, 8, 32).astype(F32))
        c.keep(c.QuantizeLinear(c.Gelu(x) if is_gelu else c.Mul(x, c.Sigmoid(x)), scale, np.uint8(128)))
    c.exact = False


def bytes_past_int32(c):
    """Rescaled sums that are far past a byte, and then past an int32."""
    for scale in (1e-4, 1e-12):
        y = c.MatMul(c.activation((1, 5, 8), U8, 120), c.weights((8, 19), U8, 1))
        c.keep(c.QuantizeLinear(y, scale, np.uint8(3)))


_SAME = {"pads": [1, 1, 1, 1]}
_TRANSPOSES = [((2, 3, 35), (0, 2, 1)), ((2, 35, 3), (0, 2, 1)), ((9, 67), (1, 0)), ((7, 2, 5, 6), (2, 1, 3, 0))]
_SWEEPS = [((2, 33, 5, 3), [2, 3]), ((2, 7, 17), [1]), ((2, 3, 35), [1, 2]), ((2, 6, 3, 2), [1, 3])]
_NAMES = {F32: "fp32", F16: "fp16", BF16: "bf16", U8: "uint8", I8: "int8", I32: "int32", I64: "int64", BOOL: "bool"}

_BUILDERS: dict[str, Callable[[Case], None]] = {}


def _add(name, build, *arguments, dtypes=(None,), **options):
    for dtype in dtypes:
        typed = {} if dtype is None else {"dtype": dtype}
        key = name if dtype is None else f"{name}-{_NAMES[dtype]}"
        _BUILDERS[key] = partial(lambda c, **more: build(c, *arguments, **more), **options, **typed)


_add("conv-stem", convolution, (2, 3, 13, 12), 17, (7, 7), dtypes=(F32, U8), zero=114, strides=[2, 2], pads=[3] * 4)
_add("conv-pointwise", convolution, (2, 33, 5, 5), 65, (1, 1), dtypes=(F32, U8, BF16), zero=255, residual=True)
_add("conv-3x3", convolution, (2, 5, 6, 7), 8, (3, 3), dtypes=(I8, F16, BF16), zero=-128, **_SAME)
_add("conv-grouped", convolution, (2, 9, 5, 6), 15, (2, 3), dtypes=(F32, U8), zero=1, group=3, pads=[0, 2, 1, 0])
_add("conv-dilated", convolution, (2, 6, 9, 8), 7, (3, 2), dtypes=(F32, U8), dilations=[2, 3], strides=[1, 2], **_SAME)
_add("conv-1d", convolution, (3, 2, 23), 1, (5,), dtypes=(F32, U8), zero=77, pads=[4, 1], strides=[3])
_add("conv-3d", convolution, (2, 4, 3, 4, 5), 4, (2, 3, 3), dtypes=(F32, U8), zero=128, pads=[1] * 6)
_add("conv-weight-zero", convolution, (2, 4, 4, 4), 6, (3, 3), dtypes=(U8,), zero=9, weight_zero=-3, group=2, **_SAME)
_add("conv-transposed", convolution, (2, 5, 4, 3), 2, (4, 3), dtypes=(F32, U8), op="ConvTranspose", strides=[2, 2])
_add("conv-lines", convolution, (2, 32, 3, 21), 130, (3, 3), dtypes=(U8, BF16), zero=7, residual=True, **_SAME)
_add("conv-narrow", convolution, (2, 3, 7, 15), 2, (3, 3), residual=True, **_SAME)
_add("conv-one-vector", convolution, (2, 3, 5, 15), 13, (3, 3), strides=[1, 2], **_SAME)
_add("conv-narrow-deep", convolution, (2, 44, 3, 9), 4, (3, 1), strides=[1, 2])
_add("conv-threads", convolution, (3, 64, 14, 14), 96, (3, 3), dtypes=(U8,), zero=5, **_SAME)
_add(
    "winograd-edges",
    convolution,
    (2, 17, 9, 7),
    33,
    (3, 3),
    dtypes=(F32, F16, BF16, U8, I8),
    zero=9,
    residual=True,
    **_SAME,
)
_add("winograd-threads", convolution, (2, 32, 22, 18), 16, (3, 3))
_add("winograd-wide", convolution, (1, 128, 6, 9), 130, (3, 3), dtypes=(F32, F16), **_SAME)
_add("winograd-1d", convolution, (2, 17, 23), 18, (7,), dtypes=(F32, U8), zero=7, dilations=[3], pads=[9, 4])
_add("winograd-3d", convolution, (2, 16, 3, 6, 7), 16, (2, 3, 3), dtypes=(F32, U8), zero=200, pads=[1] * 6)
_add("winograd-edges-strided", convolution, (2, 9, 12, 19), 8, (3, 3), strides=[2, 2], pads=[1, 0, 0, 1])
_add("winograd-columns", convolution, (2, 9, 11, 3), 8, (5, 1), dilations=[2, 1], pads=[3, 0, 4, 0])
_add("winograd-extremes", extreme_patches, 114)
_add("winograd-past-its-range", extreme_patches, 115)
_add("wide-conv", convolution, (2, 123, 7, 6), 196, (3, 3), dtypes=(F32, U8), zero=9, strides=[2, 1], **_SAME)
_add("wide-groups", convolution, (2, 100, 5, 9), 194, (2, 1), dtypes=(F16, U8), group=2)
_add("wide-linear", linear, (3, 23, 100), 113, dtypes=(F32, U8), zero=128, batch=(3,))
_add("linear-deep", linear, (19, 1024), 70, dtypes=(F32, U8, BF16), zero=3)
_add("linear", linear, (2, 7, 67), 47, dtypes=(F32, U8, F16, BF16), zero=200)
_add("linear-one-row", linear, (1, 1), 3, dtypes=(F32, I8), zero=127)
_add("linear-batched-weights", linear, (2, 3, 5, 6), 9, dtypes=(F32, U8), zero=3, batch=(3,))
_add("linear-weight-zero", linear, (5, 9), 4, dtypes=(U8,), zero=3, weight_zero=127)
_add("linear-rows", row_counts, dtypes=(F32, U8))
_add("linear-largest-sums", largest_sums, 4099, "matmul")
_add("linear-gated", gated_bytes)
_add("gates-to-bytes", gated_bytes_by_scale)
_add("linear-past-int32", bytes_past_int32)
_add("blocks-one-row", blocked_linear, (1, 1, 96), 150, 32, INT4, scale=F16)
_add("blocks-few-rows", blocked_linear, (8, 80), 67, 16, UINT4, zero=True, axis=0)
_add("blocks-many-rows", blocked_linear, (2, 19, 200), 82, 64, INT4, scale=F16, axis=0)
_add("blocks-zero-points", blocked_linear, (29, 300), 49, 256, INT4, zero=True, dtypes=(F16,))
_add("blocks-bytes-one-row", blocked_linear, (1, 144), 70, 48, U8, zero=True, scale=F16)
_add("blocks-bytes-many-rows", blocked_linear, (26, 75), 65, 32, I8, axis=0)
_add("blocks-floats-one-row", blocked_linear, (1, 99), 81, 32, UINT4, rounds=False, zero=True, scale=F16)
_add("blocks-floats-many-rows", blocked_linear, (2, 13, 600), 35, 512, INT4, rounds=False, dtypes=(BF16,))
_add("blocks-floats-bytes", blocked_linear, (2, 70), 20, 16, I8, rounds=False, zero=True)
_add("blocks-siblings-one-row", blocked_siblings, 1)
_add("blocks-siblings-many-rows", blocked_siblings, 27)
_add("blocks-special-values", blocked_special_values, True)
_add("blocks-floats-special-values", blocked_special_values, False)
_add("blocks-table", blocked_table, 70, 72, 32, INT4, scale=F16, zero=True)
_add("blocks-table-ragged", blocked_table, 33, 21, 16, INT4)
_add("blocks-table-bytes", blocked_table, 21, 37, 16, U8, I32, zero=True)
_add("depthwise-largest-sums", largest_sums, 256, "depthwise")
_add("depthwise-3x3", convolution, (2, 19, 6, 17), 19, (3, 3), dtypes=(F32, U8, F16), zero=255, group=19, **_SAME)
_add("depthwise-strided", convolution, (2, 16, 9, 9), 16, (5, 5), dtypes=(BF16, I8), zero=4, group=16, strides=[2, 2])
_add("depthwise-doubling", convolution, (2, 3, 8, 9), 6, (3, 3), dtypes=(F32, U8), group=3, dilations=[2, 3])
_add("depthwise-long", convolution, (2, 5, 20), 5, (15,), dtypes=(F32, U8), weight_zero=99, group=5, pads=[7, 7])
_add(
    "depthwise-threads",
    convolution,
    (2, 40, 30, 30),
    40,
    (3, 3),
    dtypes=(U8,),
    zero=2,
    residual=True,
    group=40,
    **_SAME,
)
_add("depthwise-transposed", depthwise_transposed, dtypes=(F32, U8))
_add("depthwise-flat", convolution, (2, 24, 2, 7), 24, (5, 5), dtypes=(F32, U8), zero=9, group=24, pads=[6, 2, 2, 2])
_add("depthwise-rolling", rolling_windows, dtypes=(F32, U8))
_add("depthwise-longest", convolution, (1, 19, 40), 19, (35,), dtypes=(F32,), group=19, pads=[17, 17])
_add("depthwise-3d", convolution, (2, 4, 3, 3, 4), 4, (3, 2, 2), dtypes=(F32, U8), zero=9, group=4, pads=[1] * 6)
_add("max-pool", pooling, "MaxPool", (2, 67, 7, 9), dtypes=(F32, U8, F16), kernel_shape=[3, 3], strides=[2, 2], **_SAME)
_add("max-pool-wide", pooling, "MaxPool", (2, 3, 6, 7), dtypes=(F32, I8), kernel_shape=[9, 9], pads=[4] * 4)
_add("max-pool-3d", pooling, "MaxPool", (1, 8, 5, 5, 5), kernel_shape=[2, 2, 2], strides=[2, 2, 2], ceil_mode=1)
_add("average-pool", pooling, "AveragePool", (2, 17, 6, 9), dtypes=(F32, U8, BF16), kernel_shape=[3, 2], **_SAME)
_add("halos", shared_halo, dtypes=(F32, U8))
_add("halo-around-one-pixel", halo_around_one_pixel)
_add("transposes", transposes, dtypes=(F32, U8, F16, I64), shapes=_TRANSPOSES)
_add("space-to-depth", space_to_depth, dtypes=(F32, U8))
_add("narrow-rows-of-bytes", narrow_rows_of_bytes)
_add("strided-maps", strided_maps)
_add("softmax", rows, "Softmax", dtypes=(F32, BF16))
_add("log-softmax", rows, "LogSoftmax")
_add("layer-norm", rows, "LayerNormalization", dtypes=(F32, F16))
_add("rms-norm", rows, "RMSNormalization")
_add("short-rows", short_rows)
_add("row-groups", row_groups)
_add("row-quantisation", row_quantisation)
_add("group-norms", group_norms)
_add("special-rows", special_rows)
_add("reduce-mean", reductions, "ReduceMean", _SWEEPS, dtypes=(F32, U8))
_add("reduce-max", reductions, "ReduceMax", _SWEEPS[:3], dtypes=(F16,))
_add("reduce-l2", reductions, "ReduceL2", [((5, 9, 65), [0]), ((40, 30, 33), [0, 1, 2])])
_add("gather", gathers, dtypes=(F32, U8), index_type=I64)
_add("gather-short-indices", gathers, dtypes=(F16, I64), index_type=I32)
_add("resize-nearest", resize, (2, 19, 3, 4), [7, 8], "nearest", dtypes=(F32, U8))
_add("resize-linear", resize, (2, 17, 5, 4), [3, 9], "linear", dtypes=(F32, U8, F16))
_add("resize-by-planes", resize, (2, 3, 3, 5), [9, 19], "linear", dtypes=(F32, F16))
_add("resize-cubic", resize, (1, 3, 6, 5), [9, 11], "cubic")
_add("resize-every-axis", resize, (4, 5), [7, 3], "linear")
_add("batched", batched, dtypes=(F32, F16, BF16))
_add("attention", attention, dtypes=(F32, BF16))
_add("attention-added-mask", attention, dtypes=(F16,), mask="added")
_add("attention-causal-mask", attention, dtypes=(F16,), mask="causal")
_add("attention-hiding-mask", attention, dtypes=(F32,), mask="hiding")
_add("attention-blocks", attention, dtypes=(F32, BF16), mask="added", sizes=[(49, 32, 49, 32), (29, 36, 147, 84)])
_add("grid-sample", grid_sample, 17, dtypes=(F32, F16))
_add("grid-sample-border", grid_sample, 3, padding_mode="border", align_corners=1)
_add("grid-sample-nearest", grid_sample, 33, mode="nearest")
_add("deformable", deformable, 32, 4, dtypes=(F32, BF16))
_add("deformable-odd", deformable, 5, 3)
_add("exact-functions", functions, "Neg Floor Ceil Round Sqrt Relu IsNaN IsInf Reciprocal LeakyRelu HardSwish", True)
_add("smooth-functions", functions, "Exp Log Tanh Erf Sigmoid Sin Cos")
_add("activations", functions, "Gelu Elu Softplus Mish Softsign")
_add("gates", gates)
_add("arithmetic", pairs, "Add Sub Mul Div Max Min Less LessOrEqual Equal", F32)
_add("powers", pairs, "Pow", F32, False)
_add("integers", pairs, "Add Sub Mul Max Min Less Equal", dtypes=(I32, I64, U8, I8))
_add("logic", pairs, "And Or Xor Equal", BOOL)
_add("conversions", half_conversions, dtypes=(F16, BF16))
_add("integer-conversions", integer_conversions)
_add("quantisation", quantisation)
_add("recurrent", recurrent, dtypes=(U8, F16))

WIDE_CASE_NAMES = tuple(name for name in _BUILDERS if name.startswith("wide-"))
"""Large enough for the CPU's inner product and clipped weights. They would teach little about other kernels."""
CASE_NAMES = tuple(name for name in _BUILDERS if name not in WIDE_CASE_NAMES)
BY_INSTRUCTION_SET = (
    *("conv-pointwise-uint8", "linear-largest-sums", "linear-fp16", "linear-bf16", "depthwise-largest-sums"),
    *("transposes-uint8", "exact-functions", "conversions-fp16", "conversions-bf16", "quantisation"),
    *("winograd-edges-uint8", "blocks-zero-points-fp16"),
)
"""The cases whose code differs most among instruction sets."""


@cache
def case_named(name):
    """The case, and its prepared graph."""
    case = Case()
    _BUILDERS[name](case)
    return case, case.graph(*case.outputs)
