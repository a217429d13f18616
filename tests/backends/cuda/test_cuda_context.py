"""A context on a GPU: its state stays there, and one graph serves every length."""

from collections import Counter

import numpy as np
import pytest

from halfstep.backends.cuda import compiler, driver, tensors
from halfstep.backends.cuda.blocks import BlockPool
from halfstep.errors import DataError
from halfstep.lowering.state.groups import StatePlan
from halfstep.runtime.engine import compiler_of
from halfstep.runtime.introspect import file_of
from halfstep.runtime.state import held
from halfstep.runtime.state.step_compiler import StepCompiler
from tests.backends.cuda.test_cuda_compiler import GPUS, backend_for
from tests.models import relative_error
from tests.runtime.state import decoders
from tests.runtime.state.decoders import engine_for, feed_for, shared_engine, untuned
from tests.runtime.state.sessions import assert_fails_and_keeps_its_state, check_session, step

EMULATED = [("sliced positions", "fp16"), ("stacked", "fp32")]


@pytest.fixture
def calls(gpu, monkeypatch):
    """Counts the driver's calls from Python."""
    counts, status = Counter(), driver.Gpu.status

    def counted(self, function, *arguments):
        counts[function] += 1
        return status(self, function, *arguments)

    monkeypatch.setattr(driver.Gpu, "status", counted)
    return counts


def check_on_gpu(name, precision, steps):
    twin = shared_engine(name, "cpu", precision)
    check_session(name, engine_for(name, "cuda", precision), 1, steps, 1e-4 if precision == "fp32" else 5e-3, twin)


@pytest.mark.parametrize(("name", "precision"), EMULATED)
def test_a_context_equals_feeding_the_state_by_hand(name, precision, emulated, monkeypatch):
    monkeypatch.setattr(held, "_LEAST_ROOM", 2)
    check_on_gpu(name, precision, 4)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "precision"), [("spelled out", "fp16"), ("branches", "fp32")])
def test_so_it_does_on_a_real_gpu(name, precision, real, monkeypatch):
    monkeypatch.setattr(held, "_LEAST_ROOM", 2)
    check_on_gpu(name, precision, 40)


def test_one_graph_serves_every_length_and_every_context(calls, monkeypatch):
    monkeypatch.setattr(held, "_LEAST_ROOM", 8)
    model = decoders.spelled_out()
    context, twin = untuned(model, "cuda", "fp16").context(), untuned(model, "cpu", "fp16").context()
    for count in (4, 1, 1, 1, 1):
        step(context, count), step(twin, count)
    calls.clear()
    for _ in range(3):
        assert relative_error(step(context), step(twin)) < 5e-3
        context = context.copy()
    assert calls["cuGraphLaunch"] >= 3
    assert calls["cuGraphCreate"] == calls["cuGraphExecKernelNodeSetParams_v2"] == 0


def test_a_grid_that_follows_the_length_is_updated_in_the_graph(calls):
    model, random = decoders.rescaled_cache(), np.random.default_rng(0)
    past = {"past_key_values.0": random.standard_normal((1, 1, 512), np.float32)}
    context, twin = (untuned(model, device).context(past) for device in ("cuda", "cpu"))
    context.run({"x": np.zeros((1, 16, 512), np.float32)})  # An arena that grows drops its graphs.
    context.reset()
    for _ in range(12):
        feed = {"x": random.standard_normal((1, 1, 512), np.float32)}
        np.testing.assert_allclose(context.run(feed)["y"], twin.run(feed)["y"], atol=1e-5)
    assert calls["cuGraphExecKernelNodeSetParams_v2"] > 0 and calls["cuGraphLaunch"] > 4


def test_the_cache_takes_no_room_in_the_arena_or_in_pinned_memory(emulated, monkeypatch):
    monkeypatch.setattr(held, "_LEAST_ROOM", 1 << 16)
    context = engine_for("sliced positions", "cuda").context()
    step(context, 2)
    nbytes = 2 * decoders.KEY_HEADS * decoders.DEPTH * 4 << 16
    assert nbytes < emulated.allocated < 1.25 * nbytes


def test_errors_leave_the_state_as_it_was(gpu):
    context = untuned(decoders.overflowing(), "cuda", "fp16").context()
    context.run({"x": np.ones((1, 2, 8), np.float32)})
    huge = {"x": np.full((1, 1, 8), 1e4, np.float32)}
    assert_fails_and_keeps_its_state(context, lambda: context.run(huge), DataError, "overflow")
    context = engine_for("spelled out", "cuda", "fp16").context()
    step(context)
    assert_fails_and_keeps_its_state(context, lambda: context.run(feed_for(context, [[99]])), DataError, "index")


