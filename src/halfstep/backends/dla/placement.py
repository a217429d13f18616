"""Which layers the DLA runs, why the others go to the GPU, and the subgraphs and shares of the work that result."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from halfstep.backends.base import Subgraph, Transition
from halfstep.backends.dla.arithmetic import simulated
from halfstep.backends.dla.options import ARITHMETICS, DEVICE, GPU, DlaOptions
from halfstep.backends.dla.rules import cite, why_refused
from halfstep.backends.dla.sites import CONVERSIONS, Model, Site
from halfstep.errors import DeviceError
from halfstep.findings import Finding
from halfstep.ir.graph import Graph, Node, Shape
from halfstep.ir.quantization import DEQUANTIZE
from halfstep.layers.kinds import Layer, Network
from halfstep.layers.tensor import BYTES, F16, F32, I8, U8, Tensor
from halfstep.ops.shapes import infer

_NARROW = ("fp16", "int8")
_MOST_LOADABLES = 16
_ON_THE_DLA: dict[np.dtype, np.dtype] = {F32: F16, U8: I8}
"""The types in which the DLA would hold what the CPU's kernels store."""


@dataclass(frozen=True, eq=False)
class AssignedLayer(Layer):
    unit: str
    refusal: str
    """The rule that keeps it off the DLA. A layer that only converts for its readers follows them without one."""

    @property
    def precision(self) -> str:
        own = super().precision
        return "fp16" if self.unit == DEVICE and own == "fp32" else own


def refused_nodes(graph: Graph, shapes: Mapping[str, Shape], options: DlaOptions) -> dict[Node, str]:
    inferred = infer(graph, shapes)
    varying = {spec.name for spec in graph.inputs}
    for node in graph.nodes:
        if not varying.isdisjoint(node.reads):
            varying.update(name for name in node.outputs if name and name not in inferred.values)
    model = Model(graph, inferred, frozenset(varying), options)
    # A DQ or widening Cast is no layer: its readers answer for it, as they do for the conversions that a plan put in.
    sites = [Site(node, model) for node in graph.nodes if not varying.isdisjoint(node.outputs) and _is_judged(node)]
    return {site.node: why for site in sites if (why := why_refused(site))}


def _is_judged(node: Node) -> bool:
    return node.op != DEQUANTIZE and (node.op not in CONVERSIONS or bool(node.user_names))


def assigned(network: Network, refused: Mapping[Node, str], options: DlaOptions, precision: str) -> Network:
    """Each layer on its unit, with that unit's arithmetic. `precision` is what the engine was built for."""
    is_narrow = precision in _NARROW or any(
        t.dtype in (F16, *BYTES) for layer in network.layers for t in layer.reads + layer.outputs
    )
    units: dict[Tensor, str] = {}
    layers = []
    for layer in reversed(network.layers):
        refusal = _refusal(layer, refused, is_narrow)
        if refusal or _computes(layer):
            unit = GPU if refusal else DEVICE
            layer = layer if refusal else simulated(layer, options)
        else:
            unit = next((units[tensor] for tensor in layer.outputs if tensor in units), DEVICE)
        units.update((tensor.root, unit) for tensor in layer.reads if units.get(tensor.root) != DEVICE)
        layers.append(AssignedLayer(**vars(layer), unit=unit, refusal=refusal))
    layers.reverse()
    if not options.gpu_fallback:
        _forbid_fallback(layers)
    return replace(network, layers=tuple(layers))


def _computes(layer: Layer) -> bool:
    return bool(layer.macs) or any(node.user_names and node.op not in CONVERSIONS for node in layer.nodes)


def _refusal(layer: Layer, refused: Mapping[Node, str], is_narrow: bool) -> str:
    """In a narrow engine, a float layer that multiplies no matrices runs in FP16."""
    if node := next((node for node in layer.nodes if node in refused), None):
        return refused[node] if node.name == layer.name else f"{node.name}: {refused[node]}"
    is_wide = layer.precision == "bf16" or (layer.precision not in _NARROW and (layer.macs or not is_narrow))
    if is_wide and _computes(layer):
        return cite(f"it is in {layer.precision.upper()}, and the DLA has only FP16 and INT8", "precision")
    return ""


