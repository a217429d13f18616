"""Runs the requests that Triton gathered in as few calls as is safe. Nothing is padded."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from halfstep.errors import DataError, ModelError
from halfstep.ir.graph import Feed, Graph, Shape
from halfstep.ir.onnx.proto import inner_nodes
from halfstep.ops.batch_axes import trace_batch
from halfstep.ops.shapes import infer

Answer = Feed | Exception
SampleShapes = tuple[tuple[str, Shape], ...]
"""Each input's name, and its shape after the batch."""

_MOST_PROOFS = 4096
_USUAL_LENGTHS = range(1, 129)


def shares_a_scale(graph: Graph) -> bool:
    """Whether a scale is taken from a whole batch, so that a stranger's outlier would coarsen a request's answer."""
    ops = (op for node in graph.nodes for op in (node.op, *(each.op_type for each in inner_nodes(node))))
    return any(op.startswith("DynamicQuantize") for op in ops)


def keeps_rows_apart(graph: Graph, shapes: SampleShapes) -> bool:
    """Whether it is proven that each row of every output follows from the same row of the inputs alone."""
    if shares_a_scale(graph):
        return False
    trace = trace_batch(graph, {name: (1, *shape) for name, shape in shapes}, {name: 0 for name, _ in shapes})
    return trace.outputs is not None and set(trace.outputs.values()) == {0} and not _squeezes_batch(graph, shapes)


def _squeezes_batch(graph: Graph, shapes: SampleShapes) -> bool:
    """A Squeeze with no axes drops a batch of one, so a request's answer would depend on whether it had company."""
    squeezed = [
        node.outputs[0]
        for node in graph.nodes
        if node.op == "Squeeze" and not any(np.size(graph.constants.get(axes, ())) for axes in node.inputs[1:])
    ]
    if not squeezed:
        return False
    try:
        alone, joined = (infer(graph, {name: (rows, *shape) for name, shape in shapes}).types for rows in (1, 2))
    except (DataError, ModelError):
        return True
    return not all(
        name in alone and name in joined and len(alone[name].shape) == len(joined[name].shape) for name in squeezed
    )


def likely_shapes(graph: Graph, tuned: Mapping[str, Shape]) -> Iterator[SampleShapes]:
    """The tuned ones. If the inputs have one free length besides the batch, as text has, then those nearest it."""
    yield sample_shapes(tuned)
    dims = {spec.name: spec.shape or () for spec in graph.inputs}
    free = {dim: tuned[name][axis] for name in dims for axis, dim in enumerate(dims[name]) if axis and type(dim) is str}
    if len(free) == 1 and (usual := next(iter(free.values()))) in _USUAL_LENGTHS:
        for length in sorted(_USUAL_LENGTHS, key=lambda length: abs(length - usual))[1:]:
            yield sample_shapes({name: tuple(d if type(d) is int else length for d in dims[name]) for name in dims})


def attempt(run: Callable[[Feed], Feed], feed: Feed) -> Answer:
    try:
        return run(feed)
    except Exception as error:  # Raising would fail every request in the batch.
        return error.with_traceback(None)  # Its frames would hold the request's shared memory.


class Joiner:
    """`may_join` is asked for each set of shapes, as a proof at one length says nothing of another.

    A proof can take as long as several calls, so a batch waits for one at most.
    """

    def __init__(self, run: Callable[[Feed], Feed], most_rows: int, may_join: Callable[[SampleShapes], bool]) -> None:
        """With `most_rows` of 0, feeds have no batch axis."""
        self._run, self._most_rows, self._may_join = run, most_rows, may_join
        self._proven: dict[SampleShapes, bool] = {}

    def answer(self, feeds: Sequence[Feed]) -> list[Answer]:
        answers: dict[int, Answer] = {}
        for places in self._calls(feeds):
            answers.update(zip(places, self._together([feeds[place] for place in places]), strict=True))
        return [answers[place] for place in range(len(feeds))]

    def _calls(self, feeds: Sequence[Feed]) -> Iterator[list[int]]:
        alike: dict[SampleShapes, list[int]] = defaultdict(list)
        for place, feed in enumerate(feeds):
            if self._most_rows and len({value.shape[:1] for value in feed.values()}) == 1:
                alike[sample_shapes({name: value.shape for name, value in feed.items()})].append(place)
            else:
                yield [place]
        if new := [shapes for shapes, places in alike.items() if len(places) > 1 and shapes not in self._proven]:
            self.prove(max(new, key=lambda shapes: len(alike[shapes])))
        for shapes, places in alike.items():
            most = self._most_rows if self._proven.get(shapes) else 0
            call, rows = [places[0]], _rows(feeds[places[0]])
            for place in places[1:]:
                if not most or rows + _rows(feeds[place]) > most:
                    yield call
                    call, rows = [], 0
                call.append(place)
                rows += _rows(feeds[place])
            yield call

    def prove(self, shapes: SampleShapes) -> None:
        if len(self._proven) >= _MOST_PROOFS:
            del self._proven[next(iter(self._proven))]
        try:
            self._proven[shapes] = self._may_join(shapes)
        except Exception:  # The shapes are a client's. Each request then meets its own error.
            self._proven[shapes] = False

    def _together(self, feeds: Sequence[Feed]) -> list[Answer]:
        """If the call fails, only running each alone shows whose fault it was."""
        if len(feeds) > 1:
            outputs = attempt(self._run, {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]})
            if not isinstance(outputs, Exception):
                ends = np.cumsum([*map(_rows, feeds)]).tolist()
                return [
                    {name: value[start:end] for name, value in outputs.items()}
                    for start, end in zip([0, *ends], ends, strict=False)
                ]
        return [attempt(self._run, feed) for feed in feeds]


def sample_shapes(shapes: Mapping[str, Shape]) -> SampleShapes:
    return tuple(sorted((name, shape[1:]) for name, shape in shapes.items()))


def _rows(feed: Feed) -> int:
    return len(next(iter(feed.values())))
