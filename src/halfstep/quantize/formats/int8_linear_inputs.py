"""Which inputs of a transformer's linear layers can do with static scales, on a device where row scales cost time.

The errors of both are predicted on the rows that calibration sampled. All the linear layers that read a tensor get one
answer, so queries, keys and values still join into one GEMM.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from halfstep.ops.op import Role
from halfstep.ops.operators import op_of
from halfstep.quantize.calibration.calibrators import Range, choose_range
from halfstep.quantize.calibration.statistics import TensorStatistics
from halfstep.quantize.formats.base import Planning
from halfstep.quantize.formats.int8_balance import (
    channel_scales,
    covering_scales,
    fixed_errors,
    measured_weights,
    row_errors,
    smooth_rows,
)
from halfstep.quantize.plan import ChannelEncoding, as_vector
from halfstep.quantize.planning.structure import Structure

_HEADROOM = 1.2
"""Row scales never clip, so their replacements leave this much room beyond calibration's extremes."""
_ENOUGH_ROWS = 128


class _Allowance(NamedTuple):
    """Static scales must be within `factor` or within `error`."""

    factor: float
    """On the squared error of row scales."""
    error: float
    """The RMS error that they add, as a share of the RMS of a row's results."""
    channel_gain: float
    """How many times scales by channel must shrink the squared error, where one scale would be within the limits."""


_IN_A_NORM = _Allowance(1.5, 0.012, 1.2)
"""A normalisation holds the whole row anyway, so it finds a row's scale for little. Its weights absorb a channel's."""
_ELSEWHERE = _Allowance(2.0, 0.02, 2.0)


class FixedScales(NamedTuple):
    channels: ChannelEncoding | None
    """The best scales by channel."""
    needs_channels: bool


def fixed_scales(planning: Planning, tensor: str) -> FixedScales | None:
    """None unless the tensor is one whose rows would be scaled on other devices, and static scales serve instead."""
    if not (planning.prefers_static_scales and planning.has_range(tensor)):
        return None
    return planning.memo.recall(("fixed scales", tensor), partial(_choose, planning, tensor))


def with_headroom(covered: Range, seen: TensorStatistics, calibrator: str) -> Range:
    """Any other calibrator clips on purpose."""
    factor = _headroom(seen) if calibrator == "minmax" else 1
    return Range(covered.low * factor, covered.high * factor)


def _headroom(seen: TensorStatistics) -> float:
    """More where calibration met few rows, as at a head that reads one token of each sample."""
    rows = _ENOUGH_ROWS if seen.rows is None else len(seen.rows)
    return _HEADROOM * max(_ENOUGH_ROWS / rows, 1) ** 0.25


def is_normalised(structure: Structure, tensor: str) -> bool:
    """Whether a normalisation writes the tensor, or one that is only reshaped or moved into it."""
    node = structure.graph.producers.get(tensor)
    if node and structure.roles[node] is Role.MOVE:
        return is_normalised(structure, node.inputs[0])
    return node is not None and structure.layer_of[node].role is Role.NORMALISATION


def _choose(planning: Planning, tensor: str) -> FixedScales | None:
    structure, seen = planning.structure, planning.statistics.tensors[tensor]
    layers = (structure.weighted.get(node) for node in structure.graph.consumers.get(tensor, ()))
    readers = [layer for layer in layers if layer and layer.is_linear]
    if not readers or (rows := seen.rows) is None or not np.isfinite(weight := measured_weights(readers)).all():
        return None
    signal = np.maximum(np.square(rows @ weight.T, dtype=np.float64).sum(axis=1), np.finfo(np.float32).tiny)

    def relative(errors: np.ndarray) -> float:
        """Each row counts alike: one scale for all drowns the small ones, and a class token's row is often small."""
        return float(np.mean(errors / signal))

    divisors = best.factors if (best := smooth_rows(seen, readers)) and best.pays else np.float32(1)
    by_row, in_a_norm = relative(row_errors(rows / divisors, weight * divisors)), is_normalised(structure, tensor)
    allowance = _IN_A_NORM if in_a_norm else _ELSEWHERE
    limit = max(allowance.factor * by_row, by_row + allowance.error**2)

    covered = with_headroom(choose_range(seen, planning.calibrator, symmetric=False), seen, planning.calibrator)
    by_tensor = relative(fixed_errors(rows, weight, covered.width / 255, round(-255 * covered.low / covered.width)))
    encoding, by_channel = None, np.inf
    if seen.channels and seen.channels.axis == -1:
        zero_point, needed = channel_scales(seen.channels)
        candidates = covering_scales(seen.channels, needed * _headroom(seen), readers)
        # Outside a norm, a new sample can drive a quiet channel far past its range. The mildest scales allow most.
        for scales in candidates if in_a_norm else candidates[:1]:
            if (error := relative(fixed_errors(rows, weight, scales.astype(np.float32), zero_point))) < by_channel:
                encoding, by_channel = ChannelEncoding(as_vector(scales), zero_point, -1), error
    if not min(by_tensor, by_channel) <= limit:
        return None
    gains = by_tensor > allowance.channel_gain * by_channel and not _is_selected(structure, tensor)
    return FixedScales(encoding, gains or by_tensor > limit)


def _is_selected(structure: Structure, tensor: str) -> bool:
    """One scale passes through a slice or a gather, where scales by channel would take a kernel after it."""
    node = structure.graph.producers.get(tensor)
    return node is not None and structure.roles[node] is Role.MOVE and not op_of(node).rearranges
