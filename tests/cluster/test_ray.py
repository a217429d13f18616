"""On a cluster of two nodes on this machine, which listens on loopback alone."""

import os
import secrets
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import halfstep
from halfstep.arguments.declaration import on_ray
from halfstep.cluster.connection import kept_to_this_machine
from halfstep.jobs import Job
from halfstep.runtime.introspect import file_of
from tests import plugins
from tests.cluster.work import square
from tests.commands import call, classifier, pretend_speeds, samples

ray = pytest.importorskip("ray")

from ray.cluster_utils import Cluster  # noqa: E402

from halfstep.cluster import dispatch, worker  # noqa: E402

ROOT = Path(__file__).parents[2]
TASK = """
import numpy as np

class Rows:
    def preprocess(self, path):
        return np.loadtxt(path, np.float32).reshape(1, 3, 8, 8)

    def decode(self, outputs, context):
        return outputs["scores"][::-1]
"""


def add_node(cluster, path=ROOT, **environment):
    environment["PYTHONPATH"] = os.pathsep.join([str(path), os.environ.get("PYTHONPATH", "")])
    with kept_to_this_machine():
        return cluster.add_node(num_cpus=1, include_dashboard=False, env_vars=environment)


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(16))
        patch.setattr("ray._private.utils.write_ray_address", lambda *_: None)  # Or `auto` would find this cluster.
        cluster = Cluster()
        try:
            add_node(cluster)
            yield cluster
        finally:
            with kept_to_this_machine():
                cluster.shutdown()


@pytest.fixture
def second_node(cluster):
    """Adds a node for the length of a test."""
    yield lambda *path, **environment: add_node(cluster, *path, **environment)
    for node in list(cluster.worker_nodes):
        cluster.remove_node(node)


@pytest.fixture
def answers(monkeypatch):
    """The name of the job of each task that a worker did."""
    monkeypatch.setattr(dispatch, "_PATIENCE_S", 120)
    names, pace = [], dispatch._RunningJob._pace
    monkeypatch.setattr(
        dispatch._RunningJob, "_pace", lambda self, *rest: (names.append(self._job.name), pace(self, *rest))
    )
    return names


def test_odd_nodes_are_left_out_or_named_and_reading_ahead_is_bounded(
    cluster, second_node, answers, caplog, tmp_path, capsys, monkeypatch
):
    read = []

    @on_ray(cluster.address)
    def squares(numbers):
        job = Job("Squaring", square, argument=lambda item: item, trial=lambda item: item)
        for done, (number, result) in enumerate(job.results(read.append(each) or each for each in numbers)):
            assert result == number**2 and len(read) - done <= 4 * dispatch._MOST_PER_TASK
        return done + 1

    second_node(ROUNDING="1e-9")
    with pytest.raises(halfstep.DataError, match="-1 is negative"):
        squares([*range(1500), -1, 5])
    assert answers and "because it rounds differently" in caplog.text

    (tmp_path / "halfstep").mkdir()
    (tmp_path / "halfstep" / "__init__.py").write_text("__version__ = '0.0.7'")
    second_node(tmp_path)
    monkeypatch.setattr(dispatch, "_GREETING_S", 120)
    outcome = call(capsys, "build model.onnx -o out.onnx --ray", cluster.address)
    assert outcome.status == 2 and "has Halfstep 0.0.7" in outcome.err and "Traceback" not in outcome.err


