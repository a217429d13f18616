"""Large weights left in their file. A backend reads each once to pack it, so a loaded engine need not hold it twice.

Replacing or deleting the file does no harm. Writing over it does, so whoever reads such a weight asks first.
"""

import mmap
import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from halfstep.errors import ModelError
from halfstep.ir.graph import Graph
from halfstep.ir.nibbles import Nibbles
from halfstep.ir.quantization import WIDENING_OPS

_SMALLEST = 128 << 10
_GEMMS = ("Conv", "ConvInteger", "Gemm", "MatMul", "MatMulInteger")


class _MappedFile(mmap.mmap):
    def __new__(cls, file: BinaryIO) -> "_MappedFile":
        return super().__new__(cls, file.fileno(), 0, access=mmap.ACCESS_READ)

    def __init__(self, file: BinaryIO) -> None:
        self.name, self._descriptor = file.name, os.dup(file.fileno())
        self._stamp = self._now()
        weakref.finalize(self, os.close, self._descriptor)

    @property
    def has_changed(self) -> bool:
        return self._now() != self._stamp

    def _now(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


_open_files: ContextVar[dict[tuple[int, int], _MappedFile] | None] = ContextVar("mapped files", default=None)


@contextmanager
def leaving_weights_in_files() -> Iterator[None]:
    """Only where a file that is mapped can still be replaced, which rules out Windows."""
    token = _open_files.set({} if hasattr(mmap, "MADV_DONTNEED") else None)
    try:
        yield
    finally:
        _open_files.reset(token)


def mapped_bytes(file: BinaryIO, count: int) -> np.ndarray | None:
    """The file's next bytes where they lie, or None if they should be read."""
    files = _open_files.get()
    if files is None or count < _SMALLEST:
        return None
    try:
        status = os.fstat(file.fileno())
        if (key := (status.st_dev, status.st_ino)) not in files:
            files[key] = _MappedFile(file)
        data = np.frombuffer(files[key], np.uint8, count, file.tell())
    except (OSError, ValueError):
        return None
    file.seek(count, os.SEEK_CUR)
    return data


def with_others_in_memory(graph: Graph) -> Graph:
    """Only the weights of GEMMs and convolutions, and those in blocks, stay in the file, as no call reads them."""

    def is_only_multiplied(name: str) -> bool:
        return name not in graph.output_names and all(
            bool(node.attributes.get("block_size")) or is_only_multiplied(node.outputs[0])
            if node.op in WIDENING_OPS
            else node.op in _GEMMS and name not in (node.inputs[0], *node.inputs[2:])
            for node in graph.consumers.get(name, [])
        )

    held = {
        name: in_memory(value)
        for name, value in graph.constants.items()
        if _file_of(value) and not is_only_multiplied(name)
    }
    return replace(graph, constants={**graph.constants, **held}) if held else graph


def in_memory(array: np.ndarray) -> np.ndarray:
    if _file_of(array) is None:
        return array
    with reading([array]):
        return array.copy()


@contextmanager
def reading(arrays: Iterable[np.ndarray]) -> Iterator[None]:
    """Checks that the arrays' files are as they were, before and after, and then gives their pages back."""
    mapped = [(array, file) for array in arrays if (file := _file_of(array))]
    check_unchanged(array for array, _ in mapped)
    yield
    check_unchanged(array for array, _ in mapped)
    for file in {id(file): file for _, file in mapped}.values():
        file.madvise(mmap.MADV_DONTNEED)


def check_unchanged(arrays: Iterable[np.ndarray]) -> None:
    for file in {id(file): file for array in arrays if (file := _file_of(array))}.values():
        if file.has_changed:
            raise ModelError(
                f"{file.name} was written over after this engine was loaded from it, and its weights are needed again. "
                "Load the engine again. To update a file that is in use, move a new one onto its name."
            )


def _file_of(array: object) -> _MappedFile | None:
    while isinstance(array, np.ndarray | Nibbles | memoryview):
        array = array.obj if isinstance(array, memoryview) else array.base
    return array if isinstance(array, _MappedFile) else None
