"""Divides a user's data into samples that the model keeps apart, and finds where its outputs hold them.

Shapes prove it for most models. The others run two of the samples, alone and together.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from halfstep.data.arrays import is_float
from halfstep.data.batching import Batching, possible_batchings, unbatched
from halfstep.data.dataset import Batch, Dataset, Sample
from halfstep.errors import DataError, ModelError
from halfstep.ir.graph import Feed, Graph, Node, Shape, TensorSpec
from halfstep.ir.lazy import cached_property
from halfstep.ir.onnx.proto import inner_nodes
from halfstep.ir.structure import downstream
from halfstep.ops.batch_axes import Axes, trace_batch, with_batch
from halfstep.ops.evaluate import draws_noise
from halfstep.ops.onnxruntime.session import Session
from halfstep.ops.operators import op_of
from halfstep.ops.shapes import declared_shapes, infer

_SELECTING = {"NonZero", "Compress", "Unique", "NonMaxSuppression", "Loop"}
_QUANTISING = {"QuantizeLinear", "DynamicQuantizeLinear"}
_TOGETHER = 3
_NOISE = (1e-3, 1e-5)
"""How far a sample's output may move in a batch: a share of its distance from another's, plus one of its size."""
_NARROW_NOISE = (0.1, 5e-3)
_confirmed: WeakKeyDictionary[Graph, dict[tuple, Batching]] = WeakKeyDictionary()


def split_into_samples(graph: Graph, read: Callable[[Batching], Dataset]) -> Dataset:
    """Along the first axis that the data fits and the model keeps apart. Without one, each feed is a sample."""
    independence, confirmed = Independence(graph), _confirmed.setdefault(graph, {})
    errors: list[DataError] = []
    mixed: list[Dataset] = []
    for batching in possible_batchings(graph):
        try:
            dataset = read(batching)
        except DataError as error:
            errors.append(error)
            continue
        key = tuple(batching.axes.values())
        if found := confirmed.get(key) or independence.confirm(dataset):
            confirmed[key] = found
            return replace(dataset, batching=found)
        is_free = not batching.fixed and batching.least == 1
        if is_free and (dataset.feed_sizes == {1} or independence.takes_only_one(dataset)):
            return replace(dataset, batching=independence.one_at_a_time(dataset))
        mixed.append(dataset)
    try:
        whole = read(unbatched(graph.inputs))
    except DataError as error:
        if not mixed:
            raise [*errors, error][0] from None
        return _in_groups(mixed[0], independence)
    if errors and not _takes(graph, whole):
        raise errors[0]
    return whole


class Independence:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def confirm(self, dataset: Dataset) -> Batching | None:
        """The data set's batching with its outputs' axes, or None if a sample affects another."""
        batching, shapes = dataset.batching, dataset.shapes
        if batching.fixed == 1:
            return self.one_at_a_time(dataset)
        trace = trace_batch(self._graph, shapes, batching.axes)
        if trace.outputs is not None:
            return replace(batching, outputs=trace.outputs)
        if trace.is_sequence:
            return None
        for rows in dict.fromkeys((_TOGETHER + min(trace.reach, len(dataset)), _TOGETHER)):
            try:
                return self._try_out(dataset, rows)
            except DataError:  # The reach may be the largest batch that the model takes.
                continue
            except ModelError:  # ONNX Runtime lacks some of the narrow types that engines run.
                return self.in_calls_of(dataset, batching.fixed or batching.least)
        return None

    def one_at_a_time(self, dataset: Dataset) -> Batching:
        """An output's first axis is the batch if its size is 1 whatever the data."""
        batching = dataset.batching
        free = {dim for spec in self._graph.inputs for dim in spec.shape or () if isinstance(dim, str)}
        within, lists = free - self._batch_dims(batching), self.sized_by_data(dataset)
        outputs = {
            spec.name: None if spec.name in lists or (spec.shape and spec.shape[0] in within) else 0
            for spec in self._graph.outputs
        }
        return replace(batching, fixed=1, outputs=outputs)

    def takes_only_one(self, dataset: Dataset) -> bool:
        """Whether the model calls its batch free and yet refuses all but 1, as it does after a traced reshape."""
        shared = (spec.shape or () for spec in self._graph.inputs if dataset.batching.axes[spec.name] is None)
        if any(isinstance(dim, str) for shape in shared for dim in shape):  # One row would broadcast to any of these.
            return False
        return all(self._takes(dataset, size) == (size == 1) for size in (2, *sorted({1, *dataset.feed_sizes})))

    def in_calls_of(self, dataset: Dataset, size: int) -> Batching:
        """For samples that must run in groups, though they may affect one another."""
        if size == 1:
            return self.one_at_a_time(dataset)
        shapes, lists = self._shapes(dataset, size), self.sized_by_data(dataset)
        outputs: dict[str, int | None] = {}
        for name in (spec.name for spec in self._graph.outputs):
            shape = shapes.get(name) or (None,)
            axis = shape.index(size) if size in shape else 0
            outputs[name] = axis if shape[axis] in (size, None) and name in self._varying - lists else None
        return replace(dataset.batching, fixed=size, outputs=outputs, joint_list=min(lists, default=None))

    def sized_by_data(self, dataset: Dataset) -> set[str]:
        """The outputs that list what was found, such as detections, in as many rows as there happen to be."""
        selected, batch = self._after(_SELECTING), self._batch_dims(dataset.batching)
        names = {
            spec.name
            for spec in self._graph.outputs
            if spec.name in selected and not (spec.shape and spec.shape[0] in batch)
        }
        shapes = self._shapes(dataset, dataset.batching.fixed or 1) if names else {}
        return {name for name in names if (shapes.get(name) or (None,))[0] is None}

    def _takes(self, dataset: Dataset, size: int) -> bool:
        try:
            types = infer(self._graph, with_batch(dataset.shapes, dataset.batching.axes, size)).types
            if any(spec.name not in types for spec in self._graph.outputs) or self._after({"If", "Loop", "Scan"}):
                with suppress(ModelError):
                    self._session.run(Batch([dataset.read(dataset.indices[0])], dataset.batching, size).feed)
        except DataError:
            return False
        return True

    def _reads_only_the_first(self, batching: Batching, pair: tuple[Sample, Sample], alone: Sequence[Feed]) -> bool:
        """As a detector does that was traced on `images[0]`. Run whole, it would drop the other samples."""

        def same(a: Feed, b: Feed) -> bool:
            return all(
                isinstance(value, np.ndarray)
                and value.shape == b[name].shape
                and self._agree(value, b[name], value, value)
                for name, value in a.items()
            )

        orders = (Batch(order, batching, 2).feed for order in (pair, pair[::-1]))
        return not same(*alone) and all(map(same, alone, map(self._session.run, orders)))

    def _try_out(self, dataset: Dataset, rows: int) -> Batching | None:
        batching, (first, second) = dataset.batching, _two_samples(dataset)
        size, least = batching.fixed or rows, batching.fixed or 1
        alone = [self._session.run(Batch([each], batching, least).feed) for each in (first, second)]
        together = self._session.run(Batch([first, *[second] * (size - 1)], batching, size).feed)
        has_one_size = all(
            getattr(value, "shape", None) == getattr(alone[0][name], "shape", ()) for name, value in together.items()
        )
        if not batching.fixed and has_one_size and self._reads_only_the_first(batching, (first, second), alone):
            return self.one_at_a_time(dataset)
        lists, detections = self.sized_by_data(dataset), self._after({"NonMaxSuppression"})
        axes: dict[str, int | None] = {}
        unstacked: dict[str, None] = {}
        for name, value in together.items():
            own = [each[name] for each in alone]
            if not isinstance(value, np.ndarray):
                continue
            if name not in self._varying and np.array_equal(value, own[0]):
                axes[name] = None
            elif name not in lists and (axis := self._axis_of_rows(name, value, own, size, least)) is not None:
                axes[name] = axis
            elif name not in detections and not self._is_joined(value, own, size):
                return None
            elif {each.shape[:1] for each in own} != {(1,)} or value.shape[:1] != (size,):
                unstacked[name] = None
        if len(axes) == len(together):
            return replace(batching, outputs=axes)
        if batching.fixed or batching.least > 1:
            return None
        single = self.one_at_a_time(dataset)
        return replace(single, outputs={**single.outputs, **axes, **unstacked})

    def _axis_of_rows(self, name: str, value: np.ndarray, own: list[np.ndarray], size: int, least: int) -> int | None:
        for axis in (axis for axis, length in enumerate(value.shape) if length == size):
            rows = np.moveaxis(value, axis, 0)
            if any(each.size != least * rows[:1].size or (least > 1 and each.shape != value.shape) for each in own):
                continue
            first, second = (np.take(each, 0, axis) if least > 1 else each.reshape(rows.shape[1:]) for each in own)
            if name in self._noisy or self._agree(rows, np.stack([first, *[second] * (size - 1)]), first, second):
                return axis
        return None

    def _is_joined(self, value: np.ndarray, own: list[np.ndarray], size: int) -> bool:
        """Whether the output is each sample's rows, one sample after another."""
        if not value.ndim or any(each.ndim != value.ndim or each.shape[1:] != value.shape[1:] for each in own):
            return False
        joined = np.concatenate([own[0], *[own[1]] * (size - 1)])
        return joined.shape == value.shape and self._agree(value, joined, joined, np.roll(joined, 1, 0))

    def _agree(self, found: np.ndarray, expected: np.ndarray, first: np.ndarray, second: np.ndarray) -> bool:
        if not is_float(found.dtype):
            return np.array_equal(found, expected)
        of_distance, of_size = _NARROW_NOISE if self._is_narrow else _NOISE
        return _distance(found, expected) <= of_distance * _distance(first, second) + of_size * _distance(expected, 0)

    @cached_property
    def _session(self) -> Session:
        return Session(self._graph, threads=1, optimize=False)

    @cached_property
    def _is_narrow(self) -> bool:
        halves = (is_float(value.dtype) and value.itemsize < 4 for value in self._graph.constants.values())
        return any(halves) or bool(self._after(_QUANTISING))

    @cached_property
    def _varying(self) -> set[str]:
        """The tensors that depend on the inputs' values."""
        return _reached(self._graph, (spec.name for spec in self._graph.inputs))

    @cached_property
    def _noisy(self) -> set[str]:
        sources = (name for node in filter(draws_noise, self._graph.nodes) for name in node.outputs if name)
        return _reached(self._graph, sources)

    def _after(self, ops: Collection[str]) -> set[str]:
        nodes = [node for node in self._graph.nodes if not _ops_in(node).isdisjoint(ops)]
        made = [name for node in nodes for name in node.outputs if name]
        return _reached(self._graph, made, through_sizes=True) if made else set()

    def _batch_dims(self, batching: Batching) -> set[int | str]:
        axes: Axes = batching.axes
        dims = {spec.shape[axis] for spec in self._graph.inputs if spec.shape and (axis := axes[spec.name]) is not None}
        return dims | {1}

    def _shapes(self, dataset: Dataset, size: int) -> Mapping[str, Sequence[int | str | None] | None]:
        given: Mapping[str, Shape] = with_batch(dataset.shapes, dataset.batching.axes, size)
        inputs = tuple(
            TensorSpec(spec.name, spec.dtype, given[spec.name]) if spec.onnx_type is None else spec
            for spec in self._graph.inputs
        )
        return declared_shapes(replace(self._graph, inputs=inputs))


