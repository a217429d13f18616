"""Asks a plugin's `outputs` function, with sizes that are numbers, terms or not known."""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import numpy as np

from halfstep.errors import ModelError
from halfstep.ir.graph import Node
from halfstep.ir.limits import MAX_RANK
from halfstep.ir.onnx.nodes import describe
from halfstep.ir.sizes.terms import Size
from halfstep.ir.tensors import onnx_type
from halfstep.ops.types import MisfitError, PartialType, Types, is_static

_TRIAL_SIZE = 64
_TRIAL_RANKS = (4, 3, 2, 1)


class TensorInfo(NamedTuple):
    """What `outputs` gets for each input."""

    shape: Any
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)


class _Unknown:
    """A size, or a whole shape. Arithmetic gives another, and whatever needs its value raises."""

    def _absorb(self, *_: object) -> "_Unknown":
        return _Unknown()

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __pow__ = __ceil__ = __floor__ = _absorb
    __floordiv__ = __rfloordiv__ = __truediv__ = __rtruediv__ = __mod__ = __rmod__ = _absorb

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("the size is not known")

    __bool__ = __eq__ = __hash__ = _refuse


def attributes_of(node: Node) -> dict[str, Any]:
    """With copies of the tensors, which the plugin is free to change."""

    def own(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(own, value))
        return value.copy() if isinstance(value, np.ndarray) else value

    return {key: own(value) for key, value in node.attributes.items()}


def output_count(node: Node) -> int:
    """Without the absent ones at the end."""
    return max((at + 1 for at, name in enumerate(node.outputs) if name), default=0)


def output_types(outputs: Callable[..., Any], node: Node, types: Types) -> Types | None:
    """None if too little is known of the inputs. Where all is known, `outputs` refuses them by raising."""
    if (found := _stated(outputs, node, types)) is None:
        return None
    known = [PartialType(dtype, _partial(shape)) for shape, dtype in found]
    return [*known, *[None] * (len(node.outputs) - len(known))]


def may_leave_sizes_open(outputs: Callable[..., Any], node: Node, types: Types) -> bool:
    """Whether `outputs` gives None for a size, which only running the plugin can then tell."""
    if any(name and known is None for name, known in zip(node.inputs, types, strict=True)):
        return True
    try:
        found = _stated(outputs, node, types)
    except MisfitError:
        return False
    return found is None or any(size is None for shape, _ in found if isinstance(shape, tuple) for size in shape)


def _stated(outputs: Callable[..., Any], node: Node, types: Types) -> list[TensorInfo] | None:
    if all(is_static(known.shape) for known in types if known):
        return _ask(outputs, node, [known and TensorInfo(known.shape, known.dtype) for known in types])
    with suppress(MisfitError, ModelError):
        return _ask(outputs, node, [known and _filled(known, _Unknown, None) for known in types])
    # It needs real sizes. Made-up ones tell the types, and the ranks too if those of the inputs are known.
    is_ranked = all(known.shape is not None for known in types if known)
    for rank in _TRIAL_RANKS[: 1 if is_ranked else None]:
        with suppress(MisfitError, ModelError):
            found = _ask(outputs, node, [known and _filled(known, lambda: _TRIAL_SIZE, rank) for known in types])
            return [each._replace(shape=_forgotten(each.shape) if is_ranked else _Unknown()) for each in found]
    return None


def _filled(known: PartialType, size: Callable[[], object], rank: int | None) -> TensorInfo:
    if known.shape is None and rank is None:
        return TensorInfo(_Unknown(), known.dtype)
    shape = (None,) * (rank or 0) if known.shape is None else known.shape
    return TensorInfo(tuple(size() if each is None else each for each in shape), known.dtype)


def _forgotten(shape: Sequence[object]) -> tuple[_Unknown | None, ...]:
    return tuple(None if size is None else _Unknown() for size in shape)


def _partial(shape: Any) -> tuple[int | None, ...] | None:
    return None if isinstance(shape, _Unknown) else tuple(None if isinstance(n, _Unknown) else n for n in shape)


def _ask(outputs: Callable[..., Any], node: Node, inputs: Sequence[TensorInfo | None]) -> list[TensorInfo]:
    try:
        answer = outputs(*inputs, **attributes_of(node))
    except Exception as error:
        raise MisfitError(f"its plugin's `outputs` raised {type(error).__name__}: {error}") from error
    try:
        found = [_read(each) for each in ([answer] if hasattr(answer, "dtype") else answer)]
    except (TypeError, ValueError, KeyError) as error:
        raise ModelError(
            f"The plugin of node {describe(node)} is wrong: its `outputs` must return a list, with a pair of a shape "
            f"and a NumPy type for each output ({error})."
        ) from error
    if not output_count(node) <= len(found) <= len(node.outputs):
        raise ModelError(
            f"The plugin of node {describe(node)} is wrong: its `outputs` lists {len(found)}, and the node has "
            f"{output_count(node)}."
        )
    if any(type(size) is int and size < 0 for shape, _ in found if isinstance(shape, tuple) for size in shape):
        raise MisfitError("its plugin's `outputs` gives a negative size")
    return found


def _read(item: Any) -> TensorInfo:
    shape, dtype = (item.shape, item.dtype) if hasattr(item, "dtype") else item
    if dtype is None:
        raise TypeError("a type is None")
    onnx_type(dtype := np.dtype(dtype))
    if isinstance(shape, _Unknown):
        return TensorInfo(shape, dtype)
    if len(shape) > MAX_RANK:
        raise ValueError(f"a shape has more than {MAX_RANK} axes")
    return TensorInfo(
        tuple(n if n is None or isinstance(n, Size | _Unknown) else operator.index(n) for n in shape), dtype
    )
