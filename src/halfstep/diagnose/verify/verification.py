"""Checks an engine on this machine: each layer against the reference, and the whole against how it ran when built."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from halfstep import progress
from halfstep.backends.executor import read
from halfstep.backends.overflow import overflow_ignored
from halfstep.diagnose.figures import LayerCheck, OutputCheck
from halfstep.findings import PASTE, Finding, target_in_words
from halfstep.ir.feeds import shapes_of
from halfstep.ir.graph import Feed, Graph
from halfstep.ir.onnx.proto import inner_nodes
from halfstep.layers.kinds import BlockedMatMul, Layer, Network, Remainder, Segment
from halfstep.layers.tensor import BYTES, Tensor
from halfstep.ops.evaluate import draws_noise
from halfstep.ops.operators import OPS
from halfstep.ops.shapes import default_shapes
from halfstep.quantize.formats.table import FORMATS, HALVES, INT4_FORMAT, format_named, format_of_type
from halfstep.runtime.engine import Engine, compiler_of
from halfstep.runtime.findings import user_names
from halfstep.runtime.fingerprint import SEED, Fingerprint, digest, distance, sketch_outputs, stored_fingerprints
from halfstep.runtime.flow.region import RegionRunner, Tensors
from halfstep.runtime.flow.runner import Walker
from halfstep.runtime.introspect import describe_layers, file_of, target_name
from halfstep.runtime.probe import Probe, Stored
from halfstep.runtime.synthetic_inputs import guessed_feeds
from halfstep.runtime.target import SIMULATOR
from halfstep.runtime.trials import Trial, departure, isolated

_TIPPED_STEPS_ALLOWANCE = 30.0
"""How far a whole model's outputs may move, in per cent, where a rounding can tip an INT8 step."""
_NUDGE, _JITTERS = 2.0**-10, 3
_EXACT_STEPS = frozenset(
    ("core", "load", "literal", "cast", "add", "sub", "mul", "div", "at_least", "at_most", "quantize", "shift_right")
)
_BRANCHES = frozenset(("If", "Loop"))
_THRESHOLDS = frozenset(("Less", "LessOrEqual", "Greater", "GreaterOrEqual"))


@dataclass(frozen=True)
class Verification:
    layers: tuple[LayerCheck, ...]
    outputs: tuple[OutputCheck, ...]
    findings: tuple[Finding, ...]


@overflow_ignored()
def verify_engine(engine: Engine, feed: Feed, whole: Feed) -> Verification:
    """`whole` is what the engine gives for `feed`."""
    shapes = shapes_of(feed)
    file, probe = file_of(engine), Probe(engine, shapes)
    checker = _Checker(engine, {info.name: info.tactic for info in describe_layers(engine, shapes)})
    stored, layers = checker.run(probe, probe.inputs(feed)), checker.layers

    allowance = _allowance(file.graph, probe.network, engine.precision)
    if allowance is not None and allowance > FORMATS["fp32"].device_tolerance:
        allowance = max(allowance, _JITTERS * _jitter(engine, feed, whole))
    error, output = distance(probe.outputs(stored), whole)
    prints = stored_fingerprints(file.metadata.evidence)
    against_stored = [check for each in prints if (check := _against(each, engine, allowance))]
    outputs = (OutputCheck("layers", output, error, allowance), *against_stored)
    findings = [*_failures(layers, outputs, target_name(engine)), *([] if against_stored else [_no_evidence(prints)])]
    return Verification(tuple(layers), outputs, tuple(findings))


class _Checker(Walker):
    """After the data has decided a size or a branch, it checks each region that the feed reaches, once."""

    def __init__(self, engine: Engine, tactics: Mapping[str, str]) -> None:
        self._flow, self._tactics, self._is_tf32 = compiler_of(engine).flow, tactics, engine.precision == "tf32"
        self._to_host = compiler_of(engine).backend.arrays.to_host
        self._checked: set[RegionRunner] = set()
        self.layers: list[LayerCheck] = []

    def run(self, probe: Probe, stored: dict[Tensor, Any]) -> dict[Tensor, Any]:
        last_readers = {tensor.root: layer for layer in probe.network.layers for tensor in layer.reads}
        kept = {tensor.root for tensor in probe.network.outputs.values()}
        for layer in progress.track(probe.network.layers, "Checking layers"):
            stored |= probe.run_layer(layer, stored)
            if isinstance(layer.core, Remainder) and self._flow:
                given = (read(tensor, stored) for tensor in layer.inputs)
                self._flow.runner.run(dict(zip(layer.core.input_names, given, strict=True)), self)
            elif not isinstance(layer.core, Segment):
                tactic, wrong = self._tactics.get(layer.name, ""), _departure(layer, stored, self._is_tf32) or None
                self.layers.append(
                    LayerCheck(layer.name, user_names(layer), layer.core.kind, layer.precision, tactic, wrong)
                )
            for root in {tensor.root for tensor in layer.reads if last_readers[tensor.root] is layer} - kept:
                stored.pop(root, None)
        return stored

    def region(self, runner: RegionRunner, tensors: Tensors) -> None:
        if runner not in self._checked:
            self._checked.add(runner)
            call = runner.call_for(tensors)
            probe = Probe(call.compiler, call.compiler.by_name(call.shapes))
            inputs = [*(self._to_host(tensors[name]) for name in runner.region.arrays), *call.blanks]
            self.run(probe, dict(zip(probe.network.inputs, inputs, strict=True)))
        super().region(runner, tensors)


