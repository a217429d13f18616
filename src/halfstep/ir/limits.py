"""Bounds on what a model may ask for, set far above real use, so that a damaged file fails at once."""

import math
from collections.abc import Sequence

import numpy as np

from halfstep.errors import HalfstepError, ModelError
from halfstep.ir.sizes.terms import same

MAX_NODES = 500_000
MAX_NESTING = 24
MAX_RANK = 32
MAX_TENSOR_BYTES = 32 << 30
MAX_WINDOW = 1 << 20
"""For a window's size, stride, dilation or padding along one axis."""


def check_tensor_size(
    name: str, dtype: np.dtype, shape: Sequence[int], error: type[HalfstepError] = ModelError
) -> None:
    if len(shape) > MAX_RANK:
        raise error(f"Tensor {name!r} has {len(shape)} dimensions, and the limit is {MAX_RANK}.")
    if any(size < 0 for size in shape):
        raise error(f"Tensor {name!r} has a negative size in its shape {list(shape)}.")
    if math.prod(size for size in shape if not same(size, 0)) * dtype.itemsize > MAX_TENSOR_BYTES:
        raise error(f"Tensor {name!r} of shape {list(shape)} is over the limit of {MAX_TENSOR_BYTES >> 30} GiB.")


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise ModelError(f"The model is over the limit of {MAX_NODES:,} nodes. Split it into smaller models.")


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ModelError(f"The model nests subgraphs or functions deeper than the limit of {MAX_NESTING} levels.")
