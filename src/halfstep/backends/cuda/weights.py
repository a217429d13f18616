"""Constants on the card. All the programs of an engine share them, and each lasts as long as a program uses it."""

import weakref
from collections.abc import Hashable

import numpy as np

from halfstep.backends.cuda.driver import Card, Memory, upload
from halfstep.backends.cuda.launch import Packed
from halfstep.backends.strided import Buffer
from halfstep.layers.tensor import identity_of


class Weights:
    """The source is kept, so that its address cannot come to mean other weights."""

    def __init__(self, memory: Memory, source: np.ndarray) -> None:
        self.address, self._memory, self._source = memory.address, memory, source


class WeightStore:
    def __init__(self, card: Card) -> None:
        self._card = card
        self._held: weakref.WeakValueDictionary[Hashable, Weights] = weakref.WeakValueDictionary()

    def hold(self, buffer: Buffer) -> Weights:
        assert buffer.data is not None
        key = identity_of(buffer.data), buffer.layout if isinstance(buffer, Packed) else None
        weights = self._held.get(key)
        if weights is None:
            array = buffer.pack() if isinstance(buffer, Packed) else buffer.data
            weights = self._held[key] = Weights(upload(self._card, array), buffer.data)
        return weights
