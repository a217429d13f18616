"""Operators that make, move or pick elements."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch

from halfstep.frontend.assembly import END
from halfstep.frontend.aten.elementwise import scaled
from halfstep.frontend.aten.translation import Translation, translates
from halfstep.frontend.aten.values import Number, Operand, Size, Tensor, UntranslatableError, fixed


@translates("full", "full_like", "fill.Scalar", "fill.Tensor", "copy")
def _fill(t: Translation, _: object, value: Operand, *__: object, **___: object) -> str:
    return t.expand(t.read(value), t.shape)


@translates("scalar_tensor")
def _scalar(t: Translation, value: Number, **_: object) -> str:
    return t.read(value)


@translates("empty", "empty_like", "empty_strided", "empty_permuted")
def _empty(t: Translation, *_: object, **__: object) -> str:
    return t.expand(t.read(0), t.shape)


@translates("arange.start_step", widens=True)
def _range(t: Translation, start: Number, _: Number, step: Number, **__: object) -> str:
    steps = scaled(t, t.cast(t.count_to(t.shape[0]), t.dtype), step)
    return steps if start == 0 else t.add("Add", steps, t.read(start))


@translates("iota", widens=True)
def _iota(t: Translation, length: Size, *, start: Size, step: Size, **_: object) -> str:
    return _range(t, start, length, step)


@translates("view.default", "_unsafe_view", "squeeze", "unsqueeze")
def _reshape(t: Translation, x: Tensor, *_: object) -> str:
    return x.name if x.shape == t.shape else t.reshape(x.name, t.shape)


@translates("expand")
def _expand(t: Translation, x: Tensor, *_: object, **__: object) -> str:
    return x.name if x.shape == t.shape else t.expand(x.name, t.shape)


@translates("permute")
def _permute(t: Translation, x: Tensor, order: Sequence[int]) -> str:
    return t.transpose(x.name, [axis % x.rank for axis in order])


@translates("repeat")
def _repeat(t: Translation, x: Tensor, counts: Sequence[Size]) -> str:
    return t.add("Tile", t.reshape(x.name, [1] * (len(counts) - x.rank) + [*x.shape]), t.integers(counts))


@translates("flip")
def _flip(t: Translation, x: Tensor, axes: Sequence[int]) -> str:
    flipped = x.name
    for axis in axes if x.rank else ():
        flipped = t.slice(flipped, axis, -1, -END, -1)
    return flipped


@translates("cat")
def _concatenate(t: Translation, parts: Sequence[Tensor], axis: int) -> str:
    """An empty vector may stand beside tensors of any rank."""
    kept = [t.read(part) for part in parts if 0 not in part.shape]
    return t.add("Concat", *kept, axis=axis) if kept else _empty(t)


@translates("constant_pad_nd")
def _pad(t: Translation, x: Tensor, amounts: Sequence[Size], value: Number) -> str:
    backwards = [*amounts, *[0] * (2 * x.rank - len(amounts))][::-1]
    return t.add("Pad", x.name, t.integers(backwards[1::2] + backwards[::2]), t.read(value))


@translates("slice.Tensor")
def _slice(t: Translation, x: Tensor, axis: int, start: Size | None, end: Size | None, step: Size) -> str:
    return x.name if x.shape == t.shape else t.slice(x.name, axis, start or 0, END if end is None else end, step)


@translates("select.int")
def _select(t: Translation, x: Tensor, axis: int, index: Size) -> str:
    return t.add("Gather", x.name, t.read(index, torch.int64), axis=axis)


@translates("split_with_sizes")
def _split(t: Translation, x: Tensor, sizes: Sequence[Size], axis: int) -> list[str]:
    return [t.slice(x.name, axis, start, end) for start, end in pairwise([0, *accumulate(sizes)])]


@translates("unfold")
def _windows(t: Translation, x: Tensor, axis: int, length: Size, step: Size) -> str:
    if not x.rank:
        return t.expand(x.name, t.shape)
    axis %= x.rank
    starts = t.reshape(t.add("Mul", t.count_to(t.shape[axis]), t.read(step, torch.int64)), [t.shape[axis], 1])
    windows = t.add("Gather", x.name, t.add("Add", starts, t.count_to(length)), axis=axis)
    return t.transpose(windows, [*range(axis + 1), *range(axis + 2, x.rank + 1), axis + 1])


@translates("slice_scatter")
def _replace_slice(
    t: Translation, x: Tensor, part: Tensor, axis: int, start: Size | None, end: Size | None, step: Size
) -> str:
    if step == 1:
        after = t.slice(t.slice(x.name, axis, start or 0, END), axis, part.shape[axis], END)
        return t.add("Concat", t.slice(x.name, axis, 0, start or 0), t.read(part), after, axis=axis)
    places = t.slice(t.count_to(x.shape[axis]), 0, start or 0, END if end is None else end, step)
    places = t.reshape(places, [part.shape[axis]] + [1] * (x.rank - 1 - axis % x.rank))
    return t.add("ScatterElements", x.name, t.expand(places, part.shape), t.read(part), axis=axis)


@translates("select_scatter")
def _replace_selection(t: Translation, x: Tensor, part: Tensor, axis: int, index: Size) -> str:
    shape = (*x.shape[: axis % x.rank], 1, *x.shape[axis % x.rank + 1 :])
    return _replace_slice(t, x, Tensor(t.reshape(part.name, shape), part.dtype, shape), axis, index, None, 1)


def _never_negative(t: Translation, x: Tensor, axis: int, index: Tensor) -> str:
    """ONNX would count such an index from the end, where PyTorch refuses it. So it is moved out of range."""
    if not x.rank or not index.rank:
        raise UntranslatableError("a tensor of no axes in a gather or a scatter")
    is_negative = t.add("Less", index.name, t.read(0, index.dtype))
    return t.add("Where", is_negative, t.read(x.shape[axis], index.dtype), index.name)


@translates("index_select")
def _index_select(t: Translation, x: Tensor, axis: int, index: Tensor) -> str:
    vector = index if index.rank else Tensor(t.reshape(index.name, [1]), index.dtype, (1,))
    picked = t.add("Gather", x.name, _never_negative(t, x, axis, vector), axis=axis)
    return picked if index.rank else t.reshape(picked, t.shape)


@translates("embedding")
def _embedding(t: Translation, table: Tensor, index: Tensor, *_: object) -> str:
    return _index_select(t, table, 0, index)


@translates("gather")
def _gather(t: Translation, x: Tensor, axis: int, index: Tensor, **_: object) -> str:
    return t.add("GatherElements", x.name, _never_negative(t, x, axis, index), axis=axis)


@translates("scatter.src", "scatter.value")
def _scatter(t: Translation, x: Tensor, axis: int, index: Tensor, source: Operand, reduction: str = "none") -> str:
    places, updates = _never_negative(t, x, axis, index), t.read(source)
    if isinstance(source, Tensor) and source.rank:
        updates = t.add("Slice", updates, t.integers([0] * index.rank), t.integers(index.shape))
    else:
        updates = t.expand(updates, index.shape)
    return t.add("ScatterElements", t.read(x), places, updates, axis=axis, reduction=reduction)


@translates("scatter_add", widens=True)
def _scatter_add(t: Translation, x: Tensor, axis: int, index: Tensor, source: Tensor) -> str:
    return _scatter(t, x, axis, index, source, "add")


class _Indices:
    """Tensors that index some axes together, as in NumPy's advanced indexing."""

    def __init__(self, x: Tensor, indices: Sequence[Tensor | None]) -> None:
        self.by_axis = {axis: index for axis, index in enumerate(indices) if index}
        if any(index.dtype in (torch.bool, torch.uint8) for index in self.by_axis.values()):
            raise UntranslatableError("a size that only the data knows")
        axes, rank = list(self.by_axis), max(index.rank for index in self.by_axis.values())
        self.shapes = [(1,) * (rank - index.rank) + index.shape for index in self.by_axis.values()]
        self.shape = [next((size for size in sizes if size != 1), 1) for sizes in zip(*self.shapes, strict=True)]
        self.are_adjacent = axes[-1] - axes[0] == len(axes) - 1
        others = [axis for axis in range(x.rank) if axis not in axes]
        self.indexed_first = axes + others
        """The order of the data's axes that GatherND and ScatterND need."""
        self.rest = [x.shape[axis] for axis in others]
        before = axes[0] if self.are_adjacent else 0
        self.result_order = [*range(rank, rank + before), *range(rank), *range(rank + before, rank + len(others))]
        """From their order of the picked elements' axes to PyTorch's."""

    @property
    def form_a_grid(self) -> bool:
        """Whether each has an axis of the result to itself, in order, as when an image is resized or padded."""
        is_along_own = (math.prod(shape) == shape[place] for place, shape in enumerate(self.shapes))
        return self.are_adjacent and len(self.shape) == len(self.shapes) and all(is_along_own)

    def stacked(self, t: Translation) -> str:
        spread = (t.expand(t.read(index, torch.int64), self.shape) for index in self.by_axis.values())
        return t.add("Concat", *(t.reshape(each, [*self.shape, 1]) for each in spread), axis=-1)


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


