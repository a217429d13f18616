"""The check of an engine's outputs against those of --loadRefOutputs."""

import math
from collections.abc import Mapping

import numpy as np

from halfstep.errors import DataError, UsageError
from halfstep.ir.graph import Shape, TensorSpec
from halfstep.runtime.engine import Engine
from halfstep.runtime.introspect import file_of
from halfstep.tensorrt.trtexec.flags import Flags
from halfstep.tensorrt.trtexec.inputs import make_feed, read_raw
from halfstep.tensorrt.trtexec.log import Log

_NEED_REFERENCES = ("accuracyThreshold", "accuracyAlgorithm", "atol", "rtol", "refPair")


class AccuracyCheck:
    def __init__(self, flags: Flags, infers: bool) -> None:
        self._pairs = flags.reference_pairs() if "loadRefOutputs" in flags else []
        self._algorithm = flags.choice("accuracyAlgorithm", "l0", "l1", "l2", "lInf", "cos")
        self._threshold = flags.number("accuracyThreshold", 0)
        self._atol, self._rtol = flags.number("atol", 1e-5), flags.number("rtol", 1e-5)
        if not self._pairs:
            if given := next((name for name in _NEED_REFERENCES if name in flags), None):
                raise UsageError(f"--{given} has nothing to check. Add --loadRefOutputs=NAME:FILE.")
        elif "accuracyThreshold" not in flags:
            raise UsageError("--loadRefOutputs needs the loss that is allowed. Add --accuracyThreshold.")
        elif not infers:
            raise UsageError("--loadRefOutputs cannot be checked when inference is skipped. Leave out one of the two.")
        elif not all(pair.pairs("loadRefOutputs") for pair in self._pairs):
            raise UsageError("A --refPair has no reference outputs. Follow each with its --loadRefOutputs.")

    def run(self, engine: Engine, shapes: Mapping[str, Shape], log: Log) -> None:
        failures = []
        for pair in self._pairs:
            outputs = engine.run(make_feed(pair, file_of(engine), shapes, log))
            for name, path in pair.pairs("loadRefOutputs").items():
                if not isinstance(got := outputs.get(name), np.ndarray):
                    known = ", ".join(map(repr, outputs))
                    raise UsageError(f"--loadRefOutputs names {name!r}, but the model's outputs are {known}.")
                wanted = read_raw("loadRefOutputs", path, TensorSpec(name, got.dtype, got.shape), got.shape)
                loss = self._loss(got.astype(np.float64).ravel(), wanted.astype(np.float64).ravel())
                log.info(f"Accuracy loss ({self._algorithm}) of {name} against {path}: {loss:g}")
                failures += [] if loss <= self._threshold else [f"{loss:g} for {name} against {path}"]
        if failures:
            raise DataError(
                f"The {self._algorithm} loss is above --accuracyThreshold={self._threshold:g}: {', '.join(failures)}. "
                "`halfstep diff` finds the layer that causes it."
            )

    def _loss(self, got: np.ndarray, wanted: np.ndarray) -> float:
        """A NaN or an infinity that the reference lacks passes no threshold."""
        finite = np.isfinite(got) & np.isfinite(wanted)
        if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
            return math.inf
        got, wanted = np.where(finite, got, 0), np.where(finite, wanted, 0)
        if not (errors := np.abs(got - wanted)).any():
            return 0.0
        if self._algorithm == "cos":
            lengths = np.linalg.norm(got) * np.linalg.norm(wanted)
            return float(1 - got @ wanted / lengths) if lengths else 1.0
        outside = errors > self._atol + self._rtol * np.abs(wanted)
        losses = {"l0": outside.mean(), "l1": errors.mean(), "l2": np.mean(errors**2), "lInf": errors.max()}
        return float(losses[self._algorithm])
