"""How PyTorch is to spell out the operators that have no translator, in terms of those that have."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.fx.experimental.symbolic_shapes import statically_known_true

from halfstep.frontend.aten.fast_paths import encoder_layer, multi_head_attention
from halfstep.frontend.aten.model import translator_of

aten = torch.ops.aten
_BEYOND_CORE = (
    "_adaptive_avg_pool2d",
    "_fused_rms_norm",
    "elu",
    "linalg_vector_norm",
    "native_batch_norm",
    "reflection_pad1d",
    "reflection_pad2d",
    "reflection_pad3d",
    "replication_pad2d",
    "replication_pad3d",
    "upsample_bicubic2d",
    "upsample_bilinear2d",
    "upsample_nearest2d",
    "upsample_trilinear3d",
)


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = {**core_aten_decompositions(), **get_decompositions([getattr(aten, name) for name in _BEYOND_CORE])}
    return {op: function for op, function in table.items() if not translator_of(op)} | {
        aten.as_strided.default: _restrided,
        aten.log2.default: lambda x: x.log() / math.log(2),
        aten.log10.default: lambda x: x.log() / math.log(10),
        aten.exp2.default: lambda x: 2.0**x,
        aten.round.decimals: _round_to_decimals,
        aten._native_multi_head_attention.default: multi_head_attention,
        aten._transformer_encoder_layer_fwd.default: encoder_layer,
        aten.var_mean.correction: _variance_and_mean,
        aten._native_batch_norm_legit.no_stats: _norm_by_batch,
    }


def _round_to_decimals(x: torch.Tensor, *, decimals: int) -> torch.Tensor:
    wide, factor = x.to(torch.promote_types(x.dtype, torch.float32)), 10.0 ** abs(decimals)
    return ((wide * factor).round() / factor if decimals > 0 else (wide / factor).round() * factor).to(x.dtype)


def _restrided(x: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None = None) -> Any:
    """A global pool of a channels-last image ends by changing the strides of its axes of 1, which moves nothing."""
    axes = zip(shape, x.shape, strides, x.stride(), strict=True)
    is_idle = len(shape) == x.ndim and all(
        statically_known_true(size == own) and (statically_known_true(size == 1) or statically_known_true(a == b))
        for size, own, a, b in axes
    )
    return aten.alias(x) if is_idle and (offset is None or offset == x.storage_offset()) else NotImplemented


def _variance_and_mean(
    x: torch.Tensor, axes: Sequence[int] | None = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    return aten.var.correction(x, axes, correction=correction, keepdim=keepdim), aten.mean.dim(x, axes, keepdim)


def _norm_by_batch(
    x: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, _: bool, __: float, epsilon: float
) -> tuple[torch.Tensor, ...]:
    """Instance normalisation comes as this, with the samples side by side as channels."""
    wide, by_channel = x.to(torch.promote_types(x.dtype, torch.float32)), [-1] + [1] * (x.ndim - 2)
    variance, mean = _variance_and_mean(wide, [0, *range(2, x.ndim)], correction=0, keepdim=True)
    factor = torch.rsqrt(variance + epsilon)
    result = (wide - mean) * factor
    result = result if weight is None else result * weight.view(by_channel)
    result = result if bias is None else result + bias.view(by_channel)
    return result.to(x.dtype), mean.flatten(), factor.flatten()
