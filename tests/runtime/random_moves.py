"""What a random graph may do to a tensor. A move need not be valid: what ONNX Runtime refuses is dropped."""

import math

import numpy as np
from onnx import helper

from halfstep.layers.tensor import BOOL, F16, F32, I8, I32, I64, U8
from tests.runtime.random_graphs import RejectedError

MOVES = []
SMOOTH_MOVES = []
"""Those that bring no jumps, which would blow up a rounding."""


def limited(function, ranks, floats, empty=True):
    """The move, for only the tensors that it suits."""

    def guarded(n, x):
        shape = n.shape(x)
        if len(shape) not in ranks or (floats and n.dtype(x).kind != "f") or not (empty or math.prod(shape)):
            raise RejectedError
        function(n, x)

    return guarded


def move(weight=1, ranks=range(7), floats=False, empty=True, smooth=True):
    def register(function):
        guarded = limited(function, ranks, floats, empty)
        MOVES.extend([guarded] * weight)
        SMOOTH_MOVES.extend([guarded] * weight * smooth)
        return function

    return register


def cast(n, x, dtype):
    return n.Cast(x, to=helper.np_dtype_to_tensor_dtype(dtype))


def scalar(n, x, value):
    return np.asarray(value).astype(n.dtype(x))


_UNARY = "Relu Relu Relu Sigmoid Tanh Erf Exp Neg Abs Sqrt Log Floor Round Sign Not Gelu HardSwish HardSigmoid Elu Selu"
_UNARY += " LeakyRelu Softplus Softsign Mish Celu Sin Reciprocal Identity IsNaN Dropout Shrink"


@move(5, smooth=False)
def unary(n, x):
    n.node(n.pick(*_UNARY.split()), x)


@move(4, floats=True)
def activation(n, x):
    n.node(n.pick("Relu", "Relu", "Sigmoid", "HardSwish", "Gelu", "LeakyRelu"), x)


@move(6, floats=True)
def residual(n, x):
    n.node(n.pick("Add", "Add", "Mul"), x, n.broadcast_partner(x))


@move(6, smooth=False)
def binary(n, x):
    op = n.pick(
        *[
            "Add",
            "Add",
            "Add",
            "Add",
            "Sub",
            "Mul",
            "Mul",
            "Mul",
            "Div",
            "Max",
            "Min",
            "Less",
            "Equal",
            "GreaterOrEqual",
            "And",
            "Xor",
            "PRelu",
            "Sum",
            "Mean",
        ]
    )
    n.node(op, *n.pick(*[(x, other := n.broadcast_partner(x)), (other, x)]))


@move(3)
def with_scalars(n, x):
    n.pick(
        lambda: n.Clip(x, n.pick(None, scalar(n, x, 0), scalar(n, x, -1)), n.pick(None, scalar(n, x, 2))),
        lambda: n.Pow(x, n.pick(1.0, 2.0, 3, 0.5, -1.0, 4.0)),
        lambda: n.Mul(x, n.Sigmoid(x)),
        lambda: n.node(n.pick("Mul", "Add", "Sub", "Div"), x, scalar(n, x, n.pick(2, -3, 1.3))),
        lambda: n.Where(n.broadcast_partner(x, BOOL), x, n.broadcast_partner(x)),
    )()


@move(3, smooth=False)
def convert(n, x):
    y = cast(n, x, n.pick(F32, F32, F32, F32, F16, F16, I32, I64, BOOL, np.dtype(np.float64)))
    if n.chance(0.5):
        cast(n, y, n.dtype(x))


@move(6, smooth=False)
def rounded(n, x):
    """Q and DQ, as other tools write them."""
    if n.dtype(x) in (U8, I8):
        return n.DequantizeLinear(x, 0.02, n.values((), n.dtype(x)))
    dtype, axis = n.pick(U8, I8), n.axis(x) if n.chance(0.1) else None
    shape = () if axis is None else (n.shape(x)[axis],)
    earlier = [node.input[1:] for node in n.nodes if node.op_type == "DequantizeLinear" and not node.attribute]
    for _ in range(4):
        scale = np.asarray(max(n.known[x].largest, 0.1) / n.random.uniform(10, 150, shape), F32)
        encoding = scale, n.values(shape, dtype) if n.chance(0.7) else np.zeros(shape, dtype)
        encoding = n.pick(*earlier) if earlier and axis is None and n.chance(0.3) else encoding
        try:
            return n.DequantizeLinear(n.QuantizeLinear(x, *encoding, axis=axis), *encoding, axis=axis)
        except RejectedError:
            continue
    return x


