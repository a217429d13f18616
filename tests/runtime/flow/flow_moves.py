"""Moves in which the data decides a size, a branch or a count of steps."""

import numpy as np

from halfstep.layers.tensor import BOOL, F32, I32, I64
from tests.runtime.flow.flow_graphs import RandomBody
from tests.runtime.free_graphs import in_trials
from tests.runtime.free_moves import FREE_MOVES, on_sizes, size, vector
from tests.runtime.random_graphs import RejectedError
from tests.runtime.random_moves import cast, limited

_SIZE_MOVES, _CONTROL_MOVES = [], []
FLOW_MOVES = (FREE_MOVES, FREE_MOVES, _SIZE_MOVES, _SIZE_MOVES, _CONTROL_MOVES)


def move(moves, weight=1, ranks=range(1, 6), floats=False):
    def register(function):
        moves.extend([limited(function, ranks, floats)] * weight)
        return function

    return register


def as_float(n, x):
    return x if n.dtype(x) == F32 else n.aside(cast(n, x, F32))


def flattened(n, x):
    return on_sizes(n, "Reshape", x, [-1])


def summary(n, x):
    """One number."""
    return on_sizes(n, "ReduceSum", on_sizes(n, "Mul", as_float(n, x), 0.05), keepdims=0)


def mask(n, x):
    return on_sizes(n, "Greater", as_float(n, x), n.pick(0.1, 0.7, 1.9))


def count(n, x):
    """A vector of one small number, which is 0 in some trials."""

    def given():
        return n.free_input([1], lambda sizes: n.random.integers(0, 5, sizes))

    def counted():
        total = on_sizes(n, "ReduceSum", flattened(n, n.aside(cast(n, mask(n, x), I64))))
        return on_sizes(n, n.pick("Mod", "Min"), total, [n.pick(3, 5)])

    def found():
        return on_sizes(n, "Mod", size(n, on_sizes(n, "NonZero", flattened(n, mask(n, x))), 1), [4])

    def narrow():
        return n.aside(cast(n, n.free_input([1], lambda sizes: n.random.uniform(0, 5, sizes).astype(dtype)), I64))

    def derived():
        op, other = n.pick(("Add", [1]), ("Mul", [2]), ("Div", [2]), ("Min", n.pick(*n.counts)), ("Max", [1]))
        return on_sizes(n, op, n.pick(*n.counts), other)

    dtype = n.pick(F32, I32)
    if n.counts and n.chance(0.3):
        return n.pick(*n.counts)
    n.counts.append(n.pick(given, given, counted, found, narrow, *[derived] * bool(n.counts))())
    return n.counts[-1]


def number(n, x):
    return on_sizes(n, "Squeeze", count(n, x))


@move(_SIZE_MOVES, 2)
def non_zero(n, x):
    places = n.NonZero(n.pick(mask(n, x), x))
    if n.chance(0.7):
        n.GatherND(x, on_sizes(n, "Transpose", places))


@move(_SIZE_MOVES, 2)
def compress(n, x):
    if n.chance(0.3):
        return n.Compress(x, flattened(n, mask(n, x)))
    axis = n.axis(x)
    return n.Compress(x, n.free_input([n.shape(x)[axis]], lambda sizes: n.random.random(sizes) < 0.4), axis=axis)


@move(_SIZE_MOVES, 2)
def ranged(n, x):
    bounds = n.pick([0, None, 1], [None, 4, 1], [None, -1, -1], [None, None, 1], [-1, None, 2])
    bounds = [number(n, x) if each is None else n.constant(each) for each in bounds]
    if n.chance(0.25):
        bounds = [on_sizes(n, "Mul", as_float(n, each), 0.5) for each in bounds]
    steps = n.Range(*bounds)
    if n.chance(0.3):
        return n.Gather(x, steps, axis=n.axis(x))
    return n.Mul(on_sizes(n, "Unsqueeze", x, [-1]), n.aside(cast(n, steps, n.dtype(x))))


