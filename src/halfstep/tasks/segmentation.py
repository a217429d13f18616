"""Semantic segmentation: a class for each pixel, scored by the mean intersection over union."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from halfstep.data.arrays import is_float
from halfstep.data.dataset import Sample
from halfstep.data.preprocessing import Placement, Recipe
from halfstep.errors import DataError
from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Feed
from halfstep.tasks.classification import NO_CLASS
from halfstep.tasks.detection import image_id
from halfstep.tasks.task import Record, SameValues, Scored, Share, Task, placement_of, unfit_outputs

VOID = 255
"""The label of pixels that do not count, or in a mask of black and white, of the object."""
UNSEEN = -2
"""The class of pixels that a crop kept from the model."""
_MOST_UNCOUNTED = 1024
"""Room for the classes of a model that gives one plane, which may hold their indices."""
_OVERSHOOT = 0.02
_LEAST_SKILL = 0.05


@dataclass(frozen=True, eq=False)
class Mask:
    classes: np.ndarray
    count: int | None
    """Of the model's classes, if the sample shows that."""
    is_one_plane: bool = False


class Segmenter(Task, Scored):
    decoder = "segmentation"
    metric = "miou"

    def needed_outputs(self, outputs: Feed, sample: Sample) -> tuple[str, ...]:
        """The first, where a network also gives those of its auxiliary heads."""
        for name, value in outputs.items():
            if value.size and value.squeeze().ndim >= 2 and value.dtype.kind not in "OSU":
                return (name,)
        raise unfit_outputs(outputs, "class scores or a class for each pixel")

    def decode_sample(self, outputs: Feed, sample: Sample) -> Mask:
        """At the size of the image, unless the sample's mask has that of the output."""
        (name,) = self.needed_outputs(outputs, sample)
        placement, label = placement_of(sample), sample.label
        planes = _planes(outputs[name], placement, sample)
        fits_label = isinstance(label, np.ndarray) and label.squeeze().shape == planes.shape[1:]
        is_same_size = placement and planes.shape[1:] == placement.image_size[::-1]
        if planes.ndim != 3 or not placement or (fits_label and not is_same_size):
            placement = None
        if len(planes) == 1 and not (is_float(planes.dtype) and _holds_scores(planes)):
            classes, count = next(_laid_over(planes, placement, Image.Resampling.NEAREST)), None
            classes = np.where((classes >= 0) & (classes < _MOST_UNCOUNTED), classes, NO_CLASS).astype(np.int16)
        else:
            classes, count = _best(planes, placement), max(len(planes), 2)
        return Mask(np.where(_is_seen(placement), classes, UNSEEN) if placement else classes, count, len(planes) == 1)

    def takes(self, label: object, answer: Mask) -> bool:
        return isinstance(label, np.ndarray) and label.ndim >= 2

    def score(self, answer: Mask, label: np.ndarray) -> np.ndarray:
        """For each class, the pixels that are rightly given it, are given it, have it, and are void but given it."""
        label, width = _as_mask(label, answer), answer.count or _MOST_UNCOUNTED
        said, is_seen = answer.classes, answer.classes != UNSEEN
        is_void = (label == VOID) & (not answer.count or answer.count <= VOID)
        counts_here = is_seen & ~is_void & (label >= 0)
        if (highest := label[counts_here].max(initial=0)) >= width:
            raise DataError(
                f"The mask has class {highest}, but the model's classes are 0 to {width - 1}. Save masks as PNG or "
                f"arrays, with a class index in each pixel and {VOID} in those that do not count."
            )
        width = _MOST_UNCOUNTED if answer.is_one_plane else width  # Every sample's counts have one shape.
        parts = said[counts_here & (said == label)], said[counts_here], label[counts_here], said[is_seen & is_void]
        return np.array([np.bincount(part[part >= 0], minlength=width) for part in parts])

    def total(self, counts: np.ndarray, samples: int) -> float:
        """Over the classes that either the masks or the answers hold."""
        right, said, true = _with_white_as_object(counts)
        if not true.any():
            raise DataError(f"Every pixel of the masks is {VOID} or negative, and those do not count. Check --labels.")
        union = said + true - right
        return 100 * float(np.mean(right[union > 0] / union[union > 0]))

    def as_label(self, answer: Mask) -> np.ndarray:
        return answer.classes

    def is_trivial(self, answer: Mask) -> bool:
        return len(np.unique(answer.classes[answer.classes >= 0])) < 2

    def guessing(self, counts: np.ndarray) -> str:
        """By Cohen's kappa. Masks of one class leave only the share of right pixels to go by."""
        right, said, true = _with_white_as_object(counts)
        hits, chance = right.sum() / true.sum(), said @ true / true.sum() ** 2
        skill = (hits - chance) / (1 - chance) if np.count_nonzero(true) > 1 else hits
        words = f"gets {100 * hits:.2f}% of the pixels right, which cannot be told from guessing ({100 * chance:.2f}%)"
        return words if skill < _LEAST_SKILL else ""

    def new_agreement(self) -> SameValues:
        return SameValues(lambda mask: mask.classes[mask.classes != UNSEEN])

    def distance(self, expected: Mask, answer: Mask) -> Share:
        is_alike = expected.classes.shape == answer.classes.shape
        size = expected.classes.size
        return int(np.count_nonzero(expected.classes != answer.classes)) if is_alike else size, size

    def records(self, outputs: Feed, sample: Sample) -> Iterator[Record]:
        """For each class, COCO's run lengths: down the columns, beginning with pixels of other classes."""
        classes = self.decode_sample(outputs, sample).classes
        in_columns = classes.ravel(order="F")
        for category in np.unique(classes[classes >= 0]).tolist():
            edges = np.flatnonzero(np.diff(in_columns == category, prepend=False))
            runs = {"size": list(classes.shape), "counts": np.diff([0, *edges, classes.size]).tolist()}
            yield {"image_id": image_id(sample), "category_id": category, "segmentation": runs}


