"""Runs work in fresh processes, so that one job's threads, memory and crashes do not reach another."""

import multiprocessing
import os
import queue
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from unittest import mock


class Side:
    """A lasting process that imports one module and not the script, so that it holds only its own side's libraries."""

    def __init__(self, module, first_paths=()):
        # A spawned process takes its parent's search path, and imports its parent's main module if that has a name.
        with (
            mock.patch.object(sys, "path", [*first_paths, *sys.path]),
            mock.patch.object(sys.modules["__main__"], "__spec__", module.__spec__),
        ):
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self.ask(os.getpid)

    def ask(self, function, *arguments):
        return self._pool.submit(function, *arguments).result()

    def close(self):
        self._pool.shutdown()


def in_fresh_process(job, cpus=None):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run_pinned, job, cpus).result()


def run_jobs(jobs, cpu_sets):
    """Run the named jobs, one at a time on each set of CPUs, and yield their results in order: None for a failure."""
    free = queue.SimpleQueue()
    for cpus in cpu_sets:
        free.put(cpus)

    def run(name):
        cpus = free.get()
        try:
            return in_fresh_process(jobs[name], cpus)
        except Exception as error:
            detail = "".join(traceback.format_exception(error.__cause__ or error)).splitlines()[-12:]
            print(f"FAILED {name}", *(f"  {line[:300]}" for line in detail), sep="\n", flush=True)
            return None
        finally:
            free.put(cpus)

    with ThreadPoolExecutor(len(cpu_sets)) as pool:
        yield from pool.map(run, jobs)


def disjoint_cpus(threads, most):
    """Up to `most` sets of `threads` CPUs that share no physical core; or one set of all CPUs, if there are too few."""
    if not hasattr(os, "sched_getaffinity"):
        return [None]
    cores = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else cpu, cpu)
    cpus = list(cores.values())[::-1]  # The first CPU takes most interrupts.
    return [cpus[start : start + threads] for start in range(0, len(cpus) - threads + 1, threads)][:most] or [None]


def _run_pinned(job, cpus):
    if cpus:
        os.sched_setaffinity(0, cpus)
    return job()
