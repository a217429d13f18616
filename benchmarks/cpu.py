"""Time `engine.run` against ONNX Runtime and OpenVINO, interleaved, each peer with its own quantiser."""

import argparse
import json
import os
import statistics
import sys
import time
from functools import partial
from pathlib import Path

from llvmlite import binding

from benchmarks import caps, models, peers
from benchmarks.cases import ALREADY_NARROW, CONTROL_FLOW, SMALL, WIDER, add_case_options, chosen_cases
from benchmarks.processes import disjoint_cpus, run_jobs
from benchmarks.race import OURS, OWN_RIVALS, profile_lines, race

PRECISIONS = ("fp32", "int8", "bf16")
HEADER = (
    f"{'model':22} prec thr {'ours ms':>9} {'ort':>9} {'openvino':>9}  {'speed-up':17} {'our err':>7} {'peer err':>8}"
    f" {'build s':>7}"
)


def counts(text):
    return [int(count) for count in text.split(",")]


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add_case_options(parser, ["all"])
    add = parser.add_argument
    add("--precision", type=lambda text: text.split(","), default="fp32,int8", help="any of fp32,int8,bf16")
    add("--threads", type=counts, default="1,2")
    add("--batch", type=counts, default="1", help="such as 1,16; a model whose batch is fixed has only a row for 1")
    add("--seconds", type=float, default=3, help="of timing for each row, if that gives enough rounds")
    add("--samples", type=int, default=2, help="for calibration")
    add("--isa", choices=caps.ONEDNN_ISA, help="cap the instruction set")
    add("--jobs", type=int, default=1, help="rows timed at once, on disjoint cores")
    add("--profile", type=int, nargs="?", const=15, metavar="N", help="print the N layers furthest from peak")
    add("--versus-fp32", action="store_true", help="also time a narrow engine against our FP32 one")
    add("--versus-one-thread", action="store_true", help="also time our engine against itself on one thread")
    add("--no-peers", action="store_true", help="time Halfstep alone")
    add("--prepare-only", action="store_true", help="export and quantise, and time nothing")
    add("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    if not set(options.precision) <= set(PRECISIONS):
        parser.error(f"--precision takes any of {','.join(PRECISIONS)}")
    return options, chosen_cases(parser, options)


def precisions_for(case, asked):
    """Models that are already narrow run as they are, in the fp32 row."""
    as_they_are = *ALREADY_NARROW, *CONTROL_FLOW, models.MINILM_4BIT
    return [each for each in asked if each == "fp32" or case.name not in as_they_are]


def prepare(cases, options):
    """Export and quantise what is missing, in parallel. Each job may need 4 GB."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    slots = [None] * max(1, min(os.cpu_count() // 2 if options.jobs == 1 else os.cpu_count(), memory >> 32))
    exports = {
        case.name: partial(models.model_path, case.name, case.folder, case.random_weights)
        for case in cases
        if case.name in models.NAMES and not models.export_path(case.name, case.folder, case.random_weights).exists()
    }
    failed = [name for name, path in zip(exports, run_jobs(exports, slots), strict=True) if path is None]
    cases = [case for case in cases if case.name not in failed]
    quantisations = {
        f"{case.name} with {quantiser}": partial(peers.quantise, case, quantiser, options.samples)
        for case in reversed(cases)
        if "int8" in precisions_for(case, options.precision) and not options.no_peers
        for quantiser in peers.quantisers_for(case)
        if not peers.quantised_path(case, quantiser, options.samples).exists()
    }
    list(run_jobs(quantisations, slots))
    return cases


def row_line(row):
    def fastest(prefix):
        times = [side["median_ms"] for name, side in row["sides"].items() if name.startswith(prefix)]
        return f"{min(times):9.4g}" if times else f"{'-':>9}"

    notes = ["WRONG OUTPUT"] * row["wrong"] + row["notes"] + [f"batch {row['batch']}"] * (row["batch"] > 1)
    for name, label in OWN_RIVALS.items():
        if name in row["sides"]:
            notes.append("{:.2f} [{:.2f}, {:.2f}] over {}".format(*row["sides"][name]["speedup"], label))
    ratio = peer_error = "-"
    if peer := row.get("peer"):
        ratio = "{:.2f} [{:.2f}, {:.2f}]".format(row["speedup"], *row["interval"])
        peer_error = f"{row['sides'][peer]['error']:.0e}"
        notes += [peer] * ("-" in peer)
    return (
        f"{row['model']:22} {row['precision']} {row['threads']:3} {fastest(OURS)} {fastest('ort')} "
        f"{fastest('openvino')}  {ratio:17} {row['sides'][OURS]['error']:7.0e} {peer_error:>8} {row['build_s']:7.1f}"
        f"  {'; '.join(notes)}"
    ).rstrip()


def summary_lines(rows):
    by_key = {(row["model"], row["precision"], row["threads"]): row for row in rows if row["batch"] == 1}
    for precision, threads in dict.fromkeys(key[1:] for key in by_key):
        for label, names in (("Four small models", SMALL), ("The wider set", WIDER)):
            ratios = [by_key.get((name, precision, threads), {}).get("speedup") for name in names]
            if all(ratios):
                yield f"{label}, {precision}, {threads} thread(s): {statistics.geometric_mean(ratios):.2f}x"


def time_rows(cases, options):
    for threads in options.threads:
        jobs = {
            f"{case.name} {precision} at batch {batch} on {threads} thread(s)": partial(
                race, case, precision, threads, batch, options
            )
            for case in cases
            for precision in precisions_for(case, options.precision)
            for batch in options.batch
            if batch == 1 or case.has_free_batch
        }
        yield from run_jobs(jobs, disjoint_cpus(threads, options.jobs))


def main():
    options, cases = parse_options()
    os.environ |= {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    start = time.perf_counter()
    ready = prepare(cases, options)
    cpu = binding.get_host_cpu_name()
    print(f"{cpu}, capped to {options.isa or 'nothing'}; prepared in {time.perf_counter() - start:.0f} s", flush=True)
    if options.prepare_only:
        return
    if options.isa:
        caps.cap(options.isa, options.folder)
    print(HEADER, flush=True)
    rows, sound = [], len(ready) == len(cases)
    for row in time_rows(ready, options):
        sound = sound and row is not None and not row["wrong"]
        if row is None:
            continue
        rows.append(row)
        profile = profile_lines(row["roofline"], options.profile) if options.profile else ()
        print(row_line(row), *profile, sep="\n    ", flush=True)
        if options.json:
            options.json.write_text(json.dumps({"cpu": cpu, "isa": options.isa, "rows": rows}))
    print(*summary_lines(rows), sep="\n")
    sys.exit(0 if sound else 1)


if __name__ == "__main__":
    main()
