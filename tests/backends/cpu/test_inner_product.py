import numpy as np
import pytest

from halfstep.backends.cpu.backend import CpuBackend
from halfstep.backends.cpu.isa import host_isas
from halfstep.backends.cpu.kernels import inner_product
from halfstep.backends.cpu.weights import CpuWeights
from halfstep.backends.segments import Segments
from halfstep.layers.tensor import F32
from halfstep.lowering.lower import Lowerer
from tests.backends.outliers import FILLS
from tests.models import Net

ISAS = [isa for isa in host_isas() if isa.name in ("avx2", "avx512")]
K, N = 200, 96
MOST_ERROR = 2e-6
"""Of the sum of the magnitudes of a result's own terms."""

pytestmark = pytest.mark.skipif(not ISAS, reason="needs AVX2")


def draw(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(F32)


def multiplied(x, w, isa):
    net = Net()
    graph, backend = net.graph(net.MatMul(net.input("x", x.shape), w)), CpuBackend(Segments(1), 1, isa)
    network = Lowerer(graph).lower({"x": x.shape})
    (layer,) = network.layers
    tactic = next(each for each in backend.tactics(layer) if "f32fip" in each)
    (found,) = backend.compile(network, {layer.name: tactic}).run([x]).values()
    return found


def is_accepted(w):
    panels = np.pad(w, ((0, 1), (0, 0))).reshape(1, K + 1, -1, 32, 1).transpose(0, 2, 1, 3, 4)
    return inner_product.balanced(panels, K + 1, inner_product.Parts.of(N, K + 1), np.empty) is not None


def assert_accurate(x, w, isa):
    with np.errstate(invalid="ignore"):
        exact, size = x.astype(float) @ w, np.abs(x).astype(float) @ np.abs(w)
    found, is_special = multiplied(x, w, isa), ~np.isfinite(exact)
    np.testing.assert_array_equal(found[is_special], exact[is_special])
    is_plain = ~is_special & (size < np.finfo(F32).max)
    assert np.all(np.abs(found[is_plain] - exact[is_plain]) <= MOST_ERROR * size[is_plain])


def powers(count, most, seed=1):
    return (10 ** np.random.default_rng(seed).uniform(-most, most, count)).astype(F32)


def with_dead_parts():
    w = draw(K, N)
    w[::3], w[:, ::5] = 0, 0
    return draw(9, K) * np.where(np.arange(K) % 3, 1, F32.type(1e30)), w


SUITED = {
    "rows of any size": lambda: (draw(40, K) * powers(40, 30)[:, None], draw(K, N)),
    "columns of any size": lambda: (draw(9, K), draw(K, N) * powers(N, 9)),
    "channels in other units": lambda: (draw(9, K) * powers(K, 6), draw(K, N, seed=1) / powers(K, 6)[:, None]),
    "values of one sign": lambda: (draw(9, K) + 100, draw(K, N, seed=1) + 5),
    "sparse rows": lambda: (np.maximum(draw(40, K) - np.linspace(0, 4, 40, dtype=F32)[:, None], 0), draw(K, N)),
    "dead channels and columns": with_dead_parts,
}
UNSUITED = {
    "diagonal": lambda: np.eye(K, N, dtype=F32),
    "nearly diagonal": lambda: (
        np.eye(K, N, dtype=F32) + np.tile(np.eye(2, N, dtype=F32), (K // 2, 1)) + 1e-5 * draw(K, N)
    ),
    "pruned": lambda: draw(K, N) * (draw(K, N, seed=1) > -1),
    "infinite": lambda: np.where(draw(K, N) > 3.5, np.inf, draw(K, N, seed=1)).astype(F32),
    "huge": lambda: draw(K, N) * F32.type(1e25),
    "zero": lambda: np.zeros((K, N), F32),
}


@pytest.mark.parametrize("isa", ISAS, ids=lambda isa: isa.name)
@pytest.mark.parametrize("name", SUITED)
def test_each_result_is_as_accurate_as_its_own_terms_allow(name, isa):
    x, w = SUITED[name]()
    assert is_accepted(w)
    assert_accurate(x, w, isa)


@pytest.mark.parametrize("name", UNSUITED)
def test_weights_that_would_let_one_value_drown_the_others_are_multiplied_plainly(name):
    w = UNSUITED[name]()
    assert not is_accepted(w)
    assert_accurate(draw(9, K) * powers(K, 3), w, ISAS[-1])


@pytest.mark.parametrize("isa", ISAS, ids=lambda isa: isa.name)
@pytest.mark.parametrize("k", [K, 1200])
def test_a_huge_value_spoils_neither_other_rows_nor_a_column_that_ignores_it(k, isa):
    x, w = draw(3 * len(FILLS) + 2, k), draw(k, N, seed=1) / 16
    clean = multiplied(x, w * (np.arange(k)[:, None] != 7 + np.arange(N)), isa)
    w[7 + np.arange(N), np.arange(N)] = 0
    x[1:-1:3, 7] = x[1:-1:3, 40] = FILLS
    assert_accurate(x, w, isa)
    is_clean = np.abs(x).max(axis=1) < 100
    np.testing.assert_array_equal(multiplied(x, w, isa)[is_clean], clean[is_clean])


def test_a_column_that_ignores_several_huge_values_is_not_spoiled():
    x, w = draw(9, K), draw(K, N, seed=1)
    x[:, :4], w[:4, 0] = 1e9, 0
    assert_accurate(x, w, ISAS[-1])


def test_whole_numbers_give_exact_sums():
    x, w = np.rint(5000 * draw(9, K)), np.rint(draw(K, N, seed=1) * 4 + 0.5) * 2 - 1
    assert is_accepted(w)
    np.testing.assert_array_equal(multiplied(x, w, ISAS[-1]), x.astype(float) @ w)


def test_unsuited_weights_are_judged_once_and_keep_no_memory():
    store, source, spoiled = CpuWeights(), draw(4), []
    store.allocate((16,), F32)
    for _ in range(2):
        assert store.hold_if_suited(source, "layout", lambda: spoiled.append(store.allocate((64,), F32))) is None
    assert [each.ctypes.data for each in spoiled] == [store.allocate((16,), F32).ctypes.data]


def test_a_row_gives_the_same_bits_alone_as_in_any_tile():
    x, w = draw(23, K), draw(K, N)
    x[5] = 0
    whole = multiplied(x, w, ISAS[-1])
    assert not whole[5].any()
    for first, end in ((0, 1), (4, 6), (6, 23)):
        np.testing.assert_array_equal(multiplied(x[first:end], w, ISAS[-1]), whole[first:end])
