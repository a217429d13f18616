"""A TAO experiment spec: YAML with `key=value` overrides, `${key}` references and `???` for what is still to give.

References are not left to OmegaConf. Its resolvers, such as `oc.env`, can be turned off only for the whole process, it
sets no limit on references that multiply, and it takes the backslash of a Windows path before one for an escape.
"""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import yaml

from halfstep.errors import UsageError
from halfstep.text import read_text

MISSING = "???"
ROOT = "gen_trt_engine"
TENSORRT = f"{ROOT}.tensorrt"
CALIBRATION = f"{TENSORRT}.calibration"

_DEFAULTS: dict[str, dict[str, tuple[type, object]]] = {
    "": {"results_dir": (str, None), "encryption_key": (str, None)},
    ROOT: {
        "onnx_file": (str, MISSING),
        "trt_engine": (str, MISSING),
        "results_dir": (str, None),
        "timing_cache": (str, None),
        "gpu_id": (int, 0),
        "verbose": (bool, False),
        "opset_version": (int, 12),
        "input_channel": (int, 3),
        "input_width": (int, 960),
        "input_height": (int, 544),
        "batch_size": (int, -1),
    },
    TENSORRT: {
        "data_type": (str, "fp32"),
        "workspace_size": (int, 1024),
        "min_batch_size": (int, 1),
        "opt_batch_size": (int, 1),
        "max_batch_size": (int, 1),
        "layers_precision": (list, []),
    },
    CALIBRATION: {
        "cal_image_dir": (list, MISSING),
        "cal_cache_file": (str, MISSING),
        "cal_batch_size": (int, 1),
        "cal_batches": (int, 1),
    },
    "dataset": {"pixel_mean": (list, [0.485, 0.456, 0.406]), "pixel_std": (list, [0.226, 0.226, 0.226])},
    "dataset.augmentation": {"input_mean": (list, [0.485, 0.456, 0.406]), "input_std": (list, [0.229, 0.224, 0.225])},
}
_KEYS = {f"{section}.{key}".lstrip("."): entry for section, keys in _DEFAULTS.items() for key, entry in keys.items()}
_OTHER_SECTIONS = (
    *("dataset", "model", "train", "evaluate", "inference", "export", "distill", "prune", "quantize"),
    *("wandb", "model_name", "num_gpus", "num_nodes", "gpu_ids"),
)
"""These are for TAO's other commands and vary by release, so only a near miss of a well-known key is refused."""
_WELL_KNOWN = (
    *("dataset.num_classes", "dataset.batch_size", "model.backbone", "model.num_feature_levels", "model.dec_layers"),
    *("model.enc_layers", "model.num_queries", "model.dropout_ratio", "model.dim_feedforward"),
)
_BAD_YAML = (yaml.YAMLError, RecursionError, ValueError, LookupError, AttributeError, OverflowError)
"""PyYAML lets the others through where a value does not suit its tag, as in `!!bool maybe`."""
_NEAR_MISS = 0.88
_MOST_NESTING = 12
_MOST_VALUES = 100_000
_MOST_REFERENCES = 1000
_LONGEST_VALUE = 100_000
_KIND_NAMES = {str: "text", int: "a whole number", bool: "true or false", list: "a list"}


@dataclass(frozen=True)
class _Entry:
    value: object
    place: str


class Spec:
    def __init__(self, path: str | os.PathLike[str], overrides: Sequence[str]) -> None:
        self._path = os.fspath(path)
        self._entries: dict[str, _Entry] = {}
        self._references = 0
        for key, entry in (*_read_file(self._path), *map(_read_override, overrides)):
            _check_key(key, entry)
            self._entries[key] = entry
        for key, entry in self._entries.items():
            if key in _KEYS and "${" not in str(entry.value):  # A reference matters only if it is used.
                self.__getitem__(key)

    def __getitem__(self, key: str) -> Any:
        kind, default = _KEYS[key]
        value = self._resolved(key, 0) if key in self._entries else None
        if value is None or value == MISSING:
            return None if default == MISSING else default
        if kind is list and isinstance(value, str):
            return [value]
        if kind is str and isinstance(value, int | float):
            return str(value)
        if kind is int and isinstance(value, str) and re.fullmatch("-?[0-9]{1,18}", value):
            return int(value)
        if type(value) is not kind:
            raise self.error(key, f"must be {_KIND_NAMES[kind]}, not {value!r}")
        return value

    def count(self, key: str) -> int:
        if self[key] < 1:
            raise self.error(key, f"must be 1 or more, not {self[key]}")
        return self[key]

    def error(self, key: str, problem: str) -> UsageError:
        return UsageError(f"{self._place(key)}: {key} {problem}. Mend it there, or add {key}=VALUE.")

    def unfilled(self) -> list[str]:
        return [key for key in self._entries if MISSING in str(self._resolved(key, 0, strict=False))]

    def require(self, *keys: str) -> None:
        unfilled = self.unfilled()
        problems = [
            f"{self._place(key)}: {key} is {'still ???' if key in unfilled else 'not set'}."
            for key in keys
            if key in unfilled or not self[key]
        ]
        if problems:
            raise UsageError(" ".join([*problems, "Give each a value in the spec, or add KEY=VALUE to the command."]))

    def _place(self, key: str) -> str:
        return self._entries[key].place if key in self._entries else self._path

    def _referred(self, key: str, depth: int, strict: bool) -> object:
        if key in self._entries and self._entries[key].value is not None:
            return self._resolved(key, depth, strict)
        if key == f"{ROOT}.results_dir" and (folder := self._referred("results_dir", depth, strict)):
            return f"{folder}/{ROOT}"
        return _KEYS.get(key, (None, None))[1]

    def _resolved(self, key: str, depth: int, strict: bool = True) -> object:
        def referred(match: re.Match[str]) -> object:
            if depth < _MOST_NESTING and (value := self._referred(match[1], depth + 1, strict)) is not None:
                return value
            if strict:
                raise self.error(key, f"refers to {match[0]}, which has no value")
            return ""

        def resolve(value: object) -> object:
            if not isinstance(value, str):
                return value
            whole = re.fullmatch(r"\$\{([^}]*)\}", value)
            return referred(whole) if whole else re.sub(r"\$\{([^}]*)\}", lambda match: str(referred(match)), value)

        self._references = self._references + 1 if depth else 0
        value = self._entries[key].value
        value = list(map(resolve, value)) if isinstance(value, list) else resolve(value)
        if self._references > _MOST_REFERENCES or (depth and len(str(value)) > _LONGEST_VALUE):
            raise self.error(key, "has references that multiply without end")
        return value


