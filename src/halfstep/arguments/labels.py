"""Finds the samples' labels: those that `--labels` gives, or else those that lie with the data."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from halfstep.data.arrays import file_format, open_arrays
from halfstep.data.coco import annotations_for, check_listed_size
from halfstep.data.folders import IMAGE_SUFFIXES, list_files, with_suffix
from halfstep.data.label_folders import labels_beside, paired_files
from halfstep.data.labels import (
    Cell,
    Labels,
    LabelsLike,
    LabelSource,
    check_count,
    label_key,
    labels_from_folders,
    labels_in_json_table,
    labels_in_table,
    labels_of_array,
)
from halfstep.data.masks import MASK_SUFFIXES, read_label_array, read_mask
from halfstep.data.texts import JSON_LINES
from halfstep.data.written_labels import labels_by_name, labels_in_json, labels_in_text, typed_column
from halfstep.data.yolo_config import ImageList
from halfstep.data.yolo_labels import YoloClasses, listed_classes, looks_like_yolo, yolo_labels
from halfstep.errors import DataError
from halfstep.overwrites import note_read
from halfstep.tasks.classification import Classifier
from halfstep.tasks.detection import Detector
from halfstep.tasks.task import Task
from halfstep.text import parse_json, parse_json_lines, read_text

_LISTED = "the list of labels"
_TEXT = frozenset({".txt"})


@dataclass(frozen=True)
class Unlabelled:
    """What labels are matched with."""

    count: int
    files: Sequence[str] | None
    """Each sample's, where they have files."""
    source: object

    @property
    def paths(self) -> list[Path]:
        if isinstance(self.source, ImageList):
            folder = self.source.folder
        else:
            path = Path(self.source if isinstance(self.source, str | os.PathLike) else "")
            folder = path if path.is_dir() else path.parent
        return [folder / file for file in self.files or ()]

    def classes(self, folder: Path) -> YoloClasses:
        if isinstance(self.source, ImageList) and self.source.classes.count:
            return self.source.classes
        return listed_classes(folder)


def read_labels(source: LabelsLike, task: Task | None) -> Callable[[Unlabelled], Labels]:
    """A path or a list, read once, to be matched with samples later."""
    as_written = bool(task and task.takes_labels_as_written)
    if not isinstance(source, str | os.PathLike):
        return partial(_matched, _in_python(source, as_written))
    if (path := Path(source)).is_dir():
        return partial(_in_folder, path, as_written)
    if not path.is_fifo() and file_format(path):  # A pipe can be read only once.
        return partial(_matched, _in_arrays(path, as_written))
    text = read_text(path)
    if as_written and path.suffix.lower() in JSON_LINES:
        return partial(_matched, labels_in_json(parse_json_lines(text, path), path))
    is_prose = as_written and path.suffix.lower() in (".txt", ".csv", ".tsv")  # A transcript may start with [NOISE].
    if is_prose or not text.lstrip().startswith(("{", "[")):
        return partial(_matched, labels_in_text({path: text}, path) if as_written else labels_in_table(text, path))
    content = parse_json(text, path)
    if isinstance(content, Mapping) and "images" in content:
        return partial(_in_coco, content, path, bool(task and task.is_user_code))
    if not as_written:
        return partial(_matched, labels_in_json_table(content, path))
    if isinstance(content, Mapping):
        return partial(_matched, labels_by_name(content, path))
    return partial(_matched, labels_in_json(list(enumerate(content, start=1)), path))


def own_labels(samples: Unlabelled, task: Task | None, needed: bool) -> Labels | None:
    """YOLO's label files, or class folders. Unless they are `needed`, faulty ones are left out."""
    is_listed = isinstance(samples.source, ImageList)
    may_detect = isinstance(task, Detector) or (isinstance(task, Classifier) and task.picks_outputs)
    try:
        if (may_detect or (is_listed and task is None)) and (boxes := _beside_images(samples, task)):
            return boxes
    except DataError:
        if needed:
            raise
    return labels_from_folders(samples.files) if samples.files and not is_listed else None


def _matched(source: LabelSource, samples: Unlabelled) -> Labels:
    return source(samples.count, samples.files)


