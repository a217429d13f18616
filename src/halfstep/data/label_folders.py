"""Pairs samples with the files that label them, one each, in a folder of labels."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from halfstep.data.folders import IMAGE_SUFFIXES, path_parts
from halfstep.errors import DataError

_MASK_ENDING = re.compile(r"[-_. ](masks?|labels?|lab|l|gt|seg|segmentation|gtfine_labeltrainids)$")
_IMAGE_ENDING = re.compile(r"[-_. ](image|img|leftimg8bit)$")


def without_labels(folder: Path, files: Sequence[str], labels: Path | None) -> list[str]:
    """The file or folder of labels may lie among the samples, or be their very folder."""
    if labels is None or not labels.is_relative_to(real := folder.resolve()):
        return list(files)
    if labels != real:
        return [file for file in files if not (real / file).is_relative_to(labels)]
    stems = {_stem(file) for file in files}
    is_mask = {file for file in files if (bare := _MASK_ENDING.sub("", _stem(file))) != _stem(file) and bare in stems}
    return [file for file in files if file not in is_mask and not file.lower().endswith(".txt")]


def paired_files(samples: Sequence[Path], folder: Path, files: Iterable[str]) -> list[Path | None]:
    """By stem, which for a mask may have an ending such as _mask. Sub-folders must be those that the sample is in."""
    own = set(map(os.path.abspath, samples))
    by_stem: dict[tuple[str, bool], list[str]] = {}
    for file in (file for file in files if os.path.abspath(folder / file) not in own):  # noqa: PTH100
        stem = _stem(file)
        by_stem.setdefault((stem, True), []).append(file)
        if not file.lower().endswith(".txt") and _MASK_ENDING.search(stem):
            by_stem.setdefault((_MASK_ENDING.sub("", stem), False), []).append(file)
    found = [_file_of(sample, by_stem, folder) for sample in samples]
    owners: dict[str, Path] = {}
    for sample, name in zip(samples, found, strict=True):
        if name and (other := owners.setdefault(name, sample)).parent != sample.parent:
            raise DataError(f"{folder / name} could label {other} or {sample}. Give the labels the same sub-folders.")
    return [folder / name if name else None for name in found]


def labels_beside(image: Path) -> Path | None:
    """Where YOLO keeps an image's labels: the last `images` in its path becomes `labels`."""
    *folders, _ = Path(os.path.abspath(image)).parts  # noqa: PTH100, as links are not to be followed.
    places = [place for place, name in enumerate(folders) if name.lower() == "images"]
    if not places or image.suffix.lower() not in IMAGE_SUFFIXES:
        return None
    name = "Labels" if folders[places[-1]] == "Images" else "labels"
    spelled = (Path(*folders[: places[-1]], each, *folders[places[-1] + 1 :]) for each in (name, "labels", "Labels"))
    return next(filter(Path.is_dir, spelled), None)


def _file_of(sample: Path, by_stem: dict[tuple[str, bool], list[str]], folder: Path) -> str | None:
    *folders, name = path_parts(os.path.abspath(sample))  # noqa: PTH100
    stem = _stem(name)
    for key in ((stem, True), (name, True), (stem, False), (_IMAGE_ENDING.sub("", stem), False)):
        within = {file: path_parts(file)[:-1] for file in by_stem.get(key, ())}
        fitting = {file: len(own) for file, own in within.items() if own == folders[len(folders) - len(own) :]}
        best = sorted(file for file, depth in fitting.items() if depth == max(fitting.values()))
        if len(best) > 1:
            raise DataError(f"Both {best[0]} and {best[1]} in {folder} could label {sample}. Remove one.")
        if best:
            return best[0]
    return None


def _stem(file: str) -> str:
    name = path_parts(file)[-1]
    return name.rpartition(".")[0] or name
