"""DETR and DINO, whose queries each give class logits and a box."""

import numpy as np

from halfstep.data.preprocessing import Placement, Recipe
from halfstep.errors import DataError
from halfstep.ir.graph import Feed
from halfstep.tasks.classification import IMAGENET_MEAN, IMAGENET_STD
from halfstep.tasks.detection import Categories, Detections, Detector, corners_of
from halfstep.tasks.task import unfit_outputs

DINO_KEPT = 100

_FEWEST_QUERIES = 10
_RECIPE = Recipe(800, "stretch", mean=IMAGENET_MEAN, std=IMAGENET_STD)


class Detr(Detector):
    decoder = "detr"

    def detect(self, outputs: Feed, placement: Placement, categories: Categories) -> Detections:
        """A query's last logit is for no object. Classes are the categories' ids."""
        logits, corners = _queries(outputs)
        last = logits.shape[1] - 1
        advice = "For sigmoid scores, as DINO and Deformable DETR have, use --task dino."
        if max(categories.listed, default=-1) >= last:
            raise DataError(
                f"The labels have category {max(categories.listed)}, but as DETR's the model's {last + 1} scores are "
                f"for categories 0 to {last - 1} and 'no object'. {advice} "
                "Otherwise list just the model's categories."
            )
        if _most_queries((logits.max(axis=1) < 0) & (logits.argmax(axis=1) != last)):
            raise DataError(
                f"Most queries score every class low, and the last is no 'no object' as DETR's is. {advice}"
            )
        with np.errstate(all="ignore"):
            weights = np.exp(logits - logits.max(axis=1, keepdims=True))
            scores = (weights / weights.sum(axis=1, keepdims=True))[:, :-1]
            boxes = placement.to_image(corners * np.tile(placement.tensor_size, 2))
            return Detections(boxes, scores.max(axis=1), scores.argmax(axis=1)).finite()


class Dino(Detector):
    decoder = "dino"

    def detect(self, outputs: Feed, placement: Placement, categories: Categories) -> Detections:
        """Each class has a sigmoid of its own, none means no object, and a query may count several times."""
        logits, corners = _queries(outputs)
        count = logits.shape[1]
        if max(categories.listed, default=count) < count - 1 and _most_queries(
            (logits[:, -1] > 0) & (logits.argmax(axis=1) == count - 1)
        ):
            raise DataError(
                "Most queries choose the last class, which is no category but 'no object'. Use --task detr."
            )
        ids = np.arange(count) if max(categories.listed, default=0) < count else categories.of_classes(count)
        queries, classes = np.divmod(np.argsort(-logits, axis=None, kind="stable")[:DINO_KEPT], count)
        with np.errstate(all="ignore"):
            scores = 1 / (1 + np.exp(-logits[queries, classes].astype(np.float64)))
            boxes = placement.to_image(corners[queries] * np.tile(placement.tensor_size, 2))
        return Detections(boxes, scores, ids[classes]).finite().clipped(placement)


DETR, DINO = Detr("detr", _RECIPE), Dino("dino", _RECIPE)


def _queries(outputs: Feed) -> tuple[np.ndarray, np.ndarray]:
    """Each query's logits, and its box's corners in fractions of the tensor."""
    tables = {name: value.astype(np.float32) for name, value in outputs.items() if value.ndim == 2 and value.size}
    box_names = [name for name, value in tables.items() if value.shape[1] == 4]
    box_name = max(box_names, key=lambda name: ("box" in name.lower(), not (tables[name] < 0).any()), default="")
    logits = next((value for name, value in tables.items() if name != box_name), None)
    if not box_names or logits is None or len(logits) != len(tables[box_name]):
        raise unfit_outputs(outputs, "DETR's logits and boxes for each query")
    with np.errstate(all="ignore"):
        return logits, corners_of(*np.split(tables[box_name], 2, axis=1))


def _most_queries(holds: np.ndarray) -> bool:
    """A detector has many more queries than an image has objects, so most show how it says that there is none."""
    return len(holds) >= _FEWEST_QUERIES and bool(holds.mean() > 0.5)
