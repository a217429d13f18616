"""What users are told when PyTorch does work that they asked Halfstep to do."""

import warnings
from functools import cache

from halfstep.dynamo.settings import Settings
from halfstep.errors import ModelError


@cache
def warn_once(message: str) -> None:
    """Python's own record of past warnings does not last, as compiling changes the filters."""
    warnings.warn(f"Halfstep: {message}", stacklevel=1)


def leave_to_pytorch(settings: Settings, what: str, reason: str) -> None:
    reason = reason.rstrip(".")
    if settings.no_fallback:
        raise ModelError(f"no_fallback is set, and PyTorch would have to run {what}. {reason}.")
    warn_once(f"PyTorch runs {what}, with no speed-up. {reason}.")
