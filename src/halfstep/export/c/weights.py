"""The file that a library maps: its packed weights, launch tables, size programs and messages."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import numpy as np
import xxhash

from halfstep.backends.strided import SLACK
from halfstep.ir.sizes.arithmetic import round_up
from halfstep.layers.tensor import I64, U8

Span = tuple[int, int]
"""An offset, and a count of 64-bit words."""

_START = 4096
_WORDS_AT_A_TIME = 1 << 16


class WeightsFile:
    """Arrays lie in the order in which they are first added, and equal ones are stored once."""

    def __init__(self, alignment: int) -> None:
        self.nbytes, self._alignment = _START, alignment
        self._offsets: dict[bytes, int] = {}
        self._contents: dict[int, np.ndarray] = {}
        self._seen: dict[int, tuple[np.ndarray, int]] = {}

    def add(self, array: np.ndarray) -> int:
        """Its offset."""
        if id(array) not in self._seen:
            content = np.ascontiguousarray(array).reshape(-1).view(U8)
            offset = self._offsets.setdefault(xxhash.xxh3_128_digest(content.data), self.nbytes)
            if offset == self.nbytes:
                self._contents[offset] = content
                self.nbytes += round_up(content.nbytes + SLACK, self._alignment)
            self._seen[id(array)] = array, offset
        return self._seen[id(array)][1]

    def words(self, numbers: Iterable[int] | np.ndarray) -> Span:
        array = numbers if isinstance(numbers, np.ndarray) else np.fromiter(numbers, I64)
        return self.add(array), len(array)

    def rows(self, rows: Iterable[Iterable[int]]) -> Span:
        return self.words(chain.from_iterable(rows))

    def text(self, message: str) -> int:
        return self.add(np.frombuffer(message.encode(errors="replace") + b"\0", U8))

    def texts(self, messages: Iterable[object]) -> Span:
        return self.words([self.text(str(each)) for each in messages])

    @property
    def stamp(self) -> str:
        """The file starts with it, and its library takes no file that does not."""
        return f"halfstep weights {xxhash.xxh3_128_hexdigest(b''.join(self._offsets))}"

    def write(self, path: Path) -> int:
        """In one piece, so that the system can cache it in huge pages. It gives the file's checksum."""
        image = np.zeros(self.nbytes, U8)
        for offset, content in [(0, np.frombuffer(self.stamp.encode(), U8)), *self._contents.items()]:
            image[offset : offset + len(content)] = content
        path.write_bytes(image.data)
        return _checksum(image.view("<u8"))


def _checksum(words: np.ndarray) -> int:
    """As in sources/common/weights.c. Each word's factor is odd, so a change to any one word changes the sum."""
    total = np.zeros(1, np.uint64)
    for start in range(0, len(words), _WORDS_AT_A_TIME):
        part = words[start : start + _WORDS_AT_A_TIME]
        total += (part ^ part >> 32) @ np.arange(2 * start + 1, 2 * (start + len(part)), 2, dtype=np.uint64)
    return int(total.view(I64)[0])
