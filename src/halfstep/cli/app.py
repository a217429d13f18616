"""Makes a program of the commands: flags from their options, their output, and their errors and exit statuses."""

import functools
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, redirect_stdout
from inspect import Parameter, Signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, get_args

import typer

import halfstep
from halfstep import progress
from halfstep.arguments.checks import claim_output
from halfstep.arguments.declaration import Operand, declaration_of, flag_of, full_signature, keywords_of
from halfstep.arguments.options import ReportingOptions
from halfstep.cli import bench, build, diff, eval, explain, export, inspect, optimize, repro, run, tao, trtexec, verify
from halfstep.cli.interrupts import INTERRUPTED, MESSAGE, raise_on_ctrl_c, stems_from_ctrl_c
from halfstep.overwrites import one_command
from halfstep.report.command_line import CommandLine
from halfstep.report.streams import write

if TYPE_CHECKING:
    from halfstep.results import Result

_BAD_INPUT = 2
_TYPED_FLAGS = (bool, int, float, bool | None, int | None, float | None)
"""The flag of an option of any other type takes text."""


def _command(work: Callable[..., "Result"]) -> Callable[..., int]:
    """Add what every command does around its work: progress, the report, JSON and the exit status."""
    parameters = [*full_signature(work).parameters.values(), *keywords_of(ReportingOptions).values()]

    @functools.wraps(work)
    def perform(**given: Any) -> int:
        _refuse_stray_numbers(given[parameters[0].name])
        line = _as_typed(work.__name__, parameters, given)
        json, quiet, verbose = given.pop("json"), given.pop("quiet"), given.pop("verbose")
        start = time.monotonic()
        getattr(halfstep, work.__name__)  # Loads its libraries, which counts towards a time limit.
        raise_on_ctrl_c()
        if (limit := given.get("time_limit")) and limit > 0:
            given["time_limit"] = max(limit - (time.monotonic() - start), limit / 100)
        # A task's own code may print, and standard output is for the result alone.
        with one_command(), redirect_stdout(sys.stderr), nullcontext() if quiet else progress.shown():
            claim_output(None if json == "-" else json, "json")
            result = work(**given)
        _report(result, json, line, verbose)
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


def _as_typed(name: str, parameters: Sequence[Parameter], given: dict[str, Any]) -> CommandLine:
    operands, options = list[str](), {}
    for each in parameters:
        declared, value = declaration_of(each), given.get(each.name)
        if isinstance(declared, Operand):
            operands += value if isinstance(value, list) else [str(value)]
        elif declared and value not in (each.default, declared.flag_default, None, []):
            options[each.name] = value
    return CommandLine(name, tuple(operands), options, _program())


def _program() -> tuple[str, ...]:
    """Words that start Halfstep in the user's shell, where a virtual environment may not be active."""
    started = Path(sys.argv[0])
    if started.parts[-2:] == ("halfstep", "__main__.py"):
        return (sys.orig_argv[0], "-m", "halfstep")
    is_elsewhere = started.name == "halfstep" and shutil.which("halfstep") != sys.argv[0]
    return (sys.argv[0] if is_elsewhere else "halfstep",)


def _refuse_stray_numbers(paths: object) -> None:
    """`--mean 0.5 0.4 0.3` leaves two numbers among the engines."""
    for path in map(str, paths if isinstance(paths, list) else []):
        if re.fullmatch(r"\d*\.?\d+,?", path) and not Path(path).exists():
            raise halfstep.UsageError(
                f"{path} is not a file. Join an option's numbers with commas, as in --mean 0.5,0.4,0.3."
            )


def _report(result: "Result", json: str | None, line: CommandLine, verbose: bool) -> None:
    from halfstep.report.json import json_text, write_json

    if json == "-":
        write(sys.stdout, json_text(result))
        return
    if json:
        write_json(result, json)
    from halfstep.report.terminal import terminal_text

    write(sys.stdout, terminal_text(result, line, verbose))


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


def run_command(arguments: Sequence[str] | None) -> NoReturn:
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
        _fail("Out of memory. Use smaller inputs, or fewer samples in each call.")
    except (Exception, KeyboardInterrupt) as error:
        if not stems_from_ctrl_c(error):
            if os.environ.get("HALFSTEP_DEBUG"):
                raise
            _fail(f"Halfstep has a bug: {type(error).__name__}: {error}. Set HALFSTEP_DEBUG=1 to see where.")
        status = INTERRUPTED
    if status == INTERRUPTED:
        write(sys.stderr, MESSAGE)
    sys.exit(status or 0)


def _fail(message: str) -> NoReturn:
    write(sys.stderr, f"Error: {progress.printable(' '.join(line.strip() for line in message.splitlines()))}\n")
    sys.exit(_BAD_INPUT)
