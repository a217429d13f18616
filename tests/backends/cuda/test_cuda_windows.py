"""On a GPU too, a huge, infinite or NaN pixel changes only the outputs that read it."""

from functools import partial

import numpy as np
import pytest

from halfstep.backends.cuda import libraries
from halfstep.backends.cuda.backend import CudaBackend
from halfstep.backends.cuda.launch import LibraryCall
from halfstep.backends.reference.backend import ReferenceBackend
from halfstep.layers.kinds import Window
from tests.backends.checks import assert_agrees, runs_of, tolerance_of
from tests.backends.cuda.cases import case_named
from tests.backends.outliers import CONVOLUTIONS, check_named_convolution, convolution, random_weights


class FirstTactic(CudaBackend):
    def tactics(self, layer):
        return super().tactics(layer)[:1]


class FirstAndCudnn(CudaBackend):
    def tactics(self, layer):
        first, *others = super().tactics(layer)
        return [first, *(each for each in others if each == "cudnn")]


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name, gpu):
    is_emulated = "Emulated" in gpu.name
    open_backend = partial(FirstTactic if is_emulated else CudaBackend, gpu=gpu, precision="fp32", processes=4)
    check_named_convolution(name, open_backend, **({"fills": [np.inf]} if is_emulated else {}))


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "channels", "size"), [(1, 64, 28), (64, 128, 28), (64, 256, 14)])
@pytest.mark.parametrize("gpu", ["real"], indirect=True)
def test_cudnn_or_what_stands_in_for_it(batch, channels, size, gpu):
    """On Hopper, cuDNN picks an algorithm that mixes pixels for the large batches."""
    x = np.random.default_rng(0).standard_normal((batch, channels, size, size), np.float32)
    x[0, 0, 9, 9], reads_it = np.nan, np.zeros(x.shape, bool)
    reads_it[0, :, 8:11, 8:11] = True
    graph = convolution("Conv", x, random_weights(channels, channels, 3, 3), pads=[1] * 4)
    for _, outputs in runs_of(graph, {"x": x}, partial(FirstAndCudnn, gpu=gpu, precision="fp32", processes=4)):
        assert np.array_equal(np.isnan(outputs["y"]), reads_it)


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


@pytest.mark.parametrize("fill", [np.nan, np.inf])
def test_merged_groups_keep_a_bad_value_to_its_own(fill, gpu):
    case, graph = case_named("groups-merged-fp16")
    feed = {name: array.copy() for name, array in case.given.items()}
    feed["input_0"][1, 19, 2, 3] = fill
    ((_, expected),) = runs_of(graph, feed, ReferenceBackend)
    (want,) = expected.values()
    assert (~np.isfinite(want)).sum() == 4 * 9
    backend = FirstTactic if "Emulated" in gpu.name else CudaBackend
    for tactics, outputs in runs_of(graph, feed, partial(backend, gpu=gpu, precision="fp16", processes=4)):
        assert_agrees(*outputs.values(), want, tolerance_of(case), label=str(tactics))
