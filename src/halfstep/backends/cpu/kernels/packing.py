"""Packs a GEMM's weights into panels, in the form that its microkernel takes."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from halfstep.backends.cpu.kernels import clipped, inner_product
from halfstep.backends.cpu.kernels.microkernel import Microkernel
from halfstep.backends.cpu.kernels.tactics import Tactic
from halfstep.backends.cpu.launch import Argument
from halfstep.backends.cpu.weights import CpuWeights
from halfstep.ir.graph import Shape
from halfstep.ir.sizes.arithmetic import round_up
from halfstep.layers.kinds import Layer
from halfstep.layers.tensor import F32, I32


class Matrices(NamedTuple):
    """A layer's weights. `arranged` gives them in this shape: [matrix, N, taps, values]."""

    layer: Layer
    shape: Shape
    arranged: Callable[[], np.ndarray]


def weight_arguments(
    matrices: Matrices, tactic: Tactic, run: int, zero_point: int, store: CpuWeights
) -> dict[str, Argument] | None:
    """With each tap's values padded to `run`. None if the weights do not suit the tactic."""
    (ukernel, (_, width), _, slice_length), (count, columns, taps, _) = tactic, matrices.shape
    source, k = matrices.layer.inputs[1].array, round_up(run * taps, ukernel.k_multiple)
    layout = ukernel.name, columns, width, taps, run, matrices.layer.core.kind
    packed_columns = count * round_up(columns, width)
    parts = inner_product.Parts.of(packed_columns, k)

    def panels() -> np.ndarray:
        return pack(matrices.arranged(), run, ukernel, width)

    def balanced() -> np.ndarray | None:
        if are_whole_numbers(source):
            return None
        return inner_product.balanced(panels(), slice_length or k, parts, store.allocate)

    def with_excess() -> np.ndarray | None:
        return clipped.with_excess(panels(), store.allocate) if clipped.has_little_excess(source) else None

    found: dict[str, Argument]
    if ukernel is inner_product.INNER_PRODUCT:
        packed, found = store.hold_if_suited(source, layout, balanced), parts._asdict()
    elif ukernel is clipped.CLIPPED:
        packed = store.hold_if_suited(source, layout, with_excess) if k <= clipped.LONGEST_K else None
        found = {"excess": packed_columns * k}
    else:
        packed, found = store.packed(source, layout, panels), {}
    if packed is None:
        return None
    found["weights"] = packed
    if zero_point:
        terms = partial(_zero_point_terms, matrices, zero_point, width)
        found["starts"] = store.packed(source, (layout, zero_point), terms)
    elif slice_length:
        found["starts"] = np.zeros(packed_columns, ukernel.sums)
    return found


def are_whole_numbers(weights: np.ndarray) -> bool:
    """A plain product of such floats is exact for whole inputs, which a model that counts or hashes relies on."""
    return all(np.array_equal(each, np.rint(each)) for each in weights)


def pack(weights: np.ndarray, run: int, ukernel: Microkernel, width: int) -> np.ndarray:
    """[outer, N, taps, values] as [outer, panel, K / depth, NR, depth], with each tap's values padded to `run`."""
    outers, columns, taps, values = weights.shape
    k = round_up(taps * run, ukernel.k_multiple)
    if (values, taps * values, columns % width) != (run, k, 0):
        runs = np.pad(ukernel.padded_weights(weights, run), ((0, 0), (0, -columns % width), (0, 0), (0, 0)))
        weights = np.pad(runs.reshape(outers, -1, taps * run), ((0, 0), (0, 0), (0, k - taps * run)))
    panels = weights.astype(ukernel.right, copy=False).reshape(outers, -1, width, k // ukernel.depth, ukernel.depth)
    if ukernel.right == F32 or ukernel.depth * ukernel.right.itemsize > 8:
        return panels.transpose(0, 1, 3, 2, 4)
    # Moving each group as one word is several times quicker than moving its bytes.
    groups = np.ascontiguousarray(panels).view(f"u{ukernel.depth * ukernel.right.itemsize}")
    return np.ascontiguousarray(groups.transpose(0, 1, 3, 2, 4)).view(ukernel.right)


def _zero_point_terms(matrices: Matrices, zero_point: int, width: int) -> np.ndarray:
    """For each column of whole panels."""
    sums = matrices.arranged().sum(axis=(2, 3), dtype=I32)
    return np.pad(sums * np.int32(-zero_point), ((0, 0), (0, -sums.shape[1] % width)))
