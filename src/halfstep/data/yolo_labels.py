"""Ground truth from YOLO's label files: a line for each object, in fractions of the upright image."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from halfstep.data.coco import Annotations
from halfstep.data.image_files import image_sizes
from halfstep.data.labels import Labels
from halfstep.data.tables import as_index
from halfstep.errors import DataError
from halfstep.text import read_text

CLASS_LIST = "classes.txt"
MOST_CLASSES = 100_000

_OVERSHOOT = 0.05
"""Labelling tools let a box run a little past the image's edge."""


@dataclass(frozen=True)
class YoloClasses:
    origin: Path | None = None
    count: int | None = None
    names: tuple[str, ...] | None = None
    keypoint_values: int = 0
    """How many numbers follow each box in a pose data set."""


def listed_classes(folder: Path) -> YoloClasses:
    """labelImg keeps the list among the labels, and Label Studio beside their folder."""
    folder = folder.resolve()
    above = [folder.parent, folder.parent.parent] if folder.parent.name.lower() == "labels" else [folder.parent]
    for path in (each / CLASS_LIST for each in (folder, *above)):
        if path.is_file() and (names := tuple(filter(None, map(str.strip, read_text(path).split("\n"))))):
            return YoloClasses(path, len(names), names)
    return YoloClasses()


def looks_like_yolo(files: Sequence[Path | None]) -> bool:
    """KITTI's label files, and transcripts, start with a word."""
    first = next((rows[0][1] for file in files if file and (rows := _rows(file))), None)
    return first is None or (len(first) >= 5 and as_index(first[0]) is not None)


def yolo_labels(images: Sequence[Path], files: Sequence[Path | None], classes: YoloClasses) -> Labels:
    """An image with no file shows only background."""
    objects = [_objects(file, classes) for file in files]
    ids, categories = _image_ids(images), tuple(range(classes.count or 0))

    def annotations(index: int) -> Annotations:
        size, rows = image_sizes(images[index])[0], objects[index]
        boxes, crowd = rows[:, 1:] * np.tile(size, 2), np.zeros(len(rows), bool)
        return Annotations(
            ids[index], boxes, rows[:, 0].astype(np.int64), boxes[:, 2:].prod(1), crowd, categories, size
        )

    return Labels(annotations, classes.names)


def _image_ids(images: Sequence[Path]) -> list[int | str]:
    """Images that would share an id go by their paths."""
    ids = [int(image.stem) if re.fullmatch("[0-9]{1,18}", image.stem) else image.stem for image in images]
    uses = Counter(ids)
    return [each if uses[each] == 1 else image.as_posix() for each, image in zip(ids, images, strict=True)]


def _rows(file: Path) -> list[tuple[int, list[str]]]:
    """A comma between cells that nothing else separates is a separator, and otherwise a decimal mark."""
    rows = []
    for number, line in enumerate(read_text(file).split("\n"), start=1):
        cells = line.partition("#")[0].replace(";", " ").replace(", ", " ").replace('"', "").split()
        cells = cells[0].split(",") if len(cells) == 1 else [cell.replace(",", ".") for cell in cells]
        if any(cells):
            rows.append((number, list(filter(None, cells))))
    return rows


def _objects(file: Path | None, classes: YoloClasses) -> np.ndarray:
    """Class, left, top, width and height. A repeated line counts once, as it does in training."""
    rows = [_object(cells, f"{file}, line {number}", classes) for number, cells in (_rows(file) if file else ())]
    return np.array(list(dict.fromkeys(rows)), np.float64).reshape(-1, 5)


def _object(cells: Sequence[str], place: str, classes: YoloClasses) -> tuple[float, ...]:
    category = as_index(cells[0])
    if category is None or category < 0:
        raise DataError(
            f"{place}: '{cells[0]:.40}' is not a class index. Write 'class cx cy w h', with classes from 0."
        )
    if classes.count and category >= classes.count:
        raise DataError(
            f"{place}: class {category} is out of range, as {classes.origin} has classes 0 to {classes.count - 1}. "
            "Count classes from 0, or list them all there."
        )
    values = [_number(cell, place) for cell in cells[1:]]
    values = values[:4] if len(values) == 4 + classes.keypoint_values else values
    if len(values) < 4 or len(values) % 2:
        raise DataError(
            f"{place} has {len(cells)} values. Write 'class cx cy w h' with no score, or a class and a polygon's "
            "points. Keypoints need kpt_shape in data.yaml."
        )
    if outside := [value for value in values if not -_OVERSHOOT <= value <= 1 + _OVERSHOOT]:
        raise DataError(
            f"{place}: {outside[0]:g} is not a fraction from 0 to 1. Divide pixels by the image's width or height."
        )
    if len(values) > 4:
        xs, ys = values[::2], values[1::2]
        return category, min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)
    x, y, width, height = values
    if min(width, height) < 0:
        raise DataError(f"{place}: a box cannot have a negative size. Write 'class cx cy w h'.")
    return category, x - width / 2, y - height / 2, width, height


def _number(cell: str, place: str) -> float:
    try:
        if math.isfinite(value := float(cell)):
            return value
    except ValueError:
        pass
    raise DataError(f"{place}: '{cell:.40}' is not a number. Mend or remove the line.")
