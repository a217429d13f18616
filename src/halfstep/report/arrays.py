"""The outputs of `run`, stacked as arrays or written as an .npz file."""

import os
import stat
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from types import SimpleNamespace
from typing import IO, cast

import numpy as np

from halfstep import progress
from halfstep.data.dataset import Dataset, real_rows
from halfstep.errors import OutputError
from halfstep.files import atomic_write
from halfstep.findings import Finding, counted
from halfstep.overwrites import FilePath
from halfstep.results import RunResult, StackedArray
from halfstep.runtime.engine import Engine

_SPOOL_BYTES = 16 << 20

Array = tuple[StackedArray, Iterator[np.ndarray]]
"""What an array will be, and its pieces along the first axis."""


def run_and_stack(engine: Engine, dataset: Dataset, batch: int | None, output: FilePath | None) -> RunResult:
    with ExitStack() as files:
        columns = {
            spec.name: _Column(spec.name, files.enter_context(tempfile.SpooledTemporaryFile(_SPOOL_BYTES)))
            for spec in engine.outputs
        }
        for each in progress.track(dataset.batches(batch), "Running", len(dataset), lambda done: done.count):
            for name, rows in real_rows(engine.run(each.feed), each).items():
                columns[name].add(rows if isinstance(rows, np.ndarray) else _as_rows(rows, each.count))
        arrays = {tensor.name: (tensor, pieces) for column in columns.values() for tensor, pieces in column.arrays()}
        if output is not None:
            _write_npz(output, arrays)
        stacked = {name: np.concatenate(list(pieces)) for name, (_, pieces) in arrays.items() if output is None}
    return RunResult(
        samples=len(dataset),
        output=None if output is None else os.fspath(output),
        arrays=tuple(tensor for tensor, _ in arrays.values()),
        outputs=stacked,
        findings=(
            *(_non_finite(name, column.non_finite) for name, column in columns.items() if column.non_finite),
            *(_ragged(name) for name in columns if name not in arrays),
        ),
    )


def _as_rows(container: object, samples: int) -> np.ndarray:
    """An output that is a sequence or a map."""
    value = np.asarray(container)
    return value if value.shape[:1] == (samples,) else np.broadcast_to(value, (samples, *value.shape))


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
        self.non_finite = 0

    def add(self, value: np.ndarray) -> None:
        value = value.astype(str) if value.dtype.hasobject else value
        value = value if value.dtype.kind != "V" else value.astype(np.float32)  # .npy has no bfloat16 or float8.
        if value.dtype.kind == "f":
            self.non_finite += value.size - int(np.count_nonzero(np.isfinite(value)))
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


def _non_finite(name: str, count: int) -> Finding:
    message = f"The output '{name}' has NaN or infinity in {counted(count, 'place')}."
    return Finding("non-finite", message, "Check the data for NaN. `halfstep diff` finds a layer that overflows.")


def _ragged(name: str) -> Finding:
    message = f"The output '{name}' changes shape with the data, so it cannot be stacked."
    return Finding("ragged-output", message, f"Read the arrays '{name}/0', '{name}/1' and so on.")
