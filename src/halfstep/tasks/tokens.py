"""Finds a text model's tokens and attention mask among its inputs."""

import re

import numpy as np

from halfstep.ir.graph import Feed

_MASK_NAME = re.compile(r"(attention|input)_masks?([:.]\d+)?", re.IGNORECASE)
"""Only these names say for sure that 0 is padding. PyTorch's own masks mean the opposite."""
_NOT_TOKENS = re.compile("mask|position|type|segment", re.IGNORECASE)


def mask_name(feed: Feed) -> str | None:
    return next(filter(_MASK_NAME.fullmatch, feed), None)


def attention_mask(feed: Feed) -> np.ndarray | None:
    """True at the real positions, with a row for each sequence. None unless the mask holds ones, and else zeros."""
    if (name := mask_name(feed)) is None or not feed[name].ndim:
        return None
    mask = np.asarray(feed[name])
    is_real = mask == 1
    return is_real.reshape(-1, mask.shape[-1]) if is_real.any() and (is_real | (mask == 0)).all() else None


def real_positions(feed: Feed, length: int) -> np.ndarray:
    """Of one sequence's last `length` positions, since a mask also covers the tokens in a cache."""
    mask = attention_mask(feed)
    return mask[0, -length:] if mask is not None and len(mask) == 1 and mask.size >= length else np.ones(length, bool)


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