@move(_SIZE_MOVES, 3)
def cut(n, x):
    def bound(*fixed):
        return n.pick(lambda: count(n, x), lambda: on_sizes(n, "Sub", [n.pick(0, 2)], count(n, x)), lambda: fixed)()

    step = n.pick(1, 1, 2, -1, None) or on_sizes(n, "Add", count(n, x), [1])
    n.Slice(x, bound(-1 if step == -1 else 0), bound(-99 if step == -1 else 2**63 - 1), [n.axis(x)], vector(n, step))


@move(_SIZE_MOVES, 2)
def reshape(n, x):
    """Into a number of rows that divides it, or to a shape in which the data may put 0 or -1."""
    if n.chance(0.4):
        first = n.free_input([1], lambda sizes: n.random.integers(0, 2, sizes))
        return n.Reshape(x, vector(n, first, on_sizes(n, "Sub", n.pick(first, [0]), n.pick([1], [1], first)), 1))
    rows = on_sizes(n, "Add", count(n, x), [1])
    whole = on_sizes(n, "Mul", on_sizes(n, "Div", size(n, flat := flattened(n, x), 0), rows), rows)
    return n.Reshape(on_sizes(n, "Slice", flat, [0], whole), vector(n, *n.pick([rows, -1], [-1, rows])))


@move(_SIZE_MOVES, 2, range(5))
def repeat(n, x):
    ones = [1] * len(n.shape(x))
    n.pick(
        *[lambda: n.Expand(x, vector(n, count(n, x), *ones))] * 2,
        lambda: n.Tile(x, vector(n, *ones[1:], count(n, x))),
        lambda: n.Add(as_float(n, x), on_sizes(n, "ConstantOfShape", vector(n, count(n, x), *ones))),
    )()


@move(_SIZE_MOVES, 2)
def top_k(n, x):
    axis = n.axis(x)
    wanted = on_sizes(n, "Min", count(n, x), size(n, x, axis))
    n.TopK(x, wanted, axis=axis, largest=n.pick(0, 1), outputs=2)


@move(_SIZE_MOVES, 2)
def pad(n, x):
    amounts, mode = [0] * 2 * len(n.shape(x)), n.pick("constant", "constant", "edge", "reflect")
    for _ in range(n.integer(1, 2)):
        amounts[n.integer(0, len(amounts) - 1)] = on_sizes(n, "Sub", count(n, x), [n.pick(0, int(mode == "constant"))])
    n.Pad(x, vector(n, *amounts), mode=mode)


def condition(n, x):
    return n.pick(
        lambda: n.free_input(n.pick([], [1]), lambda sizes: np.asarray(n.random.random(sizes) < 0.5)),
        lambda: on_sizes(n, "Greater", summary(n, x), 0.01),
        lambda: on_sizes(n, "Less", count(n, x), [2]),
        lambda: on_sizes(n, n.pick("Greater", "Equal"), size(n, x, n.axis(x)), [n.pick(0, 1, 1, 4)]),
        lambda: on_sizes(n, "Equal", on_sizes(n, "Mod", on_sizes(n, "Size", x), n.pick(2, 3)), 0),
    )()


@move(_CONTROL_MOVES, 3, range(6))
def branch(n, x):
    """The branches' results may differ in shape and rank, and one that is not taken may not fit its inputs."""
    is_true, outputs, bodies = condition(n, x), n.pick(1, 1, 2), {}
    for key, side in (("then_branch", True), ("else_branch", False)):
        body = RandomBody(n)
        results = [body.grow(n.integer(0, 3), x), body.pick(*body.pool, body.constant([1.5]))][:outputs]
        bodies[key] = body, [as_float(body, each) for each in results]
        body.require_trials(lambda trial, side=side: trial.known[is_true].value.item() == side)
    n.control("If", is_true, bodies=bodies, outputs=outputs)


def next_state(body, state, y):
    """It has the state's shape and stays small. A Tanh of it all would make ties for later steps."""
    is_alike = [*map(in_trials, body.shape(y))] == [*map(in_trials, body.shape(state))] and body.is_steady
    change = as_float(body, y) if is_alike else summary(body, y)
    return body.Add(body.Mul(state, 0.7), body.Tanh(change))


