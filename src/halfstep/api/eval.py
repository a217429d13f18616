from typing import Unpack

from halfstep.arguments.data import find_task, open_data
from halfstep.arguments.declaration import command
from halfstep.arguments.engines import read_sources, shared_graph
from halfstep.arguments.options import EvalOptions
from halfstep.data.feeds import Data
from halfstep.diagnose.diff.devices import simulation_notes
from halfstep.errors import UsageError
from halfstep.findings import ranked
from halfstep.measure.accuracy.evaluation import Scoring, evaluate, find_meaning
from halfstep.measure.gate import check_baseline, check_gate, doubt_baseline
from halfstep.measure.named_engines import EngineOrOutputs, engines_among, open_compared
from halfstep.measure.statistics import passes
from halfstep.report.html import write_report
from halfstep.results import EvalResult


@command
def eval(*engines: EngineOrOutputs, data: Data, **options: Unpack[EvalOptions]) -> EvalResult:
    """Score the engines on the same samples, and judge each against the first. An unmet budget clears `passed`."""
    max_drop, margin, strict, batch = options["max_drop"], options["margin"], options["strict"], options["batch"]
    check_gate("--max-drop", max_drop, len(engines))
    sources = read_sources(engines_among(engines), options)
    found_task = find_task(options, {source.name: source.file for source in sources})
    dataset = open_data(data, shared_graph(sources), labels=options["labels"], task=found_task)
    sources = [source.fed(dataset.array_names) for source in sources]
    compared = open_compared(engines, sources, dataset, batch)
    if len(compared) == 1 and not (meaning := find_meaning(compared[0], dataset, found_task)).scores_alone:
        cause = "labels that do not fit its outputs" if dataset.labelled else "no labels"
        remedy = "a --task that decodes them" if dataset.labelled else "--labels"
        raise UsageError(
            f"One engine and {cause} leave nothing to score. Give {remedy}, or a second engine.{meaning.suggestion}"
        )
    evaluation = evaluate(compared, dataset, Scoring(found_task, batch, margin, max_drop, options["seed"]))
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
        findings=ranked([*evaluation.findings, *doubt_baseline(evaluation), *simulation_notes(compared)]),
    )
    write_report(result, options["report"])
    return result
