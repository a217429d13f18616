"""LSTM, GRU and RNN: one GEMM that projects the inputs of all steps, and one layer that loops over the steps."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from halfstep.ir.graph import Node, Shape
from halfstep.ir.sizes.arithmetic import indices, is_fixed
from halfstep.ir.sizes.terms import same
from halfstep.layers.cells import CellWriter
from halfstep.layers.expression import Expr, Watch, apply, cast, literal, load, parameter
from halfstep.layers.kinds import Recurrence
from halfstep.layers.tensor import F32, FLOATS, I8, Tensor, constant
from halfstep.layers.value import Value, plain
from halfstep.ops.builder import Builder, require, require_type
from halfstep.ops.op import BatchRule, Op
from halfstep.ops.operators.elementwise import (
    at_least,
    at_most,
    elu,
    hard_sigmoid,
    leaky_relu,
    less,
    sigmoid,
    softplus,
    tanh,
    where,
)
from halfstep.ops.operators.matmul import multiply, operands_of
from halfstep.ops.types import InvalidNodeError, MisfitError, OnnxRule, Sizing, Types, Values, differ, require_equal

_INPUT, _WEIGHTS, _RECURRENT_WEIGHTS, _BIAS, _LENGTHS, _FIRST_STATE, _PEEPHOLES = 0, 1, 2, 3, 4, 5, 7
_INPUT_NAMES = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
_BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_NEW_GATE = 2  # A GRU's, which follows its update and reset gates.

_Function = Callable[[Expr], Expr]
# Each with the defaults of its alpha and beta, if it takes them. None is where runtimes agree on no default.
_ACTIVATIONS: dict[str, tuple[Callable[..., Expr], tuple[float | None, ...]]] = {
    "affine": (lambda x, alpha, beta: x * alpha + beta, (None, None)),
    "elu": (elu, (1.0,)),
    "hardsigmoid": (hard_sigmoid, (0.2, 0.5)),
    "leakyrelu": (leaky_relu, (0.01,)),
    "relu": (lambda x: at_least(x, 0), ()),
    "scaledtanh": (lambda x, alpha, beta: tanh(x * beta) * alpha, (None, None)),
    "sigmoid": (sigmoid, ()),
    "softplus": (softplus, ()),
    "softsign": (lambda x: x / (apply("abs", x) + 1), ()),
    "tanh": (tanh, ()),
    "thresholdedrelu": (lambda x, alpha: where(less(alpha, x), x, 0), (None,)),
}


class _Activation(NamedTuple):
    formula: Callable[..., Expr]
    parameters: tuple[float | None, ...]

    def of(self, x: Expr) -> Expr:
        return self.formula(x, *self.parameters)


class _Cell(CellWriter):
    """What the three operators' cells are made of."""

    def __init__(self, b: Builder, hidden: int) -> None:
        super().__init__()
        self.b, self._hidden = b, hidden
        self.weights, self._scales = _recurrent_weights(b)

    def part(self, tensor: Tensor, number: int) -> Expr:
        """Of [directions, a multiple of hidden]."""
        return self.vector(tensor.slice(1, indices(number * self._hidden, self._hidden)))

    def product(self, gate: int) -> Expr:
        sums = self.read("product", gate)
        return sums if self._scales is None else sums * self.part(self._scales, gate)

    def gate(self, gate: int) -> Expr:
        return self.read("projected", gate) + self.product(gate)

    def clipped(self, x: Expr) -> Expr:
        limit = self.b.attribute("clip")
        return x if limit is None else at_most(at_least(x, -limit), limit)

    def activations(self, defaults: Sequence[str], directions: int) -> list[_Function]:
        listed = [*_listed_activations(self.b, defaults, directions)]
        return [self._by_direction(*listed[role :: len(defaults)]) for role in range(len(defaults))]

    def _by_direction(self, first: _Activation, second: _Activation | None = None) -> _Function:
        if second is None or second == first:
            return first.of
        direction = self.vector(constant(np.array([[0], [1]], F32)))
        return lambda x: where(less(0, direction), second.of(x), first.of(x))