def test_scales_scores_and_the_search_are_those_of_one_process_even_if_a_node_dies(
    cluster, second_node, answers, monkeypatch, tmp_path
):
    pretend_speeds(monkeypatch, fp32=2, int8=1)
    onnx.save(classifier(), model := tmp_path / "model.onnx")
    (tmp_path / "task.py").write_text(TASK)
    data = samples(150)
    data["x"][140:] = data["x"][:10]
    for index, (x, label) in enumerate(zip(data["x"], data["labels"], strict=True)):
        (folder := tmp_path / "data" / str(9 - label)).mkdir(parents=True, exist_ok=True)
        np.savetxt(folder / f"{index}.txt", x.ravel())
    options = {"task": f"{tmp_path}/task.py:Rows", "calib": None, "max_drop": 50, "threads": 2, "batch": 3}

    def figures(**more):
        result = halfstep.optimize(model, tmp_path / "data", **options, **more)
        scores = [(each.name, each.metrics, each.eval) for each in result.candidates]
        return file_of(result.engine).metadata.plan, result.chosen, result.samples, scores

    alone = figures()
    node, collect = (
        second_node(HALFSTEP_ISA="generic", HALFSTEP_CACHE=str(tmp_path / "own")),
        dispatch._RunningJob._collect,
    )

    def kill_while_scoring(self, task):
        if answers.count("Measuring layers") and answers[-3:] == ["Scoring"] * 3 and node in cluster.worker_nodes:
            cluster.remove_node(node, allow_graceful=False)
            monkeypatch.setattr(dispatch, "_PATIENCE_S", 3)
        return collect(self, task)

    monkeypatch.setattr(dispatch._RunningJob, "_collect", kill_while_scoring)
    assert figures(ray=cluster.address) == alone
    assert alone[1] == "int8" and not cluster.worker_nodes and not ray.is_initialized()
    assert set(answers) == {"Calibration", "Measuring layers", "Scoring"}


def test_a_worker_without_the_drivers_instruction_set_declines(monkeypatch):
    from tests.engines import engine_of

    spec = worker.EngineSpec.of(engine_of(classifier()))
    monkeypatch.setenv("HALFSTEP_ISA", "")
    monkeypatch.setattr(worker, "current_isa", lambda: type("Isa", (), {"name": "older"}))
    with pytest.raises(worker.UnfitError, match=f"lacks {spec.isa}"):
        worker._replica(spec)


def answer_as_a_web_server(server):
    server.settimeout(60)
    with server.accept()[0] as link:
        link.recv(100)
        link.sendall(b"HTTP/1.1 400 Bad Request")


def test_bad_addresses_and_a_missing_ray_get_one_message(monkeypatch):
    for address in ("", "head", "http://127.0.0.1:8265", "127.0.0.1:port", 6379):
        with pytest.raises(halfstep.UsageError, match="Give local, auto, HOST:PORT"):
            halfstep.build(classifier(), ray=address)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        with pytest.raises(halfstep.DeviceError, match=f"Cannot reach a Ray cluster at {address}"):
            halfstep.eval(classifier(), data=samples(4), ray=address)
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as threads:
        threads.submit(answer_as_a_web_server, server)
        with pytest.raises(halfstep.DeviceError, match="something else listens"):
            halfstep.build(classifier(), ray=f"127.0.0.1:{server.getsockname()[1]}")
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(halfstep.UsageError, match=r"pip install '\.\[ray\]'"):
        halfstep.build(classifier(), ray="local")


def test_a_private_cluster_keeps_to_loopback_and_leaves_nothing_behind(cluster):
    before = dict(os.environ)

    @on_ray("local")
    def look():
        node = sys.modules["ray"]._private.worker.global_worker.node
        return node.node_ip_address, dict(node.all_processes), Path(node.temp_dir)

    address, processes, folder = look()
    assert address == "127.0.0.1" and "raylet" in processes and "dashboard" not in processes
    assert all(each.process.poll() is not None for group in processes.values() for each in group)
    assert not folder.exists() and dict(os.environ) == before


def test_workers_run_a_plugin_whose_file_they_lack(cluster, answers, tmp_path, caplog):
    (file := tmp_path / "roll.py").write_text(plugins.SOURCE + "import os; os.remove(__file__)")
    model, data = plugins.convolutions(), plugins.images(40)
    options = {"precision": "int8", "calib": data, "threads": 1}
    shared = halfstep.build(model, plugins=[file], ray=cluster.address, **options)
    alone = halfstep.build(model, plugins=[plugins.roll], **options)
    assert file_of(shared).metadata.plan == file_of(alone).metadata.plan
    assert halfstep.diff(model, shared, data=data, plugins=[plugins.roll], ray=cluster.address).layers
    assert {"Calibration", "Scoring"} <= set(answers)
    assert "Ray:" not in caplog.text
