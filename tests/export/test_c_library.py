"""C programs get from an exported library what Python gets from its engine."""

import ctypes
import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import onnx
import pytest

import halfstep
from benchmarks.c_driver import WARNINGS, Driver
from halfstep import ModelError, UsageError
from halfstep.backends.cpu.isa import x86_family
from halfstep.export.c import linking
from halfstep.export.c.targets import TARGETS, feature_bits
from tests import bodies
from tests.backends.cpu import arm
from tests.models import Net
from tests.runtime.state import decoders

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="It needs a C compiler")
BAD_ARGUMENT, BAD_SHAPE, BAD_VALUE, FP16_OVERFLOW, BAD_WEIGHTS, WRONG_DEVICE, NO_MEMORY, IN_USE = range(1, 9)
ODD_NAME = 'x"*/ ??/\n#error @name@ %s\\ é'
is_x86 = platform.machine() == "x86_64"


def program(name):
    return shutil.which(name) or pytest.skip(f"It needs {name}")


def valgrind():
    return [program("valgrind"), "-q", "--error-exitcode=99", "--leak-check=full", "--errors-for-leak-kinds=all"]


def exported(engine, folder, **options):
    halfstep.export(engine, folder, format="c", **options)
    return folder


def assert_same(driver, run, feeds, close=False, **options):
    results = driver.run([feed.values() for feed in feeds], **options)
    assert len(results) == len(feeds) and not driver.process.stderr
    for feed, found in zip(feeds, results, strict=True):
        for array, expected in zip(found, run(feed).values(), strict=True):
            assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
            np.testing.assert_allclose(array, expected, rtol=0, atol=1e-5 if close else 0)
    return results


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    """In INT8. The larger batches are used where the caller has them, and shared among threads."""
    net = Net()
    x = net.Relu(net.Conv(net.input(ODD_NAME, ["batch", 3, 48, 48]), net.weight(16, 3, 3, 3), pads=[1] * 4))
    y = net.Conv(net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), net.weight(16, 16, 3, 3), outputs=["*/ y"])
    limits = {"shapes": {ODD_NAME: (4, 3, 48, 48)}, "max_shapes": {ODD_NAME: (9, 3, 48, 48)}}
    engine = halfstep.build(net.model(y), precision="int8", calib=net.feed(batch=8), threads=2, **limits)
    feeds = [net.feed(batch=batch) for batch in (4, 1, 9, 4, 4, 2)]
    return engine, feeds, exported(engine, tmp_path_factory.mktemp("c") / "vision")


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    net = Net()
    ids = net.input("ids", ["batch", "length"], np.int64)
    x = net.Gather(net.weight(10, 16), ids, name="embed")
    scores = net.Softmax(net.MatMul(x, net.Transpose(x, perm=[0, 2, 1])))
    y = net.MatMul(net.MatMul(scores, x), net.weight(16, 8), outputs=["y"])
    model = net.model(y, net.Shape(scores), net.Identity(np.arange(3.0, dtype=np.float32)), net.Identity(y))
    engine = halfstep.build(model, shapes={"ids": (2, 5)}, threads=1)
    return engine, net, exported(engine, tmp_path_factory.mktemp("c") / "text")


@pytest.mark.parametrize("threads", [0, 1, 2, 3, 40])
def test_outputs_are_pythons_on_any_threads(vision, threads):
    engine, feeds, folder = vision
    assert_same(Driver(folder), engine.run, feeds, threads=threads)


def test_a_cpp_program_runs_changing_shapes(text):
    engine, net, folder = text
    feeds = [net.feed(batch=batch, length=length) for batch, length in [(2, 5), (1, 1), (3, 70), (1, 300), (2, 5)]]
    assert_same(Driver(folder, [program("c++"), "-xc++", "-std=c++11"]), engine.run, feeds)