def _takes(graph: Graph, dataset: Dataset) -> bool:
    try:
        infer(graph, dataset.shapes)
    except DataError:
        return False
    return True


def _in_groups(dataset: Dataset, independence: Independence) -> Dataset:
    """Samples that affect one another, where the labels or a fixed batch say that they are samples all the same."""
    batching = dataset.batching
    if not batching.fixed and len(dataset.feed_sizes) > 1:
        raise DataError(
            "The model mixes the rows of a feed, so each feed must run whole, as one sample. "
            "Give one label or none for each feed, or give feeds of one size."
        )
    size = batching.fixed or max(*dataset.feed_sizes, batching.least)
    return replace(dataset, batching=independence.in_calls_of(dataset, size))


def _ops_in(node: Node) -> set[str]:
    return {node.op, *(inner.op_type for inner in inner_nodes(node))}


def _reached(graph: Graph, sources: Iterable[str], through_sizes: bool = False) -> set[str]:
    return downstream((node for node in graph.nodes if through_sizes or not op_of(node).reads_only_shapes), sources)


def _two_samples(dataset: Dataset) -> tuple[Sample, Sample]:
    """They fit one batch and differ in every input of it, so that any mixing shows."""
    first, last = (dataset.read(dataset.indices[place]) for place in (0, -1))
    values, rng = dict(first.values), np.random.default_rng(0)
    for name, value in first.values.items():
        if dataset.batching.axes[name] is None:
            continue
        if dataset.can_share_batch(first, last) and not np.array_equal(value, last.values[name]):
            values[name] = last.values[name]
        elif is_float(value.dtype):
            values[name] = np.asarray(
                value + rng.random(value.shape) * (np.abs(value).max(initial=0) or 1), value.dtype
            )
        else:
            values[name] = np.roll(value, 1)
    return first, replace(first, values=values)


def _distance(a: np.ndarray, b: np.ndarray | float) -> float:
    """Over the finite values."""
    a, b = (np.nan_to_num(np.asarray(each, np.float64), posinf=0, neginf=0) for each in (a, b))
    return float(np.linalg.norm((a - b).ravel()))
