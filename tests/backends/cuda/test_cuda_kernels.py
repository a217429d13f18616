"""Every kernel against the reference: in Triton's interpreter, and with `-m gpu` on a card."""

from functools import partial

import pytest

from halfstep.backends.cuda import source
from halfstep.backends.cuda.backend import CudaBackend
from halfstep.backends.segments import Segments
from halfstep.layers.lower import Lowerer
from tests.backends import checks
from tests.backends.cuda.cases import CASE_NAMES, CUDA_CASE_NAMES, case_named

SLOW_TO_INTERPRET = ("threads", "winograd", "halos", "linear-rows", "largest-sums", "tiles-pointwise", "heads-fp16")


@pytest.fixture
def check(card, monkeypatch):
    """The interpreter is slow, so it tries only the choice by rule, unless a case is about the others."""
    monkeypatch.setattr(checks, "case_named", case_named)
    tactics = CudaBackend.tactics

    def check(name, precision="fp32", **options):
        open_backend = partial(CudaBackend, card=card, precision=precision, processes=4)
        if "Emulated" not in card.name:
            compile_every_tactic(name, open_backend)
        elif any(part in name for part in SLOW_TO_INTERPRET):
            pytest.skip("left to a card")
        else:
            most = 3 if name in ("tiles-linear-fp16", "tiles-3x3-int8") else 1
            monkeypatch.setattr(CudaBackend, "tactics", lambda *given: tactics(*given)[:most])
        checks.check_case(name, open_backend, **options)

    return check


def compile_every_tactic(name, open_backend):
    case, graph = case_named(name)
    backend = open_backend(Segments(graph, 1))
    network = Lowerer(graph, backend.byte_dtype).lower({key: array.shape for key, array in case.given.items()})
    backend.precompile((network, {layer.name: each}) for layer in network.layers for each in backend.tactics(layer))


@pytest.mark.parametrize("name", CASE_NAMES)
def test_every_tactic_agrees_with_the_reference(name, check, card, monkeypatch):
    if name in CUDA_CASE_NAMES:  # With few processors, small layers get the large tiles.
        monkeypatch.setattr(card, "hardware", card.hardware._replace(processors=4 if "small" in name else 2))
    check(name)


@pytest.mark.parametrize("name", ["linear-fp32", "attention-hiding-mask-fp32", "gelu-fp16"])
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
