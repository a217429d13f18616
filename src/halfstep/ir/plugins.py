"""The users' own operators that a command was given. The nodes that use them carry them from then on."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import onnx


@dataclass(frozen=True, eq=False)
class Plugins:
    """The keys are those of `operator_name`."""

    python: Mapping[str, Any] = field(default_factory=dict)
    """Each is a `Plugin`, of `ops/plugins/`."""
    functions: Mapping[str, onnx.FunctionProto] = field(default_factory=dict)
    libraries: tuple[str, ...] = ()
    """The absolute paths of ONNX Runtime's operator libraries, which do not say what they hold."""
    arrays: Any = None
    """The `PluginArrays` of the model's device, for runs outside an engine. None stands for NumPy's."""

    def defines(self, domain: str, op: str) -> bool:
        return (name := operator_name(domain, op)) in self.python or name in self.functions

    def may_serve(self, domain: str, op: str) -> bool:
        return self.defines(domain, op) or (bool(self.libraries) and not is_standard(domain, op))


def operator_name(domain: str, op: str) -> str:
    return op if domain in ("", "ai.onnx") else f"{domain}::{op}"


def is_standard(domain: str, op: str) -> bool:
    return onnx.defs.has(op, "" if domain == "ai.onnx" else domain)


_given = ContextVar[Plugins | None]("plugins", default=None)
given_plugins = _given.get


@contextmanager
def reading_with(plugins: Plugins | None) -> Iterator[None]:
    """For the models that this thread reads in the meantime."""
    token = _given.set(plugins)
    try:
        yield
    finally:
        _given.reset(token)
