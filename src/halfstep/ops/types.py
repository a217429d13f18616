"""What can be known of a tensor before a model runs, and what operators' shape rules share."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Attribute, Node, Shape
from halfstep.ir.sizes.terms import same

PartialShape = tuple[int | None, ...]


class PartialType(NamedTuple):
    """None stands for a size, or a rank, that is not known."""

    dtype: np.dtype
    shape: PartialShape | None


class TensorType(NamedTuple):
    dtype: np.dtype
    shape: Shape


@dataclass(frozen=True)
class Inferred:
    types: dict[str, TensorType]
    """The tensors whose shape is fully known."""
    values: dict[str, np.ndarray]
    """The constants, and what depends only on them and on the inputs' shapes. Large narrow weights are not widened."""
    dtypes: dict[str, np.dtype]
    """The tensors whose element type is known, whether or not their shape is."""
    size_values: dict[str, np.ndarray]
    """What follows from sizes that are terms: arrays of terms, and tables. Layers compute whatever else does."""


class MisfitError(ValueError):
    """The node's inputs have shapes that it cannot take."""


class InvalidNodeError(ValueError):
    """The node has inputs, types or attributes that its operator does not."""


class UnknownValueError(LookupError):
    """A size rule needs an input whose value is not known as terms."""


class Sizing(NamedTuple):
    """What a size rule works from: the node's inputs' whole shapes, and their values, both with terms."""

    node: Node
    shapes: Sequence[Any]
    values: Sequence[Any]

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes.get(name, default)

    def numbers(self, position: int) -> list[Any]:
        """Empty if the input is absent."""
        if position >= len(self.node.inputs) or not self.node.inputs[position]:
            return []
        if not isinstance(value := self.values[position], np.ndarray):
            raise UnknownValueError
        return value.ravel().tolist()


SizeRule = Callable[[Sizing], Shape | list[Shape] | None]
Types = Sequence[PartialType | None]
Values = Sequence[np.ndarray | None]
MaybeShape = PartialShape | None
Shapes = Sequence[Any]
"""A `MaybeShape` for each input of a node. The first is never None."""
ShapeRule = Callable[[Node, Shapes, Values, MaybeShape], MaybeShape]
"""Takes the shapes and values of a node's inputs and onnx's shape for its outputs, and returns the right one."""
OnnxRule = Callable[[Types, Values], Types | None]
TypeRule = Callable[[Node, Types, Values, OnnxRule], Types | None]


def signature(node: Node) -> Hashable:
    """Equal for nodes that compute the same function."""
    attributes = tuple([(key, _hashable(value)) for key, value in node.attributes.items()]) if node.attributes else ()
    return node.op, node.domain, attributes, tuple(map(bool, node.outputs))


def _hashable(value: Attribute) -> Hashable:
    if isinstance(value, int | float | str):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, tuple(value.flat) if value.dtype == object else value.tobytes()
    return tuple(map(_hashable, value)) if isinstance(value, Sequence) else value.SerializeToString()


def is_static(shape: MaybeShape) -> TypeGuard[Shape]:
    return shape is not None and None not in shape


def differ(*sizes: int | None) -> bool:
    known = [size for size in sizes if size is not None]
    return any(size != known[0] for size in known[1:])


def require_equal(*sizes: int) -> None:
    """For terms, this is how a size rule says that the model needs them equal."""
    if differ(*sizes):
        raise MisfitError(f"sizes of {sizes} must be equal")


def check_broadcast(parts: Sequence[PartialShape | None], whole: PartialShape | None) -> None:
    for part in parts:
        pairs = zip((part or ())[::-1], (whole or ())[::-1], strict=False)
        if any(not same(size, 1) and differ(size, wanted) and size != 1 for size, wanted in pairs):
            raise MisfitError(
                f"its scale or bias of {format_shape(part or ())} does not fit {format_shape(whole or ())}"
            )
