"""Ground truth from a COCO annotation file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from halfstep.data.folders import FileIndex
from halfstep.data.label_lists import as_index
from halfstep.errors import DataError


@dataclass(frozen=True, eq=False)
class Annotations:
    """One image's objects."""

    image_id: int | str
    boxes: np.ndarray
    """Left, top, width and height in pixels, as COCO writes them."""
    categories: np.ndarray
    areas: np.ndarray
    crowd: np.ndarray
    all_categories: tuple[int, ...]
    """The file's category ids, ascending."""


def annotations_for(
    content: Mapping[str, Any], count: int, files: Sequence[str] | None, path: Path
) -> list[Annotations]:
    """Images are found by name. Samples without names follow the order of the file's images."""
    try:
        objects: dict[Any, list[Any]] = {_image_id(image["id"]): [] for image in content["images"]}
        if len(objects) < len(content["images"]):
            raise ValueError("two images have the same id")
        for entry in content["annotations"]:
            objects.get(_image_id(entry["image_id"]), []).append(entry)
        categories = tuple(sorted(int(category["id"]) for category in content["categories"]))
        ids = list(objects) if files is None else _ids_of(files, content["images"], path)
        labels = [_annotations(image_id, objects[image_id], categories) for image_id in ids]
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"an entry has no {error}" if isinstance(error, KeyError) else error
        raise DataError(f"{path} is not a COCO detection file: {cause}. Give an instances file.") from error
    if len(labels) != count:
        raise DataError(f"{path} labels {len(labels)} images, but there are {count} samples. Give the image folder.")
    return labels


def _image_id(written: Any) -> int | str:
    """Converters write 7, 7.0 and "7" for one image."""
    number = written if isinstance(written, int) else as_index(str(written))
    return str(written) if number is None else number


def _ids_of(files: Sequence[str], images: Sequence[Any], path: Path) -> list[Any]:
    index = FileIndex(files)
    ids: dict[str, Any] = {}
    for image in images:
        if file := index.find(image["file_name"]):
            if file in ids:
                raise DataError(f"{path} lists {file} twice, as images {ids[file]} and {image['id']}. Remove one.")
            ids[file] = _image_id(image["id"])
    if missing := [file for file in files if file not in ids]:
        raise DataError(
            f"{path} has labels for {len(files) - len(missing)} of the {len(files)} images, and none for "
            f"{missing[0]}. Check that it belongs to this folder."
        )
    return [ids[file] for file in files]


def _annotations(image_id: Any, objects: Sequence[Any], categories: tuple[int, ...]) -> Annotations:
    boxes = np.array([entry["bbox"] for entry in objects], np.float64).reshape(len(objects), 4)
    if not np.isfinite(boxes).all():
        raise ValueError(f"a box of image {image_id} is not four numbers")
    if unknown := {int(entry["category_id"]) for entry in objects}.difference(categories):
        raise ValueError(f"image {image_id} has an object of category {min(unknown)}, which is not listed")
    return Annotations(
        image_id,
        boxes,
        np.array([entry["category_id"] for entry in objects], np.int64),
        np.array([entry.get("area", box[2] * box[3]) for entry, box in zip(objects, boxes, strict=True)], np.float64),
        np.array([bool(int(entry.get("iscrowd", 0))) for entry in objects], bool),
        categories,
    )