def _listed_activations(b: Builder, defaults: Sequence[str], directions: int) -> Iterator[_Activation]:
    """Each takes the next alpha and the next beta, if it has a use for them."""
    names, count = b.attribute("activations") or [*defaults] * directions, len(defaults) * directions
    require(len(names) >= count, "it lists too few activations")
    lists = [iter(b.attribute(key, ())) for key in ("activation_alpha", "activation_beta")]
    for name in names[:count]:
        require(name.lower() in _ACTIVATIONS, f"it has an activation called {name}")
        formula, fallbacks = _ACTIVATIONS[name.lower()]
        parameters = tuple(next(given, fallback) for fallback, given in zip(fallbacks, lists, strict=False))
        require(None not in parameters, f"it gives no alpha or beta for its {name}")
        yield _Activation(formula, parameters)


def _write_rnn(cell: _Cell, f: _Function) -> None:
    cell.add_stage(range(1), [f(cell.clipped(cell.gate(0)))])


def _write_gru(cell: _Cell, f: _Function, g: _Function) -> None:
    b, state = cell.b, cell.read("state", 0)
    update, reset = (f(cell.clipped(cell.gate(gate))) for gate in range(_NEW_GATE))
    if b.attribute("linear_before_reset"):
        product = cell.product(_NEW_GATE)
        if b.has_input(_BIAS):
            product = product + cell.part(b.floats(b.input(_BIAS)), 3 + _NEW_GATE)
        gates, new = range(3), cell.read("projected", _NEW_GATE) + reset * product
    else:
        cell.add_stage(range(_NEW_GATE), [reset * state, update])
        gates, new, update = range(_NEW_GATE, 3), cell.gate(_NEW_GATE), cell.read("earlier", 1)
    cell.add_stage(gates, [(literal(1) - update) * g(cell.clipped(new)) + update * state])


def _write_lstm(cell: _Cell, f: _Function, g: _Function, h: _Function) -> None:
    """ONNX's order of gates is input, output, forget and cell. `clip` spares the cell state, as in ONNX Runtime."""
    b, before = cell.b, cell.read("state", 1)

    def gate(number: int, memory: Expr) -> Expr:
        total = cell.gate(number)
        if b.has_input(_PEEPHOLES):
            total = total + cell.part(b.floats(b.input(_PEEPHOLES)), number) * memory
        return f(cell.clipped(total))

    entering = gate(0, before)
    staying = literal(1) - entering if b.attribute("input_forget") else gate(2, before)
    memory = staying * before + entering * g(cell.clipped(cell.gate(3)))
    cell.add_stage(range(4), [gate(1, memory) * h(memory), memory])


class _Kind(NamedTuple):
    gates: int
    states: int
    activations: tuple[str, ...]
    write_cell: Callable[..., None]


_KINDS = {
    "GRU": _Kind(3, 1, ("Sigmoid", "Tanh"), _write_gru),
    "LSTM": _Kind(4, 2, ("Sigmoid", "Tanh", "Tanh"), _write_lstm),
    "RNN": _Kind(1, 1, ("Tanh",), _write_rnn),
}


def _recurrent_weights(b: Builder) -> tuple[Tensor, Tensor | None]:
    """As [directions, hidden, gates * hidden]. Bytes stay so if they have a scale for each product, given second."""
    weights = b.input(_RECURRENT_WEIGHTS)
    tensor, scale = weights.tensor, weights.scale
    is_symmetric = tensor.dtype == I8 and tensor.value is not None and weights.zero_point is None
    if not is_symmetric or scale is None or scale.shape[2:] not in ((), (1,)):
        return b.floats(weights).transpose([0, 2, 1]), None
    return tensor.transpose([0, 2, 1]), constant(np.broadcast_to(scale, (*tensor.shape[:2], 1))[..., 0])


