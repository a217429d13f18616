"""What each side of `benchmarks.regression` does in its own process. It uses only the public API of any release."""

import os
import threading
import time
from pathlib import Path

import halfstep

TURN_SECONDS, SETTLE_SECONDS = 0.05, 0.01
QUEUED_CALLS = 10
"""On a GPU, calls are queued back to back, and it is waited for after this many."""
_loaded = {}


def check_source(source):
    if not Path(halfstep.__file__).is_relative_to(source):
        raise SystemExit(f"{source} holds no halfstep package.")


def build(model, path, settings):
    halfstep.build(model, path, no_check=True, **settings)


def load(path, feed, device, threads, cpus):
    """The outputs. Both sides are pinned to the same `cpus`, as cores differ in speed."""
    engine = halfstep.load(path, device=device, threads=threads)
    outputs = engine.run(feed)
    _loaded.update(run=engine.run, feed=feed, calls=1, wait=lambda: None)
    if device == "cuda":
        import torch

        feed = {name: torch.from_numpy(array).cuda() for name, array in feed.items()}
        _loaded.update(feed=feed, calls=QUEUED_CALLS, wait=torch.cuda.synchronize)
    for thread in threading.enumerate() if cpus else ():
        os.sched_setaffinity(thread.native_id, cpus)
    turn()
    return outputs


def turn():
    """Each call's seconds, but for the first, which warms the caches. The other side's threads first go to sleep."""
    time.sleep(SETTLE_SECONDS)
    run, feed, calls, wait = (_loaded[key] for key in ("run", "feed", "calls", "wait"))
    seconds = []
    while len(seconds) < 2 or calls * sum(seconds) < TURN_SECONDS:
        started = time.perf_counter()
        for _ in range(calls):
            run(feed)
        wait()
        seconds.append((time.perf_counter() - started) / calls)
    return seconds[1:]
