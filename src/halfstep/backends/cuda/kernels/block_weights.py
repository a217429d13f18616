"""Weights in blocks, packed once for every kernel that reads them.

A strip is 16 columns, and a unit is 64 of a strip's depth. The 16 bytes that a thread loads from a unit are the
weights that it passes to a tensor core, so they are decoded in its registers and never reach shared memory.

    A unit's words:  [column % 8][depth // 2 % 4][depth // 32][column // 8]
    A word's pairs:  [depth // 8 % 4], with even depths in its low half and odd ones in its high half

A word has room for two pairs of 8 bits, so the other two lie in a second plane. Levels are unsigned.
"""

import math
from typing import NamedTuple

import numpy as np

from halfstep.backends.cuda.launch import packed
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.values import Address, Mask, Value, arange, call, call_text, literal
from halfstep.backends.layout import Need, Needs
from halfstep.backends.strided import Strided
from halfstep.ir.blocks import bits_of
from halfstep.ir.nibbles import INT4, Nibbles
from halfstep.ir.sizes.arithmetic import divide_up, round_up
from halfstep.layers.kinds import Blocked, Layer
from halfstep.layers.tensor import F16, F32, I8, I32, U8

STRIP, UNIT = 16, 64
MOST_STRIPS = 8
"""Of one tile. Strips are padded to a multiple of it."""
_WORDS = 128  # Of a unit, in one plane.
_LONGEST_STEP = 256
_ROWS_AT_ONCE = 256  # So that packing stays in the processor's cache.


class Fetched(NamedTuple):
    """Vectors with an element for each word, and one vector for each plane."""

    words: list[Value]
    scales: list[Value]
    zero_points: list[Value]


def blocked_needs(layer: Layer) -> Needs:
    return Needs(-1, (Need(-1), *[None] * len(layer.inputs[1:])))


def load_weights(source: Source, address: Address, mask: Mask, once: bool) -> Value:
    """Read `once`, they are the first to leave L2, which so keeps activations and caches."""
    return source.let(Value(call_text("hs.load_weights", address, mask, once), address.dtype))


