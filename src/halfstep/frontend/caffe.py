"""A Caffe network, as ONNX nodes: a .prototxt for its layers and a .caffemodel for their weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from halfstep.errors import ModelError
from halfstep.frontend.assembly import END, Assembly, Operand, UnsupportedError, check_outputs, integers, real
from halfstep.frontend.messages import Binary, Text
from halfstep.ir.graph import Attribute, Shape
from halfstep.ir.onnx.stored import StoredModel
from halfstep.text import read_bytes, read_text

_FORMS = ((100, 1, 7), (2, 4, 6))
"""The field numbers of a layer, its name and its weights: today's, and those of the `layers` of 2014."""


def import_caffe(
    path: Path, weights: Path, outputs: Sequence[str], asked: Sequence[Mapping[str, Shape]]
) -> StoredModel:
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
        assembly.input(name, _with_sides_freed(name, shape, asked))
    for layer in _needed(layers, outputs):
        name = layer.get("name", "") or layer.all("top")[0]
        with assembly.layer(name, layer.get("type", "")):
            if not (convert := _CONVERTERS.get(_kind(layer))):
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


def _with_sides_freed(name: str, shape: list[int], asked: Sequence[Mapping[str, Shape]]) -> list[int]:
    """The file's image size stands unless another is asked for, as tasks fit their images to it. -1 is a free size."""
    others = (other for shapes in asked for key, other in shapes.items() if key == name or fnmatchcase(name, key))
    if any(list(other[1:2]) == shape[1:2] and list(other[2:]) != shape[2:] for other in others):
        return [*shape[:2], *(-1 for _ in shape[2:])]
    return shape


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


class Blob(NamedTuple):
    tensor: str
    rank: int


@dataclass(frozen=True)
class Layer:
    assembly: Assembly
    message: Text
    bottoms: list[Blob]
    trained: list[np.ndarray]
    weights_file: Path

    @property
    def source(self) -> str:
        return self.bottoms[0].tensor

    @property
    def rank(self) -> int:
        return self.bottoms[0].rank

    def settings(self, kind: str) -> Text:
        return self.message.child(f"{kind}_param")

    def weight(self, index: int) -> np.ndarray:
        if index >= len(self.trained):
            raise ModelError(
                f"{self.weights_file} lacks weights for the layer {self.message.get('name', '')!r}. "
                "Give the .caffemodel that belongs to this network with --weights."
            )
        return self.trained[index]

    def along(self, vector: np.ndarray, axis: int) -> np.ndarray:
        return vector.reshape(-1, *[1] * (self.rank - 1 - axis % self.rank))

    def main(self, op: str, *operands: Operand, **attributes: Attribute) -> list[Blob]:
        """One node that reads the first bottom, and keeps its rank."""
        return [Blob(self.assembly.main(op, self.source, *operands, **attributes), self.rank)]


def _window(settings: Text, name: str, default: int, count: int) -> tuple[int, ...]:
    stem = name.removesuffix("_size")
    if settings.all(f"{stem}_h") or settings.all(f"{stem}_w"):
        return settings.get(f"{stem}_h", default), settings.get(f"{stem}_w", default)
    values = settings.integers(name) or [default]
    return tuple(values * count if len(values) == 1 else values)


