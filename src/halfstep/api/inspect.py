import os
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from halfstep.api.checks import FilePath, check_count
from halfstep.api.options import Shapes, TargetOptions, parse_shapes
from halfstep.api.sources import EngineLike, read_sources
from halfstep.backends.dla.options import DEVICE as DLA
from halfstep.backends.dla.subgraphs import partition
from halfstep.compat.range_notes import range_findings
from halfstep.engine.engine import Engine
from halfstep.engine.introspect import file_of, layers_of
from halfstep.errors import DataError, ModelError
from halfstep.findings import Finding
from halfstep.measure.figures import Profile
from halfstep.measure.profile import list_layers, time_layers
from halfstep.measure.synthetic import synthetic_feed
from halfstep.model.graph import Shape, TensorSpec
from halfstep.model.shapes import default_shapes
from halfstep.report.ranking import ranked
from halfstep.report.results import BuildResult, InspectResult, Tensor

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
