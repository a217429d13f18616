"""What an engine remembers of ranges that were imported or invented."""

from collections.abc import Mapping
from typing import Any

from halfstep.errors import ModelError
from halfstep.findings import Finding
from halfstep.runtime.file import Metadata

INVENTED = "invented_ranges"
IMPORTED = "imported_ranges"


def refuse_invented_ranges(name: str, metadata: Metadata) -> None:
    if metadata.evidence.get(INVENTED):
        raise ModelError(
            f"{name} was built with invented INT8 ranges, so it can be timed but its outputs mean nothing. "
            "Build it again with a calibration cache, or with `halfstep build --precision int8 --calib DATA`."
        )


def range_findings(evidence: Mapping[str, Any]) -> list[Finding]:
    if evidence.get(INVENTED):
        message = "The INT8 ranges are invented, so this engine is for timing only: `run` and `eval` refuse it."
        return [Finding("invented-ranges", message, "Give a calibration cache, or calibrate with `halfstep build`.")]
    if not isinstance(report := evidence.get(IMPORTED), dict):
        return []
    try:
        left = tuple(map(str, report["float_layers"]))
        matched, entries, source, layers = (report[key] for key in ("matched", "entries", "source", "layers"))
    except (KeyError, TypeError) as error:
        raise ModelError(f"The engine's record of its ranges cannot be read ({error!r}). Build it again.") from error
    message = (
        f"{matched} of the {entries} tensors in {source} matched the model. "
        f"{len(left) or 'None'} of its {layers} convolution and linear layers stay float for want of a range."
    )
    advice = "Calibrate with --calib to cover them." if left else "Check the accuracy with `halfstep eval`."
    return [Finding("imported-ranges", message, advice, left)]
