"""A task that the user wrote in Python: --task FILE.py:NAME, or the object itself."""

import runpy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from PIL import Image

from halfstep.data.coco import Annotations
from halfstep.data.dataset import Sample
from halfstep.data.folders import IMAGE_SUFFIXES, with_suffix
from halfstep.data.image_files import open_image
from halfstep.errors import DataError, HalfstepError, UsageError
from halfstep.ir.graph import Feed, TensorSpec
from halfstep.overwrites import note_read, noting_opened_files
from halfstep.tasks.classification import PLAIN_IMAGES, Classifier, class_answer
from halfstep.tasks.detection import Detections
from halfstep.tasks.task import Prepared, Record, Scored, Share, Task, relative_distance

_Result = TypeVar("_Result")
_METHODS = ("preprocess", "decode", "score", "total")
_BOX_KEYS = ("boxes", "scores", "categories")


class _Source(NamedTuple):
    path: Path
    context: object


@dataclass(frozen=True, kw_only=True)
class UserTask(Classifier):
    methods: Mapping[str, Callable[..., Any]]
    preset: Task | None = None
    """What prepares images where the user's code does not. An engine stores it in this task's place."""

    @property
    def is_user_code(self) -> bool:
        return "preprocess" in self.methods

    @property
    def picks_outputs(self) -> bool:
        return "decode" in self.methods

    def over(self, preset: Task | None) -> "UserTask":
        return replace(self, preset=preset, recipe=(preset or PLAIN_IMAGES).recipe)

    def to_json(self) -> dict[str, Any] | None:
        preset = self.preset or (PLAIN_IMAGES if self.raw_input else None)
        return preset.to_json() if preset and not self.is_user_code else None

    def preprocess(self, path: Path, inputs: Sequence[TensorSpec], name: str) -> Prepared:
        if not self.is_user_code:
            return super().preprocess(path, inputs, name)
        result = _call(lambda: self.methods["preprocess"](path), f"read {name}", self.name)
        feed, context = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        return feed, _Source(path, context)

    def image_of(self, sample: Sample) -> Image.Image | None:
        if isinstance(source := sample.context, _Source) and with_suffix([source.path.name], IMAGE_SUFFIXES):
            return open_image(source.path, 3)
        return super().image_of(sample)

    def decode_sample(self, outputs: Feed, sample: Sample) -> Any:
        if not self.picks_outputs:
            return super().decode_sample(outputs, sample)
        return _call(lambda: _as_known(self._answer(outputs, sample)), f"decode {sample.name}", self.name)

    def records(self, outputs: Feed, sample: Sample) -> Iterator[Record]:
        if not self.picks_outputs:
            yield from super().records(outputs, sample)
        elif found := self.boxes_in(answer := self._answer(outputs, sample)):
            yield from found.records(sample)
        else:
            yield {"sample": sample.name, "answer": answer}

    def distance(self, expected: Any, answer: Any) -> Share | None:
        if isinstance(expected, Detections) and isinstance(answer, Detections):
            return answer.distance_from(expected)
        return super().distance(expected, answer)

    def boxes_in(self, answer: object) -> Detections | None:
        is_boxes = isinstance(answer, Mapping) and all(key in answer for key in _BOX_KEYS)
        return _call(lambda: _as_known(answer), "give its boxes", self.name) if is_boxes else None

    def _answer(self, outputs: Feed, sample: Sample) -> Any:
        outputs = {name: value.copy()[()] for name, value in outputs.items()}
        if "decode" not in self.methods:
            return next(iter(outputs.values())) if len(outputs) == 1 else outputs
        if self.is_user_code:
            context = sample.context.context if isinstance(sample.context, _Source) else None
        else:
            context = dict(sample.values)
        decode = self.methods["decode"]
        return _copied(_call(lambda: decode(outputs, _copied(context)), f"decode {sample.name}", self.name))


