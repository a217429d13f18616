"""Arrays in npy, npz and IDX files, read a sample at a time so that memory does not grow with the file."""

import gzip
import io
import math
import struct
import tempfile
import tokenize
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import EllipsisType
from typing import IO, Any, Literal

import numpy as np

from halfstep.errors import DataError
from halfstep.ir.graph import Shape
from halfstep.ir.lazy import cached_property
from halfstep.ir.limits import MAX_RANK
from halfstep.text import read_bytes

IN_MEMORY_BYTES = 16 << 20
"""A larger array stays on disk. If compressed, it is first unpacked into a temporary file."""
MAX_ARRAYS = 10_000
EXPANSION_FREE_BYTES = 1 << 30
MAX_EXPANSION = 200
"""Past `EXPANSION_FREE_BYTES`, how many times its size a file may unpack to. Real data stays under 20."""

_PIECE_BYTES = 1 << 20
_LONGEST_HEADER = 1 << 14
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_DAMAGE = (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error, struct.error)
_BAD_HEADER = (SyntaxError, TypeError, tokenize.TokenError)

Index = int | EllipsisType | tuple[int | slice | EllipsisType, ...]
Opener = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True, eq=False)
class StoredArray:
    path: Path
    shape: Shape
    dtype: np.dtype
    order: Literal["C", "F"]
    stream: Opener
    """Opens the array's unpacked bytes, which begin with a header."""
    header_bytes: int
    position: int | None
    """Where the header lies in the file; None if it is compressed."""

    def __post_init__(self) -> None:
        if self.dtype.hasobject:
            raise DataError(
                f"{self.path} holds pickled Python objects, which are never loaded. Save numeric arrays instead; "
                "samples of different shapes go in a folder, one .npz each."
            )
        file_bytes = self.path.stat().st_size
        missing = self.position is not None and self.position + self.header_bytes + self.nbytes > file_bytes
        if missing or min(self.shape, default=0) < 0:
            raise EOFError(f"it is too short for an array of shape {self.shape}")
        if len(self.shape) > MAX_RANK:
            raise DataError(f"{self.path} holds an array of {len(self.shape)} dimensions, and the limit is {MAX_RANK}.")
        # An empty array takes no bytes however many samples it claims.
        _check_expansion(self.path, math.prod(filter(None, self.shape)) * max(self.dtype.itemsize, 1))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, index: Index) -> np.ndarray:
        if self.nbytes <= IN_MEMORY_BYTES:
            return self._loaded[index]
        with _reading(self.path):
            file, offset = (self._unpacked, 0) if self.position is None else (self.path, self.position)
            # Mapped anew for each read: a lasting map would keep every page that it touched resident.
            mapped = np.memmap(file, self.dtype, "r", offset + self.header_bytes, self.shape, self.order)
            return np.array(mapped[index])

    @cached_property
    def _loaded(self) -> np.ndarray:
        with _reading(self.path), self.stream() as stream:
            content = stream.read(self.header_bytes + self.nbytes + 1)  # Reaching the end checks the CRC.
            values = np.frombuffer(content, self.dtype, math.prod(self.shape), self.header_bytes)
            return values.reshape(self.shape, order=self.order)

    @cached_property
    def _unpacked(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115 - It lives as long as the array.
        weakref.finalize(self, file.close)
        size = self.header_bytes + self.nbytes
        with self.stream() as stream:
            while file.tell() <= size and (piece := stream.read(_PIECE_BYTES)):  # Reaching the end checks the CRC.
                file.write(piece)
        file.flush()
        if file.tell() < size:
            raise EOFError(f"it is too short for an array of shape {self.shape}")
        return file


Array = np.ndarray | StoredArray
UNNAMED = "arr_0"
"""What NumPy calls an array that was saved without a name."""


def file_format(path: Path) -> Literal["npz", "npy", "idx"] | None:
    """Told from the content, as IDX files have no suffix."""
    start = read_bytes(path, limit=64)
    if not start:
        raise DataError(f"{path} is empty. Write it again.")
    if start.startswith(b"PK"):
        return "npz"
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return "npy"
    if start.startswith(b"\x1f\x8b"):
        with _reading(path), gzip.open(path) as stream:
            start = stream.read(4)
    return "idx" if len(start) >= 4 and start[:2] == b"\0\0" and start[2] in _IDX_TYPES else None


def open_arrays(path: Path) -> dict[str, Array]:
    """Only headers are read."""
    kind = file_format(path)
    with _reading(path):
        if kind == "npz":
            return _open_npz(path)
        if kind == "npy":
            return {UNNAMED: _open_npy(path, partial(path.open, "rb"), 0)}
        if kind == "idx":
            return {UNNAMED: _open_idx(path)}
    raise DataError(f"{path} is not an .npz, .npy or IDX file. Save it with numpy.savez; pickles are never loaded.")


def _check_expansion(path: Path, unpacked_bytes: int) -> None:
    if unpacked_bytes > max(EXPANSION_FREE_BYTES, MAX_EXPANSION * path.stat().st_size):
        raise DataError(
            f"{path} would unpack to {unpacked_bytes >> 20:,} MiB, past the limit of {MAX_EXPANSION} times its size. "
            "If that is right, save it uncompressed."
        )


def _open_npy(path: Path, opener: Opener, position: int | None) -> StoredArray:
    with opener() as whole, io.BytesIO(whole.read(_LONGEST_HEADER)) as stream:
        first_version = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = read_header(stream)
        return StoredArray(path, shape, dtype, "F" if fortran else "C", opener, stream.tell(), position)


def _open_npz(path: Path) -> dict[str, Array]:
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if _is_array(member.filename)]
    if not members:
        raise DataError(f"{path} holds no arrays. Save the samples with numpy.savez, or unpack it if it holds files.")
    if len(members) > MAX_ARRAYS:
        raise DataError(f"{path} holds over {MAX_ARRAYS:,} arrays, the limit. Stack the samples in one for each input.")
    _check_expansion(path, sum(member.file_size for member in members))
    with zipfile.ZipFile(path) as archive:
        return {member.filename.removesuffix(".npy"): _open_member(path, archive, member) for member in members}


