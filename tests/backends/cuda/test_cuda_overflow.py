"""FP16 overflow on an emulated GPU, and with `-m gpu` on a real one."""

from functools import partial

import numpy as np
import pytest
from onnx import TensorProto

import halfstep
from halfstep.backends.cuda import compiler, driver, tensors
from halfstep.backends.cuda.backend import CudaBackend
from halfstep.backends.overflow import overflow_ignored
from halfstep.errors import Fp16OverflowError
from halfstep.layers.tensor import F32
from halfstep.lowering.lower import Lowerer
from halfstep.runtime.engine import compiler_of, open_engine
from halfstep.runtime.introspect import file_of, profile_layers
from halfstep.runtime.target import Target
from tests.backends.cuda.test_cuda_compiler import GPUS, backend_for
from tests.backends.overflows import CORES, check_model, model_named, perceptron, rows_of
from tests.models import Net


def on_gpu(model):
    """Untuned."""
    return open_engine(file_of(halfstep.build(model, precision="fp16", device="reference")), Target("cuda", 1))


@pytest.mark.parametrize("is_stored", [True, False])
@pytest.mark.parametrize("name", CORES)
def test_each_kernel_notices_one_element_and_no_padding(gpu, name, is_stored, request):
    is_real = request.node.get_closest_marker("gpu")
    open_backend = partial(CudaBackend, gpu=gpu, precision="fp16", processes=2)
    check_model(name, open_backend, is_stored, most=None if is_real else 1, spots=40 if is_real else 2)


@pytest.mark.parametrize("hardware", ["A100", "H100"])
def test_watching_kernels_compile(hardware):
    backend, kernels = backend_for(GPUS[hardware]), set()
    for name in ("scalar", "linear", "long", "rows"):
        network = Lowerer(model_named(name).graph).lower({})
        kernels |= backend._kernels(network, *backend.plan(network, {}))

    assert len(compiler.compile_kernels(kernels, GPUS[hardware].capability, 2)) == len(kernels) > 4


@pytest.mark.parametrize(("value", "place"), [(1e5, "the input of layer 'first'"), (2e4, "layer 'first'")])
def test_a_call_that_waits_raises_and_the_next_is_right(gpu, value, place):
    engine = on_gpu(perceptron()[1])
    expected = engine.run(rows_of(2))["y"]

    with pytest.raises(Fp16OverflowError, match=f"^FP16 overflow in {place}:"):
        engine.run(rows_of(value))
    np.testing.assert_array_equal(engine.run(rows_of(2))["y"], expected)
    profile_layers(engine, rows_of(value), repeats=1)
    with overflow_ignored():
        assert engine.run(rows_of(value))["y"][-1].tolist() == [1] * 8
    np.testing.assert_array_equal(engine.run(rows_of(2))["y"], expected)


def test_the_input_of_a_stem_is_watched(gpu):
    net = Net()
    shifted = net.Mul(net.Sub(1.0, net.input("x", [1, 3, 9, 9])), 1e5)
    engine = on_gpu(net.model(net.Tanh(net.Conv(shifted, net.weight(16, 3, 3, 3), pads=[1] * 4, name="stem"))))
    x = np.ones((1, 3, 9, 9), F32)

    assert not engine.run({"x": x}).popitem()[1].any()
    x[0, 2, 8, 8] = 0
    with pytest.raises(Fp16OverflowError) as caught:
        engine.run({"x": x})
    assert caught.value.readers[0] == "stem"


def test_a_segment_is_not_run_on_an_overflow(gpu):
    net = Net()
    hidden = net.MatMul(net.input("x", ["batch", 16]), net.weight(16, 16), name="first")
    engine = on_gpu(net.model(net.MatMul(net.Asinh(hidden), net.weight(16, 8), name="last")))

    with pytest.raises(Fp16OverflowError, match="layer 'first'"):
        engine.run(rows_of(1e5))
    assert np.isfinite(engine.run(rows_of(1)).popitem()[1]).all()


@pytest.fixture
def queued(emulated, monkeypatch):
    """Runs an engine on arrays that are on the emulated GPU, as PyTorch's would be."""
    gpu = driver.open_gpu(0)

    def run(engine, feed):
        backend, made = compiler_of(engine).backend, {}

        def empty(shape, dtype, index):
            array = np.zeros(shape, dtype)
            made[resident := backend.resident(array)] = array
            return resident

        monkeypatch.setattr(tensors, "empty", empty)
        results = compiler_of(engine).program_for((feed["x"].shape,)).run([backend.resident(feed["x"])])
        with gpu:
            for resident, array in made.items():
                driver.Stream(gpu).copy(array.ctypes.data, resident.address, array.nbytes)
        return {name: made[resident] for name, resident in results.items()}

    return run


@pytest.fixture(params=["queued", pytest.param("torch", marks=pytest.mark.gpu)])
def run_on_gpu(request):
    if request.param == "queued":
        return request.getfixturevalue("queued")
    request.getfixturevalue("real")
    torch = pytest.importorskip("torch")
    return lambda engine, feed: {
        name: result.cpu().numpy() for name, result in engine.run({"x": torch.from_numpy(feed["x"]).cuda()}).items()
    }


@pytest.mark.parametrize("is_bound", [False, True])
def test_a_call_that_has_returned_gives_nan_and_the_next_raises(run_on_gpu, is_bound, monkeypatch):
    monkeypatch.setattr("halfstep.backends.cuda.program._WORTH_BINDING", 1 if is_bound else 1 << 30)
    engine, batch = on_gpu(perceptron()[1]), 37
    expected = run_on_gpu(engine, rows_of(2, batch))["y"]

    for following in (partial(run_on_gpu, engine), engine.run):
        assert np.isnan(run_on_gpu(engine, rows_of(2e4, batch))["y"]).all()
        with pytest.raises(Fp16OverflowError, match=r"An earlier call.*layer 'first'"):
            following(rows_of(2, batch=5))
        np.testing.assert_array_equal(run_on_gpu(engine, rows_of(2, batch))["y"], expected)
    with overflow_ignored():
        assert np.isfinite(run_on_gpu(engine, rows_of(2e4, batch))["y"]).all()
    np.testing.assert_array_equal(engine.run(rows_of(2, batch))["y"], expected)


def test_whole_numbers_cannot_pass_for_results(run_on_gpu):
    def engine_with(scores):
        net = Net()
        logits = net.MatMul(net.input("x", ["batch", 16]), net.weight(16, 8))
        return on_gpu(net.model(net.Cast(logits, to=TensorProto.INT64, outputs=["whole"]), *[logits] * scores))

    assert (run_on_gpu(engine_with(scores=True), rows_of(1e5))["whole"] == -1).all()
    with pytest.raises(Fp16OverflowError, match=r"^FP16 overflow"):
        run_on_gpu(engine_with(scores=False), rows_of(1e5))
