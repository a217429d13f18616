from typing import Unpack

from halfstep.arguments.checks import parse_shapes
from halfstep.arguments.declaration import command
from halfstep.arguments.engines import EngineLike, read_sources
from halfstep.arguments.options import InspectOptions
from halfstep.errors import DataError, ModelError
from halfstep.findings import Finding
from halfstep.measure.speed.profile import list_layers, time_layers
from halfstep.ops.shapes import default_shapes
from halfstep.report.description import description
from halfstep.results import InspectResult
from halfstep.runtime.synthetic_inputs import synthetic_feed

_REPEATS = 5


@command
def inspect(engine: EngineLike, **options: Unpack[InspectOptions]) -> InspectResult:
    """An engine's layers with their precisions, tactics and times on made-up inputs, and its stored evidence."""
    given = parse_shapes("--shapes", options["shapes"])
    (source,) = read_sources([engine], options, for_timing=True)
    chosen = default_shapes(source.file.graph, given or source.file.metadata.shapes)
    opened = source.open()
    if source.target.backend.is_simulated:
        return InspectResult(**description(source.name, opened, chosen, *list_layers(opened, chosen)))
    try:
        profile, findings = time_layers(opened, synthetic_feed(source.file.graph, chosen, options["seed"]), _REPEATS)
    except (DataError, ModelError) as error:
        profile, findings = list_layers(opened, chosen)
        message = f"The layers were not timed, as the model refuses made-up inputs: {error}"
        findings.append(
            Finding("not-timed", message, "Give --shapes, or time real samples with `halfstep bench --data`.")
        )
    return InspectResult(**description(source.name, opened, chosen, profile, findings))
