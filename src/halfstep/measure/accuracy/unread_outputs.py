"""Outputs that the metric does not read. No score would show their loss, so they must not be ruined."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from halfstep.data.dataset import Batch
from halfstep.findings import Finding
from halfstep.ir.graph import Feed, Shape, TensorSpec
from halfstep.measure.accuracy.divergence import RMS_FLOOR, Divergence
from halfstep.measure.accuracy.metrics import Meaning
from halfstep.measure.accuracy.ruin import Ruin
from halfstep.measure.named_engines import NamedEngine
from halfstep.ops.shapes import infer
from halfstep.runtime.introspect import file_of

_TELLING_NOISE = 1 / 3
"""Noise of this share of an output's error could be what ruins it."""


class Judgement(NamedTuple):
    ruined: dict[str, str]
    """Each output, with its harm in words."""
    unchecked: tuple[str, ...]
    """Those of which it cannot be told."""

    def findings(self, engine: str) -> Iterator[Finding]:
        for output, harm in self.ruined.items():
            message = f"{engine} ruins the output {output!r}: it {harm}. Every output counts, scored or not."
            advice = "`halfstep diff` names the layers. If nothing reads this output, export the model without it."
            yield Finding("ruined-output", message, advice)


class UnreadOutputs:
    def __init__(
        self, baseline: NamedEngine, rival: NamedEngine, outputs: Sequence[TensorSpec], meaning: Meaning
    ) -> None:
        unread = [spec for spec in outputs if not _is_read(spec, meaning)]
        self._baseline, self._names = baseline.engine, [spec.name for spec in unread]
        # Sequences and maps have become tensors by now.
        self._ruin = Ruin([replace(spec, onnx_type=None) for spec in unread], rival.engine.precision)
        floats = [] if meaning.new_metric else [spec for spec in outputs if spec.dtype.kind == "f"]
        self._faint = {spec.name: Ruin([spec], rival.engine.precision) for spec in floats}
        """The outputs that have stayed under divergence's floor, where it understates any error."""
        self._samples = 0
        self._odd_shapes: dict[str, Shape] = {}
        """The inputs' shapes in a call where an output had another shape."""

    def add(self, one: Batch, expected: Feed, got: Feed) -> None:
        self._samples += 1
        self._ruin.add(expected, got)
        self._faint = {name: ruin for name, ruin in self._faint.items() if _is_faint(expected[name])}
        for ruin in self._faint.values():
            ruin.add(expected, got)
        if not self._odd_shapes and any(expected[name].shape != got[name].shape for name in self._names):
            self._odd_shapes = {name: value.shape for name, value in one.feed.items()}

    def judge(self, divergence: Divergence, noise: Divergence) -> Judgement:
        """`noise` is the baseline's divergence from itself. NaN and infinity are `divergence`'s to report."""
        ruins = (self._ruin, *self._faint.values())
        harms = {harm.output: harm.description for ruin in ruins for harm in ruin.harms if harm.ruined}
        sized_by_inputs = infer(file_of(self._baseline).graph, self._odd_shapes).types if self._odd_shapes else {}
        ruined, unchecked = {}, []
        faint = [name for name in self._faint if name in harms]
        for name in (name for name in (*self._names, *faint) if name not in divergence.non_finite):
            misshapen = divergence.misshapen.get(name, 0)
            is_noisy = noise.worst_in(name) >= _TELLING_NOISE * divergence.worst_in(name)
            if misshapen and name in sized_by_inputs:
                ruined[name] = "has another shape"
            elif 2 * misshapen > self._samples or (name in harms and (misshapen or is_noisy)):
                unchecked.append(name)
            elif name in harms:
                ruined[name] = harms[name]
        return Judgement(ruined, tuple(unchecked))


def _is_faint(values: np.ndarray) -> bool:
    return bool(np.square(values, dtype=np.float64).sum() <= values.size * RMS_FLOOR**2)


def _is_read(spec: TensorSpec, meaning: Meaning) -> bool:
    """Without labels, divergence reads all but wide integers. Those are ids, and a neighbouring id is not close."""
    if meaning.new_metric:
        return spec.name in meaning.read
    return not (spec.dtype.kind in "iu" and spec.dtype.itemsize >= 4)
