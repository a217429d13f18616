"""What every command does around its work: progress, the report, JSON and the exit status."""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

from halfstep import progress
from halfstep.cli.options import REPORTING
from halfstep.cli.streams import write
from halfstep.errors import UsageError
from halfstep.overwrites import one_command


def command(*options: inspect.Parameter) -> Callable[[Callable[..., Any]], Callable[..., int]]:
    """Make a command of a function that takes one argument, and `options` as keywords, and returns a result."""

    def decorate(work: Callable[..., Any]) -> Callable[..., int]:
        @functools.wraps(work)
        def perform(*, json: str | None, quiet: bool, **given: Any) -> int:
            _refuse_stray_numbers(given[argument.name])
            # A task's own code may print, and standard output is for the result alone.
            with one_command(), redirect_stdout(sys.stderr), nullcontext() if quiet else progress.shown():
                _claim_json(json)
                result = work(**given)
            _report(result, json)
            return 0 if getattr(result, "passed", True) else 1

        argument = next(iter(inspect.signature(work).parameters.values()))
        parameters = [argument, *options, *REPORTING]
        perform.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        perform.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return perform

    return decorate


def _refuse_stray_numbers(paths: Any) -> None:
    """`--mean 0.5 0.4 0.3` leaves two numbers among the engines."""
    for path in map(str, paths if isinstance(paths, list) else []):
        if re.fullmatch(r"\d*\.?\d+,?", path) and not Path(path).exists():
            raise UsageError(f"{path} is not a file. Join an option's numbers with commas, as in --mean 0.5,0.4,0.3.")


def _claim_json(path: str | None) -> None:
    if path not in (None, "-"):
        from halfstep.arguments.checks import claim_output

        claim_output(path, "json")


def _report(result: Any, json: str | None) -> None:
    from halfstep.report.json import json_text, write_json

    if json == "-":
        write(sys.stdout, json_text(result))
        return
    if json:
        write_json(result, json)
    from halfstep.report.terminal import terminal_text

    write(sys.stdout, terminal_text(result))
