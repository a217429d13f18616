"""Copies that become addressing, rows that nothing reads, and narrow rows."""

from functools import partial

import numpy as np
import pytest

from halfstep.backends.cuda import chains, direct_stores
from halfstep.backends.cuda.backend import CudaBackend
from halfstep.backends.cuda.routing import RoutedLayer
from halfstep.backends.reference.backend import ReferenceBackend
from halfstep.backends.segments import Segments
from halfstep.errors import Fp16OverflowError
from halfstep.ir.feeds import shapes_of
from halfstep.ir.sizes.terms import Trace
from halfstep.layers.tensor import F16, F32
from halfstep.lowering.lower import Lowerer
from halfstep.ops.symbolic import free_shapes
from tests.backends.cases import Case
from tests.backends.checks import assert_agrees, runs_of
from tests.backends.cpu.test_cpu_trimming import attend, linear, tokens
from tests.backends.overflows import planned
from tests.lowering.checks import rounded
from tests.lowering.test_lifting import rolled, scaled_by_row
from tests.models import Net

WIDTH = 32
IMAGE = ["batch", 4, 6, WIDTH]


def norm(net, x, width=WIDTH):
    return net.LayerNormalization(x, net.weight(width), net.weight(width))


def project(net, x, width=WIDTH):
    return net.MatMul(x, net.weight(width, WIDTH))


def partitioned(net, x):
    return net.Reshape(net.Transpose(net.Reshape(x, [-1, 2, 2, 2, 3, WIDTH]), perm=[0, 1, 3, 2, 4, 5]), [-1, 6, WIDTH])


def restored(net, x):
    windows = net.Reshape(x, [-1, 2, 2, 2, 3, WIDTH])
    return net.Reshape(net.Transpose(windows, perm=[0, 1, 3, 2, 4, 5]), [-1, *IMAGE[1:]])


def shifted_windows(net, x):
    y = project(net, partitioned(net, rolled(net, rolled(net, norm(net, x), 1, by=1), 2)))
    total = net.Add(x, rolled(net, rolled(net, restored(net, y), 1, by=3), 2, by=4))
    return total, norm(net, total)


def scales_by_row(net, x):
    step, levels = scaled_by_row(net, partitioned(net, rolled(net, net.Relu(x), 2)))
    return [net.Mul(project(net, levels), step)]


def merged_by_views(net, x):
    patches = net.Transpose(net.Reshape(project(net, x), [-1, 2, 2, 3, 2, WIDTH]), perm=[0, 1, 3, 4, 2, 5])
    return [norm(net, net.Reshape(patches, [-1, 2, 3, 4 * WIDTH]), 4 * WIDTH)]


def merged_by_slices(net, x, corners=((0, 0), (1, 0), (0, 1), (1, 1))):
    y = project(net, x)
    patches = net.Concat(*(net.Slice(y, list(corner), [99, 99], [1, 2], [2, 2]) for corner in corners), axis=3)
    return [norm(net, patches, 4 * WIDTH)]


def cropped(net, x):
    return [norm(net, net.Slice(rolled(net, project(net, x), 1), [0], [5], [2]))]


def summed(net, x):
    return [net.Add(x, restored(net, project(net, net.Reshape(x, [-1, 6, WIDTH]))))]


def rolled_into_an_output(net, x):
    return [rolled(net, norm(net, x), 1)]


def also_an_output(net, x):
    y = norm(net, x)
    return y, project(net, rolled(net, y, 1))


def stored_twice(net, x):
    y = norm(net, x)
    return [project(net, net.Concat(net.Slice(y, [1], [99], [1]), net.Slice(y, [0], [2], [1]), axis=1))]


def rolled_across_samples(net, x):
    return [project(net, rolled(net, norm(net, x), 0, by=1))]


ADDRESSED = [shifted_windows, scales_by_row, merged_by_views, merged_by_slices, cropped, summed, rolled_into_an_output]
COPIED = [also_an_output, stored_twice, partial(merged_by_slices, corners=((0, 0), (1, 1), (0, 1), (1, 0)))]


