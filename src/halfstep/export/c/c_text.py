"""Python values as C. Whatever a model names reaches the sources only through here."""

import re
import string
from collections.abc import Mapping
from enum import IntEnum
from importlib.resources import files

_SOURCES = files("halfstep.export.c").joinpath("sources")
_PLAIN = frozenset((string.ascii_letters + string.digits + " _.:-'").encode())


def literal(value: object) -> str:
    """A number, a string, or the initialiser of an array or a record."""
    if isinstance(value, str):
        content = value.encode(errors="replace")
        return '"' + "".join(chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in content) + '"'
    if isinstance(value, Mapping):
        return "{" + ", ".join(f".{key} = {literal(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "{" + (", ".join(map(literal, value)) or "0") + "}"
    return str(int(value))  # type: ignore[call-overload]


def members(**enums: type[IntEnum]) -> dict[str, int]:
    """Each with its enumeration's prefix."""
    return {f"{prefix}_{each.name}": each for prefix, enum in enums.items() for each in enum}


def sources_in(folder: str) -> dict[str, str]:
    """The text of each file in one of sources/."""
    return {each.name: each.read_text() for each in _SOURCES.joinpath(folder).iterdir()}


def source(name: str, values: Mapping[str, str] = {}) -> str:
    """One of sources/, with each @key@ replaced."""
    text = _SOURCES.joinpath(name).read_text()
    return re.sub(r"@(\w+)@", lambda found: values[found[1]], text)
