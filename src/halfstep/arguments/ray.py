"""The `ray` option."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import ParamSpec, TypeVar

from halfstep import progress
from halfstep.jobs import shared_with

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def on_ray(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Give the function's jobs to the cluster that its `ray` argument names, if any."""

    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        if (address := keywords.get("ray")) is None:
            return function(*arguments, **keywords)
        from halfstep.cluster.connection import connected

        with ExitStack() as stack:
            with progress.step("Connecting to Ray"):
                stack.enter_context(connected(address))
                from halfstep.cluster.dispatch import Cluster

                stack.enter_context(shared_with(Cluster().run))
            return function(*arguments, **keywords)

    return call
