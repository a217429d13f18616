import numpy as np
import pytest

from halfstep.arguments.data import open_data
from halfstep.diagnose.diff.data_mismatch import compare_inputs
from halfstep.ir.graph import Graph, TensorSpec
from tests.diagnose.faults import chain, codes, diff, int8, noise

MEAN, STD = (np.array(each, np.float32).reshape(3, 1, 1) for each in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))


def photographs(count, seed):
    """Of varied brightness and tint, and a little redder than they are blue."""
    rng = np.random.default_rng(seed)
    tints = MEAN + rng.normal(0, 0.1, (count, 1, 1, 1)) + rng.normal(0, 0.04, (count, 3, 1, 1))
    return (tints + rng.normal(0, 0.2, (count, 3, 8, 8))).clip(0, 1).astype(np.float32)


def normalised(images):
    return (images - MEAN) / STD


def centred(images):
    return (images - images.mean(axis=(2, 3), keepdims=True)) * np.float32([1, 1.5, 2]).reshape(3, 1, 1)


def messages(calibration, data):
    specs = [TensorSpec("x", np.dtype(np.float32), ("batch", 3, 8, 8))]
    findings = compare_inputs(
        *(open_data({"x": each}, Graph((), tuple(specs), (), {}, {})) for each in (calibration, data))
    )
    assert all((finding.code, finding.nodes) == ("data-mismatch", ()) for finding in findings)
    return [finding.message for finding in findings]


@pytest.mark.parametrize("seed", range(0, 20, 2))
def test_two_draws_of_the_same_data_raise_no_alarm(seed):
    data = photographs(100, seed + 1)
    data[:5] *= 1000
    assert messages(photographs(20, seed), data) == messages(photographs(100, seed), photographs(3, seed + 1)) == []


@pytest.mark.parametrize(
    ("for_calibration", "for_test", "words"),
    [
        (lambda x: x * 255, lambda x: x, "times larger in calibration"),
        (lambda x: x, lambda x: x * 255, "times smaller in calibration"),
        (lambda x: x, normalised, "times smaller in calibration"),
        (lambda x: x * 255 - 128, lambda x: x * 255, "its mean is"),
        (lambda x: x[:, ::-1], lambda x: x, "BGR"),
        (lambda x: normalised(x[:, ::-1]), normalised, "BGR"),
        (lambda x: x, lambda x: x * 2 - 1, "ranges that disagree"),
        (lambda x: x * 2 - 1, lambda x: x * 4 - 2, "most test samples go far beyond"),
        (lambda x: x * 4 - 2, lambda x: x * 2 - 1, "most calibration samples go far beyond"),
        (lambda x: centred(x)[:, ::-1], centred, "channel standard deviations"),
        (lambda x: x[:4], lambda x: x, "only 4 samples"),
    ],
)
def test_each_mismatch_is_named(for_calibration, for_test, words):
    (message,) = messages(for_calibration(photographs(64, 0)), for_test(photographs(64, 1)))
    assert words in message


def test_diff_sees_from_the_scales_alone_that_the_data_is_too_large():
    result = diff(chain(), int8(chain(), {"x": noise(32)["x"] / 50}))
    assert (codes(result), result.findings[0].nodes) == (["data-mismatch"], ())


def test_diff_reports_overlap():
    (finding,) = diff(chain(), int8(chain()), noise(16), calib=noise(32)).findings
    assert (finding.code, "16 samples" in finding.message) == ("data-overlap", True)