def test_a_bad_index_or_shape_fails_alone(text, vision):
    engine, net, folder = text
    good, driver = net.feed(), Driver(folder)
    bad, rank, after = driver.run([[good["ids"] + 10], [good["ids"][0]], good.values()])
    assert (bad, rank) == (BAD_VALUE, BAD_SHAPE)
    assert "'embed' was given an index outside" in driver.process.stderr and "has rank 1" in driver.process.stderr
    np.testing.assert_array_equal(after[0], engine.run(good)["y"])
    driver = Driver(vision[2])
    assert driver.run([[np.zeros(shape, np.float32)] for shape in [(10, 3, 48, 48), (1, 4, 48, 48)]]) == [BAD_SHAPE] * 2
    assert "size 10 on axis 0, but the engine takes at most 9" in driver.process.stderr


def test_two_libraries_link_into_one_program_and_names_stay_text(vision, text, tmp_path):
    (tmp_path / "both.c").write_text("""
        #include <stdio.h>
        #include "vision.h"
        #include "text.h"
        int main(void) {
            const halfstep_port ports[] = VISION_INPUT_PORTS;
            halfstep_tensor images = {0, 4, {3, 3, 48, 48}}, ids = {0, 2, {1, 7}}, a[1] = {{0}}, b[4] = {{0}};
            vision_context *vision;
            text_context *text;
            if (vision_create(2, &vision) || text_create(2, &text)) return 1;
            if (vision_output_shapes(vision, &images, a) || text_output_shapes(text, &ids, b)) return 2;
            printf("%d %d %s", (int)a->shape[3], (int)b->shape[1], ports->name);
            vision_destroy(vision);
            text_destroy(text);
            return 0;
        }""")
    options = [each for _, _, at in (vision, text) for each in (f"-I{at}", at / f"lib{at.name}.so", f"-Wl,-rpath,{at}")]
    subprocess.run(["cc", "-std=c99", *WARNINGS, "both.c", *options], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.out"], env={}).decode() == f"22 7 {ODD_NAME}"


def test_cmake_builds_the_example(text, tmp_path):
    subprocess.run(
        [program("cmake"), "-S", text[2], "-B", tmp_path, f"-DCMAKE_C_FLAGS={' '.join(WARNINGS)}"], check=True
    )
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    assert subprocess.check_output([tmp_path / "text_example"], env={}).startswith(b"y: float32[2][5][8]\n")


class Tensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("rank", ctypes.c_int32), ("shape", ctypes.c_int64 * 8))


def tensors(*arrays):
    return (Tensor * len(arrays))(*(Tensor(each.ctypes.data, each.ndim, each.shape) for each in arrays))


def test_bad_arguments_give_codes(vision):
    engine, (feed, *_), folder = vision
    library, context = ctypes.CDLL(str(folder / "libvision.so")), ctypes.c_void_p(1)
    library.vision_error.restype = ctypes.c_char_p
    assert library.vision_create(1, None) == library.vision_create(-1, ctypes.byref(context)) == BAD_ARGUMENT
    assert not context and b"not -1" in library.vision_error(None)
    assert library.vision_create(1, ctypes.byref(context)) == 0
    (x,), (expected,) = feed.values(), engine.run(feed).values()
    y = np.zeros_like(expected)
    good = [context, tensors(x), tensors(y)]
    for missing in range(3):
        arguments = [None if at == missing else each for at, each in enumerate(good)]
        assert library.vision_run(*arguments, None) == library.vision_output_shapes(*arguments) == BAD_ARGUMENT
    assert library.vision_run(*good, context) == library.vision_reset(None) == BAD_ARGUMENT
    for side, array in ((1, x), (2, y)):
        for field, value, code in [
            ("data", None, BAD_ARGUMENT),
            ("data", array.ctypes.data + 1, BAD_ARGUMENT),
            ("data", (y if array is x else x).ctypes.data, BAD_ARGUMENT),
            *(("rank", rank, BAD_SHAPE) for rank in (-1, 3, 9, 2**31 - 1)),
            *(("shape", (size, *array.shape[1:]), BAD_SHAPE) for size in (-4, 2**62)),
            ("shape", (4, 1, *array.shape[2:]), BAD_SHAPE),
        ]:
            arguments = [context, tensors(x), tensors(y)]
            setattr(arguments[side][0], field, value)
            assert library.vision_run(*arguments, None) == code, (side, field, value)
            assert library.vision_error(context)
    assert not y.any() and library.vision_run(*good, None) == 0
    np.testing.assert_array_equal(y, expected)
    library.vision_destroy(context)
    library.vision_destroy(None)


