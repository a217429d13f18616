"""Exported folders behind the real server. One test starts it, as each of xdist's workers would start its own."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib import import_module

import numpy as np
import pytest

import halfstep
from benchmarks import triton_server
from benchmarks.triton_server import infer
from halfstep.export.triton.interface import TYPES
from tests import plugins
from tests.devices import digits, lenet
from tests.models import Net
from tests.runtime.state import decoders

pytestmark = pytest.mark.skipif(not triton_server.is_installed(), reason="Triton's server is not installed")

CLIENTS, STEPS = 16, 4
ODD_NAME = 'a"b\\c\n} backend: "x" # é'


def text_model():
    """It has no mask, so any padding would change its answers."""
    net = Net()
    x = decoders.embedded(net)
    attended = net.MatMul(net.Softmax(net.MatMul(x, net.Transpose(x, perm=[0, 2, 1]))), x, outputs=["states"])
    return net.model(attended, net.ReduceMean(attended, [1, 2], keepdims=0, outputs=["mean"]))


def odd_model():
    """Every type, a scalar, a name that needs quoting, a plugin, and a result whose size the data decides."""
    net = Net()
    outputs = [net.Transpose(net.input(name, ["rows", 3], name), outputs=[f"{name}_out"]) for name in TYPES]
    x = net.Mul(net.input(ODD_NAME, [1, 8]), net.input("gain", []))
    outputs += [plugins.rolled(net, x), net.ReduceSum(x, keepdims=0, outputs=[ODD_NAME + "!"])]
    return net.model(*outputs, net.NonZero(net.Greater(x, 0.0), outputs=["found"]))


@pytest.fixture
def served(tmp_path):
    (plugin := tmp_path / "roll.py").write_text(plugins.SOURCE)
    engines = {
        "lenet": lenet("int8"),
        "text": halfstep.load(text_model(), threads=1),
        "stream": halfstep.load(decoders.recurrent(), state="*_next=*", threads=1),
        "odd": halfstep.load(odd_model(), plugins=[plugin], threads=1),
    }
    for name, engine in engines.items():
        folder = tmp_path / "models" / name
        halfstep.export(engine, folder, format="triton", threads=1, plugins=[plugin] if name == "odd" else None)
        config = (folder / "config.pbtxt").read_text().replace("  max_queue_delay_microseconds: 0\n", "")
        waiting = re.sub("(dynamic_batching|oldest) {", r"\g<0> max_queue_delay_microseconds: 50000", config)
        (folder / "config.pbtxt").write_text(waiting)  # So that requests meet, however slow the clients are.
    with triton_server.running(tmp_path / "models") as server:
        yield server, engines


def test_clients_get_the_engines_answers(served):
    server, engines = served
    for protocol in ("http", "grpc"):
        clients = Clients(server, protocol)
        check_images(clients, engines["lenet"])
        check_text(clients, engines["text"])
        check_streams(clients, engines["stream"])
        check_odd_tensors(clients, engines["odd"])
    assert "PyCapsule" not in server.log.read_text(errors="replace")


class Clients:
    def __init__(self, server, protocol):
        self.protocol, self.address = import_module(f"tritonclient.{protocol}"), getattr(server, protocol)
        self.http = server.http

    def each(self, model, work, count=CLIENTS):
        """`work` takes a client's number, and a function that sends a feed."""

        def one(number):
            with closing(self.protocol.InferenceServerClient(self.address)) as client:
                work(number, lambda feed, **options: infer(self.protocol, client, model, feed, **options))

        before = self.counts(model)
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(one, range(count)))
        requests, batches = self.counts(model) - before
        assert count == 1 or batches <= requests / 2

    def counts(self, model):
        with closing(import_module("tritonclient.http").InferenceServerClient(self.http)) as client:
            (stats,) = client.get_inference_statistics(model)["model_stats"]
        return np.array([stats["inference_stats"]["success"]["count"], stats["execution_count"]])


def refused(match):
    return pytest.raises(import_module("tritonclient.utils").InferenceServerException, match=match)


def assert_same(found, expected, tolerance=0):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert found[name].dtype == value.dtype
        np.testing.assert_allclose(found[name].reshape(value.shape), value, rtol=tolerance, atol=tolerance)


def check_images(clients, engine):
    images = digits(CLIENTS * STEPS + 2)["image"].astype(np.float32)

    def work(number, send):
        for step in range(STEPS):
            feed = {"image": images[number * STEPS + step :][: 1 + number % 3]}
            if (number, step) == (5, 1):
                with refused("unexpected shape"):
                    send({"image": feed["image"][..., 1:].copy()})
            assert_same(send(feed), engine.run(feed))

    clients.each("lenet", work)


def check_text(clients, engine):
    def work(number, send):
        random = np.random.default_rng(number)
        for step in range(STEPS):
            ids = random.integers(0, decoders.VOCABULARY, (1 + number % 2, random.choice([1, 4, 9])))
            if number % 5 == step:
                with refused("an index outside"):
                    send({"input_ids": np.full_like(ids, decoders.VOCABULARY)})
            assert_same(found := send({"input_ids": ids}), engine.run({"input_ids": ids}), 1e-5)
            assert found["mean"].shape == (len(ids), 1)

    clients.each("text", work)


def check_streams(clients, engine):
    def work(number, send):
        random, state = np.random.default_rng(number), dict.fromkeys(("hidden", "cell"), np.zeros((1, 1, 8), "f"))
        sequence = {"sequence_id": number + 1}
        for step in range(STEPS):
            feed = {"input_ids": random.integers(0, decoders.VOCABULARY, (1, random.integers(1, 4)))}
            if (number % 4, step) == (0, 2):
                with refused("an index outside"):
                    send({"input_ids": np.array([[1, decoders.VOCABULARY]])}, **sequence)
            found = send(feed, **sequence, sequence_start=step == 0, sequence_end=step == STEPS - 1)
            expected = engine.run(feed | state)
            state = {name: expected.pop(f"{name}_next") for name in state}
            assert_same(found, expected, 1e-5)

    clients.each("stream", work)


def check_odd_tensors(clients, engine):
    def work(number, send):
        random = np.random.default_rng(0)
        for rows, gain in ((4, 2), (1, -1), (0, 0)):
            feed = {name: random.integers(0, 2 if name == "bool" else 99, (rows, 3)).astype(name) for name in TYPES}
            feed[ODD_NAME] = random.standard_normal((1, 8), np.float32)
            assert_same(send(feed | {"gain": np.float32([gain])}), engine.run(feed | {"gain": np.float32(gain)}))

    clients.each("odd", work, count=1)