def step_of(body, x):
    """Random moves. Notes whether their sizes are the same at every step."""
    body.is_steady = body.chance(0.5)
    body.moves = (FREE_MOVES,) if body.is_steady else body.moves
    return body.grow(body.integer(1, 3), x)


@move(_CONTROL_MOVES, 3, range(5))
def loop(n, x):
    x, nothing = as_float(n, x), n.constant(np.zeros(0, F32))
    steps = n.pick(lambda: n.constant(n.integer(1, 3)), lambda: number(n, x), lambda: None)()
    goes_on = n.pick(lambda: None, lambda: n.constant(True), lambda: on_sizes(n, "Squeeze", condition(n, x)))()
    goes_on = goes_on or (None if steps else n.constant(True))
    body = RandomBody(n)
    step = body.own_input(x, lambda _: np.zeros((), I64), [])
    again = body.own_input(x, lambda _: np.ones((), BOOL), [])
    state, other, joined = body.own_input(x), body.own_input(x), body.own_input(nothing)
    body.pool += [other, state]
    body.counts.append(on_sizes(body, "Unsqueeze", step, [0]))
    y = step_of(body, state)
    after = next_state(body, state, y)
    if goes_on and (not steps or n.chance(0.5)):
        again = body.Less(step, body.pick(lambda: 2, lambda: on_sizes(body, "Min", number(body, after), 3))())
    carried = [*n.pick([after, other], [after, state], [other, after], [after, x]), None]
    carried[2] = body.Concat(joined, flattened(body, as_float(body, y)), axis=0)
    stacked = n.pick([], [after], [step, y] if body.is_steady else [step])
    body.require_trials()
    bodies = {"body": (body, [again, *carried, *stacked])}
    results = n.control("Loop", steps, goes_on, x, x, nothing, bodies=bodies, outputs=3 + len(stacked))
    for name in results[3:]:
        if not all(len(each) for each in n.live_values(name)):  # ONNX Runtime guesses the shape of no steps.
            n.Reshape(n.aside(name), [-1])
    n.pool.append(n.pick(*(name for name in results if name in n.pool)))


def stacking_axis(body, y):
    """ONNX Runtime ends the process if it has to transpose an empty stack."""
    rank = len(body.shape(y))
    return body.integer(-rank - 1, rank) if all(each.size for each in body.live_values(y)) else 0


@move(_CONTROL_MOVES, 2)
def scan(n, x):
    x, axis = as_float(n, x), n.axis(x)
    if not all(each.size and each.ndim == len(n.shape(x)) and each.shape[axis] < 20 for each in n.live_values(x)):
        raise RejectedError
    start, scanned = on_sizes(n, "Gather", x, -1, axis=axis), [x, n.partner(n.shape(x), F32)][: n.integer(1, 2)]
    body = RandomBody(n)
    state = body.own_input(start)
    slices = [body.own_input(each, lambda value: np.asarray(np.take(value, 0, axis))) for each in scanned]
    body.pool += [state, *slices]
    y = step_of(body, body.Add(state, slices[0]))
    after = next_state(body, state, y)
    stacked = [y if body.is_steady else after, slices[-1]][: n.integer(0, 2)]
    options = {"scan_input_axes": [axis] * len(scanned), "scan_input_directions": n.integers(0, 1, len(scanned))}
    if stacked:
        options["scan_output_axes"] = [stacking_axis(body, each) for each in stacked]
        options["scan_output_directions"] = n.integers(0, 1, len(stacked))
    body.require_trials()
    if any(len({value.ndim for value in body.live_values(each)}) > 1 for each in (after, *stacked)):
        raise RejectedError  # A Scan's body must declare the ranks of its results.
    bodies = {"body": (body, [after, *stacked])}
    n.control("Scan", start, *scanned, bodies=bodies, outputs=1 + len(stacked), num_scan_inputs=len(scanned), **options)
