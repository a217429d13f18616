"""Random weights and data in place of private ones. Only their rough mean and spread are kept."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import GraphProto

from halfstep.diagnose.repro.cases import Case
from halfstep.diagnose.repro.trial import Judge, Symptom
from halfstep.ir.graph import Graph, Node
from halfstep.ir.quantization import CONVERSION_OPS, Qdq, dequantizer_of
from halfstep.quantize.formats.table import INTEGER_GEMMS

_READ_SETTINGS = ("Resize", "Upsample", *CONVERSION_OPS)
_READ_SIZES = (
    *("Reshape", "Expand", "Tile", "Slice", "Split", "Squeeze", "Unsqueeze", "Pad", "Resize", "Upsample"),
    *(f"Reduce{kind}" for kind in ("Mean", "Sum", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp")),
)
_MOST_TRIED_ALONE = 16
_LONGEST_SETTING = 16


class _Weight(NamedTuple):
    constant: str
    dequantizer: Qdq | None


_Slot = tuple[str, int]
"""A node's name and the position of one of its inputs, which two forms of a model share."""


def scramble(symptom: Symptom, judge: Judge, seed: int) -> tuple[Symptom, tuple[str, ...]]:
    """The case with as much replaced as the symptom survives, and the names of the tensors that were not."""
    case = symptom.case
    slots = _slots(case.b.graph) | _slots(case.a.graph)
    items: list[_Slot | str] = [*slots, *case.feed]
    if found := judge.confirm(_scrambled(case, items, seed), symptom):
        return found, _untouched(case, found.case)
    done: list[_Slot | str] = []
    groups = (
        [[item] for item in items] if len(items) <= _MOST_TRIED_ALONE else [items[: len(slots)], items[len(slots) :]]
    )
    best = symptom
    for group in groups:
        if found := judge.confirm(_scrambled(case, done + group, seed), symptom):
            best, done = found, done + group
    kept = (item if isinstance(item, str) else slots[item].constant for item in items if item not in done)
    return best, tuple(dict.fromkeys([*kept, *_untouched(case, best.case)]))


def _untouched(before: Case, after: Case) -> tuple[str, ...]:
    """Whatever else could be private: tables that were not recognised as weights, and the insides of nodes."""
    names = []
    for old, new in zip(before.files, after.files, strict=True):
        for name, value in new.graph.constants.items():
            if value is old.graph.constants[name] and _is_table(value) and not _gives_sizes(new.graph, name):
                names.append(name)
        names += [node.name for node in new.graph.nodes if _can_hold_weights(node)]
    return tuple(dict.fromkeys(names))


def _is_table(value: np.ndarray) -> bool:
    return value.size > 1 and bool((value != value.flat[0]).any())


def _gives_sizes(graph: Graph, constant: str) -> bool:
    return all(node.op in _READ_SIZES and node.inputs[0] != constant for node in graph.consumers.get(constant, ()))


def _can_hold_weights(node: Node) -> bool:
    """A standard operator's short lists of whole numbers are its strides, axes and the like."""

    def is_private(attribute: object) -> bool:
        if not isinstance(attribute, tuple | np.ndarray):
            return isinstance(attribute, GraphProto)
        values = np.asarray(attribute)
        is_setting = not node.domain and values.dtype.kind == "i" and values.size <= _LONGEST_SETTING
        return _is_table(values) and not is_setting

    return any(map(is_private, node.attributes.values()))


def _slots(graph: Graph) -> dict[_Slot, _Weight]:
    return {
        (node.name, position): weight
        for node in graph.nodes
        if node.op not in _READ_SETTINGS
        for position, name in enumerate(node.inputs)
        if (weight := _weight_behind(graph, name, node))
    }


def _weight_behind(graph: Graph, tensor: str, reader: Node) -> _Weight | None:
    """Single numbers, and integers that are sizes or indices, are structure and not weights."""
    writer = graph.producers.get(tensor)
    if writer and writer.op in CONVERSION_OPS:
        if writer.inputs[0] in graph.constants and (dequantizer := dequantizer_of(graph, tensor)):
            return _Weight(writer.inputs[0], dequantizer)
        return _weight_behind(graph, writer.inputs[0], reader)
    value = graph.constants.get(tensor)
    is_weight = value is not None and value.size > 1 and ("float" in value.dtype.name or reader.op in INTEGER_GEMMS)
    return _Weight(tensor, None) if is_weight else None


def _scrambled(case: Case, items: Collection[_Slot | str], seed: int) -> Case:
    rng = np.random.default_rng(seed)
    fresh: dict[_Slot, np.ndarray] = {}
    files = []
    for file in case.files:
        constants = dict(file.graph.constants)
        for slot, weight in _slots(file.graph).items():
            if slot in items:
                real = _real(file.graph, weight)
                if slot not in fresh or fresh[slot].shape != real.shape:
                    fresh[slot] = _like(real, rng)
                constants.update(_encoded(file.graph, weight, fresh[slot]))
        files.append(replace(file, graph=replace(file.graph, constants=constants)))
    feed = {name: _like(value, rng) if name in items else value for name, value in case.feed.items()}
    return Case(files[0], files[1], feed)


def _integer_encoding(graph: Graph, weight: _Weight) -> tuple[np.ndarray, np.ndarray] | None:
    stored = graph.constants[weight.constant]
    return weight.dequantizer.broadcast(stored.ndim) if weight.dequantizer and stored.dtype.kind in "iu" else None


def _real(graph: Graph, weight: _Weight) -> np.ndarray:
    stored = graph.constants[weight.constant]
    if not (encoding := _integer_encoding(graph, weight)):
        return stored
    scale, zero = encoding
    return (stored.astype(np.float32) - zero) * scale


def _encoded(graph: Graph, weight: _Weight, real: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Channels' scales and zero points tell of the real weights too, so they are made afresh."""
    stored, dequantizer = graph.constants[weight.constant], weight.dequantizer
    if dequantizer and (encoding := _integer_encoding(graph, weight)):
        (scale, zero), limits, inputs = encoding, np.iinfo(stored.dtype), dequantizer.node.inputs
        if scale.size > 1:
            others = tuple(axis for axis in range(stored.ndim) if axis != dequantizer.axis % stored.ndim)
            scale = np.maximum(np.abs(real).max(axis=others, keepdims=True), 1e-30) / 127
            if _is_table(zero):
                zero = np.full_like(zero, (limits.min + limits.max + 1) // 2)
                yield inputs[2], zero.ravel().astype(stored.dtype)
            yield inputs[1], scale.ravel().astype(graph.constants[inputs[1]].dtype)
        real = np.clip(np.rint(real.astype(np.float64) / scale) + zero, limits.min, limits.max)
    yield weight.constant, real.astype(stored.dtype)


def _like(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if values.dtype.kind in "OSU":
        return np.full(values.shape, "text", values.dtype)
    if values.dtype.kind in "biu":
        low, high = (int(values.min()), int(values.max())) if values.size else (0, 0)
        low, high = (min(low, 0), max(high, 0)) if low == high else (low, high)  # Or one value would stay as it is.
        return rng.integers(low, high, values.shape, endpoint=True).astype(values.dtype)
    finite = values.astype(np.float64)[np.isfinite(values)]
    mean, spread = (float(f"{each:.1g}") for each in ((finite.mean(), finite.std()) if finite.size else (0, 1)))
    drawn = rng.normal(mean, spread or abs(mean) / 10, values.shape)
    return np.asarray(np.abs(drawn) if (finite >= 0).all() else drawn).astype(values.dtype)
