"""Notices that weights have changed since an engine copied them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import compress, groupby
from operator import attrgetter

import torch
from xxhash import xxh3_64_intdigest

from halfstep.frontend.aten.values import to_array

_BYTES_WORTH_A_THREAD = 16 << 20
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_version = attrgetter("_version")


class Watch:
    """An address shows a swap, and PyTorch's version counter an edit in place.

    That counter misses edits through `.data` or NumPy, those of inference tensors, and a batch norm's updates of its
    statistics. Only values show them.
    """

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._is_counted = [not weight.is_inference() for weight in weights]
        self._addresses = [*map(torch.Tensor.data_ptr, weights)]
        self._versions = self._read_versions(weights)
        self._storages = [weight.untyped_storage() for weight in weights]
        """While they last, no other tensor gets their addresses."""
        self._values: HostValues | DeviceValues | None = None

    def compare_values(self, weights: Sequence[torch.Tensor], threads: int) -> None:
        """From now on."""
        spans = [_span(weight) for weight in weights if weight.numel()]
        self._values = HostValues(spans, threads) if all(span.is_cpu for span in spans) else DeviceValues(spans)

    def is_unchanged(self, weights: Sequence[torch.Tensor]) -> bool:
        """Values come last, as they are read at the old addresses."""
        return (
            [*map(torch.Tensor.data_ptr, weights)] == self._addresses
            and self._read_versions(weights) == self._versions
            and (self._values is None or self._values.are_unchanged())
        )

    def _read_versions(self, weights: Sequence[torch.Tensor]) -> list[int]:
        return [*map(_version, compress(weights, self._is_counted))]


class HostValues:
    """By a hash, which runs at the speed of memory and needs no copy."""

    def __init__(self, parts: Sequence[torch.Tensor], threads: int) -> None:
        count = max(min(threads, sum(part.nbytes for part in parts) // _BYTES_WORTH_A_THREAD), 1)
        buffers = sorted((to_array(part).data for part in parts), key=attrgetter("nbytes"))
        self._shares = [buffers[first::count] for first in range(count)]
        self._before = self._hashes()

    def are_unchanged(self) -> bool:
        return self._hashes() == self._before

    def _hashes(self) -> list[list[int]]:
        """The threads last only for the call, as a pool would hang in a forked process."""
        if len(self._shares) == 1:
            return [_hash_each(self._shares[0])]
        with ThreadPoolExecutor(len(self._shares) - 1) as pool:
            others = pool.map(_hash_each, self._shares[1:])
            return [_hash_each(self._shares[0]), *others]


class DeviceValues:
    """A few kernels gather them, and the call waits for the answer."""

    def __init__(self, parts: Sequence[torch.Tensor]) -> None:
        def kind(part: torch.Tensor) -> tuple[str, int]:
            return str(part.device), part.itemsize

        self._groups = [list(group) for _, group in groupby(sorted(parts, key=kind), kind)]
        self._before = [*map(torch.cat, self._groups)]

    def are_unchanged(self) -> bool:
        return all(map(torch.equal, map(torch.cat, self._groups), self._before))


def _hash_each(buffers: Sequence[memoryview]) -> list[int]:
    return [*map(xxh3_64_intdigest, buffers)]


def _span(weight: torch.Tensor) -> torch.Tensor:
    """The memory from its first element to its last, as integers, so that a NaN equals itself."""
    length = 1 + sum((size - 1) * stride for size, stride in zip(weight.shape, weight.stride(), strict=True))
    return weight.detach().as_strided([length], [1]).view(_BITS[weight.itemsize])
