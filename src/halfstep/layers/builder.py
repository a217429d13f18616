"""What the translation of an ONNX node works with."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from halfstep.layers.expression import Expr, cast, load, parameter, substitute, walk
from halfstep.layers.fusion import Fuser
from halfstep.layers.kinds import Concat, Core
from halfstep.layers.tensor import F32, FLOATS, Tensor, constant, identity_of
from halfstep.layers.value import Value, plain
from halfstep.model.graph import Graph, Node, Shape
from halfstep.model.shapes import Inferred

T = TypeVar("T")


class UnsupportedError(Exception):
    """This use of an operator has no native layer. The message says why, and ONNX Runtime runs the node."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise UnsupportedError(otherwise)


class Builder:
    def __init__(self, graph: Graph, inferred: Inferred, byte_dtype: np.dtype, derived: dict[Hashable, Any]) -> None:
        self.graph = graph
        self.inferred = inferred
        self.byte_dtype = byte_dtype
        """How the backend stores quantised activations: uint8 or int8."""
        self.fuser = Fuser()
        self.values: dict[str, Value] = {}
        self.node: Node
        """The node being translated."""
        self._derived = derived
        self._stored: dict[tuple[Value, np.dtype], Tensor] = {}
        self._origins: dict[Tensor, Value] = {}

    def value(self, name: str) -> Value:
        if name not in self.values:
            self.values[name] = plain(constant(self.inferred.values[name], name))
        return self.values[name]

    def has_input(self, position: int) -> bool:
        return position < len(self.node.inputs) and bool(self.node.inputs[position])

    def input(self, position: int) -> Value:
        return self.value(self.node.inputs[position])

    def constant_input(self, position: int) -> np.ndarray | None:
        """None if the input is absent."""
        if not self.has_input(position):
            return None
        value = self.input(position)
        require(value.tensor.value is not None, f"its input {self.node.inputs[position]} is not a constant")
        return value.decode(value.tensor.array)

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes.get(name, default)

    @property
    def shape(self) -> Shape:
        return self.inferred.types[self.node.outputs[0]].shape

    @property
    def dtype(self) -> np.dtype:
        return self.inferred.types[self.node.outputs[0]].dtype

    def derive(self, how: Hashable, weights: np.ndarray, make: Callable[[], T]) -> T:
        """Something computed from weights, once for all input shapes."""
        key = how, identity_of(weights)
        if key not in self._derived:
            self._derived[key] = weights, make()
        return self._derived[key][1]

    def layer(self, core: Core, inputs: Sequence[Tensor], shape: Shape, dtype: np.dtype = F32) -> Tensor:
        return self.fuser.add_layer(core, inputs, shape, dtype, self.node.outputs[0])

    def concat(self, pieces: Sequence[Tensor], axis: int) -> Tensor:
        if len(pieces) == 1:
            return pieces[0]
        shape = list(pieces[0].shape)
        shape[axis] = sum(piece.shape[axis] for piece in pieces)
        return self.layer(Concat(axis), pieces, tuple(shape), pieces[0].dtype)

    def pieces_of(self, tensor: Tensor) -> tuple[int, tuple[Tensor, ...]] | None:
        """The axis and the pieces, if the tensor is a concatenation."""
        draft = self.fuser.producers.get(tensor)
        return (draft.core.axis, draft.inputs) if draft and isinstance(draft.core, Concat) else None

    def compute(self, expr: Expr, shape: Shape | None = None, finish: Callable[[Expr], Expr] | None = None) -> Tensor:
        """Store an expression. One that treats all elements alike moves up through reshapes and transposes, to fuse."""
        shape = expr.shape if shape is None else shape
        parts = walk([expr])
        varying = {part.tensor for part in parts if part.tensor is not None and part.tensor.value is None}
        scalars_only = all(part.constant is None or part.constant.size == 1 for part in parts)
        if len(varying) == 1 and scalars_only and not any(part.op.startswith("row_") for part in parts):
            (tensor,) = varying
            source, view = tensor.source, tensor.view
            if source and view and view.op in ("reshape", "transpose") and tensor.shape == shape:
                moved = substitute(
                    expr, lambda t: load(source) if t is tensor else parameter(t.array.reshape(()), t.dtype)
                )
                return self.compute(moved, source.shape, finish).viewed(view)
        return self.fuser.compute(expr, shape, self.node.outputs[0], finish)

    def result(self, expr: Expr, shape: Shape | None = None) -> Value:
        """The node's output, rounded to its type."""
        return plain(self.compute(cast(expr, self.dtype), self.shape if shape is None else shape))

    def stored(self, value: Value, dtype: np.dtype | None = None) -> Tensor:
        """A tensor that holds the value itself, with no scale or zero point left to apply."""
        dtype = dtype or value.dtype
        if value.tensor.dtype == dtype and value.scale is None and value.zero_point is None:
            return value.tensor
        if (weights := value.tensor.value) is not None:
            how = (
                "decoded",
                dtype,
                *(None if part is None else part.tobytes() for part in (value.scale, value.zero_point)),
            )
            return constant(self.derive(how, weights, lambda: value.decode(weights).astype(dtype)), value.tensor.name)
        if (value, dtype) not in self._stored:
            self._stored[value, dtype] = self.compute(cast(value.expression(), dtype), value.shape)
            self._origins[self._stored[value, dtype]] = value
        return self._stored[value, dtype]

    def origin_of(self, value: Value) -> Value:
        """The narrow value that a float32 one was decoded from, if it was."""
        return self._origins.get(value.tensor, value) if value.is_plain and value.dtype == F32 else value

    def floats(self, value: Value) -> Tensor:
        """The value as a tensor that a float core can read."""
        require(value.dtype in FLOATS, f"it works on {value.dtype}")
        return value.tensor if value.tensor.dtype in FLOATS else self.stored(value, F32)

    def uniform(self, value: Value) -> Value:
        """The value with one scale for all its elements, so that they can be moved freely."""
        return value if value.is_uniform else plain(self.stored(value))
