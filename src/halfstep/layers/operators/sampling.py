"""Operators that read a map at computed positions."""

from halfstep.layers.builder import Builder, require
from halfstep.layers.expression import load
from halfstep.layers.kinds import DeformableAttention, GridSample
from halfstep.layers.operators.registry import operator
from halfstep.layers.value import Value


@operator("GridSample")
def grid_sample(b: Builder) -> Value:
    mode, padding = b.attribute("mode", "linear"), b.attribute("padding_mode", "zeros")
    require(len(b.shape) == 4, "it is not two-dimensional")
    require(mode in ("linear", "bilinear", "nearest"), f"its mode is {mode}")
    require(padding in ("zeros", "border"), f"its padding is {padding}")
    x, grid = b.floats(b.input(0)), b.floats(b.input(1))
    require(grid.shape[0] == x.shape[0] and grid.shape[3] == 2, "its grid does not fit its input")
    core = GridSample(mode == "nearest", padding, bool(b.attribute("align_corners")))
    return b.result(load(b.layer(core, (x, grid), b.shape)))


@operator("MultiscaleDeformableAttnPlugin_TRT")
def deformable_attention(b: Builder) -> Value:
    value, locations, weights = (b.floats(b.input(position)) for position in (0, 3, 4))
    sizes, starts = b.constant_input(1), b.constant_input(2)
    assert sizes is not None and starts is not None
    levels = tuple(
        (height, width, start) for (height, width), start in zip(sizes.tolist(), starts.tolist(), strict=True)
    )
    fit = all(
        min(height, width) > 0 and 0 <= start <= value.shape[1] - height * width for height, width, start in levels
    )
    require(fit and weights.shape[3] == len(levels), "its levels do not fit its values")
    require(locations.shape == (*weights.shape, 2) and value.shape[::2] == weights.shape[:3:2], "its shapes disagree")
    return b.result(load(b.layer(DeformableAttention(levels), (value, locations, weights), b.shape)))
