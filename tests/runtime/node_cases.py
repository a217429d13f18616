"""ONNX's own node tests, and the check of one. Run as a module, it counts those that are native."""

import warnings
from collections import Counter
from contextlib import suppress
from functools import cache

import numpy as np
import onnx
from onnx import numpy_helper

from halfstep.errors import HalfstepError, ModelError
from halfstep.ir.onnx.proto import from_proto
from halfstep.ops.onnxruntime.session import Session
from tests.engines import engine_of

# The cases' own 1e-3 is under two steps of these types, and their expected values round after every operation.
_TWO_STEPS = {"float16": 2**-9, "bfloat16": 2**-6}


@cache
def node_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from onnx.backend.test.case.node import collect_testcases

        return sorted(collect_testcases(None), key=lambda case: case.name)


def _named(specs, values):
    arrays = (numpy_helper.to_array(each) if isinstance(each, onnx.TensorProto) else each for each in values)
    return {spec.name: array for spec, array in zip(specs, arrays, strict=False)}


def _assert_close(got, want, rtol, atol):
    if isinstance(want, list):
        for pair in zip(got, want, strict=True):
            _assert_close(*pair, rtol, atol)
    elif want is None or np.asarray(want).dtype.kind in "OU":
        np.testing.assert_array_equal(got, want)
    else:
        got, want = np.asarray(got), np.asarray(want)
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        rtol = max(rtol, _TWO_STEPS.get(want.dtype.name, 0))
        np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol, atol)


def _check(case, run, constants=()):
    for inputs, outputs in case.data_sets:
        feed = {name: array for name, array in _named(case.model.graph.input, inputs).items() if name not in constants}
        got = run(feed)
        for name, want in _named(case.model.graph.output, outputs).items():
            _assert_close(got[name], want, case.rtol, case.atol)


def onnxruntime_passes(case):
    try:
        _check(case, Session(from_proto(case.model), threads=1).run)
    except (AssertionError, HalfstepError):
        return False
    return True


def later_inputs(case):
    """All but the first, where they can be constants. Most native layers need their weights and axes so."""
    specs = case.model.graph.input
    if len(case.data_sets) > 1 or not all(spec.type.HasField("tensor_type") for spec in specs):
        return {}
    return _named(specs[1:], case.data_sets[0][0][1:])


def check_node_case(case, device, constants, **options):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(each), name) for name, each in constants.items())
    _check(case, engine_of(model, device, **options).run, constants)


def is_native(case):
    """Whether it passes without ONNX Runtime, as it is or with all inputs but the first made constant."""
    for constants in ({}, later_inputs(case)):
        with suppress(ModelError):
            check_node_case(case, "reference", constants, fallback=False)
            return True
    return False


def main():
    cases = [case for case in node_cases() if onnxruntime_passes(case)]
    foreign = [case for case in cases if not is_native(case)]
    print(Counter(case.model.graph.node[-1].op_type for case in foreign if "expanded" not in case.name))
    print(
        f"Of {len(node_cases())} cases, ONNX Runtime passes {len(cases)}, and {len(cases) - len(foreign)} are native."
    )


if __name__ == "__main__":
    main()
