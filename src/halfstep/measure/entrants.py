"""The engines in a comparison. The first is the baseline, and the others answer to its input and output names."""

from dataclasses import dataclass

from halfstep.data.saved import SavedOutputs
from halfstep.errors import UsageError
from halfstep.ir.feeds import paired_names
from halfstep.runtime.engine import Engine


@dataclass(frozen=True)
class Entrant:
    name: str
    engine: Engine
    saved: SavedOutputs | None = None
    """Outputs to score in place of the engine's, which then only describes them."""


def input_names(entrant: Entrant, baseline: Entrant) -> dict[str, str]:
    """From the baseline's names to the entrant's."""
    names = paired_names(baseline.engine.inputs, entrant.engine.inputs)
    if len(names) < len(entrant.engine.inputs):
        raise _unrelated("inputs", entrant, baseline)
    return names


def output_names(entrant: Entrant, baseline: Entrant) -> dict[str, str]:
    """From the baseline's names to the entrant's, for the outputs that both have."""
    names = paired_names(baseline.engine.outputs, entrant.engine.outputs)
    if not names:
        raise _unrelated("outputs", entrant, baseline)
    return names


def _unrelated(side: str, entrant: Entrant, baseline: Entrant) -> UsageError:
    ours, theirs = (", ".join(spec.name for spec in getattr(each.engine, side)) for each in (entrant, baseline))
    return UsageError(
        f"{entrant.name} has the {side} {ours}, but {baseline.name} has {theirs}. Compare engines of one model."
    )