def test_contexts_run_at_once_on_one_mapping(vision):
    engine, feeds, folder = vision
    library, contexts = ctypes.CDLL(str(folder / "libvision.so")), [ctypes.c_void_p() for _ in feeds]

    def serve(context, feed):
        (x,), (expected,) = feed.values(), engine.run(feed).values()
        assert library.vision_create(2, ctypes.byref(context)) == 0
        for _ in range(10):
            y = np.zeros_like(expected)
            assert library.vision_run(context, tensors(x), tensors(y), None) == 0
            np.testing.assert_array_equal(y, expected)

    def mappings():
        with open("/proc/self/maps") as maps:  # noqa: PTH123
            return maps.read().count(str(folder / "vision.weights"))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(serve, contexts, feeds))
    assert mappings() == 1
    for context in contexts:
        library.vision_destroy(context)
    assert mappings() == 0


@pytest.mark.parametrize("fault", ["missing", "empty", "cut", "another's"])
def test_bad_weights_give_a_code(vision, text, tmp_path, fault):
    driver = Driver(shutil.copytree(vision[2], tmp_path / "vision"))
    weights = driver.folder / "vision.weights"
    if fault == "missing":
        weights.unlink()
    else:
        size = weights.stat().st_size
        if fault == "another's":
            shutil.copy(text[2] / "text.weights", weights)
        os.truncate(weights, {"empty": 0, "cut": size - 1}.get(fault, size))
    process = driver.start()
    assert process.returncode == BAD_WEIGHTS and str(weights) in process.stderr


def test_damage_anywhere_in_the_weights_gives_a_code(tmp_path):
    net = Net()
    engine = decoders.untuned(net.model(net.MatMul(net.input("x", [1, 400]), net.weight(400, 400))))
    folder, context = exported(engine, tmp_path / "worn"), ctypes.c_void_p()
    library, content = ctypes.CDLL(str(folder / "libworn.so")), np.memmap(folder / "worn.weights", np.uint8)
    library.worn_error.restype = ctypes.c_char_p
    for number, at in enumerate(np.linspace(100, len(content) - 1, 200).astype(int)):
        content[at] ^= 1 << number % 8
        assert library.worn_create(1, ctypes.byref(context)) == BAD_WEIGHTS, at
        content[at] ^= 1 << number % 8
    assert not context and b"worn.weights is damaged" in library.worn_error(None)
    assert library.worn_create(1, ctypes.byref(context)) == 0
    library.worn_destroy(context)


def test_a_context_in_a_call_refuses_another(vision, tmp_path):
    """The first read of the input faults, so the handler's calls come while the run is under way."""
    (tmp_path / "busy.c").write_text("""
        #include <signal.h>
        #include <stdio.h>
        #include <sys/mman.h>
        #include "vision.h"
        static vision_context *context;
        static float y[16 * 22 * 22];
        static halfstep_tensor input = {0, 4, {1, 3, 48, 48}}, output = {y, 4, {1, 16, 22, 22}};
        static void interrupt(int number) {
            printf("%d %d ", vision_run(context, &input, &output, 0), vision_output_shapes(context, &input, &output));
            printf("%d %s ", vision_reset(context), vision_error(0));
            mprotect(input.data, 1 << 16, PROT_READ);
        }
        int main(void) {
            input.data = mmap(0, 1 << 16, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            signal(SIGSEGV, interrupt);
            return vision_create(1, &context) || vision_run(context, &input, &output, 0) || vision_reset(context);
        }""")
    folder = vision[2]
    options = [f"-I{folder}", folder / "libvision.so", f"-Wl,-rpath,{folder}"]
    subprocess.run(["cc", "busy.c", *options], cwd=tmp_path, check=True)
    printed = subprocess.check_output([tmp_path / "a.out"], text=True, timeout=60)
    assert printed.startswith(f"{IN_USE} {IN_USE} {IN_USE} Another thread is using this context.")


