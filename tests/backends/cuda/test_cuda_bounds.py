"""No kernel leaves its buffers. The emulated GPU checks every address."""

import numpy as np
import pytest

import halfstep
from halfstep.backends.cuda import backend
from tests.models import Net
from tests.untrusted.kernels import STEERED_BY_INPUTS, check_damaged_model, check_marked_engine, check_wild_positions


@pytest.mark.parametrize("name", STEERED_BY_INPUTS)
def test_wild_positions(emulated, name):
    check_wild_positions(name, "cuda")


@pytest.mark.parametrize("name", ["Conv", "MaxPool", "Gather constant", "Slice", "Pad reflect", "Resize"])
def test_damaged_models(emulated, name):
    for seed in range(4):
        check_damaged_model(name, seed, "cuda")


@pytest.mark.parametrize("groups", [1, 64])
def test_padding_that_takes_offsets_past_32_bits(emulated, groups):
    """The input is small, but its first row lies 2**31 elements from the first window."""
    net = Net()
    x, weights = net.input("x", [1, 64, 2, 32]), np.ones((64, 64 // groups, 1, 1), np.float32)
    model = net.model(net.Conv(x, weights, group=groups, pads=[2**20, 0, 0, 0], strides=[2**18, 32], outputs=["y"]))
    result = halfstep.load(model, device="cuda").run({"x": np.ones((1, 64, 2, 32), np.float32)})["y"]
    assert result[0, 0, :, 0].tolist() == [0, 0, 0, 0, 64 // groups]


def test_no_text_from_an_engine_reaches_a_kernel(emulated, monkeypatch):
    sources, compile_kernels = [], backend.compile_kernels

    def recorded(kernels, *more):
        sources.extend(kernel.source for kernel in kernels)
        return compile_kernels(kernels, *more)

    monkeypatch.setattr(backend, "compile_kernels", recorded)
    check_marked_engine("cuda", sources)
