"""Results as strict JSON."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

from halfstep.files import write_text
from halfstep.overwrites import FilePath


def plain(value: object) -> Any:
    """Only what JSON can hold. It has no NaN or infinity, so they become null."""
    if dataclasses.is_dataclass(value):
        items = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {field.name: plain(item) for field, item in items if _has_key(field.metadata, item)}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _has_key(marks: Mapping[str, bool], item: object) -> bool:
    return marks.get("json", True) and not (item is None and marks.get("unless_none"))


def json_text(result: object) -> str:
    return json.dumps(plain(result), indent=2, allow_nan=False) + "\n"


def write_json(result: object, path: FilePath) -> None:
    write_text(path, json_text(result))
