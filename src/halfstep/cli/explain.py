from typing import Annotated, Any

import typer

import halfstep
from halfstep.cli import options
from halfstep.cli.command import command

_Files = Annotated[
    list[str],
    typer.Argument(metavar="FILE...", help="Logs of trtexec or sampleINT8, trtexec's JSON exports, or lists of ms."),
]


@command(options.REPORT)
def explain(files: _Files, **given: Any) -> object:
    """Say what TensorRT's logs show, and compare runs."""
    return halfstep.explain(*files, **given)
