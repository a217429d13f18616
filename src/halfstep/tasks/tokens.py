"""Finds a text model's tokens and attention mask among its inputs."""

import re

import numpy as np

from halfstep.data.dataset import Sample
from halfstep.data.texts import Text
from halfstep.ir.graph import Feed

_MASK_NAME = re.compile(r"(attention|input)_masks?([:.]\d+)?", re.IGNORECASE)
"""Only these names say for sure that 0 is padding. PyTorch's own masks mean the opposite."""
_NOT_TOKENS = re.compile("mask|position|type|segment", re.IGNORECASE)


def attention_mask(feed: Feed) -> np.ndarray | None:
    """True at the real positions, with a row for each sequence. None unless the mask holds ones, and else zeros.

    Beside a decoder's tokens, the mask is of another text.
    """
    name = next(filter(_MASK_NAME.fullmatch, feed), None)
    if name is None or not feed[name].ndim or any(each.startswith("decoder_") for each in feed):
        return None
    mask = np.asarray(feed[name])
    is_real = mask == 1
    return is_real.reshape(-1, mask.shape[-1]) if is_real.any() and (is_real | (mask == 0)).all() else None


def real_positions(sample: Sample, length: int) -> np.ndarray:
    """Of an output's positions. A mask also covers the tokens in a cache, and a sound's says nothing of its frames."""
    mask, tokens, places = attention_mask(sample.values), token_ids(sample.values), np.arange(length)
    are_tokens = tokens is not None and len(tokens) == length
    if are_tokens and isinstance(text := sample.context, Text):
        return (places >= text.padding[0]) & (places < length - text.padding[1])
    if mask is not None and len(mask) == 1 and (mask.size == length or (are_tokens and mask.size > length)):
        return mask[0, -length:]
    return np.ones(length, bool)


def token_ids(feed: Feed) -> np.ndarray | None:
    """Of one sequence. A decoder's come before its encoder's."""
    names = [
        name for name, value in feed.items() if value.dtype.kind in "iu" and value.squeeze().ndim < 2 and value.ndim
    ]
    names = sorted(
        (name for name in names if not _NOT_TOKENS.search(name)),
        key=lambda name: ("decoder" not in name, "ids" not in name),
    )
    return feed[names[0]].reshape(-1) if names else None
