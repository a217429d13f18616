"""Which nodes become layers on weights in blocks, and what such an engine holds in memory."""

import tracemalloc

import numpy as np
import pytest

import halfstep
from halfstep.backends.cpu.backend import CpuBackend
from halfstep.errors import DataError
from halfstep.ir.blocks import rounded_blocks, rounding_steps
from halfstep.ir.nibbles import INT4
from halfstep.layers.kinds import Abilities, BlockedMatMul
from halfstep.lowering.lower import Lowerer
from tests.backends.cases import Case, case_named, in_blocks
from tests.engines import engine_of, kinds_of
from tests.models import run_onnxruntime
from tests.passes.expansions import assert_matches

NAMES = ["blocks-few-rows", "blocks-bytes-many-rows", "blocks-floats-one-row", "blocks-table"]


def lowered(case, abilities=CpuBackend.abilities):
    shapes = {name: array.shape for name, array in case.given.items()}
    return Lowerer(case.graph(*case.outputs), abilities=abilities).lower(shapes)


def check_against_onnx_runtime(case, device="reference"):
    model = case.model(*case.outputs)
    expected = run_onnxruntime(model, case.given)
    tolerance = 1e-5 * max(np.abs(each).max() for each in expected.values())
    assert_matches(engine_of(model, device).run(case.given), expected, tolerance)


@pytest.mark.parametrize("name", NAMES)
def test_the_reference_computes_what_the_nodes_mean(name):
    case, _ = case_named(name)
    assert all(kind.startswith("blocked") for kind in kinds_of(lowered(case)))
    check_against_onnx_runtime(case)


@pytest.mark.parametrize(
    ("abilities", "kind"), [(Abilities(), "matmul"), (Abilities(blocked_weights=True), "blocked matmul")]
)
def test_a_backend_gets_only_what_it_asks_for(abilities, kind):
    assert kinds_of(lowered(case_named("blocks-few-rows")[0], abilities))[-2:] == ["normalization", kind]


def test_numpy_rounds_as_the_nodes_do():
    case = Case()
    model = case.model(rounding_steps(case.node, case.floats(2, 3, 70), 3, 70, 32))
    ((x,), (expected,)) = case.given.values(), run_onnxruntime(model, case.given).values()
    np.testing.assert_array_equal(rounded_blocks(x, 32), expected)


@pytest.mark.parametrize("change", ["levels", "function", "axes", "block"])
def test_another_rounding_stays_a_layer_of_its_own(change):
    case = Case()

    def add(op, *inputs):
        if change == "levels" and op == "Div":
            inputs = [each if isinstance(each, str) else np.float32(7) for each in inputs]
        if change == "axes" and op == "ReduceMax":
            inputs = inputs[0], [-2]
        return case.node("Floor" if (change, op) == ("function", "Round") else op, *inputs)

    x = rounding_steps(add, case.floats(3, 64), 2, 64, 16 if change == "block" else 32)
    case.keep(case.Gemm(x, in_blocks(case, 8, 64, 32, INT4), transB=1))

    assert lowered(case).layers[-1].core == BlockedMatMul(32, rounds_input=False)
    check_against_onnx_runtime(case)


def test_other_nodes_may_read_the_weights_and_the_rounded_input():
    case = Case()
    x, w = rounding_steps(case.node, case.floats(8, 64), 2, 64, 32), in_blocks(case, 8, 64, 32, INT4)
    case.keep(case.Gemm(x, w, transB=1), case.Mul(x, w), case.Hardmax(x), case.Gemm(x, w, transA=1))

    assert BlockedMatMul(32, rounds_input=True) in [layer.core for layer in lowered(case).layers]
    check_against_onnx_runtime(case, "cpu")


def test_a_vector_and_a_transposed_input_are_multiplied():
    case = Case()
    w = in_blocks(case, 8, 64, 32, INT4, axis=0)
    case.keep(case.MatMul(rounding_steps(case.node, case.floats(64), 1, 64, 32), w))
    case.keep(case.Gemm(case.floats(64, 3), w, case.weight(8), transA=1, alpha=2.0, beta=0.5))

    assert kinds_of(lowered(case)) == ["blocked matmul"] * 2
    check_against_onnx_runtime(case)


@pytest.mark.parametrize("index", [70, -71])
def test_an_index_outside_a_table_is_an_error(index):
    case, _ = case_named("blocks-table")
    with pytest.raises(DataError, match="index outside"):
        engine_of(case.model(*case.outputs)).run(case.given | {"input_0": np.full((3, 7), index)})


def test_a_loaded_engine_holds_a_shared_table_once_and_packed(tmp_path, monkeypatch):
    case, path, (rows, depth) = Case(), tmp_path / "engine.onnx", (4096, 1024)
    table = in_blocks(case, rows, depth, 32, INT4, scale=np.float16)
    case.keep(case.MatMul(case.Gather(table, case.array(np.arange(3))), case.Transpose(table)))
    halfstep.build(case.model(*case.outputs), device="reference").save(path)
    monkeypatch.setattr("halfstep.backends.cpu.weights._SLAB_BYTES", 0)
    monkeypatch.setattr("halfstep.backends.cpu.weights._HUGE_PAGE", 64)
    halfstep.load(path, threads=1).run(case.given)  # So that only the engine's own memory is counted.

    tracemalloc.start()
    engine = halfstep.load(path, threads=1)
    results = engine.run(case.given)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert 1 < held / path.stat().st_size < 1.5
    assert_matches(results, run_onnxruntime(path, case.given), 1e-3)
