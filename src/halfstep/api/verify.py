from typing import Unpack

from halfstep.arguments.checks import parse_shapes
from halfstep.arguments.declaration import command
from halfstep.arguments.engines import EngineLike, read_sources
from halfstep.arguments.options import InspectOptions
from halfstep.backends.overflow import overflow_ignored
from halfstep.diagnose.verify.verification import verify_engine
from halfstep.errors import DataError
from halfstep.findings import ranked
from halfstep.ir.feeds import shapes_of
from halfstep.ops.shapes import default_shapes
from halfstep.results import VerifyResult
from halfstep.runtime.introspect import target_name
from halfstep.runtime.synthetic_inputs import accepted_feed


@command
@overflow_ignored()
def verify(engine: EngineLike, **options: Unpack[InspectOptions]) -> VerifyResult:
    """Check on made-up inputs that an engine computes here what it should. A departure clears `passed`."""
    given = parse_shapes("--shapes", options["shapes"])
    (source,) = read_sources([engine], options)
    chosen = default_shapes(source.file.graph, given or source.file.metadata.shapes)
    opened = source.open()
    try:
        feed, outputs = accepted_feed(opened, chosen, options["seed"], fixed=given, roomy=True)
    except DataError as error:
        raise DataError(
            f"{source.name} refuses every made-up input. {error} Give --shapes, or check it on your own data with "
            "`halfstep repro ENGINE ENGINE --device-a reference --check --data DATA`."
        ) from error
    found = verify_engine(opened, feed, outputs)
    first = next((layer for layer in found.layers if layer.departure), None)
    notes = [finding for finding in opened.findings if finding.code in ("untuned-target", "simulated")]
    return VerifyResult(
        name=source.name,
        target=target_name(opened),
        shapes=shapes_of(feed),
        layers=found.layers,
        first_departure=first,
        outputs=found.outputs,
        passed=first is None and all(check.passed for check in found.outputs),
        findings=ranked([*found.findings, *notes]),
    )
