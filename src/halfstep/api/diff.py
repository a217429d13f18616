from typing import Unpack

from halfstep.arguments.data import find_task, open_calibration, open_data
from halfstep.arguments.declaration import command
from halfstep.arguments.engines import read_sources, shared_graph
from halfstep.arguments.hub import local_model
from halfstep.arguments.options import DiffOptions
from halfstep.data.dataset import Dataset
from halfstep.data.feeds import Data
from halfstep.data.saved import is_saved
from halfstep.diagnose.diff.data_mismatch import compare_inputs
from halfstep.diagnose.diff.devices import drift_between, few_samples, fit_saved, simulation_notes
from halfstep.diagnose.diff.diagnosis import Diagnosis, diagnose, trace_non_finite
from halfstep.findings import Finding, ranked
from halfstep.measure.accuracy.evaluation import Scoring, evaluate
from halfstep.measure.gate import doubt_baseline
from halfstep.measure.named_engines import EngineOrOutputs, engines_among, open_compared
from halfstep.report.html import write_report
from halfstep.results import DiffResult
from halfstep.runtime.file import read_engine_file
from halfstep.runtime.introspect import target_name
from halfstep.runtime.target import SIMULATOR
from halfstep.search.holdout import digests, overlap_finding
from halfstep.tasks.raw_input import taking_pixels_like


@command
def diff(a: EngineOrOutputs, b: EngineOrOutputs, *, data: Data, **options: Unpack[DiffOptions]) -> DiffResult:
    """Find where B departs from A, layer by layer, and why."""
    calib, samples, batch, fp32_model = options["calib"], options["samples"], options["batch"], options["fp32_model"]
    devices = [own for each, own in ((a, options["device_a"]), (b, options["device_b"])) if not is_saved(each)]
    beside = devices if len(devices) == 2 else [SIMULATOR]  # Saved outputs are held against its arithmetics.
    sources = read_sources(engines_among([a, b]), options, beside=beside)
    sources = [source.on(own) for source, own in zip(sources, devices, strict=True)]
    float_model = None if fp32_model is None else read_engine_file(local_model(fp32_model))
    float_model = float_model and taking_pixels_like(float_model, (source.file for source in sources))
    found_task = find_task(options, {source.name: source.file for source in sources})
    graph = shared_graph(sources)
    dataset = open_data(data, graph, labels=options["labels"], task=found_task)
    sources = [source.fed(dataset.array_names) for source in sources]
    findings = (
        [] if calib is None else _about_data(open_calibration(calib, graph, found_task, options["seed"]), dataset)
    )

    first, second = compared = open_compared([a, b], sources, dataset, batch)
    evaluation = evaluate(compared, dataset, Scoring(found_task, batch, seed=options["seed"]))
    (outputs,) = evaluation.comparisons
    diagnosis, drift, fit = Diagnosis(), None, None
    if saved := first.saved or second.saved:
        fit = fit_saved(sources[0], first.engine, saved, float_model, dataset, evaluation.saved[0].unrelated)
    else:
        is_across = bool(float_model) or target_name(first.engine) != target_name(second.engine)
        samples = samples or (few_samples(second.engine, dataset) if is_across else None)
        diagnosis = diagnose(first.engine, second.engine, dataset, outputs, samples=samples, batch=batch)
        if diagnosis.layers and is_across:
            drift = drift_between(sources, (first.engine, second.engine), float_model, dataset, batch)
    findings += doubt_baseline(evaluation)
    findings += simulation_notes(compared)
    findings += diagnosis.findings
    explained = {finding.code for finding in diagnosis.findings}
    findings += [
        trace_non_finite(diagnosis.layers, each) if each.code == "non-finite" else each
        for each in evaluation.findings
        if each.code not in explained
    ]
    result = DiffResult(
        engines=evaluation.engines,
        devices=("saved" if first.saved else first.engine.device, "saved" if second.saved else second.engine.device),
        outputs=outputs,
        samples=evaluation.samples,
        layer_samples=diagnosis.samples,
        effect_samples=diagnosis.effect_samples,
        layers=diagnosis.layers,
        culprits=diagnosis.culprits,
        drift=drift,
        fit=fit,
        findings=ranked(findings),
    )
    write_report(result, options["report"])
    return result


def _about_data(calibration: Dataset, dataset: Dataset) -> list[Finding]:
    findings = compare_inputs(calibration, dataset)
    if shared := len(digests(calibration) & digests(dataset)):
        findings.append(overlap_finding(f"--calib and --data share {shared:,} samples, which flatters B."))
    return findings
