"""What can crash or hang a runtime with native threads and generated code. Most run in a process of their own."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

from halfstep.backends.cpu.runtime import thread_pool
from tests.engines import engine_of
from tests.models import Net

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import halfstep

engine = halfstep.load(sys.argv[1], threads=2)
feed = {"x": np.ones((300, 256), np.float32)}
expected = engine.run(feed)["y"]

def check():
    assert np.array_equal(engine.run(feed)["y"], expected)
"""


def chain(length):
    net = Net()
    x, w = net.input("x", ["rows", 256]), net.weight(256, 256)
    for _ in range(length):
        x = net.Tanh(net.MatMul(x, w))
    return net.model(net.Identity(x, outputs=["y"]))


@pytest.fixture(scope="module")
def model():
    return chain(2)


@pytest.fixture
def run_script(model, tmp_path):
    def run(script="check()", model=model, before="", **environment):
        onnx.save(model, tmp_path / "model.onnx")
        source = before + PRELUDE + textwrap.dedent(script) + "\nprint(expected.sum())"
        command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", source, tmp_path / "model.onnx"]
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run


def test_a_process_exits_while_its_workers_are_busy(run_script):
    run_script("""
        def forever():
            while True:
                check()

        threading.Thread(target=forever, daemon=True).start()
        time.sleep(0.1)
    """)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_child_runs_old_and_new_shapes_whatever_the_parent_was_doing(run_script):
    run_script("""
        def new_shapes():
            for rows in range(1, 100):
                engine.run({"x": feed["x"][:rows]})

        busy = threading.Thread(target=new_shapes)
        busy.start()
        for _ in range(4):
            if (child := os.fork()) == 0:
                check()
                os._exit(0 if np.array_equal(engine.run({"x": feed["x"][:200]})["y"], expected[:200]) else 1)
            assert os.waitpid(child, 0)[1] == 0
        busy.join()
        check()
    """)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="there are no timers")
def test_an_interrupt_stops_a_long_run_midway_and_spoils_nothing(run_script):
    script = """
        large = {"x": np.ones((20000, 256), np.float32)}
        out = {"y": np.full((20000, 256), 7, np.float32)}
        from halfstep.runtime.engine import compiler_of
        compiler_of(engine).prepare(large)
        signal.signal(signal.SIGVTALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
        try:
            engine.run(large, out=out)
        except KeyboardInterrupt:
            pass
        assert (out["y"] == 7).all()
        check()
    """
    run_script(script, chain(300))


def test_damaged_cached_code_is_compiled_again(run_script, tmp_path):
    cache = tmp_path / "cache"
    first = run_script(HALFSTEP_CACHE=str(cache))
    objects = sorted(cache.rglob("*.o"))
    assert len(objects) >= 3
    for index, path in enumerate(objects):
        code = path.read_bytes()
        path.write_bytes([code[: len(code) // 2], b"", code[:100] + bytes(50) + code[150:][::-1]][index % 3])

    assert run_script(HALFSTEP_CACHE=str(cache)) == first


def test_a_cache_filled_ahead_serves_another_user_read_only_at_another_path(run_script, tmp_path):
    first = run_script(HALFSTEP_CACHE=str(tmp_path / "cache"), PYTHONHASHSEED="1")
    as_another_user = """
import os
from halfstep.backends.cpu.codegen import jit

def read_as_nobody(path, read=jit.read_entry):
    if os.getuid() == 0:  # Only for this, as the installation may be private.
        os.seteuid(65534)
    try:
        return read(path)
    finally:
        os.seteuid(os.getuid())

jit.read_entry, jit._compiler = read_as_nobody, None
"""
    with tempfile.TemporaryDirectory() as image:
        Path(image).chmod(0o755)
        shipped = shutil.copytree(tmp_path / "cache", Path(image, "shipped"))
        for path in [shipped, *shipped.rglob("*")]:
            path.chmod(0o555)
        assert run_script(before=as_another_user, HALFSTEP_CACHE=str(shipped), PYTHONHASHSEED="2") == first


def test_a_cache_that_cannot_be_written_only_costs_time(run_script, tmp_path):
    (tmp_path / "file").touch()
    run_script("halfstep.build(sys.argv[1], threads=1)", HALFSTEP_CACHE=str(tmp_path / "file" / "cache"))


def test_threads_that_share_an_engine_get_the_answers_of_one(model):
    feeds = [{"x": np.random.default_rng(rows).standard_normal((rows, 256), np.float32)} for rows in (1, 40, 70, 200)]
    expected = [engine_of(model).run(feed)["y"] for feed in feeds]
    engine = engine_of(model, threads=2)

    def is_right(call):
        return np.array_equal(engine.run(feeds[call % 4])["y"], expected[call % 4])

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(is_right, range(800)))


def test_engines_may_be_dropped_while_others_run(model):
    feed = {"x": np.ones((100, 256), np.float32)}
    expected = engine_of(model).run(feed)["y"]

    def is_right(call):
        results = engine_of(model, threads=2).run(feed)
        gc.collect(0)
        return np.array_equal(results["y"], expected)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(is_right, range(40)))


def test_idle_workers_fall_asleep_and_wake_for_the_next_call(model):
    engine, feed = engine_of(model, threads=3), {"x": np.ones((300, 256), np.float32)}
    results = []
    for _ in range(2):
        results.append(engine.run(feed)["y"])
        team, deadline = thread_pool._idle[3][-1], time.monotonic() + 60
        while len(team._sleepers) < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
        assert len(team._sleepers) == 2
    assert np.array_equal(*results)
