"""An exported GPU library gives its engine's results: on an emulated GPU, and with `-m gpu` on a real one."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import halfstep
from benchmarks.c_driver import Driver, installed_libcuda
from halfstep.backends.base import IN_CHAIN, chain_key
from halfstep.backends.cuda import driver, program
from halfstep.errors import Fp16OverflowError
from halfstep.ir.feeds import shapes_of
from halfstep.layers.tensor import F32
from halfstep.runtime.engine import compiler_of, open_engine
from halfstep.runtime.file import EngineFile, Metadata
from halfstep.runtime.introspect import file_of
from halfstep.runtime.preparation import prepare_programs
from halfstep.runtime.target import Target
from tests import bodies
from tests.backends.cuda import chain_cases
from tests.backends.cuda.c_library import Library, LibraryError
from tests.backends.cuda.free_cases import FREE_CASES
from tests.backends.cuda.models import classifier, embedding, linear
from tests.backends.cuda.test_cuda_shapes import free_case
from tests.backends.overflows import perceptron, rows_of
from tests.export.test_c_library import detector_model, loops_model
from tests.models import Net
from tests.runtime.state import decoders

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="It needs a C compiler")


@pytest.fixture
def emulator_class():
    return "tests.backends.cuda.queuing_driver:QueuingDriver"


@pytest.fixture
def emulator(gpu, request):
    """None on a real GPU."""
    return request.getfixturevalue("emulated") if "emulated" in request.fixturenames else None


@pytest.fixture
def export(gpu, emulator, tmp_path, tmp_path_factory, monkeypatch):
    made = []
    if emulator:
        monkeypatch.setenv("CC", """sh -c 'exec cc "$@" -O0' -""")  # It takes a third of the time.

    def export(engine, **options):
        halfstep.export(engine, folder := tmp_path / f"engine{len(made)}", format="c", **options)
        if emulator:
            from tests.backends.cuda.queuing_driver import NAME

            path = folder / f"lib{folder.name}.so"
            path.write_bytes(path.read_bytes().replace(b"libcuda.so.1", NAME.encode()))
            emulator.answer_c(tmp_path_factory.getbasetemp())
        made.append(Library(folder, gpu, emulator.raise_faults if emulator else lambda: None))
        return made[-1]

    yield export
    for library in made:
        library.close()


only_emulated = pytest.mark.parametrize("gpu", ["emulated"], indirect=True)


def skip_unless_all():
    if not os.environ.get("HALFSTEP_TEST_ALL"):
        pytest.skip("It is slow in the interpreter. Set HALFSTEP_TEST_ALL=1.")


def untuned(model, feed, precision="fp32"):
    file = file_of(decoders.untuned(model, "reference", precision))
    return loaded(replace(file, metadata=Metadata(precision, shapes=shapes_of(feed))))


def loaded(file):
    """With the programs that `load` makes, which are the export's too."""
    prepare_programs(compiler_of(engine := open_engine(file, Target("cuda", 1))))
    return engine


def assert_equal(found, expected):
    for array, wanted in zip(found, expected.values(), strict=True):
        np.testing.assert_array_equal(array, wanted, strict=True)


def assert_same_work(emulator, run_in_c, run_in_python, feeds):
    """The same bytes, from the same kernels with the same arguments, launched in the same way."""

    def traced(run, feed):
        if not emulator:
            return run(feed), None
        emulator.launches.clear()
        emulator.calls.clear()
        return run(feed), (
            [*emulator.launches],
            [emulator.calls[each] for each in ("cuLaunchKernelEx", "cuGraphLaunch")],
        )

    for feed in feeds:
        (found, work), (expected, expected_work) = traced(run_in_c, feed), traced(run_in_python, feed)
        assert_equal(found, expected)
        assert work == expected_work


def test_changing_shapes_run_as_in_python_and_become_graphs(export, emulator, monkeypatch):
    monkeypatch.setattr(program, "_LAYERS_IN_A_PIECE", 3)
    net = Net()
    x = net.input("x", ["batch", 32])
    for _ in range(4):
        x = net.Relu(net.MatMul(x, net.weight(32, 32)))
    engine = untuned(net.model(x), net.feed(batch=2), "fp16")
    feeds = [net.feed(batch=batch) for batch in (2, 1, 1, 1, 1, 1)]
    assert_same_work(emulator, export(engine).run, engine.run, feeds)
    assert not emulator or (emulator.calls["cuGraphLaunch"], emulator.calls["cuLaunchKernelEx"]) == (2, 0)


