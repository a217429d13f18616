"""Labels from arrays, class folders and files, and the check that they fit a classifier."""

import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from halfstep.data.arrays import Array, file_format, open_arrays
from halfstep.data.coco import annotations_for
from halfstep.data.label_lists import as_index, labels_in_table
from halfstep.data.tables import Row, parse_table
from halfstep.errors import DataError
from halfstep.overwrites import FilePath
from halfstep.text import parse_json, read_text

LabelsLike: TypeAlias = FilePath | ArrayLike
"""A path, or a label for each sample."""
Label = Callable[[int], Any]


class Labels(NamedTuple):
    of: Label
    classes: tuple[str, ...] | None = None


LabelSource = Callable[[int, Sequence[str] | None], Labels]
"""From the number of samples, and each one's file where they have files."""


def label_key(names: Iterable[str]) -> str | None:
    return next((name for name in names if name.lower() in ("labels", "label")), None)


def labels_in_array(array: Array, count: int, origin: str) -> Label:
    """Class indices, also from a column or one-hot rows. Other labels (masks, targets) stay arrays."""
    if not array.shape:
        array = array[...].reshape(1)
    _check_count(array.shape[0], count, origin)
    if array.dtype.kind not in "biuf":
        raise DataError(f"The labels in {origin} have type {array.dtype}. Save them as class indices.")
    indices = []
    for row in range(count) if any(size != 1 for size in array.shape[1:]) else ():
        value = array[row]
        if value.ndim != 1 or np.count_nonzero(value) != 1 or value.max() != 1:
            return lambda index: array[index]
        indices.append(value.argmax())
    values = np.array(indices) if indices else array[...].reshape(count)
    if not (np.isfinite(values) & (values == np.rint(values))).all():
        return lambda index: np.asarray(values[index])
    return values.astype(np.int64).item


def labels_from_folders(files: Sequence[str]) -> Labels | None:
    """None unless every file lies in a sub-folder, and there are several of those or one that is a number."""
    if not all("/" in file for file in files):
        return None
    folders = [file.partition("/")[0] for file in files]
    return _indexed(folders) if len(set(folders)) > 1 or as_index(folders[0]) is not None else None


def read_labels(source: LabelsLike) -> LabelSource:
    """A path or a list, read once, to be matched with samples later."""
    if not isinstance(source, str | os.PathLike):
        return lambda count, files: Labels(labels_in_array(np.asarray(source), count, "the list of labels"))
    path = Path(source)
    if not path.is_fifo() and file_format(path):  # A pipe can be read only once.
        arrays = open_arrays(path)
        key = label_key(arrays) if len(arrays) > 1 else next(iter(arrays))
        if key is None:
            raise DataError(f"{path} has no array named 'labels', only {', '.join(arrays)}. Save them under that name.")
        return lambda count, files: Labels(labels_in_array(arrays[key], count, str(path)))
    if not (text := read_text(path)).lstrip().startswith(("{", "[")):
        return partial(_labels_in_rows, parse_table(text), path)
    content = parse_json(text, path)
    if isinstance(content, Mapping) and "images" in content:
        return lambda count, files: Labels(annotations_for(content, count, files, path).__getitem__)
    return partial(_labels_in_rows, _json_rows(content), path)


def _labels_in_rows(rows: Sequence[Row], path: Path, count: int, files: Sequence[str] | None) -> Labels:
    cells = labels_in_table(rows, count, files, path)
    _check_count(len(cells), count, str(path))
    return _indexed(_spelled_alike(cells))


def check_class_labels(
    labels: np.ndarray, predictions: np.ndarray, class_count: int, classes: Sequence[str] | None = None
) -> None:
    """Refuse labels that cannot be this model's, given its top-1 `predictions` and `Dataset.classes`."""
    if classes is not None and len(classes) != class_count:
        raise DataError(
            f"The labels name {len(classes)} classes but the model has {class_count}, so their indices are unknown. "
            "Name the classes by index, or give --labels with a list of 'file index' lines."
        )
    lowest, highest = int(labels.min()), int(labels.max())
    hits, shifted_hits = (int((predictions == labels - shift).sum()) for shift in (0, 1))
    matches_when_shifted = len(labels) >= 20 and shifted_hits > max(len(labels) / 2, 4 * hits)
    if lowest >= 1 and (highest == class_count or matches_when_shifted):
        raise DataError(
            f"The labels run from {lowest} to {highest} and seem to be counted from 1, but the model's {class_count} "
            "classes are counted from 0. Subtract 1 from every label."
        )
    if lowest < 0 or highest >= class_count:
        raise DataError(
            f"The labels run from {lowest} to {highest}, but the model's classes are 0 to {class_count - 1}. "
            "Check that they belong to this model."
        )


def _json_rows(content: Any) -> list[Row]:
    """A list of labels, pairs or records, or a mapping from file to label, as a table."""
    entries: list[Any] = list(content.items() if isinstance(content, Mapping) else content)
    if entries and all(isinstance(entry, Mapping) for entry in entries):
        entries = [list(entries[0]), *([entry.get(key, "") for key in entries[0]] for entry in entries)]
    return [
        Row(number, tuple(map(str, entry)) if isinstance(entry, list | tuple) else (str(entry),))
        for number, entry in enumerate(entries, start=1)
    ]


def _spelled_alike(names: Sequence[str]) -> list[str]:
    """`Cat` and `cat` are one class, under its commonest spelling."""
    keys = {name: " ".join(unicodedata.normalize("NFKC", name).casefold().split()) for name in set(names)}
    spellings = {keys[name]: name for name, _ in reversed(Counter(names).most_common())}
    return [spellings[keys[name]] for name in names]


def _indexed(cells: Sequence[str]) -> Labels:
    """Numbers are indices. Names are numbered in sorted order, as PyTorch and Keras number class folders."""
    indices = [as_index(cell) for cell in cells]
    if None not in indices:
        return Labels(indices.__getitem__)
    classes = {name: index for index, name in enumerate(sorted(set(cells)))}
    return Labels(lambda sample: classes[cells[sample]], tuple(classes))


def _check_count(labels: int, samples: int, origin: str) -> None:
    if labels != samples:
        raise DataError(
            f"There are {labels} labels in {origin}, but {samples} samples. Give one label for each sample."
        )
