"""What travels to a worker, and its side of a job. It reads no file of the driver's, but for an operator library.

Engines travel apart from the jobs that use them, so that each is sent and packed once.
"""

import hashlib
import io
import os
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import ray
import ray.cloudpickle

from halfstep.backends.cpu.isa import current_isa
from halfstep.backends.cpu.runtime import thread_pool
from halfstep.ir.graph import Graph
from halfstep.ops.plugins.plugin import Plugin
from halfstep.runtime.compiler import Compiler
from halfstep.runtime.engine import Engine, compiler_of
from halfstep.runtime.file import EngineFile, Metadata
from halfstep.runtime.target import Target

Work = Callable[[object], object]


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
        check_plugins_travel(compiler.file.graph)
        file = EngineFile(compiler.file.graph, Metadata(precision=engine.precision))
        target = replace(compiler.target, threads=engine.threads, timing_cache=None)
        return cls(file, target, dict(compiler.tactics), current_isa().name)


@dataclass(frozen=True)
class PackedJob:
    """A job, as a worker gets it."""

    work: bytes
    parts: dict[str, ray.ObjectRef]
    """The graphs and engine specs that `work` names."""
    trial: object


def send_plugins_as_code() -> None:
    """A worker need not be able to import the file or script that defines one."""
    ray.util.register_serializer(Plugin, serializer=lambda each: each.parts, deserializer=lambda parts: Plugin(*parts))


def check_plugins_travel(graph: Graph) -> None:
    for plugins in {node.plugins for node in graph.nodes if node.plugins}:
        if plugins.arrays:
            raise UnfitError("its plugins run on this machine's GPU")
        try:
            ray.cloudpickle.dumps(plugins)
        except Exception as error:
            raise UnfitError(f"its plugins cannot be pickled ({error})") from error


def pack(work: Work, send: Callable[[Engine | Graph], str]) -> bytes:
    class Packer(pickle.Pickler):
        def persistent_id(self, each: object) -> str | None:
            return send(each) if isinstance(each, Engine | Graph) else None

        def reducer_override(self, each: object) -> Any:
            return (pickle.loads, (ray.cloudpickle.dumps(each),)) if isinstance(each, Plugin) else NotImplemented

    packed = io.BytesIO()
    Packer(packed).dump(work)
    return packed.getvalue()


def _unpack(work: bytes, parts: dict[str, Engine | Graph]) -> Work:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, name: str) -> Engine | Graph:
            return parts[name]

    return Unpacker(io.BytesIO(work)).load()


def digest_of_arrays(result: object) -> bytes:
    """Of every array inside `result`, however deep."""
    digest = hashlib.sha256()

    class Walker(pickle.Pickler):
        def persistent_id(self, each: object) -> str | None:
            if not isinstance(each, np.ndarray) or each.dtype.hasobject:
                return None
            digest.update(repr(each.shape).encode() + each.tobytes())
            return "array"

    Walker(io.BytesIO()).dump(result)
    return digest.digest()


class Answer(NamedTuple):
    results: list[bytes]
    seconds: float
    trial: bytes
    """The digest of this worker's result on the job's trial."""


@dataclass
class _LoadedJob:
    """The latest job, which the next task is likely to belong to."""

    name: str = ""
    work: Work | None = None
    trial: bytes = b""
    parts: dict[str, Engine | Graph] = field(default_factory=dict)


_loaded = _LoadedJob()


def answer(job: ray.ObjectRef, arguments: list[bytes]) -> Answer | str:
    """`job` is Ray's reference to a `PackedJob`. A text says why this worker cannot do the job."""
    if _loaded.name != job.hex():
        try:
            _load(ray.get(job))
        except UnfitError as error:
            return str(error)
        _loaded.name = job.hex()
    assert _loaded.work
    start = time.perf_counter()
    results = [pickle.dumps(_loaded.work(pickle.loads(argument))) for argument in arguments]
    return Answer(results, time.perf_counter() - start, _loaded.trial)


def _load(job: PackedJob) -> None:
    # Ray gave this task one core. The work is still cut up for the driver's threads, so that it rounds as there.
    thread_pool.work_alone()
    _loaded.name, _loaded.work = "", None
    _loaded.parts = {name: part for name, part in _loaded.parts.items() if name in job.parts}
    for name in job.parts.keys() - _loaded.parts.keys():
        part = ray.get(job.parts[name])
        _loaded.parts[name] = _replica(part) if isinstance(part, EngineSpec) else part
    _loaded.work = work = _unpack(job.work, _loaded.parts)
    _loaded.trial = digest_of_arrays(work(job.trial))


def _replica(spec: EngineSpec) -> Engine:
    os.environ["HALFSTEP_ISA"] = spec.isa
    if current_isa().name != spec.isa:
        raise UnfitError(f"its processor lacks {spec.isa}")
    compiler = Compiler(spec.file, spec.target)
    metadata = replace(spec.file.metadata, tactics={compiler.backend.target: spec.tactics})
    compiler.file = replace(spec.file, metadata=metadata)
    return Engine(compiler, None)
