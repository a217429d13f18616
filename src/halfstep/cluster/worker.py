"""A worker's side of a job. It reads no file of the driver's, and runs none of the user's code."""

import os
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import ray

from halfstep.backends.cpu.isa import current_isa
from halfstep.backends.cpu.runtime import thread_pool
from halfstep.cluster.serialization import EngineSpec, PackedJob, UnfitError, digest_of_arrays, unpack
from halfstep.ir.graph import Graph
from halfstep.runtime.compiler import Compiler
from halfstep.runtime.engine import Engine


class Answer(NamedTuple):
    results: list[bytes]
    seconds: float
    trial: bytes
    """The digest of this worker's result on the job's trial."""


@dataclass
class _LoadedJob:
    """The latest job, which the next task is likely to belong to."""

    name: str = ""
    work: Callable[[Any], Any] | None = None
    trial: bytes = b""
    parts: dict[str, Engine | Graph] = field(default_factory=dict)


_loaded = _LoadedJob()


def answer(job: Any, arguments: list[bytes]) -> Answer | str:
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
    _loaded.work = work = unpack(job.work, _loaded.parts)
    _loaded.trial = digest_of_arrays(work(job.trial))


def _replica(spec: EngineSpec) -> Engine:
    os.environ["HALFSTEP_ISA"] = spec.isa
    if current_isa().name != spec.isa:
        raise UnfitError(f"its processor lacks {spec.isa}")
    compiler = Compiler(spec.file, spec.target)
    metadata = replace(spec.file.metadata, tactics={compiler.backend.target: spec.tactics})
    compiler.file = replace(spec.file, metadata=metadata)
    return Engine(compiler, None)
