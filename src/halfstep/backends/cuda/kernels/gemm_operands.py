"""Loads blocks of a GEMM's two sides. A convolution's left side is gathered as it is loaded."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from halfstep.backends.cuda.kernels.taps import Taps
from halfstep.backends.cuda.launch import Matrix, Pointer, common_factor, disguised
from halfstep.backends.cuda.source import Descriptor, Source
from halfstep.backends.cuda.tile import Tile, Walk, block_walk
from halfstep.backends.cuda.values import ACROSS, DOWN, Value, all_of, arange, call, where
from halfstep.backends.strided import Strided, merged_axes
from halfstep.ir.sizes.arithmetic import always
from halfstep.ir.sizes.terms import is_one
from halfstep.layers.tensor import BOOL, F8

PADDING_SPREAD = 1 << 15
"""Padded taps read the zero point from this many bytes, as one address would queue them all at one slice of L2."""

Loader = Callable[[Value], Value]
"""Gives the block that starts at a depth."""


@dataclass(frozen=True)
class GemmInputs:
    """The result's axes are `outer` ones that pick a GEMM of the batch, then those of its rows, then its columns."""

    outer: int
    arrange: Callable[[Strided], Strided]
    """Gives an epilogue's operand or output those axes."""
    a: Strided
    """[outer..., rows..., run], with a contiguous run for each tap."""
    b: Strided
    """[outer..., columns, taps * run]. Packed weights may have zeros after either."""
    depth: int
    taps: Taps | None = None
    padding: Strided | None = None
    """Bytes that hold the zero point, if that is not 0."""
    correction: Strided | None = None
    """What the zero point adds to each column's sum, as an operand."""
    is_interleaved: bool = False
    """Whether the GEMMs of the batch lie side by side in each row, as a convolution's groups do."""
    inner: int = 1
    """How many of the result's axes make up its columns."""
    merged_floats: int = 1
    """How many groups of floats each GEMM has, along its runs and its columns."""

    def as_fp8(self) -> "GemmInputs":
        """For `intrinsics.overlapped_int8_dot`."""
        padding = self.padding and disguised(self.padding, F8)
        return replace(self, a=disguised(self.a, F8), b=disguised(self.b, F8), padding=padding)


def descriptor_of(source: Source, place: Strided, block: tuple[int, int]) -> Descriptor | None:
    """None if the place is no matrix that the TMA can move."""
    if place.dtype == BOOL or not is_one(place.strides[-1]):
        return None
    runs, itemsize = merged_axes(place.shape[:-1], [place.strides[:-1]]), place.dtype.itemsize
    if len(runs) != 1:
        return None
    ((rows, (stride,)),) = runs
    is_aligned = common_factor(place.offset, stride, place.shape[-1]) * itemsize % 16 == 0
    if not is_aligned or not always(stride >= place.shape[-1]) or rows >= 2**31:
        return None
    return source.descriptor(
        Matrix(Pointer(place.buffer, place.offset * itemsize), rows, place.shape[-1], stride), block
    )


def left_loader(inputs: GemmInputs, tile: Tile, row_count: Value, depth: int) -> Loader:
    source, run = tile.source, inputs.a.shape[-1]
    # Rows past the end repeat the last one, which spares every load a mask.
    row = source.let(call("tl.minimum", tile.walks[1].position, row_count - 1))
    rows = Tile(source, tile.shape, (tile.walks[0], Walk(row, tile.walks[1].axes)))
    firsts_of_rows = inputs.a.with_axes(tile.shape, (*inputs.a.strides[:-1], *[0] * inputs.inner))
    origin = source.let(rows.address(firsts_of_rows, whole=True))
    firsts = inputs.taps.firsts(rows, 2) if inputs.taps else {}
    padding = None
    if inputs.padding and firsts:
        padding = source.let(source.pointer(inputs.padding) + row % (PADDING_SPREAD // 128) * 128)

    def load(start: Value) -> Value:
        along = block_walk(source, start, depth, (), inputs.depth, ACROSS)
        if inputs.taps is None:
            return source.load(origin + along.position, along.mask, 0)
        tap, channel = along.position // run, along.position % run
        if run % depth == 0:
            tap, channel = start // run, (start % run + arange(depth))[ACROSS]
        address, inside = origin + inputs.taps.shift(source, tap), inputs.taps.inside(source, firsts, tap)
        if padding:
            address, inside = where(inside, address, padding), None
        # Triton cannot work out the alignment through the remainders.
        steps = run, inputs.a.offset, *inputs.a.strides[:-1], *inputs.taps.steps
        alignment = math.gcd(16, common_factor(*steps) * inputs.a.dtype.itemsize)
        address = call("tl.multiple_of", address + channel, [1, alignment])
        return source.load(address, all_of([along.mask, inside]), 0)

    return load


def right_loader(inputs: GemmInputs, in_batch: Walk, source: Source, first: Value, block: tuple[int, int]) -> Loader:
    """The block is of columns, from the `first`, by depth."""
    b, outer = inputs.b, inputs.outer
    columns = block_walk(source, first, block[0], [outer], b.shape[-2], ACROSS)

    def load(start: Value) -> Value:
        along = block_walk(source, start, block[1], [outer + 1], b.shape[-1], DOWN)
        return Tile(source, b.shape, (in_batch, columns, along)).load_whole(b)

    return load
