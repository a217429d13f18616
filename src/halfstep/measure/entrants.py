"""The engines in a comparison. The first is the baseline, and the others answer to its input and output names."""

from collections.abc import Sequence
from dataclasses import dataclass

from halfstep.data.saved import SavedOutputs
from halfstep.engine.engine import Engine
from halfstep.errors import UsageError
from halfstep.model.graph import TensorSpec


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


def paired_names(theirs: Sequence[TensorSpec], ours: Sequence[TensorSpec]) -> dict[str, str]:
    """By name, and then by position if as many are left on both sides."""
    shared = {spec.name for spec in theirs} & {spec.name for spec in ours}
    left = [[spec.name for spec in specs if spec.name not in shared] for specs in (theirs, ours)]
    renamed = dict(zip(*left, strict=True)) if len(left[0]) == len(left[1]) else {}
    return {spec.name: renamed.get(spec.name, spec.name) for spec in theirs if spec.name in shared | set(renamed)}


def _unrelated(side: str, entrant: Entrant, baseline: Entrant) -> UsageError:
    ours, theirs = (", ".join(spec.name for spec in getattr(each.engine, side)) for each in (entrant, baseline))
    return UsageError(
        f"{entrant.name} has the {side} {ours}, but {baseline.name} has {theirs}. Compare engines of one model."
    )
