"""Writing to standard output and standard error."""

import os
from typing import TextIO

from halfstep.errors import OutputError


def write(stream: TextIO | None, content: str) -> None:
    """A reader that has left, as `head` does, is no failure: the exit status stays the command's own."""
    if stream is None:
        return
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(content.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # Python flushes again at exit.
        if not isinstance(error, BrokenPipeError):
            raise OutputError(f"Cannot write the result: {error.strerror}. Send it elsewhere.") from error
