"""Batch, group and instance normalisation, which have their scales along the channels."""

import math
from functools import partial

import numpy as np

from halfstep.ir.graph import Shape
from halfstep.ir.sizes.arithmetic import is_fixed, typical
from halfstep.ir.sizes.terms import same
from halfstep.layers.expression import Expr, load, parameter
from halfstep.layers.kinds import Convolution, Depthwise
from halfstep.layers.tensor import Tensor
from halfstep.layers.value import Value, plain
from halfstep.ops.builder import Builder, require
from halfstep.ops.op import BatchRule, Op, Role
from halfstep.ops.operators.normalization import float_input, in_full, inverse_deviation, mean_over
from halfstep.ops.types import Sizing, require_equal

_WORTH_SLABS = 1 << 16  # Values in a sample.


def batch_norm(b: Builder) -> Value:
    """In an FP32 model, most are folded into the layer before them when the model is prepared."""
    require(not b.attribute("training_mode") and not b.uses_later_outputs(), "it is in training mode")
    x, parts = float_input(b), [b.uniform(float_input(b, position)) for position in range(1, 5)]
    require(len(x.shape) > 1 and all(part.shape == x.shape[1:2] for part in parts), "its scales are not per channel")
    shape = (x.shape[1], *[1] * (len(x.shape) - 2))
    gain, bias, mean, variance = (part.reshape(shape).expression() for part in parts)
    if all(part.tensor.value is not None for part in parts):
        gains, variances = (parts[at].decode(parts[at].tensor.array).astype(np.float64) for at in (0, 3))
        with np.errstate(all="ignore"):
            factor = parameter((gains / np.sqrt(variances + b.attribute("epsilon", 1e-5))).reshape(shape))
    else:
        factor = load(b.compute(inverse_deviation(b, variance) * gain))
    return b.result((x.expression() - mean) * factor + bias)


def _statistics_by_slabs(b: Builder, x: Value, groups: int) -> tuple[Expr, Expr]:
    """Each channel's mean and variance over its group, from those of each position on the first spatial axis.

    Threads can share those slabs, no sum is long, and a depth-first schedule reads each while it is in cache.
    """
    (n, channels, slabs, *rest), values = x.shape, in_full(b, x)
    inner, per_slab = tuple(range(3, len(x.shape))), (n, channels, slabs, *[1] * len(rest))
    means = b.compute(mean_over(b, values, x.shape, inner, by_rows=False), per_slab)
    centred = values - load(means)
    variances = b.compute(mean_over(b, centred * centred, x.shape, inner, by_rows=False), per_slab)

    grouped = n, groups, channels // groups, slabs

    def over_group(terms: Expr) -> Tensor:
        return b.compute(mean_over(b, terms, grouped, (2, 3), by_rows=False), (n, groups, 1, 1))

    def by_channel(statistic: Tensor) -> Expr:
        return load(statistic.expand((*grouped[:3], 1)).reshape((n, channels, 1, *per_slab[3:])))

    mean = over_group(load(means.reshape(grouped)))
    offsets = load(means.reshape(grouped)) - load(mean)
    return by_channel(mean), by_channel(over_group(load(variances.reshape(grouped)) + offsets * offsets))


def _before_grouping(x: Value) -> Value:
    """The image that was reshaped to [N, groups, all else], which is how PyTorch exports a group norm."""
    image = x.tensor.before_reshape
    if not (len(image.shape) >= len(x.shape) == 3 and x.is_uniform and same(image.shape[0], x.shape[0])):
        return x
    channels, groups = image.shape[1], x.shape[1]
    return x.over(image) if is_fixed(channels, groups) and channels % groups == 0 else x


def _spread(values: Tensor, channels: int) -> Tensor:
    """A value for each group, repeated for its channels."""
    return values.reshape((values.size, 1)).expand((values.size, channels // values.size)).reshape((channels,))


def group_norm(b: Builder) -> Value:
    x = float_input(b)
    require(len(x.shape) > 1, "its input has no channels")
    groups = b.attribute("num_groups", x.shape[1])
    gain, bias = (b.uniform(b.input(position)) for position in (1, 2))
    require(gain.shape == bias.shape == x.shape[1:2] and x.shape[1] % groups == 0, "its scales are not per channel")
    if b.abilities.channel_vectors and (image := _before_grouping(x)) is not x:
        x, gain, bias = image, *(each.over(_spread(each.tensor, image.shape[1])) for each in (gain, bias))

    n, channels, *rest = x.shape
    ones = (1,) * len(rest)
    if b.abilities.channel_vectors and len(rest) > 1 and typical(math.prod(x.shape[1:])) >= _WORTH_SLABS:
        mean, variance = _statistics_by_slabs(b, x, groups)
        centred = in_full(b, x) - mean
    else:
        centred = in_full(b, x) - _group_mean(b, x, groups, in_full(b, x))
        variance = _group_mean(b, x, groups, centred * centred)
    gain_expr, bias_expr = (each.reshape((channels, *ones)).expression() for each in (gain, bias))
    factor = b.compute(inverse_deviation(b, variance) * gain_expr, (n, channels, *ones))
    return plain(b.result(centred * load(factor) + bias_expr, x.shape).tensor.reshape(b.shape))


def _group_mean(b: Builder, x: Value, groups: int, terms: Expr) -> Expr:
    """For each channel. `terms` has the shape of `x`."""
    (n, channels, *rest), writer = x.shape, b.fuser.producers.get(x.tensor)
    is_channels_last = writer is not None and isinstance(writer.core, Convolution | Depthwise)
    per_channel = n, channels, *(1,) * len(rest)
    mean = mean_over(b, terms, x.shape, tuple(range(2, len(x.shape))), by_rows=not is_channels_last)
    means = b.compute(mean, per_channel)
    if groups == channels:
        return load(means)
    grouped = (n, groups, channels // groups)
    means = b.compute(mean_over(b, load(means.reshape(grouped)), grouped, (2,)), (n, groups, 1))
    return load(means.expand(grouped).reshape(per_channel))


def _channel_norm_sizes(s: Sizing) -> Shape:
    require_equal(*s.shapes[0][1:2], *s.shapes[1])
    return s.shapes[0]


_channel_norm = partial(
    Op, size_rule=_channel_norm_sizes, role=Role.NORMALISATION, batch_rule=BatchRule.FIRST_AXIS, channel_axis=1
)

OPS = [
    _channel_norm("BatchNormalization", batch_norm, role=Role.ELEMENTWISE),
    _channel_norm("GroupNormalization", group_norm),
    _channel_norm("InstanceNormalization", group_norm),
]