def _in_python(given: Any, as_written: bool) -> LabelSource:
    if isinstance(given, Mapping) and as_written:
        return labels_by_name(given, _LISTED)
    if isinstance(given, Iterable) and not isinstance(given, Mapping) and not hasattr(given, "__array__"):
        given = list(given)
        if as_written:
            return partial(_in_list, given)
        if given and all(getattr(each, "ndim", 0) > 1 for each in given) and len({each.shape for each in given}) > 1:
            return partial(_in_list, list(map(np.asarray, given)))
    try:
        array = np.asarray(given)
    except ValueError as error:
        raise DataError("The labels differ in shape. Give a class for each sample, or an array for each.") from error
    return lambda count, files: labels_of_array(array, count, _LISTED, as_written)


def _in_list(labels: Sequence[Any], count: int, files: Sequence[str] | None) -> Labels:
    check_count(len(labels), count, _LISTED)
    return Labels(labels.__getitem__)


def _in_arrays(path: Path, as_written: bool) -> LabelSource:
    arrays = open_arrays(path)
    key = label_key(arrays) if len(arrays) > 1 else next(iter(arrays))
    if key is None:
        raise DataError(f"{path} has no array named 'labels', only {', '.join(arrays)}. Save them under that name.")
    return lambda count, files: labels_of_array(arrays[key], count, str(path), as_written)


def _in_coco(content: Mapping[str, Any], path: Path, own_reader: bool, samples: Unlabelled) -> Labels:
    labels = annotations_for(content, samples.count, samples.files, path)
    for label, image in zip(labels, samples.paths, strict=False):
        check_listed_size(label, image, own_reader)
    return Labels(labels.__getitem__)


def _in_folder(folder: Path, as_written: bool, samples: Unlabelled) -> Labels:
    """A .txt file or a mask for each sample. Transcripts may also be in lists, as LibriSpeech has for each chapter."""
    if not (paths := samples.paths) or len(set(paths)) < len(paths):
        raise DataError(
            f"The labels in {folder} are matched by file name, so give a folder with a file for each sample."
        )
    files = list_files(folder)
    if any(texts := paired_files(paths, folder, with_suffix(files, _TEXT))):
        are_images = bool(with_suffix([paths[0].name], IMAGE_SUFFIXES))
        if not as_written or (are_images and looks_like_yolo(texts)):
            return yolo_labels(paths, texts, samples.classes(folder))
        cells = [Cell(file, 1, read_text(file).strip()) for file in _one_each(texts, paths, folder)]
        return Labels(typed_column(cells).__getitem__)
    if any(found := paired_files(paths, folder, with_suffix(files, MASK_SUFFIXES))):
        note_read(*(masks := _one_each(found, paths, folder)))
        return Labels(lambda index: (read_label_array if as_written else read_mask)(masks[index]))
    if as_written and (lists := [folder / file for file in files if file.lower().endswith(".trans.txt")]):
        return _matched(labels_in_text({file: read_text(file) for file in lists}, folder), samples)
    raise _none_match(folder, paths[0], ".txt file or mask")


def _one_each(files: Sequence[Path | None], samples: Sequence[Path], folder: Path) -> list[Path]:
    if None in files:
        raise DataError(
            f"{folder} has labels for {len(files) - files.count(None)} of the {len(files)} samples, and none for "
            f"{samples[files.index(None)]}. Give one for each, with the same stem."
        )
    return list(filter(None, files))


def _beside_images(samples: Unlabelled, task: Task | None) -> Labels | None:
    """Darknet keeps each label file in its image's own folder."""
    paths, is_listed = samples.paths, isinstance(samples.source, ImageList)
    groups: dict[Path, list[Path]] = {}
    for path in paths:
        groups.setdefault(path.parent, []).append(path)
    files: dict[Path, Path | None] = {}
    searched = None
    for own, images in groups.items():
        if folder := labels_beside(images[0]) or (own if is_listed else None):
            names = [file for file in with_suffix(list_files(folder), _TEXT) if "/" not in file]
            files |= zip(images, paired_files(images, folder, names), strict=True)
            searched = searched or (folder if names else None)
    found = [files.get(path) for path in paths]
    if first := next(filter(None, found), None):
        return yolo_labels(paths, found, samples.classes(first.parent)) if is_listed or looks_like_yolo(found) else None
    if is_listed or (searched and isinstance(task, Detector)):
        raise _none_match(searched or "the folder 'labels' beside 'images'", paths[0], ".txt file")
    return None


def _none_match(folder: Path | str, sample: Path, kind: str) -> DataError:
    return DataError(
        f"No {kind} in {folder} has the stem of any sample, such as {sample.name}. "
        "Give --labels with the labels of these samples."
    )
