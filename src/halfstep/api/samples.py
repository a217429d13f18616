"""The task and the inputs that a command's options ask for."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from halfstep.api.options import Options
from halfstep.api.sources import Source
from halfstep.data.dataset import Dataset
from halfstep.data.preprocessing import Preprocessing
from halfstep.data.tasks import Task, resolve_task
from halfstep.errors import UsageError
from halfstep.model.graph import Feed, Shape

Data = Any
"""A path, arrays stacked by input name, or an iterable of feeds."""


def find_task(name: str | None, options: Options, sources: Sequence[Source] = ()) -> Task | None:
    """All engines see the same tensors, so those that store their preprocessing must agree on it."""
    given: Mapping[str, Any] = options
    overrides = Preprocessing(**{field.name: given.get(field.name) for field in fields(Preprocessing)})
    storing = [source for source in sources if source.file.metadata.task]
    stored = storing[0].file.metadata.task if storing else None
    if other := next((source for source in storing if source.file.metadata.task != stored), None):
        if not name:
            raise UsageError(
                f"{storing[0].name} and {other.name} store different preprocessing. Choose one with --task."
            )
        stored = None
    return resolve_task(name, overrides, stored)


def first_feed(dataset: Dataset, batch: int | None) -> Feed:
    """A whole batch of the first samples, repeated if they are too few or differ in shape."""
    first = next(dataset.batches(batch))
    if batch and first.size < batch and not dataset.batching.fixed:
        return next(dataset.subset([row % first.count for row in range(batch)]).batches(batch)).feed
    return first.feed


def shapes_of(feed: Feed) -> dict[str, Shape]:
    return {name: value.shape for name, value in feed.items()}
