"""The engines in a comparison. The first is the baseline, and the others answer to its input and output names."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from halfstep.arguments.engines import EngineLike, Source
from halfstep.data.dataset import Dataset, real_rows
from halfstep.data.saved import SavedOutputs, is_saved, read_saved
from halfstep.errors import UsageError
from halfstep.ir.feeds import paired_names
from halfstep.ir.graph import Feed
from halfstep.runtime.engine import Engine

EngineOrOutputs: TypeAlias = EngineLike | Mapping[str, np.ndarray]
"""`eval` and `diff` take saved outputs in an engine's place."""


@dataclass(frozen=True)
class NamedEngine:
    name: str
    engine: Engine
    saved: SavedOutputs | None = None
    """Outputs to score in place of the engine's, which then only describes them."""


def engines_among(given: Sequence[EngineOrOutputs]) -> list[EngineLike]:
    engines = [each for each in given if not (isinstance(each, Mapping) or is_saved(each))]
    if given and not engines:
        raise UsageError("Saved outputs need the model that they came from. Give it, or its engine, before them.")
    return engines


def open_compared(
    given: Sequence[EngineOrOutputs], sources: Sequence[Source], dataset: Dataset, batch: int | None
) -> list[NamedEngine]:
    """In the order given. `sources` are the engines among them, and saved outputs go by the first one's names."""
    live = [NamedEngine(source.name, source.open()) for source in sources]
    if len(live) == len(given):
        return live
    model, one = live[0].engine, next(dataset.subset([0]).batches())
    first = real_rows(model.run(one.feed), one)
    if odd := [name for name, value in first.items() if not isinstance(value, np.ndarray) or value.shape[:1] != (1,)]:
        raise UsageError(f"The output '{odd[0]}' has no row for each sample, so saved ones cannot be lined up with it.")
    opened: list[NamedEngine] = []
    for place, each in enumerate(given, start=1):
        if not is_saved(each):
            opened.append(live.pop(0))
            continue
        name = Path(each).name if isinstance(each, str | os.PathLike) else "saved"
        name += f" #{place}" if any(name == other.name for other in opened + live) else ""
        saved = read_saved(each, name, first, len(dataset), batch or (dataset.batching.fixed if one.size > 1 else None))
        opened.append(NamedEngine(name, model, saved))
    return opened


class Runner(NamedTuple):
    """An engine under the baseline's names."""

    engine: Engine
    inputs: dict[str, str]
    outputs: dict[str, str]
    """Both lead from the baseline's names to the engine's. Outputs that only one of them has are left out."""

    @classmethod
    def of(cls, named: NamedEngine, baseline: NamedEngine) -> "Runner":
        inputs = paired_names(baseline.engine.inputs, named.engine.inputs)
        outputs = paired_names(baseline.engine.outputs, named.engine.outputs)
        lacks_inputs = len(inputs) < len(named.engine.inputs)
        if lacks_inputs or not outputs:
            side = "inputs" if lacks_inputs else "outputs"
            ours, theirs = (", ".join(spec.name for spec in getattr(each.engine, side)) for each in (named, baseline))
            raise UsageError(
                f"{named.name} has the {side} {ours}, but {baseline.name} has {theirs}. Compare engines of one model."
            )
        return cls(named.engine, inputs, outputs)

    def run(self, feed: Feed) -> Feed:
        results = self.engine.run({ours: feed[theirs] for theirs, ours in self.inputs.items()})
        return {theirs: results[ours] for theirs, ours in self.outputs.items()}
