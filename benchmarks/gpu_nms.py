"""What an EfficientNMS_TRT tail adds to YOLOv5n at batch 1 on a GPU, and whether it gives what NumPy does.

Both engines are untuned, so that their shared layers have the same kernels. Images and results stay on the GPU.
"""

import argparse
import itertools
import statistics
import sys
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.efficient_nms import with_nms, yolo_detections
from halfstep.runtime.engine import open_engine
from halfstep.runtime.file import read_engine_file
from halfstep.runtime.introspect import profile_layers
from halfstep.runtime.target import Target
from halfstep.timer import time_interleaved

SIDE = 416
MOST_ADDED_MS = 0.15


def images_of(data, count):
    for path in sorted((data / "coco/val").glob("*.jpg"))[:count]:
        pixels = np.asarray(Image.open(path).convert("RGB").resize((SIDE, SIDE)), np.float32) / 255
        yield np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])


def waiting_call(engine, image, device):
    if device != "cuda":
        return partial(engine.run, {"images": image})
    import torch

    feed = {"images": torch.from_numpy(image).cuda()}

    def call():
        engine.run(feed)
        torch.cuda.synchronize()

    return call


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="It has models/yolov5n.onnx and coco/val/*.jpg.")
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--images", type=int, default=4)
    options = parser.parse_args()
    path, images = options.data / "models/yolov5n.onnx", list(images_of(options.data, options.images))
    if not images:
        parser.error(f"{options.data / 'coco/val'} has no images.")
    target = Target(options.device, 1 if options.device == "cpu" else None, fallback=False)
    plain, tailed = (open_engine(read_engine_file(model), target) for model in (path, with_nms(path)))

    passed = True
    for image in images:
        (rows,), results = plain.run({"images": image}).values(), tailed.run({"images": image})
        expected = yolo_detections(rows)
        agrees = all(np.allclose(results[name], value, 1e-4, 1e-3) for name, value in expected.items())
        timings = time_interleaved([waiting_call(each, image, options.device) for each in (plain, tailed)], seconds=0.5)
        rounds = zip(*(each.round_medians for each in timings), strict=True)
        added = 1000 * statistics.median(after - before for before, after in rounds)
        print(
            f"{expected['num_dets'].item():3} boxes, {'as in NumPy' if agrees else 'WRONG'}: "
            f"{1000 * timings[0].median:.3f} ms without NMS, {1000 * timings[1].median:.3f} with, {added:+.3f}"
        )
        passed &= agrees and (options.device != "cuda" or added < MOST_ADDED_MS)
    layers = profile_layers(tailed, {"images": images[0]}, 20)
    for layer, ms in itertools.dropwhile(lambda each: not each[0].name.startswith("nms"), layers):
        print(f"  {layer.name:24} {layer.kind:12} {1000 * ms:7.1f} us")
    on_host = [layer.name for layer, _ in layers if layer.backend != options.device]
    print(f"Layers that are not on {options.device}: {', '.join(on_host) or 'none'}")
    return int(not passed or bool(on_host))


if __name__ == "__main__":
    sys.exit(main())
