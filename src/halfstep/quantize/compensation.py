"""Rounds weights so that their errors cancel in the layer's outputs, for any format.

The inputs' weights are rounded one input at a time, and those still to come make up for each error as far as their
inputs can predict that one. This is the method of GPTQ (Frantar et al., 2022).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_PANEL = 32
"""Inputs that take the errors of all earlier ones in one matrix product."""

Rounder = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From one input's place in each group, and its weights as [group, output], to the values that a format can hold."""


class Feedback(NamedTuple):
    """How the errors of a layer's inputs reach one another. Each array has the groups on its first axis."""

    order: np.ndarray
    """In which the inputs are rounded: the strongest first."""
    shares: np.ndarray
    """How much of each row's error a later column takes, in that order."""
    costs: np.ndarray
    """By input: what the square of a weight's error adds to the outputs', once later inputs have made up for it."""

    @classmethod
    def of(cls, moments: np.ndarray, damping: float) -> "Feedback":
        """`moments` are the inputs' second moments as [group, input, input].

        `damping` is the share of the mean input's power that each input is taken to have on its own.
        """
        order = np.argsort(-np.einsum("gii->gi", moments), axis=1, kind="stable")
        found = [_factorised(each[np.ix_(at, at)], damping) for each, at in zip(moments, order, strict=True)]
        shares, costs = map(np.stack, zip(*found, strict=True))
        return cls(order, shares, np.take_along_axis(costs, np.argsort(order, axis=1), axis=1))

    def solved(self, sums: np.ndarray) -> np.ndarray:
        """The inverse of the damped moments, in units of the mean input's power, times [group, input, output]."""
        groups = np.arange(len(sums))[:, None]
        halfway = self.shares @ sums[groups, self.order] / self.costs[groups, self.order, None]
        return np.asarray((self.shares.swapaxes(1, 2) @ halfway)[groups, np.argsort(self.order, axis=1)])


def compensated(weights: np.ndarray, feedback: Feedback, round_input: Rounder) -> np.ndarray:
    """`weights` are [group, output, input]."""
    groups, count, (order, shares, _) = np.arange(len(weights))[:, None], weights.shape[2], feedback
    rest = weights.swapaxes(1, 2)[groups, order].astype(np.float32, copy=False)
    errors = np.empty_like(rest)
    for start in range(0, count, _PANEL):
        end = min(start + _PANEL, count)
        rest[:, start:end] -= shares[:, :start, start:end].swapaxes(1, 2) @ errors[:, :start]
        for place in range(start, end):
            wanted = rest[:, place] - (shares[:, None, start:place, place] @ errors[:, start:place])[:, 0]
            rest[:, place] = round_input(order[:, place], wanted)
            errors[:, place] = wanted - rest[:, place]
    return rest[groups, np.argsort(order, axis=1)].swapaxes(1, 2)


def _factorised(moments: np.ndarray, damping: float) -> tuple[np.ndarray, np.ndarray]:
    """The inverse's Cholesky factor with a diagonal of ones, and the costs that its own diagonal gives."""
    from scipy.linalg import get_lapack_funcs

    damped = moments[::-1, ::-1].astype(np.float64)
    damped /= np.mean(np.diag(damped)) or 1
    damped[np.diag_indices_from(damped)] += damping
    factorise, invert = get_lapack_funcs(("potrf", "trtri"), (damped,))
    lower, failed = factorise(damped.T, lower=True, overwrite_a=True)
    if failed:
        return np.eye(len(moments), dtype=np.float32), np.ones(len(moments), np.float32)
    upper = invert(lower, lower=True, overwrite_c=True)[0][::-1, ::-1]
    diagonal = np.diag(upper).copy()
    upper /= diagonal[:, None]
    return upper.astype(np.float32, order="C"), (diagonal**-2).astype(np.float32)
