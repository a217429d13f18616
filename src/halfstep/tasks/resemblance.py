"""Which task a model's outputs look like, to tell a user who named none. Nothing is scored by it."""

from contextlib import suppress

import numpy as np

from halfstep.data.arrays import is_float
from halfstep.data.dataset import Sample
from halfstep.data.preprocessing import Placement
from halfstep.errors import DataError
from halfstep.ir.graph import Feed
from halfstep.tasks.detection import Categories, cell_count
from halfstep.tasks.detr import DETR
from halfstep.tasks.embedding import EMBEDDING_NAMES
from halfstep.tasks.segmentation import is_like_image
from halfstep.tasks.task import placement_of
from halfstep.tasks.tokens import token_ids
from halfstep.tasks.yolo import is_yolo

LOOKS = {
    "yolo": "a YOLO detector's",
    "yolox": "a YOLOX detector's",
    "detr": "a DETR detector's",
    "dino": "a DINO detector's",
    "segmentation": "a segmentation model's",
    "embedding": "embeddings",
    "language": "a language model's",
}
_FEWEST_FEATURES = 16
_MOST_CLASSES = 256
_LARGEST_OFFSET = 8
"""YOLOX's centres are in cells from their own, and the other YOLOs' in pixels."""


def likely_task(outputs: Feed, sample: Sample) -> str | None:
    """From one sample's outputs. None for a classifier, which needs no task, and for all that is unknown."""
    floats = {name: value for name, value in outputs.items() if is_float(value.dtype) and value.size}
    placement, tokens = placement_of(sample), token_ids(sample.values)
    if tokens is not None:
        states = {name: value for name, value in floats.items() if value.ndim == 2 and len(value) == len(tokens)}
        if any(
            "logit" in name.lower() and value.shape[1] > tokens.max(initial=_FEWEST_FEATURES)
            for name, value in states.items()
        ):
            return "language"
    elif placement and (task := _detector(outputs, placement) or _segmenter(outputs, placement, sample)):
        return task
    if any(EMBEDDING_NAMES.search(name) and value.size >= _FEWEST_FEATURES for name, value in floats.items()):
        return None if any("logit" in name.lower() for name in floats) else "embedding"
    return None


def _detector(outputs: Feed, placement: Placement) -> str | None:
    tables = {name: value for name, value in outputs.items() if value.ndim == 2 and is_float(value.dtype)}
    for table in tables.values():
        is_grid = len(table) == cell_count(placement.tensor_size, (8, 16, 32)) and table.shape[1] > 5
        if is_grid and table[:, :2].min() < 0 and np.abs(table[:, :2]).max() < _LARGEST_OFFSET:
            return "yolox"
    if any("logit" in name.lower() for name in tables) and any("box" in name.lower() for name in tables):
        with suppress(DataError):
            DETR.detect(outputs, placement, Categories())
            return "detr"
        return "dino"
    return "yolo" if is_yolo(outputs, placement) else None


def _segmenter(outputs: Feed, placement: Placement, sample: Sample) -> str | None:
    """An output with the input's own channels is more likely an image."""
    channels = min(max(sample.values.values(), key=np.ndim).shape)
    for name, value in outputs.items():
        shape = value.squeeze().shape
        readings = (
            [(1, shape)] if len(shape) == 2 else [(shape[0], shape[1:]), (shape[-1], shape[:-1])] if shape else []
        )
        for count, sides in readings:
            is_fine = is_like_image(sides, placement) and 8 * sides[0] >= placement.tensor_size[1] >= _FEWEST_FEATURES
            is_image = count == channels and is_float(value.dtype)
            if is_fine and count <= _MOST_CLASSES and not is_image and not EMBEDDING_NAMES.search(name):
                return "segmentation"
    return None
