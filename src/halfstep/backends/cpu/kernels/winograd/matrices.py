"""The transforms, and how to apply them to vectors."""

import math
from collections.abc import Sequence
from functools import lru_cache, reduce

import numpy as np

from halfstep.backends.cpu.code import Value

Matrix = Sequence[Sequence[float]]
# Where a patch of each size is evaluated, beside infinity. These keep the rounding error low.
POINTS = {4: (0, 1, -1), 5: (0, 1, -1, 2), 6: (0, 0.625, -0.625, 1.5, -1.5)}


@lru_cache
def transforms(size: int, m: int) -> tuple[Matrix, np.ndarray, Matrix]:
    """Bt, G and At, by the Toom-Cook construction."""
    points = np.array(POINTS[size], np.float64)
    others = [np.delete(points, index) for index in range(len(points))]
    b = [[*np.poly(roots)[::-1], 0] for roots in others] + [np.poly(points)[::-1].tolist()]
    divisors = np.array([np.prod(point - roots) for point, roots in zip(points, others, strict=True)])
    g = np.vstack([np.vander(points, size - m + 1, increasing=True) / divisors[:, None], np.eye(size - m + 1)[-1]])
    a = np.vstack([np.vander(points, m, increasing=True), np.eye(m)[-1]]).T
    return np.array(b).tolist(), g, a.tolist()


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


def apply_both_ways(matrix: Matrix, square: Sequence[Sequence[Value]]) -> list[list[Value]]:
    rows = [_apply(matrix, row) for row in square]
    columns = [_apply(matrix, column) for column in zip(*rows, strict=True)]
    return [list(row) for row in zip(*columns, strict=True)]