def test_an_fp16_overflow_names_its_layer(tmp_path):
    net = Net()
    hidden = net.Relu(net.MatMul(net.input("x", [1, 8]), np.ones((8, 8), np.float32), name="first"))
    engine = decoders.untuned(net.model(net.MatMul(hidden, net.weight(8, 4), name="second")), precision="fp16")
    driver, small, large = Driver(exported(engine, tmp_path / "half")), *(np.full((1, 8), x, "f4") for x in (1, 1e4))
    failed, (after,) = driver.run([[large], [small]])
    with pytest.raises(halfstep.DataError) as raised:
        engine.run({"x": large})
    assert (failed, driver.process.stderr) == (FP16_OVERFLOW, f"{raised.value}\n")
    np.testing.assert_array_equal(after, *engine.run({"x": small}).values())


@pytest.mark.parametrize("name", ["recurrent", "stacked"])
def test_a_context_holds_state(name, tmp_path):
    engine = decoders.engine_for(name)
    context, feeds, expected = engine.context(), [], []
    for count in (3, 1, 1, 4, 1):
        feeds.append(decoders.feed_for(context, np.random.default_rng(len(feeds)).integers(0, 8, (2, count))))
        expected.append(context.run(feeds[-1]))
    driver, answers = Driver(exported(engine, tmp_path / "stream")), iter(expected)
    clean = assert_same(driver, lambda _: next(answers), feeds, close=True)
    wrong = [
        feeds[1] | {"input_ids": feeds[1]["input_ids"] + 10**6},
        {k: np.vstack([x, x]) for k, x in feeds[1].items()},
    ]
    _, bad_id, bad_batch, after = driver.run([each.values() for each in (feeds[0], *wrong, feeds[1])])
    assert (bad_id, bad_batch) == (BAD_VALUE, BAD_SHAPE)
    np.testing.assert_array_equal(after[0], clean[1][0])
    driver.write_calls([feeds[0].values()])
    assert driver.start(seconds=0.001).returncode == 0  # The first call's mask fits only after a reset.


def test_caches_are_appended_to_in_place_and_grow(tmp_path):
    engine, feeds, expected = decoders.engine_for("sliced positions"), [], []
    context = engine.context()
    for count in (3, 252, 1, 1, 2):
        feeds.append(decoders.feed_for(context, np.random.default_rng(count).integers(0, 8, (2, count))))
        expected.append(context.run(feeds[-1])["logits"])
    driver = Driver(exported(engine, tmp_path / "decoder", target="x86-64-v3" if is_x86 else None))
    bad_id = feeds[3] | {"input_ids": feeds[3]["input_ids"] + 10**6}
    long_mask = feeds[3] | {"attention_mask": feeds[4]["attention_mask"]}
    results = driver.run([each.values() for each in (*feeds[:3], bad_id, long_mask, *feeds[3:])], under=valgrind())
    assert results[3:5] == [BAD_VALUE, BAD_SHAPE], "the first fails as the caches grow"
    for (found,), wanted in zip(results[:3] + results[5:], expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-5)


def detector_model():
    """A branch, and then a count of boxes that the data decides."""
    net = Net()
    boxes, scores = net.input("boxes", [1, "count", 4]), net.input("scores", [1, 2, "count"])
    is_low = net.input("is_low", [], np.bool_)
    scaled, limit = bodies.branch(
        net, is_low, lambda b: [b.Mul(scores, 0.5), b.constant([1.0])], lambda b: [scores, b.constant([2.0, 3.0])], 2
    )
    kept = net.NonMaxSuppression(boxes, scaled, [20], [0.5], [0.4])
    chosen = net.Gather(boxes, net.Gather(kept, 2, axis=1), axis=1)
    feeds = [net.feed(count=count) | {"is_low": np.array(count % 2 == 1)} for count in (30, 1, 2, 57, 30, 30)]
    feeds[-2]["scores"][:] = 0
    feeds[-1]["scores"][:] = np.arange(60).reshape(1, 2, 30) == 7
    return net.model(kept, net.Tanh(chosen), limit), feeds


def test_the_data_decides_branches_and_sizes_with_no_leak_or_bad_access(tmp_path):
    model, feeds = detector_model()
    engine = halfstep.build(model, shapes="boxes:1x30x4,scores:1x2x30", threads=1)
    driver = Driver(exported(engine, tmp_path / "boxes", target="x86-64-v3" if is_x86 else None))
    counts = [len(each[0]) for each in assert_same(driver, engine.run, feeds, close=True)]
    assert counts[0] > 3 and counts[-2:] == [0, 1]
    assert_same(driver, engine.run, feeds, close=True, under=valgrind(), threads=2)


