"""Whatever a caller may give as a plugin. This is the only place where one is loaded."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import onnx
import onnx.parser

from halfstep.errors import HalfstepError, UsageError
from halfstep.ir.plugins import Plugins, is_standard, operator_name
from halfstep.ops.operators import OPS
from halfstep.ops.plugins.plugin import Plugin, run_file
from halfstep.overwrites import FilePath, note_read, noting_opened_files

PluginLike: TypeAlias = Plugin | onnx.FunctionProto | onnx.ModelProto | FilePath

_FUNCTION_START = b"\n"  # The tag of a function's name. A model starts with that of its IR version.
_LIBRARY = re.compile(r"\.(so(\.\d+)*|dylib|dll)$")


def checked_name(name: object) -> str:
    domain, _, op = name.rpartition("::") if isinstance(name, str) else ("", "", "")
    if not op:
        raise UsageError(f"A plugin's name is its operator's, as in 'com.example::Roll', not {name!r}.")
    if is_standard(domain, op) or (op.endswith("_TRT") and op in OPS):
        raise UsageError(f"A plugin cannot replace {name}, which is built in. Give its nodes another name and domain.")
    return operator_name(domain, op)


def load_plugins(given: Any) -> Plugins | None:
    is_one = isinstance(given, str | os.PathLike) or not isinstance(given, Iterable)
    named: dict[str, Plugin | onnx.FunctionProto] = {}
    libraries: dict[str, None] = {}
    for found in (found for each in ([given] if is_one else given) for found in _contents(each)):
        if isinstance(found, Path):
            libraries[str(found)] = None
            continue
        name = found.name if isinstance(found, Plugin) else checked_name(f"{found.domain}::{found.name}")
        if named.setdefault(name, found) != found:
            raise UsageError(f"Two plugins define {name}. Give only one of them.")
    python = {name: each for name, each in named.items() if isinstance(each, Plugin)}
    functions = {name: each for name, each in named.items() if not isinstance(each, Plugin)}
    return Plugins(python, functions, tuple(libraries)) if named or libraries else None


def _contents(given: object) -> Iterator[Plugin | onnx.FunctionProto | Path]:
    """A path is that of an operator library."""
    if isinstance(given, Plugin | onnx.FunctionProto):
        yield given
    elif isinstance(given, onnx.ModelProto) and given.functions:
        yield from given.functions
    elif isinstance(given, str | os.PathLike):
        yield from _read(Path(given))
    else:
        raise UsageError(
            "A plugin is a function under @halfstep.plugin, an ONNX function, a model that has such functions, "
            f"or a file. This {type(given).__name__} is none of those."
        )


def _read(path: Path) -> list[Any]:
    if not path.is_file():
        raise UsageError(f"The plugin file {path} does not exist. Check the path.")
    note_read(path)
    if _LIBRARY.search(path.name):
        return [path.resolve()]
    if path.suffix not in _READERS:
        raise UsageError(f"{path} is not named as a plugin. Give a .py, .onnx or .onnxtxt file, or a shared library.")
    try:
        found = [each for each in _READERS[path.suffix](path) if isinstance(each, Plugin | onnx.FunctionProto)]
    except HalfstepError:
        raise
    except Exception as error:
        raise UsageError(f"The plugin file {path} failed to load: {type(error).__name__}: {error}") from error
    if not found:
        raise UsageError(f"{path} defines no plugin: neither a function under @halfstep.plugin nor an ONNX function.")
    return found


def _from_python(path: Path) -> Iterable[object]:
    with noting_opened_files():
        return run_file(str(path.resolve())).values()


def _from_binary(path: Path) -> Iterable[object]:
    content = path.read_bytes()
    if content.startswith(_FUNCTION_START):
        return [onnx.FunctionProto.FromString(content)]
    return onnx.ModelProto.FromString(content).functions


def _from_text(path: Path) -> Iterable[object]:
    text = path.read_text(encoding="utf-8")
    return onnx.parser.parse_model(text).functions if "ir_version" in text else [onnx.parser.parse_function(text)]


_READERS = {".py": _from_python, ".onnx": _from_binary, ".onnxtxt": _from_text}