def test_kernels_use_the_callers_buffers_wherever_they_move(export, emulator, monkeypatch):
    """The GEMM reads and writes through descriptors, which must follow too."""
    monkeypatch.setattr(program, "_WORTH_BINDING", 1024)
    net = Net()
    x = net.input("x", ["batch", 128], np.float16)
    model = net.model(net.MatMul(x, net.random.standard_normal((128, 64)).astype(np.float16), outputs=["y"]))
    engine = untuned(model, net.feed(batch=128), "fp32")
    library, feeds = export(engine), [net.feed(batch=batch) for batch in (128, 128, 128, 96, 96, 96, 96, 96)]
    calls = [library.queue(feed) for feed in feeds]
    if emulator:
        assert emulator.calls["cuTensorMapEncodeTiled"] and emulator.calls["cuGraphExecKernelNodeSetParams_v2"]
        assert emulator.calls["cuMemcpyAsync"] < len(feeds) + 4, "only the test and the weights' uploads copy"
    for feed, call in zip(feeds, calls, strict=True):
        assert_equal(call.results(), engine.run(feed))
    for feed in feeds[2:4]:
        assert_equal(library.run(feed, offset=1), engine.run(feed))
        assert_equal(library.run_on_host_arrays(feed), engine.run(feed))
        assert_equal(library.run_on_host_arrays(feed, library.stream), engine.run(feed))


def test_tables_constants_and_empty_outputs_follow_the_shape(export, emulator):
    net = Net()
    x = net.input("x", [1, 2, "height", 4])
    larger = net.Resize(x, None, [1.0, 1.0, 1.5, 2.0], mode="linear")
    model = net.model(larger, net.Shape(larger), net.Identity(np.arange(3, dtype=F32)), net.Slice(x, [0], [0], [1]))
    engine = untuned(model, net.feed(height=4))
    feeds = [net.feed(height=height) for height in (6, 4, 6, 6, 6, 31, 6, 2)]
    library = export(engine)
    for feed in feeds:
        assert_equal(library.run(feed), engine.run(feed))


def test_the_engines_tactics_and_chains_are_kept(export, emulator, gpu, monkeypatch):
    monkeypatch.setattr(gpu, "hardware", gpu.hardware._replace(sm_count=2))
    case, graph = chain_cases.case_named("mlp-int8")
    plain = compiler_of(open_engine(EngineFile(graph), Target("cuda", 1)))
    chain = plain.backend.chains(plain.lower(shapes_of(case.given)))[0]
    tactics = {plain.backend.target: {chain_key(chain.layers[0]): chain.tactics[-1]}}
    engine = open_engine(EngineFile(graph, Metadata(shapes=shapes_of(case.given), tactics=tactics)), Target("cuda", 1))
    assert IN_CHAIN in dict(compiler_of(engine).first[0].layers).values()
    assert_same_work(emulator, export(engine).run, engine.run, [case.given])


def test_a_bad_index_fails_its_own_call(export, emulator, monkeypatch):
    monkeypatch.setattr(program, "_WORTH_A_GRAPH", 1)
    _, model = embedding()
    engine = untuned(model, good := {"ids": np.arange(10).reshape(2, 5) % 4})
    library = export(engine)
    for feed in (good, {"ids": good["ids"][:1]}):
        with pytest.raises(LibraryError, match=r"BAD_VALUE: Node .* was given an index outside"):
            library.run({"ids": feed["ids"] + 1})
        call = library.queue(feed)
        assert not emulator or emulator.is_busy, "it waits only for the layers that read indices"
        assert_equal(call.results(), engine.run(feed))
        del call  # Freeing memory waits for the GPU.
    with pytest.raises(LibraryError, match=r"BAD_SHAPE.*size 4 on axis 1"):
        library.run({"ids": good["ids"][:, :4]})


def test_an_overflow_fails_a_call_that_waits_or_else_the_next(export):
    engine = untuned(perceptron()[1], rows_of(2), "fp16")
    library = export(engine)
    for batch in (3, 2):
        with pytest.raises(Fp16OverflowError) as expected:
            engine.run(large := rows_of(2e4, batch))
        with pytest.raises(LibraryError) as found:
            library.run_on_host_arrays(large)
        assert str(found.value) == f"FP16_OVERFLOW: {expected.value}"
        assert np.isnan(library.run(large)).all()
        with pytest.raises(LibraryError, match=r"FP16_OVERFLOW: An earlier call failed.*in layer 'first'"):
            library.run(rows_of(2, batch))
        assert_equal(library.run(rows_of(2, batch)), engine.run(rows_of(2, batch)))


