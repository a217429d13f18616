"""Results as strict JSON."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from typing import Any

from halfstep.files import write_text


def plain(value: Any) -> Any:
    """Only what JSON can hold. It has no NaN or infinity, so they become null."""
    if dataclasses.is_dataclass(value):
        fields = [field.name for field in dataclasses.fields(value) if field.metadata.get("json", True)]
        return {name: plain(getattr(value, name)) for name in fields}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_text(result: object) -> str:
    return json.dumps(plain(result), indent=2, allow_nan=False) + "\n"


def write_json(result: object, path: str | os.PathLike[str]) -> None:
    write_text(path, json_text(result))
