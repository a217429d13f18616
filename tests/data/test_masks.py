import numpy as np
import pytest
from PIL import Image

from halfstep.errors import DataError
from tests.data.helpers import labels_of, open_for, spec, write_files

INPUTS = [spec("x", "batch", 3, 4, 4)]
PHOTO = Image.new("RGB", (4, 4))
CLASSES = np.array([[0, 1, 2], [255, 1, 0]], np.uint8)


def with_palette():
    image = Image.fromarray(CLASSES)
    image.putpalette(np.random.default_rng(0).integers(0, 256, 768, np.uint8).tobytes())
    return image


def masks_of(folder, files):
    write_files(folder, {"photos/a.jpg": PHOTO} | {f"masks/{name}": content for name, content in files.items()})
    return open_for(folder / "photos", INPUTS, labels=folder / "masks")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.png", with_palette(), CLASSES),
        ("a_mask.png", Image.fromarray(CLASSES), CLASSES),
        ("A-GT.BMP", Image.fromarray(CLASSES).convert("RGB"), CLASSES),
        ("a.jpg.png", Image.fromarray(CLASSES).convert("RGBA"), CLASSES),
        ("a.png", Image.fromarray(CLASSES * np.uint16(3)), CLASSES * np.uint16(3)),
        ("a.tif", Image.fromarray(CLASSES.astype(np.float32)), CLASSES),
        ("a.png", Image.fromarray(CLASSES > 0), CLASSES > 0),
        ("a.npy", CLASSES[None].astype(">i8"), CLASSES),
    ],
)
def test_a_mask_keeps_its_values_and_its_size(name, content, expected, tmp_path):
    (mask,) = labels_of(masks_of(tmp_path, {name: content}))
    assert mask.dtype.kind in "iu"
    np.testing.assert_array_equal(mask, expected)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.png": with_palette().convert("RGB")}, "is a colour image"),
        ({"a.png": Image.fromarray(np.dstack([CLASSES * 0, CLASSES]))}, "in its transparency"),
        ({"a.npy": CLASSES / 2}, "not class indices"),
        ({"a.npy": np.zeros((2, 3, 4), int)}, "is not a mask"),
        ({"a.npy": CLASSES, "a.png": with_palette()}, "Both a.npy and a.png"),
        ({"b.png": with_palette()}, "has the stem of any sample"),
    ],
)
def test_what_is_no_mask_gets_a_message(files, message, tmp_path):
    with pytest.raises(DataError, match=message):
        labels_of(masks_of(tmp_path, files))


def test_every_image_needs_a_mask_which_is_read_only_with_it(tmp_path):
    write_files(tmp_path, {"photos/b.jpg": PHOTO})
    with pytest.raises(DataError, match=r"1 of the 2 samples, and none for .*b\.jpg"):
        masks_of(tmp_path, {"a.png": with_palette()})
    dataset = masks_of(tmp_path, {"b.png": "damaged"})
    with pytest.raises(DataError, match=r"b\.png is damaged"):
        dataset.read(1)


@pytest.mark.parametrize(("mask", "labels"), [("a_mask.png", "."), ("masks/a.png", "masks")])
def test_masks_among_the_images_are_no_samples(mask, labels, tmp_path):
    write_files(tmp_path, {"a.png": PHOTO, mask: with_palette()})
    np.testing.assert_array_equal(labels_of(open_for(tmp_path, INPUTS, labels=tmp_path / labels)), [CLASSES])
