"""Rounds weights so that their errors cancel in the layer's outputs, for any format.

The inputs' weights are rounded one input at a time, and those still to come make up for each error as far as their
inputs can predict that one. This is the method of GPTQ (Frantar et al., 2022).
"""

from collections.abc import Callable

import numpy as np

_PANEL = 32
"""Inputs whose errors reach all later ones in one matrix product."""

Rounder = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From one input's place in each group, and its weights as [group, output], to the values that a format can hold."""


def compensated(weights: np.ndarray, moments: np.ndarray, round_input: Rounder, damping: float) -> np.ndarray:
    """`weights` are [group, output, input], and `moments` are the inputs' second moments as [group, input, input].

    `damping` is the share of the mean input's power that each input is taken to have on its own.
    """
    groups, count = np.arange(len(weights))[:, None], weights.shape[2]
    power = np.einsum("gii->gi", moments)
    order = np.argsort(-power, axis=1, kind="stable")
    feedback = np.stack([_feedback(each[np.ix_(at, at)], damping) for each, at in zip(moments, order, strict=True)])
    rest = weights.swapaxes(1, 2)[groups, order].astype(np.float32)
    for start in range(0, count, _PANEL):
        end = min(start + _PANEL, count)
        errors = np.empty_like(rest[:, start:end])
        for done, place in enumerate(range(start, end)):
            wanted = rest[:, place] - (feedback[:, None, start:place, place] @ errors[:, :done])[:, 0]
            rest[:, place] = round_input(order[:, place], wanted)
            errors[:, done] = wanted - rest[:, place]
        rest[:, end:] -= feedback[:, start:end, end:].swapaxes(1, 2) @ errors
    return rest[groups, np.argsort(order, axis=1)].swapaxes(1, 2)


def _feedback(moments: np.ndarray, damping: float) -> np.ndarray:
    """How much of each row's error a later column takes: the inverse's Cholesky factor, with a diagonal of ones."""
    from scipy.linalg import get_lapack_funcs

    damped = moments.astype(np.float64) / (np.mean(np.diag(moments), dtype=np.float64) or 1)
    damped[np.diag_indices_from(damped)] += damping
    factorise, invert = get_lapack_funcs(("potrf", "trtri"), (damped,))
    lower, failed = factorise(damped[::-1, ::-1], lower=True)
    if failed:
        return np.eye(len(moments), dtype=np.float32)
    upper = invert(lower, lower=True)[0][::-1, ::-1]
    return np.asarray(upper / np.diag(upper)[:, None], np.float32)