class BlockWeights:
    def __init__(self, layer: Layer) -> None:
        assert isinstance(layer.core, Blocked)
        self._levels, self._scales, *zero_points = (each.array for each in layer.inputs[1:])
        self.columns, self.depth = self._levels.shape
        self._block, self._bits = layer.core.block, bits_of(self._levels.dtype)
        self._middle = 2 ** (self._bits - 1) if self._levels.dtype in (INT4, I8) else 0
        self._step = math.gcd(self._block, _LONGEST_STEP)
        """The depth that shares a packed scale. With 16, a word's last two pairs have theirs in a second plane."""
        self._strips = round_up(divide_up(self.columns, STRIP), MOST_STRIPS)
        self._units = round_up(self.depth, max(self._step, UNIT)) // UNIT

        shape = self._strips, self._bits // 4, self._units * _WORDS
        self._words = packed(*_stored(self._levels, ("words",)), shape, I32, self._packed_words)
        self._scale_place = self._by_step(self._scales, F16 if self._scales.dtype == F16 else F32)
        self._zero_places = [self._by_step(each, U8) for each in zero_points]

    @property
    def places(self) -> list[Strided]:
        return [self._words, self._scale_place, *self._zero_places]

    def product_dtype(self, dtype: np.dtype) -> np.dtype:
        """The type that the weights are decoded to for an input of this type: its own, if that has their range."""
        if dtype != F16:
            return dtype
        limits, reach = np.finfo(F16), 2**self._bits
        if self._scales.dtype == F16:  # A whole multiple of a subnormal scale loses nothing.
            return F16 if (self._scales.view(np.uint16) & 0x7FFF).max().view(F16) <= limits.max / reach else F32
        largest = np.abs(self._scales).max(axis=1).astype(F32) * reach
        is_usual = (largest <= limits.max) & ((largest >= 16 * limits.smallest_normal) | (largest == 0))
        return F16 if is_usual.all() else F32

    def fetch(self, source: Source, strip: Value, strips: int, start: Value | int, depth: int, once: bool) -> Fetched:
        """So many strips and so much depth, as [unit][strip][word]."""
        at, first = arange(depth // UNIT * strips * _WORDS), start // UNIT
        unit, word = source.let(first + at // (strips * _WORDS)), source.let(at % _WORDS)
        strip = source.let(strip + at // _WORDS % strips) if strips > 1 else strip
        is_whole = first + depth // UNIT <= self._units if isinstance(first, int) else self._units * UNIT % depth == 0
        mask = None if is_whole else source.let(unit < self._units)

        def planes(place: Strided, offset: Value) -> list[Value]:
            origin = source.let(source.pointer(place) + strip * place.strides[0] + offset)
            addresses = (origin + plane * place.strides[1] for plane in range(place.shape[1]))
            return [load_weights(source, each, mask, once) for each in addresses]

        slot = source.let(self._slot(unit, at))
        zero_points = [each for place in self._zero_places for each in planes(place, slot)]
        return Fetched(planes(self._words, unit * _WORDS + word), planes(self._scale_place, slot), zero_points)

    def decoded(self, source: Source, fetched: Fetched, dtype: np.dtype) -> Value:
        """As [word, depth % 2, pair], for `intrinsics.weights_by_column` or `weights_by_warp`."""
        pairs, zero_points = [], fetched.zero_points or [source.full(self._middle, U8)]
        for pair in range(4):
            plane, shift = divmod(pair * self._bits, 16)
            zero_point, scale = (each[pair * len(each) // 4] for each in (zero_points, fetched.scales))
            operands = fetched.words[plane], zero_point, scale, shift, self._bits, dtype
            pairs.append(source.let(call("hs.decoded_pair", *operands, returns=dtype)))
        return source.let(call("hs.joined_pairs", *pairs))

    def values_at(self, source: Source, column: Value, depth: Value, mask: Mask) -> Value:
        """Single weights, in FP32. They are 0 outside the mask."""
        strip, unit, pair = source.let(column // STRIP), source.let(depth // UNIT), source.let(depth // 8 % 4)
        word = source.let(column % 8 * 16 + depth // 2 % 4 * 4 + depth // 32 % 2 * 2 + column // 8 % 2)

        def load(place: Strided, offset: Value) -> Value:
            plane = pair * place.shape[1] // 4 * place.strides[1]
            return source.load(source.pointer(place) + strip * place.strides[0] + plane + offset, mask, 0)

        shift, slot = depth % 2 * 16 + pair * self._bits % 16, source.let(self._slot(unit, word))
        level = call("hs.level_in", load(self._words, unit * _WORDS + word), shift, self._bits)
        zero_point = load(self._zero_places[0], slot).to(I32) if self._zero_places else literal(self._middle)
        return source.let((level - zero_point).to(F32) * load(self._scale_place, slot).to(F32))

    def _slot(self, unit: Value, word: Value) -> Value:
        """Where a word's scale lies in its strip. `word` may count on through units, and Triton then sees vectors."""
        if self._step < UNIT:
            return unit * 32 + word // 16 % 8 * 4 + word % 4
        return unit // (self._step // UNIT) * STRIP + word // 16 % 8 * 2 + word % 2

    def _by_step(self, values: np.ndarray, dtype: np.dtype) -> Strided:
        """Scales or zero points as [strip, plane, slot]. Those past the end are 0."""
        steps, halves, planes = self._units * UNIT // self._step, 1 + (self._step < UNIT), 1 + (self._step < 32)

        def pack() -> np.ndarray:
            given = self._unsigned(np.asarray(values)) if dtype == U8 else values
            spread = np.repeat(given, self._block // self._step, 1)[:, :steps]
            whole = np.zeros((self._strips * STRIP, steps), dtype)
            whole[: self.columns, : spread.shape[1]] = spread
            return whole.reshape(self._strips, 2, 8, -1, halves, planes).transpose(0, 5, 3, 2, 4, 1).copy()

        return packed(
            *_stored(values, ("steps", self._block)), (self._strips, planes, steps * STRIP // planes), dtype, pack
        )

    def _unsigned(self, levels: np.ndarray) -> np.ndarray:
        return levels.view(U8) & np.uint8(2**self._bits - 1) ^ np.uint8(self._middle)

    def _packed_words(self) -> np.ndarray:
        levels, planes = np.asarray(self._levels), self._bits // 4
        result = np.zeros((self._strips, planes, self._units, 8, 4, 2, 2), I32)
        for first in range(0, self.columns, _ROWS_AT_ONCE):
            part = self._unsigned(levels[first : first + _ROWS_AT_ONCE])
            part = np.pad(part, ((0, -len(part) % STRIP), (0, self._units * UNIT - self.depth)))
            pairs = np.ascontiguousarray(part).view("<u8").reshape(-1, 4)
            by_byte = [pairs[:, at] for at in range(4)]
            if planes == 1:
                by_byte = [by_byte[0] | by_byte[1] << 4, by_byte[2] | by_byte[3] << 4]
            for plane in range(planes):
                low, high = (np.ascontiguousarray(each).view(U8).astype("<u2") for each in by_byte[2 * plane :][:2])
                words = (low | high << 8).view(I32).reshape(-1, 2, 8, self._units, 2, 4)
                result[first // STRIP :][: len(words), plane] = words.transpose(0, 3, 2, 5, 4, 1)
        return result


def _stored(values: np.ndarray, layout: tuple) -> tuple[np.ndarray, tuple]:
    """An array whose address tells these values from others, and the layout with what else does."""
    if isinstance(values, Nibbles):
        return values.base, (*layout, values.dtype, values.is_transposed, values.flipped_bits)
    return values, layout