def _departure(layer: Layer, stored: Stored, tf32: bool) -> str:
    given = dict.fromkeys(tensor for tensor in layer.reads if tensor.value is None)
    samples, expected = Trial(isolated(layer), [read(tensor, stored) for tensor in given]).spot_check()
    results = [np.asarray(stored[tensor]) for tensor in layer.outputs]
    return departure(layer, [result[samples] if result.ndim else result for result in results], expected, tf32)


def _allowance(graph: Graph, network: Network, precision: str) -> float | None:
    nodes = [node for node in graph.nodes if node.user_names]
    ops = {node.op for node in nodes} | {inner.op_type for node in nodes for inner in inner_nodes(node)}
    is_discontinuous = any(name in OPS and OPS[name].is_discontinuous for name in ops)
    if is_discontinuous or (ops & _BRANCHES and ops & _THRESHOLDS) or any(map(draws_noise, graph.nodes)):
        return None
    if _can_tip_a_step(network):
        return _TIPPED_STEPS_ALLOWANCE
    formats = [format_of_type(tensor.dtype) for layer in network.layers for tensor in layer.outputs]
    # A half precision shows in the stored types, but TF32 and emulated FP8 do not.
    formats.append(format_named(None if precision in HALVES else precision))
    if any(isinstance(layer.core, BlockedMatMul) and layer.core.rounds_input for layer in network.layers):
        formats.append(INT4_FORMAT)
    return max(each.device_tolerance for each in formats)


def _jitter(engine: Engine, feed: Feed, outputs: Feed) -> float:
    """How far a rounding of the inputs moves the outputs. Some narrow models amplify one without limit."""
    nudged = {name: np.asarray(x * (1 + _NUDGE), x.dtype) if x.dtype.kind == "f" else x for name, x in feed.items()}
    return distance(outputs, engine.run(nudged))[0]


def _can_tip_a_step(network: Network) -> bool:
    """Whether something that differs between devices by a rounding is then quantised. Such steps compound."""
    inexact: set[Tensor] = set()
    for layer in network.layers:
        has_float_core = any(tensor.dtype not in BYTES for tensor in layer.inputs)
        is_smooth = any(step.op not in _EXACT_STEPS for step in layer.epilogue.steps)
        if has_float_core or is_smooth or any(tensor.root in inexact for tensor in layer.reads):
            inexact.update(layer.outputs)
    return any(tensor.dtype in BYTES for tensor in inexact)


def _against(stored: Fingerprint, engine: Engine, allowance: float | None) -> OutputCheck | None:
    default_shapes(file_of(engine).graph, stored.shapes)  # It refuses shapes that the model cannot take.
    guesses = guessed_feeds(file_of(engine).graph, stored.shapes, SEED, fixed=stored.shapes)
    if (feed := next((each for each in guesses if digest(each) == stored.inputs), None)) is None:
        return None
    error, output = distance(stored.outputs, sketch_outputs(engine.run(feed)))
    here = target_name(engine)
    is_other_arithmetic = stored.target != here and any(each.startswith(SIMULATOR) for each in (stored.target, here))
    return OutputCheck(stored.target, output, error, None if is_other_arithmetic else allowance)


def _failures(layers: list[LayerCheck], outputs: tuple[OutputCheck, ...], target: str) -> Iterator[Finding]:
    advice = f"Shrink it for a bug report{PASTE}halfstep repro ENGINE ENGINE --device-a reference"
    if wrong := [layer for layer in layers if layer.departure]:
        first, more = wrong[0], f" So do {len(wrong) - 1} later ones." if len(wrong) > 1 else ""
        message = (
            f"Layer {first.name} with tactic {first.tactic} departs from its definition on {target_in_words(target)}"
        )
        retune = "Building the engine again with a new --timing-cache checks each tactic again."
        yield Finding("layer-departs", f"{message}: {first.departure}.{more}", f"{retune} {advice}", first.nodes)
    for check in outputs:
        if not check.passed:
            built_on = target_in_words(check.against)
            source = "its layers give one at a time" if check.against == "layers" else f"it gave on {built_on}"
            size = f"by {check.error:.3g}%" if math.isfinite(check.error) else "in its shape, NaNs or infinities"
            message = f"Output '{check.output}' differs {size} from what {source}."
            yield Finding("outputs-depart", f"{message} Rounding explains up to {check.allowance:.3g}%.", advice)


def _no_evidence(prints: list[Fingerprint]) -> Finding:
    cause = (
        "This installation makes other inputs from the stored seed"
        if prints
        else "The file holds no outputs from a build"
    )
    message = f"{cause}, so its layers were only compared with their definitions in NumPy."
    return Finding("no-evidence", message, "`halfstep build` stores them, on the machine that you trust.")