@pytest.mark.parametrize("name", ["recurrent", "onnx attention", "window", "stacked"])
def test_a_context_holds_state_across_streams(name, export, gpu, emulator):
    if emulator and name != "recurrent":
        skip_unless_all()
    engine = decoders.engine_for(name, "cuda")
    library, context, random = export(engine), engine.context(), np.random.default_rng(0)
    with gpu:
        streams = driver.Stream(gpu), driver.Stream(gpu)
    feeds, calls, expected = [], [], []
    for number, count in enumerate((3, 1, 1)):
        feeds.append(feed := decoders.feed_for(context, random.integers(0, 8, (2, count))))
        expected.append(context.run(feed))
        if number == 2:
            with pytest.raises(LibraryError, match="BAD_VALUE"):
                library.run(feed | {"input_ids": feed["input_ids"] + 10**6})
        calls.append(library.queue(feed, stream=streams[number % 2]))
    library.reset()
    calls.append(library.queue(feeds[0]))
    for call, wanted in reversed([*zip(calls, [*expected, expected[0]], strict=True)]):
        np.testing.assert_allclose(call.results(), [*wanted.values()], rtol=0, atol=1e-5)


def test_one_graph_serves_every_length_of_a_cache_that_grows(export, emulator):
    net = Net()
    x, past = net.input("x", ["batch", "sequence", 8]), net.input("past_key_values.0", ["batch", "past", 8])
    whole = net.Concat(past, x, axis=1, outputs=["present.0"])
    engine = decoders.untuned(net.model(net.ReduceMax(whole, [1]), whole), "cuda")
    library, context = export(engine), engine.context()
    feeds = [net.feed(batch=2, sequence=count, past=0) for count in (251, 1, 1, 1, 1, 1, 1, 1)]
    assert_same_work(emulator, library.run, context.run, [{"x": each["x"] + at} for at, each in enumerate(feeds)])
    assert not emulator or (emulator.calls["cuGraphLaunch"], emulator.calls["cuLaunchKernelEx"]) == (1, 0)


def test_an_overflow_leaves_the_state_as_it_was(export):
    net = Net()
    x, total = net.input("x", [1, 16]), net.input("past_key_values.total", [1, 16])
    after = net.Add(total, net.MatMul(x, np.ones((16, 16), F32)), outputs=["present.total"])
    model = net.model(net.MatMul(after, np.eye(16, dtype=F32), outputs=["y"]), after)
    library, ones = export(decoders.untuned(model, "cuda", "fp16")), np.ones((1, 16), F32)
    assert np.all(library.run({"x": ones})[0] == 16)
    with pytest.raises(LibraryError, match="FP16_OVERFLOW: FP16 overflow in"):
        library.run({"x": ones * 1e4})
    assert np.all(library.run({"x": ones})[0] == 32)


def test_the_data_decides_branches_and_sizes(export):
    net = Net()
    x, is_low = net.input("x", ["count"]), net.input("is_low", [], np.bool_)
    y = bodies.branch(net, is_low, lambda body: [body.Relu(x)], lambda body: [body.constant([0.0, 3.0])], 1)
    engine = untuned(
        net.model(net.Neg(net.NonZero(y)), y), feed := {"x": F32.type([1, -1, 2]), "is_low": np.array(True)}
    )
    library = export(engine)
    for run, change, expected in [
        (library.run, {}, ([[0, -2]], [1, 0, 2])),
        (library.run_on_host_arrays, {"is_low": np.array(False)}, ([[-1]], [0, 3])),
        (library.run, {"x": -np.ones(2, F32)}, ([[]], [0, 0])),
    ]:
        assert tuple(each.tolist() for each in run(feed | change)) == expected


@pytest.mark.parametrize("name", FREE_CASES)
def test_each_kernel_serves_every_size(name, export, emulator):
    if emulator:
        skip_unless_all()
    _, file, feeds = free_case(FREE_CASES[name])
    engine = loaded(replace(file, metadata=Metadata(shapes=shapes_of(feeds[0]))))
    assert_same_work(emulator, export(engine).run, engine.run, feeds)


def test_loops_carry_scan_and_stack(export, emulator):
    if emulator:
        skip_unless_all()
    model, (*feeds, _) = loops_model()
    engine = untuned(model, feeds[0])
    library = export(engine)
    for feed in feeds:
        assert_equal(library.run(feed), engine.run(feed))
        assert_equal(library.run_on_host_arrays(feed), engine.run(feed))


def test_a_detector_ends_with_nms(export, emulator):
    if emulator:
        skip_unless_all()
    model, feeds = detector_model()
    engine = untuned(model, feeds[0])
    library = export(engine)
    for feed, run in zip((feeds[2], *feeds[-2:]), (library.run, library.run, library.run_on_host_arrays), strict=True):
        assert_equal(run(feed), engine.run(feed))


