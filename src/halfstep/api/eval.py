from typing import Any, Unpack

from halfstep.arguments.checks import FilePath, check_amount, check_count, writes
from halfstep.arguments.data import open_data
from halfstep.arguments.engines import read_sources
from halfstep.arguments.options import Options
from halfstep.arguments.ray import on_ray
from halfstep.arguments.task import Data, find_task, shared_graph
from halfstep.diagnose.diff.devices import simulation_notes
from halfstep.errors import UsageError
from halfstep.findings import ranked
from halfstep.measure.accuracy.evaluation import Scoring, evaluate, find_meaning
from halfstep.measure.accuracy.saved_outputs import EngineOrOutputs, engines_among, open_entrants
from halfstep.measure.gate import check_baseline, check_gate, doubt_baseline
from halfstep.measure.verdicts import ACCURACY_MARGIN, passes
from halfstep.report.html import write_report
from halfstep.results import EvalResult


@writes("report")
@on_ray
def eval(
    *engines: EngineOrOutputs,
    data: Data,
    labels: Any = None,
    max_drop: float | None = None,
    strict: bool = True,
    margin: float = ACCURACY_MARGIN,
    batch: int | None = None,
    report: FilePath | None = None,
    task: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    seed: int = 0,
    ray: str | None = None,
    **options: Unpack[Options],
) -> EvalResult:
    """Score the engines on the same samples, and judge each against the first. An unmet budget clears `passed`."""
    check_gate("--max-drop", max_drop, len(engines))
    check_amount("--margin", margin)
    check_count("--batch", batch)
    check_count("--seed", seed, 0)
    sources = read_sources(engines_among(engines), device, threads, options)
    found_task = find_task(task, options, {source.name: source.file for source in sources})
    dataset = open_data(data, shared_graph(sources), labels=labels, task=found_task)
    sources = [source.fed(dataset.array_names) for source in sources]
    entrants = open_entrants(engines, sources, dataset, batch)
    if len(entrants) == 1 and not find_meaning(entrants[0], dataset, found_task).new_metric:
        cause = "labels that do not fit its outputs" if dataset.labelled else "no labels"
        remedy = "a --task that decodes them" if dataset.labelled else "--labels"
        raise UsageError(f"One engine and {cause} leave nothing to score. Give {remedy}, or a second engine.")
    evaluation = evaluate(entrants, dataset, Scoring(found_task, batch, margin, max_drop, seed))
    if max_drop is not None:
        check_baseline(evaluation)
    result = EvalResult(
        samples=evaluation.samples,
        duplicates=evaluation.duplicates,
        engines=evaluation.engines,
        comparisons=evaluation.comparisons,
        margin=margin,
        max_drop=max_drop,
        passed=all(passes(comparison.budget, strict) for comparison in evaluation.comparisons),
        strict=strict,
        saved=evaluation.saved,
        findings=ranked([*evaluation.findings, *doubt_baseline(evaluation), *simulation_notes(entrants)]),
    )
    write_report(result, report)
    return result
