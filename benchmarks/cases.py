"""The benchmark models with their inputs: real samples where the data folder has them, and otherwise made-up ones."""

import json
import os
import wave
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks import models, taggers
from halfstep.arguments.data import open_data
from halfstep.arguments.options import Preprocessing
from halfstep.ir.graph import Graph, TensorSpec
from halfstep.tasks.classification import PLAIN_IMAGES
from halfstep.tasks.presets import resolve_task

MNIST = "mnist-8"
YOLOV5 = "yolov5n"
SMALL = ("yolox_nano", "ultraface_rfb_320", "ppocr_mobile_v2_cls", "selfie_segmentation")
CONTROL_FLOW = ("silero_vad", "blazeface_nms")
TAGGERS = tuple(taggers.GATES)
ALREADY_NARROW = ("mobilenetv2_qdq", "squeezenet_fp16")
LARGE = ("resnet50", "vit_b", "distilbert", "detr", "deformable_detr")
WIDER = ("convnext", "swin", "segformer_b0", "mobilevit_s", "hifigan", "unet3d", YOLOV5)
TRANSFORMERS = ("vit_b", "distilbert", "detr", "deformable_detr", "bert_base", "dinov2", models.MINILM)
GROUPS = {
    "small": SMALL,
    "mobile": (*SMALL, *CONTROL_FLOW, *ALREADY_NARROW),
    "taggers": TAGGERS,
    "large": LARGE,
    "wider": WIDER,
    "others": tuple(models.OTHER_ARCHITECTURES),
    "dynamo": tuple(name + models.DYNAMO_SUFFIX for name in LARGE),
    "all": (MNIST, *SMALL, *CONTROL_FLOW, *ALREADY_NARROW, *TAGGERS, *LARGE),
}
TOKENS = 128
LEAST_RMS = 1e-3
"""Errors are relative to at least this: on noise, a segmentation mask is all zeros."""

_IMAGENET = ("imagenet/calib", "imagenet/val", "imagenet/val.txt")
_COCO = ("coco/calib", "coco/val", "coco/instances_val.json")
_DIGITS = "mnist/t10k-images-idx3-ubyte.gz"
_DATA = {  # Calibration samples, test samples and test labels, under the data folder.
    MNIST: (_DIGITS, _DIGITS, "mnist/t10k-labels-idx1-ubyte.gz"),
    "resnet50": _IMAGENET,
    "vit_b": _IMAGENET,
    "yolox_nano": _COCO,
    "detr": _COCO,
    "ultraface_rfb_320": ("coco/calib", None, None),
    "ppocr_mobile_v2_cls": ("coco/calib", None, None),
    "selfie_segmentation": ("coco/calib", None, None),
    YOLOV5: ("coco/calib", None, None),
    "dinov2": ("imagenet/calib", None, None),
    "wav2vec2": ("speech/calib", None, None),
    models.MINILM: ("sst2/calib.tsv", None, None),
    "distilbert": ("sst2/calib.tsv", "sst2/dev.tsv", None),
}
_BERT_TOKENIZER = "hf://Xenova/all-MiniLM-L6-v2"
_TASKS = {
    "resnet50": resolve_task("imagenet"),
    "vit_b": resolve_task("imagenet", Preprocessing(mean=0.5, std=0.5)),
    "yolox_nano": resolve_task("yolox"),
    "detr": resolve_task("detr"),
    "dinov2": resolve_task("imagenet"),
    "distilbert": replace(PLAIN_IMAGES, tokenizer=_BERT_TOKENIZER),
    models.MINILM: replace(PLAIN_IMAGES, tokenizer=_BERT_TOKENIZER),
    YOLOV5: resolve_task(None, Preprocessing(letterbox=True)),
    "ultraface_rfb_320": resolve_task(None, Preprocessing(resize=(240, 320), mean=127, std=128)),
    "ppocr_mobile_v2_cls": resolve_task(None, Preprocessing(resize=(48, 192), mean=0.5, std=0.5, channel_order="bgr")),
    "selfie_segmentation": resolve_task(None, Preprocessing(resize=256)),
}
_TEXT_RANGES = {"input_ids": (1000, 20000), "attention_mask": (1, 1), "token_type_ids": (0, 0)}


