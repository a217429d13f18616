from collections.abc import Callable
from typing import Any

from halfstep.arguments.plugins import checked_name
from halfstep.errors import UsageError
from halfstep.ops.plugins.plugin import Plugin


def plugin(name: str, *, outputs: Callable[..., Any]) -> Callable[[Callable[..., Any]], Plugin]:
    """Make a function the operator `domain::Name`, for the calls that are given it in `plugins`.

    The function takes a node's input arrays, and then its attributes by name. `outputs` takes the same, with only
    the `shape` and `dtype` of each input, and lists those of the outputs: as an input, or as a pair.
    """
    name = checked_name(name)
    if not callable(outputs):
        raise UsageError(f"`outputs` of the plugin {name} must be a function, such as lambda x, **attributes: [x].")

    def decorate(function: Callable[..., Any]) -> Plugin:
        if not callable(function):
            raise UsageError(f"The plugin {name} must be a function, not {type(function).__name__}.")
        return Plugin(name, function, outputs)

    return decorate
