"""What an engine gave for made-up inputs where it was built. It is kept in the file, for `verify`."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np

from halfstep.errors import DataError, ModelError
from halfstep.ir.graph import Feed, Shape
from halfstep.ops.shapes import default_shapes
from halfstep.runtime.engine import Engine
from halfstep.runtime.file import stored_shape
from halfstep.runtime.introspect import attach_evidence, file_of, target_name
from halfstep.runtime.synthetic_inputs import accepted_feed

KEY = "fingerprints"
SEED = 0
_BUCKETS = 61
"""A prime, so that a bucket follows no axis."""
_DIGITS = 7


@dataclass(frozen=True)
class Fingerprint:
    target: str
    shapes: dict[str, Shape]
    inputs: str
    """A digest of the made-up inputs, in case another NumPy draws other numbers from the seed."""
    outputs: dict[str, np.ndarray]


def attach_fingerprint(engine: Engine) -> None:
    """This costs one run. Each target's first fingerprint is kept, and a model that refuses all guesses gets none."""
    file, target = file_of(engine), target_name(engine)
    known = file.metadata.evidence.get(KEY)
    known = known if isinstance(known, dict) else {}
    if target in known or any(spec.onnx_type is not None for spec in engine.inputs):
        return
    try:
        feed, results = accepted_feed(engine, default_shapes(file.graph, file.metadata.shapes), SEED)
    except (DataError, ModelError):
        return
    shapes, sketches = {name: value.shape for name, value in feed.items()}, sketch_outputs(results)
    outputs = {name: [float(f"{value:.{_DIGITS}g}") for value in sums] for name, sums in sketches.items()}
    attach_evidence(engine, {KEY: known | {target: {"shapes": shapes, "inputs": digest(feed), "outputs": outputs}}})


def stored_fingerprints(evidence: Mapping[str, Any]) -> list[Fingerprint]:
    try:
        return [
            Fingerprint(
                target,
                {name: stored_shape(shape) for name, shape in entry["shapes"].items()},
                str(entry["inputs"]),
                {name: np.array(sums, np.float64) for name, sums in entry["outputs"].items()},
            )
            for target, entry in evidence.get(KEY, {}).items()
        ]
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise ModelError(f"The engine's fingerprints cannot be read ({error!r}). Build it again.") from error


def digest(feed: Feed) -> str:
    content = hashlib.sha256()
    for value in feed.values():
        content.update(b"" if value.dtype.hasobject else value.tobytes())
    return content.hexdigest()[:16]


def sketch_outputs(outputs: Mapping[str, object]) -> dict[str, np.ndarray]:
    return {name: sketch(value, _BUCKETS) for name, value in outputs.items() if is_numeric(value)}


def is_numeric(value: object) -> TypeGuard[np.ndarray]:
    return isinstance(value, np.ndarray) and value.dtype.kind not in "OSUc"


def sketch(values: np.ndarray, buckets: int) -> np.ndarray:
    """Sums of the values under scattered signs. Distances between sketches are about those between the arrays."""
    flat = np.nan_to_num(np.ravel(values).astype(np.float32), nan=0, posinf=0, neginf=0)
    if flat.size <= buckets:
        return flat.astype(np.float64)
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(b"signs").digest(math.ceil(flat.size / 8)), np.uint8))
    signed = np.pad(np.where(bits[: flat.size], flat, -flat), (0, -flat.size % buckets))
    return signed.reshape(-1, buckets).sum(axis=0, dtype=np.float64)


def distance(expected: Mapping[str, object], got: Mapping[str, object]) -> tuple[float, str]:
    """The relative error, in per cent, of the output that has most, and its name."""
    errors = [(_error(value, got.get(name)), name) for name, value in expected.items() if is_numeric(value)]
    return max(errors, key=lambda each: each[0], default=(0.0, ""))


def _error(expected: np.ndarray, got: object) -> float:
    """Another shape, or NaN or infinity in other places, is infinitely far."""
    if not is_numeric(got) or got.shape != expected.shape:
        return math.inf
    expected, got = expected.astype(np.float64), got.astype(np.float64)
    finite = np.isfinite(expected) & np.isfinite(got)
    if not np.array_equal(expected[~finite], got[~finite], equal_nan=True):
        return math.inf
    expected, got = expected[finite], got[finite]
    return 100 * float(np.linalg.norm(got - expected) / (np.linalg.norm(expected) or np.linalg.norm(got) or 1))
