"""A task says how a file becomes a sample, and what the outputs mean."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from halfstep.data.dataset import Batch, Sample
from halfstep.data.image_files import open_image
from halfstep.data.preprocessing import ImageInput, Recipe, to_tensor
from halfstep.errors import DataError
from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Feed, TensorSpec


@dataclass(frozen=True, eq=False)
class Detections:
    boxes: np.ndarray
    """Left, top, right and bottom, in the pixels of the original image."""
    scores: np.ndarray
    categories: np.ndarray
    """The ids that the labels use."""


Decoded = np.ndarray | Detections
Prepared = tuple[object, object]
"""A sample's feed, and the context that its decoder gets."""


@dataclass(frozen=True)
class Task(ABC):
    name: str
    recipe: Recipe
    threshold: float | None = None
    """For a model that gives one score: above this, the class is 1. The threshold serves as the score of class 0."""
    raw_input: bool = False
    """Whether an engine does the normalising, so that samples are its uint8 RGB pixels, channels last."""

    tokenizer: str | None = None
    """The file or hub name of what turns text into tokens. It is never stored in an engine."""

    decoder: ClassVar[str]
    """The name under which an engine stores this class."""
    is_user_code: ClassVar[bool] = False
    """A user's code reads any kind of file, and is never stored in an engine."""

    reads_running_text: ClassVar[bool] = False
    """Whether a text file is one text, to be cut into windows of tokens. Otherwise each line is a sample."""

    @property
    def takes_labels_as_written(self) -> bool:
        """Whether labels are for the user's own score, and so any text or array, and not only class indices."""
        return False

    @property
    def picks_outputs(self) -> bool:
        """Whether `decode` finds what it needs among all the outputs. If not, scoring chooses the one to give it."""
        return True

    def to_json(self) -> dict[str, Any] | None:
        if self.is_user_code:
            return None
        return json.loads(
            json.dumps({"name": self.name, "decoder": self.decoder, "preprocessing": asdict(self.recipe)})
        )

    def preprocess(self, path: Path, inputs: Sequence[TensorSpec], name: str) -> Prepared:
        return self.preprocess_image(partial(open_image, path), inputs, name)

    def preprocess_image(self, load: Callable[[int], Image.Image], inputs: Sequence[TensorSpec], name: str) -> Prepared:
        """`load` takes the number of channels."""
        spec = max(inputs, key=lambda spec: math.inf if spec.shape is None else len(spec.shape), default=None)
        masks = [other for other in inputs if other is not spec]
        if spec is None or any(other.name != "pixel_mask" for other in masks):
            raise DataError(
                f"An image fills one input, but the model has {len(inputs)}: "
                f"{', '.join(each.name for each in inputs)}. "
                "Give .npz feeds, or prepare the files with --task FILE.py:NAME."
            )
        target = ImageInput.of(spec, self.recipe.layout)
        tensor, placement = to_tensor(load(target.channels), self.recipe, target, name)
        feed = {spec.name: tensor[np.newaxis]} | {mask.name: _full_mask(mask, placement.tensor_size) for mask in masks}
        return feed, placement

    def decode(self, outputs: Feed, batch: Batch) -> list[Decoded]:
        """Each sample's class scores or detections, from outputs that have one row for each."""
        decoded = [
            self.decode_sample({name: value[row] for name, value in outputs.items()}, sample)
            for row, sample in enumerate(batch.samples)
        ]
        return decoded if self.threshold is None else [np.r_[self.threshold, each] for each in decoded]

    @abstractmethod
    def decode_sample(self, outputs: Feed, sample: Sample) -> Decoded: ...


def unfit_outputs(outputs: Feed, expected: str) -> DataError:
    shapes = ", ".join(f"'{name}' {format_shape(value.shape)}" for name, value in outputs.items())
    return DataError(
        f"A sample's outputs ({shapes}) are not {expected}. Choose another --task, or decode them with FILE.py:NAME."
    )


def _full_mask(spec: TensorSpec, size: tuple[int, int]) -> np.ndarray:
    """Hugging Face's DETR exports ask which pixels are real."""
    dims = (spec.shape or ("", ""))[-2:]
    sides = [dim if isinstance(dim, int) else side for dim, side in zip(dims, size[::-1], strict=False)]
    return np.ones((1, *sides), spec.dtype)