def _convolution(layer: Layer, op: str = "Conv") -> list[Blob]:
    settings, axes = layer.settings("convolution"), layer.rank - 2
    if settings.get("axis", 1) != 1 or len(layer.bottoms) > 1:
        raise UnsupportedError("it has several inputs, or its channels are not on axis 1")
    kernel, count, groups = _window(settings, "kernel_size", 1, axes), settings.get("num_output", 0), _groups(layer)
    shape = (count, -1, *kernel) if op == "Conv" else (-1, count // groups, *kernel)
    bias = [layer.weight(1).reshape(count)] if settings.get("bias_term", True) else []
    strides, pads = _window(settings, "stride", 1, axes), _window(settings, "pad", 0, axes) * 2
    dilations = _window(settings, "dilation", 1, axes)
    weight = layer.weight(0).reshape(shape)
    return layer.main(op, weight, *bias, strides=strides, pads=pads, dilations=dilations, group=groups)


def _groups(layer: Layer) -> int:
    settings = layer.settings("convolution")
    depthwise = "depthwise" in layer.message.get("type", "").lower()
    return settings.get("group", settings.get("num_output", 0) if depthwise else 1)


def _pooling(layer: Layer) -> list[Blob]:
    settings = layer.settings("pooling")
    op = {"MAX": "MaxPool", "0": "MaxPool", "AVE": "AveragePool", "1": "AveragePool"}.get(settings.get("pool", "MAX"))
    if not op or len(layer.message.all("top")) > 1:
        raise UnsupportedError("only maximum and average pooling with one output are")
    if settings.get("global_pooling", False):
        return layer.main(f"Global{op}")
    rounds_up = settings.get("round_mode", "CEIL") in ("CEIL", "0") and settings.get("ceil_mode", True)
    return layer.main(
        op,
        kernel_shape=_window(settings, "kernel_size", 1, 2),
        strides=_window(settings, "stride", 1, 2),
        pads=_window(settings, "pad", 0, 2) * 2,
        ceil_mode=int(rounds_up),
        **({"count_include_pad": 1} if op == "AveragePool" else {}),
    )


def _inner_product(layer: Layer) -> list[Blob]:
    settings = layer.settings("inner_product")
    if settings.get("axis", 1) % layer.rank != 1:
        raise UnsupportedError("it does not flatten from axis 1")
    count, transposed = settings.get("num_output", 0), settings.get("transpose", False)
    weight = layer.weight(0).reshape((-1, count) if transposed else (count, -1))
    bias = [layer.weight(1).reshape(count)] if settings.get("bias_term", True) else []
    rows = layer.source if layer.rank == 2 else layer.assembly.step("Flatten", layer.source)
    return [Blob(layer.assembly.main("Gemm", rows, weight, *bias, transB=int(not transposed)), 2)]


def _batch_norm(layer: Layer) -> list[Blob]:
    """The file holds running sums, and what to divide them by."""
    count = float(layer.weight(2)[0])
    mean, variance = (layer.weight(index) * np.float32(1 / count if count else 0) for index in (0, 1))
    epsilon = layer.settings("batch_norm").get("eps", 1e-5)
    return layer.main("BatchNormalization", np.ones_like(mean), np.zeros_like(mean), mean, variance, epsilon=epsilon)


def _second_operand(layer: Layer, settings: Text) -> Operand:
    axis = settings.get("axis", 1) % layer.rank
    if len(layer.bottoms) > 1:
        other = layer.bottoms[1]
        trailing = range(other.rank, layer.rank - axis)
        return layer.assembly.step("Unsqueeze", other.tensor, integers(*trailing)) if trailing else other.tensor
    if settings.get("num_axes", 1) not in (0, 1):
        raise UnsupportedError("its weights span several axes")
    return layer.along(layer.weight(0), axis)


def _scale(layer: Layer) -> list[Blob]:
    settings = layer.settings("scale")
    (scaled,) = layer.main("Mul", _second_operand(layer, settings))
    if not settings.get("bias_term", False):
        return [scaled]
    bias = layer.along(layer.weight(2 - len(layer.bottoms)), settings.get("axis", 1))
    return [Blob(layer.assembly.step("Add", scaled.tensor, bias), layer.rank)]


def _eltwise(layer: Layer) -> list[Blob]:
    settings = layer.settings("eltwise")
    op = {"PROD": "Mul", "0": "Mul", "SUM": "Add", "1": "Add", "MAX": "Max", "2": "Max"}[
        settings.get("operation", "SUM")
    ]
    factors = list(map(float, settings.all("coeff"))) or [1.0] * len(layer.bottoms)
    total, *middle, last = (
        blob.tensor if factor == 1 else layer.assembly.step("Mul", blob.tensor, real(factor))
        for blob, factor in zip(layer.bottoms, factors, strict=True)
    )
    for term in middle:
        total = layer.assembly.step(op, total, term)
    return [Blob(layer.assembly.main(op, total, last), layer.rank)]


def _relu(layer: Layer) -> list[Blob]:
    slope = layer.settings("relu").get("negative_slope", 0.0)
    return layer.main("LeakyRelu", alpha=slope) if slope else layer.main("Relu")


def _clip(layer: Layer) -> list[Blob]:
    settings = layer.settings("clip")
    return layer.main("Clip", real(settings.get("min", 0.0)), real(settings.get("max", 6.0)))


def _power(layer: Layer) -> list[Blob]:
    settings, assembly = layer.settings("power"), layer.assembly
    (scaled,) = layer.main("Mul", real(settings.get("scale", 1.0)))
    shifted, power = assembly.step("Add", scaled.tensor, real(settings.get("shift", 0.0))), settings.get("power", 1.0)
    return [Blob(shifted if power == 1 else assembly.step("Pow", shifted, real(power)), layer.rank)]


def _lrn(layer: Layer) -> list[Blob]:
    settings = layer.settings("lrn")
    if settings.get("norm_region", "0") not in ("ACROSS_CHANNELS", "0"):
        raise UnsupportedError("it normalises within a channel")
    alpha, beta, bias = settings.get("alpha", 1.0), settings.get("beta", 0.75), settings.get("k", 1.0)
    return layer.main("LRN", size=settings.get("local_size", 5), alpha=alpha, beta=beta, bias=bias)


def _normalize(layer: Layer) -> list[Blob]:
    settings, step = layer.settings("norm"), layer.assembly.step
    axes = range(1, layer.rank if settings.get("across_spatial", True) else 2)
    squares = step("ReduceSum", step("Mul", layer.source, layer.source), integers(*axes))
    (unit,) = layer.main("Div", step("Sqrt", step("Add", squares, real(settings.get("eps", 1e-10)))))
    return [Blob(step("Mul", unit.tensor, layer.along(layer.weight(0), 1)), layer.rank)]


def _concat(layer: Layer) -> list[Blob]:
    settings = layer.settings("concat")
    others = (blob.tensor for blob in layer.bottoms[1:])
    return layer.main("Concat", *others, axis=settings.get("axis", settings.get("concat_dim", 1)))


def _slice(layer: Layer) -> list[Blob]:
    settings, assembly, count = layer.settings("slice"), layer.assembly, len(layer.message.all("top"))
    axis = settings.get("axis", settings.get("slice_dim", 1)) % layer.rank
    bounds: list[Operand] = [integers(point) for point in settings.integers("slice_point")]
    if not bounds:
        width = assembly.step("Div", assembly.step("Shape", layer.source, start=axis, end=axis + 1), integers(count))
        bounds = [assembly.step("Mul", width, integers(place)) for place in range(1, count)]
    pieces = pairwise([integers(0), *bounds, integers(END)])
    return [layer.main("Slice", start, end, integers(axis))[0] for start, end in pieces]


def _crop(layer: Layer) -> list[Blob]:
    settings, step = layer.settings("crop"), layer.assembly.step
    axes = range(settings.get("axis", 2) % layer.rank, layer.rank)
    starts = np.broadcast_to(integers(*settings.integers("offset") or [0]), len(axes))
    ends = step("Add", step("Shape", layer.bottoms[1].tensor, start=axes[0]), starts)
    return layer.main("Slice", starts, ends, integers(*axes))


def _reshaped(layer: Layer, first: int, end: int, sizes: list[int]) -> list[Blob]:
    """Axes `first` up to `end` take `sizes`. A size of 0 copies the input's."""
    shape: Operand = integers(*[0] * first, *sizes)
    if end < layer.rank:
        shape = layer.assembly.step("Concat", shape, layer.assembly.step("Shape", layer.source, start=end), axis=0)
    return [Blob(layer.assembly.main("Reshape", layer.source, shape), first + len(sizes) + layer.rank - end)]


def _flatten(layer: Layer) -> list[Blob]:
    settings = layer.settings("flatten")
    return _reshaped(layer, settings.get("axis", 1) % layer.rank, settings.get("end_axis", -1) % layer.rank + 1, [-1])


def _reshape(layer: Layer) -> list[Blob]:
    settings = layer.settings("reshape")
    first, count = settings.get("axis", 0) % (layer.rank + 1), settings.get("num_axes", -1)
    sizes = settings.child("shape").integers("dim")
    if first == 0 and sizes[0] > 0:  # The file's own batch size, which is free here.
        sizes[0] = 0
    return _reshaped(layer, first, layer.rank if count < 0 else first + count, sizes)


def _permute(layer: Layer) -> list[Blob]:
    order = layer.settings("permute").integers("order")
    return layer.main("Transpose", perm=(*order, *(axis for axis in range(layer.rank) if axis not in order)))


def _upsample(layer: Layer) -> list[Blob]:
    if len(layer.bottoms) > 1:
        raise UnsupportedError("it unpools by a mask")
    factor = layer.settings("upsample").get("scale", 2.0)
    scales = np.array([1, 1, factor, factor], np.float32)
    return layer.main("Resize", "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


_CONVERTERS: dict[str, Callable[[Layer], list[Blob]]] = {
    "absval": lambda layer: layer.main("Abs"),
    "batchnorm": _batch_norm,
    "bias": lambda layer: layer.main("Add", _second_operand(layer, layer.settings("bias"))),
    "bnll": lambda layer: layer.main("Softplus"),
    "clip": _clip,
    "concat": _concat,
    "convolution": _convolution,
    "convolutiondepthwise": _convolution,
    "crop": _crop,
    "deconvolution": partial(_convolution, op="ConvTranspose"),
    "depthwiseconvolution": _convolution,
    "dropout": lambda layer: layer.bottoms,
    "eltwise": _eltwise,
    "elu": lambda layer: layer.main("Elu", alpha=layer.settings("elu").get("alpha", 1.0)),
    "flatten": _flatten,
    "innerproduct": _inner_product,
    "lrn": _lrn,
    "normalize": _normalize,
    "permute": _permute,
    "pooling": _pooling,
    "power": _power,
    "prelu": lambda layer: layer.main("PRelu", layer.along(layer.weight(0), 1)),
    "relu": _relu,
    "relu6": _clip,
    "reshape": _reshape,
    "scale": _scale,
    "sigmoid": lambda layer: layer.main("Sigmoid"),
    "slice": _slice,
    "softmax": lambda layer: layer.main("Softmax", axis=layer.settings("softmax").get("axis", 1)),
    "split": lambda layer: layer.bottoms * len(layer.message.all("top")),
    "tanh": lambda layer: layer.main("Tanh"),
    "upsample": _upsample,
}
