"""Every failure that a user can cause. A message names the cause and the way out."""

from collections.abc import Collection


class HalfstepError(Exception):
    """Bad usage or input. The command line prints the message and exits with status 2."""


class UsageError(HalfstepError):
    """An option is missing, unknown or at odds with another."""


class ModelError(HalfstepError):
    """A model or engine cannot be read or run."""


class DataError(HalfstepError):
    """Samples, labels or inputs cannot be read, or do not fit the model."""


class Fp16OverflowError(DataError):
    """A finite value was rounded to infinity.

    `nodes` are the user's nodes in the layer that rounded it, or its `readers` if the layer only converts a tensor.
    `readers` are those in the layers that take the rounded tensor.
    """

    def __init__(self, message: str, nodes: tuple[str, ...] = (), readers: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.nodes, self.readers = nodes, readers


class DeviceError(HalfstepError):
    """The device is absent, or cannot do what was asked."""


class OutputError(HalfstepError):
    """A result cannot be written."""


class TacticError(DeviceError):
    """One way of running a layer has failed. Another takes its place."""


def check_choice(option: str, value: str, choices: Collection[str]) -> str:
    if value not in tuple(choices):
        raise UsageError(f"{option} cannot be {value!r}. Choose from {', '.join(choices)}.")
    return value


def how_to_install(extra: str) -> str:
    return f"In a clone of Halfstep, run: pip install '.[{extra}]'"
