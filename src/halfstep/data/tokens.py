"""Fills a text model's inputs, which are known by their usual names, from a text's tokens."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from halfstep.data.texts import Text
from halfstep.data.tokenizer import Tokenizer, Tokens
from halfstep.errors import DataError
from halfstep.ir.embedding_tables import most_positions, vocabulary_size
from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Feed, Graph, TensorSpec

WINDOW = 512
"""Tokens in each piece of running text, where the model leaves that free."""
_SHORTEST_WINDOW = 2
"""One token predicts nothing."""

_ROLES = {
    "ids": r"input_(word_)?ids|token_ids|tokens",
    "mask": r"(attention|attn|input|(?<!key_)padding)_mask|^mask",
    "types": r"(token|input)_type_ids|segment_ids",
    "positions": r"position_ids",
    "cache": r"^past([_.].*)?",
    "zero": r"use_cache_branch|logits_to_keep",
}
"""A `key_padding_mask` is PyTorch's, in which 1 marks the padding."""
_PER_TOKEN = ("ids", "mask", "types", "positions")
_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>", "<|padding|>", "</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>")


@dataclass(frozen=True)
class TextFeeds:
    texts: Sequence[Text]
    prepare: Callable[[int], tuple[Feed, Text]]


def takes_strings(graph: Graph) -> bool:
    return bool(graph.inputs) and all(spec.dtype.kind in "OU" and spec.onnx_type is None for spec in graph.inputs)


def takes_tokens(graph: Graph) -> bool:
    return "ids" in input_roles(graph.inputs).values()


def string_feeds(texts: Sequence[Text], graph: Graph) -> TextFeeds:
    if odd := next((text for text in texts if len(text.parts) != len(graph.inputs)), None):
        names = ", ".join(f"'{spec.name}'" for spec in graph.inputs)
        raise DataError(f"The model takes a string for each of {names}, but {odd.name} has {len(odd.parts)}.")

    def feed(number: int) -> tuple[Feed, Text]:
        parts = zip(graph.inputs, texts[number].parts, strict=True)
        return {
            spec.name: np.full([1] * (1 if spec.shape is None else len(spec.shape)), part, object)
            for spec, part in parts
        }, texts[number]

    return TextFeeds(texts, feed)


