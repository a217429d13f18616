"""A tokenizer.json, run by either generation of the library `tokenizers`, since transformers needs the older one."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple


class Tokens(NamedTuple):
    ids: list[int]
    types: list[int]


class Tokenizer:
    """It pads nothing and cuts nothing, whatever its file asks for, unless it is given `most` tokens."""

    def __init__(self, settings: dict[str, Any], most: int | None = None) -> None:
        import tokenizers

        self._settings = settings
        padding, side = settings.get("padding") or {}, (settings.get("truncation") or {}).get("direction", "Right")
        self.pad_id: int | None = padding.get("pad_id")
        self.pads_left = padding.get("direction") == "Left"
        truncation = most and {"direction": side, "max_length": most, "strategy": "LongestFirst", "stride": 0}
        read: Any = tokenizers.Tokenizer.from_str(json.dumps(settings | {"padding": None, "truncation": truncation}))
        self._is_compiled = hasattr(read, "compile")
        self._encoder = read.compile() if self._is_compiled else read

    def cutting_at(self, most: int) -> "Tokenizer":
        return Tokenizer(self._settings, most)

    def id_of(self, token: str) -> int | None:
        return self._encoder.token_to_id(token)

    def encode(self, parts: Sequence[str]) -> Tokens:
        """One text, or a pair."""
        found = self._encoder.encode(*([parts] if self._is_compiled and len(parts) == 2 else parts))
        return Tokens(found.ids, found.type_ids)
