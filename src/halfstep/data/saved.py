"""Outputs that were saved elsewhere: NumPy's files, and trtexec's JSON and raw ones."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeGuard

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from halfstep.data.arrays import open_arrays
from halfstep.data.folders import in_order, list_files, with_suffix
from halfstep.errors import DataError
from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Feed
from halfstep.overwrites import FilePath
from halfstep.text import read_bytes, read_text

SavedLike = FilePath | Mapping[str, ArrayLike]

_SUFFIXES = frozenset({".npz", ".npy", ".json", ".raw"})
_RAW_NAME = re.compile(
    r"(?P<name>.+)\.(?P<side>input|output)(?P<sizes>(?:\.\d+)*)\.\.?(?P<type>\w+)\.raw", re.IGNORECASE
)
_RAW_TYPES = {"fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16, "bool": np.bool_}
_RAW_TYPES |= {name: np.dtype(name).type for name in ("int8", "uint8", "int32", "int64")}
_C_SPECIALS = re.compile(r"(?<=[\[,\s])(-?)(nan|inf)(?=\s*[,\]])")


@dataclass(frozen=True)
class SavedOutputs:
    name: str
    rows: dict[str, np.ndarray]
    """By the model's output names, with a row for each sample."""
    batch: int | None
    """The samples in each call, where that is known."""


def is_saved(source: object) -> TypeGuard[SavedLike]:
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, Mapping)
    if not (path := Path(source)).is_dir():
        return path.suffix.lower() in _SUFFIXES
    return not any(path.glob("saved_model.pb*")) and bool(with_suffix(list_files(path), _SUFFIXES))


def read_saved(source: SavedLike, name: str, first: Feed, samples: int, batch: int | None) -> SavedOutputs:
    """`first` is what the model gives for one sample. The files of a folder are calls, in the order of their names."""
    pieces: dict[str, list[np.ndarray]] = {}
    for key, values in _arrays(source, first):
        pieces.setdefault(key, []).append(values)
    rows = {}
    for output, key in _paired(name, first, pieces).items():
        calls = [_as_rows(f"{name}'s '{key}'", piece, first[output]) for piece in pieces[key]]
        batch = batch or (len(calls[0]) if len(calls) > 1 and len(calls[0]) > 1 else None)
        count = sum(map(len, calls))
        if count not in (samples, samples + -samples % (batch or 1)):  # The last call may have been padded.
            raise DataError(
                f"{name} holds '{key}' for {count:,} samples, and the data has {samples:,}. "
                "Give the very samples that it was saved for, in their order."
            )
        rows[output] = np.concatenate(calls)[:samples]
    return SavedOutputs(name, rows, batch)


def _arrays(source: SavedLike, first: Feed) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(source, Mapping):
        yield from ((str(key), np.asarray(values)) for key, values in source.items())
        return
    path = Path(source)
    files = [path / each for each in in_order(with_suffix(list_files(path), _SUFFIXES))] if path.is_dir() else [path]
    for file in files:
        if file.suffix.lower() == ".json":
            yield from _json_arrays(file)
        elif file.suffix.lower() == ".raw":
            yield from _raw_arrays(file, first)
        else:
            yield from ((key, np.asarray(array[...])) for key, array in open_arrays(file).items())


def _json_arrays(path: Path) -> list[tuple[str, np.ndarray]]:
    """trtexec prints NaN and infinity as C does."""
    text = _C_SPECIALS.sub(lambda found: "NaN" if found[2] == "nan" else f"{found[1]}Infinity", read_text(path))
    try:
        return [
            (str(each["name"]), _shaped(np.array(each["values"], np.float64), str(each.get("dimensions", ""))))
            for each in json.loads(text)
        ]
    except (ValueError, TypeError, KeyError, RecursionError, OverflowError) as error:
        raise DataError(
            f"{path} is not a list of outputs ({error!r}). Write it with trtexec --exportOutput."
        ) from error


def _shaped(values: np.ndarray, dimensions: str) -> np.ndarray:
    """So that another layout is noticed. With an implicit batch, trtexec gives one sample's dimensions."""
    sizes = [int(size) for size in re.findall("[0-9]+", dimensions)]
    if not sizes or not math.prod(sizes) or values.size % math.prod(sizes):
        return values.ravel()
    return values.reshape(sizes if values.size == math.prod(sizes) else (-1, *sizes))


def _raw_arrays(path: Path, first: Feed) -> Iterator[tuple[str, np.ndarray]]:
    """A file that is not named as trtexec names them holds the output of that name, or the first, in its own type."""
    found = _RAW_NAME.fullmatch(path.name)
    if found and found["side"].lower() == "input":
        return
    if found and found["type"].lower() not in _RAW_TYPES:
        raise DataError(f"{path} has the type {found['type']}. Save it as one of: {', '.join(_RAW_TYPES)}.")
    name = found["name"] if found else path.stem if path.stem in first else next(iter(first))
    dtype = np.dtype(_RAW_TYPES[found["type"].lower()]) if found else first[name].dtype
    content = read_bytes(path)
    if len(content) % dtype.itemsize:
        raise DataError(f"{path} is cut short: {len(content):,} bytes are no whole number of {dtype}. Copy it again.")
    yield name, _shaped(np.frombuffer(content, dtype), found["sizes"] if found else "")


def _paired(name: str, first: Feed, pieces: Mapping[str, object]) -> dict[str, str]:
    """From output names to the file's: alike but for punctuation, which trtexec replaces, or one on each side."""
    spellings = {_plain(key): key for key in pieces if key not in first}
    pairs = {output: key for output in first if (key := output if output in pieces else spellings.get(_plain(output)))}
    if not pairs and len(first) == len(pieces) == 1:
        return {next(iter(first)): next(iter(pieces))}
    if missing := [output for output in first if output not in pairs]:
        raise DataError(
            f"{name} has no output '{missing[0]}'. It holds: {', '.join(pieces) or 'nothing'}. "
            "Save each of the model's outputs under its name."
        )
    return pairs


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name)


def _as_rows(what: str, values: np.ndarray, like: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "OSUc":
        raise DataError(f"{what} holds {values.dtype}, not real numbers. Save the model's outputs as they are.")
    if values.dtype.kind in "iu" and values.dtype.itemsize == 1 and like.dtype.kind not in "biu":
        raise DataError(f"{what} holds bytes, and the model gives floats. Multiply them by the output's INT8 scale.")
    row = like.shape[1:]
    whole, each, wanted = ([size for size in shape if size > 1] for shape in (values.shape, values.shape[1:], row))
    is_laid_out = each in ([], [math.prod(row)], wanted) or wanted in (whole, each[1:])
    if not math.prod(row) or values.size % math.prod(row) or not is_laid_out:
        raise DataError(
            f"{what} has the shape {format_shape(values.shape)}, and the model gives {format_shape(row)} for each "
            "sample. Save this model's outputs, in its own layout."
        )
    with np.errstate(all="ignore"):
        return values.reshape(-1, *row).astype(like.dtype)
