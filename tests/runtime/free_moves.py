"""What a graph with free dimensions may do to a tensor, with sizes computed as exporters write them."""

import math

import numpy as np
from onnx import numpy_helper

from halfstep.layers.tensor import F32, I8, I32, I64, U8
from tests.runtime import random_moves
from tests.runtime.free_graphs import Free, in_trials
from tests.runtime.random_graphs import RejectedError
from tests.runtime.random_moves import cast, limited, scalar

FREE_MOVES = random_moves.MOVES[::2]
QUANTISED_MOVES = []
"""Those whose bytes are the same on every backend. Each is followed by Q and DQ."""

_LAST = 2**63 - 1
_TABLE_ROWS = 36  # The longest trial may be longer.


def move(weight, ranks=range(1, 6), floats=False, in_bytes=0):
    def register(function):
        def quantised(n, x):
            earlier = list(n.pool)
            try:
                y = function(n, x)
            finally:
                n.pool = earlier
            requantised(n, y)

        FREE_MOVES.extend([limited(function, ranks, floats)] * weight)
        QUANTISED_MOVES.extend([limited(quantised, ranks, floats)] * in_bytes)
        return function

    return register


def requantised(n, x):
    """Half of the time with the last scale, with which averages meet ties."""
    last = next(node for node in reversed(n.nodes) if node.op_type == "DequantizeLinear" and not node.attribute)
    scale = np.float32(max(n.known[x].largest, 0.1) / n.random.uniform(60, 130))
    encoding = last.input[1:] if n.chance(0.5) else (scale, np.uint8(n.integer(100, 150)))
    return n.DequantizeLinear(n.aside(n.QuantizeLinear(x, *encoding)), *encoding)


def on_sizes(n, op, *inputs, **attributes):
    return n.aside(n.node(op, *inputs, **attributes))


def size(n, x, axis):
    """As a vector of one element."""
    axis %= len(n.shape(x))
    return n.pick(
        lambda: on_sizes(n, "Shape", x, start=axis, end=axis + 1),
        lambda: on_sizes(n, "Slice", on_sizes(n, "Shape", x), [axis], [axis + 1]),
        lambda: on_sizes(n, "Unsqueeze", on_sizes(n, "Gather", on_sizes(n, "Shape", x), axis), [0]),
    )()


def vector(n, *parts):
    return on_sizes(n, "Concat", *(part if isinstance(part, str) else [int(part)] for part in parts), axis=0)


def sizes(n, x):
    return [size(n, x, axis) if isinstance(each, Free) else each for axis, each in enumerate(n.shape(x))]


def free_axis(n, x):
    return n.pick(*(axis for axis, each in enumerate(n.shape(x)) if isinstance(each, Free)))


def positions(n, x, axis, start=0):
    """A range as long as an axis, which broadcasts along it."""
    limit = on_sizes(n, "Add", on_sizes(n, "Squeeze", size(n, x, axis)), start)
    later = list(range(1, len(n.shape(x)) - axis))
    steps = on_sizes(n, "Range", start, limit, 1)
    return on_sizes(n, "Unsqueeze", steps, later) if later else steps


def factors(n, x, shape, axis):
    if n.share_of_float_layers:
        return x, (n.values(shape, F32) / math.sqrt(math.prod(shape) / shape[axis])).astype(n.dtype(x))
    scale = n.random.uniform(0.5, 1, shape[axis]).astype(F32) / 200
    return x, n.aside(n.DequantizeLinear(n.values(shape, I8), scale, np.zeros(shape[axis], I8), axis=axis))


def partner(n, shape, dtype):
    """In a quantised net, dequantised bytes."""
    if n.share_of_float_layers:
        return n.partner(shape, dtype)
    return n.aside(n.DequantizeLinear(n.partner(shape, U8), 0.03, np.uint8(110), axis=1))