def loops_model():
    """A Scan, and a Loop that swaps its two tensors and stacks one until the data or its limit ends it."""
    net = Net()
    x, goes_on = net.input("x", ["batch", "length", 2]), net.input("goes_on", [], np.bool_)
    body = bodies.Body(net)
    total = body.Add(body.input("total"), body.input("row"))
    ways = {"scan_input_axes": [1], "scan_input_directions": [1], "scan_output_axes": [-1]}
    start = net.ReduceMax(x, [1], keepdims=0)
    last, sums = net.Scan(start, x, body=body.of(total, total), num_scan_inputs=1, outputs=2, **ways)
    body = bodies.Body(net, loop=True)
    a, b = body.input("a"), body.input("b")
    grown = body.Add(body.Add(a, a), body.Cast(body.step, to=onnx.TensorProto.FLOAT))
    step = body.of(body.Less(body.ReduceMax(grown, keepdims=0), 30.0), b, grown, a)
    *_, final, stacked = net.Loop(np.int64(5), goes_on, last, start, body=step, outputs=3, name="doubling")
    sizes = [(2, 3, 0.1, True), (1, 1, 4, True), (3, 2, 99, True), (2, 3, 1, False)]
    feeds = [
        {"x": (1 + net.random.random((batch, length, 2), np.float32) / 9) * scale, "goes_on": np.array(first)}
        for batch, length, scale, first in sizes
    ]
    return net.model(sums, final, net.Neg(stacked)), feeds


def test_loops_carry_scan_and_stack_with_no_leak_or_bad_access(tmp_path):
    model, (*feeds, stopped) = loops_model()
    engine = decoders.untuned(model)
    driver = Driver(exported(engine, tmp_path / "loops", target="x86-64-v3" if is_x86 else None))
    steps = [len(each[2]) for each in assert_same(driver, engine.run, feeds, close=True, under=valgrind())]
    assert steps[0] == 5 > steps[1] > steps[2] == 1
    assert driver.run([stopped.values()]) == [BAD_VALUE] and "'doubling' (Loop) took no step" in driver.process.stderr


@pytest.mark.skipif(not is_x86, reason="It needs x86")
def test_an_x86_level_runs_there_and_is_refused_below(vision, tmp_path):
    engine, feeds, _ = vision
    driver = Driver(exported(engine, tmp_path / "level", target="x86-64-v3"))
    assert_same(driver, engine.run, feeds)
    older = driver.start(under=[program("qemu-x86_64"), "-cpu", "Nehalem"])
    assert older.returncode == WRONG_DEVICE and "for x86-64-v3, and this processor lacks avx2" in older.stderr
    assert_same(driver, engine.run, feeds[:3], under=valgrind(), threads=2)


def test_every_feature_is_checked():
    assert {isa.name for isa in x86_family("")} <= {isa.name for isa in TARGETS.values()}
    for isa in TARGETS.values():
        assert set(isa.features) - {"neon"} <= {name for name, *_ in feature_bits(isa)}


