"""What the translation of an ONNX node works with."""

from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any

import numpy as np

from halfstep.ir.graph import Graph, Node, Shape
from halfstep.ir.sizes.arithmetic import joined, typical
from halfstep.ir.sizes.terms import same
from halfstep.layers.expression import ROW_OPS, Expr, Watch, cast, load, needed_watch, parameter, substitute, walk
from halfstep.layers.fusion import Draft, Fuser
from halfstep.layers.kinds import Abilities, Concat, Core, Segment
from halfstep.layers.lifting import Lifted, lifted
from halfstep.layers.tensor import F16, F32, FLOATS, I8, Derived, Tensor, constant
from halfstep.layers.value import Value, plain
from halfstep.ops.types import Inferred

_MOST_VIEWS = 32


class UnsupportedError(Exception):
    """This use of an operator has no native layer. The message says why, and ONNX Runtime runs the node."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise UnsupportedError(otherwise)


def require_type(dtype: np.dtype, allowed: Container[np.dtype]) -> None:
    if dtype not in allowed:
        raise UnsupportedError(f"it works on {dtype}")


class Builder:
    def __init__(
        self,
        graph: Graph,
        inferred: Inferred,
        byte_dtype: np.dtype,
        abilities: Abilities,
        derived: Derived,
        watch_of: Callable[[Node], Watch],
    ) -> None:
        self.graph = graph
        self.inferred = inferred
        self.byte_dtype = byte_dtype
        """How the backend stores quantised activations: uint8 or int8."""
        self.abilities = abilities
        self.fuser = Fuser()
        self.values: dict[str, Value] = {}
        self.put_off: dict[str, Callable[[], None]] = {}
        """For a tensor that its readers may do without: what gives it a value, if one asks."""
        self.node: Node
        """The node being translated."""
        self.lifted_nodes: set[Node] = set()
        """The nodes whose formula joined a layer only because its operands were moved."""
        self.bypassed: set[Tensor] = set()
        """The scaled queries and keys whose factor an attention applies to its scores instead."""
        self.quicker_in_fp32: dict[Node, list[Draft]] = {}
        """The convolutions that save more by being moved than by bytes, with the linear layers that they take in."""
        self.derived = derived
        self._watch_of = watch_of
        self._made: dict[Hashable, Tensor] = {}
        self._origins: dict[Tensor, Value] = {}

    def value(self, name: str) -> Value:
        if translate := self.put_off.pop(name, None):
            translate()
        if name not in self.values:
            known = self.inferred.values.get(name)
            self.values[name] = plain(constant(self._table(name) if known is None else known, name))
        return self.values[name]

    def _table(self, name: str) -> np.ndarray:
        terms, dtype = self.inferred.size_values[name], self.inferred.dtypes[name]
        return joined(terms.flat).reshape(terms.shape).astype(dtype) if terms.dtype == object else terms

    def has_input(self, position: int) -> bool:
        return position < len(self.node.inputs) and bool(self.node.inputs[position])

    def uses_later_outputs(self) -> bool:
        """Whether anything reads an output of the node beside its first."""
        return any(name in self.graph.consumers or name in self.graph.output_names for name in self.node.outputs[1:])

    def input(self, position: int) -> Value:
        return self.value(self.node.inputs[position])

    def constant_input(self, position: int) -> np.ndarray | None:
        """None if the input is absent. One that follows from free dimensions holds the program to its value."""
        if not self.has_input(position):
            return None
        name = self.node.inputs[position]
        if (terms := self.inferred.size_values.get(name)) is not None:
            return np.asarray(terms, self.inferred.dtypes[name])
        value = self.input(position)
        require(value.tensor.value is not None, f"its input {self.node.inputs[position]} is not a constant")
        return value.decode(value.tensor.array)

    def sizes_input(self, position: int) -> list[int]:
        """Numbers that may be terms. Empty if the input is absent."""
        terms = self.inferred.size_values.get(self.node.inputs[position]) if self.has_input(position) else None
        array = terms if isinstance(terms, np.ndarray) else self.constant_input(position)
        return [] if array is None else array.ravel().tolist()

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes.get(name, default)

    @property
    def first_output(self) -> str:
        """Of those that are not left out."""
        return next(filter(None, self.node.outputs), "")

    @property
    def shape(self) -> Shape:
        return self.inferred.types[self.node.outputs[0]].shape

    @property
    def dtype(self) -> np.dtype:
        return self.inferred.types[self.node.outputs[0]].dtype

    @property
    def watch(self) -> Watch:
        """For the rounding of the node's result."""
        return self._watch_of(self.node) if self.dtype == F16 else Watch.NOTHING

    def shift_of(self, dtype: np.dtype) -> int:
        """What is added to bytes of a type, and to their zero point, to store them in the backend's type."""
        return 0 if dtype == self.byte_dtype else 128 if dtype == I8 else -128

    def once(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def layer(self, core: Core, inputs: Sequence[Tensor], shape: Shape, dtype: np.dtype = F32) -> Tensor:
        return self.fuser.add_layer(core, inputs, shape, dtype, self.first_output)

    def concat(self, pieces: Sequence[Tensor], axis: int) -> Tensor:
        if len(pieces) == 1:
            return pieces[0]
        shape = list(pieces[0].shape)
        shape[axis] = sum(piece.shape[axis] for piece in pieces)
        return self.layer(Concat(axis), pieces, tuple(shape), pieces[0].dtype)

    def pieces_of(self, tensor: Tensor) -> tuple[int, tuple[Tensor, ...]] | None:
        """The axis and the pieces of a concatenation, unless it is a roll through which a formula can reach a layer."""
        draft = self.fuser.producers.get(tensor)
        if draft is None or type(draft.core) is not Concat or self._lifted(load(tensor)):
            return None
        return draft.core.axis, draft.inputs

    def compute(self, expr: Expr, shape: Shape | None = None, finish: Callable[[Expr], Expr] | None = None) -> Tensor:
        """Store an expression, expanded to `shape`.

        One that treats all elements alike moves up through views. Any other does so if it then joins a layer.
        """
        result_shape, views = expr.shape if shape is None else shape, []
        if tensor := _sole_view(expr):
            source = tensor
            while source.source and source.view and self._lifts_through(source, source.source, expr):
                views.append(source.view)
                source = source.source
            expr = substitute(expr, lambda t: load(source) if t is tensor else parameter(t.array.reshape(()), t.dtype))
        if moved := self._lifted(expr):
            self.lifted_nodes.add(self.node)
            result = self.fuser.compute(moved.expr, moved.expr.shape, self.first_output, finish)
            result = moved.moved_back(self.fuser, result)
        else:
            result = self.fuser.compute(expr, expr.shape, self.first_output, finish)
        for view in reversed(views):
            result = result.viewed(view)
        return result.expand(result_shape)

    def _lifted(self, expr: Expr) -> Lifted | None:
        return lifted(self.fuser, expr) if self.abilities.moves_operands else None

    def _lifts_through(self, view: Tensor, source: Tensor, expr: Expr) -> bool:
        """What a slice drops is computed in vain, which pays only if it is little and a layer is saved.

        It is never watched, as its overflow would be no fault.
        """
        if (view.view and view.view.op != "slice") or same(view.size, source.size):
            return True
        if expr.op == "cast" and needed_watch(expr.args[0], expr.number):
            return False
        draft = self.fuser.producers.get(source.root)
        is_little = 2 * typical(view.size) > typical(source.size)
        return is_little and draft is not None and not isinstance(draft.core, Concat | Segment)

    def result(self, expr: Expr, shape: Shape | None = None) -> Value:
        """The node's output, in its type."""
        narrowed = cast(expr, self.dtype, only_for_storing=True, watch=self.watch)
        return plain(self.compute(narrowed, self.shape if shape is None else shape))

    def filled(self, number: float) -> Value:
        """The node's output, with this in every element."""
        return plain(constant(np.array(number, self.dtype)).expand(self.shape))

    def shallow(self, value: Value) -> Value:
        """The value copied, if it is at the end of so many views that following them would be slow.

        So is the result of a node that is set apart and has no layer yet.
        """
        tensor = value.tensor
        if self.fuser.apart and self.fuser.last is None and tensor.value is None and not tensor.opaque:
            return value.over(self.fuser.compute(load(tensor), tensor.shape, self.node.outputs[0]))
        if tensor.source is None or len(tensor.views) <= _MOST_VIEWS:
            return value
        return value.over(self.fuser.compute(load(tensor), tensor.shape, tensor.name))

    def stored(self, value: Value, dtype: np.dtype | None = None, watch: Watch = Watch.BOTH_SIGNS) -> Tensor:
        """A tensor that holds the value itself, with no scale or zero point left to apply."""
        dtype = dtype or value.dtype
        if value.tensor.dtype == dtype and value.scale is None and value.zero_point is None:
            return value.tensor
        if (weights := value.tensor.value) is not None:
            decoded = self.derived.get((dtype, value.encoding), [weights], lambda: value.decode(weights).astype(dtype))
            return constant(decoded, value.tensor.name)
        key = value.tensor, value.encoding, dtype, watch
        tensor = self.once(key, lambda: self.compute(cast(value.expression(), dtype, watch=watch), value.shape))
        self._origins[tensor] = value
        return tensor

    def origin_of(self, value: Value) -> Value:
        """The narrow value that a float32 one was decoded from, if it was."""
        return self._origins.get(value.tensor, value) if value.is_plain and value.dtype == F32 else value

    def floats(self, value: Value) -> Tensor:
        """The value as a tensor that a float core can read."""
        require_type(value.dtype, FLOATS)
        if value.tensor.dtype not in FLOATS and value.is_uniform and (pieces := self.pieces_of(value.tensor)):
            axis, tensors = pieces
            if not any(each.root in self.fuser.producers for each in tensors):  # Each is copied in, so widen it then.
                widened = [self.stored(value.over(each), F32) for each in tensors]
                return self.once((value.tensor, value.encoding, "pieces"), lambda: self.concat(widened, axis))
        return value.tensor if value.tensor.dtype in FLOATS and value.scale is None else self.stored(value, F32)

    def uniform(self, value: Value) -> Value:
        """The value with one scale for all its elements, so that they can be moved freely."""
        return value if value.is_uniform else plain(self.stored(value))


def _sole_view(expr: Expr) -> Tensor | None:
    """The view that the expression reads, if all else that it reads is single numbers and it has no row operation."""
    view = None
    for part in walk([expr]):
        tensor = part.tensor
        if tensor is None:
            if part.op in ROW_OPS:
                return None
        elif tensor.source is not None and view in (None, tensor):
            view = tensor
        elif tensor.value is None or tensor.value.size > 1:
            return None
    return view if view and same(view.shape, expr.shape) else None
