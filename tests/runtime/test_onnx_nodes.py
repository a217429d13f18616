"""Every one of ONNX's node tests that ONNX Runtime passes must pass here."""

import pytest

from tests.runtime.node_cases import check_node_case, later_inputs, node_cases, onnxruntime_passes

PARTS = 8
ON_CPU = 5  # One case in this many, as each compiles its own kernels.


def failures(cases, device):
    failed = []
    for case in cases:
        for constants in ({}, *filter(None, [later_inputs(case)])):
            try:
                check_node_case(case, device, constants)
            except Exception as error:
                failed.append(f"{case.name}, with {len(constants)} constants: {error!r}")
    return failed


@pytest.mark.parametrize("part", range(PARTS))
def test_node_cases(part):
    cases = [case for case in node_cases()[part::PARTS] if onnxruntime_passes(case)]

    assert len(cases) > 100
    assert failures(cases, "reference") == []
    assert failures(cases[::ON_CPU], "cpu") == []
