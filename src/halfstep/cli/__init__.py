"""The command line: one thin module per command. None imports anything heavy until it runs."""

import os
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

import halfstep
from halfstep.cli import bench, build, diff, eval, explain, export, inspect, optimize, repro, run, tao, trtexec, verify
from halfstep.cli.streams import write
from halfstep.progress import printable

_BAD_INPUT = 2
_INTERRUPTED = 130

_app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,  # Loading rich would double the time that --help takes.
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _command in (optimize.optimize, build.build, run.run, bench.bench, eval.eval, diff.diff, inspect.inspect):
    _app.command()(_command)
for _command in (verify.verify, repro.repro, export.export, explain.explain, tao.tao):
    _app.command()(_command)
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
    write(sys.stderr, f"Error: {printable(' '.join(line.strip() for line in message.splitlines()))}\n")
    sys.exit(_BAD_INPUT)
