"""The shapes, preprocessing and calibration images that a spec asks for."""

import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from halfstep.data.batching import Batching
from halfstep.data.dataset import Dataset, Sample
from halfstep.data.folders import list_files, with_suffix
from halfstep.data.image_files import open_image
from halfstep.data.images import ImageInput, to_tensor
from halfstep.data.preprocessing import Recipe
from halfstep.errors import DataError, ModelError
from halfstep.ir.graph import Graph, Shape, TensorSpec
from halfstep.overwrites import note_read
from halfstep.tasks.classification import Classifier
from halfstep.tasks.detr import Dino
from halfstep.tasks.task import Task
from halfstep.tensorrt.tao.spec import CALIBRATION, ROOT, TENSORRT, Spec

NETWORKS = ("dino", "deformable_detr", "ml_recog")

_RECOGNITION_MARGIN = 1.14
_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp"})


@dataclass(frozen=True)
class Profile:
    input: TensorSpec
    image: Shape
    """Channels, height and width."""
    batches: tuple[int, int, int]
    """The least, the usual and the most."""

    def shapes(self, index: int) -> dict[str, Shape]:
        return {self.input.name: (self.batches[index], *self.image)}


def profile_of(graph: Graph, spec: Spec) -> Profile:
    """The model's own sizes come first."""
    if len(graph.inputs) != 1 or len(shape := graph.inputs[0].shape or ()) != 4:
        raise ModelError(
            f"{spec[f'{ROOT}.onnx_file']} does not take one batch of images, as TAO's models do. Use `halfstep build`."
        )
    image = tuple(
        size if isinstance(size, int) else spec.count(f"{ROOT}.input_{name}")
        for size, name in zip(shape[1:], ("channel", "height", "width"), strict=True)
    )
    if (fixed := shape[0] if isinstance(shape[0], int) else spec[f"{ROOT}.batch_size"]) > 0:
        return Profile(graph.inputs[0], image, (fixed, fixed, fixed))
    least, usual, most = (spec.count(f"{TENSORRT}.{name}_batch_size") for name in ("min", "opt", "max"))
    if not least <= usual <= most:
        raise spec.error(f"{TENSORRT}.opt_batch_size", f"is {usual}, outside the batch sizes {least} to {most}")
    return Profile(graph.inputs[0], image, (least, usual, most))


def task_of(network: str, spec: Spec, profile: Profile) -> Task:
    size = profile.image[1:]
    if network != "ml_recog":
        mean, std = (_numbers(spec, f"dataset.augmentation.input_{name}", profile.image[0]) for name in ("mean", "std"))
        return Dino("dino", Recipe(size, "stretch", interpolation="linear", mean=mean, std=std))
    larger = tuple(int(side * _RECOGNITION_MARGIN) for side in size)
    mean, std = (_numbers(spec, f"dataset.pixel_{name}", profile.image[0]) for name in ("mean", "std"))
    return Classifier(f"tao-{network}", Recipe(size, "crop", resize=larger, crop=size, mean=mean, std=std))


def calibration_images(spec: Spec, seed: int) -> list[Path]:
    """A shuffled choice of whole batches, as in TAO, but the same one every time."""
    key, size = f"{CALIBRATION}.cal_image_dir", spec.count(f"{CALIBRATION}.cal_batch_size")
    images = []
    for folder in map(Path, map(str, spec[key])):
        if not folder.is_dir():
            raise spec.error(key, f"names {folder}, which is not a folder")
        images += [folder / name for name in sorted(with_suffix(list_files(folder), _SUFFIXES))]
    if len(images) < size:
        raise DataError(
            f"{key} holds {len(images)} images, fewer than one batch of {size}. Add images, or lower cal_batch_size."
        )
    note_read(*images)
    random.Random(seed).shuffle(images)
    return images[: size * min(spec.count(f"{CALIBRATION}.cal_batches"), len(images) // size)]


def calibration_data(images: Sequence[Path], task: Task, profile: Profile) -> Dataset:
    """The scales do not depend on the batching, so the smallest batch serves. The first images fill the last batch."""
    name, size = profile.input.name, profile.batches[0]
    target = ImageInput(profile.input, profile.image[0], False, *profile.image[1:])

    def read(index: int) -> Sample:
        path = images[index % len(images)]
        return Sample(
            str(path), {name: to_tensor(open_image(path, target.channels), task.recipe, target, str(path))[0]}
        )

    return Dataset(read, range(-(-len(images) // size) * size), Batching({name: 0}, fixed=size))


def _numbers(spec: Spec, key: str, channels: int) -> tuple[float, ...]:
    values = spec[key]
    are_numbers = all(type(value) in (int, float) and abs(value) <= sys.float_info.max for value in values)
    if len(values) not in (1, channels) or not are_numbers:
        raise spec.error(key, f"must be {channels} numbers, not {values!r}")
    if key.endswith("std") and 0 in values:
        raise spec.error(key, "cannot hold 0, as pixels are divided by it")
    return tuple(map(float, values))
