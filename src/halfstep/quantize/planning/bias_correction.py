"""Bias correction: rounding a layer's weights shifts its mean output, and the bias can shift it back for free."""

import numpy as np

from halfstep.quantize.calibration.statistics import ChannelStatistics
from halfstep.quantize.plan import Vector
from halfstep.quantize.weighted import SMALLEST_SCALE, Weighted

_MEAN_LEVELS = 1 << 12


def bias_correction(layer: Weighted, channels: ChannelStatistics, factors: np.ndarray | None) -> Vector:
    """What to add to each output channel, given the factors that are folded into the weights before rounding."""
    blocks, scales = layer.quantize(factors)
    # Rounding the means hides the last bits, which depend on how the data was batched.
    step = np.maximum(channels.magnitude / _MEAN_LEVELS, SMALLEST_SCALE)
    mean = np.rint(channels.mean / step) * step

    def response(weights: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        return np.einsum("goi,gi->go", weights.sum(axis=3, dtype=np.float64), inputs.reshape(layer.groups, -1)).ravel()

    shift = response(layer.blocks, mean) - response(blocks, mean if factors is None else mean / factors) * scales
    shift *= layer.node.attributes.get("alpha", 1)
    if layer.node.op == "ConvTranspose":  # Each output meets only this share of the taps.
        shift /= np.prod(layer.node.attributes.get("strides", 1))
    return tuple(float(f"{value:.2e}") for value in shift)
