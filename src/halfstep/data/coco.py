"""Ground truth from a COCO annotation file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from halfstep.data.folders import IMAGE_SUFFIXES, FileIndex, with_suffix
from halfstep.data.image_files import image_sizes
from halfstep.data.tables import as_index
from halfstep.errors import DataError

_Record = Mapping[str, Any]
"""A JSON object of the file, whose keys and types are not yet checked."""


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
    size: tuple[int, int] | None = None
    """The image's width and height, if the file lists them."""


def annotations_for(content: _Record, count: int, files: Sequence[str] | None, path: Path) -> list[Annotations]:
    """Images are found by name. Samples without names follow the order of the file's images."""
    try:
        objects: dict[int | str, list[_Record]] = {_image_id(image["id"]): [] for image in content["images"]}
        if len(objects) < len(content["images"]):
            raise ValueError("two images have the same id")
        for entry in content["annotations"]:
            objects.get(_image_id(entry["image_id"]), []).append(entry)
        categories = tuple(sorted(int(category["id"]) for category in content["categories"]))
        ids = list(objects) if files is None else _ids_of(files, content["images"], path)
        sizes = {_image_id(image["id"]): _listed_size(image) for image in content["images"]}
        labels = [_annotations(image_id, objects[image_id], categories, sizes[image_id]) for image_id in ids]
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"an entry has no {error}" if isinstance(error, KeyError) else error
        raise DataError(f"{path} is not a COCO detection file: {cause}. Give an instances file.") from error
    if len(labels) != count:
        raise DataError(f"{path} labels {len(labels)} images, but there are {count} samples. Give the image folder.")
    return labels


def check_listed_size(label: Annotations, image: Path, own_reader: bool) -> None:
    """Either the boxes or only the listed size may be out of date, so neither is mended.

    A user's own reader may or may not apply EXIF rotation.
    """
    if label.size is None or not with_suffix([image.name], IMAGE_SUFFIXES):
        return
    upright, stored = image_sizes(image)
    if label.size == upright or (own_reader and label.size == stored):
        return
    if label.size == stored:
        raise DataError(
            f"The labels list {image} as {_sides(stored)}, but its EXIF rotation makes it {_sides(upright)}. Remove "
            "the EXIF orientation if the boxes were drawn without it, or else list the upright size."
        )
    raise other_size(label.size, str(image), upright)


def other_size(listed: tuple[int, int], name: str, size: tuple[int, int]) -> DataError:
    return DataError(
        f"The labels list {name} as {_sides(listed)} (width x height), but it is {_sides(size)}, so the boxes may not "
        "fit it. Give the images that were labelled, or make the listed sizes and the boxes match these."
    )


def _sides(size: tuple[int, int]) -> str:
    return f"{size[0]}x{size[1]}"


def _listed_size(image: _Record) -> tuple[int, int] | None:
    """Converters that do not know a size leave it out, or write 0 or -1."""
    width, height = (as_index(str(image.get(side))) or 0 for side in ("width", "height"))
    return (width, height) if min(width, height) > 0 else None


def _image_id(written: object) -> int | str:
    """Converters write 7, 7.0 and "7" for one image."""
    number = written if isinstance(written, int) else as_index(str(written))
    return str(written) if number is None else number


def _ids_of(files: Sequence[str], images: Sequence[_Record], path: Path) -> list[int | str]:
    index = FileIndex(files)
    ids: dict[str, int | str] = {}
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


def _annotations(
    image_id: int | str, objects: Sequence[_Record], categories: tuple[int, ...], size: tuple[int, int] | None
) -> Annotations:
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
        size,
    )