@only_emulated
def test_contexts_share_weights_and_leave_nothing(export, emulator):
    net, model = linear(128)
    engine = untuned(model, net.feed(batch=1))
    library, feed = export(engine), net.feed(batch=1)
    expected, before = engine.run(feed), emulator.holdings
    first, used, loads = library.create(), emulator.allocated, emulator.calls["cuModuleLoadData"]
    second = library.create()
    assert emulator.allocated - used < 1024 < used - before[0] and emulator.calls["cuModuleLoadData"] == loads
    with driver.open_gpu(1):
        library.create()
    assert emulator.allocated - used > 128 * 128 * 4, "another GPU gets its own copy"
    for context in (first, second):
        assert_equal(library.run(feed, context=context), expected)
    library.close()
    assert emulator.holdings == (*before[:2], before[2] + 1)


@only_emulated
def test_create_names_what_is_wrong_with_the_gpu(export, emulator):
    net, model = linear(16)
    library, hopper = export(untuned(model, net.feed())), emulator.hardware
    before = emulator.holdings
    for change, message in [
        ({"version": 12020}, "WRONG_DEVICE: .* for CUDA 12.2, and this library needs 13.0. .*'triton<3.9'"),
        ({"version": 13000, "failing": {"cuInit": 100}}, "WRONG_DEVICE: .*finds no GPU"),
        ({"failing": {"cuInit": 803}}, r"WRONG_DEVICE: .*failed in cuInit.*\(error 803\)"),
        ({"failing": {"cuModuleLoadData": 209}}, "DRIVER_ERROR: .*failed in cuModuleLoadData"),
        ({"failing": {"cuMemAlloc_v2": 2}}, "NO_MEMORY: The GPU is out of memory"),
        ({"failing": {"cuMemHostAlloc": 2}}, "NO_MEMORY"),
        (
            {"failing": {}, "hardware": hopper._replace(capability=87)},
            r"WRONG_DEVICE: This library is for cuda:sm_90, and the Emulated card \(GPU 0\) is sm_87",
        ),
    ]:
        vars(emulator).update(change)
        with pytest.raises(LibraryError, match=message):
            library.create()
        assert emulator.holdings == before


@only_emulated
def test_a_call_that_the_driver_fails_leaves_the_context_usable(export, emulator):
    net, model = linear(16)
    engine = untuned(model, tuned := net.feed(batch=2))
    library, other = export(engine), net.feed(batch=17)
    library.create()
    for feed, function, status, message in [
        (tuned, "cuGraphInstantiateWithFlags", 2, "NO_MEMORY"),
        (other, "cuMemAlloc_v2", 2, "NO_MEMORY"),
        (other, "cuLaunchKernelEx", 719, r"DRIVER_ERROR: .* in cuLaunchKernelEx.*\(error 719\)"),
    ]:
        emulator.failing = {function: status}
        with pytest.raises(LibraryError, match=message):
            library.run(feed)
        emulator.failing = {}
        assert_equal(library.run(feed), engine.run(feed))
    emulator.capturing.add(library.stream.handle)
    with pytest.raises(LibraryError, match="BAD_ARGUMENT: The stream is being captured"):
        library.run(tuned)


@pytest.mark.gpu
@pytest.mark.parametrize("gpu", ["real"], indirect=True)
def test_threads_run_contexts_at_once_over_more_shapes_than_keep_graphs(export, gpu):
    net, model = linear(1024)
    engine = untuned(model, net.feed(batch=64), "fp16")
    library, feeds = export(engine), [net.feed(batch=batch) for batch in range(1, 80)]
    expected = [*map(engine.run, feeds)]

    def serve(_):
        with gpu:
            context, stream = library.create(), driver.Stream(gpu)
        for feed, wanted in [*zip(feeds, expected, strict=True)] * 2:
            for call in [library.queue(feed, context, stream) for _ in range(4)]:
                assert_equal(call.results(), wanted)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(serve, range(3)))


@pytest.mark.gpu
@pytest.mark.parametrize("target", [None, "its architecture"])
def test_a_c_program_runs_a_tuned_engine_on_its_own_stream_and_buffers(real, target, tmp_path):
    net, model = classifier()
    engine = halfstep.build(model, precision="int8", calib=net.feed(batch=8), shapes="x:4x3x8x8", device="cuda")
    target = target and f"cuda:sm_{driver.open_gpu(0).hardware.capability}"
    halfstep.export(engine, tmp_path / "tuned", format="c", target=target)
    feeds = [net.feed(batch=batch) for batch in (4, 4, 1, 9, 9, 9, 9, 9, 4)]
    results = Driver(tmp_path / "tuned", libcuda=installed_libcuda()).run([feed.values() for feed in feeds])
    for feed, found in zip(feeds, results, strict=True):
        np.testing.assert_allclose(found[0], engine.run(feed)["y"], rtol=0, atol=1e-5)
