"""Images a second of ResNet-50 in INT8 with a raw input, on an NVIDIA GPU, with its logits held to the CPU's bits."""

import argparse
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import halfstep
from benchmarks import models
from benchmarks.gpu import CALLS_PER_TURN
from halfstep.timer import time_interleaved

TARGET = 80_000
CALIBRATION_IMAGES = 4


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", nargs="+", type=int, default=[256, 512, 1024], help="the first is tuned for")
    models.add_folder_options(parser)
    options = parser.parse_args()
    import torch

    (name,), model = models.IMAGE, models.model_path("resnet50", options.folder, options.random_weights)
    pixels = np.random.default_rng(0).integers(0, 256, (max(options.batches), 224, 224, 3), np.uint8)

    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "resnet50.engine.onnx")
        np.save(calibration := Path(scratch, "pixels.npy"), pixels[:CALIBRATION_IMAGES])
        shapes = {name: (options.batches[0], 3, 224, 224)}
        settings = {"precision": "int8", "task": "imagenet", "raw_input": True, "no_check": True}
        halfstep.build(model, path, calib=calibration, shapes=shapes, device="cuda", **settings)
        engine, on_cpu = halfstep.load(path, device="cuda"), halfstep.load(path)
        feeds = [{name: torch.from_numpy(pixels[:batch]).cuda()} for batch in options.batches]
        are_same = [
            np.array_equal(
                engine.run(feed)["logits"][-2:].cpu(), on_cpu.run({name: pixels[batch - 2 : batch]})["logits"]
            )
            for batch, feed in zip(options.batches, feeds, strict=True)
        ]

        def turn(feed):
            for _ in range(CALLS_PER_TURN):
                engine.run(feed)
            torch.cuda.synchronize()

        timings = time_interleaved([partial(turn, feed) for feed in feeds], seconds=1, min_rounds=6)
    rates = [
        CALLS_PER_TURN * n / statistics.median(each.round_medians)
        for n, each in zip(options.batches, timings, strict=True)
    ]
    for batch, rate, is_same in zip(options.batches, rates, are_same, strict=True):
        bits = "the CPU's bits" if is_same else "NOT THE CPU'S BITS"
        print(f"batch {batch:<5} {rate:.0f} images/s (target {TARGET}), {bits}, {torch.cuda.get_device_name()}")
    return int(not all(are_same) or max(rates) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
