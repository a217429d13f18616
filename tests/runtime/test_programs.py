"""An engine has a handful of programs, whatever shapes it meets."""

import gc
import pickle
import threading
import tracemalloc
import weakref

import numpy as np
import pytest

import halfstep
from halfstep.backends.cpu.backend import CpuBackend
from halfstep.backends.cpu.runtime import launch_table
from halfstep.backends.cpu.runtime.call import CpuCall
from halfstep.errors import DataError
from halfstep.runtime.engine import compiler_of
from halfstep.runtime.introspect import describe_layers, profile_layers
from tests.engines import engine_of
from tests.models import Net, relative_error, run_onnxruntime

POSITIONS = 40


def encoder():
    """Positions come from a Range, as exporters write them, and the result is a mean over a free axis."""
    net = Net()
    x = net.input("x", ["batch", "length", 8])
    places = net.Range(np.int64(0), net.Gather(net.Shape(x), np.int64(1)), np.int64(1))
    x = net.Add(x, net.Gather(net.weight(POSITIONS, 8), places))
    scores = net.MatMul(net.MatMul(x, net.weight(8, 8)), net.Transpose(x, perm=[0, 2, 1]))
    return net.model(net.ReduceMean(net.MatMul(net.Softmax(scores), x), [1], outputs=["y"]))


def decoder():
    """Nothing but the model's arithmetic says that the mask is as long as the cache and the new rows together."""
    net = Net()
    x, past = net.input("x", ["batch", "new", 8]), net.input("past", ["batch", "past", 8])
    present = net.Concat(past, x, axis=1, outputs=["present"])
    scores = net.Add(net.MatMul(x, net.Transpose(present, perm=[0, 2, 1])), net.input("mask", ["batch", 1, "total"]))
    return net.model(net.MatMul(net.Softmax(scores), present, outputs=["y"]), present)


def differences():
    """With one row the result is empty, which takes another program."""
    net = Net()
    x = net.input("x", ["rows", 8])
    return net.model(net.Sub(net.Slice(x, [1], [2**62]), net.Slice(x, [0], [-1]), outputs=["y"]))


def noise(**shapes):
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def step(batch, new, past):
    return noise(x=(batch, new, 8), past=(batch, past, 8), mask=(batch, 1, past + new))


def assert_right(engine, model, feed):
    results = engine.run(feed)
    for name, want in run_onnxruntime(model, feed).items():
        assert results[name].shape == want.shape
        assert not want.size or relative_error(results[name], want) < 1e-5


@pytest.fixture
def compiled(monkeypatch):
    """The networks that are compiled from here on."""
    networks, compile_ = [], CpuBackend.compile
    monkeypatch.setattr(CpuBackend, "compile", lambda *args: networks.append(args[1]) or compile_(*args))
    return networks


@pytest.mark.parametrize("opened", [halfstep.load, halfstep.build, lambda m: pickle.loads(pickle.dumps(engine_of(m)))])
def test_no_call_compiles_even_without_a_range(opened, compiled):
    model = encoder()
    engine = opened(model)
    compiled.clear()
    for batch, length in [(3, 17), (1, 1), (8, 8), (1, POSITIONS), (5, 1), (3, 17), (2, 33)]:
        assert_right(engine, model, noise(x=(batch, length, 8)))
    assert not compiled and len(compiler_of(engine).programs.guarded) == 1


def test_a_cache_grows_from_nothing_in_one_program(compiled):
    model = decoder()
    engine = halfstep.build(model, threads=1, shapes={name: x.shape for name, x in step(1, 1, 5).items()})
    compiled.clear()
    for sizes in [(1, 7, 0), *((1, 1, past) for past in range(7, 70, 9)), (3, 2, 1), (2, 1, 0)]:
        assert_right(engine, model, step(*sizes))
    (guarded,) = compiler_of(engine).programs.guarded
    assert not compiled and "attention" in {layer.core.kind for layer, _ in guarded.program.layers}


def test_loading_prepares_every_program_that_a_range_needs(tmp_path, compiled):
    model, limits = differences(), {"min_shapes": {"x": (0, 8)}, "max_shapes": {"x": (500, 8)}}
    halfstep.build(model, tmp_path / "engine", threads=1, shapes={"x": (20, 8)}, **limits)
    engine = halfstep.load(tmp_path / "engine")
    compiled.clear()
    for rows in (500, 1, 0, 2, 333, 20):
        assert_right(engine, model, noise(x=(rows, 8)))
    assert not compiled and len(compiler_of(engine).programs.guarded) == 3


