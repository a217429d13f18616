"""Set HALFSTEP_TEST_GRAPHS to a count, or to seeds such as 500:1000, to run other graphs than the quick sets."""

import os

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from halfstep.backends.cpu.weights import aligned_bytes
from halfstep.errors import ModelError
from halfstep.ops.onnxruntime.session import Session
from halfstep.quantize.apply import apply_plan
from halfstep.quantize.calibration.calibrate import calibrate
from halfstep.quantize.planning.planner import make_plan
from halfstep.runtime.engine import open_engine
from halfstep.runtime.file import EngineFile, Metadata
from halfstep.runtime.target import Target
from tests.engines import engine_of
from tests.models import run_onnxruntime
from tests.runtime.random_graphs import assert_matches, is_misinferred, random_graph
from tests.runtime.random_moves import MOVES, SMOOTH_MOVES

GRAPHS = range(*map(int, os.environ.get("HALFSTEP_TEST_GRAPHS", "0").split(":")))
HALF_STEPS = {"int8": 2**-9, "fp16": 2**-12, "bf16": 2**-9}
"""The least that counts as rounding: in an output of a few values, ONNX Runtime's own roundings may cancel."""


def seeds(reference, cpu):
    chosen = {"reference": GRAPHS or range(reference), "cpu": GRAPHS or range(cpu)}
    return pytest.mark.parametrize(("device", "seed"), [(key, seed) for key in chosen for seed in chosen[key]])


@pytest.fixture(autouse=True)
def harsh_cpu(monkeypatch):
    """Even small layers are split among threads, even small inputs are read in place, and the arena starts as NaN."""
    monkeypatch.setattr("halfstep.backends.cpu.launch._CYCLES_PER_TASK", 1)
    monkeypatch.setattr("halfstep.backends.cpu.runtime.program._WORTH_BINDING", 64)
    monkeypatch.setattr("halfstep.backends.strided._LONG_RUN", 2)
    monkeypatch.setattr("halfstep.backends.cpu.runtime.call.aligned_bytes", spoiled_bytes)


def spoiled_bytes(count):
    memory = aligned_bytes(count)
    memory[...] = 255
    return memory


@seeds(reference=300, cpu=60)
def test_a_random_graph_agrees_with_onnx_runtime(device, seed):
    net, outputs = random_graph(seed, MOVES)

    results = engine_of(net.model(*outputs), device, threads=1 + seed % 2).run(net.given)

    assert list(results) == outputs
    assert_matches(net, results)


@seeds(reference=90, cpu=21)
def test_a_random_graph_in_a_narrow_precision_agrees_with_onnx_runtime(device, seed):
    """A rounding may tip either way, so an engine may be as far from ONNX Runtime as both are from FP32."""
    net, outputs = random_graph(seed, SMOOTH_MOVES, np.dtype(np.float32))
    try:
        run_onnxruntime(net.model(*outputs), net.given)
    except Fail:
        if is_misinferred(net, outputs):
            pytest.skip("ONNX infers a wrong shape in the source, so there is no calibration")
        raise
    if not all(array.size for array in net.given.values()):
        pytest.skip("An empty input gives no calibration")
    graph, precision = net.graph(*outputs), ("int8", "fp16", "bf16")[seed % 3]
    narrow = apply_plan(graph, make_plan(graph, precision, calibrate(graph, [net.given], threads=1)))

    results = open_engine(EngineFile(narrow, Metadata()), Target(device, 1 + seed % 2)).run(net.given)

    try:
        session = Session(narrow, threads=1, optimize=False)
    except ModelError:
        if is_misinferred(net, outputs):
            pytest.skip("ONNX infers a wrong shape in the source, so ONNX Runtime cannot load the engine")
        raise
    for name, expected in session.run(net.given).items():
        known = net.known[name]
        rounding = np.abs(expected.astype(np.float64) - known.value).max(initial=0)
        rounding = max(rounding, HALF_STEPS[precision] * known.largest)
        np.testing.assert_allclose(results[name], expected, 0, 2 * rounding + known.tolerance, err_msg=name)


@pytest.mark.parametrize(
    "seed",
    [4358, 5535, 6093],
    ids=["an attention that only lowering finds", "a pool that drops its last window", "a tie after a sigmoid"],
)
def test_rare_narrow_graphs_agree_too(seed):
    test_a_random_graph_in_a_narrow_precision_agrees_with_onnx_runtime("cpu", seed)


@pytest.mark.parametrize(
    "seed", [1022, 3346, 5713], ids=["the tail of a GELU", "an empty tensor quantised by channel", "FP16's subnormals"]
)
def test_rare_graphs_agree_too(seed):
    test_a_random_graph_agrees_with_onnx_runtime("cpu", seed)
