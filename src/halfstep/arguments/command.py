"""What every public function does around its work."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from inspect import signature
from typing import Any, ParamSpec, TypeVar, get_args

from halfstep import progress
from halfstep.arguments.declaration import completed, declaration_of, full_signature, options_of
from halfstep.jobs import shared_with
from halfstep.overwrites import one_command

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def command(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """The function's `**options` arrive checked and complete, and its signature lists them with their defaults.

    None of its outputs may replace a file that it reads, and its jobs go to the cluster that `ray` names.
    """
    named = signature(function).parameters.keys() - {"options"}

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> _Result:
        own = {name: keywords.pop(name) for name in named & keywords.keys()}
        with one_command():
            options: dict[str, Any] = completed(options_of(function), keywords)
            with on_ray(options.get("ray")):
                return function(*arguments, **own, **options)

    full = full_signature(function)
    shown = [
        each.replace(annotation=get_args(each.annotation)[0]) if declaration_of(each) else each
        for each in full.parameters.values()
    ]
    call.__signature__ = full.replace(parameters=shown)  # type: ignore[attr-defined]
    return call


@contextmanager
def on_ray(address: str | None) -> Iterator[None]:
    with ExitStack() as stack:
        if address is not None:
            from halfstep.cluster.connection import connected

            with progress.step("Connecting to Ray"):
                stack.enter_context(connected(address))
                from halfstep.cluster.dispatch import Cluster

                stack.enter_context(shared_with(Cluster().run))
        yield
