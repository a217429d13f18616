"""The images and classes of a YOLO data set, from its data.yaml. Its `download` is never read."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import yaml

from halfstep.data.folders import IMAGE_SUFFIXES, check_image_formats, in_order, list_files, with_suffix
from halfstep.data.tables import as_index
from halfstep.data.yolo_labels import MOST_CLASSES, YoloClasses
from halfstep.errors import DataError
from halfstep.text import read_text

CONFIG_SUFFIXES = frozenset({".yaml", ".yml"})
CALIBRATION_IMAGES = 300

_FOR_SCORING = ("val", "valid", "validation")


@dataclass(frozen=True)
class ImageList:
    folder: Path
    files: list[str]
    classes: YoloClasses

    def sampled(self, count: int, seed: int) -> Self:
        chosen = np.random.default_rng(seed).permutation(len(self.files))[:count]
        return replace(self, files=[self.files[index] for index in sorted(chosen)])


class _Absent(DataError):
    """The file names images that are not there."""


def names_images(path: Path) -> bool:
    try:
        return not _settings(path).keys().isdisjoint(("train", *_FOR_SCORING))
    except DataError:
        return False


def scoring_images(path: Path) -> ImageList:
    settings = _settings(path)
    if not (key := next((key for key in _FOR_SCORING if settings.get(key)), None)):
        raise DataError(f"{path} has no 'val' that names the images to use. Add one, or give their folder.")
    return _image_list(path, settings, key)


def calibration_images(path: Path, seed: int) -> ImageList:
    """People often keep only the validation images of a large data set."""
    settings = _settings(path)
    try:
        images = _image_list(path, settings, "train") if settings.get("train") else scoring_images(path)
    except _Absent:
        if not any(map(settings.get, _FOR_SCORING)):
            raise
        images = scoring_images(path)
    return images.sampled(CALIBRATION_IMAGES, seed)


def _settings(path: Path) -> dict[str, Any]:
    """Every value is read as text, so a class named `no` or `007` keeps its name, and no tag builds anything."""
    try:
        content = yaml.load(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}," if mark else path
        raise DataError(f"{place} is not valid YAML: {getattr(error, 'problem', None) or error}. Mend it.") from error
    if not isinstance(content, Mapping):
        raise DataError(f"{path} is not a YOLO data set's file, with 'val' and 'names'. Check the path.")
    return {key.lower(): value for key, value in content.items() if value not in ("", "null", "~", "None")}


def _image_list(path: Path, settings: Mapping[str, Any], key: str) -> ImageList:
    entries, root = settings[key] if isinstance(settings[key], list) else [settings[key]], settings.get("path", "")
    if not all(isinstance(entry, str) for entry in (root, *entries)):
        raise DataError(f"In {path}, 'path' must be a folder, and '{key}' a folder, a .txt file or a list of those.")
    root = _as_path(root)
    roots = [path.parent / root, root, path.parent / ".." / root, path.parent] if root.parts else [path.parent]
    images = {os.path.abspath(each) for entry in entries for each in _images(entry, roots, f"'{key}' in {path}")}  # noqa: PTH100
    if not images:
        raise _Absent(f"'{key}' in {path} names no images. Check its paths.")
    folder = Path(os.path.commonpath([Path(image).parent for image in images]))
    files = in_order([Path(image).relative_to(folder).as_posix() for image in images])
    return ImageList(folder, files, _classes(path, settings))


def _images(entry: str, roots: list[Path], origin: str) -> Iterator[Path]:
    """Roboflow writes ../valid/images for a folder that lies beside the file."""
    written = _as_path(entry)
    places = [root / each for each in (written, _as_path(str(written).removeprefix("../"))) for root in roots]
    if not (found := next((place for place in places if os.path.exists(place)), None)):  # noqa: PTH110
        raise _Absent(f"{origin} names {places[0]}, which does not exist. Mend the path, or fetch the images.")
    if found.is_dir():
        check_image_formats(found, files := list_files(found))
        yield from (found / file for file in with_suffix(files, IMAGE_SUFFIXES))
        return
    if found.suffix.lower() in IMAGE_SUFFIXES:
        yield found
        return
    for number, line in enumerate(read_text(found).split("\n"), start=1):
        if (name := line.strip().strip('"')) and not name.startswith("#"):
            listed = (base / _as_path(name) for base in (found.parent, *roots, Path()))
            if not (image := next(filter(os.path.isfile, listed), None)):
                raise _Absent(f"{found}, line {number}: {name:.200} does not exist. Mend the path, or remove the line.")
            yield image


def _as_path(written: str) -> Path:
    return Path(os.path.expanduser(written.strip().replace("\\", "/").replace("\0", "")))  # noqa: PTH111


def _classes(path: Path, settings: Mapping[str, Any]) -> YoloClasses:
    names = settings.get("names")
    if isinstance(names, Mapping):
        by_index = {as_index(key): name for key, name in names.items()}
        if set(by_index) != set(range(len(names))):
            raise DataError(f"'names' in {path} must number its {len(names)} classes from 0, with no gaps. Mend it.")
        names = [by_index[index] for index in range(len(names))]
    if names is not None and not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise DataError(f"'names' in {path} must be a list of names, or a mapping from index to name. Mend it.")
    count = _count(settings["nc"], "nc", path) if "nc" in settings else len(names or ()) or None
    if names and count != len(names):
        raise DataError(f"{path} has nc: {count}, but {len(names)} names. Make them agree.")
    shape = settings.get("kpt_shape")
    keypoints = math.prod(_count(size, "kpt_shape", path) for size in shape[:2]) if isinstance(shape, list) else 0
    return YoloClasses(path, count, tuple(names) if names else None, keypoints)


def _count(written: object, key: str, path: Path) -> int:
    count = as_index(written) if isinstance(written, str) else None
    if count is None or not 0 < count <= MOST_CLASSES:
        raise DataError(f"'{key}' in {path} must be a whole number from 1 to {MOST_CLASSES:,}. Mend it.")
    return count
