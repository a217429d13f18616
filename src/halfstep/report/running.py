"""Runs every sample for `run`, and counts what is not finite on the way."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from halfstep import progress
from halfstep.data.dataset import Batch, Dataset, Sample, real_rows
from halfstep.findings import Finding, counted
from halfstep.ir.graph import Feed
from halfstep.runtime.engine import Engine
from halfstep.tasks.task import row_of


class BatchResult(NamedTuple):
    batch: Batch
    outputs: Feed
    """With a row for each sample."""

    def by_sample(self) -> Iterator[tuple[Feed, Sample]]:
        self.batch.batching.check_separable()
        return ((row_of(self.outputs, row), sample) for row, sample in enumerate(self.batch.samples))


class Running:
    def __init__(self, engine: Engine, dataset: Dataset, batch: int | None) -> None:
        self._engine, self._dataset, self._batch = engine, dataset, batch
        self._non_finite: Counter[str] = Counter()

    def __iter__(self) -> Iterator[BatchResult]:
        batches = self._dataset.batches(self._batch)
        for batch in progress.track(batches, "Running", len(self._dataset), lambda done: done.count):
            results = real_rows(self._engine.run(batch.feed), batch)
            outputs = {spec.name: _as_rows(results[spec.name], batch.count) for spec in self._engine.outputs}
            floats = {name: value for name, value in outputs.items() if value.dtype.kind == "f"}
            self._non_finite += {name: int(np.count_nonzero(~np.isfinite(value))) for name, value in floats.items()}
            yield BatchResult(batch, outputs)

    @property
    def findings(self) -> Iterator[Finding]:
        for name, count in self._non_finite.items():
            message = f"The output '{name}' has NaN or infinity in {counted(count, 'place')}."
            yield Finding(
                "non-finite", message, "Check the data for NaN. `halfstep diff` finds a layer that overflows."
            )


def _as_rows(output: object, samples: int) -> np.ndarray:
    """An output may be a sequence or a map. Neither .npy nor JSON has bfloat16 or float8."""
    value = np.asarray(output)
    value = value.astype(np.float32) if value.dtype.kind == "V" else value
    return value if value.shape[:1] == (samples,) else np.broadcast_to(value, (samples, *value.shape))
