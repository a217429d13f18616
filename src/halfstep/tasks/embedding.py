"""A vector for each text or image, scored by its cosine with the baseline's."""

import re
from collections.abc import Iterator

import numpy as np

from halfstep.data.arrays import is_float
from halfstep.data.dataset import Sample
from halfstep.errors import DataError
from halfstep.ir.graph import Feed
from halfstep.tasks.classification import IMAGENET
from halfstep.tasks.task import Record, Scored, Share, Task, placement_of, unfit_outputs
from halfstep.tasks.tokens import real_positions, token_ids

EMBEDDING_NAMES = re.compile("embed|hidden|pool|feature", re.IGNORECASE)
_MOST_NEIGHBOURS = 4096


class Embedder(Task, Scored):
    decoder = "embedding"
    metric = "cosine"

    def needed_outputs(self, outputs: Feed, sample: Sample) -> tuple[str, ...]:
        """A vector comes before states to pool. BERT's pooler comes last, as sentence encoders never train it."""

        def unlikeliness(name: str) -> tuple[int, ...]:
            is_bert_pooler = name == "pooler_output" and token_ids(sample.values) is not None
            return is_bert_pooler, not EMBEDDING_NAMES.search(name), outputs[name].ndim

        names = [name for name, value in outputs.items() if is_float(value.dtype) and value.size > 1]
        if not names:
            raise unfit_outputs(outputs, "an embedding")
        return (min(names, key=unlikeliness),)

    def decode_sample(self, outputs: Feed, sample: Sample) -> np.ndarray:
        """The mean over the real tokens, or over the pixels of a map of features."""
        (name,) = self.needed_outputs(outputs, sample)
        states = outputs[name].squeeze().astype(np.float64)
        with np.errstate(all="ignore"):
            if states.ndim == 2:
                return states[real_positions(sample, len(states))].mean(axis=0)
            if states.ndim == 3 and placement_of(sample):
                image = max(sample.values.values(), key=np.ndim)
                return states.mean(axis=(0, 1) if image.shape[-1] < image.shape[-3] else (1, 2))
        return states.reshape(-1)

    def takes(self, label: object, answer: np.ndarray) -> bool:
        return isinstance(label, np.ndarray) and is_float(label.dtype) and label.size > 1

    def score(self, answer: np.ndarray, label: np.ndarray) -> float:
        if label.size != answer.size:
            raise DataError(f"The embedding has {answer.size} values, but the one to hold it against has {label.size}.")
        ours, theirs = _unit(answer), _unit(label.reshape(-1).astype(np.float64))
        return 100.0 if np.array_equal(ours, theirs) else 100 * float(ours @ theirs)

    def total(self, counts: float, samples: int) -> float:
        return counts / samples

    def is_trivial(self, answer: np.ndarray) -> bool:
        return not _unit(answer).any()

    def new_agreement(self) -> "_SameNeighbours":
        return _SameNeighbours()

    def distance(self, expected: np.ndarray, answer: np.ndarray) -> Share:
        return float(np.linalg.norm(_unit(answer) - _unit(expected))), 1

    def records(self, outputs: Feed, sample: Sample) -> Iterator[Record]:
        yield {"sample": sample.name, "embedding": self.decode_sample(outputs, sample).tolist()}


EMBEDDING = Embedder("embedding", IMAGENET.recipe)


class _SameNeighbours:
    """The share of samples whose nearest other sample is the one that the baseline finds."""

    def __init__(self) -> None:
        self._pairs: list[np.ndarray] = []

    def add(self, expected: np.ndarray, answer: np.ndarray) -> None:
        if len(self._pairs) < _MOST_NEIGHBOURS and all(expected.size == pair.shape[1] for pair in self._pairs[:1]):
            self._pairs.append(np.array([_unit(expected), _unit(answer)]))

    @property
    def per_cent(self) -> float | None:
        if len(self._pairs) < 3:
            return None
        nearest = []
        for vectors in np.stack(self._pairs, axis=1):
            cosines = vectors @ vectors.T
            np.fill_diagonal(cosines, -np.inf)
            nearest.append(cosines.argmax(axis=1))
        return 100 * float(np.mean(nearest[0] == nearest[1]))


def _unit(vector: np.ndarray) -> np.ndarray:
    """Zeros, which are like no other vector, if it has no direction."""
    length = np.linalg.norm(vector)
    return vector / length if 0 < length < np.inf else np.zeros_like(vector)
