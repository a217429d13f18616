"""The backend that `torch.compile(module, backend="halfstep")` finds by an entry point, which imports only this."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any


def backend(
    graph: Any, example_inputs: Sequence[object], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    from halfstep.dynamo.capture import compile_graph
    from halfstep.dynamo.settings import read_settings

    return compile_graph(graph, example_inputs, read_settings(mode, options or {}))


def _reset() -> None:
    from halfstep.dynamo.notices import warn_once

    warn_once.cache_clear()


backend.reset = _reset  # type: ignore[attr-defined]  # `torch.compiler.reset` calls it.
