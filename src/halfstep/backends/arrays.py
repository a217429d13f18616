"""What the host does with the tensors that pass between one call's programs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from halfstep.backends.executor import deliver
from halfstep.backends.strided import SLACK
from halfstep.errors import HalfstepError
from halfstep.ir.graph import Shape

_ALIGNMENT = 64


class CallQueue:
    """One context's calls. As it stands, each is over when it returns."""

    def run(self, program: Any, inputs: Sequence[Any], out: Mapping[str, Any] | None) -> dict[str, Any]:
        return program.run(inputs, out)

    def wait(self) -> None:
        """Until the device has finished with the state. A call that has not been accepted is given up."""

    def accept(self) -> HalfstepError | None:
        """The last call is to return. Gives the error of the one before, if that failed after it had returned."""
        return None

    def settle(self) -> HalfstepError | None:
        """Wait, and give the error of the last call that was accepted, if it has failed since."""
        return None


class Arrays:
    """As it stands, for a device that works in the host's memory. A value that is no tensor passes through."""

    def is_on_device(self, value: object) -> bool:
        return False

    def to_device(self, value: Any) -> Any:
        return value

    def to_host(self, value: Any) -> Any:
        return value

    def dtype(self, value: Any) -> np.dtype:
        return value.dtype

    def stack(self, values: Sequence[Any], axis: int) -> Any:
        return np.stack(values, axis)

    def deliver(self, name: str, result: Any, out: Any, is_shared: bool, to_device: bool) -> Any:
        """As the executor delivers an output."""
        return deliver(name, result, out, is_shared)

    def check(self) -> None:
        """Raise what the kernels that have finished reported after their programs had returned."""

    def wait_and_check(self) -> None:
        """The same, once all that the caller has queued is done."""

    def empty_state(self, shape: Shape, dtype: np.dtype) -> Any:
        """A block of a context's state. It is sliced, assigned to and read as NumPy's arrays are."""
        if dtype.hasobject:
            return np.empty(shape, dtype)
        memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT + SLACK, np.uint8)
        return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)

    def as_state(self, result: Any) -> Any:
        """A program's output as such a block."""
        return result

    def new_queue(self) -> CallQueue:
        return CallQueue()
