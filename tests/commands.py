"""A small classifier with data, and ways to call the commands on it."""

import json
import re
from dataclasses import dataclass

import numpy as np
import onnx
import pytest

from halfstep.cli import main
from halfstep.measure.figures import Traffic
from halfstep.measure.speed.replay import Replay
from halfstep.timer import Timing
from tests.models import Net, run_onnxruntime


def classifier(batch="batch", input_name="x", seed=0, first_node="conv"):
    net = Net(seed=seed)
    x = net.input(input_name, [batch, 3, 8, 8])
    features = net.Relu(net.Conv(x, net.weight(8, 3, 3, 3), name=first_node))
    return net.model(net.Gemm(net.Flatten(features), net.weight(10, 288), transB=1, name="head", outputs=["scores"]))


def samples(count, seed=0):
    """Labelled with the classifier's own answers."""
    x = np.random.default_rng(seed).standard_normal((count, 3, 8, 8), np.float32)
    return {"x": x, "labels": run_onnxruntime(classifier(), {"x": x})["scores"].argmax(axis=1)}


def write_workspace(folder):
    onnx.save(classifier(), folder / "model.onnx")
    onnx.save(classifier(seed=1), folder / "other.onnx")
    np.savez(folder / "data.npz", **samples(120))
    np.savez(folder / "calib.npz", x=samples(32, seed=1)["x"])


def pretend_speeds(monkeypatch, **milliseconds):
    """Make `optimize` see these times by candidate. Any other candidate is too slow to matter."""

    def time_engines(engines, feeds, **_):
        return [Timing([1, 1], [[milliseconds.get(each.name, 99) / 1000]] * 30) for each in engines]

    def replay_engines(engines, requests, **_):
        return Replay(time_engines(engines, ()), Traffic(1, 1, 1))

    monkeypatch.setattr("halfstep.search.timing.time_engines", time_engines)
    monkeypatch.setattr("halfstep.search.timing.replay_engines", replay_engines)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def words(self):
        """Standard output, however it was wrapped."""
        return " ".join(self.out.split())

    @property
    def next_step(self):
        """The first command under "Next", or None."""
        found = re.search(r"^Next, [^:]*:\n  (.+)", self.out, re.MULTILINE)
        return found and found[1]

    @property
    def width(self):
        """Of the text. A command is never wrapped."""
        return max(len(line) for line in self.out.splitlines() if line.strip() != self.next_step)

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


def call(capsys, command, *more):
    with pytest.raises(SystemExit) as stop:
        main([*command.split(), *map(str, more)])
    return Outcome(stop.value.code, *capsys.readouterr())
