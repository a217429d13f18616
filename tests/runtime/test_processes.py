"""Engines and caches shared between processes, some of which are forked, killed or short of disk."""

import gc
import json
import multiprocessing
import os
import pickle
import pwd
import resource
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import halfstep
from halfstep import cache, files
from halfstep.backends.cuda.backend import CudaBackend
from halfstep.ir.graph import Graph
from halfstep.runtime import file as engine_file
from halfstep.runtime.engine import compiler_of
from halfstep.runtime.file import EngineFile, read_engine_file, write_engine_file
from halfstep.runtime.timing_cache import TimingCache
from halfstep.timer import collector_paused
from tests.commands import classifier, samples
from tests.engines import engine_of
from tests.models import Net

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def forked(work, *arguments):
    child = multiprocessing.get_context("fork").Process(target=work, args=arguments, daemon=True)
    child.start()
    return child


def status_of(child):
    child.join(120)
    child.kill()
    return child.exitcode


def version(number):
    net = Net()
    return EngineFile(net.graph(net.Add(net.input("x", [20_000]), np.full(20_000, number, np.float32))))


def version_at(path):
    (weights,) = read_engine_file(path).graph.constants.values()
    return weights[0]


@pytest.fixture(params=["inside", "external"])
def files_per_engine(request, monkeypatch):
    if request.param == "external":
        monkeypatch.setattr(engine_file, "_MAX_MESSAGE_BYTES", 1000)
    return 1 + (request.param == "external")


def test_a_spawned_process_takes_a_pickled_engine():
    feed = {"x": samples(8)["x"]}
    engine = halfstep.build(classifier(), precision="int8", calib=feed, threads=2)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert np.array_equal(pool.apply(engine.run, [feed])["scores"], engine.run(feed)["scores"])
    copy = pickle.loads(pickle.dumps(engine))
    assert (copy.precision, copy.threads, copy.findings) == ("int8", 2, engine.findings)


def test_a_forked_child_runs_and_drops_an_engine_with_a_segment():
    net = Net()
    x = net.MatMul(net.input("x", ["rows", 256]), net.weight(256, 256))
    engines = [engine_of(net.model(net.Det(net.Reshape(x, [-1, 4, 4]), outputs=["y"])), threads=2)]
    feed = net.feed(rows=500)
    expected = engines[0].run(feed)["y"]

    def child():
        assert np.array_equal(engines[0].run(feed)["y"], expected)
        engines.clear()
        gc.collect()

    assert status_of(forked(child)) == 0


def test_a_fork_amid_another_threads_compiling_leaves_nothing_locked_or_paused():
    inside, done = threading.Event(), threading.Event()
    engine = engine_of(classifier())

    class SlowNodes:
        def __iter__(self):
            inside.set()
            done.wait()
            return iter(())

    def compile_slowly():
        with compiler_of(engine)._toolchain.lock, collector_paused():
            assert Graph(SlowNodes(), (), (), {}, {}).producers == {}

    def child():
        assert gc.isenabled() and Graph((), (), (), {}, {}).producers == {}
        engine.run({"x": np.zeros((7, 3, 8, 8), np.float32)})

    (thread := threading.Thread(target=compile_slowly)).start()
    inside.wait()
    process = forked(child)
    done.set()
    thread.join()
    assert status_of(process) == 0 and gc.isenabled()


def test_a_gpu_engine_says_that_it_cannot_be_forked():
    engine = engine_of(classifier())
    compiler_of(engine).backend.fork_refusal = CudaBackend.fork_refusal

    def child():
        with pytest.raises(halfstep.DeviceError, match="spawn"):
            engine.run({"x": np.zeros((1, 3, 8, 8), np.float32)})

    assert status_of(forked(child)) == 0


