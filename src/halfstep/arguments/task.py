"""The task and the inputs that a command's options ask for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from halfstep.arguments.declaration import flag_of
from halfstep.arguments.engines import Source, shared_inputs
from halfstep.arguments.options import Preprocessing, TaskOptions
from halfstep.data.dataset import Dataset
from halfstep.errors import UsageError
from halfstep.ir.graph import Feed, Graph, Shape
from halfstep.runtime.file import EngineFile
from halfstep.tasks.presets import resolve_task
from halfstep.tasks.raw_input import folded_task
from halfstep.tasks.task import Task


def find_task(options: TaskOptions, files: Mapping[str, EngineFile]) -> Task | None:
    """All engines see the same tensors, so those that store their preprocessing must agree on it."""
    name, overrides = options["task"], {key: options.get(key) for key in Preprocessing.__annotations__}
    stored = {engine: file.metadata.task for engine, file in files.items() if file.metadata.task}
    first = next(iter(stored.values()), None)
    agreed = all(task == first for task in stored.values())
    if not (agreed or name):
        raise UsageError(f"{' and '.join(stored)} store different preprocessing. Choose one for all with --task.")
    task = resolve_task(name, overrides, first if agreed else None)
    for engine, file in files.items():
        if file.metadata.raw_input and task:
            _check_normalisation(engine, folded_task(file), overrides)
            task = replace(task, raw_input=True)
    return task


def _check_normalisation(engine: str, folded: Task, overrides: Mapping[str, object]) -> None:
    asked = folded.recipe.overridden(overrides)
    for option in ("mean", "std", "channel_order", "layout"):
        if getattr(asked, option) != getattr(folded.recipe, option):
            flag = flag_of(option)
            raise UsageError(f"{engine} takes raw pixels, so its {flag} is built in. Leave it out, or build again.")


def shared_graph(sources: Sequence[Source]) -> Graph:
    """The first's graph, taking only feeds that fit them all."""
    return replace(sources[0].file.graph, inputs=shared_inputs(sources))


def first_feed(dataset: Dataset, batch: int | None) -> Feed:
    """A whole batch of the first samples, repeated if they are too few or differ in shape."""
    first = next(dataset.batches(batch))
    if batch and first.size < batch and not dataset.batching.fixed:
        return next(dataset.subset([row % first.count for row in range(batch)]).batches(batch)).feed
    return first.feed


def shapes_of(feed: Feed) -> dict[str, Shape]:
    return {name: value.shape for name, value in feed.items()}
