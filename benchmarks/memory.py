"""Peak memory of a new process that loads and runs a model, against ONNX Runtime and OpenVINO, and CPU time at rest."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import halfstep
from benchmarks import peers
from benchmarks.cases import add_case_options, chosen_cases
from benchmarks.cpu import precisions_for, prepare
from benchmarks.processes import in_fresh_process
from benchmarks.race import OURS

HEADER = f"{'model':22} prec {'side':14} {'peak MB':>8} {'held MB':>8} {'settling CPU ms':>16} {'idle CPU ms':>12}"


def build(case, precision, shapes, options, path):
    calibration = {"calib": case.feeds(options.samples)} if precision == "int8" else {}
    halfstep.build(case.path, path, precision=precision, threads=options.threads, shapes=shapes, **calibration)


def convert_for_openvino(source, target):
    import openvino

    openvino.save_model(openvino.Core().read_model(source), target, compress_to_fp16=False)


def peer_files(case, precision, options, scratch):
    if precision == "fp32":
        in_fresh_process(partial(convert_for_openvino, case.path, scratch / "model.xml"))
        return {"ort": case.path, "openvino": case.path, "openvino-xml": scratch / "model.xml"}
    files = {name: peers.quantised_path(case, name, options.samples) for name in peers.quantisers_for(case)}
    return {name.replace("nncf", "openvino"): path for name, path in files.items() if path.exists()}


def usage(side, path, feed_path, threads):
    command = [sys.executable, "-m", "benchmarks.resident", side.partition("-")[0], path, feed_path, str(threads)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def measure(case, precision, options, scratch):
    feed, feed_path = next(case.feeds(1)), scratch / "feed.npz"
    np.savez(feed_path, **feed)
    engine = (options.engines or scratch) / f"{case.name}.{precision}.engine.onnx"
    if not engine.exists():
        engine.parent.mkdir(parents=True, exist_ok=True)
        shapes = {name: value.shape for name, value in feed.items()}
        in_fresh_process(partial(build, case, precision, shapes, options, engine))
    else:
        usage(OURS, engine, feed_path, options.threads)  # This fills the code cache.
    files = {OURS: engine} | ({} if options.no_peers else peer_files(case, precision, options, scratch))
    sides = {side: usage(side, path, feed_path, options.threads) for side, path in files.items()}
    return {"model": case.name, "precision": precision, "threads": options.threads, "sides": sides}


def row_lines(row):
    peaks = {side: each["peak_mb"] for side, each in row["sides"].items()}
    least = min((peak for side, peak in peaks.items() if side != OURS), default=None)
    for side, each in row["sides"].items():
        yield (
            f"{row['model']:22} {row['precision']} {side:14} {each['peak_mb']:8.0f} {each['held_mb']:8.0f} "
            f"{each['settling_cpu_ms']:16.1f} {each['idle_cpu_ms']:12.1f}"
            + (f"  {peaks[OURS] / least:.2f} of the peers' least" if least and side == OURS else "")
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_case_options(parser, ["resnet50", "vit_b"])
    add = parser.add_argument
    add("--precision", type=lambda text: text.split(","), default="fp32,int8", help="any of fp32,int8")
    add("--threads", type=int, default=2)
    add("--samples", type=int, default=2, help="for calibration")
    add("--engines", type=Path, metavar="FOLDER", help="keep our engines here, and use those that it already holds")
    add("--no-peers", action="store_true", help="measure Halfstep alone")
    add("--json", type=Path, metavar="FILE")
    parser.set_defaults(jobs=1)
    options = parser.parse_args()
    if not set(options.precision) <= {"fp32", "int8"}:
        parser.error("--precision takes any of fp32,int8")
    os.environ |= {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    cases, rows = prepare(chosen_cases(parser, options), options), []
    print(HEADER, flush=True)
    for case in cases:
        for precision in precisions_for(case, options.precision):
            with tempfile.TemporaryDirectory() as scratch:
                rows.append(measure(case, precision, options, Path(scratch)))
            print(*row_lines(rows[-1]), sep="\n", flush=True)
            if options.json:
                options.json.write_text(json.dumps({"rows": rows}, indent=1))


if __name__ == "__main__":
    main()
