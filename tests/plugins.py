"""A plugin for tests, and a model with native layers on both sides of it."""

import numpy as np

import halfstep
from tests.models import Net

DOMAIN = "com.example"
SOURCE = """
import numpy as np
import halfstep

@halfstep.plugin("com.example::Roll", outputs=lambda x, **attributes: [x])
def roll(x, *, by=1):
    return np.roll(x, by, axis=1)
"""


@halfstep.plugin("com.example::Roll", outputs=lambda x, **attributes: [x])
def roll(x, *, by=1):
    return np.roll(x, by, axis=1)


def as_roll(function, outputs=lambda x, **attributes: [x]):
    return halfstep.plugin("com.example::Roll", outputs=outputs)(function)


def rolled(net, x, standard=False, name="roll"):
    """With `standard`, the same for 8 channels in ONNX's own operators."""
    if standard:
        return net.Gather(x, np.roll(np.arange(8), 2), axis=1, name=name)
    return net.Roll(x, by=2, domain=DOMAIN, name=name)


def convolutions(standard=False, batch="batch"):
    net = Net()
    x = net.Relu(net.Conv(net.input("x", [batch, 3, 6, 6]), net.weight(8, 3, 3, 3), pads=[1] * 4, name="before"))
    x = net.Conv(rolled(net, x, standard), net.weight(8, 8, 3, 3), name="after")
    return net.model(net.Tanh(x, outputs=["y"]))


def images(count, seed=0):
    return {"x": np.random.default_rng(seed).standard_normal((count, 3, 6, 6), np.float32)}
