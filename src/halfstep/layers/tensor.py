"""Tensors as layers see them: constants, stored results, and views that cost nothing.

Axes keep ONNX's order throughout. Where the bytes lie is a backend's choice. A view that would reach outside its
source is a ValueError, as kernels trust every view.
"""

import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal, TypeVar, cast

import ml_dtypes
import numpy as np

from halfstep.ir.graph import Shape
from halfstep.ir.nibbles import NIBBLE_TYPES, Nibbles
from halfstep.ir.onnx.mapped import reading
from halfstep.ir.sizes.arithmetic import all_indices, as_array, count_of, is_fixed, is_stretched
from halfstep.ir.sizes.terms import same

BOOL = np.dtype(np.bool_)
U8, I8, I16 = np.dtype(np.uint8), np.dtype(np.int8), np.dtype(np.int16)
I32, I64 = np.dtype(np.int32), np.dtype(np.int64)
F16, BF16, F32 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16), np.dtype(np.float32)
F8, LARGEST_F8 = np.dtype(ml_dtypes.float8_e4m3fn), 448.0
"""Only a Q node makes FP8, and only GEMMs, convolutions and conversions read it."""
FLOATS = (F32, F16, BF16)
BYTES = (U8, I8)
NATIVE_DTYPES = (*FLOATS, *BYTES, I32, I64, BOOL)
T = TypeVar("T")


@dataclass(frozen=True)
class View:
    """`detail` is a transpose's axes, or a slice's range on each axis. The others need only the new shape."""

    op: Literal["reshape", "transpose", "slice", "expand"]
    shape: Shape
    detail: tuple = ()

    @property
    def is_fixed(self) -> bool:
        return is_fixed(*self.shape) and (self.op != "slice" or all(isinstance(each, range) for each in self.detail))

    def apply(self, array: np.ndarray) -> np.ndarray:
        if self.op == "reshape":
            return array.reshape(self.shape)
        if self.op == "transpose":
            return array.transpose(self.detail)
        if self.op == "expand":
            return np.broadcast_to(array, self.shape)
        return array[tuple(slice(r.start, r.stop if r.stop >= 0 else None, r.step) for r in self.detail)]


@dataclass(eq=False)
class Tensor:
    """A constant has a `value` or a `table`, a view has a `source` and a `view`, and any other tensor is stored.

    None ever changes.
    """

    name: str
    shape: Shape
    dtype: np.dtype
    value: np.ndarray | None = None
    source: "Tensor | None" = None
    view: View | None = None
    opaque: bool = False
    """Only ONNX Runtime handles it: its shape depends on the data, or it is of a type that no kernel reads."""
    table: np.ndarray | None = None
    """For a constant that follows from the free dimensions, and is computed for each input shape."""
    is_unsized: bool = False
    """Whether it is opaque and has no known shape, so that `shape` says nothing."""

    @property
    def is_known(self) -> bool:
        """Whether it is a constant, or a view of one, which has to stay a view if its sizes are terms."""
        root = self.root
        return root.value is not None or root.table is not None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return (self.size + 1) // 2 if self.dtype in NIBBLE_TYPES else self.size * self.dtype.itemsize

    @property
    def root(self) -> "Tensor":
        tensor = self
        while tensor.source is not None:
            tensor = tensor.source
        return tensor

    @property
    def views(self) -> tuple[View, ...]:
        """The views that lead from the root to this tensor."""
        views, tensor = [], self
        while tensor.source and tensor.view:
            views.append(tensor.view)
            tensor = tensor.source
        return tuple(views[::-1])

    @property
    def before_reshape(self) -> "Tensor":
        return self.source if self.source and self.view and self.view.op == "reshape" else self

    @property
    def array(self) -> np.ndarray:
        array = self.table if self.value is None else self.value
        assert array is not None, f"{self.name} is not a constant"
        return array

    def viewed(self, view: View) -> "Tensor":
        if (self.value is not None and view.is_fixed) or (self.table is not None and view.op == "reshape"):
            return constant(view.apply(self.array), self.name)
        if self.source and (number := self.root.value) is not None and number.size == 1:
            return constant(number.reshape(()), self.name).expand(view.shape)
        return Tensor(self.name, view.shape, self.dtype, source=self, view=view)

    def reshape(self, shape: Sequence[int]) -> "Tensor":
        shape = tuple(shape)
        if same(shape, self.shape):
            return self
        if math.prod(shape) != self.size:
            raise ValueError(f"{self.shape} cannot be reshaped to {shape}")
        source = self.before_reshape
        return source if same(shape, source.shape) else source.viewed(View("reshape", shape))

    def transpose(self, axes: Sequence[int]) -> "Tensor":
        if sorted(axes) != list(range(len(self.shape))):
            raise ValueError(f"{tuple(axes)} is no order of the axes of {self.shape}")
        if list(axes) == sorted(axes):
            return self
        if self.source and self.view and self.view.op == "transpose":
            return self.source.transpose([self.view.detail[axis] for axis in axes])
        return self.viewed(View("transpose", tuple(self.shape[axis] for axis in axes), tuple(axes)))

    def expand(self, shape: Sequence[int]) -> "Tensor":
        if same(tuple(shape), self.shape):
            return self
        pairs = zip_longest(self.shape[::-1], shape[::-1])
        if any(new is None or (old is not None and is_stretched(old, new) and old != 1) for old, new in pairs):
            raise ValueError(f"{self.shape} cannot be expanded to {tuple(shape)}")
        return self.viewed(View("expand", tuple(shape)))

    def slice(self, axis: int, indices: range) -> "Tensor":
        if same(indices, all_indices(self.shape[axis])):
            return self
        if indices and not (0 <= indices[0] < self.shape[axis] and 0 <= indices[-1] < self.shape[axis]):
            raise ValueError(f"{indices} is outside axis {axis} of {self.shape}")
        ranges = tuple(indices if each == axis else all_indices(size) for each, size in enumerate(self.shape))
        return self.viewed(View("slice", tuple(map(count_of, ranges)), ranges))


def constant(array: np.ndarray, name: str = "") -> Tensor:
    if isinstance(array, Nibbles) or is_fixed(array := as_array(array)):
        return Tensor(name, array.shape, array.dtype, value=array)
    return Tensor(name, array.shape, array.dtype, table=array)


def identity_of(array: np.ndarray) -> tuple:
    """A key that views of the same weights share, good for as long as the array is kept alive."""
    if isinstance(array, Nibbles):
        return identity_of(array.base), array.is_transposed, array.flipped_bits, array.dtype
    return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype


class Derived:
    """The arrays that lowering computes from weights. Every input shape shares them, and so their packed forms.

    A result is dropped when one of its source arrays is freed, as those of one input shape soon are.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[object, list[weakref.ref]]] = {}

    def get(self, how: Hashable, sources: Sequence[np.ndarray], make: Callable[[], T]) -> T:
        key = how, *map(identity_of, sources)
        if (entry := self._entries.get(key)) is None:
            store = weakref.ref(self)

            def forget(_: object) -> None:
                if alive := store():
                    alive._entries.pop(key, None)

            with reading(sources):
                made = make()
            entry = self._entries[key] = made, [weakref.ref(_owner(source), forget) for source in sources]
        return cast(T, entry[0])


def _owner(array: np.ndarray) -> np.ndarray:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
