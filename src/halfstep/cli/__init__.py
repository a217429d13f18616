"""The command line: one thin module per command. None imports anything heavy until it runs."""

import functools
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, redirect_stdout
from inspect import Parameter, Signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn, get_args

import typer

import halfstep
from halfstep import progress
from halfstep.arguments.checks import claim_output
from halfstep.arguments.declaration import Operand, declaration_of, flag_of, full_signature, keywords_of
from halfstep.arguments.options import ReportingOptions
from halfstep.cli import bench, build, diff, eval, explain, export, inspect, optimize, repro, run, tao, trtexec, verify
from halfstep.overwrites import one_command
from halfstep.report.streams import write

if TYPE_CHECKING:
    from halfstep.results import Result

_BAD_INPUT = 2
_INTERRUPTED = 130
_TYPED_FLAGS = (bool, int, float, bool | None, int | None, float | None)
"""The flag of an option of any other type takes text."""


def _command(work: Callable[..., "Result"]) -> Callable[..., int]:
    """Add what every command does around its work: progress, the report, JSON and the exit status."""
    parameters = [*full_signature(work).parameters.values(), *keywords_of(ReportingOptions).values()]

    @functools.wraps(work)
    def perform(*, json: str | None, quiet: bool, **given: object) -> int:
        _refuse_stray_numbers(given[parameters[0].name])
        # A task's own code may print, and standard output is for the result alone.
        with one_command(), redirect_stdout(sys.stderr), nullcontext() if quiet else progress.shown():
            claim_output(None if json == "-" else json, "json")
            result = work(**given)
        _report(result, json)
        return 0 if getattr(result, "passed", True) else 1

    flags = [_for_typer(each) for each in parameters if declaration_of(each)]
    perform.__signature__ = Signature(flags)  # type: ignore[attr-defined]
    perform.__annotations__ = {each.name: each.annotation for each in flags}
    return perform


def _for_typer(parameter: Parameter) -> Parameter:
    kind, declared = get_args(parameter.annotation)
    if isinstance(declared, Operand):
        default, info = parameter.default, typer.Argument(metavar=declared.metavar, help=declared.help)
    else:
        flags = declared.flags.split() or [flag_of(parameter.name)]
        default = declared.flag_default or parameter.default
        info = typer.Option(*flags, metavar=declared.metavar, help=declared.help)
        kind = list[str] | None if declared.repeats else kind if kind in _TYPED_FLAGS else str | None
    return Parameter(parameter.name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, info])


def _refuse_stray_numbers(paths: object) -> None:
    """`--mean 0.5 0.4 0.3` leaves two numbers among the engines."""
    for path in map(str, paths if isinstance(paths, list) else []):
        if re.fullmatch(r"\d*\.?\d+,?", path) and not Path(path).exists():
            raise halfstep.UsageError(
                f"{path} is not a file. Join an option's numbers with commas, as in --mean 0.5,0.4,0.3."
            )


def _report(result: "Result", json: str | None) -> None:
    from halfstep.report.json import json_text, write_json

    if json == "-":
        write(sys.stdout, json_text(result))
        return
    if json:
        write_json(result, json)
    from halfstep.report.terminal import terminal_text

    write(sys.stdout, terminal_text(result))


_app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,  # Loading rich would double the time that --help takes.
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _module in (optimize, build, run, bench, eval, diff, inspect, verify, repro, export, explain, tao):
    _app.command()(_command(getattr(_module, _module.__name__.rpartition(".")[2])))
_app.command(context_settings=trtexec.SETTINGS)(trtexec.trtexec)


def _show_version(asked: bool) -> None:
    if asked:
        write(sys.stdout, f"halfstep {halfstep.__version__}\n")
        raise typer.Exit


@_app.callback()
def _halfstep(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Compile an ONNX model into a fast engine, and measure that it is faster and still right.

    Start with: halfstep optimize MODEL --data DATA
    """


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        status = typer.main.get_command(_app).main(arguments or ["--help"], "halfstep", standalone_mode=False)
    except typer.TyperException as error:
        command = getattr(getattr(error, "ctx", None), "command_path", "halfstep")
        cause = error.format_message()
        _fail(f"{cause}{'' if cause.endswith(('.', '?')) else '.'} See `{command} --help`.")
    except halfstep.HalfstepError as error:
        _fail(str(error))
    except MemoryError:
        _fail("Out of memory. Use smaller shapes or a smaller --batch.")
    except Exception as error:
        if os.environ.get("HALFSTEP_DEBUG"):
            raise
        _fail(f"Halfstep has a bug: {type(error).__name__}: {error}. Set HALFSTEP_DEBUG=1 to see where.")
    if status == _INTERRUPTED:
        write(sys.stderr, "Interrupted.\n")
    sys.exit(status or 0)


def _fail(message: str) -> NoReturn:
    write(sys.stderr, f"Error: {progress.printable(' '.join(line.strip() for line in message.splitlines()))}\n")
    sys.exit(_BAD_INPUT)
