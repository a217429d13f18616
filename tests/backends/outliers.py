"""Models whose inputs hold no-data values, and the check that only the outputs that read them are changed."""

import numpy as np

from halfstep.layers.tensor import F32
from tests.backends.checks import runs_of
from tests.models import Net

FILLS = (-9999, 1e4, 1e7, 1e20, 3e38, np.inf, -np.inf, np.nan)
_TOLERANCE = 3e-5  # Of the sum of the magnitudes of an output's own terms.


def with_fills(shape, dtype=F32, fills=FILLS, seed=0):
    """A sample for each fill and way of placing it, and then a clean one."""
    random = np.random.default_rng(seed)
    x = random.standard_normal((4 * len(fills) + 1, *shape)).astype(F32)
    for samples, fill in zip(x[:-1].reshape(len(fills), 4, *shape), fills, strict=True):
        spot = tuple(random.integers(size) for size in shape)
        samples[0][spot] = fill
        samples[1][(slice(None), *spot[1:])] = fill
        samples[2][(slice(None), *(slice(size // 2, None) for size in shape[1:]))] = fill
        samples[3] = 0
        samples[3][spot] = fill
    with np.errstate(over="ignore"):
        return x.astype(dtype)


def convolution(op, x, weights, **attributes):
    """The graph, with weights that are stored in the input's type."""
    net = Net()
    sides = [net.input("x", x.shape, x.dtype), net.constant(weights.astype(x.dtype))]
    sides = sides if x.dtype == F32 else [net.Cast(each, to=1) for each in sides]
    return net.graph(net.node(op, *sides, outputs=["y"], **attributes))


def by_definition(op, x, weights, pads=None, strides=None, dilations=None, group=1, output_padding=None):
    """In float64, one tap at a time, so that an output meets only the inputs that it reads."""
    rank, sizes, kernel = x.ndim - 2, np.array(x.shape[2:]), np.array(weights.shape[2:])
    pads, strides, dilations = np.reshape(pads or [0] * 2 * rank, (2, -1)), strides or [1] * rank, dilations or 1
    reach, x = (kernel - 1) * dilations + 1, x.reshape(len(x), group, -1, *sizes)
    weights = weights.reshape(group, -1, *weights.shape[1:])

    def at(tap, counts):
        starts = np.multiply(tap, dilations)
        return (..., *map(slice, starts, starts + (counts - 1) * strides + 1, strides))

    if op == "Conv":
        counts = (sizes + pads.sum(axis=0) - reach) // strides + 1
        x = np.pad(x, [(0, 0)] * 3 + pads.T.tolist())
        y = sum(np.einsum("ngc...,gmc->ngm...", x[at(tap, counts)], weights[..., *tap]) for tap in np.ndindex(*kernel))
    else:
        whole = (sizes - 1) * strides + reach + (output_padding or 0)
        y = np.zeros((len(x), group, weights.shape[2], *whole))
        for tap in np.ndindex(*kernel):
            y[at(tap, sizes)] += np.einsum("ngc...,gcm->ngm...", x, weights[..., *tap])
        y = y[..., *map(slice, pads[0], whole - pads[1])]
    return y.reshape(len(y), -1, *y.shape[3:])


def check_convolution(open_backend, op, x, weights, **attributes):
    """Every tactic must be as accurate as its own window allows, in each output. Gives the tactics."""
    with np.errstate(invalid="ignore"):
        sides = [each.astype(x.dtype).astype(np.float64) for each in (x, weights)]
        want, size = by_definition(op, *sides, **attributes), by_definition(op, *map(np.abs, sides), **attributes)
    is_special, may_overflow = ~np.isfinite(want), size > np.finfo(F32).max
    used = set()
    for tactics, outputs in runs_of(convolution(op, x, weights, **attributes), {"x": x}, open_backend):
        got, is_plain = outputs["y"], ~is_special & ~may_overflow
        np.testing.assert_array_equal(got[is_special], want[is_special], str(tactics))
        assert np.all(np.abs(got[is_plain] - want[is_plain]) <= _TOLERANCE * size[is_plain]), tactics
        used.update(tactics)
    return used


def random_weights(*shape):
    return (np.random.default_rng(1).standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(F32)


CONVOLUTIONS = {
    "stem": ("Conv", (3, 7, 9), (8, 3, 3, 3), {"pads": [1] * 4, "strides": [2, 2]}),
    "few-columns": ("Conv", (5, 4, 7), (2, 5, 2, 3), {}),
    "dilated": ("Conv", (13, 6, 6), (4, 13, 2, 2), {"dilations": [2, 3]}),
    "grouped": ("Conv", (6, 5, 5), (6, 2, 3, 3), {"group": 3, "pads": [1] * 4}),
    "depthwise": ("Conv", (5, 6, 7), (5, 1, 3, 3), {"group": 5, "pads": [1] * 4}),
    "transposed": (
        "ConvTranspose",
        (4, 4, 5),
        (4, 3, 3, 3),
        {"strides": [2, 2], "pads": [1] * 4, "output_padding": [1, 1]},
    ),
    "transposed-even": ("ConvTranspose", (4, 4, 3), (4, 3, 4, 2), {"strides": [2, 2]}),
    "transposed-gaps": ("ConvTranspose", (4, 5), (4, 2, 2), {"strides": [3], "group": 2}),
    "transposed-dilated": ("ConvTranspose", (2, 5, 4), (2, 3, 3, 2), {"strides": [2, 1], "dilations": [3, 2]}),
    "transposed-cropped": ("ConvTranspose", (3, 7), (3, 1, 3), {"strides": [2], "pads": [5, 2], "group": 3}),
}


def check_named_convolution(name, open_backend, dtype=F32, fills=FILLS):
    op, shape, weights, attributes = CONVOLUTIONS[name]
    check_convolution(open_backend, op, with_fills(shape, dtype, fills), random_weights(*weights), **attributes)
