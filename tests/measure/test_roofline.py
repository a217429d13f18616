import re
from types import SimpleNamespace

import numpy as np
import pytest

import halfstep
from halfstep.backends.cpu import peak
from halfstep.backends.cpu.codegen import compiler, jit
from halfstep.backends.cpu.isa import host_isas, x86_family
from halfstep.backends.cpu.kernels.tactics import microkernels_for
from halfstep.backends.cpu.runtime.program import CpuProgram
from halfstep.layers.tensor import BF16, F32, U8
from halfstep.measure.speed.roofline import measure_roofline
from halfstep.report.json import plain
from halfstep.report.terminal import terminal_text
from tests.commands import classifier
from tests.engines import engine_of, network_of
from tests.models import Net

X86 = {isa.name: isa for isa in x86_family("x86_64-unknown-linux-gnu")}


@pytest.mark.parametrize(
    ("isa", "dtype", "instruction", "macs"),
    [
        ("avx2", F32, r"vfmadd\d+ps\s.*ymm", 8),
        ("avx2", U8, r"vpmaddwd\s.*ymm", 16),
        ("avxvnni", U8, r"vpdpbusd\s.*ymm", 32),
        ("avx512", F32, r"vfmadd\d+ps\s.*zmm", 16),
        ("avx512vnni", U8, r"vpdpbusd\s.*zmm", 64),
        ("avx512bf16", BF16, r"vdpbf16ps\s.*zmm", 32),
        ("amx", U8, "tdpbusd", 16 * 16 * 64),
        ("amx", BF16, "tdpbf16ps", 16 * 16 * 32),
    ],
)
def test_a_peak_loop_does_the_products_that_it_counts_and_touches_no_memory(isa, dtype, instruction, macs):
    isa = X86[isa]
    kernel = peak.peak_kernel(microkernels_for(dtype, dtype, isa)[0])
    assembly = compiler.target_machine(isa).emit_assembly(
        compiler.optimized(jit.kernel_code(kernel, ["values", "turns"], isa))
    )
    loop = re.search(r"(\.LBB\w+):\n(.*?)\tj\w+\t\1\n", assembly, re.DOTALL)[2]
    assert len(re.findall(instruction, loop)) * macs == kernel.macs_per_turn(isa)
    assert "(" not in loop


@pytest.mark.parametrize("isa", host_isas(), ids=lambda isa: isa.name)
def test_every_probe_runs(isa):
    products = {product for dtype in (F32, U8, BF16) for product in microkernels_for(dtype, dtype, isa)}
    probes = [*(peak.compute_probe(each, isa, 2) for each in products), *peak.bandwidth_probes([1, 1 << 20], isa, 3)]
    assert all(probe() > 0 for probe in probes)


@pytest.mark.parametrize(("first", "second", "counted"), [(3, 1, 1), (1, 1.25, 1.25), (1, 9, 1)])
def test_a_probe_counts_its_second_burst_unless_that_lost_its_core(first, second, counted, monkeypatch):
    (probe,) = peak.bandwidth_probes([1 << 20], host_isas()[-1], 1)
    monkeypatch.setattr(peak, "time", SimpleNamespace(perf_counter=iter([0, first, 0, second]).__next__))
    assert probe() == (32 << 20) / counted


def test_a_layer_counts_the_products_and_the_unit_of_its_tactic():
    net = Net()
    (layer,) = network_of(net.graph(net.Conv(net.input("x", [1, 16, 10, 10]), net.weight(16, 16, 3, 3)))).layers
    tactics = "conv_f32_14x16_l2_amx", "winograd4_f32_10x16_amx"
    counts = [peak.multiplies_of(layer, tactic, X86["amx"])[1] for tactic in tactics]
    assert counts == [8 * 8 * 16 * 16 * 9, pytest.approx(2 * 2 * 16 * 16 * 36)]

    net = Net()
    (layer,) = network_of(net.graph(net.MatMulInteger(net.input("x", [4, 64], U8), np.ones((64, 32), np.int8)))).layers
    tactics = ("matmul_u8s8_6x32_l1_amx", "matmul_u8s8tile_32x32_l1_amx")
    assert [peak.multiplies_of(layer, each, X86["amx"])[0].name for each in tactics] == ["u8s8", "u8s8tile"]
    assert peak.multiplies_of(layer, "winograd4_s16s16x2_8x16_amx", X86["amx"])[0].name == "s16s16"


def test_limits_follow_from_the_rates(monkeypatch):
    net = Net()
    wide = net.MatMul(net.input("x", [100, 100]), net.weight(100, 100), name="wide")
    thin = net.MatMul(net.input("y", [1, 1000]), net.weight(1000, 50), name="thin")
    monkeypatch.setattr(peak, "compute_probe", lambda *_: lambda: 1e9)
    monkeypatch.setattr(peak, "bandwidth_probes", lambda sizes, *_: [lambda: 1e9] * len(sizes))
    monkeypatch.setattr(CpuProgram, "profile", lambda self, _: [2e-3] * len(self.layers))
    roofline = measure_roofline(engine_of(net.model(wide, thin)), net.feed(), rounds=1)

    first, second = roofline.layers
    assert (first.name, first.bound, second.name, second.bound) == ("thin", "memory", "wide", "compute")
    assert (first.least_ms, first.share_of_peak) == pytest.approx((0.2042, 2.5))
    assert (second.to_win_ms, second.share_of_peak, second.share_of_bandwidth) == pytest.approx((1, 50, 6))
    assert [(each.kind, each.share_of_peak) for each in roofline.kinds] == [("matmul", pytest.approx(26.25))]


def test_pixels_that_are_not_computed_are_not_work(monkeypatch):
    net = Net()
    y = net.Conv(net.input("x", [1, 5, 14, 14]), net.weight(4, 5, 3, 3), pads=[1] * 4, name="conv")
    model = net.model(net.MaxPool(y, kernel_shape=[3, 3], strides=[3, 3]))
    monkeypatch.setattr(peak, "compute_probe", lambda *_: lambda: 1e9)
    monkeypatch.setattr(peak, "bandwidth_probes", lambda sizes, *_: [lambda: 1e9] * len(sizes))
    monkeypatch.setattr(CpuProgram, "profile", lambda self, _: [1e-4] * len(self.layers))
    roofline = measure_roofline(engine_of(model), net.feed(), rounds=1)

    (convolution,) = (layer for layer in roofline.layers if layer.name == "conv")
    assert convolution.share_of_peak == pytest.approx(100 * (12 * 12 * 4 * 5 * 3 * 3) / 1e5)


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_bench_shows_limits_only_where_they_are_measured(device, tmp_path):
    result = halfstep.bench(classifier(), profile=True, rounds=6, threads=1, device=device, report=tmp_path / "r.html")
    shown = ["Of peak" in terminal_text(result), "Of peak" in (tmp_path / "r.html").read_text()]
    assert [*shown, bool(plain(result)["engines"][0]["roofline"])] == [device == "cpu"] * 3
    assert "head" in terminal_text(result)
