"""What `inspect` and `build` say of an engine, and what it remembers of `optimize`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from halfstep.findings import Finding, ranked
from halfstep.ir.graph import Shape, TensorSpec
from halfstep.measure.figures import Profile
from halfstep.measure.speed.profile import list_layers
from halfstep.ops.shapes import default_shapes
from halfstep.overwrites import FilePath
from halfstep.report.candidates import evidence_summary
from halfstep.report.json import plain
from halfstep.results import BuildResult, OptimizeResult, Tensor
from halfstep.runtime.engine import Engine
from halfstep.runtime.findings import range_findings
from halfstep.runtime.introspect import backend_of, file_of, layers_of


def describe_build(engine: Engine, output: FilePath) -> BuildResult:
    """What the `build` command reports."""
    file = file_of(engine)
    shapes = default_shapes(file.graph, file.metadata.shapes)
    return BuildResult(**description(os.fspath(output), engine, shapes, *list_layers(engine)))


def description(
    name: str, engine: Engine, shapes: Mapping[str, Shape], profile: Profile, findings: Sequence[Finding]
) -> dict[str, Any]:
    metadata = file_of(engine).metadata
    layers = layers_of(engine, shapes) if profile.layers else []
    subgraphs, transitions = backend_of(engine).partition(layer for layer, _ in layers)
    return vars(profile) | {
        "subgraphs": subgraphs,
        "transitions": transitions,
        "name": name,
        "precision": engine.precision,
        "device": engine.device,
        "threads": engine.threads,
        "inputs": tuple(map(_tensor, engine.inputs)),
        "outputs": tuple(map(_tensor, engine.outputs)),
        "shapes": dict(shapes),
        "task": metadata.task,
        "raw_input": bool(metadata.raw_input),
        "evidence": metadata.evidence,
        "findings": ranked([*findings, *range_findings(metadata.evidence)]),
    }


def stored_evidence(result: OptimizeResult) -> dict[str, Any]:
    """Without the long tables, and without the names of the user's samples and files."""
    candidates = tuple(
        replace(each, layers=(), eval=each.eval and replace(each.eval, changed=())) for each in result.candidates
    )
    brief = replace(result, candidates=candidates, diagnosed=None, layers=(), culprits=(), output=None)
    return {"summary": evidence_summary(result)} | plain(brief)


def _tensor(spec: TensorSpec) -> Tensor:
    return Tensor(spec.name, spec.dtype.name, spec.shape, spec.min_shape, spec.max_shape)
