"""The Arm kernels, each on the oldest emulated processor that has its instructions."""

from functools import partial

import numpy as np
import pytest

from halfstep.backends.cpu.backend import CpuBackend
from halfstep.backends.segments import Segments
from halfstep.lowering.lower import Lowerer
from tests.backends.cases import BY_INSTRUCTION_SET, CASE_NAMES, case_named
from tests.backends.checks import check_case
from tests.backends.cpu import arm
from tests.sampling import sample

pytestmark = pytest.mark.skipif(not arm.IS_INSTALLED, reason="needs the Debian packages that .ci/run names")

PROCESSORS = {"generic": "cortex-a53", "neondot": "cortex-a76", "neonfhm": "max"}
PRODUCTS = ("conv", "linear", "batched", "attention")


@pytest.fixture(scope="module")
def guest_of(tmp_path_factory):
    guests = {}

    def guest_of(processor):
        if processor not in guests or not guests[processor].is_alive:
            guests[processor] = arm.Guest(processor, tmp_path_factory.mktemp("arm"))
        return guests[processor]

    yield guest_of
    for guest in guests.values():
        guest.close()


def sweep():
    """Plain NEON stores unsigned bytes and the others signed ones. Only products differ in their instructions."""
    on_bytes = [name for name in CASE_NAMES if name.endswith(("int8", "largest-sums", "quantisation"))]
    yield from ((name, "neondot") for name in sample(CASE_NAMES, 3, 2, BY_INSTRUCTION_SET))
    yield from ((name, "generic") for name in sample(on_bytes, 3, 0, BY_INSTRUCTION_SET))
    yield from ((name, "neonfhm") for name in CASE_NAMES if name.startswith(PRODUCTS) and name.endswith("fp16"))


@pytest.mark.parametrize(
    ("processor", "newest"), [*((each, isa) for isa, each in PROCESSORS.items()), ("a64fx", "generic")]
)
def test_the_instruction_set_is_detected(guest_of, processor, newest):
    """Like Jetson Xavier, A64FX has FP16 arithmetic but no dot product."""
    assert guest_of(processor).isas[-1].name == newest


@pytest.mark.parametrize(("name", "isa"), list(sweep()))
def test_every_tactic_agrees_with_the_reference(name, isa, guest_of, monkeypatch):
    guest = guest_of(PROCESSORS[isa])
    guest.take_over(monkeypatch)
    check_case(name, partial(CpuBackend, threads=1, isa=guest.isas[-1]))


@pytest.mark.parametrize("name", ["depthwise-threads-uint8", "softmax-fp32"])
def test_workers_share_the_tasks(name, guest_of, monkeypatch):
    monkeypatch.setattr("halfstep.backends.cpu.launch._CYCLES_PER_TASK", 1)
    guest = guest_of(PROCESSORS["neondot"])
    guest.take_over(monkeypatch, threads=3)
    check_case(name, partial(CpuBackend, threads=3, isa=guest.isas[-1]))


def test_a_process_may_read_the_clock_that_profiles_use(guest_of, monkeypatch):
    guest, (case, graph) = guest_of(PROCESSORS["neondot"]), case_named("softmax-fp32")
    guest.take_over(monkeypatch)
    backend = CpuBackend(Segments(1), 1, guest.isas[-1])
    network = Lowerer(graph, backend.byte_dtype).lower({key: array.shape for key, array in case.given.items()})
    assert np.sum(backend.compile(network, {}).profile([case.given[spec.name] for spec in graph.inputs])) > 0
