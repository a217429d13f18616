"""A Caffe network: a .prototxt for its layers and a .caffemodel for their weights."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from halfstep.errors import ModelError
from halfstep.frontend.assembly import Assembly, UnsupportedError, check_outputs
from halfstep.frontend.caffe_layers import CONVERTERS, Blob, Layer
from halfstep.frontend.messages import Binary, Text
from halfstep.ir.onnx.stored import StoredModel
from halfstep.text import read_bytes, read_text

_FORMS = ((100, 1, 7), (2, 4, 6))
"""The field numbers of a layer, its name and its weights: today's, and those of the `layers` of 2014."""


def import_caffe(path: Path, weights: Path, outputs: Sequence[str]) -> StoredModel:
    net = Text.parse(read_text(path, ModelError))
    layers = [layer for layer in net.all("layer") + net.all("layers") if _runs_in_inference(layer)]
    shapes = dict(_input_shapes(net, layers))
    layers = [layer for layer in layers if _kind(layer) != "input"]
    if not shapes or not layers:
        raise ModelError(f"{path} declares no input, or no layer. Give the deploy.prototxt, not a training file.")
    tops = [top for layer in layers for top in layer.all("top")]
    check_outputs(path, outputs, tops)
    outputs = list(outputs) or _unread(layers)
    trained = _read_weights(weights)
    assembly = Assembly(path, [*shapes, *tops, *(layer.get("name", "") for layer in layers)])
    blobs = {name: Blob(name, len(shape)) for name, shape in shapes.items()}
    for name, shape in shapes.items():
        assembly.input(name, shape)
    for layer in _needed(layers, outputs):
        name = layer.get("name", "") or layer.all("top")[0]
        with assembly.layer(name, layer.get("type", "")):
            if not (convert := CONVERTERS.get(_kind(layer))):
                raise UnsupportedError
            results = convert(
                Layer(assembly, layer, [blobs[each] for each in layer.all("bottom")], trained.get(name, []), weights)
            )
            blobs |= zip(layer.all("top"), results, strict=True)
    return assembly.finish({name: blob.tensor for name, blob in blobs.items()}, outputs)


def _kind(layer: Text) -> str:
    """One spelling for `InnerProduct` and the older `INNER_PRODUCT`."""
    return layer.get("type", "").lower().replace("_", "")


def _runs_in_inference(layer: Text) -> bool:
    def phases(rule: str) -> list[str]:
        return [each.get("phase", "TEST") for each in layer.all(rule)]

    return "TEST" in (phases("include") or ["TEST"]) and "TEST" not in phases("exclude") and bool(layer.all("top"))


def _input_shapes(net: Text, layers: Sequence[Text]) -> Iterator[tuple[str, list[int]]]:
    dims = net.integers("input_dim")
    shapes = [shape.integers("dim") for shape in net.all("input_shape")]
    yield from zip(net.all("input"), shapes or [dims[at : at + 4] for at in range(0, len(dims), 4)], strict=False)
    for layer in layers:
        if _kind(layer) == "input" and (given := layer.child("input_param").all("shape")):
            for place, top in enumerate(layer.all("top")):
                yield top, given[min(place, len(given) - 1)].integers("dim")


def _unread(layers: Sequence[Text]) -> list[str]:
    unread: list[str] = []
    for layer in layers:
        unread = [name for name in unread if name not in layer.all("bottom")] + layer.all("top")
    return list(dict.fromkeys(unread))


def _needed(layers: Sequence[Text], outputs: Sequence[str]) -> list[Text]:
    wanted, needed = set(outputs), []
    for layer in reversed(layers):
        if wanted.intersection(layer.all("top")):
            wanted = wanted.difference(layer.all("top")).union(layer.all("bottom"))
            needed.append(layer)
    return needed[::-1]


def _read_weights(path: Path) -> dict[str, list[np.ndarray]]:
    """Each layer's weights. They are flat, as older files pad their shapes to four axes."""
    content = read_bytes(path, ModelError)
    try:
        net = Binary(content)
        return {
            layer.text(name): [
                blob.array(5, "<f4") if 5 in blob.fields else blob.array(8, "<f8").astype(np.float32)
                for blob in layer.children(blobs)
            ]
            for layers, name, blobs in _FORMS
            for layer in net.children(layers)
        }
    except ValueError as error:
        raise ModelError(f"{path} is not a whole .caffemodel: {error}. Copy or download it again.") from error