def checked_program(gpu, graph, feeds, shapes=None):
    """Compiled for the first feed's shapes or for terms, once it has given the reference's results."""
    backend = CudaBackend(Segments(1), gpu, "fp32", 4)
    network = Lowerer(graph, backend.byte_dtype).lower(shapes or shapes_of(feeds[0]))
    program = backend.compile(network, {})
    for feed in feeds:
        ((_, expected),) = runs_of(graph, feed, ReferenceBackend)
        for name, result in program.run(list(feed.values())).items():
            assert_agrees(result, expected[name], 1e-3, label=name)
    return program


def has_copies(program):
    return any(layer.core.kind == "copy" for layer, _ in program.layers)


@pytest.mark.parametrize("model", ADDRESSED + COPIED)
@pytest.mark.parametrize("batch", [1, 3])
def test_copies_go_where_each_row_has_one_place(gpu, model, batch):
    net = Net()
    graph = net.graph(*model(net, net.input("x", IMAGE)))
    assert has_copies(checked_program(gpu, graph, [net.feed(batch=batch)])) == (model in COPIED)


@pytest.mark.parametrize("model", [shifted_windows, scales_by_row, merged_by_views])
def test_one_table_serves_every_batch(gpu, model):
    net, trace = Net(), Trace()
    graph = net.graph(*model(net, net.input("x", IMAGE)))
    shapes = free_shapes(graph, {"x": (2, *IMAGE[1:])}, trace)
    assert not has_copies(checked_program(gpu, graph, [net.feed(batch=each) for each in (1, 5)], shapes))


def test_rows_may_move_to_another_sample(gpu):
    net = Net()
    graph = net.graph(*rolled_across_samples(net, net.input("x", IMAGE)))
    checked_program(gpu, graph, [net.feed(batch=4)])


def test_copies_stay_where_another_size_is_free(gpu):
    net, trace = Net(), Trace()
    graph = net.graph(project(net, rolled(net, norm(net, net.input("x", [2, 4, "width", WIDTH])), 1)))
    shapes = free_shapes(graph, {"x": (2, 4, 3, WIDTH)}, trace)
    assert has_copies(checked_program(gpu, graph, [net.feed(width=each) for each in (3, 5)], shapes))


def test_a_routed_layer_starts_no_chain(gpu):
    net, backend = Net(), CudaBackend(Segments(1), gpu, "fp32", 4)
    x = net.input("x", IMAGE)
    graph = net.graph(project(net, *summed(net, x)))
    placed, _ = backend.plan(Lowerer(graph, backend.byte_dtype).lower(shapes_of(net.feed())), {})
    (position,) = (at for at, each in enumerate(placed.layers) if isinstance(each, RoutedLayer))
    assert not list(chains._runs_from(position, placed.layers))


def detector_head(net, order, narrow):
    x = net.input("x", ["batch", 16, 4, 5])
    weights = net.weight(21, 16, 1, 1)
    if narrow:
        x, weights = rounded(net, x), net.DequantizeLinear(net.random.integers(-99, 99, (21, 16, 1, 1), np.int8), 0.01)
    y = net.Reshape(net.Conv(x, weights, net.weight(21)), [0, 3, 7, 4, 5])
    centre, size, scores = net.Split(net.Sigmoid(net.Transpose(y, perm=[0, 1, 3, 4, 2])), [2, 2, 3], axis=4, outputs=3)
    pieces = [net.Add(centre, net.weight(3, 4, 5, 2)), net.Mul(size, size), scores]
    boxes = net.Reshape(net.Concat(*(pieces[each] for each in order), axis=4), [0, 60, 7])
    return net.graph(net.Concat(boxes, net.Relu(net.input("others", ["batch", 9, 7])), axis=1))


@pytest.mark.parametrize(("order", "convolutions"), [((0, 1, 2), 3), ((1, 0, 2), 1), ((2, 0, 1), 1)])
@pytest.mark.parametrize(("narrow", "is_free"), [(False, False), (True, True)])
def test_a_head_is_written_in_place_if_its_slices_keep_their_order(
    gpu, monkeypatch, order, convolutions, narrow, is_free
):
    monkeypatch.setattr(direct_stores, "_LEAST_BYTES", 0)
    net, trace = Net(), Trace()
    graph, feed = detector_head(net, order, narrow), net.feed(batch=3)
    shapes = free_shapes(graph, shapes_of(net.feed()), trace) if is_free else None
    kinds = [layer.core.kind for layer, _ in checked_program(gpu, graph, [feed], shapes).layers]
    assert kinds.count("convolution") == convolutions


