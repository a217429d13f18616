"""Classifiers, which give a row of class scores, or else the class itself as an index or a string."""

import re
from collections.abc import Iterator

import numpy as np

from halfstep.data.arrays import is_float
from halfstep.data.dataset import Sample
from halfstep.data.preprocessing import Recipe
from halfstep.ir.graph import Feed
from halfstep.tasks.task import Record, Share, Task, relative_distance, unfit_outputs

ClassAnswer = np.ndarray | int | str

NO_CLASS = -1
_SCORE_NAMES = re.compile("logit|prob|score|softmax", re.IGNORECASE)


class Classifier(Task):
    decoder = "classes"

    @property
    def picks_outputs(self) -> bool:
        return False

    def decode_sample(self, outputs: Feed, sample: Sample) -> ClassAnswer:
        for name in class_outputs(outputs):
            return class_answer(outputs[name])
        raise unfit_outputs(outputs, "a classifier's row of scores")

    def records(self, outputs: Feed, sample: Sample) -> Iterator[Record]:
        """A class that the model names itself comes before the place of its highest score."""
        named = {name: value for name, value in outputs.items() if names_a_class(value)}
        said = {name: value for name, value in named.items() if re.search("label|class|pred", name, re.IGNORECASE)}
        answer = Classifier.decode_sample(self, said or outputs, sample)
        if not isinstance(answer, np.ndarray):
            yield {"sample": sample.name, "class": answer}
        elif answer.size == 1:
            yield {"sample": sample.name, "score": float(answer[0])}
        elif (best := predicted_class(answer)) == NO_CLASS:
            yield {"sample": sample.name, "class": None, "score": None}
        else:
            yield {"sample": sample.name, "class": best, "score": float(answer[best])}

    def distance(self, expected: ClassAnswer, answer: ClassAnswer) -> Share | None:
        """An offset that all the scores share changes no class."""
        if not (isinstance(expected, np.ndarray) and isinstance(answer, np.ndarray)):
            return None
        theirs, ours = expected.astype(np.float64), answer.astype(np.float64)
        with np.errstate(all="ignore"):
            return relative_distance(theirs - theirs.mean(), ours - ours.mean())


IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
IMAGENET = Classifier(
    "imagenet", Recipe(224, "crop", crop_fraction=0.875, interpolation="bicubic", mean=IMAGENET_MEAN, std=IMAGENET_STD)
)
PLAIN_IMAGES = Classifier("images", Recipe())
"""Without a task, images must have the model's size already, and become RGB / 255."""


def class_outputs(outputs: Feed) -> list[str]:
    """Those of a sample's outputs that could give its class, the likeliest first.

    Plain rows come before a single token's states, both before a named class, and that before a single number.
    """

    def unlikeliness(name: str) -> tuple[bool, ...]:
        value = outputs[name]
        is_one_number = is_float(value.dtype) and value.size == 1
        return is_one_number, names_a_class(value), value.ndim > 1, not _SCORE_NAMES.search(name)

    rows = [
        name for name, value in outputs.items() if is_float(value.dtype) and value.size and value.squeeze().ndim < 2
    ]
    return sorted([*rows, *(name for name, value in outputs.items() if names_a_class(value))], key=unlikeliness)


def names_a_class(value: np.ndarray) -> bool:
    return value.size == 1 and value.dtype.kind in "biuOSU"


def class_answer(value: np.ndarray) -> ClassAnswer:
    if not names_a_class(value):
        return value.reshape(-1)
    item = value.item()
    return item.decode() if isinstance(item, bytes) else item if isinstance(item, str) else int(item)


def predicted_class(scores: np.ndarray) -> int:
    """`argmax` would pick the first NaN, and so be right by luck."""
    return int(scores.argmax()) if scores.size and scores.max() < np.inf else NO_CLASS
