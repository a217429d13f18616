"""Ctrl-C without a traceback.

While libraries load, a KeyboardInterrupt may be printed and swallowed, or come out as another error. There is nothing
to clean up then, so the process just ends.
"""

import os
import signal
from contextlib import suppress
from typing import NoReturn

INTERRUPTED = 130
MESSAGE = "Interrupted.\n"


def quit_at_once_on_ctrl_c() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _quit)


def raise_on_ctrl_c() -> None:
    """Once work begins that has files to remove, or a best engine so far."""
    if signal.getsignal(signal.SIGINT) is _quit:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def stems_from_ctrl_c(error: BaseException | None) -> bool:
    """A library that is imported later may wrap the interrupt in an error of its own."""
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__cause__ or error.__context__
    return error is not None


def _quit(*_: object) -> NoReturn:
    with suppress(OSError):
        os.write(2, MESSAGE.encode())
    os._exit(INTERRUPTED)
