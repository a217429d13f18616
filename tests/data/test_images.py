import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from halfstep.arguments.options import Preprocessing
from halfstep.data import image_files
from halfstep.errors import DataError, ModelError, UsageError
from halfstep.tasks.presets import resolve_task
from tests.data.helpers import open_for, spec, values_of

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
GREY = np.repeat(PIXELS[..., :1], 3, axis=2)


def tensor(folder, pixels, dims, task=None, **options):
    Image.fromarray(pixels).save(folder / "a.png")
    data = open_for(folder, [spec("x", 1, *dims)], task=resolve_task(task, Preprocessing(**options)))
    return values_of(data)[0]


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return Image.fromarray(np.rot90(PIXELS)), "a.png", {"exif": exif}, PIXELS


@pytest.mark.parametrize(
    ("image", "name", "options", "expected"),
    [
        (Image.fromarray(PIXELS), "A.BMP", {}, PIXELS),
        (Image.fromarray(PIXELS).convert("RGBA"), "a.png", {}, PIXELS),
        (Image.fromarray(PIXELS).convert("CMYK"), "a.tiff", {}, PIXELS),
        (Image.fromarray(GREY[..., 0]), "a.png", {}, GREY),
        (Image.fromarray(GREY[..., 0]).convert("P"), "a.gif", {}, GREY),
        (Image.fromarray(GREY[..., 0].astype(np.uint16) * 257), "a.png", {}, GREY),
        rotated(),
    ],
)
def test_images_as_people_save_them(tmp_path, image, name, options, expected):
    image.save(tmp_path / name, **options)
    for stray in (".DS_Store", "._a.png", "Thumbs.db", "notes.txt"):
        (tmp_path / stray).write_text("stray")
    values = values_of(open_for(tmp_path, [spec("x", "n", 6, 8, 3)]))
    np.testing.assert_array_equal(values, expected[None] / np.float32(255))


@pytest.mark.parametrize("pixels", [GREY[..., 0].astype(np.uint16), GREY[..., 0].astype(np.int32) << 20])
def test_deep_pixels_whose_white_is_unknown(tmp_path, pixels):
    Image.fromarray(pixels).save(tmp_path / "a.tiff")
    with pytest.raises(DataError, match="what stands for white is unknown"):
        open_for(tmp_path, [spec("x", "n", 6, 8, 3)])


def deep_png(pixels):
    height, width, channels = pixels.shape
    header = struct.pack(">2I5B", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = np.pad(pixels.astype(">u2", order="C").view(np.uint8).reshape(height, -1), [(0, 0), (1, 0)])
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows.tobytes()), b"IEND"
    framed = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def deep_tiff(pixels, compress=False):
    strip = pixels.astype("<u2").tobytes()
    strip = zlib.compress(strip) if compress else strip
    height, width, channels = pixels.shape
    tags = {256: width, 257: height, 258: 16, 259: 8 if compress else 1, 262: 2 if channels > 1 else 0, 273: 8}
    tags |= {277: channels, 278: height, 279: len(strip)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(strip)) + strip + struct.pack("<H", len(tags)) + entries + bytes(4)


def opaque(pixels):
    return np.dstack([pixels, np.full(pixels.shape[:2], 65535)])


DEEP_FILES = {
    "rgb.png": deep_png,
    "rgba.png": lambda pixels: deep_png(opaque(pixels)),
    "grey-alpha.png": lambda pixels: deep_png(opaque(pixels[..., :1])),
    "rgb.tif": deep_tiff,
    "deflated.tif": lambda pixels: deep_tiff(pixels, compress=True),
    "rgb.ppm": lambda pixels: b"P6 8 6 65535\n" + pixels.astype(">u2").tobytes(),
    "grey.pgm": lambda pixels: b"P5 8 6 65535\n" + pixels[..., 0].astype(">u2").tobytes(),
}


@pytest.mark.parametrize("name", DEEP_FILES)
def test_16_bits_in_every_mode(tmp_path, name):
    def read(factor):
        (tmp_path / name).write_bytes(DEEP_FILES[name](GREY.astype(int) * factor))
        return values_of(open_for(tmp_path, [spec("x", "n", 6, 8, 3)]))[0]

    np.testing.assert_array_equal(read(257), GREY / np.float32(255))
    assert not read(0).any()
    with pytest.raises(DataError, match="what stands for white is unknown"):
        read(1)