@dataclass(frozen=True)
class Case:
    name: str
    folder: Path
    data: Path
    random_weights: bool = False

    @property
    def family(self):
        return models.MINILM if self.name in models.MINILMS else self.name.removesuffix(models.DYNAMO_SUFFIX)

    @property
    def task(self):
        return _TASKS.get(self.family)

    @property
    def path(self):
        """Exports the model if it is missing."""
        if self.name in models.NAMES:
            return models.model_path(self.name, self.folder, self.random_weights)
        return self.data / ("mnist" if self.name == MNIST else "models") / f"{self.name}.onnx"

    @property
    def has_samples(self):
        trained = not self.random_weights or self.name not in models.NAMES
        return trained and self.family in _DATA and (self.data / _DATA[self.family][0]).exists()

    @property
    def has_test_set(self):
        return self.has_samples and _DATA[self.family][1] is not None

    @property
    def inputs(self):
        """Each input's shape at batch 1, type and plausible range."""
        if self.name == MNIST:
            return {"Input3": _input((1, 1, 28, 28), "float32", (0, 1))}
        if self.name == YOLOV5:
            return {"images": _input((1, 3, 416, 416), "float32", (0, 1))}
        if self.family == models.MINILM:
            return {name: _input((1, TOKENS), "int64", bounds) for name, bounds in _TEXT_RANGES.items()}
        if self.name in TAGGERS:
            return {"tokens": _input((1, taggers.STEPS), "int64", (0, taggers.WORDS))}
        if recipe := models.RECIPES.get(self.family):
            dtype = "int64" if recipe.inputs == models.TEXT else "float32"
            return {name: _input((1, *recipe.shape), dtype, _TEXT_RANGES.get(name, (-2, 2))) for name in recipe.inputs}
        return json.loads((self.data / "models/models.json").read_text())[f"{self.name}.onnx"]["inputs"]

    @property
    def has_free_batch(self):
        recipe = models.RECIPES.get(self.family)
        return bool(recipe.free) if recipe else self.family in (models.MINILM, "ppocr_mobile_v2_cls", *TAGGERS)

    def feeds(self, count, batch=1):
        """For calibration and timing."""
        if self.has_samples and self.family == "wav2vec2":
            singles = map(speech_feed, sorted((self.data / "speech/calib").glob("*.wav"))[:count])
        elif self.has_samples:
            samples = self._open(_DATA[self.family][0], None)
            repeated = samples.subset(index % len(samples) for index in range(min(count, len(samples)) * batch))
            singles = (each.feed for each in repeated.batches())
        else:
            rng = np.random.default_rng(0)
            singles = ({name: _draw(rng, spec) for name, spec in self.inputs.items()} for _ in range(count * batch))
        while group := list(islice(singles, batch)):
            yield group[0] if batch == 1 else {name: np.concatenate([one[name] for one in group]) for name in group[0]}

    @property
    def labels(self):
        file = _DATA[self.family][2]
        return file and self.data / file

    def other_feeds(self, samples):
        return self._open(samples, None).feeds()

    def test_set(self):
        return self._open(_DATA[self.family][1], self.labels)

    def error(self, outputs, expected, unpaired=0.0):
        """Deformable DETR's TopK meets near ties, which reorder its queries, so those are paired up first.

        In a narrow engine it also picks a few others, so the share `unpaired` of the worst pairs may be left out.
        """
        from scipy.optimize import linear_sum_assignment
        from scipy.spatial.distance import cdist

        outputs = {name: outputs[name] for name in expected}
        if self.family == "deformable_detr" and np.isfinite(outputs["logits"]).all():
            distances = cdist(expected["logits"][0], outputs["logits"][0])
            theirs, ours = linear_sum_assignment(distances)
            best = np.argsort(distances[theirs, ours])[: round(len(ours) * (1 - unpaired))]
            outputs = {name: value[:, ours[best]] for name, value in outputs.items()}
            expected = {name: value[:, theirs[best]] for name, value in expected.items()}
        return relative_l2(outputs, expected)

    def _open(self, samples, labels):
        source = self.data / samples
        specs = [TensorSpec(name, np.dtype(spec["dtype"]), tuple(spec["shape"])) for name, spec in self.inputs.items()]
        return open_data(source, Graph((), tuple(specs), (), {}, {}), labels=labels, task=self.task)


def speech_feed(path):
    """A mono 16-bit clip at 16 kHz, with a mean of 0 and a deviation of 1."""
    from scipy.signal import resample_poly

    with wave.open(str(path)) as clip:
        sound = np.frombuffer(clip.readframes(clip.getnframes()), "<i2").astype(np.float32)
        sound = resample_poly(sound, 16000, clip.getframerate()).astype(np.float32)
    return {"input_values": ((sound - sound.mean()) / sound.std())[None]}


def _input(shape, dtype, bounds):
    return {"shape": shape, "dtype": dtype, "range": bounds}


def _draw(rng, spec):
    return np.asarray(rng.uniform(*spec["range"], spec["shape"]), spec["dtype"])


def add_case_options(parser, default, names=None):
    parser.add_argument("models", nargs="*", default=default, help=names or f"names, or the groups {', '.join(GROUPS)}")
    parser.add_argument(
        "--data",
        type=Path,
        default=Path(os.environ.get("HALFSTEP_TEST_DATA", "."), "data"),
        help="the data folder (default: $HALFSTEP_TEST_DATA/data)",
    )
    models.add_folder_options(parser)


def chosen_cases(parser, options):
    """Models that the data folder should hold and does not are left out, with a note."""
    names = dict.fromkeys(name for given in options.models for name in GROUPS.get(given, [given]))
    known = dict.fromkeys([*GROUPS["all"], YOLOV5, *(name for name in models.NAMES if name not in models.GENERATIVE)])
    if unknown := [name for name in names if name not in known]:
        parser.error(f"unknown model {unknown[0]}; choose from {', '.join([*GROUPS, *known])}")
    cases = [Case(name, options.folder, options.data, options.random_weights) for name in names]
    absent = [case.name for case in cases if case.name not in models.NAMES and not case.path.exists()]
    if absent:
        print(f"Left out, as {options.data} lacks them: {', '.join(absent)}")
    return [case for case in cases if case.name not in absent]


def relative_l2(outputs, expected):
    """The worst over the outputs; infinite where shapes differ or values are not finite."""
    errors = [0.0]
    for name, right in expected.items():
        got, right = (np.asarray(value, np.float64) for value in (outputs[name], right))
        comparable = got.shape == right.shape and np.isfinite(got).all()
        scale = max(np.linalg.norm(right), LEAST_RMS * max(right.size, 1) ** 0.5)
        errors.append(np.linalg.norm(got - right) / scale if comparable else np.inf)
    return float(max(errors))
