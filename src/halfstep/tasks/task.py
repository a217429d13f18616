"""A task says how a file becomes a sample, what the outputs answer, and how an answer is scored."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

import numpy as np
from PIL import Image

from halfstep.data.dataset import Batch, Sample
from halfstep.data.image_files import open_image
from halfstep.data.preprocessing import ImageInput, Placement, Recipe, to_tensor
from halfstep.errors import DataError
from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Feed, TensorSpec

Prepared = tuple[object, object]
"""A sample's feed, and the context that its decoder gets."""
Record = dict[str, object]
"""An entry in a file of answers."""
Share = tuple[float, float]
"""A part and its whole. Both are summed over samples before they are divided."""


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
    reads_running_text: ClassVar[bool] = False
    """Whether a text file is one text, to be cut into windows of tokens. Otherwise each line is a sample."""

    @property
    def is_user_code(self) -> bool:
        """Whether the user's code makes the samples. It reads any kind of file, and is never stored in an engine."""
        return False

    @property
    def takes_labels_as_written(self) -> bool:
        """Whether labels are for the user's own score, and so any text or array, and not only class indices."""
        return False

    @property
    def picks_outputs(self) -> bool:
        """Whether `decode` finds what it needs among all the outputs. If not, scoring chooses the one to give it."""
        return True

    def for_model(self, properties: Mapping[str, str]) -> Self:
        """With what the model's metadata says."""
        return self

    def to_json(self) -> dict[str, Any] | None:
        recipe = {key: value for key, value in asdict(self.recipe).items() if key != "centred" or value}
        return json.loads(json.dumps({"name": self.name, "decoder": self.decoder, "preprocessing": recipe}))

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
        return feed, replace(placement, load=load)

    def image_of(self, sample: Sample) -> Image.Image | None:
        """In RGB, at its own size, if the sample came from an image."""
        return sample.context.load(3) if isinstance(sample.context, Placement) and sample.context.load else None

    def needed_outputs(self, outputs: Feed, sample: Sample) -> tuple[str, ...]:
        """Those that `decode_sample` may read, of one sample's outputs."""
        return tuple(outputs)

    def decode(self, outputs: Feed, batch: Batch) -> list[Any]:
        """Each sample's answer, from outputs that have one row for each."""
        decoded = [self.decode_sample(row_of(outputs, row), sample) for row, sample in enumerate(batch.samples)]
        return decoded if self.threshold is None else [np.r_[self.threshold, each] for each in decoded]

    @abstractmethod
    def decode_sample(self, outputs: Feed, sample: Sample) -> Any: ...

    @abstractmethod
    def records(self, outputs: Feed, sample: Sample) -> Iterator[Record]:
        """One sample's answer, as `run` writes it."""

    def distance(self, expected: Any, answer: Any) -> Share | None:
        """How far an answer is from the baseline's. Unlike a metric it moves smoothly, so few samples rank plans."""
        return None


class Agreement(Protocol):
    """How much of what matters in the baseline's answers another engine keeps."""

    def add(self, expected: Any, answer: Any) -> None: ...

    @property
    def per_cent(self) -> float | None: ...


class Scored(ABC):
    """A task whose metric is a function of sums over samples. A user's own score has the same four members."""

    metric: str
    """Its key in `metrics`."""
    lower_is_better: bool = False

    @abstractmethod
    def score(self, answer: Any, label: Any) -> Any:
        """One sample's counts: a number, an array or a mapping of numbers."""

    @abstractmethod
    def total(self, counts: Any, samples: int) -> float:
        """The metric, from the sum of so many samples' counts."""

    is_own_label: ClassVar[bool] = False
    """Whether a sample holds its right answer, as a text holds its next tokens."""

    def takes(self, label: object, answer: Any) -> bool:
        """Whether the data's labels are of the kind to score by. If not, the baseline's answers stand in."""
        return label is not None

    def as_label(self, answer: Any) -> Any:
        return answer

    def is_trivial(self, answer: Any) -> bool:
        """Whether even a ruined engine might give this answer, so that it is of no use as a label."""
        return False

    def guessing(self, counts: Any) -> str | None:
        """Words for summed counts that show no skill, and else "". With None, shuffled labels must tell."""
        return None

    def new_agreement(self) -> Agreement | None:
        return None


class SameValues:
    """The agreement of answers that are a choice at each of many places."""

    def __init__(self, choices: Callable[[Any], np.ndarray]) -> None:
        self._choices, self._same, self._count = choices, 0, 0

    def add(self, expected: Any, answer: Any) -> None:
        theirs, ours = self._choices(expected), self._choices(answer)
        self._same += int(np.count_nonzero(theirs == ours)) if theirs.shape == ours.shape else 0
        self._count += theirs.size

    @property
    def per_cent(self) -> float | None:
        return 100 * self._same / self._count if self._count else None


def row_of(outputs: Feed, row: int) -> Feed:
    return {name: value[row, ...] for name, value in outputs.items()}


def placement_of(sample: Sample) -> Placement | None:
    """For a sample that came as an array, the image is the tensor. None if no input is like an image."""
    if isinstance(sample.context, Placement):
        return sample.context
    shape = max((value.shape for value in sample.values.values()), key=len, default=())
    if len(shape) < 3:
        return None
    height, width = shape[-3:-1] if shape[-1] < shape[-3] else shape[-2:]
    return Placement((width, height), (width, height))


def relative_distance(expected: np.ndarray, answer: np.ndarray) -> Share:
    size = float(np.linalg.norm(expected))
    if not math.isfinite(size):
        return 0, 0
    return float(np.linalg.norm(answer - expected)) if answer.shape == expected.shape else size, size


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
