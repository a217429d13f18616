"""Every kernel against the reference: in Triton's interpreter, and with `-m gpu` on a GPU."""

from functools import partial

import pytest

from halfstep.backends.cuda import libraries, source
from halfstep.backends.cuda.backend import CudaBackend
from halfstep.backends.segments import Segments
from halfstep.lowering.lower import Lowerer
from tests.backends import checks
from tests.backends.cuda.cases import CASE_NAMES, CUDA_CASE_NAMES, case_named

SLOW_TO_INTERPRET = (
    "threads",
    "winograd",
    "halos",
    "linear-rows",
    "largest-sums",
    "tiles-pointwise",
    "heads-fp16",
    "library",
)


@pytest.fixture
def check(gpu, monkeypatch):
    """The interpreter is slow, so it tries only the choice by rule, unless a case is about the others."""
    monkeypatch.setattr(checks, "case_named", case_named)
    monkeypatch.setattr(libraries, "TacticError", AssertionError)  # Or our kernels would stand in for a library.
    tactics = CudaBackend.tactics

    def check(name, precision="fp32", **options):
        open_backend = partial(CudaBackend, gpu=gpu, precision=precision, processes=4)
        if name.startswith(("decoder", "matvec")):  # Their other tactics are the GEMM's, which has cases of its own.
            monkeypatch.setattr(CudaBackend, "tactics", lambda *given: tactics(*given)[:1])
        elif "Emulated" not in gpu.name:
            compile_every_tactic(name, open_backend)
        elif any(part in name for part in SLOW_TO_INTERPRET):
            pytest.skip("left to a card")
        else:
            most = 3 if name in ("tiles-linear-fp16", "tiles-3x3-int8") or "strips" in name else 1
            monkeypatch.setattr(CudaBackend, "tactics", lambda *given: tactics(*given)[:most])
        checks.check_case(name, open_backend, **options)

    return check


def compile_every_tactic(name, open_backend):
    case, graph = case_named(name)
    backend = open_backend(Segments(1))
    lowerer = Lowerer(graph, backend.byte_dtype, abilities=backend.abilities)
    network = lowerer.joined(lowerer.lower({key: array.shape for key, array in case.given.items()}))
    backend.precompile((network, {layer.name: each}) for layer in network.layers for each in backend.tactics(layer))


@pytest.mark.parametrize("name", CASE_NAMES)
def test_every_tactic_agrees_with_the_reference(name, check, gpu, monkeypatch):
    if name in CUDA_CASE_NAMES:  # With few SMs, small layers get the large tiles.
        monkeypatch.setattr(
            gpu,
            "hardware",
            gpu.hardware._replace(sm_count=16 if "split" in name or "direct" in name else 4 if "small" in name else 2),
        )
    check(name)


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("split-small-fp16", "split3"),
        ("split-small-int8", "split4"),
        ("direct-small-fp32", "2x8"),
        ("heads-few-keys-fp16", "s2_heads"),
        ("heads-few-keys-fp16", "64x64_w4s2"),
        ("tiles-linear-fp16", "w4s3_tma_persistent_p4"),
        ("tiles-wide-int8", "128x256x128_w8s4_tma_persistent_p4"),
        ("held-int8", "64x64x32_w4s3_x4_regs_held"),
        ("tiles-linear-fp16", "tma_persistent_x2_regs"),
        ("held-int8", "persistent_x3_regs"),
        ("held-fp16", "128x32x16_w4s3_x4_regs_held"),
        ("widened-3x3-int8", "by4"),
        ("widened-strided-int8", "by2"),
        ("widened-stem-int8", "by4"),
    ],
)
def test_tactics_that_no_rule_picks_agree_too(name, part, emulated, monkeypatch):
    emulated.hardware = emulated.hardware._replace(sm_count=16 if "small" in name else 2)
    tactics, used = CudaBackend.tactics, []

    def only_that(*given):
        used.extend(wanted := [each for each in tactics(*given) if part in each])
        return (wanted or tactics(*given))[:1]

    monkeypatch.setattr(checks, "case_named", case_named)
    monkeypatch.setattr(CudaBackend, "tactics", only_that)
    checks.check_case(name, partial(CudaBackend, gpu=emulated.open_gpu(0), precision="fp32", processes=1))
    assert used


@pytest.mark.parametrize("name", ["linear-fp32", "attention-hiding-mask-fp32", "gelu-fp16", "silu-int8"])
def test_fp32_keeps_its_accuracy_inside_a_narrow_engine(name, check):
    check(name, "int8")


@pytest.mark.parametrize("name", ["conv-stem-uint8", "conv-pointwise-uint8", "depthwise-3x3-uint8"])
def test_bytes_do_not_depend_on_the_batch(name, check):
    check(name, samples=slice(1, 2))


@pytest.mark.parametrize(
    "name",
    ["conv-3x3-int8", "stem-fp16", "tiles-linear-bf16", "max-pool-fp16", "reduce-l2", "gather-fp32", "deformable-odd"],
)
def test_wide_indices_agree(name, check, monkeypatch):
    monkeypatch.setattr(source, "MOST_NARROW_INDEX", 0)
    check(name)
