"""Float 1x1 convolutions, moved to where they meet fewer pixels: before an upsampling, or after an average pooling.

Both of those are linear and leave channels alone, so only rounding changes. A segmentation head that upsamples several
maps, concatenates them and mixes their channels thus mixes each map at its own size, and adds the results.
"""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from halfstep.ir.graph import Shape
from halfstep.ir.sizes.arithmetic import typical
from halfstep.ir.sizes.terms import same
from halfstep.layers.expression import Expr, load, parameter
from halfstep.layers.fusion import Draft
from halfstep.layers.kinds import Concat, Convolution, MatMul, Resample, Window
from halfstep.layers.tensor import F32, Tensor, constant
from halfstep.ops.builder import Builder

_MACS_IN_A_PASS = 24  # Resizing, storing and adding one more value takes as long as so many multiplications.
_WORTH_MOVING = 0.75
_BYTE_SPEEDUP = 4


class Linear(NamedTuple):
    """A tensor as `weights` [C, K] times the channels of `source` [N, K, ...], plus any bias."""

    draft: Draft
    source: Tensor
    weights: np.ndarray
    bias: np.ndarray | None


class _Branch(NamedTuple):
    """Some of a convolution's input channels, with the upsampling and the linear layer that made them."""

    piece: Tensor
    channels: range
    resize: Draft | None
    linear: Linear | None

    @property
    def source(self) -> Tensor:
        return self.linear.source if self.linear else self.resize.inputs[0] if self.resize else self.piece

    @property
    def macs(self) -> int:
        """For each output channel."""
        passes = typical(self.piece.size) // len(self.channels) if self.resize else 0
        return typical(self.source.size) + _MACS_IN_A_PASS * passes


def is_pointwise(window: Window) -> bool:
    return {*window.kernel, *window.strides} == {1} and window.is_unpadded


def convolve_pointwise(b: Builder, x: Tensor, weights: np.ndarray) -> Expr:
    """`weights` is [M, C]."""
    ones = (1,) * (len(x.shape) - 2)
    core, filters = Convolution(Window(ones, ones, ones, ((0, 0),) * len(ones))), weights.reshape(weights.shape + ones)
    return load(b.layer(core, (x, constant(filters, b.first_output)), (x.shape[0], len(weights), *x.shape[2:])))


def with_bias(sums: Expr, bias: np.ndarray | None) -> Expr:
    return sums if bias is None else sums + parameter(bias.reshape(-1, *[1] * (len(sums.shape) - 2)))


def before_upsampling(b: Builder, x: Tensor, filters: np.ndarray) -> Expr | None:
    """The convolution's sums. None if moving it would save little, or if the backend does not want that."""
    branches = _branches(b, x)
    if not any(each.resize for each in branches):
        return None
    linears = [each.linear for each in branches if each.linear]
    macs = len(filters) * sum(each.macs for each in branches)
    macs += sum(typical(each.source.size) * len(each.weights) for each in linears)  # Others may read them too.
    if _BYTE_SPEEDUP * macs <= len(filters) * typical(x.size):
        b.quicker_in_fp32[b.node] = [each.draft for each in linears]
    if not b.abilities.moves_products:
        return None

    # The layers at full size come last and together, so that a depth-first schedule can keep their results in cache.
    weights, moved = filters.reshape(filters.shape[:2]), [each for each in branches if each.resize]
    small = [b.compute(_projected(b, [each], weights)) for each in moved]
    terms = [
        load(b.layer(resize.core, (result, *resize.inputs[1:]), b.shape))
        for each, result in zip(moved, small, strict=True)
        if (resize := each.resize)
    ]
    terms += [_projected(b, [each], weights) for each in branches if each.linear and not each.resize]
    if plain := [each for each in branches if not each.linear and not each.resize]:
        terms.append(_projected(b, plain, weights))
    return reduce(Expr.__add__, terms)


