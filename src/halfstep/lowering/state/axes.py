"""Tells, mostly from the names of dimensions, which axes of a call and of its state are the batch or positions."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from halfstep.ir.graph import TensorSpec
from halfstep.ir.state import token_inputs

Sizes = tuple[int | str, ...]

_PRODUCT = re.compile(r"\*| x ")
"""As in `batch_size x num_heads`. One place on such an axis is no row of the batch."""


class Tokens(NamedTuple):
    """The input that shows a call's batch and its number of tokens."""

    name: str
    shape: Sizes
    batch_axis: int

    @staticmethod
    def among(inputs: Sequence[TensorSpec], state_sizes: Collection[int | str]) -> "Tokens | None":
        """The batch is the first dimension that the state names too, or else the first of all.

        Inputs after the first matrix do not count, as an encoder's result may share its length with the state.
        """
        candidates: list[Tokens] = []
        for spec in token_inputs(inputs):
            shape = spec.shape or ()
            candidates += (Tokens(spec.name, shape, axis) for axis in range(len(shape[:2])))
            if len(shape) > 1:
                break
        shared = (each for each in candidates if isinstance(each.batch, str) and each.batch in state_sizes)
        return next(shared, candidates[0] if candidates else None)

    @property
    def batch(self) -> int | str:
        return self.shape[self.batch_axis]

    @property
    def axis(self) -> int | None:
        """Of the tokens: the first besides the batch's, unless that has channels and a later one is free."""
        others = [axis for axis in range(len(self.shape)) if axis != self.batch_axis]
        has_channels = bool(others) and isinstance(size := self.shape[others[0]], int) and size > 1
        free = [axis for axis in others if isinstance(self.shape[axis], str)]
        return next(iter(free * has_channels + others), None)


class StateAxes(NamedTuple):
    batch: int | None
    length: int | None
    is_batch_guessed: bool = False
    """Whether another axis could as well be the batch."""


def state_axes(
    shape: Sizes,
    next_shape: Sizes,
    joined: int | None,
    tokens: Tokens | None,
    fed_sizes: Collection[str],
    follows_batch: Callable[[int], bool],
) -> StateAxes:
    """`joined` is the axis along which the model adds rows, if it is seen to.

    `follows_batch` says whether the nodes need an axis to be as long as the batch. It is asked only if names fail.
    """
    named = {axis: size for axis, size in enumerate(shape) if isinstance(size, str) and axis != joined}
    free = [] if any(map(_PRODUCT.search, named.values())) else [*named]
    size = tokens.batch if tokens else None
    batches = [axis for axis in range(len(shape)) if shape[axis] == size and axis != joined]
    is_guessed = False
    if isinstance(size, str):
        if not batches and len(free) > 1:
            batches = [axis for axis in free if next_shape[axis : axis + 1] == (size,)]
            batches = batches or [*filter(follows_batch, free)]
            is_guessed = len(batches) != 1
        batch = next(iter(batches + free), None)
    else:
        batch = batches[0] if len(batches) == 1 or (batches and size == 1) else None
    if joined is not None and isinstance(shape[joined], str):
        return StateAxes(batch, joined, is_guessed)
    unknown = [axis for axis in free if axis != batch and shape[axis] not in fed_sizes]
    if len(unknown) > 1:  # A head's depth may have a name too, but only a length has another in the output.
        renamed = [axis for axis, new in enumerate(next_shape) if isinstance(new, str) and new not in shape]
        unknown = [axis for axis in unknown if axis in renamed]
    return StateAxes(batch, unknown[0] if len(unknown) == 1 else None, is_guessed)
