"""Opens an image file of any common kind, upright and with 8 bits a channel."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from halfstep.errors import DataError
from halfstep.text import read_bytes

MAX_PIXELS = 150_000_000
MODES = {1: "L", 3: "RGB", 4: "RGBA"}

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
"""Pillow knows others, and hands some of them to outside programs."""
_SIDEWAYS = (5, 6, 7, 8)
_DEEP_COLOUR = re.compile(r"(RGB[AXa]?|CMYK|LA);16([BLN])")
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def open_image(path: Path, channels: int) -> Image.Image:
    """Alpha is dropped unless the model takes it, as training loaders do."""
    with _opened(path) as image:
        if image.mode == "F":
            raise ValueError("its pixels are floats of unknown range; save such data as arrays")
        if _tiff_tag(image, "PlanarConfiguration") == 2 and _tiff_tag(image, "BitsPerSample") in ((16,) * 3, (16,) * 4):
            raise DataError(f"{path} keeps 16-bit colours in separate planes, which cannot be read. Save it as PNG.")
        is_deep_colour = bool(_DEEP_COLOUR.fullmatch(_raw_mode(image)))
        upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith("I"):
            upright = _from_deep_grey(upright, path, _tiff_tag(image, "PhotometricInterpretation") == 0)
        elif is_deep_colour and not _colours(upright).any() and (high := _highest_low_byte(path)):
            raise _white_unknown(path, f"up to {high}")
        return upright.convert(MODES[channels])


def stored_pixels(path: Path) -> np.ndarray:
    """Upright, with the numbers that the file holds: palette indices, and grey of any depth unscaled."""
    with _opened(path) as image:
        if _DEEP_COLOUR.fullmatch(raw_mode := _raw_mode(image)) or image.mode in ("CMYK", "LAB"):
            raise DataError(f"{path} has 16-bit, CMYK or Lab colours. Save it as a grey or palette PNG.")
        step = {"L;2": 85, "L;4": 17}.get(raw_mode)  # Pillow spreads these over 0 to 255.
        pixels = np.asarray(ImageOps.exif_transpose(image))
        return pixels // step if step else pixels != 0 if pixels.dtype == bool else pixels


def image_sizes(path: Path) -> tuple[tuple[int, int], tuple[int, int]]:
    """Width and height: upright, and as stored."""
    with _opened(path) as image:
        is_sideways = image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS
        turned = image.size[::-1] if is_sideways else image.size
        return (image.size, turned) if image.format == "TIFF" else (turned, image.size)  # Pillow turns a TIFF itself.


@contextmanager
def _opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    read_bytes(path, limit=64)
    too_large = DataError(f"{path} has over {MAX_PIXELS // 10**6} million pixels, the limit. Shrink or remove it.")
    try:
        Image.init()
        formats = [name for name in _FORMATS if name in Image.OPEN]
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=formats) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            if image.tile and (image.tile[0].codec_name, image.tile[0].args) == ("ppm", ("RGB", 65535)):
                image.tile = [image.tile[0]._replace(codec_name="raw", args="RGB;16B")]  # As other formats are read.
            yield image
    except Image.DecompressionBombError as error:
        raise too_large from error
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, MemoryError) as error:
        raise DataError(f"{path} is damaged or is not an image ({error}). Replace or remove it.") from error


def _tiff_tag(image: Image.Image, name: str) -> object:
    return getattr(image, "tag_v2", {}).get(ExifTags.Base[name])


def _raw_mode(image: ImageFile.ImageFile) -> str:
    """How the file lays out a pixel, which Pillow forgets once it has loaded them."""
    arguments = image.tile[0].args if image.tile else ""
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _colours(image: Image.Image) -> np.ndarray:
    return np.asarray(image)[..., : 4 if image.mode == "CMYK" else 3]


def _highest_low_byte(path: Path) -> int:
    """Pillow keeps the high byte of a 16-bit colour, so the other byte order gives the low one."""
    with _opened(path) as image:
        bands, _, order = _raw_mode(image).partition(";16")
        mode = "RGBA" if bands == "LA" else f"{bands};16{_OTHER_BYTE_ORDER[order]}"
        image.tile = [
            tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode) for tile in image.tile
        ]
        return int((np.asarray(image)[..., 1] if bands == "LA" else _colours(image)).max())


def _from_deep_grey(image: Image.Image, path: Path, zero_is_white: bool) -> Image.Image:
    """Pillow's own conversion clips at 255."""
    pixels = np.asarray(image)
    low, high = pixels.min(), pixels.max()
    if low < 0 or high > 65535 or 0 < high <= 255:
        raise _white_unknown(path, f"from {low} to {high}")
    grey = np.rint(pixels / 257).astype(np.uint8)
    return Image.fromarray(255 - grey if zero_is_white else grey)


def _white_unknown(path: Path, values: str) -> DataError:
    return DataError(
        f"{path} has more than 8 bits a channel, and values {values}, so what stands for white is unknown. "
        "Save it with 8 bits, or scale it to 16."
    )


def image_from_pixels(pixels: np.ndarray, channels: int) -> Image.Image:
    """From uint8 rows, columns and perhaps RGB channels."""
    grey = pixels.ndim == 3 and pixels.shape[2] == 1
    return Image.fromarray(pixels[..., 0] if grey else pixels).convert(MODES[channels])
