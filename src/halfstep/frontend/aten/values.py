"""What flows through an ATen graph. Sizes are SymPy's, as comparing PyTorch's own would add guards to its graph."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import sympy
import torch
from torch.fx import Node

from halfstep.layers.tensor import BF16

Size: TypeAlias = int | sympy.Expr
Number: TypeAlias = bool | int | float | sympy.Expr

HALVES = torch.float16, torch.bfloat16
NUMPY_TYPES = {torch.bfloat16: BF16} | {
    getattr(torch, name): np.dtype(name) for name in ("float32", "float16", "int64", "int32", "int8", "uint8", "bool")
}


class UntranslatableError(Exception):
    """Says what a graph has that no engine can take, in words that follow "it has"."""


class Tensor(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[Size, ...]

    @property
    def rank(self) -> int:
        return len(self.shape)


Operand: TypeAlias = Tensor | Number


def example_of(node: Node) -> Any:
    """A fake tensor, a symbolic number, or a sequence of those."""
    return node.meta.get("val")


def is_number(example: object) -> bool:
    return isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool | int | float)


def number(example: Any) -> Number:
    if isinstance(example, int | float):
        return example
    expression = example.node.expr
    return example.node.pytype(expression) if not expression.free_symbols else expression


def described(name: str, example: torch.Tensor) -> Tensor:
    if example.dtype not in NUMPY_TYPES:
        raise UntranslatableError(f"a tensor of {example.dtype}")
    if example.layout != torch.strided:
        raise UntranslatableError(f"a tensor in {example.layout}")
    return Tensor(name, example.dtype, tuple(map(number, example.shape)))


def fixed(size: Size) -> int:
    if not isinstance(size, int):
        raise UntranslatableError("a window, a stride or a count that changes with the inputs' sizes")
    return size


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """The same memory, if it is the host's. `Tensor.numpy` would forbid its owner ever to resize it."""
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return np.from_dlpack(tensor.view(torch.int16)).view(BF16)
    return np.from_dlpack(tensor)


def to_tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype == BF16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
