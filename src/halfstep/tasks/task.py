"""A task says how a file becomes a sample, and what the outputs mean: a preset, or a user's Python object."""

import json
import runpy
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from halfstep.data.coco import Annotations, other_size
from halfstep.data.dataset import Batch, Sample
from halfstep.data.images import Placement
from halfstep.data.preprocessing import Recipe
from halfstep.errors import DataError, HalfstepError, ModelError, UsageError
from halfstep.ir.graph import Feed
from halfstep.overwrites import note_read, noting_opened_files
from halfstep.tasks.decoders import DETECTORS, Detections, class_scores

Decoded = np.ndarray | Detections


@dataclass(frozen=True)
class UserCode:
    preprocess: Callable[[Path], Any]
    decode: Callable[[Feed, Any], Any] | None


@dataclass(frozen=True)
class Task:
    name: str
    recipe: Recipe
    decoder: str = "classes"
    code: UserCode | None = None
    threshold: float | None = None
    """For a model that gives one score: above this, the class is 1. The threshold serves as the score of class 0."""
    raw_input: bool = False
    """Whether an engine does the normalising, so that samples are its uint8 RGB pixels, channels last."""

    def to_json(self) -> dict[str, Any] | None:
        """None for a user's code, which is never stored."""
        if self.code:
            return None
        return json.loads(
            json.dumps({"name": self.name, "decoder": self.decoder, "preprocessing": asdict(self.recipe)})
        )

    def decode(self, outputs: Feed, batch: Batch) -> list[Decoded]:
        """Each sample's class scores or detections, from outputs that have one row for each."""
        decoded = [
            self._decode_sample({name: value[row] for name, value in outputs.items()}, sample)
            for row, sample in enumerate(batch.samples)
        ]
        return decoded if self.threshold is None else [np.r_[self.threshold, each] for each in decoded]

    def _decode_sample(self, outputs: Feed, sample: Sample) -> Decoded:
        if self.code and self.code.decode:
            decode = self.code.decode
            return call_user_code(
                lambda: _as_decoded(decode(outputs, sample.context)), f"decode {sample.name}", self.name
            )
        if self.decoder not in DETECTORS:
            return class_scores(outputs)
        placement = sample.context or _unmoved(sample)
        categories: tuple[int, ...] = ()
        if isinstance(sample.label, Annotations):
            categories = sample.label.all_categories
            self._check_size(sample, sample.label.size, placement)
        return DETECTORS[self.decoder](outputs, placement, categories)

    def _check_size(self, sample: Sample, listed: tuple[int, int] | None, placement: Placement) -> None:
        """An array may hold an image that its letterbox only filled out."""
        if listed is None or listed == placement.image_size:
            return
        is_filled = self.recipe.fit == "letterbox" and min(np.divide(placement.image_size, listed)) == 1
        if not is_filled:
            raise other_size(listed, f"sample {sample.name}", placement.image_size)


PLAIN_IMAGES = Task("images", Recipe())
"""Without a task, images must have the model's size already, and become RGB / 255."""


def resolve_task(
    name: str | None, overrides: Mapping[str, object] | None = None, stored: Mapping[str, Any] | None = None
) -> Task | None:
    """The named task, or else the one stored in an engine, with the user's overrides."""
    overrides = overrides or {}
    overridden = any(value is not None for value in overrides.values())
    if name and name.rpartition(":")[0].lower().endswith(".py"):
        if overridden:
            raise UsageError(f"Preprocessing options change a preset, and {name} is your own code. Change them there.")
        return _load_user_task(name)
    if stored and (not name or (isinstance(stored, Mapping) and name.lower() == stored.get("name"))):
        task = _stored_task(stored)
    elif name:
        task = _preset(name)
    elif overridden:
        task = PLAIN_IMAGES
    else:
        return None
    return replace(task, recipe=task.recipe.overridden(overrides))


def call_user_code(call: Callable[[], Any], purpose: str, task_name: str) -> Any:
    try:
        with noting_opened_files():
            return call()
    except HalfstepError:
        raise
    except Exception as error:
        raise DataError(f"The task {task_name} failed to {purpose}: {type(error).__name__}: {error}") from error


def _preset(name: str) -> Task:
    presets = json.loads(resources.files("halfstep.tasks").joinpath("presets.json").read_text("utf-8"))
    if name.lower() not in presets:
        raise UsageError(f"There is no task '{name}'. Use {', '.join(presets)} or FILE.py:NAME.")
    return _stored_task({"name": name.lower(), **presets[name.lower()]})


def _stored_task(content: Mapping[str, Any]) -> Task:
    try:
        if content["decoder"] not in ("classes", *DETECTORS):
            raise ValueError(f"unknown decoder {content['decoder']!r}")
        return Task(str(content["name"]), Recipe.from_json(content["preprocessing"]), content["decoder"])
    except (KeyError, TypeError, ValueError, AttributeError, UsageError) as error:
        raise ModelError(f"The engine's stored task is not valid ({error}). Build the engine again.") from error


def _load_user_task(name: str) -> Task:
    file, _, attribute = name.rpartition(":")
    if not Path(file).is_file():
        raise UsageError(f"The task file {file} does not exist. Check the path.")
    note_read(file)
    namespace = call_user_code(lambda: runpy.run_path(file, run_name="halfstep_task"), "load", name)
    if attribute not in namespace:
        raise UsageError(f"{file} defines no '{attribute}'. Name a function or class in it.")
    found = namespace[attribute]
    found = call_user_code(found, "start", name) if isinstance(found, type) else found
    preprocess = getattr(found, "preprocess", found)
    if not callable(preprocess):
        raise UsageError(f"{name} must be a function of a file's path, or have a method preprocess(path).")
    return Task(name, Recipe(), code=UserCode(preprocess, getattr(found, "decode", None)))


def _as_decoded(result: Any) -> Decoded:
    if not isinstance(result, Mapping):
        return np.asarray(result, np.float64).reshape(-1)
    scores = np.asarray(result["scores"], np.float64).reshape(-1)
    boxes = np.asarray(result["boxes"], np.float64).reshape(len(scores), 4)
    return Detections(boxes, scores, np.asarray(result["categories"], np.int64).reshape(len(scores)))


def _unmoved(sample: Sample) -> Placement:
    """For a sample that came as an array, boxes stay in the tensor's pixels."""
    shape = max((value.shape for value in sample.values.values()), key=len)
    if len(shape) < 3:
        raise DataError("A detection task needs a model that takes images. Choose another --task.")
    height, width = shape[-3:-1] if shape[-1] < shape[-3] else shape[-2:]
    return Placement((width, height), (width, height))
