"""One program serves every size. The emulated GPU also checks each address, and what each kernel was promised."""

import numpy as np
import pytest

import halfstep
from halfstep.backends.cuda import backend, binding, program, source
from halfstep.errors import DataError
from halfstep.layers.kinds import Segment
from halfstep.layers.tensor import F16, I8
from halfstep.measure.speed.gpu import time_on_gpu
from halfstep.runtime.engine import compiler_of, open_engine
from halfstep.runtime.file import read_engine_file
from halfstep.runtime.introspect import profile_layers
from halfstep.runtime.target import Target
from tests.backends.checks import assert_agrees
from tests.backends.cuda.free_cases import FREE_CASES, FreeCase
from tests.backends.cuda.models import embedding, linear, with_segment
from tests.models import relative_error, run_onnxruntime
from tests.runtime.test_free_graphs import check_free_graph, untuned_engine
from tests.runtime.test_random_graphs import GRAPHS


@pytest.fixture
def compiled(gpu, monkeypatch):
    """The kernels of each compilation. With few SMs, small sizes reach every range of tiles."""
    jobs, compile_kernels = [], backend.compile_kernels

    def recorded(kernels, *more):
        jobs.append(kernels)
        return compile_kernels(kernels, *more)

    monkeypatch.setattr(gpu, "hardware", gpu.hardware._replace(sm_count=4))
    monkeypatch.setattr(backend, "compile_kernels", recorded)
    return jobs


def free_case(build):
    case = FreeCase()
    sizes = build(case)
    return case, read_engine_file(case.model(*case.outputs)), [case.feed(**each) for each in sizes]


def check_sizes(case, file, feeds, engine):
    reference = untuned_engine(file, "reference")
    tolerance = 0 if case.exact else 2e-3 if any(dtype == F16 for _, dtype in case.inputs.values()) else 2e-5
    for feed in feeds:
        results = engine.run(feed)
        for name, expected in reference.run(feed).items():
            assert_agrees(results[name], expected, tolerance, label=f"{name} for {[*map(np.shape, feed.values())]}")
    (guarded,) = compiler_of(engine).programs.guarded
    assert not compiler_of(engine).programs.exact
    assert not any(isinstance(layer.core, Segment) for layer, _ in guarded.program.layers)
    return [tactic for _, tactic in guarded.program.layers]


@pytest.mark.parametrize("name", FREE_CASES)
def test_each_kernel_serves_every_size_from_one_compilation(name, compiled):
    case, file, feeds = free_case(FREE_CASES[name])
    check_sizes(case, file, feeds, untuned_engine(file, "cuda"))
    assert len(compiled) == 1


@pytest.mark.parametrize("name", ["convolutions-int8", "moves", "top_k", "reductions"])
def test_sizes_may_be_wide(name, compiled, monkeypatch):
    monkeypatch.setattr(source, "MOST_NARROW_INDEX", -1)
    case, file, feeds = free_case(FREE_CASES[name])
    check_sizes(case, file, feeds[:2], untuned_engine(file, "cuda"))


def test_sizes_that_need_wide_indices_get_another_program(compiled, monkeypatch):
    monkeypatch.setattr(source, "MOST_NARROW_INDEX", 1000)
    net, model = embedding()
    engine = halfstep.load(model, device="cuda")

    for batch, programs in [(6, 1), (7, 2), (3, 2), (9, 2)]:
        feed = net.feed(batch=batch)
        assert relative_error(engine.run(feed)["y"], run_onnxruntime(model, feed)["y"]) < 1e-5
        assert len(compiler_of(engine).programs.guarded) == programs


def deep_linear(c):
    c.keep(c.narrowed(c.MatMul(c.free("n", 2048, dtype=I8), c.weights((2048, 32), I8, 1)), I8))
    return [{"n": rows} for rows in (40, 1, 128, 129)]


@pytest.mark.parametrize(
    ("build", "part"),
    [(deep_linear, "split2"), (FREE_CASES["attention-float16"], "s2_heads"), (FREE_CASES["norms"], "w2")],
)
def test_a_tuned_tactic_serves_the_sizes_near_its_own(build, part, compiled):
    case, file, feeds = free_case(build)
    engine = untuned_engine(file, "cuda")
    compiler = compiler_of(engine)
    layer = compiler.lower({name: array.shape for name, array in feeds[0].items()}).layers[-1]
    tuned = next(each for each in compiler.backend.tactics(layer) if part in each)
    file.metadata.tactics[compiler.backend.target] = {layer.name: tuned}

    first, *others = check_sizes(case, file, feeds, engine)[-1].split(" or ")

    assert part in first and others


@pytest.mark.parametrize("name", ["linear-int8", "stem-int8"])
def test_int8_gives_the_bytes_of_a_program_for_one_shape(name, compiled):
    _, file, feeds = free_case(FREE_CASES[name])
    engine = untuned_engine(file, "cuda")
    compiler = compiler_of(engine)
    for feed in feeds[:3]:
        exact = compiler.compile(compiler.lower({name: array.shape for name, array in feed.items()}))
        np.testing.assert_equal(engine.run(feed), exact.run(list(feed.values())))


