import pytest

import halfstep
from halfstep.backends.cuda import peak
from halfstep.measure.figures import GpuTime
from halfstep.measure.speed.gpu import find_bounds, time_on_gpu
from halfstep.measure.speed.roofline import measure_roofline
from halfstep.runtime.engine import open_engine
from halfstep.runtime.file import EngineFile
from halfstep.runtime.target import Target
from tests.backends.cuda.chain_cases import case_named
from tests.backends.cuda.models import embedding

TERABYTE = 1e12


@pytest.mark.parametrize(
    ("copies_ms", "compute_ms", "bytes_moved", "codes"),
    [
        (0.03, 0.012, 1e3, ["enqueue-bound"]),
        (0.1, 1.0, 1e8, []),
        (5.0, 1.0, 1e8, ["transfer-bound"]),
        (0.1, 1.0, 8e8, ["memory-bound"]),
    ],
)
def test_what_bounds_the_time_is_named(copies_ms, compute_ms, bytes_moved, codes):
    time = GpuTime("gpu", 0.005, copies_ms, compute_ms, 8, None)
    assert [each.code for each in find_bounds(time, [(bytes_moved, compute_ms)], TERABYTE)] == codes


def test_a_call_is_taken_apart_and_leaves_the_engine_sound(gpu):
    net, model = embedding()
    engine, feed = halfstep.load(model, device="cuda"), net.feed()
    before = engine.run(feed)["y"]

    time, _ = time_on_gpu(engine, feed)

    assert time.kernels == 2 and min(time.enqueue_ms, time.copies_ms, time.compute_ms) > 0
    assert (engine.run(feed)["y"] == before).all()
    assert time_on_gpu(halfstep.load(model), feed) == (None, [])


def test_a_profile_has_the_gpus_roofline(gpu, monkeypatch):
    monkeypatch.setattr(peak, "_STEPS", 2 if "Emulated" in gpu.name else peak._STEPS)
    case, graph = case_named("separable-int8")
    engine = open_engine(EngineFile(graph), Target(device="cuda"))

    roofline = measure_roofline(engine, case.given, rounds=1)

    assert roofline.isa.startswith("sm_") and set(roofline.peak_gmacs) == {"dp4a", "int8"}
    assert {each.kind: each.product for each in roofline.layers if each.product} == {
        "depthwise": "dp4a",
        "convolution": "int8",
    }
    assert all(each.least_ms > 0 for each in roofline.layers)
