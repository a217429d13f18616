"""A stable merge sort of rows, which keeps only the first few of each. No two threads write the same element.

An element's rank in a short run is the number of elements that come before it. Its rank among several sorted runs is
the sum of what a binary search finds in each.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from halfstep.backends.cuda.launch import Launch, Machine, power_of_two
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile, Walk, block_walk
from halfstep.backends.cuda.values import ACROSS, DOWN, Address, Value, arange, call, where
from halfstep.backends.strided import Buffer, Strided, dense_strides
from halfstep.ir.sizes.arithmetic import choose, divide_up, smallest, upper_bound
from halfstep.layers.tensor import F32, FLOATS, I32, I64

SHORT_RUN = 512
_CANDIDATES, _RIVALS = 32, 256
_RUNS_MERGED = 16
_MERGED_AT_ONCE = 16
_LONGEST_ROW = 2**31 - 1


class Sorted(NamedTuple):
    """Both have the input's shape, and hold results at the start of each row. An integer that rises is its own key."""

    keys: Strided
    positions: Strided


def rank_in_runs(
    source: Source, x: Strided, count: int, descending: bool, store: Callable[[Walk, Walk, Value, Value], None]
) -> Launch:
    """`store` gets the row, the places of the first `count` of each short run, and their keys and former positions."""
    length, last = x.shape[-1], len(x.shape) - 1
    blocks, width = divide_up(length, _CANDIDATES), min(power_of_two(length), _RIVALS)
    row = Walk(source.let(source.program // source.size(blocks)), tuple(range(last)))
    first = source.let(source.program % source.size(blocks) * _CANDIDATES)
    run_start = source.let(first // SHORT_RUN * SHORT_RUN)

    def keys_from(start: Value, block: int, spread: tuple) -> tuple[Walk, Value]:
        walk = block_walk(source, start, block, [last], source.size_value(length), spread)
        key = Tile(source, x.shape, (row, walk)).load_whole(x)
        if x.dtype in FLOATS:
            key = call("hs.sort_key", key.converted(F32), returns=I32)
        key = key if x.dtype == I64 else key.converted(I32)
        return walk, source.let(-1 - key if descending else key)

    (ours, our_keys), counts = keys_from(first, _CANDIDATES, DOWN), source.full(0, I32, (_CANDIDATES, width))
    with source.repeat(divide_up(smallest(length, SHORT_RUN), width)) as step:
        theirs, keys = keys_from(run_start + step * width, width, ACROSS)
        assert theirs.mask and ours.mask
        is_before = (keys < our_keys) | (keys.equals(our_keys) & (theirs.position < ours.position))
        source.increase(counts, (is_before & theirs.mask).to(I32))
    rank = source.let(source.index(call("hs.row_sum", counts)))
    place = Walk(source.let(run_start + rank), (last,), source.let((rank < source.size(count)) & ours.mask))
    store(row, place, our_keys, source.let(ours.position.to(I32)))
    return source.launch(math.prod(x.shape[:-1]) * blocks)


def sort_rows(x: Strided, count: int, descending: bool, machine: Machine) -> tuple[list[Launch], Sorted]:
    """The passes go back and forth between the halves of two buffers. A pass that a size does not need is left out."""
    size, length = math.prod(x.shape), x.shape[-1]
    buffers = Buffer(I64 if x.dtype == I64 else I32, 2 * size), Buffer(I32, 2 * size)
    strides = dense_strides(x.shape, tuple(range(len(x.shape))))

    def at(offset: int) -> Sorted:
        return Sorted(*(Strided(buffer, offset, x.shape, strides) for buffer in buffers))

    source = Source("rank", machine, [x, *at(0)])

    def keep(row: Walk, place: Walk, *values: Value) -> None:
        for target, value in zip(at(0), values, strict=True):
            Tile(source, x.shape, (row, place)).store(target, value)

    launches = [rank_in_runs(source, x, count, descending, keep)]
    run, halves, final = SHORT_RUN, (0, size), 0
    while run < min(upper_bound(length), _LONGEST_ROW):
        launches.append(_merge(at(halves[0]), at(halves[1]), run, count, machine).only_if(length > run))
        run, halves, final = run * _RUNS_MERGED, halves[::-1], choose(length > run, halves[1], final)
    return launches, at(final)


def bisect(source: Source, keys: Address, length: Value, most: int, is_before: Callable[[Value], Value]) -> Value:
    """How many of `length` sorted keys pass the test. `length` has the block's shape, and is never over `most`."""
    low, high = source.let(length * 0), source.let(length)
    with source.loop(source.count(min(upper_bound(most), _LONGEST_ROW).bit_length())):
        middle, is_open = source.let(low + (high - low) // 2), source.let(low < high)
        goes_up = source.let(is_open & is_before(source.load(keys + middle, is_open)))
        source.assign(low, where(goes_up, middle + 1, low))
        source.assign(high, where(goes_up, high, middle))
    return low


def _merge(runs: Sorted, merged: Sorted, run: int, count: int, machine: Machine) -> Launch:
    """Each element that its run has kept goes to its place in a run that is `_RUNS_MERGED` times as long."""
    source, (*rows, length) = Source("merge", machine, [*runs, *merged]), runs.keys.shape
    most_kept, run_count = smallest(count, run), divide_up(length, run)
    blocks = divide_up(run_count * most_kept, _MERGED_AT_ONCE)
    per_row, end, stride, kept, total, wanted = map(source.count, (blocks, length, run, most_kept, run_count, count))
    row_start = source.let(source.program // per_row * end)
    slot = source.let((source.program % per_row * _MERGED_AT_ONCE + arange(_MERGED_AT_ONCE))[DOWN])
    ours, within = source.let(slot // kept), source.let(slot % kept)
    is_real = source.let((ours < total) & (within < end - ours * stride))
    key, position = (source.load(source.pointer(each) + (row_start + ours * stride + within), is_real) for each in runs)

    first = source.let(ours // _RUNS_MERGED * _RUNS_MERGED)
    theirs = source.let(first + arange(_RUNS_MERGED)[ACROSS])
    is_searched = is_real & (theirs < total) & theirs.differs_from(ours)
    lengths = where(is_searched, call("tl.minimum", end - theirs * stride, kept), 0)
    keys = source.let(source.pointer(runs.keys) + (row_start + theirs * stride))
    found = bisect(
        source,
        keys,
        source.let(lengths),
        most_kept,
        lambda other: (other < key) | (other.equals(key) & (theirs < ours)),
    )
    rank = source.let(within + call("hs.row_sum", found))
    for target, value in zip(merged, (key, position), strict=True):
        source.store(source.pointer(target) + (row_start + first * stride + rank), value, is_real & (rank < wanted))
    return source.launch(math.prod(rows) * blocks)
