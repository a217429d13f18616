"""What Halfstep has to tell the user about an engine or a measurement."""

from dataclasses import dataclass

PASTE = " with: "
"""What follows this in a finding's advice is code, which reports keep on one line."""


@dataclass(frozen=True)
class Finding:
    code: str
    message: str
    advice: str
    nodes: tuple[str, ...] = ()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
