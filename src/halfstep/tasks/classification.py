"""Classifiers, which give a row of class scores."""

from halfstep.data.arrays import is_float
from halfstep.data.dataset import Sample
from halfstep.data.preprocessing import Recipe
from halfstep.ir.graph import Feed
from halfstep.tasks.task import Decoded, Task, unfit_outputs


class Classifier(Task):
    decoder = "classes"

    @property
    def picks_outputs(self) -> bool:
        return False

    def decode_sample(self, outputs: Feed, sample: Sample) -> Decoded:
        """The first float output that is one row of numbers.

        Plain rows come before a single token's states, and both before a single number.
        """
        for value in sorted(outputs.values(), key=lambda value: (value.size == 1, value.ndim != 1)):
            if is_float(value.dtype) and value.squeeze().ndim <= 1:
                return value.reshape(-1)
        raise unfit_outputs(outputs, "a classifier's row of scores")


IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
IMAGENET = Classifier(
    "imagenet", Recipe(224, "crop", crop_fraction=0.875, interpolation="bicubic", mean=IMAGENET_MEAN, std=IMAGENET_STD)
)
PLAIN_IMAGES = Classifier("images", Recipe())
"""Without a task, images must have the model's size already, and become RGB / 255."""
