"""Recurrent layers on a GPU, against ONNX Runtime."""

import numpy as np
import pytest

from halfstep.backends.cuda import compiler
from halfstep.backends.cuda.driver import Hardware
from halfstep.errors import DataError
from halfstep.lowering.lower import Lowerer
from halfstep.passes.load import load_model
from tests.backends.cuda.test_cuda_compiler import backend_for
from tests.engines import engine_of
from tests.models import run_onnxruntime
from tests.recurrent_models import CASES, assert_close, check_recurrent, narrow_model


@pytest.mark.parametrize(
    "name", ["lstm-everything", "lstm-coupled", "lstm-fed-weights", "lstm-fp16", "gru-linear-before-reset", "gru"]
)
def test_single_samples_agree(name, gpu):
    check_recurrent(name, "cuda", [(3, 1)] if "linear" in name or "fed" in name else [(3, 3)])


@pytest.mark.parametrize("name", ["lstm-everything", "gru", "rnn-relu"])
def test_blocks_of_samples_agree(name, gpu, monkeypatch):
    monkeypatch.setattr(gpu, "hardware", gpu.hardware._replace(sm_count=2))
    check_recurrent(name, "cuda", [(2, 19)])


@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_narrow_weights_agree(precision, gpu):
    model, feed = narrow_model("lstm", precision, 2, 2), CASES["lstm"].feed(2, 2)
    assert_close(engine_of(model, "cuda").run(feed), run_onnxruntime(model, feed))


def test_one_engine_takes_any_length_and_batch(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "hardware", gpu.hardware._replace(sm_count=2))
    check_recurrent("rnn", "cuda", [(3, 2), (2, 17)])


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "batch"), [("gru", 5), ("gru-linear-before-reset", 300)])
def test_threads_do_not_race_over_many_steps(name, batch, real):
    check_recurrent(name, "cuda", [(50, batch)])


def test_a_length_outside_the_sequence_is_an_error(gpu):
    engine, feed = engine_of(CASES["gru"].model(steps=3, batch=3), "cuda"), CASES["gru"].feed(3, 3)
    with pytest.raises(DataError, match="outside its data"):
        engine.run(feed | {"lengths": np.int32([1, 2**31 - 1, 3])})


@pytest.mark.parametrize(("name", "batch"), [("lstm-fp16", 2), ("gru", 19)])
def test_the_kernels_compile(name, batch):
    backend, case = backend_for(hardware := Hardware(90, 2, 227 << 10)), CASES[name]
    lowerer = Lowerer(load_model(case.model()), backend.byte_dtype, abilities=backend.abilities)
    network = lowerer.lower({key: array.shape for key, array in case.feed(4, batch).items()})
    launches = (each for layer in backend.plan(network, {})[1] for each in layer.launches)
    (kernel,) = (each.kernel for each in launches if each.kernel.source.startswith("def recurrence"))

    assert ("tl.dot" in kernel.source) == (batch > 16)
    assert compiler.compile_kernels([kernel], hardware.capability, 1)[kernel].shared_bytes <= hardware.shared_bytes
