import numpy as np
import pytest
from onnx import parser

import halfstep
from halfstep.backends.reference.backend import ReferenceBackend
from halfstep.runtime.out_arrays import apart_from_outputs

MODEL = """<ir_version: 9, opset_import: ["": 18]>
g(float[N,64] x) => (float[N,64] y, float[N,64] z, float[N,64] same) {y = Relu(x) z = Neg(x) same = Identity(x)}"""


@pytest.fixture(params=["cpu", "reference"])
def engine(request):
    return halfstep.load(parser.parse_model(MODEL), device=request.param, threads=1)


def test_outputs_that_share_memory_are_refused(engine):
    x, buffer = np.ones((4, 64), np.float32), np.zeros((7, 64), np.float32)
    for y, z in ((buffer[:4], buffer[3:]), (other := x.copy(), other)):
        with pytest.raises(halfstep.DataError, match=r"out\['y'\] and out\['z'\] share memory"):
            engine.run({"x": x}, out={"y": y, "z": z})


def test_outputs_may_interleave(engine):
    x, buffer = np.random.default_rng(0).standard_normal((4, 64), np.float32), np.zeros((4, 64, 2), np.float32)
    engine.run({"x": x}, out={"y": buffer[..., 0], "z": buffer[..., 1]})
    np.testing.assert_array_equal(buffer, np.stack([np.maximum(x, 0), -x], -1))


@pytest.mark.parametrize("rows", [2, 2048])
@pytest.mark.parametrize("shift", [0, 1])
def test_an_output_may_overwrite_an_input(engine, rows, shift):
    buffer = np.random.default_rng(0).standard_normal((rows + 1, 64), np.float32)
    x = buffer[:rows].copy()
    got = engine.run({"x": buffer[:rows]}, out={"y": buffer[shift : shift + rows]})
    np.testing.assert_array_equal([got["y"], got["z"], got["same"]], [np.maximum(x, 0), -x, x])


def test_tensors_are_compared_by_address():
    buffer = pytest.importorskip("torch").arange(12.0)
    backend = ReferenceBackend(None)
    first, second = apart_from_outputs([buffer[:4], buffer[8:]], {"y": buffer[3:7]}, backend)
    assert (first.data_ptr() == buffer.data_ptr(), second.data_ptr() == buffer[8:].data_ptr()) == (False, True)
    with pytest.raises(halfstep.DataError, match="share memory"):
        apart_from_outputs([], {"y": buffer[:4], "z": buffer[3:7]}, backend)
