"""On a card too, a huge, infinite or NaN pixel changes only the outputs that read it."""

from functools import partial

import numpy as np
import pytest

from halfstep.backends.cuda import libraries
from halfstep.backends.cuda.backend import CudaBackend
from halfstep.backends.cuda.launch import LibraryCall
from halfstep.layers.kinds import Window
from tests.backends.outliers import CONVOLUTIONS, check_convolution, check_named_convolution, random_weights, with_fills


class FirstTactic(CudaBackend):
    def tactics(self, layer):
        return super().tactics(layer)[:1]


class CudnnFirst(CudaBackend):
    def tactics(self, layer):
        return sorted(super().tactics(layer), key=lambda tactic: tactic != "cudnn")[:2]


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name, card):
    is_emulated = "Emulated" in card.name
    open_backend = partial(FirstTactic if is_emulated else CudaBackend, card=card, precision="fp32", processes=4)
    check_named_convolution(name, open_backend, **({"fills": [np.inf]} if is_emulated else {}))


@pytest.mark.gpu
@pytest.mark.parametrize(("channels", "size", "side"), [(64, 28, 3), (256, 14, 3), (512, 7, 3), (32, 32, 7)])
@pytest.mark.parametrize("card", ["real"], indirect=True)
def test_cudnn_or_what_stands_in_for_it(channels, size, side, card):
    x, weights = with_fills((channels, size, size), fills=[1e7, np.nan]), random_weights(channels, channels, side, side)
    open_backend = partial(CudnnFirst, card=card, precision="fp32", processes=4)
    check_convolution(open_backend, "Conv", x, weights, pads=[side // 2] * 4)


@pytest.mark.parametrize("pad", [0, 1])
@pytest.mark.parametrize("by_fft", [False, True])
def test_a_library_that_mixes_pixels_is_noticed(pad, by_fft, monkeypatch):
    torch = pytest.importorskip("torch")

    def run(torch, call, x, weights, sums):
        x = torch.fft.ifft2(torch.fft.fft2(x)).real if by_fft else x
        sums[...] = torch.nn.functional.conv2d(x, weights, padding=pad, groups=2)

    monkeypatch.setattr(libraries, "run", run)
    call = LibraryCall("cudnn", (), False, Window((3, 3), (1, 1), (1, 1), ((pad, pad),) * 2))
    tensors = torch.ones(2, 4, 8, 9), torch.ones(6, 2, 3, 3), torch.ones(2, 6, 6 + 2 * pad, 7 + 2 * pad)
    assert libraries.keeps_windows(torch, call, *tensors) != by_fft
