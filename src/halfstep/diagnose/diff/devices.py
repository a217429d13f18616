"""What `diff` adds when its two sides ran on different devices."""

from collections.abc import Iterator, Sequence

import numpy as np

from halfstep import progress
from halfstep.arguments.engines import Source
from halfstep.backends.overflow import overflow_ignored
from halfstep.data.dataset import Dataset, run_dataset
from halfstep.data.saved import SavedOutputs
from halfstep.diagnose.diff.arithmetic_fit import Fit, fit_arithmetics
from halfstep.diagnose.diff.drift import VALUES_COMPARED, Drift, Sides, measure_drift, without_rounding
from halfstep.diagnose.sample_budget import affordable
from halfstep.findings import Finding
from halfstep.ir.graph import Feed
from halfstep.measure.named_engines import NamedEngine
from halfstep.runtime.engine import Engine, open_engine
from halfstep.runtime.file import EngineFile
from halfstep.runtime.fingerprint import is_numeric
from halfstep.runtime.introspect import layers_of
from halfstep.runtime.target import Target

_MOST_DRIFT_SAMPLES = 32
_MOST_FIT_SAMPLES = 512


def few_samples(engine: Engine, dataset: Dataset) -> int | None:
    """A count for layer comparisons, if one sample's tensors are so large that more would only cost time."""
    values = sum(tensor.size for layer, _ in layers_of(engine, dataset.shapes) for tensor in layer.outputs)
    size = next(dataset.batches()).size
    return size if values > VALUES_COMPARED else None


@overflow_ignored()
def drift_between(
    sources: Sequence[Source],
    engines: Sequence[Engine],
    float_model: EngineFile | None,
    dataset: Dataset,
    batch: int | None,
) -> Drift:
    """If just one side is simulated, that side is run under each arithmetic too."""
    a, b = engines
    arithmetics = {}
    if len(simulated := [side for side, source in enumerate(sources) if source.target.backend.is_simulated]) == 1:
        source, engine = sources[simulated[0]], engines[simulated[0]]
        for name, target in source.target.simulations().items():
            other = engine if target == source.target.lenient else open_engine(source.file, target)
            arithmetics[name] = (other, b) if engine is a else (a, other)
    sides = Sides(a, b, *_fp32(sources, float_model), arithmetics)
    batches = dataset.subset(range(min(len(dataset), max(_MOST_DRIFT_SAMPLES, batch or 1)))).batches(batch)
    return measure_drift(sides, ((each.feed, each.count) for each in batches))


@overflow_ignored()
def fit_saved(
    source: Source,
    live: Engine,
    saved: SavedOutputs,
    float_model: EngineFile | None,
    dataset: Dataset,
    left_out: Sequence[int],
) -> Fit | None:
    """Rows that are `left_out` are unrelated to their inputs, and say nothing of arithmetic."""
    targets = source.target.simulations()
    usable = np.setdiff1d(np.arange(len(dataset)), left_out)
    chosen = usable[: affordable(live, dataset.shapes, 2 * len(targets), 1, _MOST_FIT_SAMPLES)].tolist()
    rows = {name: values[chosen] for name, values in saved.rows.items() if is_numeric(values)}
    if not chosen or not rows:
        return None

    def outputs(engine: Engine) -> Feed:
        results = [each for _, each in run_dataset(engine.run, dataset.subset(chosen))]
        return {name: np.concatenate([each[name] for each in results]) for name in rows}

    simulated = {
        name: outputs(open_engine(source.file, targets[name])) for name in progress.track(targets, "Trying arithmetics")
    }
    standings = {name: target.backend.arithmetics[name] for name, target in targets.items()}
    fp32, _ = _fp32([source], float_model)
    return fit_arithmetics(rows, simulated, standings, outputs(live), outputs(fp32) if fp32 else None)


def simulation_notes(compared: Sequence[NamedEngine]) -> list[Finding]:
    """What the reader of figures from a simulator must know. An FP32 baseline is on the GPU as a matter of course."""
    engines = [
        each.engine
        for each in compared
        if Target(each.engine.device).backend.is_simulated and each.engine.precision != "fp32"
    ]
    notes = (note for engine in engines for note in engine.findings if note.code in ("gpu-fallback", "simulated"))
    return list(dict.fromkeys(notes))


def _fp32(sources: Sequence[Source], float_model: EngineFile | None) -> tuple[Engine | None, str | None]:
    for file, kind in _float_forms(sources, float_model):
        return open_engine(file, Target(threads=sources[0].target.threads)), kind
    return None, None


def _float_forms(sources: Sequence[Source], float_model: EngineFile | None) -> Iterator[tuple[EngineFile, str]]:
    """The truest first."""
    if float_model:
        yield float_model, "model"
    for source in sources:
        graph = without_rounding(source.file.graph)
        if graph and len(graph.nodes) == len(source.file.graph.nodes) and source.file.metadata.precision == "fp32":
            yield source.file, "model"
    if graph := without_rounding(sources[0].file.graph):
        yield EngineFile(graph), "dequantised"