def test_an_overflow_in_a_part_of_a_head_is_reported_as_in_the_whole(gpu, monkeypatch):
    c = Case()
    y = c.to(c.Conv(c.floats(1, 16, 4, 5, dtype=F16), c.weights((21, 16, 1, 1), F16), np.full(21, 1e5, F32)), F16)
    y = c.Transpose(c.Reshape(y, [1, 3, 7, 4, 5]), perm=[0, 1, 3, 4, 2])
    size, scores = c.Split(y, [2, 5], axis=4, outputs=2)
    graph = planned(c.graph(c.Concat(c.to(c.Tanh(c.to(size, F32)), F16), scores, axis=4)))

    def report(least_bytes, convolutions):
        monkeypatch.setattr(direct_stores, "_LEAST_BYTES", least_bytes)
        backend = CudaBackend(Segments(1), gpu, "fp16", 4)
        program = backend.compile(Lowerer(graph, backend.byte_dtype).lower({}), {})
        assert [layer.core.kind for layer, _ in program.layers].count("convolution") == convolutions
        with pytest.raises(Fp16OverflowError) as caught:
            program.run([*c.given.values()])
        return str(caught.value)

    assert report(0, 3) == report(1 << 30, 1)


def head_on_one_token(net, batch, length, token):
    y = norm(net, attend(net, *tokens(net, batch, length)))
    return net.graph(linear(net, net.Gather(y, np.array(token), axis=1)))


@pytest.mark.parametrize(("batch", "token"), [(1, 0), (3, -1), (40, 4)])
def test_a_head_on_one_token_gives_the_same_with_every_tactic(gpu, batch, token):
    if batch > 3 and "Emulated" in gpu.name:
        pytest.skip("too slow in the interpreter")
    net = Net()
    graph, feed = head_on_one_token(net, batch, 9, token), net.feed()
    ((_, expected),) = runs_of(graph, feed, ReferenceBackend)
    for _, outputs in runs_of(graph, feed, partial(CudaBackend, gpu=gpu, precision="fp32", processes=4)):
        for name, result in outputs.items():
            assert_agrees(result, expected[name], 1e-4)
        if "Emulated" in gpu.name:
            break


def test_a_head_on_one_token_at_other_sizes(gpu):
    net, trace = Net(), Trace()
    graph = head_on_one_token(net, "batch", "length", 0)
    shapes = free_shapes(graph, shapes_of(net.feed(batch=2, length=9)), trace)
    checked_program(gpu, graph, [net.feed(batch=3, length=1), net.feed(batch=1, length=20)], shapes)


def test_a_trimmed_layer_takes_the_tactic_for_the_rows_that_are_left(gpu):
    net, backend = Net(), CudaBackend(Segments(1), gpu, "fp32", 4)
    graph = head_on_one_token(net, 8, 200, 0)
    network = Lowerer(graph, backend.byte_dtype).lower(shapes_of(net.feed()))
    tuned = {layer.name: backend.tactics(layer)[-1] for layer in network.layers}
    whole = {layer.name: layer.shape for layer in network.layers}
    planned = backend.plan(network, tuned)[1]
    trimmed = [each for each in planned if whole.get(each.placed.layer.name, ()) not in ((), each.placed.layer.shape)]

    assert [each.placed.layer.core.kind for each in trimmed] == ["matmul", "attention", "matmul", "normalization"]
    assert all(each.tactic == backend.tactics(each.placed.layer)[0] for each in trimmed)


@pytest.mark.parametrize("width", [96, 160, 192])
def test_narrow_rows_leave_no_lane_idle(gpu, width):
    net = Net()
    graph, feed = net.graph(norm(net, net.input("x", [11, width]), width)), net.feed()
    ((_, expected),) = runs_of(graph, feed, ReferenceBackend)
    runs = list(runs_of(graph, feed, partial(CudaBackend, gpu=gpu, precision="fp32", processes=4)))
    for _, outputs in runs:
        assert_agrees(*outputs.values(), *expected.values(), 1e-5)
    (by_rule,), _ = runs[0]
    assert width % int(by_rule.partition("x")[2].partition("_")[0]) == 0
