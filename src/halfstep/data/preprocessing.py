"""How an image becomes a tensor, as plain data, and the options that change it."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from halfstep.errors import UsageError

Size = int | tuple[int, ...]
"""One side, or height and width."""

_CHOICES = {
    "fit": ("exact", "stretch", "crop", "letterbox"),
    "interpolation": ("bilinear", "bicubic", "linear"),
    "channel_order": ("rgb", "bgr"),
    "layout": (None, "nchw", "nhwc"),
}
_LARGEST_SIDE = 16384
_LARGEST_UNIT_STATISTIC = 2
"""A mean or standard deviation above this is in pixel values, 0 to 255, and not in fractions of white."""


@dataclass(frozen=True)
class Recipe:
    """The tensor is (pixel / divisor - mean) / std. The model's own height and width come before `size`."""

    size: Size | None = None
    fit: str = "exact"
    resize: Size | None = None
    """The short side, or both sides, before any crop."""
    crop: Size | None = None
    crop_fraction: float = 1.0
    """The crop's share of the short side, unless `resize` is given."""
    fill: int = 114
    interpolation: str = "bilinear"
    """Pillow's two filters smooth as they shrink. `linear` does not, like OpenCV's default."""
    channel_order: str = "rgb"
    layout: str | None = None
    divisor: float = 255
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                allowed = " or ".join(filter(None, choices))
                raise UsageError(f"'{value}' is not a {name.replace('_', ' ')}. Use {allowed}.")
        if 0 in self.std or not self.divisor > 0:
            raise UsageError("Pixels cannot be divided by 0. Give a --std that is not 0.")
        if not 0.1 <= self.crop_fraction <= 1 or self.fill not in range(256):
            raise UsageError("The crop fraction must be from 0.1 to 1, and the fill from 0 to 255.")

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Recipe":
        return cls(**_parsed(content))

    def overridden(self, options: Mapping[str, object]) -> "Recipe":
        """An option of None keeps the recipe's value. Sizes and numbers may be text: "480x640", "0.5,0.5,0.5"."""
        given = _parsed(options)
        letterbox = given.pop("letterbox", None)
        if letterbox and "crop" in given:
            raise UsageError("--crop and --letterbox exclude each other. Give one of them.")
        return replace(self, **(given | self._refit(given, letterbox) | self._units(given)))

    def _refit(self, given: Mapping[str, object], letterbox: bool | None) -> dict[str, Any]:
        if "crop" in given:
            return {"fit": "crop"}
        if letterbox or (self.fit == "letterbox" and letterbox is None):
            return {"fit": "letterbox", "crop": None}
        both_sides = isinstance(given.get("resize"), tuple)
        if self.fit == "letterbox" or ("resize" in given and (both_sides or self.fit == "exact")):
            return {"fit": "stretch", "crop": None}
        return {}

    def _units(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """New statistics set the scale of the pixels, and one that was not given is carried over to that scale."""
        statistics = [*given.get("mean", ()), *given.get("std", ())]
        if not statistics:
            return {}
        in_pixels = max(map(abs, statistics)) > _LARGEST_UNIT_STATISTIC
        divisor = 1 if in_pixels else 255
        if divisor != self.divisor and ("mean" not in given or "std" not in given):
            units = "pixel values (0 to 255)" if in_pixels else "fractions of white (0 to 1)"
            raise UsageError(f"The mean or std given is in {units}, unlike the preset's. Give both --mean and --std.")
        return {"divisor": divisor}


def _parsed(values: Mapping[str, Any]) -> dict[str, Any]:
    parsed = {name: value for name, value in values.items() if value is not None}
    for name, value in parsed.items():
        if name in ("size", "resize", "crop"):
            parsed[name] = _size(value, name)
        elif name in ("mean", "std"):
            parsed[name] = _numbers(value, name, (1, 3, 4), "one number, or one for each channel: 0.485,0.456,0.406")
        elif isinstance(value, str):
            parsed[name] = value.lower()
    return parsed


def _size(value: object, name: str) -> Size:
    form = f"a side such as 256, or height x width such as 480x640, up to {_LARGEST_SIDE}"
    sides = _numbers(value, name, (1, 2), form)
    if not all(side.is_integer() and 1 <= side <= _LARGEST_SIDE for side in sides):
        raise UsageError(f"--{name} cannot be {value}. Give {form}.")
    return int(sides[0]) if len(sides) == 1 else tuple(map(int, sides))


def _numbers(value: object, name: str, counts: Sequence[int], form: str) -> tuple[float, ...]:
    parts: Any = re.split(r"[\sxX,;]+", value.strip(" ()[]")) if isinstance(value, str) else value
    try:
        numbers = tuple(map(float, parts if hasattr(parts, "__len__") else [parts]))
    except (TypeError, ValueError):
        numbers = ()
    if len(numbers) not in counts or not all(map(math.isfinite, numbers)):
        raise UsageError(f"--{name} cannot be {value}. Give {form}.")
    return numbers