@dataclass(frozen=True, kw_only=True)
class UserScore(UserTask, Scored):
    metric: str
    lower_is_better: bool

    @property
    def picks_outputs(self) -> bool:
        return True

    @property
    def takes_labels_as_written(self) -> bool:
        return True

    def decode_sample(self, outputs: Feed, sample: Sample) -> Any:
        return self._answer(outputs, sample)

    def score(self, answer: Any, label: Any) -> Any:
        counts = _call(lambda: self.methods["score"](_copied(answer), _copied(label)), "score it", self.name)
        if "total" not in self.methods and counts is not None and (isinstance(counts, Mapping) or np.size(counts) != 1):
            raise DataError(
                f"The score of the task {self.name} gave several numbers. Return one, or add a method total(counts) "
                "that turns their sums into the metric."
            )
        return counts

    def total(self, counts: Any, samples: int) -> float:
        if "total" not in self.methods:
            return np.asarray(counts).item() / samples
        return _call(
            lambda: np.asarray(self.methods["total"](counts), np.float64).item(), "total its counts", self.name
        )

    def distance(self, expected: Any, answer: Any) -> Share | None:
        """Of boxes or of floats. Whole numbers and text are choices, with no distance between them."""
        if (theirs := self.boxes_in(expected)) and (ours := self.boxes_in(answer)):
            return ours.distance_from(theirs)
        if all(
            isinstance(each, Real | np.ndarray) and np.asarray(each).dtype.kind == "f" for each in (expected, answer)
        ):
            return relative_distance(np.asarray(expected, np.float64), np.asarray(answer, np.float64))
        return None


def load_user_task(name: str) -> UserTask:
    file, _, attribute = name.rpartition(":")
    if not Path(file).is_file():
        raise UsageError(f"The task file {file} does not exist. Check the path.")
    note_read(file)
    namespace = _call(lambda: runpy.run_path(file, run_name="halfstep_task"), "load", name)
    if attribute not in namespace:
        raise UsageError(f"{file} defines no '{attribute}'. Name a function or class in it.")
    return user_task(namespace[attribute], name)


def user_task(found: Any, name: str) -> UserTask:
    """From a class, an object, or a function that is its `preprocess`."""
    found = _call(found, "start", name) if isinstance(found, type) else found
    methods = {method: getattr(found, method) for method in _METHODS if getattr(found, method, None) is not None}
    if callable(found):
        methods.setdefault("preprocess", found)
    if not methods or not all(map(callable, methods.values())):
        raise UsageError(f"{name} must be a function of a file's path, or have a method preprocess, decode or score.")
    if "score" not in methods:
        if "total" in methods:
            raise UsageError(f"{name} has a method total, but no score(answer, label) to give the counts. Add one.")
        return UserTask(name, PLAIN_IMAGES.recipe, methods=methods)
    metric = getattr(found, "metric", "score")
    if not (isinstance(metric, str) and metric) or metric == "divergence":
        raise UsageError(f"The metric of {name} cannot be {metric!r}. Give it a name of its own, as text.")
    lower_is_better = bool(getattr(found, "lower_is_better", False))
    return UserScore(name, PLAIN_IMAGES.recipe, methods=methods, metric=metric, lower_is_better=lower_is_better)


def _call(call: Callable[[], _Result], purpose: str, task_name: str) -> _Result:
    try:
        with noting_opened_files():
            return call()
    except HalfstepError:
        raise
    except Exception as error:
        raise DataError(f"The task {task_name} failed to {purpose}: {type(error).__name__}: {error}") from error


def _copied(value: Any) -> Any:
    """Every engine must get the same context and label, whatever the user's code does to its arguments or its buffers.

    Only arrays and containers are copied, as another object may be large, or an open file.
    """
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if isinstance(value, dict):
        copied = copy(value)
        for key, item in value.items():
            copied[key] = _copied(item)
        return copied
    return deepcopy(value) if isinstance(value, np.ndarray | set | Annotations) else value


def _as_known(answer: Any) -> Any:
    """Without a score of the user's: boxes, a class, or class scores. Any other answer can only be written out."""
    if isinstance(answer, Mapping) and any(key in answer for key in _BOX_KEYS):
        scores = np.asarray(answer["scores"], np.float64).reshape(-1)
        boxes = np.asarray(answer["boxes"], np.float64).reshape(len(scores), 4)
        return Detections(boxes, scores, np.asarray(answer["categories"], np.int64).reshape(len(scores)))
    if isinstance(answer, int | str | np.integer | np.bool_):
        return class_answer(np.asarray(answer))
    with suppress(TypeError, ValueError):
        return np.asarray(answer, np.float64).reshape(-1)
    return answer
