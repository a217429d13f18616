"""GridSample and RoiAlign against ONNX Runtime."""

import numpy as np
import pytest

from halfstep.backends.cuda import compiler
from halfstep.lowering.lower import Lowerer
from halfstep.passes.load import load_model
from tests.backends import sampling_models as models
from tests.backends.cuda.test_cuda_compiler import GPUS, backend_for


@pytest.mark.parametrize(
    ("rank", "mode", "options"),
    [
        (2, "linear", [("reflection", 0)]),
        (2, "cubic", [("border", 0), ("reflection", 1)]),
        (3, "linear", [("zeros", 1)]),
        (3, "nearest", [("reflection", 0)]),
    ],
)
def test_a_grid_sample_agrees_with_onnx_runtime(rank, mode, options, gpu):
    models.check_grid("cuda", rank, mode, options)


@pytest.mark.parametrize("options", models.POOLINGS[1::2], ids=str)
def test_a_roi_align_agrees_with_onnx_runtime(options, gpu):
    models.check_roi_align("cuda", *options)


def test_wild_boxes_end_and_a_bad_batch_index_is_an_error(gpu, monkeypatch):
    monkeypatch.setattr(models, "WILD", models.WILD[:4])
    models.check_wild_boxes_and_indices("cuda", 2)


def test_a_roi_align_takes_halves(gpu):
    models.check_half_roi_align("cuda")


def test_the_kernels_compile():
    backend, kernels = backend_for(GPUS["H100"]), []
    for net, model in (
        models.roi_model(channels=256, dtype=np.float16),
        models.roi_model("max", ratio=2),
        models.grid_model(2, "cubic", [("reflection", 1)]),
    ):
        lowerer = Lowerer(load_model(model), backend.byte_dtype, abilities=backend.abilities)
        network = lowerer.lower({name: value.shape for name, value in net.feed().items()})
        kernels += [launch.kernel for layer in backend.plan(network, {})[1] for launch in layer.launches]
    binaries = compiler.compile_kernels(kernels, 90, 1)
    assert all(binaries[kernel].cubin.startswith(b"\x7fELF") for kernel in kernels)
