import numpy as np
import pytest

import halfstep
from halfstep.arguments.checks import parse_layer_precision, parse_shapes


@pytest.mark.parametrize(
    ("given", "shapes"),
    [
        ("x:1x3", {"x": (1, 3)}),
        ("input:0:1x3x224x224,mask:0:8", {"input:0": (1, 3, 224, 224), "mask:0": (8,)}),
        (["'a:b':2X2", "onnx::Conv_0:4, c,d:5"], {"a:b": (2, 2), "onnx::Conv_0": (4,), "c,d": (5,)}),
        ({"x": np.array([1, 2])}, {"x": (1, 2)}),
    ],
)
def test_shapes(given, shapes):
    assert parse_shapes("--shapes", given) == shapes


@pytest.mark.parametrize("given", ["", "x", "x:", "x:1x", "x:-1x3", "x:1x3,y", {"x": 3}, {"x": (1.5,)}])
def test_bad_shapes(given):
    with pytest.raises(halfstep.UsageError, match="--shapes"):
        parse_shapes("--shapes", given)


def test_the_last_layer_pattern_comes_last():
    assert list(parse_layer_precision(["a=b=fp16", "*=int8", "a=b=FP32"]).items()) == [("*", "int8"), ("a=b", "fp32")]