@pytest.mark.skipif(not (arm.IS_INSTALLED and find_spec("ziglang")), reason="It needs QEMU and Zig")
@pytest.mark.parametrize(("target", "processor"), [("aarch64", "cortex-a53"), ("neondot", "cortex-a76")])
def test_an_arm_library_gives_the_same_int8_bytes(vision, tmp_path, target, processor):
    engine, feeds, _ = vision
    driver = Driver(exported(engine, tmp_path / "orin", target=target), linking.find_compiler("aarch64"))
    emulator = [program("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu", "-cpu"]
    assert_same(driver, engine.run, feeds[:2], under=[*emulator, processor], threads=2)
    if target == "neondot":
        older = driver.start(under=[*emulator, "cortex-a53"])
        assert older.returncode == WRONG_DEVICE and "lacks dotprod" in older.stderr


def _foreign(net, x):
    return net.Det(net.Reshape(x, [2, 2]), name="culprit")


def _loop(net, x):
    body = bodies.Body(net, loop=True)
    step = body.of(body.condition, body.Tanh(x))
    return net.Loop(net.input("steps", [], np.int64), None, body=step, name="culprit")


def _growing(net, x):
    body = bodies.Body(net, loop=True)
    step = body.of(body.condition, body.Concat(body.input("carried"), x, axis=0))
    return net.Loop(net.input("steps", [], np.int64), None, x, body=step, name="culprit")


def _unbounded(net, x):
    return net.Range(0, net.Cast(net.ReduceSum(x, keepdims=0), to=onnx.TensorProto.INT64), 1, name="culprit")


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (_foreign, "ONNX Runtime"),
        (_loop, "no constant limit"),
        (_growing, "changes the shape"),
        (_unbounded, "nothing bounds"),
    ],
)
def test_what_c_cannot_run_is_refused_by_name(write, cause, tmp_path):
    net = Net()
    engine = halfstep.load(net.model(write(net, net.input("x", [4]))))
    with pytest.raises(ModelError, match=f"culprit.*{cause}"):
        exported(engine, tmp_path / "refused")
    assert not any(tmp_path.iterdir())


def test_an_output_with_no_bound_is_refused(tmp_path):
    net = Net()
    backwards = net.Slice(net.input("x", [9]), [8], net.input("end", [1], np.int64), [0], [-1], outputs=["y"])
    with pytest.raises(ModelError, match="cannot bound output 'y'"):
        exported(halfstep.load(net.model(backwards)), tmp_path / "refused")


def test_too_much_memory_gives_a_code(tmp_path):
    net = Net()
    square = net.Softmax(net.Mul(x := net.input("x", [1, "n"]), net.Transpose(x)))
    engine = halfstep.build(net.model(net.MatMul(x, square)), shapes="x:1x8", threads=1)
    driver, small = Driver(exported(engine, tmp_path / "square")), net.feed(n=9)
    failed, (after,) = driver.run(
        [[np.ones((1, 20_000), "f4")], small.values()], under=[program("prlimit"), "--as=1000000000"]
    )
    assert failed == NO_MEMORY
    np.testing.assert_array_equal(after, *engine.run(small).values())


def test_a_missing_or_broken_compiler_is_named(text, tmp_path, monkeypatch):
    for name, message in [("no-such-compiler", "not a program"), ("false", "could not build")]:
        monkeypatch.setenv("CC", name)
        with pytest.raises(UsageError, match=message):
            exported(text[0], tmp_path / "lib")
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(linking, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"\.\[c\]"):
        exported(text[0], tmp_path / "lib")
    assert not any(tmp_path.iterdir())


def test_a_plugin_is_refused_by_name(tmp_path):
    @halfstep.plugin("com.example::Roll", outputs=lambda x: [x])
    def roll(x):
        return np.roll(x, 1)

    net = Net()
    engine = halfstep.load(net.model(net.Roll(net.input("x", [4]), domain="com.example", name="odd")), plugins=[roll])
    engine.save(tmp_path / "engine.onnx")
    for given in (engine, tmp_path / "engine.onnx"):
        with pytest.raises(ModelError, match=r"'odd'.*needs a plugin"):
            exported(given, tmp_path / "refused")


def test_a_program_for_each_size_is_refused(tmp_path):
    net = Net()
    x = net.input("x", [1, 1, "height", 4])
    scales = net.Concat([1.0, 1.0], net.Div(8.0, net.Cast(net.Shape(x, start=2), to=onnx.TensorProto.FLOAT)), axis=0)
    with pytest.raises(ModelError, match="a program for each size"):
        exported(halfstep.build(net.model(net.Resize(x, None, scales)), shapes="x:1x1x4x4"), tmp_path / "refused")


@pytest.mark.parametrize(
    ("name", "target", "message"),
    [
        ("3d", None, "starts with a letter"),
        ("m", None, "C library"),
        ("features", None, "C library"),
        ("stdio", None, "C library"),
        ("a", "cuda:sm_72", "cuda:sm_87"),
        ("a", "z80", "aarch64"),
    ],
)
def test_a_bad_name_or_target_is_refused(text, tmp_path, name, target, message):
    with pytest.raises(UsageError, match=message):
        exported(text[0], tmp_path / name, target=target)
