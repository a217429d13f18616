"""Whole engines on an emulated GPU, and with `-m gpu` on a real one."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import halfstep
from halfstep.backends.cuda import backend, compiler, driver, libraries
from halfstep.backends.cuda.kernels import library
from halfstep.errors import DataError, DeviceError, UsageError
from halfstep.ir.onnx.proto import to_proto
from halfstep.runtime.engine import compiler_of
from halfstep.runtime.introspect import describe_layers, file_of, profile_layers
from tests.backends.cuda.models import classifier, embedding, linear, with_segment
from tests.models import Net, relative_error, run_onnxruntime
from tests.quantize.models import feed_for, transformer


def test_int8_gives_the_cpus_bits(gpu, tmp_path, monkeypatch):
    tactics = backend.CudaBackend.tactics
    monkeypatch.setattr(backend.CudaBackend, "tactics", lambda *given: tactics(*given)[:2])
    net, model = classifier()
    path, feed = tmp_path / "engine.onnx", net.feed(batch=3)
    engine = halfstep.build(model, path, precision="int8", calib=[net.feed()], device="cuda")

    np.testing.assert_array_equal(engine.run(feed)["y"], halfstep.load(path).run(feed)["y"])
    assert {layer.backend for layer in describe_layers(engine)} == {"cuda"}
    assert "untuned-target" not in [finding.code for finding in halfstep.load(path, device="cuda").findings]


@pytest.mark.parametrize(
    ("precision", "least", "most"), [("fp32", 0, 2e-6), ("tf32", 5e-5, 1e-3), ("bf16", 1e-3, 1e-2)]
)
def test_products_are_as_precise_as_was_asked(gpu, precision, least, most):
    net = Net()
    model, feed = net.model(net.MatMul(net.input("x", [24, 64]), net.weight(64, 40), outputs=["y"])), net.feed()

    result = halfstep.build(model, precision=precision, device="cuda").run(feed)["y"]

    assert least <= relative_error(result, run_onnxruntime(model, feed)["y"]) < most


def test_shapes_share_an_engine_and_results_are_the_callers(gpu):
    net, model = embedding()
    engine = halfstep.load(model, device="cuda")
    feeds = [net.feed(batch=batch) for batch in (2, 9, 2)]

    results = [engine.run(feed) for feed in feeds]
    kept = results[0]["y"]

    for feed, result in zip(feeds, results, strict=True):
        assert relative_error(result["y"], run_onnxruntime(model, feed)["y"]) < 1e-5
    assert engine.run(feeds[2], out=results[0])["y"] is kept
    np.testing.assert_array_equal(kept, results[2]["y"])


def test_a_bad_index_is_reported_and_forgotten(gpu):
    net, model = embedding()
    engine, feed = halfstep.load(model, device="cuda"), net.feed()

    with pytest.raises(DataError, match="index outside"):
        engine.run({"ids": feed["ids"] + 2**40})
    assert relative_error(engine.run(feed)["y"], run_onnxruntime(model, feed)["y"]) < 1e-5


def test_a_bad_index_is_reported_before_a_long_model_ends(gpu):
    net = Net()
    y = net.Gather(net.weight(4, 16), net.input("ids", [2], np.int64))
    for _ in range(17):
        y = net.MatMul(y, net.weight(16, 16))
    model, feed = net.model(y), net.feed()
    engine = halfstep.load(model, device="cuda")

    with pytest.raises(DataError, match="index outside"):
        engine.run({"ids": feed["ids"] + 9})
    assert relative_error(engine.run(feed)[y], run_onnxruntime(model, feed)[y]) < 1e-5


@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0.01), ("fp8", 0.03)])
def test_a_narrow_transformer_joins_its_projections_and_agrees_with_the_cpu(gpu, precision, tolerance, monkeypatch):
    tactics = backend.CudaBackend.tactics
    monkeypatch.setattr(backend.CudaBackend, "tactics", lambda *given: tactics(*given)[:1])
    graph = transformer()
    model, feed = to_proto(graph), feed_for(graph, samples=2)

    engine = halfstep.build(model, precision=precision, calib=feed, device="cuda")

    products = [layer for layer in describe_layers(engine) if layer.kind in ("matmul", "attention")]
    assert [layer.precision for layer in products] == [precision, "fp16", *[precision] * 3]
    assert {"to_q", "to_k", "to_v"} <= set(products[0].nodes)
    assert relative_error(engine.run(feed)["y"], halfstep.load(engine, device="cpu").run(feed)["y"]) < tolerance
    assert {"to_q", "to_k", "to_v"} <= {row.name for row in halfstep.diff(model, engine, data=feed).layers}


def test_fp8_needs_a_gpu_that_has_it(emulated):
    emulated.hardware = emulated.hardware._replace(capability=87)
    graph = transformer()
    with pytest.raises(DeviceError, match=r"has no FP8 arithmetic, which needs compute capability 8\.9"):
        halfstep.build(to_proto(graph), precision="fp8", calib=feed_for(graph), device="cuda")


def test_top_k_stays_on_the_gpu(gpu):
    net = Net()
    model, feed = net.model(*net.TopK(net.input("x", [3, 40]), [5], outputs=2)), net.feed()

    results = halfstep.build(model, device="cuda", no_fallback=True).run(feed)

    for name, expected in run_onnxruntime(model, feed).items():
        np.testing.assert_array_equal(results[name], expected)


@pytest.fixture
def library_attempts(monkeypatch):
    """Offers the libraries for any product, with a PyTorch that cannot start. Lists the attempts to start it."""
    attempts = []

    def cuda_torch():
        attempts.append("start")
        raise OSError("libcudnn.so: cannot open shared object file")

    monkeypatch.setattr(libraries, "are_installed", lambda: True)
    monkeypatch.setattr(libraries, "cuda_torch", cuda_torch)
    monkeypatch.setattr(library, "_FEWEST_MACS", 0)
    return attempts


def prefer_libraries(monkeypatch):
    """As if tuning, here or elsewhere, had chosen them."""

    def tune(backend, network, *settings):
        return {layer.name: backend.tactics(layer)[-1] for layer in network.layers}

    monkeypatch.setattr("halfstep.runtime.tuning.tune", tune)


def test_a_library_that_fails_is_dropped_by_tuning(gpu, library_attempts, tmp_path, monkeypatch):
    tactics = backend.CudaBackend.tactics
    monkeypatch.setattr(backend.CudaBackend, "tactics", lambda *given: [tactics(*given)[at] for at in (0, -1)])

    engine = halfstep.build(linear(16)[1], device="cuda", shapes={"x": (3, 16)}, timing_cache=tmp_path / "timings")

    (chosen,) = file_of(engine).metadata.tactics.values()
    assert len(library_attempts) == 1 and "cublaslt" not in chosen.values()


def test_a_chosen_library_that_fails_yields_to_our_kernels(gpu, library_attempts, monkeypatch):
    prefer_libraries(monkeypatch)
    net, model = linear(16)
    engine, feed = halfstep.build(model, device="cuda", shapes={"x": (3, 16)}), net.feed(batch=3)

    results = [engine.run(feed)["y"] for _ in range(2)]

    assert len(library_attempts) == 1 and profile_layers(engine, feed, 1)[0][0].tactic.startswith("gemm")
    assert relative_error(results[1], run_onnxruntime(model, feed)["y"]) < 1e-5


def test_a_library_whose_sums_do_not_fit_yields_to_our_kernels(emulated, library_attempts, tmp_path, monkeypatch):
    prefer_libraries(monkeypatch)
    net = Net()
    product = net.MatMul(net.input("x", [256, 16]), net.weight(16, 256))
    model, feed = net.model(net.Cast(product, to=10, outputs=["y"])), net.feed()
    halfstep.build(model, tmp_path / "engine.onnx", device="cuda")
    library_attempts.clear()
    gc.collect()
    engine = halfstep.load(tmp_path / "engine.onnx", device="cuda")
    emulated.capacity = emulated.allocated + 350_000  # The result takes 128 kB twice, and FP32 sums 256 kB more.

    assert relative_error(engine.run(feed)["y"], run_onnxruntime(model, feed)["y"]) < 1e-3
    assert not library_attempts


def test_int8_products_are_plain_if_triton_cannot_overlap_them(gpu, monkeypatch):
    compile_kernels, refusals = backend.compile_kernels, []

    def refuse(kernels, *job):
        if any(kernel.overlaps_int8 for kernel in kernels):
            refusals.append(kernels)
            raise compiler.OverlapError("not as expected")
        return compile_kernels(kernels, *job)

    tactics = backend.CudaBackend.tactics
    monkeypatch.setattr(backend.CudaBackend, "tactics", lambda *given: tactics(*given)[:1])
    monkeypatch.setattr(backend, "compile_kernels", refuse)
    monkeypatch.setattr(gpu, "hardware", gpu.hardware._replace(sm_count=2))
    net = Net()
    weights = net.random.integers(-128, 128, (256, 128)).astype(np.int8)
    model = net.model(net.MatMulInteger(net.input("x", [128, 256], np.int8), weights, outputs=["y"]))
    x = net.random.integers(-128, 128, (128, 256)).astype(np.int8)

    result = halfstep.build(model, device="cuda").run({"x": x})["y"]

    np.testing.assert_array_equal(result, x.astype(np.int32) @ weights)
    assert len(refusals) == (gpu.hardware.capability == 90)


def test_a_segment_runs_between_two_graphs_and_is_reported(gpu):
    net, model = with_segment()
    engine, feed = halfstep.load(model, device="cuda"), net.feed()

    results = engine.run(feed)

    for name, expected in run_onnxruntime(model, feed).items():
        np.testing.assert_allclose(results[name], expected, 1e-5)
    assert "onnxruntime-segment" in [finding.code for finding in engine.findings]
    assert all(milliseconds > 0 for _, milliseconds in profile_layers(engine, feed, 1))


def test_threads_share_an_engine(gpu):
    net, model = embedding()
    engine, feeds = halfstep.load(model, device="cuda"), [net.feed(batch=2 + index % 3) for index in range(12)]

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(engine.run, feeds))

    for feed, result in zip(feeds, results, strict=True):
        np.testing.assert_array_equal(result["y"], engine.run(feed)["y"])


def test_kernels_read_an_input_where_it_lies_on_the_gpu(gpu, monkeypatch):
    monkeypatch.setattr("halfstep.backends.cuda.program._WORTH_BINDING", 0)
    net = Net()
    model = net.model(net.MatMul(net.input("x", [24, 64]), net.weight(64, 40), outputs=["y"]))
    engine, feeds = halfstep.load(model, device="cuda"), [net.feed() for _ in range(3)]
    program = compiler_of(engine).prepare(feeds[0])[0]
    monkeypatch.setattr("halfstep.backends.cuda.tensors.current_stream", lambda index: None)
    residents = [compiler_of(engine).backend.resident(feed["x"]) for feed in feeds[:2]]

    for feed, given in zip(feeds, [*residents, feeds[2]["x"]], strict=True):
        result = program.run([given], {"y": np.empty((24, 40), np.float32)})["y"]
        assert relative_error(result, run_onnxruntime(model, feed)["y"]) < 1e-5


def test_a_call_is_one_graph_launch_and_allocates_nothing(emulated):
    net, model = embedding()
    engine, feed = halfstep.load(model, device="cuda:1"), net.feed(batch=1)
    engine.run(feed)
    emulated.calls.clear()

    engine.run(feed)

    assert emulated.calls["cuGraphLaunch"] == 1
    assert not [name for name in emulated.calls if "Alloc" in name or "Create" in name]
    del engine
    gc.collect()
    assert emulated.allocated == 0


def test_running_out_of_memory_is_explained_and_survived(emulated):
    net, model = embedding()
    engine, feed = halfstep.load(model, device="cuda"), net.feed()
    expected = engine.run(feed)["y"]
    emulated.capacity = 1 << 20

    with pytest.raises(DeviceError, match=r"out of memory\. Use a smaller batch"):
        engine.run(net.feed(batch=5000))
    np.testing.assert_array_equal(engine.run(feed)["y"], expected)


def test_a_tactic_that_needs_too_much_shared_memory_yields_to_the_next(emulated, monkeypatch):
    net = Net()
    model, feed = net.model(net.MatMul(net.input("x", [70, 64]), net.weight(64, 70), outputs=["y"])), net.feed()
    (usual,) = describe_layers(halfstep.load(model, device="cuda"))
    compile_kernels, sizes = backend.compile_kernels, iter([1 << 20])
    monkeypatch.setattr(
        backend,
        "compile_kernels",
        lambda *job: {key: each._replace(shared_bytes=next(sizes, 0)) for key, each in compile_kernels(*job).items()},
    )

    engine = halfstep.load(model, device="cuda")

    assert describe_layers(engine)[0].tactic != usual.tactic
    assert relative_error(engine.run(feed)["y"], run_onnxruntime(model, feed)["y"]) < 1e-5


@pytest.mark.parametrize(
    ("device", "change", "message"),
    [
        ("cuda:2", {}, "no card cuda:2. This machine has: cuda:0, cuda:1"),
        ("cuda", {"version": 11080}, "older than CUDA 12.4"),
        ("cuda", {"hardware": driver.Hardware(75, 40, 64 << 10)}, "compute capability 7.5"),
        ("cuda", {"_Init": lambda flags: 100}, "finds no card"),
    ],
)
def test_an_unusable_gpu_is_explained(emulated, device, change, message):
    vars(emulated).update(change)
    with pytest.raises(DeviceError, match=message):
        halfstep.load(embedding()[1], device=device)


def test_a_missing_driver_is_explained(monkeypatch):
    def refuse(name):
        raise OSError(name)

    monkeypatch.setattr(driver.ctypes, "CDLL", refuse)
    with pytest.raises(DeviceError, match=r"no NVIDIA driver.*--device cpu"):
        driver.open_gpu.__wrapped__(0)


def test_a_missing_extra_is_explained(monkeypatch):
    def refuse(name):
        raise compiler.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(compiler.metadata, "version", refuse)
    with pytest.raises(DeviceError, match=r"pip install .*\[cuda\]"):
        compiler.triton_version.__wrapped__()


@pytest.mark.parametrize("device", ["cuda:", "cuda:-1", "cuda:x", "gpu"])
def test_a_misspelt_device_is_refused(device):
    with pytest.raises(UsageError, match="cuda:N"):
        halfstep.load(embedding()[1], device=device)


@pytest.mark.parametrize("order", ["rgb", "bgr"])
def test_raw_pixels_give_the_cpus_results(gpu, order, tmp_path):
    net = Net()
    model = net.model(net.Conv(net.input("x", [2, 3, 6, 5]), net.weight(16, 3, 3, 3), pads=[1] * 4, outputs=["y"]))
    feed, path = {"x": net.random.integers(0, 256, (2, 6, 5, 3), np.uint8)}, tmp_path / "engine.onnx"
    on_cpu = halfstep.build(model, path, precision="int8", calib=feed, raw_input=True, channel_order=order)

    np.testing.assert_array_equal(halfstep.load(path, device="cuda").run(feed)["y"], on_cpu.run(feed)["y"])
