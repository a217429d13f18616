"""Winograd's transforms, and how to apply them to vectors."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from halfstep.backends.cpu.codegen.code import Value
from halfstep.layers.tensor import I64

Matrix = Sequence[Sequence[float]]
# Where a patch of each size is evaluated, beside infinity. These keep the rounding error low.
POINTS = {4: (0, 1, -1), 5: (0, 1, -1, 2), 6: (0, 0.625, -0.625, 1.5, -1.5), 8: (0, 1, -1, 0.5, -0.5, 2, -2)}
WHOLE_POINTS = {4: (0, 1, -1), 6: (0, 1, -1, 2, -2)}
_MOST_IN_A_ROW_OF_G = 15  # A byte times its square fits 16 bits.


def _toom_cook(at: Sequence[float], m: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Bt, G and At for m outputs, and what each row of G is still to be divided by."""
    points, taps = np.array(at, np.float64), len(at) + 2 - m
    others = [np.delete(points, index) for index in range(len(points))]
    b = [[*np.poly(roots)[::-1], 0] for roots in others] + [np.poly(points)[::-1].tolist()]
    divisors = [np.prod(point - roots) for point, roots in zip(points, others, strict=True)]
    g, a = (np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]]) for count in (taps, m))
    return np.array(b), g, a.T, np.array([*divisors, 1])


@lru_cache
def transforms(size: int, m: int, stride: int = 1) -> tuple[Matrix, np.ndarray, Matrix]:
    """Bt, G and At for floats. With a stride, each phase of the pixels and the taps is a convolution of its own."""
    b, g, a = np.zeros((size, size)), np.zeros((size, size - stride * (m - 1))), np.zeros((m, size))
    for phase in (slice(first, None, stride) for first in range(stride)):
        if (length := len(b[phase])) == m:
            b[phase, phase], g[phase, phase], a[:, phase] = np.eye(m), 1, np.eye(m)
        else:
            b[phase, phase], g[phase, phase], a[:, phase], divisors = _toom_cook(POINTS[length], m)
            g[phase] /= divisors[:, None]
    return b.tolist(), g, a.tolist()


class WholeTransforms(NamedTuple):
    """Bt, G and At, which multiply the true sums by `odd` * 2**`twos` for each axis."""

    b: Matrix
    g: np.ndarray
    a: Matrix
    odd: int
    twos: int


@lru_cache
def whole_transforms(size: int) -> WholeTransforms:
    """The divisors become factors. G takes as much of each as fits, where it costs nothing, and At the rest."""
    b, g, a, divisors = (each.round().astype(I64) for each in _toom_cook(WHOLE_POINTS[size], size - 2))
    multiple = math.lcm(*divisors)
    factors = multiple // divisors
    most = _MOST_IN_A_ROW_OF_G // np.abs(g).sum(axis=1)
    taken = np.array([max(n for n in range(1, m + 1) if f % n == 0) for f, m in zip(factors, most, strict=True)])
    taken *= np.sign(factors)
    twos = (multiple & -multiple).bit_length() - 1
    odd = multiple >> twos
    return WholeTransforms(b.tolist(), g * taken[:, None], (a * (factors // taken)).tolist(), odd, twos)


def whole_multiple(sizes: Sequence[int]) -> tuple[int, int]:
    """`odd` and `twos` for a patch of these sizes."""
    each = [whole_transforms(size) for size in sizes if size > 1]
    return math.prod(whole.odd for whole in each), sum(whole.twos for whole in each)


def _apply(matrix: Matrix, vector: Sequence[Value]) -> list[Value]:
    """Most points come in opposite pairs, so even and odd terms are summed apart, and LLVM shares each sum."""

    def dot(terms: list[tuple[float, Value]]) -> Value | None:
        terms = sorted((term for term in terms if term[0]), key=lambda term: abs(term[0]) != 1)
        if not terms:
            return None
        sign = math.copysign(1, terms[0][0])
        first = terms[0][1] if abs(terms[0][0]) == 1 else terms[0][1] * abs(terms[0][0])
        total = reduce(lambda total, term: term[1].times_plus(term[0] * sign, total), terms[1:], first)
        return total if sign > 0 else -total

    halves = ((dot(list(zip(row, vector, strict=True))[parity::2]) for parity in (0, 1)) for row in matrix)
    return [reduce(Value.__add__, filter(None, both)) for both in halves]


def apply_along_axes(
    matrices: Sequence[Matrix], load: Callable[[range], list[Value]], store: Callable[[int, Value], None]
) -> None:
    """There is a matrix for each of the one or two axes. Values are numbered in C order.

    They are loaded a line at a time and stored a column at a time, or LLVM would run out of registers far sooner.
    """
    *others, along_lines = matrices
    side, lines = len(along_lines[0]), []
    for line in range(len(others[0][0]) if others else 1):
        lines.append(_apply(along_lines, load(range(line * side, (line + 1) * side))))
        lines[-1][0].code.keep_order()
    for index, column in enumerate(zip(*lines, strict=True)):
        for line, value in enumerate(_apply(others[0], column) if others else column):
            store(line * len(along_lines) + index, value)
        value.code.keep_order()
