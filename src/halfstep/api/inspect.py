import os
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from halfstep.arguments.checks import FilePath, check_count
from halfstep.arguments.engines import EngineLike, read_sources
from halfstep.arguments.options import Shapes, TargetOptions, parse_shapes
from halfstep.backends.dla.options import DEVICE as DLA
from halfstep.backends.dla.subgraphs import partition
from halfstep.errors import DataError, ModelError
from halfstep.findings import Finding, ranked
from halfstep.ir.graph import Shape, TensorSpec
from halfstep.measure.figures import Profile
from halfstep.measure.speed.profile import list_layers, time_layers
from halfstep.ops.shapes import default_shapes
from halfstep.results import BuildResult, InspectResult, Tensor
from halfstep.runtime.engine import Engine
from halfstep.runtime.introspect import file_of, layers_of
from halfstep.runtime.range_evidence import range_findings
from halfstep.runtime.synthetic_inputs import synthetic_feed

_REPEATS = 5


def inspect(
    engine: EngineLike,
    *,
    shapes: Shapes | None = None,
    device: str | None = None,
    threads: int | None = None,
    seed: int = 0,
    **options: Unpack[TargetOptions],
) -> InspectResult:
    """An engine's layers with their precisions, tactics and times on made-up inputs, and its stored evidence."""
    check_count("--seed", seed, 0)
    given = parse_shapes("--shapes", shapes)
    (source,) = read_sources([engine], device, threads, options, TargetOptions, for_timing=True)
    chosen = default_shapes(source.file.graph, given or source.file.metadata.shapes)
    opened = source.open()
    if opened.device == DLA:
        return InspectResult(**_description(source.name, opened, chosen, *list_layers(opened, chosen)))
    try:
        profile, findings = time_layers(opened, synthetic_feed(source.file.graph, chosen, seed), _REPEATS)
    except (DataError, ModelError) as error:
        profile, findings = list_layers(opened, chosen)
        message = f"The layers were not timed, as the model refuses made-up inputs: {error}"
        findings.append(
            Finding("not-timed", message, "Give --shapes, or time real samples with `halfstep bench --data`.")
        )
    return InspectResult(**_description(source.name, opened, chosen, profile, findings))


def describe_build(engine: Engine, output: FilePath) -> BuildResult:
    """What the `build` command reports."""
    file = file_of(engine)
    shapes = default_shapes(file.graph, file.metadata.shapes)
    return BuildResult(**_description(os.fspath(output), engine, shapes, *list_layers(engine)))


def _description(
    name: str, engine: Engine, shapes: Mapping[str, Shape], profile: Profile, findings: Sequence[Finding]
) -> dict[str, Any]:
    metadata = file_of(engine).metadata
    subgraphs, transitions = partition(layer for layer, _ in (layers_of(engine, shapes) if profile.layers else ()))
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


def _tensor(spec: TensorSpec) -> Tensor:
    return Tensor(spec.name, spec.dtype.name, spec.shape, spec.min_shape, spec.max_shape)