@pytest.fixture(params=["queued", pytest.param("torch", marks=pytest.mark.gpu)])
def overflowing(request, monkeypatch):
    """An engine, and a function that puts an array on its GPU."""
    request.getfixturevalue("emulated" if request.param == "queued" else "real")
    engine = untuned(decoders.overflowing(), "cuda", "fp16")
    if request.param == "torch":
        torch = pytest.importorskip("torch")
        return engine, lambda array: torch.from_numpy(array).cuda()
    backend = compiler_of(engine).backend
    monkeypatch.setattr(backend, "device_inputs", lambda feed, specs: dict(feed))
    monkeypatch.setattr(tensors, "empty", lambda shape, dtype, index: backend.resident(np.zeros(shape, dtype)))
    return engine, backend.resident


@pytest.mark.parametrize("then", ["run", "copy", "reset"])
def test_a_call_that_overflows_after_it_has_returned_is_undone(then, overflowing):
    engine, on_gpu = overflowing
    context, other = engine.context(), engine.context()
    fine, huge = ({"x": on_gpu(np.full((1, 1, 8), value, np.float32))} for value in (1, 1e4))
    for feed in (fine, fine, huge):
        assert tensors.is_on_gpu(context.run(feed)["y"])
    other.run(fine)
    if then == "reset":
        context.reset()
    else:
        with pytest.raises(DataError, match="An earlier call failed"):
            context.run(fine) if then == "run" else context.copy()
    context.run(fine)
    expected = np.full((1, 1 if then == "reset" else 3, 8), 8, np.float32)
    np.testing.assert_array_equal(context.state()["past_key_values.0"], expected)
    assert other.copy().length == 1


@pytest.mark.gpu
def test_tokens_may_stay_on_the_gpu_and_change_streams(real):
    torch = pytest.importorskip("torch")
    context, twin = (engine_for("spelled out", device, "fp16").context() for device in ("cuda", "cpu"))
    streams, logits, expected = [torch.cuda.Stream(), torch.cuda.current_stream()], [], []
    for number in range(280):
        feed = feed_for(twin, [[number % 7]])
        expected.append(twin.run(feed)["logits"])
        with torch.cuda.stream(streams[number // 50 % 2]):
            logits.append(context.run({name: torch.from_numpy(each).cuda() for name, each in feed.items()})["logits"])
    torch.cuda.synchronize()
    assert relative_error(torch.stack(logits).cpu().numpy(), np.stack(expected)) < 5e-3


def test_blocks_are_sliced_and_copied_as_arrays_are(gpu):
    pool, random = BlockPool(gpu), np.random.default_rng(0)
    for dtype in map(np.dtype, (np.float16, np.uint8, np.int64)):
        arrays = [random.integers(0, 99, shape).astype(dtype) for shape in ((3, 2, 5, 4), (3, 4, 7, 4))]
        blocks = [pool.empty(each.shape, dtype) for each in arrays]
        for block, array in zip(blocks, arrays, strict=True):
            block[(slice(None),) * 4] = array
        for _ in range(12):
            sizes = [random.integers(size + 1) or size for size in arrays[0].shape]
            starts = [random.integers(np.subtract(each.shape, sizes) + 1) for each in arrays]
            to, of = (tuple(map(slice, each, each + sizes)) for each in starts)
            blocks[0][to], arrays[0][to] = blocks[1][of], arrays[1][of]
            np.testing.assert_array_equal(np.asarray(blocks[0]), arrays[0])
            np.testing.assert_array_equal(np.asarray(blocks[1][of]), arrays[1][of])


def test_kernels_that_read_their_arguments_from_memory_compile(monkeypatch):
    engine, backend = shared_engine("sliced positions", "cpu", "fp16"), backend_for(GPUS["H100"])
    toolchain, launches = compiler_of(engine).toolchain, []
    monkeypatch.setattr(toolchain, "backend", backend)

    def plan(network):
        launches.extend(launch for each in backend.plan(network, {})[1] for launch in each.launches)
        raise DataError

    monkeypatch.setattr(toolchain, "compile", plan)
    steps = StepCompiler(StatePlan(file_of(engine).graph, (), True), toolchain)
    steps.prepare(compiler_of(engine).by_name(compiler_of(engine).tuned_shapes))
    by_name = {each.kernel.source.partition("(")[0]: each.kernel for each in launches if each.in_memory}
    (binary,) = compiler.compile_kernels([by_name["def attention"]], 90, 1).values()
    assert binary.cubin
