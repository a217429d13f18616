"""The `model.py` of ONNX Runtime behind Triton. It shares Halfstep's code for tensors and for joining requests."""

from pathlib import Path

import numpy as np
import onnxruntime

from halfstep.export.triton.joining import Joiner
from halfstep.export.triton.model import EngineModel


class Padder:
    """One call for all the requests, as is usual. It is right only for a model that obeys its attention mask."""

    def __init__(self, run):
        self.run = run

    def answer(self, feeds):
        shapes = np.array([feed["input_ids"].shape for feed in feeds])
        ends = shapes[:, 0].cumsum()
        places = [np.s_[end - rows : end, :length] for end, (rows, length) in zip(ends, shapes, strict=True)]
        padded = {name: np.zeros((ends[-1], shapes[:, 1].max()), np.int64) for name in feeds[0]}
        for feed, place in zip(feeds, places, strict=True):
            for name, value in feed.items():
                padded[name][place] = value
        outputs = self.run(padded)
        return [{name: value[place] for name, value in outputs.items()} for place in places]


class TritonPythonModel(EngineModel):
    def load(self, folder: Path, **options):
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = options["threads"]
        return onnxruntime.InferenceSession(folder / "model.onnx", settings, providers=["CPUExecutionProvider"])

    def start(self, session, config):
        names = [output.name for output in session.get_outputs()]

        def run(feed):
            return dict(zip(names, session.run(names, feed), strict=True))

        pads = config["name"].endswith("padded")
        self._joiner = Padder(run) if pads else Joiner(run, config["max_batch_size"], lambda shapes: True)
