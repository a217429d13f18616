"""Which metric a model's outputs and labels call for."""

from collections.abc import Callable
from dataclasses import dataclass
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


def interpret(outputs: Feed, one: Batch, dataset: Dataset, task: Task | None) -> Meaning:
    """From the baseline's outputs for a batch of one sample."""
    task, label = task or PLAIN_IMAGES, one.samples[0].label
    try:
        (decoded,) = task.decode(outputs, one)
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
    return Meaning(task, True, (lambda: Classification(dataset.classes)) if has_class else None)
