"""Scatters, running sums, rankings and integer arithmetic, each as a model with its inputs. All results are exact."""

from functools import cache, partial

import numpy as np

from halfstep.layers.tensor import BOOL, F16, F32, I8, I32, I64
from tests.backends.cases import Case


def whole(c, *shape, dtype=F32, most=9):
    return c.array(c.random.integers(-most, most, shape, endpoint=True).astype(dtype))


def indices(c, size, *shape, dtype=I64):
    return c.array(c.random.integers(-size, size, shape).astype(dtype))


def scatter_nd(c):
    c.keep(c.Neg(c.ScatterND(c.floats(4, 3, 19), indices(c, 3, 5, 4, 2), c.floats(5, 4, 19))))
    c.keep(c.ScatterND(whole(c, 3, 5, dtype=BOOL, most=1), [[2, 4], [0, 1], [-1, -1]], whole(c, 3, dtype=BOOL, most=1)))


def scatter_sums(c):
    """The sums round, so only one order of the updates gives these bits."""
    c.keep(c.ScatterND(c.floats(40, 3), indices(c, 40, 530, 1), c.floats(530, 3), reduction="add"))


def scatter_elements(c, reduction, dtype):
    data, updates = whole(c, 3, 4, 5, dtype=dtype), whole(c, 2, 7, 4, dtype=dtype, most=3)
    c.keep(c.ScatterElements(data, indices(c, 4, 2, 7, 4, dtype=I32), updates, axis=-2, reduction=reduction))


def running_sums(c):
    c.keep(c.Relu(c.CumSum(whole(c, 2, 600, 3), np.int64(1), reverse=1)))
    c.keep(c.CumSum(whole(c, 2, 2100, dtype=I64, most=2**50), np.int32(-1), exclusive=1))
    c.keep(c.CumSum(whole(c, 3, 530, dtype=I32), np.int64(0), exclusive=1, reverse=1))


def divisions(c, dtype):
    a = whole(c, 5, 19, dtype=dtype, most=np.iinfo(dtype).max)
    b = c.array(c.random.choice([-100, -7, -2, -1, 1, 3, 64], (5, 19)).astype(dtype))
    for divisor in (b, dtype.type(-6)):
        c.keep(c.Div(a, divisor), c.Mod(a, divisor))


def remainders(c):
    c.keep(c.Mod(c.Mul(c.floats(3, 21), 1e6), c.floats(21), fmod=1))
    c.keep(c.Mod(whole(c, 40, dtype=I32, most=99), np.int32([[7], [-7]]), fmod=1))


def integer_reductions(c):
    c.keep(c.ReduceSum(whole(c, 3, 45, dtype=I64, most=2**40), [1]), c.ReduceProd(whole(c, 5, 3, dtype=I64), [0]))
    c.keep(c.ReduceMax(c.Sub(whole(c, 3, 45, dtype=I32), np.int32(50)), [1]))
    c.keep(c.ReduceMin(whole(c, 2, 9, 5, dtype=I64, most=2**50), [0, 1], keepdims=0))
    c.keep(c.ReduceMean(whole(c, 4, 7, dtype=I32), [1]), c.ReduceMin(whole(c, 9, 2, dtype=BOOL, most=1), [1]))


def top_k(c, length, count, dtype, largest, most=40):
    c.keep(*c.TopK(whole(c, 2, length, dtype=dtype, most=most), [count], largest=largest, outputs=2))


def extremes(c):
    c.keep(c.ArgMax(whole(c, 3, 70), axis=1, keepdims=0), c.Hardmax(whole(c, 2, 5, 3), axis=1))
    c.keep(c.ArgMin(whole(c, 9, 35, dtype=I32, most=2), select_last_index=1))


def one_hot(c):
    c.keep(c.OneHot(indices(c, 8, 3, 4), np.int64(6), c.floats(2), axis=1))


_BUILDERS = {
    "scatter-nd": scatter_nd,
    "scatter-sums": scatter_sums,
    "scatter-none-fp16": partial(scatter_elements, reduction="none", dtype=F16),
    "scatter-mul-int64": partial(scatter_elements, reduction="mul", dtype=I64),
    "scatter-max-int8": partial(scatter_elements, reduction="max", dtype=I8),
    "scatter-min-fp32": partial(scatter_elements, reduction="min", dtype=F32),
    "running-sums": running_sums,
    **{f"divisions-{dtype}": partial(divisions, dtype=dtype) for dtype in (I32, I64)},
    "remainders": remainders,
    "integer-reductions": integer_reductions,
    "top-k-short": partial(top_k, length=37, count=37, dtype=I32, largest=0),
    "top-k-long": partial(top_k, length=530, count=21, dtype=F32, largest=1),
    "top-k-int64": partial(top_k, length=70, count=9, dtype=I64, largest=1, most=2**62),
    "extremes": extremes,
    "one-hot": one_hot,
}
CASE_NAMES = tuple(_BUILDERS)


@cache
def case_named(name):
    """The case, and its prepared graph."""
    case = Case()
    case.exact = True
    _BUILDERS[name](case)
    return case, case.graph(*case.outputs)
