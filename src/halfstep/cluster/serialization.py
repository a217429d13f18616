"""What travels to a worker. Engines go apart from the jobs that use them, so that each is sent and packed once."""

import hashlib
import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from halfstep.backends.cpu.isa import current_isa
from halfstep.ir.graph import Graph
from halfstep.runtime.engine import Engine, compiler_of
from halfstep.runtime.file import EngineFile, Metadata
from halfstep.runtime.target import Target


class UnfitError(Exception):
    """A worker cannot give the driver's results. The message completes "because"."""


@dataclass(frozen=True)
class EngineSpec:
    """An engine, with all that decides how it rounds."""

    file: EngineFile
    target: Target
    tactics: dict[str, str]
    isa: str

    @classmethod
    def of(cls, engine: Engine) -> "EngineSpec":
        compiler = compiler_of(engine)
        if compiler.backend.has_own_memory:
            raise UnfitError("its engines run on this machine's GPU")
        file = EngineFile(compiler.file.graph, Metadata(precision=engine.precision))
        target = replace(compiler.target, threads=engine.threads, timing_cache=None)
        return cls(file, target, dict(compiler.tactics), current_isa().name)


@dataclass(frozen=True)
class PackedJob:
    """A job, as a worker gets it."""

    work: bytes
    parts: dict[str, Any]
    """Ray's references to the graphs and engine specs that `work` names."""
    trial: Any


def pack(work: Any, send: Callable[[Engine | Graph], str]) -> bytes:
    class Packer(pickle.Pickler):
        def persistent_id(self, each: Any) -> str | None:
            return send(each) if isinstance(each, Engine | Graph) else None

    packed = io.BytesIO()
    Packer(packed).dump(work)
    return packed.getvalue()


def unpack(work: bytes, parts: dict[str, Engine | Graph]) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, name: str) -> Engine | Graph:
            return parts[name]

    return Unpacker(io.BytesIO(work)).load()


def digest_of_arrays(result: Any) -> bytes:
    """Of every array inside `result`, however deep."""
    digest = hashlib.sha256()

    class Walker(pickle.Pickler):
        def persistent_id(self, each: Any) -> str | None:
            if not isinstance(each, np.ndarray) or each.dtype.hasobject:
                return None
            digest.update(repr(each.shape).encode() + each.tobytes())
            return "array"

    Walker(io.BytesIO()).dump(result)
    return digest.digest()
