"""A look inside an engine, for the commands. None of it is public."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from halfstep.backends.base import Backend
from halfstep.backends.layout import Copy
from halfstep.backends.overflow import overflow_ignored
from halfstep.ir.graph import Feed, Shape
from halfstep.ir.onnx.mapped import check_unchanged
from halfstep.ir.quantization import CONVERSION_OPS
from halfstep.ir.sizes.solving import at_shapes
from halfstep.layers.kinds import Elementwise, Layer, Segment
from halfstep.ops.shapes import default_shapes
from halfstep.runtime.compiler import shapes_in
from halfstep.runtime.engine import Engine, compiler_of
from halfstep.runtime.file import EngineFile
from halfstep.runtime.findings import reason_for, user_names
from halfstep.runtime.target import Target


@dataclass(frozen=True)
class LayerInfo:
    name: str
    nodes: tuple[str, ...]
    kind: str
    precision: str
    backend: str
    tactic: str
    reason: str
    macs: int
    bytes_moved: int
    conversion: bool
    """Whether the layer only changes a tensor's type or layout."""


def file_of(engine: Engine) -> EngineFile:
    file = compiler_of(engine).file
    check_unchanged(file.graph.constants.values())
    return file


def target_of(engine: Engine) -> Target:
    return compiler_of(engine).target


def backend_of(engine: Engine) -> Backend:
    return compiler_of(engine).backend


def target_name(engine: Engine) -> str:
    return backend_of(engine).target


def attach_evidence(engine: Engine, evidence: dict[str, object]) -> None:
    file = file_of(engine)
    compiler_of(engine).file = replace(
        file, metadata=replace(file.metadata, evidence=file.metadata.evidence | evidence)
    )


def layers_of(engine: Engine, shapes: Mapping[str, Shape] | None = None) -> list[tuple[Layer, str]]:
    """Each layer with its tactic."""
    file, compiler = file_of(engine), compiler_of(engine)
    given = default_shapes(file.graph, file.metadata.shapes if shapes is None else shapes)
    return compiler.layers_at(compiler.in_order(given))


def describe_layers(engine: Engine, shapes: Mapping[str, Shape] | None = None) -> list[LayerInfo]:
    return [_describe(layer, tactic, engine) for layer, tactic in layers_of(engine, shapes)]


def profile_layers(engine: Engine, feed: Feed, repeats: int = 10) -> list[tuple[LayerInfo, float]]:
    """Each layer's median time in milliseconds, measured inside whole runs."""
    program, arrays = compiler_of(engine).prepare(feed)
    with overflow_ignored():
        program.run(arrays)
    times = np.median([program.profile(arrays) for _ in range(repeats)], axis=0) * 1e3
    layers = (_describe(layer, tactic, engine) for layer, tactic in at_shapes(program.layers, shapes_in(arrays)))
    return list(zip(layers, times.tolist(), strict=True))


def _describe(layer: Layer, tactic: str, engine: Engine) -> LayerInfo:
    device = layer.core.runner if isinstance(layer.core, Segment) else engine.device
    device, refusal = backend_of(engine).placement(layer) or (device, "")
    converts = isinstance(layer.core, Elementwise) and all(
        not node.user_names or node.op in CONVERSION_OPS for node in layer.nodes
    )
    return LayerInfo(
        name=layer.name,
        nodes=user_names(layer),
        kind=layer.core.kind,
        precision=layer.precision,
        backend=device,
        tactic=tactic,
        reason=refusal or reason_for(layer, compiler_of(engine).file.metadata),
        macs=layer.macs,
        bytes_moved=layer.bytes_moved,
        conversion=converts or isinstance(layer.core, Copy),
    )
