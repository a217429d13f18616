"""NonZero and non-maximum suppression on a GPU."""

import pytest

from halfstep.backends.cuda import compiler
from halfstep.lowering.flow.cutting import cut
from halfstep.lowering.lower import Lowerer
from halfstep.passes.load import load_model
from tests.backends.cuda.test_cuda_compiler import GPUS, backend_for
from tests.ops.selections import CASES, check_case


@pytest.mark.parametrize(("name", "feeds"), [("nms-corners", 4), ("nms-many", 1), ("efficient-many", 1)])
def test_results_are_right(name, feeds, gpu):
    check_case(name, "cuda", feeds)


@pytest.mark.parametrize(
    ("name", "feeds"), [("non-zero", 5), ("nms-unlimited", 2), ("efficient", 2), ("batched-pixels", 1)]
)
def test_other_uses_of_the_same_kernels_are_right(name, feeds, emulated):
    check_case(name, "cuda", feeds)


def test_the_kernels_compile():
    backend, kernels = backend_for(GPUS["H100"]), set()
    for name in ("nms-many", "efficient"):
        model, (feed, *_), _ = CASES[name]()
        flow = cut(graph := load_model(model))
        lowerer = Lowerer(flow.steps[0].graph if flow else graph, backend.byte_dtype, abilities=backend.abilities)
        _, planned = backend.plan(lowerer.lower({key: array.shape for key, array in feed.items()}), {})
        ours = (each for each in planned if each.tactic in ("nms", "compaction"))
        kernels |= {launch.kernel for each in ours for launch in each.launches}

    binaries = compiler.compile_kernels(kernels, 90, 1)

    assert len(kernels) >= 7 and all(binaries[kernel].cubin.startswith(b"\x7fELF") for kernel in kernels)
