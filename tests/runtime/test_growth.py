"""Work is counted, not timed. `benchmarks.scaling` measures the same at full size."""

import sys
import tracemalloc

import numpy as np
import pytest

import halfstep
from halfstep.passes.load import load_model
from halfstep.quantize.apply import apply_plan
from halfstep.quantize.calibration.calibrate import calibrate
from halfstep.quantize.planning.planner import Planner
from halfstep.runtime.engine import open_engine
from halfstep.runtime.file import EngineFile
from halfstep.runtime.target import Target
from tests.commands import classifier
from tests.deep_models import SHAPES
from tests.engines import engine_of


def lines_run(work):
    """By file. A loop that is quadratic stands out there long before it does in the total."""
    counts = {}

    def trace(frame, *_):
        counts[frame.f_code.co_filename] = counts.get(frame.f_code.co_filename, 0) + 1
        return trace

    earlier = sys.gettrace()
    sys.settrace(lambda frame, *_: trace if frame.f_globals.get("__name__", "").startswith("halfstep.") else None)
    try:
        work()
    finally:
        sys.settrace(earlier)
    return counts


@pytest.mark.parametrize("shape", SHAPES)
def test_building_is_linear_in_layers(shape):
    def lines(layers):
        net, output = SHAPES[shape](layers)
        model = net.model(output)

        def build():
            graph = load_model(model)
            plan = Planner(graph, calibrate(graph, [net.feed()], 1), "minmax", None, {}).plan("int8")
            open_engine(EngineFile(apply_plan(graph, plan)), Target(threads=1))

        build()  # Emitting a kernel that the cache lacks is no work for each layer.
        return lines_run(build)

    small, large = lines(20), lines(120)
    counted = {file: count for file, count in small.items() if count > 500}
    assert counted and not {file for file, count in counted.items() if large.get(file, 0) > 11 * count}


def test_more_samples_take_no_more_memory():
    engine = engine_of(classifier())

    def peak(count):
        data = {"x": np.random.default_rng(0).standard_normal((count, 3, 8, 8), np.float32)}
        tracemalloc.start()
        try:
            halfstep.eval(engine, engine, data=data, batch=8)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(10)
    assert peak(1000) - peak(100) < 900 * 300  # Little but a digest is kept of each sample, which has 768 bytes.
