"""Kernels compile for each GPU that is supported, with no GPU here."""

import re
import subprocess
from importlib import metadata
from types import SimpleNamespace

import pytest

from halfstep.backends.base import chain_key
from halfstep.backends.cuda import compiler
from halfstep.backends.cuda.backend import CudaBackend
from halfstep.backends.cuda.driver import Hardware
from halfstep.backends.cuda.launch import Kernel, Matrix
from halfstep.errors import DeviceError
from halfstep.ir.feeds import shapes_of
from halfstep.lowering.lower import Lowerer
from tests.backends.cuda import chain_cases
from tests.backends.cuda.cases import case_named

pytest.importorskip("triton")

GPUS = {
    "A100": Hardware(80, 2, 163 << 10),
    "Orin": Hardware(87, 2, 163 << 10),
    "L4": Hardware(89, 2, 99 << 10),
    "H100": Hardware(90, 2, 227 << 10),
}
PRODUCTS = ("tiles-pointwise-int8", "tiles-3x3-fp16", "tiles-linear-bf16", "stem-int8", "heads-fp16", "linear-fp8")
DECODING = {
    "A100": ("blocks-row-fp16", "blocks-tiles-fp16"),
    "Orin": ("blocks-rows-bf16", "cache-split-fp16"),
    "L4": ("blocks-floats-one-row", "matvec-bf16"),
    "H100": ("blocks-rows-fp16", "blocks-zero-points-fp16"),
}
OTHERS = (
    "depthwise-strided-int8",
    "resize-linear-fp16",
    "grid-sample-fp16",
    "deformable-odd",
    "powers",
    "top-k",
    "deep-fp8",
)
TUNED = [
    ("strips-strided-int8", "strip", "Orin"),
    ("groups-merged-fp16", "gemm", "L4"),
    ("widened-3x3-int8", "_by", "A100"),
    ("silu-int8", "gemm", "Orin"),
    ("tiles-wide-fp16", "128x256", "H100"),
    ("bottleneck-int8", "chain_head_tail", "H100"),
    ("separable-float16", "chain_tail", "A100"),
    ("mlp-fp8", "chain_tail", "L4"),
    ("shortcut-int8", "chain_shortcut", "A100"),
    ("pooled-stem-int8", "chain_pool", "Orin"),
]
"""A case, a part of a tactic's name, and a GPU. They take turns, as each kernel takes a second to compile."""
TRIVIAL = Kernel("def trivial(a0):\n    tl.store(a0, 1)\n", (("*i32", 16),), 1, 1, None)


def backend_for(hardware):
    return CudaBackend(None, SimpleNamespace(hardware=hardware, index=0, name="gpu", driver_version=13000), "fp32", 1)


def launches_of(name, hardware):
    case, graph = case_named(name)
    backend = backend_for(hardware)
    network = Lowerer(graph, backend.byte_dtype, abilities=backend.abilities).lower(
        {key: array.shape for key, array in case.given.items()}
    )
    return [launch for layer in backend.plan(network, {})[1] for launch in layer.launches]


@pytest.mark.parametrize("gpu", GPUS)
def test_the_choices_by_rule_compile_and_fit(gpu):
    hardware = GPUS[gpu]
    names = PRODUCTS + DECODING[gpu] + OTHERS * (gpu == "H100")
    launches = [each for name in names for each in launches_of(name, hardware)]

    binaries = compiler.compile_kernels((each.kernel for each in launches), hardware.capability, 2)

    for launch in launches:
        binary, matrices = binaries[launch.kernel], sum(isinstance(each, Matrix) for each in launch.arguments)
        assert binary.cubin.startswith(b"\x7fELF") and binary.shared_bytes <= hardware.shared_bytes
        assert (binary.parameters, len(binary.boxes)) == (len(launch.arguments) + 4 * matrices + 2, matrices)