def _forbid_fallback(layers: Sequence[AssignedLayer]) -> None:
    if not (misfits := [layer for layer in layers if layer.refusal]):
        return
    first, others = misfits[0], len(misfits) - 1
    more = f" {others} more layer{'s do' if others > 1 else ' does'} not fit either." if others else ""
    narrow = "Build it with --precision fp16 or int8, or add" if "rule precision" in first.refusal else "Add"
    raise DeviceError(
        f"Layer {first.name!r} does not fit the DLA: {first.refusal}.{more} "
        f"{narrow} --allow-gpu-fallback to give such layers to the GPU."
    )


def partition(layers: Iterable[Layer]) -> tuple[tuple[Subgraph, ...], tuple[Transition, ...]]:
    """Each layer joins the earliest subgraph of its unit that has all its inputs."""
    placed = _placed(layers)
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
    subgraphs = (Subgraph(group[0].unit, tuple(each.name for each in group), _share(group, placed)) for group in groups)
    return tuple(subgraphs), tuple(crossings.values())


def _share(part: Iterable[Layer], whole: Sequence[Layer]) -> float:
    """In per cent of the multiplications, or of the layers if there are none."""
    if total := sum(layer.macs for layer in whole):
        return 100 * sum(layer.macs for layer in part) / total
    return 100 * len(list(part)) / max(len(whole), 1)


def dla_findings(layers: Sequence[Layer], options: DlaOptions) -> Iterator[Finding]:
    subgraphs, transitions = partition(layers)
    if misfits := [layer for layer in _placed(layers) if layer.refusal]:
        largest = max(misfits, key=lambda layer: layer.macs)
        yield Finding(
            "gpu-fallback",
            f"The GPU runs {len(misfits)} of {len(layers)} layers, with {_share(misfits, layers):.0f}% of the "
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
        f"Its arithmetic (--dla-arithmetic {options.arithmetic}) is {ARITHMETICS[options.arithmetic]}.",
        "`halfstep diff` takes outputs saved on the device, and says which arithmetic fits them.",
    )


class DlaObjective:
    """What `optimize` maximises: the work that stays on the DLA, and then the work that it does in INT8."""

    goal = "keeps most on the DLA"

    def __init__(self, options: DlaOptions) -> None:
        self._may_fall_back = options.gpu_fallback
        self.precisions: Mapping[str, str | None] = {"int8": "fp16", "fp16": "fp32" if options.gpu_fallback else None}
        advice = "Raise --max-drop." if options.gpu_fallback else "Raise --max-drop, or add --allow-gpu-fallback."
        self.budget_missed = Finding("budget-missed", "No engine for the DLA stays within --max-drop.", advice)

    def shares(self, layers: Sequence[Layer]) -> dict[str, float]:
        placed = _placed(layers)
        on_dla = [layer for layer in placed if layer.unit == DEVICE]
        in_int8 = [layer for layer in on_dla if layer.precision == "int8"]
        return {"dla_share": _share(on_dla, placed), "int8_share": _share(in_int8, placed)}

    def refusal(self, layers: Sequence[Layer]) -> str:
        misfit = next((layer for layer in _placed(layers) if layer.refusal), None)
        if misfit is None or self._may_fall_back:
            return ""
        return f"needs --allow-gpu-fallback for {misfit.name}: {misfit.refusal}"

    def require_allowed(self, layers: Sequence[Layer]) -> None:
        if not self._may_fall_back:
            _forbid_fallback(_placed(layers))


def _placed(layers: Iterable[Layer]) -> list[AssignedLayer]:
    return [layer for layer in layers if isinstance(layer, AssignedLayer)]