def _side_by_side(weights: Value) -> Value:
    """[directions, outputs, inputs] as one matrix of [inputs, directions * outputs]."""
    directions, outputs, inputs = weights.shape

    def as_matrix(part: np.ndarray | None) -> np.ndarray | None:
        if part is None or not part.ndim:
            return part
        return np.broadcast_to(part, (directions, outputs, part.shape[2])).reshape(directions * outputs, -1)

    tensor = weights.tensor.reshape((directions * outputs, inputs))
    return Value(tensor, weights.dtype, as_matrix(weights.scale), as_matrix(weights.zero_point)).transpose([1, 0])


def _projection_bias(b: Builder, hidden: int) -> Expr:
    """Both halves of the bias, less the part that a GRU's reset gate multiplies."""
    bias = b.stored(b.input(_BIAS), F32)
    directions, width = bias.shape[0], bias.shape[1] // 2
    is_added = np.arange(width) < (_NEW_GATE * hidden if b.attribute("linear_before_reset") else width)
    if (known := bias.value) is not None:
        return parameter((known[:, :width] + np.where(is_added, known[:, width:], 0)).ravel())
    own, recurrent = (load(bias.slice(1, indices(start, width))) for start in (0, width))
    total = b.compute(own + where(parameter(is_added, is_added.dtype), recurrent, 0))
    return load(total.reshape((directions * width,)))


def _projected(b: Builder, hidden: int) -> Tensor:
    """[steps, batch, directions, gates * hidden], in FP32 whatever is multiplied."""
    x, weights = b.input(_INPUT), b.input(_WEIGHTS)
    matrix = _side_by_side(weights)
    shape = (*x.shape[:2], matrix.shape[1])
    bias = _projection_bias(b, hidden) if b.has_input(_BIAS) else None
    sums = multiply(b, operands_of(b, x, matrix, -1), shape)
    projected = b.compute(sums if bias is None else sums + bias, shape).reshape((*shape[:2], *weights.shape[:2]))
    return projected.transpose([1, 0, 2, 3]) if b.attribute("layout") else projected


def _state_axes(b: Builder) -> list[int]:
    """Between ONNX's states and the layer's, which are [batch, directions, hidden], both ways."""
    return [0, 1, 2] if b.attribute("layout") else [1, 0, 2]


def _initial_state(b: Builder, number: int) -> Tensor:
    if not b.has_input(_FIRST_STATE + number):
        return constant(np.zeros((), F32))
    return b.floats(b.input(_FIRST_STATE + number)).transpose(_state_axes(b))


def _zeros(b: Builder, name: str) -> Value:
    """Also what stands for an output that nothing reads."""
    dtype, shape = b.inferred.types[name or b.first_output]
    return plain(constant(np.zeros((), dtype)).expand(shape))


def recurrent(b: Builder) -> list[Value]:
    kind, dtype, backwards = _KINDS[b.node.op], b.input(_INPUT).dtype, _BACKWARDS[b.attribute("direction", "forward")]
    require_type(dtype, FLOATS)
    require(b.attribute("clip", 1) > 0, "its clip is not positive")
    require(is_fixed(*b.input(_RECURRENT_WEIGHTS).shape), "its hidden size is free")
    directions, _, hidden = b.input(_RECURRENT_WEIGHTS).shape
    cell = _Cell(b, hidden)
    kind.write_cell(cell, *cell.activations(kind.activations, directions))
    projected = _projected(b, hidden)
    steps, batch = projected.shape[:2]
    initial = [_initial_state(b, number) for number in range(kind.states)]
    lengths = [b.stored(b.input(_LENGTHS)).reshape((batch, 1, 1))] if b.has_input(_LENGTHS) else []

    names = b.node.outputs
    are_read = [bool(name) and (name in b.graph.consumers or name in b.graph.output_names) for name in names]
    last_states = tuple(number for number, is_read in enumerate(are_read[1:]) if is_read)
    core = Recurrence(tuple(cell.stages), backwards, bool(lengths), are_read[0], last_states)
    history = steps if core.gives_steps else 0
    shape = (history + len(last_states), batch, directions, hidden)
    result = b.layer(core, (projected, cell.weights, *initial, *cell.vectors, *lengths), shape)
    if dtype != F32:
        result = b.compute(cast(load(result), dtype, only_for_storing=True, watch=Watch.BOTH_SIGNS))

    outputs = [_zeros(b, name) for name in names]
    if core.gives_steps:
        axes = [1, 0, 2, 3] if b.attribute("layout") else [0, 2, 1, 3]
        outputs[0] = plain(result.slice(0, indices(0, steps)).transpose(axes))
    for place, number in enumerate(last_states):
        state = result.slice(0, indices(history + place, 1)).reshape(shape[1:])
        outputs[1 + number] = plain(state.transpose(_state_axes(b)))
    return outputs


