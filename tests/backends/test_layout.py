"""Copies only where they are needed, and buffers that never overlap while they live."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from halfstep.backends.memory import plan_arena
from halfstep.backends.split_axes import split_through_views
from halfstep.backends.strided import Buffer, allocate
from halfstep.layers.tensor import F32, U8, Tensor
from halfstep.runtime.introspect import describe_layers
from tests.engines import engine_of
from tests.models import Net, relative_error, run_onnxruntime


def copies(net, *outputs):
    """How many the CPU makes, once it has given the right results."""
    model, feed = net.model(*outputs), net.feed()
    engine = engine_of(model)
    results = engine.run(feed)
    assert all(relative_error(results[name], want) < 1e-5 for name, want in run_onnxruntime(model, feed).items())
    return sum(layer.kind == "copy" for layer in describe_layers(engine))


def conv(net, x, channels=8, size=3):
    return net.Conv(x, net.weight(8, channels, size, size), pads=[size // 2] * 4)


@pytest.fixture
def net(monkeypatch):
    monkeypatch.setattr("halfstep.backends.strided._LONG_RUN", 4)
    return Net()


def test_a_chain_of_convolutions_copies_only_its_input(net):
    y = conv(net, net.input("x", [2, 8, 6, 6]))
    y = net.Add(conv(net, net.Relu(conv(net, y, size=5))), conv(net, y))
    assert copies(net, net.GlobalAveragePool(y)) == 1


def test_nested_concatenations_and_splits_copy_nothing(net):
    x = conv(net, net.input("x", [2, 8, 6, 6]))
    inner = net.Concat(conv(net, x), conv(net, x, size=1), axis=1)
    left, right = net.Split(net.Concat(inner, conv(net, x), axis=1), [8, 16], axis=1, outputs=2)
    assert copies(net, net.GlobalMaxPool(net.Add(conv(net, left, size=1), conv(net, right, 16, 1)))) == 1


def test_a_piece_of_a_concatenation_shares_its_halo(net):
    skip = conv(net, net.input("x", [2, 8, 6, 6]))
    inner = net.Concat(conv(net, skip, size=5), skip, axis=1)
    outer = net.Concat(conv(net, inner, 16), inner, axis=1)
    assert copies(net, net.GlobalAveragePool(conv(net, outer, 24, 1))) == 1


@pytest.mark.parametrize(("axis", "height", "count"), [(1, 6, 1), (1, 1, 1), (2, 6, 2)])
def test_a_slice_keeps_a_halo_only_if_it_cuts_no_padded_axis(net, axis, height, count):
    whole = conv(net, net.input("x", [2, 8, height, 6]))
    y = conv(net, net.Slice(whole, [1], [5], [axis]), 4 if axis == 1 else 8)
    assert copies(net, net.Transpose(y, perm=[0, 2, 3, 1])) == count


def test_a_narrow_slice_is_copied_for_a_window(net):
    y = conv(net, net.Slice(conv(net, net.input("x", [2, 8, 6, 6])), [1], [4], [1]), 3)
    assert copies(net, net.GlobalAveragePool(y)) == 2


def test_windows_with_other_fills_share_no_halo(net):
    piece = net.Sub(conv(net, net.input("x", [2, 8, 6, 6])), 9.0)
    pooled = net.MaxPool(piece, kernel_shape=[3, 3], pads=[1] * 4)
    assert copies(net, net.GlobalAveragePool(conv(net, net.Concat(piece, pooled, axis=1), 16))) == 2


@pytest.mark.parametrize("batch", [2, "batch"])
def test_tokens_become_an_image_with_a_halo_for_free(net, batch):
    tokens = net.MatMul(net.input("x", [batch, 30, 5]), net.weight(5, 8))
    tokens = net.Mul(net.Add(tokens, net.weight(30, 8)), net.input("gate", [batch, 30, 1]))
    image = net.Reshape(net.Transpose(tokens, perm=[0, 2, 1]), [0, 8, 5, 6])
    assert copies(net, net.GlobalAveragePool(conv(net, image))) == 0


@pytest.mark.parametrize("batch", [2, "batch"])
def test_patches_are_unfolded_in_one_copy_and_folded_in_none(net, batch):
    image = conv(net, net.input("x", [batch, 8, 4, 6]))
    patches = net.Transpose(net.Reshape(image, [-1, 2, 3, 2]), perm=[0, 2, 1, 3])
    tokens = net.Reshape(net.Transpose(net.Reshape(patches, [-1, 8, 6, 4]), perm=[0, 3, 2, 1]), [-1, 6, 8])
    tokens = net.LayerNormalization(net.MatMul(tokens, net.weight(8, 8)), net.weight(8))
    patches = net.Reshape(net.Transpose(net.Reshape(tokens, [-1, 4, 6, 8]), perm=[0, 3, 2, 1]), [-1, 3, 2, 2])
    image = net.Reshape(net.Transpose(patches, perm=[0, 2, 1, 3]), [-1, 8, 4, 6])
    assert copies(net, net.GlobalAveragePool(conv(net, image))) == 2


_SHAPES = st.sampled_from([(24, 5), (2, 60), (6, 2, 2, 5), (120,), (2, 3, 1, 20), (4, 30), (10, 4, 3)])


@given(st.permutations(range(4)), st.lists(_SHAPES, min_size=1, max_size=3), st.data())
def test_split_axes_reach_the_elements_that_numpy_does(order, shapes, data):
    home, memory = allocate((2, 3, 4, 5), U8, tuple(order)), np.arange(120, dtype=U8)

    def read(place):
        return np.lib.stride_tricks.as_strided(memory[place.offset :], place.shape, place.strides)

    tensor, array = Tensor("x", home.shape, U8), read(home)
    for shape in shapes:
        tensor = tensor.reshape(shape).transpose(data.draw(st.permutations(range(len(shape)))))
    size = tensor.shape[0]
    tensor = tensor.slice(0, data.draw(st.sampled_from([range(size), range(size - 1, -1, -1), range(size // 2, size)])))
    tensor = tensor.expand((2, *tensor.shape))
    for view in tensor.views:
        array = view.apply(array)

    if split := split_through_views(tensor, home):
        assert np.array_equal(read(split.place).reshape(array.shape), array)


def test_an_image_becomes_tokens_for_free(net):
    y = net.Transpose(net.Reshape(conv(net, net.input("x", [2, 8, 6, 6])), [2, 8, 36]), perm=[0, 2, 1])
    assert copies(net, net.MatMul(y, net.weight(8, 5))) == 1


def test_heads_are_written_side_by_side_where_the_batch_has_several_axes(net):
    q, k, v = (net.input(name, [2, 3, 4, 8, 8]) for name in "qkv")
    heads = net.Reshape(net.MatMul(net.Softmax(net.MatMul(q, k)), v), [6, 4, 8, 8])
    tokens = net.Reshape(net.Transpose(heads, perm=[0, 2, 1, 3]), [6, 8, 32])
    assert copies(net, net.MatMul(tokens, net.weight(32, 4))) == copies(net, heads)


def test_a_piece_that_is_joined_twice_is_copied_once(net):
    y = net.Relu(net.input("x", [3, 5]))
    assert copies(net, net.Concat(y, y, axis=1)) == 1


@given(st.lists(st.tuples(st.integers(1, 5000), st.integers(0, 11), st.integers(0, 11)), min_size=1, max_size=30))
def test_buffers_that_live_together_never_overlap(lives):
    buffers = {Buffer(U8, size): range(min(ends), max(ends) + 1) for size, *ends in lives}
    uses = [[buffer for buffer, life in buffers.items() if step in (life[0], life[-1])] for step in range(12)]

    offsets, total = plan_arena(uses, 64, 10)

    assert all(offsets[buffer] % 64 == 0 and offsets[buffer] + buffer.nbytes + 10 <= total for buffer in buffers)
    for low, high in itertools.combinations(sorted(buffers, key=offsets.get), 2):
        assert set(buffers[low]).isdisjoint(buffers[high]) or offsets[low] + low.nbytes + 10 <= offsets[high]


def test_a_chain_needs_room_for_two_buffers():
    buffers = [Buffer(F32, 256) for _ in range(20)]
    assert plan_arena(list(itertools.pairwise(buffers)), 64)[1] == 2 * 1024


@given(st.permutations(range(4)), st.sampled_from([(24, 5), (2, 60), (6, 2, 2, 5), (120,), (2, 3, 1, 20), (4, 30)]))
def test_a_reshape_is_free_exactly_where_numpy_finds_it_so(order, shape):
    place = allocate((2, 3, 4, 5), U8, tuple(order))
    memory = np.arange(120, dtype=U8)
    array = np.lib.stride_tricks.as_strided(memory, place.shape, place.strides)

    reshaped = place.reshaped(shape)

    assert (reshaped is not None) == np.shares_memory(array.reshape(shape), memory)
    if reshaped:
        assert np.array_equal(np.lib.stride_tricks.as_strided(memory, shape, reshaped.strides), array.reshape(shape))


@pytest.mark.parametrize(
    ("cuts", "is_copied"),
    [([(1, 3), (3, 4), (4, 7)], False), ([(2, 3), (5, 6)], False), ([(3, 5), (1, 3)], True), ([(0, 2), (3, 5)], True)],
)
def test_slices_that_are_joined_as_they_lay_are_not_copied(net, cuts, is_copied):
    x = net.MatMul(net.input("x", [2, 8, 16]), net.weight(16, 16))
    joined = net.Concat(*(net.Slice(x, [start], [end], [1]) for start, end in cuts), axis=1)
    assert bool(copies(net, net.MatMul(joined, net.weight(16, 4)))) == is_copied
