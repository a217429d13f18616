"""What the host does with the tensors that pass between one call's programs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from halfstep.backends.executor import deliver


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
