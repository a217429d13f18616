"""Packs buffers into one arena. Buffers that are never live together share bytes."""

from collections.abc import Iterable, Sequence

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

    taken: list[list[tuple[int, int]]] = [[] for _ in uses]
    offsets, total = {}, 0
    for buffer in sorted(lives, key=lambda buffer: -buffer.nbytes):
        size = -(-(buffer.nbytes + slack) // alignment) * alignment
        offset = 0
        for start, end in sorted({span for step in lives[buffer] for span in taken[step]}):
            if start - offset >= size:
                break
            offset = max(offset, end)
        for step in lives[buffer]:
            taken[step].append((offset, offset + size))
        offsets[buffer], total = offset, max(total, offset + size)
    return offsets, total
