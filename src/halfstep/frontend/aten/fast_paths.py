"""The fused operators that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` call in inference, spelled out."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

_KEY_PADDING = 1
"""The type of a mask that has a row for each sample."""


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    needs_weights: bool = True,
    averages_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Any value in the mask but zero hides its key."""
    query, key, value = (
        _linear(*each).unflatten(-1, (heads, -1)).transpose(1, 2)
        for each in zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    )
    scores = query @ key.transpose(2, 3) * (width // heads) ** -0.5
    if mask is not None:
        scores = torch.where((mask[:, None, None] if mask_type == _KEY_PADDING else mask) != 0, -math.inf, scores)
    shares = scores.softmax(-1)
    result = _linear((shares @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, shares.mean(1) if needs_weights and averages_weights else shares


def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    uses_gelu: bool,
    norms_first: bool,
    epsilon: float,
    first_scale: Tensor,
    first_shift: Tensor,
    second_scale: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        projections = weight, bias, out_weight, out_bias
        return multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = _linear(x, up_weight, up_bias)
        return _linear(functional.gelu(hidden) if uses_gelu else hidden.relu(), down_weight, down_bias)

    for block, scale, shift in ((attend, first_scale, first_shift), (feed_forward, second_scale, second_shift)):
        norm = partial(functional.layer_norm, normalized_shape=[width], weight=scale, bias=shift, eps=epsilon)
        x = x + block(norm(x)) if norms_first else norm(x + block(x))
    return x


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """PyTorch's own may add in place, which a functional graph must not."""
    return torch.addmm(bias, x.flatten(0, -2), weight.t()).unflatten(0, x.shape[:-1])
