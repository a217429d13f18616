"""Chooses how a user's data divides into samples, from what it holds and what the model does with it."""

from collections.abc import Callable
from dataclasses import replace
from weakref import WeakKeyDictionary

from halfstep.data.batching import Batching, possible_batchings, unbatched
from halfstep.data.dataset import Dataset
from halfstep.data.independence import Independence
from halfstep.errors import DataError
from halfstep.ir.graph import Graph
from halfstep.ops.shapes import infer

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
    if dataset.labelled and (lists := independence.sized_by_data(dataset)):
        raise DataError(
            f"The model takes {size} samples at once, and its output '{min(lists)}' does not say which of them each "
            "row belongs to, so they cannot be scored. Export the model with a batch of 1."
        )
    return replace(dataset, batching=independence.in_calls_of(dataset, size))