def test_others_keep_running_and_garbage_is_collected_while_a_program_is_made(monkeypatch):
    model, inside, done, compile_ = differences(), threading.Event(), threading.Event(), CpuBackend.compile
    engine = halfstep.build(model, threads=1, shapes={"x": (20, 8)})

    def slowly(*arguments):
        inside.set()
        done.wait(60)
        return compile_(*arguments)

    monkeypatch.setattr(CpuBackend, "compile", slowly)
    (thread := threading.Thread(target=engine.run, args=[noise(x=(1, 8))])).start()
    assert inside.wait(60)
    for rows in (20, 5, 6):
        assert_right(engine, model, noise(x=(rows, 8)))
    assert thread.is_alive() and gc.isenabled()
    done.set()
    thread.join()


def test_threads_that_share_an_engine_each_get_their_own_shape():
    model = encoder()
    engine, feeds = halfstep.load(model, threads=1), [noise(x=(1 + n % 3, 2 + n, 8)) for n in range(24)]
    expected, wrong = [engine.run(feed)["y"] for feed in feeds], []

    def serve(first):
        for number in [*range(first, len(feeds), 4)] * 20:
            wrong.extend([number] * (not np.array_equal(engine.run(feeds[number])["y"], expected[number])))

    threads = [threading.Thread(target=serve, args=[first]) for first in range(4)]
    for act in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            act(thread)
    assert not wrong


@pytest.mark.parametrize(
    ("model", "good", "bad"),
    [
        (encoder, noise(x=(2, 9, 8)), noise(x=(2, POSITIONS + 1, 8))),
        (encoder, noise(x=(2, 9, 8)), noise(x=(2, 9, 7))),
        (encoder, noise(x=(2, 9, 8)), noise(x=(9, 8))),
        (decoder, step(2, 3, 4), step(2, 3, 4) | noise(mask=(2, 1, 8))),
        (decoder, step(2, 3, 4), step(2, 3, 4) | noise(past=(3, 4, 8))),
    ],
)
def test_a_size_that_does_not_fit_gets_the_exact_programs_message_and_no_kernel(model, good, bad, monkeypatch):
    engine = halfstep.load(model())
    engine.run(good)
    with pytest.raises(DataError) as exact:
        engine_of(model(), "reference").run(bad)
    monkeypatch.setattr(CpuCall, "run_layers", lambda *_: pytest.fail("a kernel was reached"))
    with pytest.raises(DataError) as guarded:
        engine.run(bad)
    assert str(guarded.value) == str(exact.value)


def test_a_size_that_only_a_segment_refuses_gets_that_message_too():
    net = Net()
    model = net.model(net.Det(net.Relu(net.input("x", ["batch", "rows", "columns"]))))
    engine = halfstep.load(model)
    engine.run(noise(x=(2, 3, 3)))
    with pytest.raises(DataError, match=r"The input shapes \(x 2x3x4\) do not fit the model"):
        engine.run(noise(x=(2, 3, 4)))


def test_without_the_fallback_a_foreign_node_on_sizes_is_still_folded():
    net = Net()
    x = net.input("x", ["rows"])
    ones = net.Expand(np.float32(1), net.Shape(x))
    model = net.model(net.Mul(x, net.Atan(ones)))
    engine = halfstep.build(model, threads=1, no_fallback=True)
    for rows in (5, 9):
        assert_right(engine, model, noise(x=(rows,)))


def test_memory_is_flat_however_many_shapes_are_met():
    engine = halfstep.load(encoder(), threads=1)
    feeds = [noise(x=(batch, length, 8)) for batch in range(40, 0, -1) for length in range(POSITIONS, 0, -1)]
    tracemalloc.start()
    try:
        for feed in feeds[:300]:
            engine.run(feed)
        early = tracemalloc.get_traced_memory()[0]
        for feed in feeds[300:]:
            engine.run(feed)
        assert tracemalloc.get_traced_memory()[0] - early < 100_000
    finally:
        tracemalloc.stop()