@move(2, range(2, 5), empty=False, smooth=False)
def dynamically_quantised(n, x):
    steps, scale, zero = n.DynamicQuantizeLinear(x, outputs=3)
    dtype = n.pick(I8, U8)
    weights = n.values((n.shape(x)[-1], 3), dtype) // 2  # With larger ones, ONNX Runtime's sums can saturate.
    sums = n.MatMulInteger(steps, weights, zero, n.pick(None, n.values((), dtype)))
    n.Mul(cast(n, sums, F32), n.Mul(scale, 0.003))


@move(4)
def reshape(n, x):
    shape = n.shape(x)
    if shape and n.chance(0.6):
        axis = n.integer(0, len(shape) - 1)
        size = math.prod(shape[axis : axis + 2])
        factor = n.pick(1, *(each for each in range(2, 7) if size % each == 0))
        shape[axis : axis + 2] = n.pick([size], [factor, size // factor], [size // factor, factor])
        return n.Reshape(x, np.array(shape), allowzero=1)
    return n.pick(
        lambda: n.Unsqueeze(x, [n.integer(0, len(shape))]),
        lambda: n.Squeeze(x, [n.axis(x)]),
        lambda: n.Flatten(x, axis=n.integer(0, len(shape))),
        lambda: n.Reshape(n.Reshape(x, [-1]), n.Shape(x)),
    )()


@move(4, range(2, 7))
def transpose(n, x):
    n.Transpose(x, perm=n.random.permutation(len(n.shape(x))).tolist())


@move(3)
def cut(n, x):
    axis = n.axis(x)
    size, step = n.shape(x)[axis], n.pick(1, 1, 1, 2, 3, -1, -2)
    ends = [n.pick(0, 1, -size - 2, n.integer(-size, size)), n.pick(99, -1, n.integer(-size, size))]
    start, end = ends if step > 0 else ends[::-1]
    if n.chance(0.7):
        return n.Slice(x, [start], [end], [axis], [step])
    first = n.integer(0, size)
    return n.Split(x, [first, size - first], axis=axis, outputs=2)


@move(2)
def repeat(n, x):
    shape = n.shape(x)
    if n.chance(0.3) and shape:
        return n.Tile(x, n.integers(1, 2, len(shape)))
    wider = [n.integer(1, 5) if size == 1 else size for size in n.pick([], [1]) + shape]
    return n.Expand(x, np.array(wider, I64))


@move(4)
def concat(n, x):
    axis, pieces = n.axis(x), [x]
    for _ in range(n.integer(1, 2)):
        shape = n.shape(x)
        shape[axis] = n.pick(shape[axis], shape[axis], n.integer(0, 3))
        pieces.insert(n.integer(0, len(pieces)), n.partner(shape, n.dtype(x)))
    n.Concat(*pieces, axis=axis)


@move(2, range(1, 6), empty=False)
def pad(n, x):
    mode = n.pick("constant", "constant", "constant", "reflect", "edge", "wrap")
    amounts = [n.pick(0, 0, 0, 1, 2, -1 if mode == "constant" else 0) for _ in n.shape(x) * 2]
    n.Pad(x, amounts, n.pick(None, scalar(n, x, 0), scalar(n, x, 1)), mode=mode)


@move(3, range(1, 6), empty=False)
def gather(n, x):
    axis, shape = n.axis(x), n.shape(x)

    def indices(size, like):
        return np.asarray(n.random.integers(-size, size, like)).astype(n.pick(I32, I64))

    if n.chance(0.5):
        return n.Gather(x, n.leaf(indices(shape[axis], n.pick((), (2,), (3,), (2, 3)))), axis=axis)
    if n.chance(0.5):
        like = [n.pick(size, n.integer(1, size)) for size in shape]
        return n.GatherElements(x, n.leaf(indices(shape[axis], like)), axis=axis)
    batch = n.integer(0, len(shape) - 1)
    like = (*shape[:batch], *n.pick((), (3,), (2, 2)))
    columns = [indices(size, like) for size in shape[batch : n.integer(batch + 1, len(shape))]]
    return n.GatherND(x, n.leaf(np.stack(columns, -1).astype(I64)), batch_dims=batch)


@move(1, [4], empty=False)
def blocks(n, x):
    n.pick(lambda: n.DepthToSpace(x, blocksize=2, mode=n.pick("DCR", "CRD")), lambda: n.SpaceToDepth(x, blocksize=2))()


def factors(n, x, shape, axis):
    """An activation and weights for it: float, widened from float16, or both dequantised."""
    weights = (n.values(shape, F32) / math.sqrt(math.prod(shape) / shape[axis])).astype(n.dtype(x))
    if n.dtype(x) != F32 or n.chance(n.share_of_float_layers):
        return x, n.constant(weights) if n.chance(0.9) else n.feed_in(weights)
    if n.chance(0.15):
        return cast(n, cast(n, x, F16), F32), cast(n, weights.astype(F16), F32)
    x = rounded(n, x) if n.chance(0.9) else x
    dtype, axis = n.pick(I8, I8, U8), axis if n.chance(0.9) else n.integer(0, len(shape) - 1)
    like = n.pick((), (shape[axis],))
    scale = np.asarray(n.random.uniform(0.5, 1, like) * np.abs(weights).max() / 127, F32)
    zero = n.values(like, dtype) if n.chance(0.3) else np.full(like, 128 * (dtype == U8), dtype)
    return x, n.DequantizeLinear(n.values(shape, dtype), scale, zero, axis=axis)


def window(n, kernel):
    rank = len(kernel)
    options = {"strides": n.integers(1, n.pick(1, 2, 3), rank)}
    if n.chance(0.2):
        mode = n.pick("SAME_UPPER", "SAME_LOWER", "VALID")
        may_crop = any(stride > extent + 1 for stride, extent in zip(options["strides"], kernel, strict=True))
        return options | {"auto_pad": "VALID" if may_crop else mode}  # ONNX Runtime's SAME would pad negatively.
    pads = [n.integer(0, extent - 1) for extent in kernel * 2]
    return options | {"pads": pads, "dilations": n.integers(1, n.pick(1, 1, 2), rank)}


@move(8, (3, 4, 5), floats=True, empty=False)
def convolution(n, x):
    _, channels, *sizes = n.shape(x)
    groups = n.pick(1, 1, channels, *(each for each in (2, 3) if channels % each == 0))
    kernel, each = n.integers(1, n.pick(1, 3, 4), len(sizes)), n.pick(1, 1, 2, 3, 9)
    bias = n.pick(None, n.values(groups * each, n.dtype(x)))
    options = window(n, kernel) | {"group": groups}
    if n.chance(0.7):
        return n.Conv(*factors(n, x, (groups * each, channels // groups, *kernel), 0), bias, **options)
    options["output_padding"] = [n.integer(0, stride - 1) for stride in options["strides"]]
    if n.chance(0.15):
        options.pop("pads", None)
        options["output_shape"] = [size * stride for size, stride in zip(sizes, options["strides"], strict=True)]
    return n.ConvTranspose(*factors(n, x, (channels, each, *kernel), 1), bias, **options)


@move(4, (3, 4, 5), empty=False)
def pool(n, x):
    if n.chance(0.2):
        return n.node(n.pick("GlobalAveragePool", "GlobalMaxPool"), x)
    kernel = [n.integer(1, min(size, 6)) for size in n.shape(x)[2:]]
    options = window(n, kernel) | {"kernel_shape": kernel, "ceil_mode": n.integer(0, 1)}
    return n.MaxPool(x, **options) if n.chance(0.5) else n.AveragePool(x, count_include_pad=n.pick(0, 1), **options)


@move(6, range(1, 6), floats=True, empty=False)
def product(n, x):
    shape, dtype, columns = n.shape(x), n.dtype(x), n.pick(1, 3, 8, 17)
    if len(shape) == 2 and n.chance(0.6):
        flips = n.integers(0, 1, 2)
        sides = factors(n, x, (shape[1 - flips[0]], columns)[:: 1 - 2 * flips[1]], 1 - flips[1])
        bias = n.pick(None, n.partner(n.pick([columns], [], [shape[flips[0]], 1]), dtype))
        return n.Gemm(*sides, bias, transA=flips[0], transB=flips[1], alpha=n.pick(1.0, 0.5), beta=n.pick(1.0, -2.0))
    batch = [n.pick(size, 1) for size in shape[n.integer(0, len(shape)) : -2]]
    right = n.pick([shape[-1], columns], [*batch, shape[-1], columns], [2, *batch, shape[-1], columns], shape[-1:])
    if n.chance(0.6):
        return n.MatMul(*factors(n, x, right, len(right) - 1))
    left = [*batch, columns, shape[-2:][0]]
    return n.MatMul(x, n.partner(right, dtype)) if n.chance(0.6) else n.MatMul(n.partner(left, dtype), x)


@move(2, range(1, 5), floats=True, empty=False)
def einsum(n, x):
    sizes = dict(zip("abcd", n.shape(x), strict=False))
    left, sizes = list(sizes), sizes | {"y": 2, "z": 3}
    right = [letter for letter in n.random.permutation(list(sizes)) if n.chance(0.7)]
    result = [
        each
        for each in n.random.permutation(sorted({*left, *right}))
        if each not in left or each not in right or n.chance(0.4)
    ]
    equation = n.pick("{},{}->{}", "{},{}->{}", "{},{}").format(*map("".join, (left, right, result)))
    equation = equation.replace("a", "...") if "a" in result and n.chance(0.3) else equation
    n.Einsum(x, n.partner([sizes[letter] for letter in right], n.dtype(x)), equation=equation)


@move(2, range(2, 5), floats=True, empty=False)
def attention(n, x):
    (*batch, rows, depth), dtype, length = n.shape(x), n.dtype(x), n.pick(1, 3, 9)
    keys, values = ([n.pick(size, size, 1) for size in batch] + last for last in ([depth, length], [length, 4]))
    scores = n.Mul(n.MatMul(x, n.feed_in(n.values(keys, dtype))), scalar(n, x, 0.3))
    is_regrouped = n.chance(0.4)
    scores = (
        n.Reshape(scores, n.pick([-1, rows, length], [1, -1, rows, length], [-1, length])) if is_regrouped else scores
    )
    scores = n.Add(scores, n.Neg(n.broadcast_partner(scores))) if n.chance(0.7) else scores
    steps = [lambda y: n.Softmax(y, axis=n.pick(-1, -1, -1, -2))]
    steps.insert(n.integer(0, 1), lambda y: n.Reshape(y, [*batch, rows, length]) if is_regrouped else y)
    n.MatMul(steps[1](steps[0](scores)), n.partner(values, dtype))


@move(3, range(1, 6), empty=False)
def reduce(n, x):
    op = "Reduce" + n.pick("Mean", "Mean", "Sum", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp", "Prod")
    axes = sorted({n.axis(x) % len(n.shape(x)) for _ in range(n.integer(0, 2))})
    n.node(op, x, np.array(axes, I64) if axes else None, keepdims=n.pick(0, 1, 1))


@move(4, range(1, 6), floats=True, empty=False)
def normalise(n, x):
    shape, dtype, axis = n.shape(x), n.dtype(x), n.pick(-1, n.axis(x))

    def per_channel(count):
        if math.prod(shape[2:]) < 4:  # ONNX Runtime's own result is inexact where the variance is next to nothing.
            raise RejectedError
        return [np.abs(n.values(shape[1:2], dtype)) + dtype.type(0.5) for _ in range(count)]

    n.pick(
        lambda: n.node(n.pick("Softmax", "Softmax", "LogSoftmax", "LpNormalization"), x, axis=axis),
        lambda: n.LayerNormalization(x, *(n.partner(shape[axis:], dtype) for _ in range(n.pick(1, 2))), axis=axis),
        lambda: n.InstanceNormalization(x, *per_channel(2)),
        lambda: n.BatchNormalization(x, *per_channel(4)),
        lambda: n.GroupNormalization(x, *per_channel(2), num_groups=n.pick(1, 2, 3)),
    )()


@move(2, (3, 4), empty=False)
def resize(n, x):
    shape, mode = n.shape(x), n.pick("nearest", "nearest", "linear", "cubic")
    coordinates = n.pick("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
    options = {"mode": mode, "coordinate_transformation_mode": coordinates}
    if mode == "nearest":  # ONNX Runtime's own ties are right only where float32 holds the coordinates.
        options |= {"nearest_mode": n.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")}
        options["coordinate_transformation_mode"] = n.pick("half_pixel", "asymmetric")
    if mode == "nearest" or n.chance(0.5):
        scales = [n.pick(1, 2, 4, 0.5, 2 if mode == "nearest" else 1.7) for _ in shape[2:]]
        return n.Resize(x, None, np.array([1, 1, *scales], F32), **options)
    return n.Resize(x, None, None, shape[:2] + n.integers(1, 9, len(shape) - 2), **options)


@move(1, [4], floats=True, empty=False)
def sample(n, x):
    grid = n.partner([n.shape(x)[0], 3, 2, 2], n.dtype(x))
    n.GridSample(x, grid, padding_mode=n.pick("zeros", "border", "reflection"), align_corners=n.pick(0, 1))


@move(2, range(1, 6), smooth=False)
def foreign(n, x):
    """Rarer operators: some that ONNX Runtime runs, and some with shapes that depend on the data."""
    n.pick(
        lambda: n.CumSum(x, n.axis(x)),
        lambda: n.ArgMax(x, axis=n.axis(x)),
        lambda: n.TopK(x, [1], outputs=2),
        lambda: n.Compress(x, n.feed_in(n.values(n.shape(x)[0], BOOL)), axis=0),
        lambda: n.Atan(x),
        lambda: n.Trilu(x),
    )()
