"""The outputs of `run`, stacked as arrays or written as an .npz file."""

import os
import stat
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from types import SimpleNamespace
from typing import IO, cast

import numpy as np

from halfstep.errors import OutputError
from halfstep.files import atomic_write
from halfstep.findings import Finding
from halfstep.overwrites import FilePath
from halfstep.report.running import BatchResult
from halfstep.results import RunResult, StackedArray

_SPOOL_BYTES = 16 << 20

Array = tuple[StackedArray, Iterator[np.ndarray]]
"""What an array will be, and its pieces along the first axis."""


def stack_outputs(results: Iterable[BatchResult], output: FilePath | None) -> RunResult:
    with ExitStack() as files:
        columns: dict[str, _Column] = {}
        samples = 0
        for batch, outputs in results:
            samples += batch.count
            for name, rows in outputs.items():
                if name not in columns:
                    columns[name] = _Column(name, files.enter_context(tempfile.SpooledTemporaryFile(_SPOOL_BYTES)))
                columns[name].add(rows)
        arrays = {tensor.name: (tensor, pieces) for column in columns.values() for tensor, pieces in column.arrays()}
        if output is not None:
            _write_npz(output, arrays)
        stacked = {name: np.concatenate(list(pieces)) for name, (_, pieces) in arrays.items() if output is None}
    return RunResult(
        samples=samples,
        output=None if output is None else os.fspath(output),
        arrays=tuple(tensor for tensor, _ in arrays.values()),
        outputs=stacked,
        findings=tuple(_ragged(name) for name in columns if name not in arrays),
    )


@dataclass
class _Run:
    """Calls in a row whose results are alike."""

    shape: tuple[int, ...]
    dtype: np.dtype
    nbytes: int
    count: int = 0


class _Column:
    """One output's values, kept on disk so that memory does not grow with the data."""

    def __init__(self, name: str, spool: IO[bytes]) -> None:
        self._name, self._spool = name, spool
        self._runs: list[_Run] = []

    def add(self, value: np.ndarray) -> None:
        value = value.astype(str) if value.dtype.hasobject else value
        if not self._runs or (self._runs[-1].shape, self._runs[-1].dtype) != (value.shape, value.dtype):
            self._runs.append(_Run(value.shape, value.dtype, value.nbytes))
        self._runs[-1].count += 1
        try:
            self._spool.write(value.tobytes())
        except OSError as error:
            raise OutputError(
                f"Cannot keep the outputs in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR."
            ) from error

    def arrays(self) -> Iterator[Array]:
        """Samples stacked or, if their shapes differ, an array for each."""
        self._spool.seek(0)
        dtype = np.result_type(*{run.dtype for run in self._runs})
        type_name = dtype.str if dtype.kind == "U" else dtype.name
        pieces = (
            np.frombuffer(self._spool.read(run.nbytes), run.dtype).reshape(run.shape).astype(dtype)
            for run in self._runs
            for _ in range(run.count)
        )
        rows = [(run.shape[1:], run.shape[0] * run.count) for run in self._runs]
        if len({shape for shape, _ in rows}) == 1:
            yield StackedArray(self._name, type_name, (sum(count for _, count in rows), *rows[0][0])), pieces
            return
        values = (row for piece in pieces for row in piece)
        for number, shape in enumerate(shape for shape, count in rows for _ in range(count)):
            yield StackedArray(f"{self._name}/{number}", type_name, shape), islice(values, 1)


def _write_npz(path: FilePath, arrays: Mapping[str, Array]) -> None:
    with atomic_write(path) as file, zipfile.ZipFile(_as_stream_unless_regular(file), "w") as archive:
        for name, (tensor, pieces) in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                header = {"descr": np.dtype(tensor.dtype).str, "fortran_order": False, "shape": tensor.shape}
                np.lib.format.write_array_header_1_0(member, header)
                for piece in pieces:
                    member.write(piece.tobytes())


def _as_stream_unless_regular(file: IO[bytes]) -> IO[bytes]:
    """/dev/null claims to seek, but is always at 0, which breaks an archive's offsets."""
    if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        return file
    return cast(IO[bytes], SimpleNamespace(write=file.write, flush=file.flush))


def _ragged(name: str) -> Finding:
    message = f"The output '{name}' changes shape with the data, so it cannot be stacked."
    return Finding("ragged-output", message, f"Read the arrays '{name}/0', '{name}/1' and so on.")