def test_kills_at_every_step_of_a_save_leave_a_whole_engine_and_no_growing_litter(tmp_path, files_per_engine):
    path = tmp_path / "e.onnx"
    write_engine_file(version(0), path)

    def save(file, syncs):
        countdown = iter(range(syncs, -1, -1))
        os.fsync = lambda _: next(countdown) or os.kill(os.getpid(), signal.SIGKILL)
        write_engine_file(file, path)

    present = 0
    for number, syncs in enumerate(sorted([*range(2 * files_per_engine)] * 4), start=1):
        assert status_of(forked(save, version(number), syncs)) == -signal.SIGKILL
        found = version_at(path)
        assert found in (present, number)
        assert len(list(tmp_path.iterdir())) <= 2 * files_per_engine + 1
        present = found
    write_engine_file(version(99), path)
    assert version_at(path) == 99 and len(list(tmp_path.iterdir())) == files_per_engine


def test_writers_and_a_reader_of_one_engine_never_meet_half_of_one(tmp_path, files_per_engine):
    path, versions = tmp_path / "e.onnx", [version(number) for number in range(4)]
    write_engine_file(versions[0], path)
    writers = [forked(lambda own: [write_engine_file(each, path) for each in own * 8], versions[k::2]) for k in (0, 1)]
    while any(writer.is_alive() for writer in writers):
        assert version_at(path) in range(4)
    assert [status_of(writer) for writer in writers] == [0, 0]
    assert version_at(path) in (2, 3) and len(list(tmp_path.iterdir())) == files_per_engine


def test_a_write_in_progress_is_not_taken_for_litter_and_keeps_the_files_mode(tmp_path):
    (path := tmp_path / "out").touch(0o600)
    with files.atomic_write(path) as file:
        file.write(b"whole")
        files.remove_abandoned(tmp_path)
    assert path.read_bytes() == b"whole" and path.stat().st_mode & 0o777 == 0o600


def test_processes_lose_none_of_each_others_timings(tmp_path):
    def add(name):
        for number in range(10):
            TimingCache(tmp_path / "t.json", "cpu").add({f"{name}{number}": "tactic"})

    assert [status_of(each) for each in [forked(add, name) for name in "abcd"]] == [0] * 4
    assert len(json.loads((tmp_path / "t.json").read_text())["targets"]["cpu"]) == 40


def test_a_full_disk_spares_the_old_engine_and_only_slows_the_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path / "cache"))
    write_engine_file(version(1), path := tmp_path / "e.onnx")

    def child():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))
        engine = halfstep.build(classifier(), threads=1)
        cache.write_entry(tmp_path / "cache" / "entry", bytes(100))
        with pytest.raises(halfstep.OutputError, match="Cannot write"):
            engine.save(path)
        with pytest.raises(halfstep.DataError, match="TMPDIR"):
            halfstep.build(classifier(), precision="int8", calib=iter([samples(2)]))

    assert status_of(forked(child)) == 0
    assert version_at(path) == 1 and [each for each in tmp_path.rglob("*") if each.is_file()] == [path]


def test_pipes_and_folders_in_the_cache_are_damage_like_any_other(tmp_path, monkeypatch):
    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path))
    os.mkfifo(tmp_path / "timing.json")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "folder").mkdir()

    def child():
        TimingCache(None, "cpu").add({"layer": "tactic"})
        for name in ("pipe", "folder"):
            assert cache.read_entry(tmp_path / name) is None
            cache.write_entry(tmp_path / name, b"code")

    assert status_of(forked(child)) == 0
    assert cache.read_entry(tmp_path / "pipe") == b"code" and TimingCache(None, "cpu").choices == {"layer": "tactic"}
    assert cache.read_entry((tmp_path / "pipe").rename(tmp_path / "other")) is None


def test_a_crowded_cache_drops_its_oldest_entries_and_killed_writers_files(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_ENTRIES", 6)
    (tmp_path / ".a.0123abcd.halfstep-partial").touch()
    for age in range(8):
        (tmp_path / str(age)).touch()
        os.utime(tmp_path / str(age), (0, 100 - age))
    cache.write_entry(tmp_path / "new", b"")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["0", "1", "2", "new"]


def test_with_no_home_nothing_is_kept_in_the_working_folder(tmp_path, monkeypatch):
    for name in ("HALFSTEP_CACHE", "HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", lambda number: {}[number])
    monkeypatch.chdir(tmp_path)
    assert halfstep.build(classifier(), threads=1).run({"x": samples(1)["x"]})["scores"].shape == (1, 10)
    assert not list(tmp_path.iterdir()) and Path(os.devnull).is_char_device()