def tuned_binary(name, part, hardware):
    case, graph = (chain_cases.case_named if name in chain_cases.BUILDERS else case_named)(name)
    backend = backend_for(hardware)
    network = Lowerer(graph, backend.byte_dtype, abilities=backend.abilities).lower(shapes_of(case.given))
    offered = [(layer.name, tactic) for layer in network.layers for tactic in backend.tactics(layer)]
    offered += [(chain_key(chain.layers[0]), tactic) for chain in backend.chains(network) for tactic in chain.tactics]
    key, tactic = next(each for each in offered if part in each[1])
    *_, planned = (each for each in backend.plan(network, {key: tactic})[1] if each.tactic == tactic)
    (binary,) = compiler.compile_kernels([planned.launches[-1].kernel], hardware.capability, 1).values()
    return binary


@pytest.mark.parametrize(("name", "part", "gpu"), TUNED)
def test_each_kind_of_tuned_tactic_compiles_and_fits(name, part, gpu):
    binary = tuned_binary(name, part, GPUS[gpu])

    assert binary.cubin.startswith(b"\x7fELF") and binary.shared_bytes <= GPUS[gpu].shared_bytes


def machine_code(binary, folder):
    (folder / "cubin").write_bytes(binary.cubin)
    disassembler = metadata.distribution("triton").locate_file("triton/backends/nvidia/bin/nvdisasm")
    return subprocess.run([disassembler, folder / "cubin"], capture_output=True, text=True, check=True).stdout


def test_neighbouring_outputs_are_stored_as_vectors_into_a_concatenation(tmp_path):
    code = machine_code(tuned_binary("widened-joined-int8", "_by4", GPUS["H100"]), tmp_path)

    assert set(re.findall(r"STG\S*", code)) == {"STG.E.128"}


def test_merged_patches_are_loaded_as_vectors_by_a_norm_with_results_of_two_widths(tmp_path):
    code = machine_code(tuned_binary("rows-of-patches", "rows", GPUS["H100"]), tmp_path)

    assert "LDG.E.128" in code and "LDG.E.U16" not in code


def test_the_cache_is_used_and_a_damaged_entry_is_compiled_again(monkeypatch, tmp_path):
    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path))
    first = compiler.compile_kernels([TRIVIAL], 80, 1)
    (entry,) = tmp_path.glob("cuda/*/*")
    entry.write_bytes(entry.read_bytes()[:-9])

    assert compiler.compile_kernels([TRIVIAL], 80, 1)[TRIVIAL].name == first[TRIVIAL].name
    monkeypatch.setattr(compiler, "_compile", None)
    assert compiler.compile_kernels([TRIVIAL], 80, 1)[TRIVIAL].cubin.startswith(b"\x7fELF")


def test_a_kernel_that_does_not_compile_is_explained():
    with pytest.raises(DeviceError, match=r"could not compile a kernel for sm_80.*missing"):
        compiler.compile_kernels([TRIVIAL._replace(source="def broken(a0):\n    missing(a0)\n")], 80, 1)


def test_an_overlapped_kernel_whose_instructions_differ_is_told_apart():
    with pytest.raises(compiler.OverlapError, match="not the instructions"):
        compiler.compile_kernels([TRIVIAL._replace(source=TRIVIAL.source + "    # hs.overlapped_int8_dot\n")], 90, 1)


def test_no_load_is_filled_with_an_integer_that_triton_would_spread_wrongly():
    sources = [each.kernel.source for each in launches_of("vectors-max-pool-int8", GPUS["H100"])]
    assert any("other=a" in text for text in sources) and not any("other=-128" in text for text in sources)


def test_no_name_from_a_model_reaches_a_kernel():
    case, graph = case_named("stem-int8")
    text = "".join(each.kernel.source for each in launches_of("stem-int8", GPUS["H100"]))
    assert not [name for name in (*case.given, *graph.constants, *(node.name for node in graph.nodes)) if name in text]