def test_a_16_bit_tiff_in_which_zero_is_white(tmp_path):
    (tmp_path / "a.tif").write_bytes(deep_tiff(65535 - GREY[..., :1].astype(int) * 257))
    np.testing.assert_array_equal(values_of(open_for(tmp_path, [spec("x", "n", 6, 8, 3)]))[0], GREY / np.float32(255))


@pytest.mark.parametrize(("side", "left"), [(7, 0), (5, 2), (3, 2), (1, 4)])
def test_a_crops_offset_is_rounded_half_to_even(tmp_path, side, left):
    result = tensor(tmp_path, PIXELS, (6, side, 3), resize=6, crop=(6, side), layout="nhwc")
    np.testing.assert_array_equal(result, PIXELS[:, left : left + side] / np.float32(255))


def test_a_photograph_that_cannot_be_read_is_no_stray_file(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    (tmp_path / "b.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(DataError, match=r"b\.HEIC.*Convert it"):
        open_for(tmp_path, [spec("x", "n", 6, 8, 3)])


def test_imagenet_crops_the_centre_and_normalises(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (256, 300, 3), np.uint8)
    expected = (pixels[16:240, 38:262] / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    np.testing.assert_allclose(
        tensor(tmp_path, pixels, (3, "h", "w"), "imagenet"), expected.transpose(2, 0, 1), atol=1e-6
    )
    assert tensor(tmp_path, pixels, (299, 299, 3), "imagenet").shape == (299, 299, 3)


def test_yolox_letterboxes_bgr_pixels(tmp_path):
    result = tensor(tmp_path, PIXELS, (3, 8, 8), "yolox")
    np.testing.assert_array_equal(result[:, :6], PIXELS[..., ::-1].transpose(2, 0, 1))
    assert (result[:, 6:] == 114).all()


def test_overrides(tmp_path):
    result = tensor(
        tmp_path,
        PIXELS,
        ("a", "b", "c"),
        "imagenet",
        resize="6",
        crop="4x2",
        mean="104,117,123",
        std=1,
        channel_order="BGR",
        layout="nhwc",
    )
    np.testing.assert_array_equal(result, PIXELS[1:5, 3:5, ::-1] - np.array([104, 117, 123]))
    assert tensor(tmp_path, PIXELS, (3, "h", "w"), resize="3x5").shape == (3, 3, 5)
    assert (tensor(tmp_path, PIXELS, (3, 8, 8), letterbox=True)[:, 6:] == np.float32(114) / 255).all()


def test_pixel_arrays_are_preprocessed_under_a_task():
    task = resolve_task(None, Preprocessing(mean=0.5, std=0.5))
    values = values_of(open_for({"x": PIXELS[None]}, [spec("x", "n", 6, 8, 3)], task=task))
    np.testing.assert_allclose(values[0], PIXELS / 127.5 - 1, atol=1e-6)


def test_a_preset_survives_the_engine_file():
    task = resolve_task("imagenet", Preprocessing(crop="200x100", mean=0.5))
    stored = json.loads(json.dumps(task.to_json()))
    assert resolve_task(None, None, stored) == task
    assert resolve_task(None, Preprocessing(std=0.25), stored).recipe.mean == (0.5,)
    assert resolve_task(None) is None
    with pytest.raises(ModelError, match="stored task"):
        resolve_task(None, None, stored | {"decoder": "code.py:run"})


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ssd", {}, "no task 'ssd'"),
        ("absent.py:task", {}, "does not exist"),
        ("imagenet", {"crop": "big"}, "--crop cannot be big"),
        ("imagenet", {"std": 0}, "divided by 0"),
        ("imagenet", {"mean": 127.5}, "both --mean and --std"),
        ("imagenet", {"layout": "chw"}, "nchw or nhwc"),
        ("imagenet", {"crop": 8, "letterbox": True}, "exclude"),
    ],
)
def test_bad_tasks(name, options, message):
    with pytest.raises(UsageError, match=message):
        resolve_task(name, Preprocessing(**options))


def test_images_that_cannot_be_used(tmp_path, monkeypatch):
    with pytest.raises(DataError, match=r"a\.png is 6x8, but input 'x' takes 4x4"):
        tensor(tmp_path, PIXELS, (3, 4, 4))
    with pytest.raises(DataError, match="give images of 5x5"):
        tensor(tmp_path, PIXELS, (3, 4, 4), "imagenet", crop=5)
    with pytest.raises(DataError, match="not an image"):
        tensor(tmp_path, PIXELS, (10,))
    (tmp_path / "b.png").write_bytes((tmp_path / "a.png").read_bytes()[:80])
    with pytest.raises(DataError, match=r"b\.png is damaged"):
        tensor(tmp_path, PIXELS, (3, 6, 8))
    monkeypatch.setattr(image_files, "MAX_PIXELS", 40)
    with pytest.raises(DataError, match="the limit"):
        tensor(tmp_path, PIXELS, (3, 6, 8))


def decode(folder, task, outputs):
    Image.new("RGB", (128, 64)).save(folder / "a.png")
    batch = next(open_for(folder, [spec("x", 1, 3, 64, 64)], task=task).batches())
    return task.decode(outputs, batch)[0]


def test_yolox_decodes_to_the_original_image(tmp_path):
    rows = np.zeros((1, 64 + 16 + 4, 85), np.float32)
    rows[0, 10, [0, 1, 4, 5 + 11]] = 0.5, 0.5, 0.9, 1  # Row 1, column 2 of the stride 8 grid.
    rows[0, 11, [0, 1, 4, 5 + 11, 5]] = -0.5, 0.5, 0.8, 1, 0.5  # The same box: suppressed in that class alone.
    rows[0, 12, [2, 4, 5]] = np.nan, 1, 1
    found = decode(tmp_path, resolve_task("yolox"), {"output": rows})
    assert found.categories.tolist() == [13, 1]
    np.testing.assert_allclose(found.scores, [0.9, 0.4])
    np.testing.assert_allclose(found.boxes, [[32, 16, 48, 32]] * 2)
    assert len(decode(tmp_path, resolve_task("yolox"), {"output": np.zeros_like(rows)}).boxes) == 0
    with pytest.raises(DataError, match="not YOLOX"):
        decode(tmp_path, resolve_task("yolox"), {"output": rows[:, :50]})


def test_detr_decodes_to_the_original_image(tmp_path):
    outputs = {"logits": np.log([[[0.1, 0.1, 0.3, 0.5]]]), "pred_boxes": np.array([[[0.5, 0.5, 0.5, 0.25]]])}
    found = decode(tmp_path, resolve_task("detr"), outputs)
    assert found.categories.tolist() == [2]
    np.testing.assert_allclose(found.scores, [0.3], rtol=1e-6)
    np.testing.assert_allclose(found.boxes, [[32, 24, 96, 40]])


def test_dino_keeps_the_best_100_of_queries_by_classes(tmp_path):
    logits, boxes = np.full((1, 60, 3), -5.0), np.full((1, 60, 4), 0.5)
    logits[0, 7], boxes[0, 7] = (-9, 0, np.log(3)), (0.9, 0.5, 0.5, 0.25)
    found = decode(tmp_path, resolve_task("dino"), {"pred_logits": logits, "pred_boxes": boxes})
    assert (len(found.scores), found.categories[:2].tolist()) == (100, [2, 1])
    np.testing.assert_allclose(found.scores[:2], [0.75, 0.5], rtol=1e-6)
    np.testing.assert_allclose(found.boxes[:2], [[83.2, 24, 128, 40]] * 2, rtol=1e-6)


def test_a_users_task(tmp_path):
    (tmp_path / "task.py").write_text(
        "import numpy as np\n"
        "class Rows:\n"
        "    def preprocess(self, path): return np.loadtxt(path), 10\n"
        "    def decode(self, outputs, context): return outputs['y'] * context\n"
    )
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.txt").write_text("1 2 3")
    task = resolve_task(f"{tmp_path}/task.py:Rows")
    batch = next(open_for(tmp_path / "data", [spec("x", "n", 3)], task=task).batches())
    assert task.decode({"y": batch.feed["x"]}, batch)[0].tolist() == [10, 20, 30]
    assert task.to_json() is None
    (tmp_path / "data/a.txt").write_text("words")
    with pytest.raises(DataError, match=r"failed to read a\.txt: ValueError"):
        open_for(tmp_path / "data", [spec("x", "n", 3)], task=task)