def _open_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> StoredArray:
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # Others unpack without a bound.
        raise DataError(f"{path} is compressed in a way that NumPy never writes. Save it with numpy.savez_compressed.")
    array = _open_npy(path, partial(archive.open, member), _member_position(path, member))
    if array.header_bytes + array.nbytes > member.file_size:
        raise EOFError(f"it is too short for an array of shape {array.shape}")
    return replace(array, stream=partial(_member_stream, path, member.filename))


def _is_array(member: str) -> bool:
    return member.endswith(".npy") and not member.startswith("__MACOSX/")


@contextmanager
def _member_stream(path: Path, name: str) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(name) as stream:
        yield stream


def _member_position(path: Path, member: zipfile.ZipInfo) -> int | None:
    if member.compress_type != zipfile.ZIP_STORED:
        return None
    local_header = struct.Struct("<26xHH")  # Ends with the lengths of the name and the extra field that follow.
    with path.open("rb") as file:
        file.seek(member.header_offset)
        return member.header_offset + local_header.size + sum(local_header.unpack(file.read(local_header.size)))


def _open_idx(path: Path) -> StoredArray:
    compressed = read_bytes(path, limit=2) == b"\x1f\x8b"
    opener: Opener = partial(gzip.open, path) if compressed else partial(path.open, "rb")
    with opener() as stream:
        code, rank = struct.unpack(">2xBB", stream.read(4))
        shape = struct.unpack(f">{rank}I", stream.read(4 * rank))
        return StoredArray(
            path, shape, np.dtype(_IDX_TYPES[code]), "C", opener, stream.tell(), None if compressed else 0
        )


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE + _BAD_HEADER as error:
        if isinstance(error, OSError) and error.strerror:
            advice = "Check the file, and that the temporary folder has room to unpack it."
            raise DataError(f"Cannot read {path}: {error.strerror}. {advice}") from error
        raise DataError(f"{path} is cut or damaged ({error}). Write or fetch it again.") from error


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or "float" in dtype.name
