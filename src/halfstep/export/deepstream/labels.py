"""What DeepStream can make of an engine's outputs by itself, and the names of their classes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from halfstep.ir.graph import Graph, TensorSpec
from halfstep.tasks.classification import Classifier
from halfstep.tasks.task import Task
from halfstep.tasks.yolo import YOLO

_SEPARATORS = re.compile(r"[;\s\x00-\x1f\ud800-\udfff]+")


@dataclass(frozen=True)
class Labels:
    text: str
    """Empty if the classes are not known."""
    classifies: bool = False
    """Whether DeepStream's own parser of classes is right, which takes every output for FP32 probabilities."""


def labels_for(graph: Graph, outputs: Sequence[TensorSpec], task: Task) -> Labels:
    """A classifier's names share a line, and a detector's have one each."""
    given = YOLO.for_model(graph.header.properties).names
    names = [_SEPARATORS.sub(" ", name).strip() or str(index) for index, name in enumerate(given)]
    if not isinstance(task, Classifier):
        return Labels("".join(f"{name}\n" for name in names))
    scores, shape = outputs[0], outputs[0].shape or ()
    if len(outputs) > 1 or scores.dtype != np.float32 or len(shape) != 2 or not isinstance(count := shape[1], int):
        return Labels("")
    text = ";".join(names if len(names) == count else map(str, range(count))) + "\n"
    return Labels(text, _is_softmax(graph, scores.name))


def _is_softmax(graph: Graph, tensor: str) -> bool:
    while (node := graph.producers.get(tensor)) and node.op in ("Cast", "Identity"):
        tensor = node.inputs[0]
    return node is not None and node.op == "Softmax" and node.attributes.get("axis", -1) != 0
