"""A task that the user wrote in Python: --task FILE.py:NAME."""

import runpy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from halfstep.data.dataset import Sample
from halfstep.data.preprocessing import Recipe
from halfstep.errors import DataError, HalfstepError, UsageError
from halfstep.ir.graph import Feed, TensorSpec
from halfstep.overwrites import note_read, noting_opened_files
from halfstep.tasks.classification import Classifier
from halfstep.tasks.task import Decoded, Detections, Prepared, Task

_Result = TypeVar("_Result")


@dataclass(frozen=True, kw_only=True)
class UserTask(Classifier):
    user_preprocess: Callable[[Path], object]
    user_decode: Callable[[Feed, object], object] | None

    is_user_code = True

    @property
    def picks_outputs(self) -> bool:
        return bool(self.user_decode)

    def preprocess(self, path: Path, inputs: Sequence[TensorSpec], name: str) -> Prepared:
        result = _call(lambda: self.user_preprocess(path), f"read {name}", self.name)
        return result if isinstance(result, tuple) and len(result) == 2 else (result, None)

    def decode_sample(self, outputs: Feed, sample: Sample) -> Decoded:
        if not (decode := self.user_decode):
            return super().decode_sample(outputs, sample)
        return _call(lambda: _as_decoded(decode(outputs, sample.context)), f"decode {sample.name}", self.name)


def load_user_task(name: str) -> Task:
    file, _, attribute = name.rpartition(":")
    if not Path(file).is_file():
        raise UsageError(f"The task file {file} does not exist. Check the path.")
    note_read(file)
    namespace = _call(lambda: runpy.run_path(file, run_name="halfstep_task"), "load", name)
    if attribute not in namespace:
        raise UsageError(f"{file} defines no '{attribute}'. Name a function or class in it.")
    found = namespace[attribute]
    found = _call(found, "start", name) if isinstance(found, type) else found
    preprocess = getattr(found, "preprocess", found)
    if not callable(preprocess):
        raise UsageError(f"{name} must be a function of a file's path, or have a method preprocess(path).")
    return UserTask(name, Recipe(), user_preprocess=preprocess, user_decode=getattr(found, "decode", None))


def _call(call: Callable[[], _Result], purpose: str, task_name: str) -> _Result:
    try:
        with noting_opened_files():
            return call()
    except HalfstepError:
        raise
    except Exception as error:
        raise DataError(f"The task {task_name} failed to {purpose}: {type(error).__name__}: {error}") from error


def _as_decoded(result: object) -> Decoded:
    if not isinstance(result, Mapping):
        return np.asarray(result, np.float64).reshape(-1)
    scores = np.asarray(result["scores"], np.float64).reshape(-1)
    boxes = np.asarray(result["boxes"], np.float64).reshape(len(scores), 4)
    return Detections(boxes, scores, np.asarray(result["categories"], np.int64).reshape(len(scores)))