def test_layers_are_described_and_timed_at_the_shape_that_is_asked_for():
    engine, feed = halfstep.load(encoder(), threads=1), noise(x=(3, 10, 8))
    described = describe_layers(engine, {"x": (3, 10, 8)})
    assert described == [layer for layer, _ in profile_layers(engine, feed, 1)]
    assert [layer.macs for layer in described if layer.macs] == [3 * 10 * 8 * 8, 2 * 3 * 10 * 10 * 8]


@pytest.mark.parametrize("threads", [1, 2])
def test_a_long_layer_goes_on_where_it_gave_way_to_python(threads, monkeypatch):
    net = Net()
    model = net.model(net.Neg(net.MatMul(net.input("x", ["rows", 64]), net.weight(64, 64))), net.Abs("x"))
    monkeypatch.setattr(launch_table, "_in_parts", lambda *_: (1, launch_table.CYCLES_PER_CALL))
    assert_right(halfstep.load(model, threads=threads), model, noise(x=(5000, 64)))


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_row_gives_the_same_bits_among_few_rows_and_among_many(precision):
    net = Net()
    model, x = (
        net.model(net.MatMul(net.input("x", ["rows", 384]), net.weight(384, 200), outputs=["y"])),
        noise(x=(99, 384)),
    )
    engine = halfstep.build(model, threads=1, precision=precision, calib=[x])
    whole = engine.run(x)["y"]
    assert relative_error(whole, run_onnxruntime(model, x)["y"]) < (1e-5 if precision == "fp32" else 0.03)
    for rows in (*range(1, 14), 23, 48, 49):
        np.testing.assert_array_equal(engine.run({"x": x["x"][:rows]})["y"], whole[:rows])


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_sequence_too_long_for_a_narrow_table_reaches_no_kernel(precision, monkeypatch):
    net = Net()
    x = net.input("x", ["length", 64])
    places = net.Range(np.int64(0), net.Gather(net.Shape(x), np.int64(0)), np.int64(1))
    model = net.model(net.MatMul(net.Add(x, net.Gather(net.weight(POSITIONS, 64), places)), net.weight(64, 64)))
    engine = halfstep.build(model, threads=1, precision=precision, calib=[noise(x=(9, 64))])
    monkeypatch.setattr(CpuCall, "run_layers", lambda *_: pytest.fail("a kernel was reached"))
    with pytest.raises(DataError, match=r"\(x 41x64\) do not fit .* index 40 is out of bounds for axis 0 with size 40"):
        engine.run(noise(x=(POSITIONS + 1, 64)))


def test_a_fixed_index_sets_the_least_size_of_a_free_axis(monkeypatch):
    net = Net()
    model = net.model(net.Gather(net.Relu(net.input("x", ["rows", "columns"])), np.array([0, 3, 1]), axis=1))
    engine = halfstep.load(model)
    assert_right(engine, model, noise(x=(2, 4)))
    monkeypatch.setattr(CpuCall, "run_layers", lambda *_: pytest.fail("a kernel was reached"))
    with pytest.raises(DataError, match=r"\(x 2x3\) do not fit .* index 3 is out of bounds for axis 1 with size 3"):
        engine.run(noise(x=(2, 3)))


def test_namesakes_with_different_limits_vary_apart_in_one_program(compiled):
    net = Net()
    x, y = (net.input(name, ["length", 8]) for name in "xy")
    model = net.model(net.MatMul(x, net.Transpose(y)))
    engine = halfstep.build(model, threads=1, max_shapes={"x": (16, 8), "y": (64, 8)})
    compiled.clear()
    for rows, columns in [(3, 50), (16, 1), (1, 64), (7, 7)]:
        assert_right(engine, model, noise(x=(rows, 8), y=(columns, 8)))
    assert not compiled and len(compiler_of(engine).programs.guarded) == 1


