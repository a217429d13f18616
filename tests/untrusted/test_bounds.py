"""No CPU kernel leaves its buffers, or the process ends. HALFSTEP_FUZZ multiplies the number of models."""

import os
from functools import partial

import numpy as np
import pytest

import halfstep
from halfstep.backends.cpu.backend import CpuBackend
from halfstep.layers.tensor import F32, Tensor
from tests.backends.cases import CASE_NAMES, WIDE_CASE_NAMES
from tests.backends.checks import check_case
from tests.backends.cpu.instructions import emulating
from tests.backends.cpu.test_cpu_bands import check_bands_with_a_free_batch
from tests.backends.cpu.test_cpu_kernels import ISAS, NEWEST, WIDE, cpu
from tests.backends.other_sizes import check_case_at_other_sizes
from tests.models import Net
from tests.runtime.test_free_graphs import check_free_graph
from tests.runtime.test_random_graphs import GRAPHS
from tests.sampling import sample
from tests.untrusted import kernels

MODELS = 4 * int(os.environ.get("HALFSTEP_FUZZ", "1"))
ONE_FOR_EACH_KERNEL = (
    *("conv-narrow", "winograd-edges-fp32", "winograd-edges-uint8", "linear-deep-fp32", "linear-batched-weights-uint8"),
    *("depthwise-3x3-uint8", "average-pool-fp32", "transposes-uint8", "short-rows", "reduce-mean-uint8", "gather-fp32"),
    *("resize-linear-fp32", "batched-fp32", "attention-added-mask-fp16", "grid-sample-border", "deformable-odd"),
    *("blocks-siblings-many-rows", "blocks-table", "depthwise-rolling-uint8"),
)

pytestmark = pytest.mark.usefixtures("any_weights_are_clipped")


@pytest.mark.parametrize("name", kernels.MODEL_NAMES)
def test_damaged_models(name, monkeypatch):
    for seed in range(MODELS):
        kernels.guard_buffers(monkeypatch, "before" if seed // 2 % 2 else "after")
        kernels.check_damaged_model(name, seed, "cpu")


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("name", kernels.STEERED_BY_INPUTS)
def test_wild_positions(name, side, monkeypatch):
    kernels.guard_buffers(monkeypatch, side)
    kernels.check_wild_positions(name, "cpu")


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("name", [name for name in CASE_NAMES if name.startswith(("winograd-edges", "winograd-1d"))])
def test_patches_that_overhang_an_image(name, side, monkeypatch):
    kernels.guard_buffers(monkeypatch, side)
    check_case(name, partial(CpuBackend, threads=1))


def sweep_at_other_sizes():
    """The cases share out the instruction sets, the sides and the counts of threads."""
    ways = [(isa, side, threads) for threads in (1, 2) for isa in ISAS[::-1] for side in ("after", "before")]
    for turn, name in enumerate(sample(CASE_NAMES, 5, always=ONE_FOR_EACH_KERNEL)):
        yield name, *ways[turn * 7 % len(ways)]


@pytest.mark.parametrize(
    ("name", "isa", "side", "threads"), list(sweep_at_other_sizes()), ids=lambda each: getattr(each, "name", each)
)
def test_every_tactic_at_sizes_that_it_was_not_lowered_for(name, isa, side, threads, monkeypatch):
    monkeypatch.setattr("halfstep.backends.cpu.launch._CYCLES_PER_TASK", 1)
    kernels.guard_buffers(monkeypatch, None if isa.has("amx-int8") else side)
    check_case_at_other_sizes(name, cpu(isa, threads))


class FewerMultiplies(CpuBackend):
    def tactics(self, layer):
        offered = super().tactics(layer)
        return [each for each in offered if "_f32fip_" in each or "_u8s8clip_" in each][:1] or offered[:1]


@pytest.mark.parametrize("isa", [isa for isa in ISAS if isa.name in ("avx2", "avx512")], ids=lambda isa: isa.name)
@pytest.mark.parametrize("name", WIDE_CASE_NAMES)
def test_the_inner_product_and_clipped_weights_at_other_sizes(name, isa, monkeypatch):
    monkeypatch.setattr("halfstep.backends.cpu.launch._CYCLES_PER_TASK", 1)
    kernels.guard_buffers(monkeypatch, "after")
    check_case_at_other_sizes(name, partial(FewerMultiplies, threads=2, isa=isa))


@pytest.mark.parametrize("name", ["conv-stem-uint8", "conv-lines-uint8"])
def test_amx_at_sizes_that_it_was_not_lowered_for(name, monkeypatch):
    """A tile is loaded whole, so it may read past its tensor, as far as the arena has room."""
    kernels.guard_buffers(monkeypatch, None)
    check_case_at_other_sizes(
        name, cpu(NEWEST if NEWEST.has("amx-int8") else emulating(WIDE, ["amx-int8"], monkeypatch))
    )


@pytest.mark.parametrize("seed", GRAPHS or range(8))
def test_random_graphs_with_free_dimensions(seed, monkeypatch):
    kernels.guard_buffers(monkeypatch, "before" if seed // 2 % 2 else "after")
    check_free_graph(seed, "cpu")


@pytest.mark.parametrize("seed", GRAPHS or range(4))
def test_bands_at_batches_that_they_were_not_planned_for(seed, monkeypatch):
    kernels.guard_buffers(monkeypatch, "before" if seed // 2 % 2 else "after")
    check_bands_with_a_free_batch(seed, monkeypatch)


@pytest.mark.parametrize(
    "make",
    [
        lambda n, x: n.Neg(n.Transpose(x, perm=[2, 0, 1])),
        lambda n, x: n.Neg(n.DepthToSpace(x, blocksize=3)),
        lambda n, x: n.Concat(x, n.Slice(x, [0], [1], [1]), axis=2**32 + 1),
        lambda n, x: n.Conv(x, n.weight(2, 4, 1, 1), dilations=[2**62, 1]),
        lambda n, x: n.Conv(x, n.weight(2, 4, 1, 1), pads=[2**20] * 4, strides=[2**20] * 2),
        lambda n, x: n.ConvTranspose(x, n.weight(4, 2, 3, 3, 1)),
        lambda n, x: n.Conv(x, n.weight(1, 1, 1, 1), group=4),
        lambda n, x: n.GatherElements(x, np.zeros((1, 1, 1, 1), np.int64), axis=7),
        lambda n, x: n.Clip(x, 0.0, [1.0, 1.0]),
        lambda n, x: n.Neg(n.SpaceToDepth(x, blocksize=6)),
        lambda n, x: n.QuantizeLinear(x, np.zeros(0, np.float32)),
        lambda n, x: n.Pad(x, [0, 0, 1, 1] * 2, [0.5, 1.0]),
    ],
    ids=lambda _: "",
)
def test_nodes_that_onnxs_shape_rules_let_pass(make):
    net = Net()
    model = net.model(make(net, net.input("x", [1, 4, 5, 6])))
    with pytest.raises(halfstep.HalfstepError):
        halfstep.load(model).run({"x": np.ones((1, 4, 5, 6), np.float32)})


@pytest.mark.parametrize(
    ("view", "arguments"),
    [("reshape", [(2, 4)]), ("transpose", [(0,)]), ("expand", [(2, 4)]), ("expand", [(3,)]), ("slice", [1, range(4)])],
)
def test_a_view_cannot_reach_outside_its_source(view, arguments):
    with pytest.raises(ValueError, match=r"\(2, 3\)"):
        getattr(Tensor("x", (2, 3), F32), view)(*arguments)
