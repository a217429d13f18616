"""A Jetson's clock and power mode, from a mock of its files."""

import pytest

from halfstep.backends.cuda import clocks
from halfstep.backends.cuda.clocks import Clock, read_clock

GPU, COOLER = "sys/class/devfreq/17000000.gpu", "sys/class/thermal/cooling_device3"
PINNED = {
    "sys/class/devfreq/15340000.vic/cur_freq": "115200000",
    **{f"{GPU}/{name}_freq": "1300500000" for name in ("cur", "min", "max")},
    f"{GPU}/available_frequencies": "306000000 612000000 1300500000",
    f"{COOLER}/type": "devfreq-17000000.gpu",
    f"{COOLER}/cur_state": "0",
    "sys/class/thermal/cooling_device4/type": "pwm-fan",
    "sys/class/thermal/cooling_device4/cur_state": "2",
    "var/lib/nvpmodel/status": "pmode:0000 fmode:quiet",
    "etc/nvpmodel.conf": "# < POWER_MODEL ID=0 NAME=old >\n< POWER_MODEL ID=0 NAME=MAXN >\n"
    "< POWER_MODEL ID=2 NAME=MODE_30W >",
}
CAPPED = {f"{GPU}/{name}_freq": "612000000" for name in ("cur", "min", "max")}
GOVERNED = "a governor that moves it between 306 and 1300 MHz (`jetson_clocks` stops that)"


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, Clock(1300, (), "MAXN")),
        (CAPPED | {"var/lib/nvpmodel/status": "pmode:0002"}, Clock(612, ("its power mode (MODE_30W)",), "MODE_30W")),
        (CAPPED | {f"{COOLER}/cur_state": "1"}, Clock(612, ("heat",), "MAXN")),
        ({f"{GPU}/min_freq": "306000000"}, Clock(1300, (GOVERNED,), "MAXN")),
        ({"var/lib/nvpmodel/status": "pmode:0007"}, Clock(1300, (), "7")),
        ({"var/lib/nvpmodel/status": ""}, Clock(1300, (), None)),
        ({f"{GPU}/cur_freq": "unreadable"}, None),
    ],
)
def test_the_clock_and_what_holds_it_down_are_read(tmp_path, monkeypatch, changes, expected):
    monkeypatch.setattr(clocks, "_from_nvml", lambda gpu: None)
    for name, text in (PINNED | changes).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")

    assert read_clock(None, tmp_path) == expected
    assert read_clock(None, tmp_path / "elsewhere") is None