@pytest.mark.parametrize("op", ["Gather", "GatherND"])
def test_an_index_that_a_kernel_computes_from_sizes_is_blamed_on_the_shapes(op):
    net = Net()
    x, mask = net.input("x", ["rows", "columns"]), net.input("mask", ["total"])
    rows, columns = (net.Range(np.int64(0), net.Gather(net.Shape(x), np.int64(at)), np.int64(1)) for at in (0, 1))
    places = net.Add(net.Unsqueeze(rows, [1]), columns)
    picked = net.Gather(mask, places) if op == "Gather" else net.GatherND(mask, net.Unsqueeze(places, [2]))
    engine = halfstep.build(model := net.model(net.Mul(x, picked)), threads=1)
    assert_right(engine, model, noise(x=(2, 3), mask=(4,)))
    with pytest.raises(DataError, match=r"\(x 2x3, mask 3\) do not fit .* index 3 is out of bounds"):
        engine.run(noise(x=(2, 3), mask=(3,)))


def test_an_engine_takes_its_terms_with_it():
    engine = halfstep.load(encoder(), threads=1)
    trace = weakref.ref(compiler_of(engine).programs.guarded[0].input_shapes[0][0].trace)
    del engine
    for _ in range(2):  # The first pass runs the finalisers that drop an arena's bindings.
        gc.collect()
    assert trace() is None


def test_a_batch_norm_refuses_one_channel_on_a_free_axis():
    net = Net()
    parts = [np.full(3, 0.5, np.float32)] * 4
    engine = halfstep.build(net.model(net.BatchNormalization(net.input("x", [2, "channels", "width"]), *parts)))
    (y,) = engine.run({"x": np.full((2, 3, 5), 0.5, np.float32)}).values()
    np.testing.assert_allclose(y, 0.5, 1e-6)
    with pytest.raises(DataError, match="do not fit the model"):
        engine.run({"x": np.ones((2, 1, 5), np.float32)})


def test_an_instance_norm_of_one_pixel_gives_its_bias():
    net = Net()
    gain, bias = np.float32([1.5, 2.5]), np.float32([1.1835041, -3])
    engine = halfstep.build(net.model(net.InstanceNormalization(net.input("x", [3, 2, "height", "width"]), gain, bias)))
    for side in (4, 1):
        (y,) = engine.run({"x": np.random.default_rng(0).normal(3, 1, (3, 2, side, side)).astype(np.float32)}).values()
    np.testing.assert_array_equal(y, np.broadcast_to(bias[:, None, None], (3, 2, 1, 1)))


def test_an_arena_grows_in_place_so_that_its_pages_are_not_faulted_in_again():
    net = Net()
    x = net.input("x", ["rows", 64])
    engine = halfstep.build(net.model(net.MatMul(net.Relu(net.MatMul(x, net.weight(64, 64))), net.weight(64, 4))))
    arenas, seen = compiler_of(engine).backend._arenas, []
    for rows in (2000, 4000, 7000):
        engine.run(net.feed(rows=rows))
        arenas.give_back(arena := arenas.borrow())
        seen.append((arena.address, arena.nbytes))
    addresses, sizes = zip(*seen, strict=True)
    assert len(set(addresses)) == 1 and len(set(sizes)) == 3


def test_an_instance_norm_after_a_convolution_of_one_axis_needs_no_transposes():
    net = Net()
    y = net.Conv(net.input("x", [1, 32, "length"]), net.weight(32, 32, 3))
    y = net.Relu(net.InstanceNormalization(y, net.weight(32), net.weight(32)))
    model = net.model(net.Transpose(net.Conv(y, net.weight(32, 32, 3)), perm=[0, 2, 1]))
    engine, feed = halfstep.build(model, shapes={"x": (1, 32, 50)}), net.feed(length=301)
    assert [layer.kind for layer in describe_layers(engine)].count("copy") == 1
    for name, expected in run_onnxruntime(model, feed).items():
        assert relative_error(engine.run(feed)[name], expected) < 1e-5


@pytest.mark.parametrize("op", ["Softmax", "LayerNormalization"])
def test_rows_may_get_shorter_as_a_free_size_grows(op):
    net = Net()
    rest = net.Slice(net.input("x", [3, 40]), net.Shape(net.input("used", ["length"])), [40], [1])
    scale = [net.Expand(np.float32(2), net.Shape(rest, start=1))] if op == "LayerNormalization" else []
    model = net.model(net.node(op, rest, *scale, outputs=["y"]))
    engine = halfstep.build(model, threads=1, no_check=True)
    for feed in (net.feed(length=4), net.feed(length=21)):
        assert relative_error(engine.run(feed)["y"], run_onnxruntime(model, feed)["y"]) < 1e-5
