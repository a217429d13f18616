"""The driver's side of a job.

Whatever a worker does not deliver, for any reason, the driver does itself. So results never depend on the cluster, and
an error in the work is raised just as it is without one.
"""

import logging
import pickle
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import ray

from halfstep.cluster.release import release
from halfstep.cluster.worker import (
    Answer,
    EngineSpec,
    PackedJob,
    UnfitError,
    Work,
    check_plugins_travel,
    digest_of_arrays,
    pack,
    send_plugins_as_code,
)
from halfstep.deadline import check_time
from halfstep.errors import DeviceError
from halfstep.ir.graph import Graph
from halfstep.jobs import Job
from halfstep.progress import printable
from halfstep.runtime.engine import Engine

_TASK_S = 0.1
_TASK_BYTES = 8 << 20
_MOST_PER_TASK = 64
_TASKS_PER_CORE = 2
_BYTES_IN_FLIGHT = 512 << 20
_GLANCE_S = 0.25
_GREETING_S = 10.0
_PATIENCE_S = 20.0
"""For a worker to start and compile. A task also gets several times what it should take."""

_log = logging.getLogger("halfstep")
_Reply = tuple[str, str | None, Answer | str | None]
"""The node, its release, and an answer: or why it is unfit, or None if the arguments are at fault."""


class _Node(NamedTuple):
    name: str
    cores: float


@dataclass
class _Task:
    items: list[object]
    nbytes: int
    reply: ray.ObjectRef | None
    """None if no worker was asked."""


class Cluster:
    """What lasts from one job to the next."""

    def __init__(self) -> None:
        self.remote = ray.remote(num_cpus=1, max_retries=2)(_entry_point())
        self.is_slow = False
        """Once a task has been late, none is waited for until one is on time."""
        self._sent: weakref.WeakKeyDictionary[Engine | Graph, ray.ObjectRef] = weakref.WeakKeyDictionary()
        self._said: set[str] = set()
        self._names: dict[str, str] = {}
        send_plugins_as_code()
        self._greet()

    def run(self, job: Job, items: Iterable[object]) -> Iterator[tuple[object, object]]:
        items = iter(items)
        for first in items:
            try:
                running = _RunningJob(self, job, first)
            except UnfitError as error:
                self.warn(f"{job.name} stays in this process, because {error}.")
                yield from job.run_here(chain([first], items))
            else:
                yield from running.results(chain([first], items))

    def nodes(self) -> dict[str, _Node]:
        found = {
            each["NodeID"]: _Node(f"{each['NodeManagerHostname']} ({each['NodeID'][:8]})", each["Resources"]["CPU"])
            for each in ray.nodes()
            if each["Alive"] and each["Resources"].get("CPU", 0) >= 1
        }
        self._names |= {key: node.name for key, node in found.items()}
        return found

    def name_of(self, node: str) -> str:
        return self._names.get(node, node[:8])

    def put(self, work: Work, trial: object) -> ray.ObjectRef:
        parts = {}

        def send(part: Engine | Graph) -> str:
            if part not in self._sent:
                if isinstance(part, Graph):
                    check_plugins_travel(part)
                self._sent[part] = ray.put(EngineSpec.of(part) if isinstance(part, Engine) else part)
            parts[self._sent[part].hex()] = self._sent[part]
            return self._sent[part].hex()

        return ray.put(PackedJob(pack(work, send), parts, trial))

    def check_release(self, node: str, theirs: str | None) -> None:
        if theirs != release():
            has = f"has Halfstep {theirs}" if theirs else "cannot import Halfstep"
            raise DeviceError(
                f"The Ray node {self.name_of(node)} {printable(has)}, and this machine has {release()}. "
                "Install the same one on every node."
            )

    def warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            _log.warning("Ray: %s The results are the same.", printable(message))

    def _greet(self) -> None:
        """So that a wrong installation is found before any long work. Every task checks again, for late nodes."""
        replies = [
            self.remote.options(num_cpus=0, label_selector={"ray.io/node-id": node}).remote(release(), [], [])
            for node in self.nodes()
        ]
        ready, late = ray.wait(replies, num_returns=len(replies), timeout=_GREETING_S) if replies else ([], [])
        _cancel(late)
        for reply in ready:
            with suppress(ray.exceptions.RayError):
                self.check_release(*ray.get(reply)[:2])


