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
from halfstep.cluster.parcels import Blueprint, Order, UnfitError, digest_of_arrays, unpack
from halfstep.ir.graph import Graph
from halfstep.runtime.compiler import Compiler
from halfstep.runtime.engine import Engine


class Answer(NamedTuple):
    results: list[bytes]
    seconds: float
    trial: bytes
    """The digest of this worker's result on the job's trial."""


@dataclass
class _Desk:
    """The latest job, which the next task is likely to belong to."""

    name: str = ""
    work: Callable[[Any], Any] | None = None
    trial: bytes = b""
    parts: dict[str, Engine | Graph] = field(default_factory=dict)


_desk = _Desk()


def answer(order: Any, arguments: list[bytes]) -> Answer | str:
    """`order` is Ray's reference to it. A text says why this worker cannot do the job."""
    if _desk.name != order.hex():
        try:
            _take_up(ray.get(order))
        except UnfitError as error:
            return str(error)
        _desk.name = order.hex()
    assert _desk.work
    start = time.perf_counter()
    results = [pickle.dumps(_desk.work(pickle.loads(argument))) for argument in arguments]
    return Answer(results, time.perf_counter() - start, _desk.trial)


def _take_up(order: Order) -> None:
    # Ray gave this task one core. The work is still cut up for the driver's threads, so that it rounds as there.
    thread_pool.work_alone()
    _desk.name, _desk.work = "", None
    _desk.parts = {name: part for name, part in _desk.parts.items() if name in order.parts}
    for name in order.parts.keys() - _desk.parts.keys():
        part = ray.get(order.parts[name])
        _desk.parts[name] = _replica(part) if isinstance(part, Blueprint) else part
    _desk.work = work = unpack(order.work, _desk.parts)
    _desk.trial = digest_of_arrays(work(order.trial))


def _replica(blueprint: Blueprint) -> Engine:
    os.environ["HALFSTEP_ISA"] = blueprint.isa
    if current_isa().name != blueprint.isa:
        raise UnfitError(f"its processor lacks {blueprint.isa}")
    compiler = Compiler(blueprint.file, blueprint.target)
    metadata = replace(blueprint.file.metadata, tactics={compiler.backend.target: blueprint.tactics})
    compiler.file = replace(blueprint.file, metadata=metadata)
    return Engine(compiler, None)
