"""Finds the task that the options ask for, and opens every form of data as a `Dataset`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import EllipsisType

from halfstep.arguments.declaration import flag_of
from halfstep.arguments.labels import Unlabelled, own_labels, read_labels
from halfstep.arguments.options import Preprocessing, TaskOptions
from halfstep.arguments.samples import Inputs, open_pixels, open_samples
from halfstep.arguments.texts import find_texts, open_texts
from halfstep.data.batching import Batching
from halfstep.data.dataset import Dataset
from halfstep.data.feeds import Data, OptionalInput, readable_twice
from halfstep.data.independence import split_into_samples
from halfstep.data.labels import LabelsLike
from halfstep.data.yolo_config import CONFIG_SUFFIXES, ImageList, calibration_images, names_images, scoring_images
from halfstep.errors import UsageError
from halfstep.ir.default_inputs import with_defaults_fed
from halfstep.ir.graph import Graph
from halfstep.ops.shapes import with_required_sizes
from halfstep.runtime.file import EngineFile
from halfstep.tasks.classification import PLAIN_IMAGES, Classifier
from halfstep.tasks.presets import resolve_task
from halfstep.tasks.raw_input import folded_task
from halfstep.tasks.task import Task


class _Unstored(Classifier):
    """It only carries a tokenizer, so an engine has nothing of it to keep."""

    def to_json(self) -> None:
        return None


def find_task(options: TaskOptions, files: Mapping[str, EngineFile]) -> Task | None:
    """All engines see the same tensors, so those that store their preprocessing must agree on it."""
    name, overrides = options["task"], {key: options.get(key) for key in Preprocessing.__annotations__}
    stored = {engine: file.metadata.task for engine, file in files.items() if file.metadata.task}
    first = next(iter(stored.values()), None)
    agreed = all(task == first for task in stored.values())
    if not (agreed or name):
        raise UsageError(f"{' and '.join(stored)} store different preprocessing. Choose one for all with --task.")
    properties = {key: value for file in files.values() for key, value in file.graph.header.properties.items()}
    task = resolve_task(name, overrides, first if agreed else None, properties)
    for engine, file in files.items():
        if file.metadata.raw_input and task:
            _check_normalisation(engine, folded_task(file), overrides)
            task = replace(task, raw_input=True)
    if (tokenizer := options.get("tokenizer")) is not None:
        task = replace(task or _Unstored(PLAIN_IMAGES.name, PLAIN_IMAGES.recipe), tokenizer=os.fspath(tokenizer))
    return task


def _check_normalisation(engine: str, folded: Task, overrides: Mapping[str, object]) -> None:
    asked = folded.recipe.overridden(overrides)
    for option in ("mean", "std", "channel_order", "layout"):
        if getattr(asked, option) != getattr(folded.recipe, option):
            flag = flag_of(option)
            raise UsageError(f"{engine} takes raw pixels, so its {flag} is built in. Leave it out, or build again.")


def open_data(
    source: Data, graph: Graph, *, labels: LabelsLike | EllipsisType | None = ..., task: Task | None = None
) -> Dataset:
    """`labels`, a path or a list, replace the data's own.

    A command that scores passes `labels`, if only as None. For the others, faulty labels are left out.
    """
    config = _yolo_config(source, task)
    return _open(scoring_images(config) if config else readable_twice(source), graph, labels, task)


def open_calibration(source: Data, graph: Graph, task: Task | None, seed: int) -> Dataset:
    """Of a data set that has splits, this is a sample of the one for training."""
    config = _yolo_config(source, task)
    return _open(calibration_images(config, seed) if config else readable_twice(source), graph, ..., task)


def _yolo_config(source: Data, task: Task | None) -> Path | None:
    """To a user's own code, any other YAML file is a sample."""
    if not isinstance(source, str | os.PathLike) or (path := Path(source)).suffix.lower() not in CONFIG_SUFFIXES:
        return None
    return None if path.is_dir() or (task and task.is_user_code and not names_images(path)) else path


def _open(
    source: Data | ImageList, graph: Graph, labels: LabelsLike | EllipsisType | None, task: Task | None
) -> Dataset:
    given = None if labels is None or labels is ... else read_labels(labels, task)
    skipped = Path(labels).resolve() if isinstance(labels, str | os.PathLike) else None
    texts = find_texts(source, graph, task, skipped)

    def read(inputs: Inputs, batching: Batching) -> Dataset:
        if texts:
            dataset, files = open_texts(texts, inputs, batching, task, labels is None)
        elif task and task.raw_input and not task.is_user_code:
            dataset, files = open_pixels(source, inputs, batching, task, skipped)
        else:
            dataset, files = open_samples(source, inputs, batching, task, skipped)
        samples = Unlabelled(len(dataset), files, source)
        if given:
            return dataset.with_labels(given(samples))
        return dataset if dataset.labelled else dataset.with_labels(own_labels(samples, task, labels is None))

    inputs = _with_channels_known(graph) if task else graph.inputs
    dataset = split_into_samples(graph, partial(read, inputs))
    fed = with_defaults_fed(graph, dataset.array_names)
    if fed is graph:
        return dataset
    optional = (
        OptionalInput(**vars(spec), default=graph.constants[spec.name]) for spec in fed.inputs[len(graph.inputs) :]
    )
    return split_into_samples(fed, partial(read, (*inputs, *optional)))


def _with_channels_known(graph: Graph) -> Inputs:
    """If an image input leaves its channels free, the weights tell how many there are, and on which axis."""
    images = (spec.shape for spec in graph.inputs if spec.shape and len(spec.shape) == 4)
    is_free = any(isinstance(shape[1], str) and isinstance(shape[3], str) for shape in images)
    return (with_required_sizes(graph) if is_free else graph).inputs