def test_alike_layers_share_kernels_and_a_range_drops_those_that_it_cannot_need(emulated):
    emulated.hardware = emulated.hardware._replace(sm_count=16)

    def kernels(layers, **limits):
        case = FreeCase()
        y = case.free("n", 128)
        for _ in range(layers):
            y = case.MatMul(y, case.weight(128, 128))
        engine = halfstep.build(case.model(y), device="reference", **limits)
        compiler = compiler_of(open_engine(compiler_of(engine).file, Target("cuda", 1)))
        before = len(compiler.backend._functions)
        compiler.guarded_for(((2, 128),))
        return len(compiler.backend._functions) - before

    assert kernels(4) == kernels(1) == 3
    assert kernels(1, max_shapes={"input_0": (8, 128)}) == 1


def test_a_range_leaves_nothing_for_calls_to_set_up(emulated, tmp_path, monkeypatch):
    net, model = embedding()
    limits = {"min_shapes": {"ids": (1, 5)}, "shapes": {"ids": (4, 5)}, "max_shapes": {"ids": (30, 5)}}
    halfstep.build(model, tmp_path / "engine.onnx", precision="fp16", device="reference", **limits)
    engine = halfstep.load(tmp_path / "engine.onnx", device="cuda")
    monkeypatch.setattr(backend.CudaBackend, "compile", None)
    emulated.calls.clear()

    for batch in (3, 30, 4, 1, 17):
        feed = net.feed(batch=batch)
        assert relative_error(engine.run(feed)["y"], run_onnxruntime(model, feed)["y"]) < 1e-2

    assert not [name for name in emulated.calls if any(word in name for word in ("Alloc", "Create", "Module"))]
    with pytest.raises(DataError, match="30"):
        engine.run(net.feed(batch=31))


def test_a_shape_that_recurs_gets_graphs_piece_by_piece_and_few_shapes_keep_them(emulated, monkeypatch):
    monkeypatch.setattr(program, "_LAYERS_IN_A_PIECE", 1)
    monkeypatch.setattr(binding, "MOST_SHAPES", 2)
    net, model = embedding()
    engine = halfstep.load(model, device="cuda")

    def counts(batch):
        feed = net.feed(batch=batch)
        emulated.calls.clear()
        assert relative_error(engine.run(feed)["y"], run_onnxruntime(model, feed)["y"]) < 1e-5
        return tuple(emulated.calls[f"cu{name}"] for name in ("LaunchKernelEx", "GraphLaunch", "GraphCreate"))

    assert [counts(9) for _ in range(5)] == [(2, 0, 0), (2, 0, 0), (2, 0, 1), (1, 1, 1), (0, 2, 0)]
    assert [counts(batch) for batch in (2, 9, 3, 4)] == [(2, 0, 0), (0, 2, 0), (2, 0, 0), (2, 0, 0)]
    assert emulated.calls["cuGraphExecDestroy"] == 1
    assert counts(9) == (2, 0, 0) and emulated.calls["cuGraphExecDestroy"] == 1


@pytest.mark.parametrize("name", ["positions", "cache", "linear-float16"])
def test_graphs_stay_right_as_shapes_alternate_and_the_arena_grows(name, compiled, monkeypatch):
    monkeypatch.setattr(binding, "VISITS_FOR_A_GRAPH", 1)
    case, file, feeds = free_case(FREE_CASES[name])
    check_sizes(case, file, [feeds[at] for at in (0, 1, 0, 1, 2, 1, 1)], untuned_engine(file, "cuda"))


def test_a_graph_follows_an_input_that_moves(gpu, monkeypatch):
    monkeypatch.setattr(program, "_WORTH_BINDING", 0)
    monkeypatch.setattr("halfstep.backends.cuda.tensors.current_stream", lambda index: None)
    net, model = linear(16)
    compiler = compiler_of(halfstep.load(model, device="cuda"))
    feeds = [net.feed(batch=batch) for batch in (5, 5, 5, 5, 3, 5)]

    for feed, given in [(feed, compiler.backend.resident(feed["x"])) for feed in feeds]:
        result = compiler.prepare(feed)[0].run([given], {"y": np.empty_like(feed["x"])})["y"]
        assert relative_error(result, run_onnxruntime(model, feed)["y"]) < 1e-5


def test_the_arena_grows_in_few_steps(emulated):
    net, model = linear(16)
    engine = halfstep.load(model, device="cuda")
    emulated.calls.clear()
    for batch in range(8, 64, 2):
        engine.run(net.feed(batch=batch))
    assert emulated.calls["cuMemAlloc_v2"] <= 7 and emulated.calls["cuMemHostAlloc"] <= 7


def test_segments_and_timings_follow_the_shape(gpu):
    net, model = with_segment()
    engine = halfstep.load(model, device="cuda")
    for batch in (5, 2):
        feed = net.feed(batch=batch)
        assert all(milliseconds > 0 for _, milliseconds in profile_layers(engine, feed, 1))
        assert time_on_gpu(engine, feed)[0].kernels == 2
        for name, expected in run_onnxruntime(model, feed).items():
            np.testing.assert_allclose(engine.run(feed)[name], expected, 1e-5)
    assert len(compiler_of(engine).programs.guarded) == 1


@pytest.mark.parametrize("seed", GRAPHS or range(4))
def test_a_random_graph_serves_each_of_its_sizes(seed, gpu):
    check_free_graph(seed, "cuda")
