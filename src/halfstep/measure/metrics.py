"""Which metric a model's outputs and labels call for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np

from halfstep.data.coco import Annotations
from halfstep.data.dataset import Batch, Dataset
from halfstep.data.decoders import Detections
from halfstep.data.tasks import PLAIN_IMAGES, Task
from halfstep.errors import DataError, UsageError
from halfstep.measure.classification import Classification
from halfstep.measure.detection import Detection
from halfstep.measure.paired import Change
from halfstep.model.graph import Feed

_PROBED_SCORES = 32


class Metric(Protocol):
    """One engine's score against labels. To add a kind, implement this and name it in `interpret`."""

    name: str
    """The key of `values` that verdicts and budgets go by."""

    def add(self, decoded: Any, label: Any) -> None: ...

    def values(self) -> dict[str, float]: ...

    def change_from(self, baseline: Self, seed: int) -> Change: ...


@dataclass(frozen=True)
class Meaning:
    """What the outputs are taken for. Without a task they are only numbers."""

    task: Task | None = None
    classifies: bool = False
    new_metric: Callable[[], Metric] | None = None


def interpret(run: Callable[[Batch], Feed], one: Batch, dataset: Dataset, task: Task | None) -> Meaning:
    """From the baseline's outputs for the first sample of a batch, which `run` gives."""
    task, label = task or PLAIN_IMAGES, one.samples[0].label
    try:
        (decoded,) = task.decode(run(one), _first(one))
    except DataError:
        if (task.code and task.code.decode) or task.decoder != PLAIN_IMAGES.decoder:
            raise
        decoded = None
    if isinstance(label, Annotations):
        if not isinstance(decoded, Detections):
            raise UsageError("The labels are COCO boxes. Decode the outputs with --task yolox, detr or FILE.py:NAME.")
        return Meaning(task, new_metric=Detection)
    if not isinstance(decoded, np.ndarray):
        return Meaning()
    has_class = isinstance(label, int | np.integer)
    if decoded.size == 1:
        if not has_class or (threshold := _binary_threshold(run, dataset, task)) is None:
            return Meaning()
        task = replace(task, threshold=threshold)
    return Meaning(task, True, (lambda: Classification(dataset.classes)) if has_class else None)


def _binary_threshold(run: Callable[[Batch], Feed], dataset: Dataset, task: Task) -> float | None:
    """A half for probabilities and zero for logits. None unless the labels are 0 and 1, as in a regression."""
    spread_out = dataset.subset(range(0, len(dataset), -(-len(dataset) // _PROBED_SCORES)))
    if not {spread_out.read(index).label for index in spread_out.indices} <= {0, 1}:
        return None
    scores = np.array([task.decode(run(batch), _first(batch)) for batch in _one_by_one(spread_out)])
    return 0.0 if ((scores < 0) | (scores > 1)).any() else 0.5


def _one_by_one(dataset: Dataset) -> Iterator[Batch]:
    return (next(dataset.subset([place]).batches()) for place in range(len(dataset)))


def _first(batch: Batch) -> Batch:
    return Batch(batch.samples[:1], batch.batching, 1)
