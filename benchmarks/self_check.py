"""What a narrow build's check finds, what it costs, and how mended engines answer on other data."""

import argparse
import json
import subprocess
import tempfile
import time
from itertools import groupby
from pathlib import Path

import numpy as np

import halfstep
from benchmarks import models
from benchmarks.cases import YOLOV5, add_case_options, chosen_cases, speech_feed
from benchmarks.race import time_in_turns
from halfstep.build.check.self_check import SelfCheck
from halfstep.measure.speed.latency import compare_speed
from halfstep.passes.load import load_model
from halfstep.quantize.planning.structure import Structure
from halfstep.runtime.introspect import describe_layers, file_of
from halfstep.runtime.target import Target

HEALTHY = ["resnet50", "vit_b", "distilbert", models.MINILM, "dinov2", "yolox_nano", YOLOV5]
RUINED = ["selfie_segmentation", "wav2vec2"]
LETTERS = ["", "", "", "", *" ETAONIHSRDLUMWCFGYPBVK'XJQZ"]
SENTENCES = [
    "The quick brown fox jumps over the lazy dog near the river bank.",
    "Please call the office tomorrow morning, and ask for the manager.",
    "A cold wind blew through the valley. The travellers walked on in silence.",
    "She sells fresh bread and warm milk at the market every Saturday.",
    "We measured the speed of the engine, and then we checked its answers.",
    "The library opens at nine, and closes at five in the afternoon.",
    "Children played in the garden while their parents prepared dinner.",
    "Nobody knew where the old road ended, or who had built it.",
    "He opened the window. It was raining, and the street was empty.",
    "Good music can make a long journey seem very short.",
]


def measure(case, options):
    feeds, precision, threads = list(case.feeds(options.samples)), options.precision, options.threads
    engines, seconds = {}, {"plain": [], "checked": []}
    for side in ["plain", *["checked", "plain"] * options.rounds]:  # The first fills the caches.
        start = time.perf_counter()
        engines[side] = halfstep.build(
            case.path, precision=precision, calib=feeds, threads=threads, no_check=side == "plain"
        )
        seconds[side].append(time.perf_counter() - start)
    check = SelfCheck(Structure(load_model(case.path)), feeds, precision, Target(threads=threads), 0)
    harm = check.first_look(engines["plain"])
    row = {
        "model": case.name,
        "share_of_limit": harm.ratio,
        "fault": harm.description,
        "checked_samples": len(check.cases),
        "plain_build_s": np.median(seconds["plain"][1:]),
        "build_time_ratio": np.median(np.divide(seconds["checked"], seconds["plain"][1:])),
        "same_plan": file_of(engines["plain"]).metadata.plan == file_of(engines["checked"]).metadata.plan,
        "narrow_layers": {side: narrow_layers(engine) for side, engine in engines.items()},
    }
    if not row["same_plan"]:
        shapes = {name: value.shape for name, value in feeds[0].items()}
        engines["fp32"] = halfstep.build(case.path, shapes=shapes, threads=threads)
        timings = time_in_turns({side: engine.run for side, engine in engines.items()}, feeds[0], options.seconds)
        for side in seconds:
            speed = compare_speed(("fp32", side), timings["fp32"], timings[side])
            row[side] = {"speedup": [speed.speedup, *speed.interval]} | answers(case, engines["fp32"], engines[side])
    return row


def narrow_layers(engine):
    return sum(layer.precision == engine.precision for layer in describe_layers(engine) if layer.macs)


def answers(case, fp32, engine):
    if case.name == "selfie_segmentation":
        masks = [[only_output(each, feed) > 0.5 for each in (fp32, engine)] for feed in case.other_feeds("coco/val")]
        return {"iou": sum((a & b).sum() for a, b in masks) / sum((a | b).sum() for a, b in masks)}
    if case.name == "wav2vec2":
        from jiwer import wer

        clips = {
            "speech": list(map(speech_feed, sorted((case.data / "speech/test").glob("*.wav")))),
            "espeak": spoken(),
        }
        return {
            f"changed_words_{name}": 100 * wer(*([transcript(each, feed) for feed in feeds] for each in (fp32, engine)))
            for name, feeds in clips.items()
        }
    return {}


def only_output(engine, feed):
    return next(iter(engine.run(feed).values()))


def transcript(engine, feed):
    return "".join(LETTERS[index] for index, _ in groupby(only_output(engine, feed)[0].argmax(axis=1))).strip()


def spoken():
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.wav") for number in range(len(SENTENCES))]
        for path, sentence in zip(paths, SENTENCES, strict=True):
            subprocess.run(["espeak-ng", "-w", path, sentence], check=True)
        return list(map(speech_feed, paths))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_case_options(parser, [*HEALTHY, *RUINED])
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--samples", type=int, default=100, help="to calibrate on, at most")
    parser.add_argument("--rounds", type=int, default=2, help="pairs of builds")
    parser.add_argument("--seconds", type=float, default=10, help="for timing a mended engine")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    for case in chosen_cases(parser, options):
        print(json.dumps(measure(case, options)), flush=True)


if __name__ == "__main__":
    main()
