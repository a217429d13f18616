"""Run `halfstep optimize` as a user would, from empty caches, and report its result, time and memory."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.cases import YOLOV5, add_case_options, chosen_cases
from benchmarks.models import MINILM

_IMAGENET = "--task imagenet --calib imagenet/calib --data imagenet/val --labels imagenet/val.txt"
_COCO = "--calib coco/calib --data coco/val --labels coco/instances_val.json"
OPTIONS = {
    "yolox_nano": f"--task yolox {_COCO}",
    "detr": f"--task detr {_COCO}",
    YOLOV5: f"--task yolo --scheme tensorrt {_COCO}",
    "resnet50": _IMAGENET,
    "vit_b": f"{_IMAGENET} --mean 0.5 --std 0.5",
    "dinov2": "--task embedding --data imagenet/val",
    MINILM: "--task embedding --data sst2/dev.tsv",
}
_HUB_NAMES = {MINILM: "hf://Xenova/all-MiniLM-L6-v2"}
"""Such a model brings its tokenizer."""


def measure(case, options, scratch):
    model = _HUB_NAMES.get(case.name) or case.path.resolve()
    command = [sys.executable, "-m", "halfstep", "optimize", model, *OPTIONS[case.family].split()]
    if case.name not in _HUB_NAMES and case.family in _HUB_NAMES:
        command += ["--tokenizer", _HUB_NAMES[case.family]]
    if "--labels" in command and not options.strict:
        command.append("--no-strict")  # The data sets are too small to prove one point.
    command += ["--threads", str(options.threads), "--json", scratch / "result.json", "-o", scratch / "engine.onnx"]
    if options.reports:
        command += ["--report", options.reports.resolve() / f"{case.name}.html"]
    start = time.perf_counter()
    process = subprocess.Popen(command, cwd=case.data, env=os.environ | {"HALFSTEP_CACHE": str(scratch / "cache")})
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"optimize failed on {case.name}")
    result = json.loads((scratch / "result.json").read_text())
    chosen = next(each for each in result["candidates"] if each["name"] == result["chosen"])
    return {
        "chosen": result["chosen"],
        "budget": result["budget"],
        "speedup": chosen["bench"]["speedup"] if chosen["bench"] else 1,
        "accuracy_change": chosen["eval"]["difference"] if chosen["eval"] else 0,
        "wall_s": time.perf_counter() - start,
        "cpu_s": usage.ru_utime + usage.ru_stime,
        "peak_mb": usage.ru_maxrss * 1024 / 1e6,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_case_options(parser, ["yolox_nano", YOLOV5, "vit_b", "dinov2", MINILM])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--strict", action="store_true", help="demand proof of the budget from labelled data too")
    parser.add_argument("--reports", type=Path, metavar="FOLDER", help="also write each model's HTML report there")
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    rows = {}
    for case in chosen_cases(parser, options):
        if case.family not in OPTIONS:
            parser.error(f"{case.name} has no data to score on; choose from {', '.join(OPTIONS)}")
        with tempfile.TemporaryDirectory() as scratch:
            rows[case.name] = measure(case, options, Path(scratch))
        print(case.name, *(f"  {name:16} {value}" for name, value in rows[case.name].items()), sep="\n", flush=True)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
