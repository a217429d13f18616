"""What Halfstep has to tell the user about an engine or a measurement."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    code: str
    message: str
    advice: str
    nodes: tuple[str, ...] = ()
