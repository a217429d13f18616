"""Runs of layers on one unit, and the tensors that cross between them."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from halfstep.backends.base import Subgraph, Transition
from halfstep.backends.dla.options import ARITHMETICS, DEVICE, DlaOptions
from halfstep.backends.dla.placement import AssignedLayer
from halfstep.findings import Finding
from halfstep.layers.kinds import Layer
from halfstep.layers.tensor import F16, F32, I8, U8, Tensor

_MOST_LOADABLES = 16
_ON_THE_DLA: dict[np.dtype, np.dtype] = {F32: F16, U8: I8}
"""The types in which the DLA would hold what the CPU's kernels store."""


def partition(layers: Iterable[Layer]) -> tuple[tuple[Subgraph, ...], tuple[Transition, ...]]:
    """Each layer joins the earliest subgraph of its unit that has all its inputs."""
    placed = [layer for layer in layers if isinstance(layer, AssignedLayer)]
    groups: list[list[AssignedLayer]] = []
    made_in: dict[Tensor, int] = {}
    crossings: dict[tuple[Tensor, int], Transition] = {}
    for layer in placed:
        sources = {tensor.root: made_in[tensor.root] for tensor in layer.reads if tensor.root in made_in}
        later = range(max(sources.values(), default=0), len(groups))
        home = next((index for index in later if groups[index][0].unit == layer.unit), len(groups))
        if home == len(groups):
            groups.append([])
        groups[home].append(layer)
        made_in.update(dict.fromkeys(layer.outputs, home))
        for tensor, source in sources.items():
            if groups[source][0].unit != layer.unit:
                dtype = _ON_THE_DLA.get(tensor.dtype, tensor.dtype)
                crossings[tensor, home] = Transition(
                    tensor.name, source, home, dtype.name, tensor.size * dtype.itemsize
                )
    subgraphs = (Subgraph(group[0].unit, tuple(each.name for each in group), share(group, placed)) for group in groups)
    return tuple(subgraphs), tuple(crossings.values())


def share(part: Iterable[Layer], whole: Sequence[Layer]) -> float:
    """In per cent of the multiplications, or of the layers if there are none."""
    if total := sum(layer.macs for layer in whole):
        return 100 * sum(layer.macs for layer in part) / total
    return 100 * len(list(part)) / max(len(whole), 1)


def dla_findings(layers: Sequence[Layer], options: DlaOptions) -> Iterator[Finding]:
    subgraphs, transitions = partition(layers)
    if misfits := [layer for layer in layers if isinstance(layer, AssignedLayer) and layer.refusal]:
        largest = max(misfits, key=lambda layer: layer.macs)
        yield Finding(
            "gpu-fallback",
            f"The GPU runs {len(misfits)} of {len(layers)} layers, with {share(misfits, layers):.0f}% of the "
            f"arithmetic, and {len(transitions)} tensor{'s cross' if len(transitions) != 1 else ' crosses'} between "
            f"it and the DLA. The largest is {largest.name}: {largest.refusal}.",
            "`halfstep inspect` gives the rule for each, and the subgraphs.",
            tuple(dict.fromkeys(name for layer in misfits for node in layer.nodes for name in node.user_names)),
        )
    if (loadables := sum(each.backend == DEVICE for each in subgraphs)) > _MOST_LOADABLES:
        yield Finding(
            "dla-loadables",
            f"The DLA's share is cut into {loadables} subgraphs, and one core holds {_MOST_LOADABLES} at once.",
            "Replace the operators that fall back, or expect TensorRT to move more layers to the GPU.",
        )
    yield Finding(
        "simulated",
        f"This is a model of {options.chip.title()}'s DLA, never checked against one. "
        f"Its {options.arithmetic} arithmetic is {ARITHMETICS[options.arithmetic]}.",
        "Give `halfstep diff` outputs saved on the device to learn which arithmetic fits them.",
    )
