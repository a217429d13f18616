import numpy as np
import pytest

from halfstep.errors import DataError
from halfstep.ir.feeds import check_feed, format_shape
from halfstep.ir.graph import TensorSpec

SPECS = [
    TensorSpec("image", np.dtype(np.float32), ("n", 3, 4, 4), min_shape=(2, 3, 4, 4), max_shape=(4, 3, 4, 4)),
    TensorSpec("ids", np.dtype(np.int32), ("n",)),
]
GOOD = {"ids": np.arange(2), "image": np.ones((2, 3, 4, 4), order="F")}


def test_inputs_come_back_ordered_converted_and_contiguous():
    checked = check_feed(SPECS, GOOD)
    assert [(name, value.dtype) for name, value in checked.items()] == [("image", np.float32), ("ids", np.int32)]
    assert checked["image"].flags.c_contiguous
    assert check_feed(SPECS, checked)["image"] is checked["image"]


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        (GOOD["image"], "dictionary"),
        ({"image": GOOD["image"]}, "'ids' is missing"),
        (GOOD | {"mask": 1}, "no input named 'mask'.*'image', 'ids'"),
        (GOOD | {"image": np.ones((2, 3, 4, 4), np.uint8)}, "'image' has type uint8"),
        (GOOD | {"ids": np.ones(2)}, "'ids' has type float64"),
        (GOOD | {"ids": np.array([1, 2**40])}, "do not fit"),
        (GOOD | {"image": np.full((2, 3, 4, 4), 1e100)}, "do not fit"),
        (GOOD | {"image": np.ones((3, 4, 4))}, "batch axis"),
        (GOOD | {"image": np.ones((2, 4, 4, 3))}, "channels-last"),
        (GOOD | {"image": np.ones((1, 3, 4, 4))}, "'image'.*minimum"),
        (GOOD | {"image": np.ones((5, 3, 4, 4))}, "'image'.*--max-shapes"),
    ],
)
def test_a_wrong_feed_is_explained(feed, message):
    with pytest.raises(DataError, match=message):
        check_feed(SPECS, feed)


def test_a_shape_is_spaced_out_where_its_names_hold_an_x():
    assert [format_shape(each) for each in (("batch", 3), ("x_dim0", None, 3))] == ["batchx3", "x_dim0 x ? x 3"]
