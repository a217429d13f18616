"""Saved outputs, which `eval` and `diff` take in an engine's place."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from halfstep.arguments.engines import EngineLike, Source
from halfstep.data.dataset import Dataset, real_rows
from halfstep.data.saved import is_saved, read_saved
from halfstep.errors import UsageError
from halfstep.measure.entrants import Entrant

EngineOrOutputs: TypeAlias = EngineLike | Mapping[str, np.ndarray]


def engines_among(given: Sequence[EngineOrOutputs]) -> list[Any]:
    engines = [each for each in given if not is_saved(each)]
    if given and not engines:
        raise UsageError("Saved outputs need the model that they came from. Give it, or its engine, before them.")
    return engines


def open_entrants(
    given: Sequence[EngineOrOutputs], sources: Sequence[Source], dataset: Dataset, batch: int | None
) -> list[Entrant]:
    """In the order given. `sources` are the engines among them, and saved outputs go by the first one's names."""
    live = [Entrant(source.name, source.open()) for source in sources]
    if len(live) == len(given):
        return live
    model, one = live[0].engine, next(dataset.subset([0]).batches())
    first = real_rows(model.run(one.feed), one)
    if odd := [name for name, value in first.items() if not isinstance(value, np.ndarray) or value.shape[:1] != (1,)]:
        raise UsageError(f"The output '{odd[0]}' has no row for each sample, so saved ones cannot be lined up with it.")
    entrants: list[Entrant] = []
    for place, each in enumerate(given, start=1):
        if not is_saved(each):
            entrants.append(live.pop(0))
            continue
        name = Path(each).name if isinstance(each, str | os.PathLike) else "saved"
        name += f" #{place}" if any(name == other.name for other in entrants + live) else ""
        saved = read_saved(each, name, first, len(dataset), batch or (dataset.batching.fixed if one.size > 1 else None))
        entrants.append(Entrant(name, model, saved))
    return entrants
