"""Writes small models and data into the working folder, under the names that the manual's commands use."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import halfstep
from tests.commands import classifier
from tests.data.helpers import write_files
from tests.models import Net
from tests.runtime.state.decoders import spelled_out
from tests.tasks.helpers import photos, token_model
from tests.tasks.test_yolo import CELLS, CLASSES, IN_PHOTO, NAMES, candidates
from tests.tensorrt.test_explain_pasted import summary
from tests.tensorrt.test_tao import SPEC, small_detr
from tests.texts import WORDS, sentiment_model, word_tokenizer

HUB = {"hf://Xenova/all-MiniLM-L6-v2": "minilm.onnx", "hf://HuggingFaceTB/SmolLM2-135M-Instruct": "tokenizer.json"}
"""The file that takes the place of each name on the hub."""


def write_image_classifier():
    """Its photos are sorted into folders by its own answers."""
    onnx.save(classifier(), "vit.onnx")
    halfstep.run("vit.onnx", photos(Path("all"), 120, (9, 9)), "a.json", task="imagenet", mean=0.5, std=0.5)
    for answer in json.loads(Path("a.json").read_text()):
        (folder := Path("photos", str(answer["class"]))).mkdir(parents=True, exist_ok=True)
        Path("all", answer["sample"]).rename(folder / answer["sample"])


def write_detector():
    """It finds the same two objects in every photo, as the labels do."""
    pytest.importorskip("pycocotools")
    net = Net()
    features = net.Relu(net.Conv(net.input("images", [1, 3, 64, 64]), net.weight(8, 3, 8, 8), strides=[8, 8]))
    jitter = net.Mul(net.ReduceMean(features, keepdims=0), 1e-3)
    model = net.model(net.Add(np.float32([candidates(3 * CELLS, 0.95)]), jitter, outputs=["output0"]))
    onnx.helper.set_model_props(model, NAMES)
    onnx.save(model, "yolov5n.onnx")

    names = [path.name for path in sorted(photos(Path("coco/val"), 12).iterdir())]
    photos(Path("images/val"), 12)
    for folder in ("coco/calib", "images/train"):
        photos(Path(folder), 16, (126, 64))
    objects = list(zip(CLASSES.tolist(), IN_PHOTO, strict=True))
    lines = [f"{kind} {(x + w / 2) / 128} {(y + h / 2) / 64} {w / 128} {h / 64}\n" for kind, (x, y, w, h) in objects]
    boxes = [
        {"image_id": n, "category_id": kind + 1, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
        for n in range(len(names))
        for kind, box in objects
    ]
    instances = {
        "images": [{"id": n, "file_name": name, "width": 128, "height": 64} for n, name in enumerate(names)],
        "annotations": [box | {"id": n} for n, box in enumerate(boxes, 1)],
        "categories": [{"id": n, "name": name} for n, name in enumerate(["cat", "dog", "owl"], 1)],
    }
    files = {f"labels/val/{Path(name).stem}.txt": "".join(lines) for name in names}
    files["data.yaml"] = "train: images/train\nval: images/val\nnames: [cat, dog, owl]\n"
    write_files(Path(), files | {"coco/instances_val.json": json.dumps(instances)})


def write_text_models():
    random = np.random.default_rng(0)
    sentences = [" ".join(random.choice(WORDS[4:8], random.integers(3, 9))) for _ in range(120)]
    rows = [f"{each}\t{int(each.count('good') > each.count('bad'))}\n" for each in sentences]
    files = {
        "tokenizer.json": json.dumps(word_tokenizer()),
        "sentences.txt": "\n".join(sentences),
        "dev.tsv": "text\tlabel\n" + "".join(rows),
        "wiki.txt": " ".join(sentences[:40]),
        "held_out.txt": " ".join(sentences[40:80]),
    }
    write_files(Path(), files)
    onnx.save(token_model(random.standard_normal((len(WORDS), 16)), output="last_hidden_state"), "minilm.onnx")
    onnx.save(sentiment_model(), "classifier.onnx")
    Path("build/models").mkdir(parents=True)
    onnx.save(spelled_out(1), "build/models/smollm2.onnx")


def write_tensorrt_files():
    onnx.save(small_detr(), "dino.onnx")
    files = {"spec.yaml": SPEC, "fp16.log": summary(19.5, 50.7, 51.2), "int8.log": summary(18.9, 52.6, 52.5)}
    write_files(Path(), files)