class TokenInputs:
    """The model alone sets a text's length. Of the padding that a tokenizer asks for, only the token and side count."""

    def __init__(self, graph: Graph, load_tokenizer: Callable[[], Tokenizer]) -> None:
        self._inputs, self._roles = graph.inputs, input_roles(graph.inputs)
        if unknown := [spec for spec in graph.inputs if not _can_fill(spec, self._roles[spec.name])]:
            raise DataError(
                f"Text cannot fill the model's input '{unknown[0].name}' ({unknown[0].dtype}, "
                f"{format_shape(unknown[0].shape or ())}), only input_ids, attention_mask, token_type_ids, "
                "position_ids and a past_key_values that may be empty. Give .npz feeds, or prepare the text with "
                "--task FILE.py:NAME."
            )
        named = {role: name for name, role in self._roles.items()}
        if "ids" not in named:
            raise DataError("The model has no input for tokens, such as input_ids, so it cannot take text.")
        self._batch = next(spec.shape[0] if spec.shape else None for spec in graph.inputs if spec.name == named["ids"])
        self._vocabulary = vocabulary_size(graph, named["ids"])
        self._least, self._most = self._lengths(most_positions(graph, named.get("positions")))
        self._tokenizer = tokenizer = load_tokenizer()
        known = (tokenizer.pad_id, *map(tokenizer.id_of, _PAD_TOKENS))
        self._pad = next((each for each in known if each is not None), 0)
        if self._vocabulary and self._pad >= self._vocabulary:  # A token that was added to the tokenizer alone.
            self._pad = 0

    def one_each(self, texts: Sequence[Text]) -> TextFeeds:
        if self._most:
            if self._most <= len(self._encode(replace(texts[0], parts=("",) * len(texts[0].parts))).ids):
                raise DataError(f"The model takes {self._most} tokens, which leaves no room for text. Allow it more.")
            self._tokenizer = self._tokenizer.cutting_at(self._most)

        def feed(number: int) -> tuple[Feed, Text]:
            return self._feed(texts[number], *self._encode(texts[number]), self._tokenizer.pads_left)

        return TextFeeds(texts, feed)

    def in_windows(self, texts: Sequence[Text]) -> TextFeeds:
        """Windows do not overlap."""
        windows = [window for text in texts for window in self._windows(text)]
        if not windows:
            raise DataError(f"{texts[0].file} is too short: running text needs at least {_SHORTEST_WINDOW} tokens.")

        def feed(number: int) -> tuple[Feed, Text]:
            text, ids = windows[number]
            return self._feed(text, ids.tolist(), [0] * len(ids), pads_left=False)

        return TextFeeds([text for text, _ in windows], feed)

    def _windows(self, text: Text) -> Iterator[tuple[Text, np.ndarray]]:
        ids = np.array(self._encode(replace(text, parts=("\n".join(text.parts),))).ids, np.int32)
        size = max(self._least, min(WINDOW, self._most or WINDOW))
        for first in range(0, len(ids), size):
            if len(window := ids[first : first + size]) >= _SHORTEST_WINDOW:
                yield replace(text, first_token=first), window

    def _encode(self, text: Text) -> Tokens:
        try:
            return self._tokenizer.encode(text.parts)
        except Exception as error:  # The library raises no narrower kind.
            raise DataError(f"The tokenizer failed on {text.name}: {error}. Mend or remove that text.") from error

    def _lengths(self, positions: int | None) -> tuple[int, int | None]:
        lows, highs = [1], [positions] if positions else []
        for spec in (spec for spec in self._inputs if self._roles[spec.name] in _PER_TOKEN and spec.shape):
            axis = token_axis(spec)
            if isinstance(size := (spec.shape or ())[axis], int):
                return size, size
            lows += [spec.min_shape[axis]] if spec.min_shape else []
            highs += [spec.max_shape[axis]] if spec.max_shape else []
        return max(lows), min(highs, default=None)

    def _feed(self, text: Text, ids: list[int], types: list[int], pads_left: bool) -> tuple[Feed, Text]:
        if self._vocabulary and max(ids, default=0) >= self._vocabulary:
            raise DataError(
                f"The tokenizer gives token {max(ids)} for {text.name}, but the model knows only {self._vocabulary} "
                "tokens. Give the model's own with --tokenizer."
            )
        missing = max(self._least - len(ids), 0)
        sides = (missing, 0) if pads_left else (0, missing)
        rows = {"ids": ids, "mask": [1] * len(ids), "types": types, "positions": range(len(ids))}
        feed = {}
        for spec in self._inputs:
            if (role := self._roles[spec.name]) in rows:
                row = np.pad(np.array(rows[role], np.int64), sides, constant_values=self._pad * (role == "ids"))
                shape = [1] * (2 if spec.shape is None else len(spec.shape))
                shape[token_axis(spec)] = len(row)
                feed[spec.name] = row.reshape(shape).astype(spec.dtype)
            else:
                shape = _empty_shape(spec) if role == "cache" else _unit_shape(spec)
                feed[spec.name] = np.zeros([1, *shape[1:]] if shape[:1] == [self._batch] else shape, spec.dtype)
        return feed, replace(text, padding=sides)


def input_roles(inputs: Sequence[TensorSpec]) -> dict[str, str]:
    """If no name says which input takes the tokens, it is the one input of integers that is left."""

    def role_of(name: str) -> str:
        name = re.sub(r":\d+$", "", name.lower())
        found = (role for role, pattern in _ROLES.items() if re.search(rf"(?<![a-z])({pattern})$", name))
        return "" if name.startswith(("decoder_", "global_")) else next(found, "")

    roles = {spec.name: role_of(spec.name) for spec in inputs}
    left = [spec for spec in inputs if not roles[spec.name]]
    if "ids" not in roles.values() and len(left) == 1 and _can_fill(left[0], "ids"):
        roles[left[0].name] = "ids"
    return roles


def _can_fill(spec: TensorSpec, role: str) -> bool:
    if role == "cache":
        return 0 in _empty_shape(spec)
    if role == "ids" and not (spec.dtype.kind in "iu" and spec.dtype.itemsize >= 4):
        return False
    return role == "zero" or (role in _PER_TOKEN and (spec.shape is None or len(spec.shape) in (1, 2)))


def token_axis(spec: TensorSpec) -> int:
    """The last, unless that is plainly the batch."""
    dims = spec.shape or ("", "")
    is_batch = [dim == 1 or "batch" in str(dim).lower() for dim in dims]
    return 0 if is_batch[-1] and not is_batch[0] else -1


def _unit_shape(spec: TensorSpec) -> list[int]:
    return [dim if isinstance(dim, int) else 1 for dim in spec.shape or ()]


def _empty_shape(spec: TensorSpec) -> list[int]:
    """A cache's last free axis counts past tokens, unless that is its first axis, the batch."""
    shape = _unit_shape(spec)
    free = [axis for axis, dim in enumerate(spec.shape or ()) if isinstance(dim, str) and axis]
    if free and 0 not in shape:
        shape[free[-1]] = 0
    return shape
