"""Python values as C. Whatever a model names reaches the sources only through here."""

import re
import string
from collections.abc import Mapping
from importlib.resources import files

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


def source(name: str, values: Mapping[str, str] = {}) -> str:
    """One of sources/, with each @key@ replaced."""
    text = files("halfstep.export.c").joinpath("sources", name).read_text()
    return re.sub(r"@(\w+)@", lambda found: values[found[1]], text)