SEGMENTATION = Segmenter("segmentation", Recipe(512, "stretch"))


def is_like_image(sides: tuple[int, ...], placement: Placement) -> bool:
    """Whether rows and columns are the tensor's, to within the rounding of one stride."""
    width, height = placement.tensor_size
    return len(sides) == 2 and min(sides) > 1 and abs(sides[0] * width - sides[1] * height) <= max(width, height)


def _planes(value: np.ndarray, placement: Placement | None, sample: Sample) -> np.ndarray:
    """With the classes on the first axis. Where both ends could be theirs, they lie as the input's channels do."""
    value = value.squeeze()
    label_shape = sample.label.squeeze().shape if isinstance(sample.label, np.ndarray) else None
    source = max(sample.values.values(), key=np.ndim).shape
    is_one_volume = value.shape in (label_shape, source[1:], source[:-1])
    if value.ndim == 2 or is_one_volume:
        return value[np.newaxis]

    def likeliness(sides: tuple[int, ...], as_input: bool) -> tuple[bool, ...]:
        return sides == label_shape, bool(placement and is_like_image(sides, placement)), as_input

    is_input_last = len(source) == value.ndim and source[-1] < source[0]
    is_last = likeliness(value.shape[:-1], is_input_last) > likeliness(value.shape[1:], not is_input_last)
    return np.moveaxis(value, -1, 0) if is_last else value


def _holds_scores(plane: np.ndarray) -> bool:
    """Some exporters cast class indices to floats."""
    return bool(plane.min() < 0 or (plane != np.rint(plane)).any())


def _best(planes: np.ndarray, placement: Placement | None) -> np.ndarray:
    """One plane is a probability, to be cut at a half, or else a logit."""
    laid = _laid_over(planes, placement, Image.Resampling.BILINEAR)
    best = next(laid)
    classes = np.zeros(best.shape, np.int16)
    if len(planes) == 1:
        classes[best > (0.5 if planes.min() >= -_OVERSHOOT and planes.max() <= 1 + _OVERSHOOT else 0)] = 1
    for index, plane in enumerate(laid, start=1):
        classes[plane > best] = index
        best = np.maximum(best, plane)
    return np.where(best < math.inf, classes, NO_CLASS)


def _laid_over(planes: np.ndarray, placement: Placement | None, resampling: Image.Resampling) -> Iterator[np.ndarray]:
    """Each plane at the pixels of the image, one at a time, as hundreds of them at full size would fill memory."""
    for plane in planes:
        plane = plane.astype(np.float32)
        if placement:
            shrink = np.divide(plane.shape[::-1], placement.tensor_size)
            (across, down), (left, top) = shrink * placement.scale, shrink * placement.offset
            if (across, down, left, top) != (1, 1, 0, 0) or plane.shape[::-1] != placement.image_size:
                mapping = (across, 0, left, 0, down, top)
                laid = Image.fromarray(plane).transform(
                    placement.image_size, Image.Transform.AFFINE, mapping, resampling
                )
                plane = np.asarray(laid)
        yield plane


def _is_seen(placement: Placement) -> np.ndarray:
    columns, rows = (
        (np.arange(side) + 0.5) * scale + offset
        for side, scale, offset in zip(placement.image_size, placement.scale, placement.offset, strict=True)
    )
    width, height = placement.tensor_size
    return np.outer((rows >= 0) & (rows < height), (columns >= 0) & (columns < width))


def _as_mask(label: object, answer: Mask) -> np.ndarray:
    mask = np.asarray(label).squeeze()
    if mask.shape != answer.classes.shape:
        raise DataError(
            f"The mask is {format_shape(mask.shape)}, but the image is {format_shape(answer.classes.shape)} (height x "
            "width). Give each mask the size of its image, with one class index in each pixel."
        )
    if is_float(mask.dtype) and (mask != np.rint(mask)).any():
        raise DataError("The mask holds numbers that are not whole. Save a class index in each pixel.")
    return mask.astype(np.int64)


def _with_white_as_object(counts: np.ndarray) -> np.ndarray:
    """Masks that hold only 0 and 255, for a model of two classes, are black and white."""
    right, said, true, void = counts
    may_be_binary = len(right) == 2 or (len(right) == _MOST_UNCOUNTED and not (said + void)[2:].any())
    if not may_be_binary or true[1:].any():
        return counts[:3]
    is_object = np.arange(len(right)) == 1
    return np.array([right + void * is_object, said + void, true + void.sum() * is_object])
