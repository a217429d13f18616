"""Writes protobuf's text format, in which Triton and DeepStream are configured. Any string stays one value."""

from collections.abc import Iterator, Mapping

from google.protobuf.text_encoding import CEscape

Message = Mapping[str, object]
"""A list repeats its field, and None leaves it out."""


class Enum(str):
    """One of a schema's own words, which takes no quotes."""


def protobuf_text(message: Message) -> str:
    return "".join(f"{line}\n" for line in _lines(message))


def _lines(message: Message) -> Iterator[str]:
    for key, value in message.items():
        if isinstance(value, list) and not any(isinstance(each, Mapping) for each in value):
            yield from [f"{key}: [{', '.join(map(_scalar, value))}]"] if value else ()
        elif isinstance(value, list | Mapping):
            for each in value if isinstance(value, list) else [value]:
                yield from (f"{key} {{", *(f"  {line}" for line in _lines(each)), "}")
        elif value is not None:
            yield f"{key}: {_scalar(value)}"


def _scalar(value: object) -> str:
    if isinstance(value, str) and not isinstance(value, Enum):
        return f'"{CEscape(value.encode(errors="surrogateescape"), as_utf8=False)}"'
    return str(value).lower() if isinstance(value, bool) else str(value)