def of_no_steps(b: Builder) -> list[Value]:
    """The last states are the first."""
    require(same(b.input(_INPUT).shape[b.attribute("layout", 0)], 0), "it works on an empty tensor")
    outputs = [_zeros(b, name) for name in b.node.outputs]
    for number, name in enumerate(b.node.outputs[1:]):
        if name and b.has_input(_FIRST_STATE + number):
            outputs[1 + number] = b.input(_FIRST_STATE + number)
    return outputs


def _wanted_shapes(node: Node, x: Sequence[int | None]) -> list[tuple[int | None, ...]]:
    """Of each input, given that of the first."""
    attributes, hidden = node.attributes, node.attributes["hidden_size"]
    directions, width = len(_BACKWARDS[attributes.get("direction", "forward")]), _KINDS[node.op].gates * hidden
    batch = x[0] if attributes.get("layout") else x[1]
    state = (batch, directions, hidden) if attributes.get("layout") else (directions, batch, hidden)
    weights = [(directions, width, x[2]), (directions, width, hidden), (directions, 2 * width)]
    return [tuple(x), *weights, (batch,), state, state, (directions, 3 * hidden)]


def _recurrent_types(node: Node, types: Types, values: Values, onnx_rule: OnnxRule) -> Types | None:
    """onnx's rule looks only at the first input."""
    attributes = node.attributes
    if attributes.get("direction", "forward") not in _BACKWARDS:
        raise InvalidNodeError(f"its direction is {attributes['direction']!r}")
    if attributes.get("hidden_size", 0) < 1 or attributes.get("layout", 0) not in (0, 1):
        raise InvalidNodeError("it needs a positive hidden_size, and a layout of 0 or 1")
    results, shapes = onnx_rule(types, values), [each and each.shape for each in types]
    if shapes[0] is not None and len(shapes[0]) == 3:
        for name, shape, wanted in zip(_INPUT_NAMES, shapes, _wanted_shapes(node, shapes[0]), strict=False):
            if shape is not None and (len(shape) != len(wanted) or any(map(differ, shape, wanted))):
                raise MisfitError(f"its input {name} must have the shape {list(wanted)}")
    return results


def _recurrent_sizes(s: Sizing) -> list[Shape]:
    wanted: list = _wanted_shapes(s.node, s.shapes[0])
    for shape, sizes in zip(s.shapes[1:], wanted[1:], strict=False):
        for pair in zip(shape or (), sizes, strict=False):
            require_equal(*pair)
    state, layout = wanted[_FIRST_STATE], s.attribute("layout", 0)
    return [(*state[:layout], s.shapes[0][layout], *state[layout:]), state, state]


_recurrent = partial(
    Op,
    translate=recurrent,
    on_empty=of_no_steps,
    type_rule=_recurrent_types,
    size_rule=_recurrent_sizes,
    sized_by="shapes",
    has_weights=True,
    has_recurrent_weights=True,
    batch_rule=BatchRule.RECURRENT,
    channel_axis=-1,
)

OPS = [_recurrent(name) for name in _KINDS]
