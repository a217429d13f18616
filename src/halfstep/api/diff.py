from typing import Any, Unpack

from halfstep.api.checks import FilePath, check_count, check_output
from halfstep.api.options import Options
from halfstep.api.samples import Data, find_task
from halfstep.api.sources import EngineLike, read_sources
from halfstep.data.dataset import Dataset
from halfstep.data.open import open_data
from halfstep.diagnose.diagnosis import diagnose
from halfstep.diagnose.explain import trace_non_finite
from halfstep.diagnose.inputs import compare_inputs
from halfstep.findings import Finding
from halfstep.measure.entrants import Entrant
from halfstep.measure.evaluation import Scoring, evaluate
from halfstep.measure.holdout import digests, overlap_finding
from halfstep.report.html import write_report
from halfstep.report.ranking import ranked
from halfstep.report.results import DiffResult


def diff(
    a: EngineLike,
    b: EngineLike,
    *,
    data: Data,
    labels: Any = None,
    calib: Data = None,
    samples: int | None = None,
    batch: int | None = None,
    report: FilePath | None = None,
    task: str | None = None,
    device: str | None = None,
    device_a: str | None = None,
    device_b: str | None = None,
    threads: int | None = None,
    seed: int = 0,
    **options: Unpack[Options],
) -> DiffResult:
    """Find where B departs from A, layer by layer, and why."""
    check_output(report, a, b, data, labels, calib, options.get("timing_cache"))
    check_count("--samples", samples)
    check_count("--batch", batch)
    check_count("--seed", seed, 0)
    sources = read_sources([a, b], device, threads, options)
    sources = [source.on(own) for source, own in zip(sources, (device_a, device_b), strict=True)]
    found_task = find_task(task, options, {source.name: source.file for source in sources})
    inputs = sources[0].file.graph.inputs
    dataset = open_data(data, inputs, labels=labels, task=found_task)
    findings = [] if calib is None else _about_data(open_data(calib, inputs, task=found_task), dataset)

    first, second = entrants = [Entrant(source.name, source.open()) for source in sources]
    evaluation = evaluate(entrants, dataset, Scoring(found_task, batch, seed=seed))
    (outputs,) = evaluation.comparisons
    diagnosis = diagnose(first.engine, second.engine, dataset, outputs, samples=samples, batch=batch)
    findings += diagnosis.findings
    findings += [trace_non_finite(diagnosis.layers, f) if f.code == "non-finite" else f for f in evaluation.findings]
    result = DiffResult(
        engines=evaluation.engines,
        devices=(first.engine.device, second.engine.device),
        outputs=outputs,
        samples=evaluation.samples,
        layer_samples=diagnosis.samples,
        effect_samples=diagnosis.effect_samples,
        layers=diagnosis.layers,
        culprits=diagnosis.culprits,
        findings=ranked(findings),
    )
    write_report(result, report)
    return result


def _about_data(calibration: Dataset, dataset: Dataset) -> list[Finding]:
    findings = compare_inputs(calibration, dataset)
    if shared := len(digests(calibration) & digests(dataset)):
        findings.append(overlap_finding(f"--calib and --data share {shared:,} samples, which flatters B."))
    return findings
