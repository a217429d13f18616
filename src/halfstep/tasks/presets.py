"""Finds a task by its name, or from what an engine stores."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from halfstep.data.preprocessing import Recipe
from halfstep.errors import ModelError, UsageError
from halfstep.tasks.classification import IMAGENET, PLAIN_IMAGES
from halfstep.tasks.detr import DETR, DINO
from halfstep.tasks.embedding import EMBEDDING
from halfstep.tasks.language import LANGUAGE
from halfstep.tasks.segmentation import SEGMENTATION
from halfstep.tasks.task import Task
from halfstep.tasks.user_code import UserTask, load_user_task, user_task
from halfstep.tasks.yolo import YOLO
from halfstep.tasks.yolox import YOLOX

PRESETS = {task.name: task for task in (IMAGENET, YOLO, YOLOX, DETR, DINO, SEGMENTATION, EMBEDDING, LANGUAGE)}
_BY_DECODER = {task.decoder: type(task) for task in PRESETS.values()}


def resolve_task(
    given: object,
    overrides: Mapping[str, object] | None = None,
    stored: Mapping[str, Any] | None = None,
    properties: Mapping[str, str] | None = None,
) -> Task | None:
    """The given task, or else the one stored in an engine, with the model's `properties` and the user's overrides."""
    overrides = overrides or {}
    overridden = any(value is not None for value in overrides.values())
    if own := _own_task(given):
        if overridden and own.is_user_code:
            raise UsageError(
                f"Preprocessing options change a preset, and {own.name} is your own code. Change them there."
            )
        return own if own.is_user_code else own.over(resolve_task(None, overrides, stored, properties))
    name = str(given or "")
    if stored and (not name or (isinstance(stored, Mapping) and name.lower() == stored.get("name"))):
        task = _stored_task(stored)
    elif name:
        task = _preset(name)
    elif overridden:
        task = PLAIN_IMAGES
    else:
        return None
    task = task.for_model(properties or {})
    return replace(task, recipe=task.recipe.overridden(overrides))


def _own_task(given: object) -> UserTask | None:
    if isinstance(given, str | os.PathLike):
        return load_user_task(str(given)) if str(given).rpartition(":")[0].lower().endswith(".py") else None
    return None if given is None else user_task(given, getattr(given, "__name__", type(given).__name__))


def _preset(name: str) -> Task:
    if name.lower() not in PRESETS:
        raise UsageError(f"There is no task '{name}'. Use {', '.join(PRESETS)} or FILE.py:NAME.")
    return PRESETS[name.lower()]


def _stored_task(content: Mapping[str, Any]) -> Task:
    try:
        if content["decoder"] not in tuple(_BY_DECODER):
            raise ValueError(f"unknown decoder {content['decoder']!r}")
        return _BY_DECODER[content["decoder"]](str(content["name"]), Recipe.from_json(content["preprocessing"]))
    except (KeyError, TypeError, ValueError, AttributeError, UsageError) as error:
        raise ModelError(f"The engine's stored task is not valid ({error}). Build the engine again.") from error