@translates("index.Tensor", "_unsafe_index")
def _index(t: Translation, x: Tensor, indices: Sequence[Tensor | None]) -> str:
    given, picked = _Indices(x, indices), x.name
    if len(given.by_axis) == 1 or given.form_a_grid:
        for axis, index in given.by_axis.items():
            places = index.name if len(given.by_axis) == 1 else t.reshape(index.name, [math.prod(index.shape)])
            picked = t.add("Gather", picked, places, axis=axis)
        return picked
    picked = t.add("GatherND", t.transpose(x.name, given.indexed_first), given.stacked(t))
    return t.transpose(picked, given.result_order)


@translates("index_put", "_unsafe_index_put", widens=True)
def _index_put(t: Translation, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, adds: bool) -> str:
    *skipped, last = indices
    if last and last.dtype == torch.bool and not any(skipped) and math.prod(values.shape) == 1 and not adds:
        mask = t.reshape(last.name, [*last.shape, *[1] * (x.rank - len(skipped) - last.rank)])
        return t.add("Where", mask, t.reshape(t.read(values), ()), t.read(x))
    given = _Indices(x, indices)
    shape = [[*given.shape, *given.rest][axis] for axis in given.result_order]
    updates = t.expand(t.reshape(t.read(values), values.shape[max(values.rank - len(shape), 0) :]), shape)
    operands = t.transpose(t.read(x), given.indexed_first), given.stacked(t)
    updates = t.transpose(updates, inverse(given.result_order))
    result = t.add("ScatterND", *operands, updates, reduction="add" if adds else "none")
    return t.transpose(result, inverse(given.indexed_first))


@translates("grid_sampler_2d", "grid_sampler_3d", widens=True)
def _sample_grid(t: Translation, x: Tensor, grid: Tensor, mode: int, padding: int, aligns_corners: bool) -> str:
    return t.add(
        "GridSample",
        t.read(x),
        t.read(grid),
        mode=("linear", "nearest", "cubic")[fixed(mode)],
        padding_mode=("zeros", "border", "reflection")[fixed(padding)],
        align_corners=int(aligns_corners),
    )
