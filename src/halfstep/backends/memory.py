"""Packs buffers into one arena. Buffers that are never live together share bytes."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence

from halfstep.backends.strided import Buffer


def plan_arena(uses: Sequence[Iterable[Buffer]], alignment: int, slack: int = 0) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the arena's size. `uses` lists what each step touches; `slack` follows each buffer.

    The largest go first, each into the lowest gap that is free for its whole life. Low addresses are thus used again
    and again, and stay in cache.
    """
    lives: dict[Buffer, range] = {}
    for step, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer.data is None:
                lives[buffer] = range(lives[buffer].start if buffer in lives else step, step + 1)

    taken = _Taken(len(uses))
    offsets, total = {}, 0
    for buffer in sorted(lives, key=lambda buffer: -buffer.nbytes):
        size = -(-(buffer.nbytes + slack) // alignment) * alignment
        offsets[buffer] = taken.take_lowest(lives[buffer], size)
        total = max(total, offsets[buffer] + size)
    return offsets, total


class _Taken:
    """The bytes in use at each step, as a segment tree, so that a long life costs little more than a short one.

    Node 1 covers all steps, and node n's halves are 2n and 2n + 1. Spans are sorted lists of starts and ends in turn.
    """

    def __init__(self, steps: int) -> None:
        self._leaves = 1 << steps.bit_length()
        self._throughout: dict[int, list[int]] = {}
        self._sometime: dict[int, list[int]] = {}
        """What is taken throughout a node, or throughout any node below it."""

    def take_lowest(self, life: range, size: int) -> int:
        nodes = list(self._covering(life))
        above = {node >> up for node in nodes for up in range(1, node.bit_length())}
        lists = [self._sometime.get(node, []) for node in nodes]
        lists += [self._throughout[node] for node in self._throughout.keys() & above]
        offset = 0
        for start, end in sorted(span for edges in lists for span in zip(edges[::2], edges[1::2], strict=True)):
            if start - offset >= size:
                break
            offset = max(offset, end)
        for node in nodes:
            _add_span(self._throughout.setdefault(node, []), offset, offset + size)
            while node and _add_span(self._sometime.setdefault(node, []), offset, offset + size):
                node >>= 1
        return offset

    def _covering(self, life: range) -> Iterator[int]:
        low, high = self._leaves + life.start, self._leaves + life.stop
        while low < high:
            if low & 1:
                yield low
            if high & 1:
                yield high - 1
            low, high = (low + 1) >> 1, high >> 1


def _add_span(edges: list[int], start: int, end: int) -> bool:
    """Spans that touch are joined. False if it was all there already."""
    first, last = bisect_left(edges, start), bisect_right(edges, end)
    joined = [start] * (1 - first % 2) + [end] * (1 - last % 2)
    is_new = edges[first:last] != joined
    edges[first:last] = joined
    return is_new
