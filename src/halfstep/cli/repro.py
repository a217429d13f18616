from typing import Annotated, Unpack

import halfstep
from halfstep.arguments.declaration import Option
from halfstep.arguments.options import PAIR, ReproOptions

_OUTPUT = Option("FOLDER", "Where to write it. Default: repro, or repro-2 if that exists.", flags="-o --output")


def repro(
    engines: Annotated[list[str], PAIR], output: Annotated[str | None, _OUTPUT] = None, **options: Unpack[ReproOptions]
) -> object:
    """Shrink a difference or a crash to a small case."""
    if len(engines) != 2:
        raise halfstep.UsageError(f"repro compares two engines, and was given {len(engines)}. They may be one file.")
    return halfstep.repro(engines[0], engines[1], output, **options)
