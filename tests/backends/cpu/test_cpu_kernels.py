import re
from functools import partial

import numpy as np
import pytest

from halfstep.backends.cpu.backend import CpuBackend
from halfstep.backends.cpu.codegen import compiler, jit
from halfstep.backends.cpu.isa import Isa, host_isas, portable, x86_family
from halfstep.backends.cpu.runtime import launch_table
from halfstep.backends.segments import Segments
from halfstep.layers.tensor import U8
from halfstep.lowering.lower import Lowerer
from tests.backends.cases import BY_INSTRUCTION_SET, CASE_NAMES, case_named
from tests.backends.checks import check_case, runs_of
from tests.backends.cpu.instructions import emulating
from tests.models import Net
from tests.sampling import sample

NEWEST = host_isas()[-1]
# LLVM splits vectors that are too wide, so any processor can run the tile shapes of AVX-512.
WIDE = Isa("wide", NEWEST.triple, NEWEST.cpu, tuple(filter(portable(NEWEST.triple).has, NEWEST.features)), 16, 32)
ISAS = host_isas() if NEWEST.lanes == 16 else (*host_isas(), WIDE)
FOREIGN = [*x86_family("x86_64-unknown-linux-gnu"), portable("x86_64-unknown-linux-gnu")]
FOREIGN += [portable("aarch64-unknown-linux-gnu")]
BATCHED = [name for name in CASE_NAMES if name.endswith("int8") and name.startswith(("conv", "depth", "max", "aver"))]
C_LIBRARY = {"memcpy", "memmove", "memset", "sinf", "cosf"}

pytestmark = pytest.mark.usefixtures("any_weights_are_clipped")


def cpu(isa=NEWEST, threads=1):
    return partial(CpuBackend, threads=threads, isa=isa)


def sweep():
    """Every case on the newest instruction set. The others share half, and each takes those that differ most."""
    others = [isa for isa in ISAS if isa != NEWEST]
    yield from ((name, NEWEST) for name in CASE_NAMES)
    for turn, isa in enumerate(others):
        yield from ((name, isa) for name in sample(CASE_NAMES, 2 * max(3, len(others)), turn, BY_INSTRUCTION_SET))


@pytest.mark.parametrize(("name", "isa"), list(sweep()), ids=lambda each: getattr(each, "name", each))
def test_every_tactic_agrees_with_the_reference(name, isa):
    check_case(name, cpu(isa))


@pytest.mark.skipif(NEWEST.name != "avx2", reason="for processors that have AVX2 and no VNNI")
@pytest.mark.parametrize("name", [name for name in BATCHED if "depth" in name] + ["conv-stem-uint8", "halos-uint8"])
def test_the_kernels_for_vnni_agree_when_it_is_emulated(name, monkeypatch):
    check_case(name, cpu(emulating(NEWEST, ["avxvnni"], monkeypatch)))


@pytest.mark.skipif(NEWEST.has("amx-int8"), reason="the real tiles are tested")
@pytest.mark.parametrize("name", ["conv-stem-uint8", "conv-pointwise-uint8", "conv-lines-uint8", "linear-deep-uint8"])
def test_the_kernels_for_amx_agree_when_it_is_emulated(name, monkeypatch):
    monkeypatch.setattr("halfstep.backends.cpu.launch._CYCLES_PER_TASK", 1)
    check_case(name, cpu(emulating(WIDE, ["amx-int8"], monkeypatch), threads=2))


@pytest.mark.parametrize(("name", "threads"), [(name, n) for n in (2, 5) for name in sample(CASE_NAMES, 2, n)])
def test_any_split_among_threads_agrees(name, threads, monkeypatch):
    monkeypatch.setattr("halfstep.backends.cpu.launch._CYCLES_PER_TASK", 1)
    check_case(name, cpu(threads=threads))


@pytest.mark.parametrize("name", BATCHED)
def test_bytes_do_not_depend_on_the_batch(name):
    check_case(name, cpu(), samples=slice(1, 2))


def test_a_depthwise_kernel_does_not_grow_with_its_stride():
    net, x = Net(), np.arange(5 * 4 * 6, dtype=np.float32).reshape(1, 5, 4, 6)
    y = net.Conv(net.input("x", x.shape), np.ones((5, 1, 3, 3), np.float32), group=5, strides=[2, 10**6])
    ((_, outputs),) = runs_of(net.graph(y), {"x": x}, cpu())
    np.testing.assert_array_equal(outputs[y], x[..., :3, :3].sum(axis=(2, 3), keepdims=True))


def test_folding_bytes_takes_away_no_tactic_that_an_engine_may_name():
    net, isa = Net(), next(each for each in FOREIGN if each.has("avx512vnni"))
    graph = net.graph(net.MatMulInteger(net.input("x", [4, 64], U8), np.ones((64, 16), np.int8)))
    (layer,) = Lowerer(graph).lower({"x": (4, 64)}).layers
    offered = CpuBackend(Segments(1), 1, isa).tactics(layer)
    assert {f"matmul_u8s8_{rows}x16_l2_{isa.name}" for rows in (10, 12, 14)} < set(offered)


def undefined_symbols(assembly):
    """The functions that x86 or Arm assembly calls. The large code model loads their addresses first."""
    named = set(re.findall(r"(?:\$|:abs_g\d(?:_nc)?:|\b(?:callq?|bl)\s+)([A-Za-z_]\w*)", assembly))
    return named - set(re.findall(r"^(\w+):", assembly, re.MULTILINE))


@pytest.mark.parametrize("isa", FOREIGN, ids=lambda isa: f"{isa.triple.partition('-')[0]}-{isa.name}")
def test_kernels_compile_for_other_processors_and_call_only_the_c_library(isa, monkeypatch):
    kernels = {}
    monkeypatch.setattr(
        launch_table, "kernel_address", lambda kernel, names, isa: kernels.setdefault((kernel, names), 0)
    )
    for name in (
        "linear-uint8",
        "linear-bf16",
        "linear-gated",
        "max-pool-fp16",
        "conversions-bf16",
        "smooth-functions",
    ):
        case, graph = case_named(name)
        network = Lowerer(graph).lower({key: array.shape for key, array in case.given.items()})
        CpuBackend(Segments(1), 1, isa).compile(network, {})

    called = set()
    for kernel, names in kernels:
        module = compiler.optimized(jit.kernel_code(kernel, names, isa))
        called |= undefined_symbols(compiler.target_machine(isa).emit_assembly(module))
    assert "sinf" in called and called <= C_LIBRARY
