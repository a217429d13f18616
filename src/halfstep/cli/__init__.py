"""The command line: one thin module per command. None imports anything heavy until it runs."""

from collections.abc import Sequence
from typing import NoReturn

from halfstep.cli.interrupts import quit_at_once_on_ctrl_c


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Without `arguments`, it is the process's own command line."""
    if arguments is None:
        quit_at_once_on_ctrl_c()
    from halfstep.cli.app import run_command

    run_command(arguments)