def _read_file(path: str) -> list[tuple[str, _Entry]]:
    entries = []
    try:
        loader = yaml.SafeLoader(read_text(path, UsageError).replace("\xa0", " "))
        if not isinstance(root := loader.get_single_node(), yaml.MappingNode):
            raise UsageError(f"{path} is not a TAO spec, as it has no keys. Check the path.")
        if _expanded_size(root, {}) > _MOST_VALUES:
            raise UsageError(f"{path} holds over {_MOST_VALUES:,} values, so it is not a TAO spec. Check the path.")
        for key, line, node in _leaves(loader, root, ""):
            entries.append((key, _Entry(loader.construct_object(node, deep=True), f"{path}, line {line}")))
    except _BAD_YAML as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise UsageError(f"{place}: this is not valid YAML ({getattr(error, 'problem', error)}). Mend it.") from error
    return entries


def _expanded_size(node: yaml.Node, sizes: dict[int, int]) -> int:
    """With aliases written out: a few lines of them can stand for billions of values."""
    if id(node) not in sizes:
        sizes[id(node)] = _MOST_VALUES  # For an alias inside itself.
        pairs = isinstance(node, yaml.MappingNode)
        parts = [part for pair in node.value for part in pair] if pairs else node.value
        is_scalar = isinstance(node, yaml.ScalarNode)
        sizes[id(node)] = 1 + (len(parts) // 100 if is_scalar else sum(_expanded_size(part, sizes) for part in parts))
    return sizes[id(node)]


def _leaves(loader: yaml.SafeLoader, mapping: yaml.MappingNode, prefix: str) -> Iterator[tuple[str, int, yaml.Node]]:
    seen: set[str] = set()
    for name, _ in mapping.value:
        if str(name.value) in seen:
            raise yaml.MarkedYAMLError(problem=f"{name.value} is given twice", problem_mark=name.start_mark)
        seen.add(str(name.value))
    loader.flatten_mapping(mapping)
    for name, node in mapping.value:
        key = f"{prefix}{name.value}"
        if isinstance(node, yaml.MappingNode) and (key in _DEFAULTS or key in _OTHER_SECTIONS):
            yield from _leaves(loader, node, f"{key}.")
        else:
            yield key, name.start_mark.line + 1, node


def _read_override(text: str) -> tuple[str, _Entry]:
    key, equals, written = text.lstrip("+").partition("=")
    if not equals:
        raise UsageError(f"{text!r} is not an override. Write KEY=VALUE, such as {ROOT}.onnx_file=model.onnx.")
    try:
        value = yaml.safe_load(written)
    except _BAD_YAML:
        value = written
    is_text = _KEYS.get(key, (None,))[0] is str and value is not None and written[:1] not in "\"'"
    return key, _Entry(written if is_text else value, f"The override {text!r}")


def _check_key(key: str, entry: _Entry) -> None:
    known = [*_KEYS, *filter(None, _DEFAULTS), *_OTHER_SECTIONS, *_WELL_KNOWN]
    if key in _DEFAULTS and entry.value not in (None, MISSING):
        raise UsageError(f"{entry.place}: {key} must hold keys, not {entry.value!r:.40}. Set each of them by name.")
    if key in known:
        return
    section, _, name = key.rpartition(".")
    siblings = [each.rpartition(".")[2] for each in known if each.rpartition(".")[0] == section]
    is_open = key.partition(".")[0] in _OTHER_SECTIONS
    close = get_close_matches(name, siblings, n=1, cutoff=_NEAR_MISS if is_open else 0.6)
    if close or not is_open:
        meant = [f"{section}.{each}".lstrip(".") for each in close] or get_close_matches(key, known, n=1)
        advice = f"Did you mean {meant[0]}?" if meant else "Remove it."
        raise UsageError(f"{entry.place}: there is no key {key}. {advice}")
