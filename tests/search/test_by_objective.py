"""`optimize` for the DLA, whose backend gives the search its objective."""

import time

import numpy as np
import pytest

import halfstep
from halfstep.backends.dla.backend import DlaProgram
from halfstep.report.json import plain
from halfstep.report.terminal import terminal_text
from halfstep.search import search
from tests.devices import chain, noise
from tests.diagnose.faults import codes
from tests.models import Net
from tests.search.test_search import interrupt


def test_optimize_takes_int8_on_the_dla_and_reports_no_speed(tmp_path):
    result = halfstep.optimize(
        chain(2), noise(40), device="dla-sim", max_drop=20, threads=1, report=tmp_path / "r.html"
    )
    chosen = plain(result)["candidates"][-1]
    assert (result.chosen, chosen["dla_share"], chosen["median_ms"], chosen["bench"]) == ("int8", 100, None, None)
    for text in (terminal_text(result), (tmp_path / "r.html").read_text()):
        assert "100% of the arithmetic on the DLA" in text and " ms" not in text and "as fast" not in text


def lopsided():
    """The small first layer reads channels of very different sizes, which one INT8 scale cannot hold."""
    net, sizes = Net(), np.float32([1000] + [1] * 7).reshape(8, 1, 1)
    x = net.input("x", ["batch", 8, 12, 12])
    x = net.Conv(x, np.float32(net.random.standard_normal((8, 8, 1, 1)) / sizes), name="touchy")
    return net.model(net.Conv(net.Relu(x), net.weight(8, 8, 3, 3), name="large")), {"x": noise(40)["x"] * sizes}


def test_optimize_widens_to_fp16_what_the_budget_needs_and_stays_on_the_dla():
    result = halfstep.optimize(*lopsided(), device="dla-sim", max_drop=8, threads=1)
    chosen = result.candidates[-1]
    assert result.candidates[1].eval.budget == "missed" and result.chosen == chosen.name
    assert (chosen.widened, chosen.dla_share) == (("touchy",), 100) and chosen.int8_share > 80


def test_optimize_says_when_nothing_on_the_dla_will_do():
    result = halfstep.optimize(chain(1), noise(40), device="dla-sim", max_drop=1e-4, threads=1)
    assert result.chosen == "fp32" and "budget-missed" in [each.code for each in result.findings]
    net = Net()
    model = net.model(net.Erf(net.Conv(net.input("x", ["batch", 8, 12, 12]), net.weight(8, 8, 1, 1))))
    with pytest.raises(halfstep.DeviceError, match="no Erf layer"):
        halfstep.optimize(model, noise(40), device="dla-sim", threads=1)


@pytest.mark.parametrize(
    ("owner", "name", "kept"), [(search.Builder, "calibrate", "fp32"), (search, "evaluate", "int8")]
)
def test_ctrl_c_keeps_the_best_so_far(monkeypatch, owner, name, kept):
    interrupt(monkeypatch, owner, name, 0)
    result = halfstep.optimize(chain(2), noise(40), device="dla-sim", max_drop=20, threads=1)
    assert (result.chosen, "interrupted" in codes(result)) == (kept, True)


@pytest.mark.parametrize(("limit", "kept"), [(0.5, "fp32"), (10, "int8")])
def test_the_time_limit_holds(monkeypatch, limit, kept):
    """On a clock that only running an engine advances."""
    now, run = [0.0], DlaProgram.run

    def slowly(program, *arguments, **options):
        now[0] += 0.02
        return run(program, *arguments, **options)

    monkeypatch.setattr(DlaProgram, "run", slowly)
    for clock in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, clock, lambda: now[0])
    result = halfstep.optimize(chain(2), noise(1000), device="dla-sim", max_drop=20, threads=1, time_limit=limit)
    assert (result.chosen, "time-limit" in codes(result), now[0] <= limit) == (kept, True, True)
