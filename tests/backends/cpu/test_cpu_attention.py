"""Both attention kernels against the definition, with grouped heads, split caches and hidden keys."""

from functools import partial

import numpy as np
import pytest

import halfstep
from benchmarks.new_shapes import arena_bytes
from halfstep.backends.cpu.backend import CpuBackend
from halfstep.backends.cpu.isa import host_isas
from halfstep.backends.cpu.kernels.attention import hidden_keys
from halfstep.backends.reference.backend import ReferenceBackend
from halfstep.layers.tensor import BF16, F16, F32
from tests.backends.cases import Case
from tests.backends.checks import assert_agrees, runs_of, tolerance_of
from tests.models import Net, relative_error, run_onnxruntime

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


def test_free_sizes_pass_between_the_kernels_in_memory_that_grows_with_the_length(eager_threads):
    net, rng = Net(), np.random.default_rng(0)
    q, k = net.input("q", [1, 3, "queries", 8]), net.input("k", [1, 1, "keys", 8])
    model = net.model(net.MatMul(net.Softmax(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2]))), k))
    engine = halfstep.load(model, threads=2)
    for queries, keys in (1, 1), (1, 300), (5, 129), (6, 129), (1000, 1000):
        shapes = {"q": (1, 3, queries, 8), "k": (1, 1, keys, 8)}
        feed = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        ((name, expected),) = run_onnxruntime(model, feed).items()
        assert relative_error(engine.run(feed)[name], expected) < 1e-5
    assert arena_bytes(engine, feed) < 1000 * 1000 * F32.itemsize


@pytest.mark.parametrize(
    ("fill", "dtype", "isa"),
    [(-np.inf, F32, ISAS[0]), (LOWEST, F32, ISAS[-1]), (-1e4, F16, ISAS[len(ISAS) // 2]), (LOWEST, BF16, ISAS[-1])],
    ids=lambda each: str(getattr(each, "name", each)),
)
def test_leaving_hidden_keys_out_changes_no_bit(fill, dtype, isa, monkeypatch):
    mask = causal(70, 115, fill)
    mask[5] = LOWEST  # Such a row takes all keys alike.
    case = grouped(70, 115, mask, dtype=dtype)
    skipping = check(case, isa=isa)
    monkeypatch.setattr(hidden_keys, "can_hide", lambda scores: False)
    np.testing.assert_array_equal(skipping, check(case, isa=isa))


def test_padding_that_is_the_same_for_every_query_is_left_out_with_no_bit_changed(monkeypatch):
    case = grouped(30, 115, np.where(np.arange(115) < 37, 0, LOWEST))
    skipping = check(case)
    monkeypatch.setattr(hidden_keys, "can_hide", lambda scores: False)
    np.testing.assert_array_equal(skipping, check(case))


@pytest.mark.parametrize("divisor", [6.0, -0.3, np.linspace(1, 9, 20, dtype=F32)], ids=["root", "negative", "by key"])
def test_scores_may_be_divided(divisor):
    c = Case()
    q, k, v = (c.floats(1, 2, 20, 12) for _ in range(3))
    c.keep(c.MatMul(c.Softmax(c.Div(c.MatMul(q, c.Transpose(k, perm=[0, 1, 3, 2])), divisor)), v))
    check(c)


def test_a_group_whose_heads_have_their_own_masks_takes_the_keys_that_any_sees():
    check(grouped(40, 80, np.stack([causal(40, 80, -np.inf), causal(40, 80, 0), causal(40, 80, LOWEST)])))


@pytest.mark.parametrize(("tensor", "value"), [(1, np.nan), (2, np.nan), (2, np.inf), (1, 1e6)])
def test_a_hidden_key_counts_where_the_mask_does_not_cancel_it(tensor, value):
    case = grouped(40, 40, causal(40, 40, -1e4))
    case.given[f"input_{tensor}"][0, 0, 0, -1, 0] = value
    check(case)
