"""What the translator of an operator writes its nodes with, and the table of translators."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import sympy
import torch

from halfstep.frontend.aten.sizes import Sizes
from halfstep.frontend.aten.values import HALVES, NUMPY_TYPES, Operand, Size, Tensor, UntranslatableError
from halfstep.ir.graph import Attribute, Node
from halfstep.ir.tensors import onnx_type
from halfstep.ir.writer import GraphWriter

_Function = TypeVar("_Function", bound=Callable[..., Any])
_WIDER = dict.fromkeys(HALVES, torch.float32) | dict.fromkeys((torch.bool, torch.int8, torch.uint8), torch.int32)


class Translator(NamedTuple):
    write: Callable[..., str | Sequence[str]]
    """Takes a `Translation` and the operator's arguments. It may leave out the last of several results."""
    widens: bool
    """Whether it computes in 32 bits or more, as PyTorch does, and its first result is then rounded."""


TRANSLATORS: dict[str, Translator] = {}
"""By an overload's name, such as `max.dim`, or by the name that all of an operator's overloads share."""


def translates(*names: str, widens: bool = False) -> Callable[[_Function], _Function]:
    def register(write: _Function) -> _Function:
        TRANSLATORS.update(dict.fromkeys(names, Translator(write, widens)))
        return write

    return register


def translator_of(target: object) -> Translator | None:
    namespace, _, name = str(target).partition(".")
    if namespace not in ("aten", "prims"):
        return None
    return TRANSLATORS.get(name) or TRANSLATORS.get(name.partition(".")[0])


def widened(dtype: torch.dtype) -> torch.dtype:
    return _WIDER.get(dtype, dtype)


class Translation:
    """Of one node. `shape` is that of its first result, and `dtype` the type in which that is computed."""

    def __init__(self, writer: GraphWriter, sizes: Sizes, result: Tensor, widens: bool) -> None:
        self._writer, self._sizes, self._name = writer, sizes, result.name
        self.shape, self.dtype = result.shape, widened(result.dtype) if widens else result.dtype
        self._wrapping = self.dtype if result.dtype.is_floating_point else result.dtype
        """Operands are brought to a byte or a bool before they are widened, so that 300 is 44 beside a uint8."""

    def add(self, op: str, *inputs: str, **attributes: Attribute) -> str:
        return self.add_several(op, 1, *inputs, **attributes)[0]

    def add_several(self, op: str, results: int, *inputs: str, **attributes: Attribute) -> tuple[str, ...]:
        names = tuple(self._writer.fresh(f"{self._name}/{op}") for _ in range(results))
        self._writer.keep(Node(op, names[0], inputs, names, attributes))
        return names

    def read(self, operand: Operand | None, dtype: torch.dtype | None = None) -> str:
        """As a tensor of that type, or else of `dtype`. An absent operand is ONNX's empty name."""
        if operand is None:
            return ""
        if dtype is None and self._wrapping != self.dtype:
            return self.cast(self.read(operand, self._wrapping), self.dtype)
        dtype = dtype or self.dtype
        if isinstance(operand, Tensor):
            return operand.name if operand.dtype == dtype else self.cast(operand.name, dtype)
        if isinstance(operand, sympy.Basic):
            return self.cast(self.reshape(self._sizes.single(operand), ()), dtype)
        if not isinstance(operand, int | float):
            raise UntranslatableError(f"the operand {operand!r}")
        with np.errstate(all="ignore"):
            return self._writer.new_constant(f"{self._name}/constant", np.array(operand).astype(NUMPY_TYPES[dtype]))

    def cast(self, name: str, dtype: torch.dtype) -> str:
        return self.add("Cast", name, to=onnx_type(NUMPY_TYPES[dtype]))

    def integers(self, values: Iterable[Size]) -> str:
        return self._sizes.listed(values)

    def reshape(self, name: str, shape: Sequence[Size]) -> str:
        return self._showing(self.add("Reshape", name, self.integers(shape), allowzero=1), shape)

    def expand(self, name: str, shape: Sequence[Size]) -> str:
        return self._showing(self.add("Expand", name, self.integers(shape)), shape)

    def _showing(self, name: str, shape: Sequence[Size]) -> str:
        """The passes see nothing of a computed shape. An idle Reshape shows them its rank and its fixed sizes."""
        if 0 in shape or all(isinstance(size, int) for size in shape):
            return name
        return self.add("Reshape", name, self.integers(size if isinstance(size, int) else 0 for size in shape))

    def transpose(self, name: str, order: Sequence[int]) -> str:
        return name if list(order) == sorted(order) else self.add("Transpose", name, perm=tuple(order))

    def slice(self, name: str, axis: int, start: Size, end: Size, step: Size = 1) -> str:
        return self.add("Slice", name, *(self.integers([each]) for each in (start, end, axis, step)))

    def count_to(self, size: Size) -> str:
        return self.add("Range", *(self.read(each, torch.int64) for each in (0, size, 1)))