class _RunningJob:
    """One job on the cluster."""

    def __init__(self, cluster: Cluster, job: Job, first: object) -> None:
        self._cluster, self._job, self._trial = cluster, job, job.trial(first)
        self._packed = cluster.put(job.work, self._trial)
        self._expected = b""
        self._unfit: set[str] = set()
        self._tasks: deque[_Task] = deque()
        self._item_seconds = 0.0
        self._items_per_task = 1
        self._count_cores()

    def results(self, items: Iterator[object]) -> Iterator[tuple[object, object]]:
        try:
            self._send_ahead(items)
            start = time.perf_counter()
            self._expected = digest_of_arrays(self._job.work(self._trial))
            self._item_seconds = time.perf_counter() - start
            while self._tasks:
                task = self._tasks[0]
                if answer := self._collect(task):
                    yield from zip(task.items, map(pickle.loads, answer.results), strict=True)
                else:
                    yield from self._job.run_here(task.items)
                self._tasks.popleft()
                self._send_ahead(items)
        finally:
            _cancel(task.reply for task in self._tasks if task.reply)

    def _count_cores(self) -> None:
        self._counted_at = time.monotonic()
        self._cores = int(sum(node.cores for key, node in self._cluster.nodes().items() if key not in self._unfit))

    def _send_ahead(self, items: Iterator[object]) -> None:
        if time.monotonic() > self._counted_at + 1:
            self._count_cores()
        most = _TASKS_PER_CORE * max(self._cores, 1)
        while len(self._tasks) < most and sum(task.nbytes for task in self._tasks) < _BYTES_IN_FLIGHT:
            if not (task := self._send(items)):
                return
            self._tasks.append(task)

    def _send(self, items: Iterator[object]) -> _Task | None:
        task, arguments = _Task([], 0, None), []
        for item in items:
            task.items.append(item)
            if self._unfit and not self._cores:
                return task
            arguments.append(pickle.dumps(self._job.argument(item)))
            task.nbytes += len(arguments[-1])
            if len(arguments) >= self._items_per_task or task.nbytes > _TASK_BYTES:
                break
        if not arguments:
            return None
        elsewhere = {"ray.io/node-id": f"!in({','.join(sorted(self._unfit))})"}
        remote = self._cluster.remote.options(label_selector=elsewhere) if self._unfit else self._cluster.remote
        task.reply = remote.remote(release(), [self._packed], arguments)
        return task

    def _collect(self, task: _Task) -> Answer | None:
        if not (reply := task.reply and self._wait(task.reply, len(task.items))):
            return None
        node, theirs, answer = reply
        self._cluster.check_release(node, theirs)
        if isinstance(answer, Answer) and answer.trial == self._expected:
            self._pace(answer, task)
            return answer
        if answer is not None:
            reason = answer if isinstance(answer, str) else "it rounds differently from this machine"
            self._cluster.warn(f"{self._job.name} leaves out the node {self._cluster.name_of(node)}, because {reason}.")
            self._unfit.add(node)
            self._count_cores()
        return None

    def _wait(self, reply: ray.ObjectRef, item_count: int) -> _Reply | None:
        cluster = self._cluster
        is_awaited = self._cores and not cluster.is_slow
        patience = _PATIENCE_S + 16 * self._item_seconds * item_count if is_awaited else 0
        if _arrives(reply, patience):
            cluster.is_slow = False
            with suppress(ray.exceptions.RayError):
                return ray.get(reply, timeout=_PATIENCE_S)
        _cancel([reply])
        if self._cores or not self._unfit:
            cluster.is_slow = True
            cluster.warn("Workers are busy, slow or gone, so this process does their work meanwhile.")
        return None

    def _pace(self, answer: Answer, task: _Task) -> None:
        """A task should be long beside what it costs to send, and small in both directions."""
        count, nbytes = len(task.items), max(task.nbytes, sum(map(len, answer.results)))
        self._item_seconds = answer.seconds / count
        fitting = min(_TASK_S / max(self._item_seconds, 1e-9), _TASK_BYTES * count / nbytes, _MOST_PER_TASK)
        self._items_per_task = max(int(fitting), 1)


def _arrives(reply: ray.ObjectRef, patience: float) -> bool:
    end = time.monotonic() + patience
    while not ray.wait([reply], timeout=min(patience, _GLANCE_S))[0]:
        check_time()
        if time.monotonic() > end:
            return False
    return True


def _cancel(replies: Iterable[ray.ObjectRef]) -> None:
    """By force, as a task that ran on would disturb what is timed next."""
    for reply in replies:
        if ray.is_initialized():
            ray.cancel(reply, force=True)


def _entry_point() -> Callable[..., _Reply]:
    """Ray sends a nested function as code, so it runs even where Halfstep is absent or different."""

    # Annotations are sent too, so `_Reply`, which needs Halfstep, is quoted.
    def halfstep_task(wanted: str, jobs: list[ray.ObjectRef], arguments: list[bytes]) -> "_Reply":
        node = ray.get_runtime_context().get_node_id()
        try:
            import halfstep
        except Exception:
            return node, None, None
        try:
            from halfstep.cluster.release import release
        except Exception:
            return node, getattr(halfstep, "__version__", None), None
        if release() != wanted or not jobs:
            return node, release(), None
        try:
            from halfstep.cluster.worker import answer

            return node, wanted, answer(jobs[0], arguments)
        except halfstep.DataError:
            return node, wanted, None
        except Exception as error:
            return node, wanted, f"it failed with {type(error).__name__}: {error}"

    return halfstep_task