def _branches(b: Builder, x: Tensor) -> list[_Branch]:
    draft = b.fuser.producers.get(x)
    pieces = draft.inputs if draft and draft.core == Concat(1) else (x,)
    branches = []
    for piece, ends in zip(pieces, pairwise(accumulate((each.shape[1] for each in pieces), initial=0)), strict=True):
        if not all(isinstance(end, int) for end in ends):
            return []
        resize = _upsampling(b, piece)
        linear = linear_behind(b, resize.inputs[0] if resize else piece)
        shrinks = linear and linear.weights.shape[1] <= linear.weights.shape[0]
        moved = _Branch(piece, range(*ends), resize, linear if shrinks else None)
        pays = moved.macs < _WORTH_MOVING * typical(piece.size)
        branches.append(moved if pays else _Branch(piece, range(*ends), None, None))
    return branches


def _upsampling(b: Builder, tensor: Tensor) -> Draft | None:
    draft = b.fuser.producers.get(tensor)
    if draft is None or not isinstance(draft.core, Resample) or draft.outputs[tensor].op != "core":
        return None
    return draft if min(draft.core.axes) > 1 and draft.inputs[0].dtype == F32 else None


def _projected(b: Builder, branches: Sequence[_Branch], weights: np.ndarray) -> Expr:
    """What some branches add to the result, before any resize. One that has a linear layer comes alone."""
    spans, linear = tuple(each.channels for each in branches), branches[0].linear

    def own() -> np.ndarray:
        return np.concatenate([weights[:, span.start : span.stop] for span in spans], axis=1)

    def times(right: np.ndarray) -> np.ndarray:
        return b.derived.get(("times", spans), [weights, right], lambda: (own().astype(np.float64) @ right).astype(F32))

    if linear is None:
        x = b.concat([each.source for each in branches], 1)
        return convolve_pointwise(b, x, b.derived.get(("columns", spans), [weights], own))
    sums = convolve_pointwise(b, linear.source, times(linear.weights))
    return with_bias(sums, None if linear.bias is None else times(linear.bias))


def linear_behind(b: Builder, tensor: Tensor) -> Linear | None:
    """The FP32 linear layer or 1x1 convolution whose columns are the tensor's channels, with no more than a bias."""
    draft = b.fuser.producers.get(root := tensor.root)
    if draft is None or not isinstance(draft.core, Convolution | MatMul):
        return None
    (x, filters), core, result = draft.inputs, draft.core, draft.outputs[root]
    if filters.value is None or not x.dtype == filters.dtype == F32:
        return None
    if isinstance(core, Convolution) and core.groups == 1 and is_pointwise(core.window):
        axis, weights = 1, filters.value.reshape(filters.shape[:2])
    elif isinstance(core, MatMul) and len(filters.shape) == 2:
        axis, weights = len(x.shape) - 1, filters.value.T
    else:
        return None
    bias = None
    if result.op == "add":
        result, term = sorted(result.args, key=lambda each: each.op != "core")
        bias, per_channel = term.constant, (len(weights), *[1] * (len(x.shape) - 1 - axis))
        if bias is None or bias.size != len(weights) or bias.shape[-len(per_channel) :] != per_channel:
            return None
    source = _viewed_alike(x, tensor, axis) if result.op == "core" and same(root.shape, draft.shape) else None
    return None if source is None else Linear(draft, source, weights, None if bias is None else bias.ravel())


def _viewed_alike(x: Tensor, tensor: Tensor, axis: int) -> Tensor | None:
    """`x` through the views of a tensor whose root differs from it only along `axis`, if they make that axis 1."""
    shape: Shape = tensor.root.shape
    for view in tensor.views:
        if view.op == "transpose":
            x, axis = x.transpose(view.detail), view.detail.index(axis)
        elif view.op == "reshape":
            whole = math.prod(shape[:axis]), shape[axis]
            places = (at for at, size in enumerate(view.shape) if same((math.prod(view.shape[:at]), size), whole))
            if (place := next(places, None)) is None:
                return None
            x, axis = x.reshape((*view.shape[:place], x.shape[axis], *view.shape[place + 1 :])), place
        else:
            return None
        shape = view.shape
    return x if axis == 1 else None
