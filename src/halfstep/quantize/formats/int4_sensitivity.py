"""Measures what each matrix's 4 bits do to a model's outputs, with all else in FP32."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from halfstep import progress
from halfstep.errors import DataError
from halfstep.ir.graph import Feed, Graph
from halfstep.quantize.block_rounding import Grid, round_in_blocks
from halfstep.quantize.calibration.drift import InputDrift
from halfstep.quantize.calibration.stages import Stages, Values
from halfstep.quantize.calibration.statistics import Samples
from halfstep.quantize.formats.int4_compensation import enough_feeds, outer_layers, rows_of, scoring_every_token
from halfstep.quantize.matrices import Matrix
from halfstep.quantize.planning.structure import Structure

_ROWS = 2048
"""For a trial rounding. Plain rounding would not do, as it errs most in other layers."""
_PROBE_ROWS = 96
"""The rest of the model runs on these once for each layer."""
_MOST_PROBES = 16


def matrix_effects(structure: Structure, grids: Mapping[Matrix, Grid], samples: Samples) -> dict[Matrix, float]:
    """Squared errors, in one unit. Matrices in bodies are left out."""
    if not (layers := outer_layers(structure, grids)):
        return {}
    model = scoring_every_token(structure)
    floats = [spec for spec in model.outputs if spec.dtype.kind == "f" and spec.name in model.producers]
    logits = [spec for spec in floats if spec.name in structure.token_scores]
    whole, trial = (Stages(model, layers, outputs, samples.threads) for outputs in (logits or floats, ()))
    feeds = enough_feeds(trial, samples.feeds, _ROWS + _PROBE_ROWS)
    probes = _probes(model, whole, feeds)
    values = whole.start(feeds[len(probes) :] or feeds)
    judge = _Judge(whole.finish(0, probes), [spec.name for spec in whole.outputs], are_logits=bool(logits))
    effects, measured, left = dict[Matrix, float](), dict[str, InputDrift](), len(layers)
    for at, layer in progress.track(whole, "Measuring layers"):
        if layer:
            matrix, rows = structure.matrices[layer.node], (rows_of(layer, each) for each in values)
            measured = {layer.source: measured.get(layer.source) or InputDrift([*rows])}
            weights = round_in_blocks(matrix.weights, grids[matrix], measured[layer.source].feedback).values()
            effects[matrix] = effects.get(matrix, 0) + judge.error_in(whole, at, probes, weights)
            if not (left := left - 1):
                break
        whole.advance(at, values)
        whole.advance(at, probes)
    return effects


def _probes(model: Graph, stages: Stages, feeds: Sequence[Feed]) -> list[Values]:
    """A few short feeds, or the start of a long one if the model takes that."""
    tokens = [max((np.size(each) for each in feed.values() if each.dtype.kind in "iu"), default=0) for feed in feeds]
    if tokens[0] > _PROBE_ROWS:
        with suppress(DataError):
            stages.finish(0, probes := stages.start([_shortened(model, feeds[0])]))
            return probes
    count = _PROBE_ROWS * len(feeds) // _ROWS
    return stages.start(feeds[: min(max(count, 1), _MOST_PROBES)])


def _shortened(model: Graph, feed: Feed) -> Feed:
    """Token ids, masks and positions are cut along their last axis, if that is free."""
    is_free = {spec.name: spec.shape and isinstance(spec.shape[-1], str) for spec in model.inputs}
    return {
        name: value[..., :_PROBE_ROWS] if value.dtype.kind in "biu" and is_free.get(name) else value
        for name, value in feed.items()
    }


class _Judge:
    """Logits are judged by KL divergence, as most of them are far too low to matter. Others by relative error."""

    def __init__(self, expected: Sequence[Values], names: Sequence[str], *, are_logits: bool) -> None:
        self._expected = [
            (place, name, values[name], _probabilities(values[name]) if are_logits else None)
            for place, values in enumerate(expected)
            for name in names
            if values[name].size
        ]

    def error_in(self, stages: Stages, at: int, probes: Sequence[Values], weights: np.ndarray) -> float:
        """An output that cannot be compared, as when a decision changes its size, tells nothing."""
        with suppress(DataError), np.errstate(all="ignore"):
            outputs = stages.finish(at, probes, weights)
            errors = [
                _error(expected, outputs[place][name], probabilities)
                for place, name, expected, probabilities in self._expected
                if outputs[place][name].shape == expected.shape
            ]
            return sum(filter(np.isfinite, errors))
        return 0.0


def _probabilities(logits: np.ndarray) -> np.ndarray:
    from scipy.special import softmax

    return np.asarray(softmax(logits.astype(np.float32), axis=-1))


def _error(expected: np.ndarray, got: np.ndarray, probabilities: np.ndarray | None) -> float:
    """For small errors, KL divergence is half their variance under the probabilities."""
    errors = np.subtract(got, expected, dtype=np.float32)
    if probabilities is None:
        return float(np.vdot(errors, errors) / np.square(expected, dtype=np.float32).sum())
    errors -= np.einsum("...v,...v->...", errors, probabilities)[..., None]
    return float(np.vdot(np.square(errors, out=errors), probabilities)) / (2 * errors[..., 0].size)