def window(n, rank):
    side, stride = n.pick(1, 2, 3, 3), n.pick(1, 2, 2, 3)
    options = {"kernel_shape": [side] * rank, "strides": [stride] * rank}
    if n.chance(0.35) and stride <= side:
        return options | {"auto_pad": n.pick("SAME_UPPER", "SAME_LOWER")}
    return options | {"pads": [n.pick(0, side // 2, side // 2, side - 1) for _ in range(2 * rank)]}


@move(10, (3, 4), floats=True, in_bytes=8)
def convolution(n, x):
    _, channels, *rest = n.shape(x)
    options, groups = window(n, len(rest)), n.pick(1, 1, int(channels))
    if channels not in (3, 4, 8):
        raise RejectedError
    outputs, kernel = n.pick(4, 8) if groups == 1 else channels, options["kernel_shape"]
    if n.chance(0.75):
        return n.Conv(*factors(n, x, (outputs, channels // groups, *kernel), 0), group=groups, **options)
    options["output_padding"] = [n.integer(0, stride - 1) for stride in options["strides"]]
    return n.ConvTranspose(*factors(n, x, (channels, 4, *kernel), 1), **options)


@move(6, (3, 4), floats=True, in_bytes=6)
def pool(n, x):
    if n.chance(0.2):
        return n.node(n.pick("GlobalAveragePool", "GlobalMaxPool"), x)
    options = window(n, len(n.shape(x)) - 2) | {"ceil_mode": n.integer(0, 1)}
    return n.MaxPool(x, **options) if n.chance(0.5) else n.AveragePool(x, count_include_pad=n.pick(0, 1), **options)


@move(4, range(2, 5), floats=True, in_bytes=3)
def linear(n, x):
    if isinstance(depth := n.shape(x)[-1], Free):
        return n.MatMul(x, partner(n, [depth, n.pick(4, n.dimension())], n.dtype(x))) if n.share_of_float_layers else x
    return n.MatMul(*factors(n, x, (depth, n.pick(4, 8)), 1))


@move(3, floats=True, in_bytes=3)
def residual(n, x):
    shape = [n.pick(each, each, each, 1) for each in n.shape(x)]
    return n.Relu(n.Add(x, partner(n, shape, n.dtype(x))))


@move(8, range(2, 6), in_bytes=3)
def reshape(n, x):
    target, shape = sizes(n, x), n.shape(x)
    axis = n.integer(0, len(shape) - 2)
    if n.chance(0.5):
        pair = vector(n, *target[axis : axis + 2])
        target[axis : axis + 2] = [n.pick(-1, on_sizes(n, "ReduceProd", pair))]
    elif n.chance(0.7):
        axis, factor = axis + n.pick(0, 1), n.pick(1, 2, 2, 4)
        part = n.pick(-1, on_sizes(n, "Div", size(n, x, axis), [factor]))
        target[axis : axis + 1] = n.pick([factor, part], [part, factor])
    else:
        target[axis : axis + 2] = target[axis + 1], target[axis]
    target[:axis] = [n.pick(each, 0) for each in target[:axis]]
    y = n.Reshape(x, vector(n, *target))
    return n.Reshape(n.Relu(y), on_sizes(n, "Shape", x)) if n.chance(0.3) else y


@move(4, range(2, 6), in_bytes=2)
def transpose(n, x):
    order = list(range(len(n.shape(x))))
    order.insert(n.integer(0, len(order) - 2), order.pop())
    return n.Transpose(x, perm=order if n.chance(0.5) else np.argsort(order).tolist())


@move(6, in_bytes=3)
def cut(n, x):
    axis = free_axis(n, x)

    def computed():
        op, number = n.pick(("Sub", 1), ("Sub", 3), ("Div", 2), ("Div", -2), ("Min", 4), ("Mod", 3), ("Add", 1))
        return on_sizes(n, op, size(n, x, axis), [number])

    if n.chance(0.15):
        return n.pick(*n.Split(x, axis=axis, num_outputs=2, outputs=2))
    if n.chance(0.15):
        return n.Gather(x, n.pick(0, -1, 2, [-2, -1], [0, -1], [2, 0, 1], computed()), axis=axis)
    step = n.pick(1, 1, 1, 2, -1, -2)
    starts, ends = (0, 1, -1, -3, None), (_LAST, 2**31 - 1, 10**9, -1, 4, None)
    if step < 0:
        starts, ends = (-1, _LAST, 3, None), (-_LAST, -_LAST - 1, 0, None)
    start, end = (computed() if each is None else [each] for each in (n.pick(*starts), n.pick(*ends)))
    return n.Slice(x, start, end, [axis], [step])


@move(5, in_bytes=3)
def cache(n, x):
    """A past that is often empty, and then perhaps a mask as long as both."""
    shape, axis = n.shape(x), free_axis(n, x)
    shape[axis], new = n.dimension(empty=0.8), shape[axis]
    y = n.Concat(*n.pick([(past := partner(n, shape, n.dtype(x))), x], [x, past]), axis=axis)
    total = Free([*map(sum, zip(in_trials(shape[axis]), in_trials(new), strict=True))])
    return n.Mul(y, partner(n, [total, *[1] * (len(shape) - axis - 1)], n.dtype(x))) if n.chance(0.4) else y


@move(4, in_bytes=3)
def pad(n, x):
    """Up to a multiple, up to a fixed length, or by a share of the size."""
    axis, multiple = free_axis(n, x), [n.pick(2, 4, 7)]
    length = size(n, x, axis)
    amount = n.pick(
        lambda: on_sizes(n, "Mod", on_sizes(n, "Sub", multiple, on_sizes(n, "Mod", length, multiple)), multiple),
        lambda: on_sizes(n, "Sub", [8], length),
        lambda: on_sizes(n, "Div", length, [3]),
        lambda: n.pick(1, 2, -1),
    )()
    amounts = [0] * 2 * len(n.shape(x))
    amounts[axis :: len(n.shape(x))] = n.pick([0, amount], [amount, 0], [1, amount])
    y = n.Pad(x, vector(n, *amounts), mode=n.pick("constant", "constant", "reflect", "edge", "wrap"))
    return n.Slice(n.Relu(y), [0], length, [axis]) if n.chance(0.3) else y


@move(5, (3, 4), floats=True, in_bytes=2)
def resize(n, x):
    """By scales, to the size of another tensor, or to a fixed size."""
    rank, is_nearest = len(n.shape(x)), not n.share_of_float_layers or n.chance(0.4)
    coordinates = n.pick("half_pixel", "asymmetric", *["align_corners", "pytorch_half_pixel"] * (not is_nearest))
    options = {"mode": "nearest" if is_nearest else "linear", "coordinate_transformation_mode": coordinates}
    if n.chance(0.5):
        scales = [n.pick(1, 2, 2, 0.5, 2 if is_nearest else 1.7) for _ in range(rank - 2)]
        return n.Resize(x, None, np.array([1, 1, *scales], F32), **options)
    other = n.pick(*(each for each in n.pool if len(n.shape(each)) == rank))
    doubled = [on_sizes(n, "Mul", size(n, x, axis), [2]) for axis in range(2, rank)]
    target = doubled if is_nearest else n.pick(sizes(n, other)[2:], [5] * (rank - 2))
    return n.Resize(x, None, None, vector(n, on_sizes(n, "Shape", x, end=2), *target), **options)


@move(3, (3, 4), floats=True, in_bytes=2)
def skip_connection(n, x):
    """As in a U-Net, which takes only even sizes."""
    rank = len(n.shape(x)) - 2
    small = n.MaxPool(x, kernel_shape=[2] * rank, strides=[2] * rank, ceil_mode=n.pick(0, 1))
    large = n.Resize(small, None, np.array([1, 1, *[2] * rank], F32))
    if n.chance(0.7):
        large = n.Slice(large, [0] * rank, on_sizes(n, "Shape", x, start=2), list(range(2, 2 + rank)))
    return n.Concat(x, large, axis=1)


@move(4, floats=True)
def position_embedding(n, x):
    axis = free_axis(n, x)
    later = [1 if isinstance(each, Free) else each for each in n.shape(x)[axis + 1 :]]
    table = n.values((_TABLE_ROWS, *later), n.dtype(x))
    if n.chance(0.5):
        return n.Add(x, n.aside(n.Slice(table, [0], size(n, x, axis))))
    places = on_sizes(n, "Reshape", positions(n, x, axis, n.pick(0, 2, -3)), [-1])
    return n.Add(x, n.aside(n.Gather(table, places)))


@move(4)
def positions_as_data(n, x):
    axis = free_axis(n, x)
    places = positions(n, x, axis, n.pick(0, 0, -3))
    places = n.pick(
        lambda: places,
        lambda: on_sizes(n, n.pick("Div", "Mod", "Mul", "Min"), places, n.pick(2, 3, -2)),
        lambda: on_sizes(n, "Sub", size(n, x, axis), places),
        lambda: on_sizes(n, "Less", places, positions(n, x, free_axis(n, x))),
        lambda: on_sizes(n, "Sub", places, positions(n, x, free_axis(n, x))),
    )()
    return n.Add(x, n.aside(cast(n, places, n.dtype(x))))


@move(4, floats=True)
def size_as_data(n, x):
    count = n.pick(lambda: size(n, x, free_axis(n, x)), lambda: on_sizes(n, "Size", x))()
    count = n.aside(cast(n, n.aside(cast(n, count, I32)) if n.chance(0.2) else count, F32))
    count = n.pick(
        lambda: count,
        lambda: on_sizes(n, n.pick("Sqrt", "Reciprocal"), count),
        lambda: on_sizes(n, "Pow", count, n.pick(-0.5, 0.5)),
        lambda: on_sizes(n, "Div", count, on_sizes(n, "Add", count, 1.0)),
        lambda: on_sizes(n, "Where", on_sizes(n, "Greater", count, 4.5), count, -1.0),
    )()
    return n.Mul(x, n.aside(cast(n, count, n.dtype(x))))


@move(3, floats=True)
def scaled_size(n, x):
    """A length that is computed in floats, as a tracer writes `int(size * factor)`."""
    axis = free_axis(n, x)
    length = n.aside(cast(n, size(n, x, axis), F32))
    length = n.pick(
        lambda: on_sizes(n, n.pick("Mul", "Div"), length, n.pick(0.7, 1.5, 2.0)),
        lambda: on_sizes(n, "Pow", length, n.pick(0.5, 2.0)),
        lambda: on_sizes(n, "Clip", length, n.pick(None, 2.0), n.pick(None, 5.0)),
    )()
    length = n.aside(cast(n, on_sizes(n, n.pick("Floor", "Ceil", "Identity"), length), I64))
    if n.chance(0.5):
        return n.Slice(x, [0], length, [axis])
    places = on_sizes(n, "Range", 0, on_sizes(n, "Squeeze", length), n.pick(1, 2))
    return n.Gather(x, on_sizes(n, "Div", places, n.pick(1, 3)), axis=axis)


@move(4)
def filled(n, x):
    """A constant of a computed shape, such as a class token or a mask of ones."""
    target, axis = sizes(n, x), n.integer(0, len(n.shape(x)) - 1)
    joins = n.chance(0.5)
    if joins:
        target[axis] = n.pick(1, 2, on_sizes(n, "Div", size(n, x, axis), [2]))
    if n.chance(0.5):
        fill = n.ConstantOfShape(vector(n, *target), value=numpy_helper.from_array(scalar(n, x, [n.pick(0, 1)])))
    else:
        seed = n.values([1 if isinstance(each, str) else n.pick(1, each) for each in target], n.dtype(x))
        fill = n.Expand(seed, vector(n, *target))
    fill = n.Neg(fill) if n.chance(0.3) else fill
    return n.Concat(fill, x, axis=axis) if joins else n.Add(x, fill)


@move(2, range(1, 5), in_bytes=1)
def repeat(n, x):
    axis, count = n.integer(0, len(n.shape(x))), n.pick(2, size(n, x, free_axis(n, x)))
    target = [1] * (len(n.shape(x)) + 1)
    target[axis] = count
    return n.node(n.pick("Expand", "Tile"), n.Unsqueeze(x, [axis]), vector(n, *target))


@move(4, (3, 4), floats=True)
def attention(n, x):
    """With keys of their own length, and a causal mask or one that is fed."""
    (*batch, rows, depth), dtype = n.shape(x), n.dtype(x)
    keys = x if n.chance(0.5) else n.partner([*batch, n.dimension(), depth], dtype)
    order = [*range(len(batch)), len(batch) + 1, len(batch)]
    scores = n.Mul(n.MatMul(x, n.Transpose(keys, perm=order)), scalar(n, x, 0.3))
    if n.chance(0.5):
        lowest = numpy_helper.from_array(scalar(n, x, [-30]))
        hidden = n.ConstantOfShape(on_sizes(n, "Shape", scores, start=-2), value=lowest)
        edge = on_sizes(n, "Sub", size(n, scores, -1), size(n, scores, -2))
        scores = n.Add(scores, n.Trilu(hidden, n.pick(1, on_sizes(n, "Squeeze", edge))))
    elif n.chance(0.5):
        scores = n.Add(
            scores, n.partner([batch[0], *[1] * (len(batch) - 1), n.pick(1, rows), n.shape(keys)[-2]], dtype)
        )
    return n.MatMul(n.Softmax(scores), keys)


@move(2, range(2, 5))
def gather_by_input(n, x):
    """The indices are 0 and -1, which any size but 0 has."""
    shape = n.shape(x)

    def indices(*like):
        return n.free_input(like, lambda sizes: n.random.integers(-1, 1, sizes, I64))

    return n.pick(
        lambda: n.Gather(x, indices(n.dimension()), axis=n.axis(x)),
        lambda: n.GatherElements(x, indices(*shape[:-1], 2), axis=-1),
        lambda: n.GatherND(x, indices(n.dimension(), 2)),
        lambda: n.GatherND(x, indices(shape[0], 3, 1), batch_dims=1),
    )()


@move(4, range(2, 5), floats=True)
def along_a_free_axis(n, x):
    axis = free_axis(n, x)
    if n.chance(0.3):
        return n.Softmax(x, axis=axis)
    total = n.node(n.pick("ReduceMean", "ReduceSum", "ReduceMax"), x, [axis])
    return n.Sub(x, total) if n.chance(0.5) else total
