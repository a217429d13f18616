"""Models that give what a test tells them to, and images to run them on."""

import json

import numpy as np
import onnx
from PIL import Image

import halfstep
from tests.models import Net


def giving(size=(64, 64), properties=None, **outputs):
    """A model for images of this height and width, whose outputs are these, with a batch axis."""
    net = Net()
    x = net.input("images", [1, 3, *size])
    zero = net.Mul(net.ReduceMax(x, keepdims=0), 0.0)
    for name, value in outputs.items():
        value = np.asarray(value, np.float32 if np.asarray(value).dtype.kind == "f" else np.int32)[np.newaxis]
        net.Add(value, net.Cast(zero, to=onnx.helper.np_dtype_to_tensor_dtype(value.dtype)), outputs=[name])
    model = net.model(*outputs)
    onnx.helper.set_model_props(model, properties or {})
    return model


def photos(folder, count=1, size=(128, 64), suffix=".png"):
    """`size` is width and height."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        pixels = np.random.default_rng(number).integers(0, 256, (*size[::-1], 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number + 7:04}{suffix}")
    return folder


def answers(model, data, folder, **options):
    result = halfstep.run(model, data, folder / "answers.json", device="reference", **options)
    records = json.loads((folder / "answers.json").read_text())
    assert result.answers == len(records)
    return records


def evaluate(*models, **options):
    return halfstep.eval(*models, device="reference", **options)


def codes(result):
    return [finding.code for finding in result.findings]


def token_model(table, length="sequence", output="logits"):
    """Each token's output is its row of the table."""
    net = Net()
    ids, _ = (net.input(name, ["batch", length], np.int64) for name in ("input_ids", "attention_mask"))
    return net.model(net.Gather(table.astype(np.float32), ids, outputs=[output]))


def padded_tokens(count=24, length=12, vocabulary=50, left=False):
    """Token 0 is padding, and nothing else."""
    random = np.random.default_rng(0)
    ids = random.integers(1, vocabulary, (count, length))
    ids[np.arange(length) >= random.integers(3, length, (count, 1))] = 0
    ids = ids[:, ::-1].copy() if left else ids
    return {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64)}
