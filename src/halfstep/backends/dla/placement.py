"""Which layers the DLA runs, and why the others go to the GPU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from halfstep.backends.dla.arithmetic import simulated
from halfstep.backends.dla.options import DEVICE, GPU, DlaOptions
from halfstep.backends.dla.rules import cite, why_refused
from halfstep.backends.dla.sites import CONVERSIONS, Model, Site
from halfstep.errors import DeviceError
from halfstep.ir.graph import Graph, Node, Shape
from halfstep.ir.quantization import DEQUANTIZE
from halfstep.layers.kinds import Layer, Network
from halfstep.layers.tensor import BYTES, F16, Tensor
from halfstep.ops.shapes import infer

_NARROW = ("fp16", "int8")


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
        forbid_fallback(layers)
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


def forbid_fallback(layers: Sequence[AssignedLayer]) -> None:
    if not (misfits := [layer for layer in layers if layer.refusal]):
        return
    first, others = misfits[0], len(misfits) - 1
    more = f" {others} more layer{'s do' if others > 1 else ' does'} not fit either." if others else ""
    narrow = "Build it with --precision fp16 or int8, or add" if "rule precision" in first.refusal else "Add"
    raise DeviceError(
        f"Layer {first.name!r} does not fit the DLA: {first.refusal}.{more} "
        f"{narrow} --allow-gpu-fallback to give such layers to the GPU."
    )
