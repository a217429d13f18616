"""Both attention kernels against the definition, with grouped heads, split caches and hidden keys."""

from functools import partial

import numpy as np
import pytest

from halfstep.backends.cpu.backend import CpuBackend
from halfstep.backends.cpu.isa import host_isas
from halfstep.backends.cpu.kernels.attention import hidden_keys
from halfstep.backends.reference.backend import ReferenceBackend
from halfstep.layers.tensor import BF16, F16, F32
from tests.backends.cases import Case
from tests.backends.checks import assert_agrees, runs_of, tolerance_of

LOWEST = np.finfo(F32).min
ISAS = list({isa.lanes: isa for isa in host_isas()}.values())


def grouped(queries, length, mask, group=3, depth=24, width=40, dtype=F32, zero_nan=False):
    """Two heads of keys and values. The inputs are q, k, v and the mask, which is added."""
    c = Case()
    q = c.floats(1, 2, group, queries, depth, dtype=dtype)
    k, v = (c.floats(1, 2, 1, length, size, dtype=dtype) for size in (depth, width))
    scores = c.Mul(c.MatMul(q, c.Transpose(k, perm=[0, 1, 2, 4, 3])), depth**-0.5)
    weights = c.Softmax(c.Add(scores, c.array(np.float32(mask))))
    c.keep(c.MatMul(c.Where(c.IsNaN(weights), 0.0, weights) if zero_nan else weights, v))
    return c


def result_of(case, backend):
    ((_, outputs),) = runs_of(case.graph(*case.outputs), case.given, backend)
    return next(iter(outputs.values()))


def check(case, threads=1, isa=ISAS[-1]):
    found = result_of(case, partial(CpuBackend, threads=threads, isa=isa))
    with np.errstate(all="ignore"):
        assert_agrees(found, result_of(case, ReferenceBackend), tolerance_of(case))
    return found


def causal(queries, length, fill):
    return np.where(np.tri(queries, length, length - queries, dtype=bool), 0, fill)


@pytest.fixture
def eager_threads(monkeypatch):
    monkeypatch.setattr("halfstep.backends.cpu.launch._CYCLES_PER_TASK", 1)


@pytest.mark.parametrize(("group", "queries", "dtype"), [(3, 1, F32), (1, 4, F16), (7, 1, BF16), (3, 11, F32)])
def test_a_group_shares_its_keys_and_values(group, queries, dtype):
    for length in (queries, 97):
        check(grouped(queries, length, causal(queries, length, LOWEST), group, dtype=dtype))


@pytest.mark.parametrize("isa", ISAS, ids=lambda isa: isa.name)
def test_threads_share_a_long_cache_even_where_a_whole_part_is_masked(isa, eager_threads):
    mask = np.zeros((2, 211))
    mask[1, :150] = -np.inf
    check(grouped(2, 211, mask), threads=3, isa=isa)


@pytest.mark.parametrize("zero_nan", [False, True])
def test_a_split_row_that_sees_nothing_is_nan_unless_the_model_guards_it(zero_nan, eager_threads):
    mask = np.zeros((2, 211))
    mask[1] = -np.inf
    found = check(grouped(2, 211, mask, zero_nan=zero_nan), threads=3)
    np.testing.assert_array_equal(found[..., 1, :], 0 if zero_nan else np.nan)


@pytest.mark.parametrize("fill", [-np.inf, LOWEST, -1e4])
def test_leaving_hidden_keys_out_changes_no_bit(fill, monkeypatch):
    mask = causal(70, 115, fill)
    mask[5] = fill if fill == LOWEST else mask[5]  # Such a row takes all keys alike.
    case = grouped(70, 115, mask)
    skipping = check(case) if fill != LOWEST else result_of(case, partial(CpuBackend, threads=1))
    monkeypatch.setattr(hidden_keys, "can_hide", lambda scores: False)
    np.testing.assert_array_equal(skipping, result_of(case, partial(CpuBackend, threads=1)))


@pytest.mark.parametrize(("tensor", "value"), [(1, np.nan), (2, np.nan), (2, np.inf), (1, 1e6)])
def test_a_hidden_key_counts_where_the_mask_does_not_cancel_it(tensor, value):
    case = grouped(40, 40, causal(40, 40, -1e4))
    case.given[f"input_{tensor}"][0, 0, 0, -1, 0] = value
    check(case)
