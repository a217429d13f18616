"""`torch.compile` with the backend gives PyTorch's results, and says so whenever PyTorch computes them."""

import copy
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")
nn, assert_close = torch.nn, torch.testing.assert_close


def small_cnn():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
    return nn.Sequential(*layers).eval()


def test_the_entry_point_imports_nothing_heavy(entry_point):
    code = f"import sys, {entry_point.module}; sys.exit(bool({{'torch', 'numpy', 'onnx'}} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_one_cpu_engine_serves_every_size_on_pytorchs_threads(compiled, engines):
    torch.set_num_threads(1)
    module = small_cnn()
    run = compiled(module, dynamic=True, no_fallback=True)
    for shape in (2, 3, 8, 9), (5, 3, 6, 12), (3, 3, 7, 7):
        x = torch.randn(shape).contiguous(memory_format=torch.channels_last)
        assert_close(run(x), module(x))
    assert [(engine.device, engine.threads) for engine in engines] == [("cpu", 1)]
    assert [spec.shape[-1] for spec in engines[0].inputs] == [3]


def test_a_second_size_brings_one_more_engine(compiled, engines):
    def function(x):
        return x[: len(x) // 2].sum(0) / len(x), len(x) * 3 - 1

    run = compiled(function)
    for length in 4, 7, 10, 0, 5:
        assert_close(run(x := torch.randn(length, 3)), function(x), equal_nan=True)
    assert len(engines) == 2


def test_marked_sizes_and_python_numbers_stay_free(compiled, engines):
    def function(x, offset, factor):
        return (x + torch.arange(offset, offset + len(x)) + offset // 2) * (factor - 1)

    run = compiled(function, dynamic=True)
    for length, offset, factor in (4, 5, 0.5), (6, -7, 1 - 1e-10), (3, 9, 3.0):
        torch._dynamo.mark_dynamic(x := torch.randn(length), 0)
        assert_close(run(x, offset, factor), function(x, offset, factor), atol=0, rtol=1e-5)
    assert len(engines) == 1 or torch.__version__ < "2.13"  # PyTorch 2.11 makes a graph for each of these floats.


def test_each_side_of_a_graph_break_has_an_engine(compiled, engines):
    def function(x):
        y = x.exp()
        return y + 1 if y.sum() > 0 else y - 1

    assert_close(compiled(function)(x := torch.randn(5)), function(x))
    assert len(engines) == 2


def test_mutations_reach_inputs_and_buffers(compiled, engines):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.zeros(3))

        def forward(self, x):
            x[1:].mul_(2)
            self.total += x
            return self.total + 1

    eager, module, (a, b) = Counter(), Counter(), torch.ones(2, 3)
    run = compiled(module)
    for _ in range(3):
        assert_close((run(a), a, module.total), (eager(b), b, eager.total))
    assert len(engines) == 1


def test_results_keep_their_strides_and_share_memory_as_in_pytorch(compiled):
    def function(x):
        y = x * 2
        return x[1], y, y.t()[1:], (x + 1).t(), x.sum()

    x = torch.randn(9, 12)[1::2, ::3].t()
    results, expected = compiled(function)(x), function(x)
    assert_close(results, expected, check_stride=True)
    assert results[0].data_ptr() == x[1].data_ptr()
    assert results[2].data_ptr() == results[1].t()[1:].data_ptr()
    assert x.untyped_storage().resizable()


def test_types_other_than_float32(compiled):
    def function(flags, count, half, brain):
        return ~flags, count * 2 + flags, half * 1e-5 * 1e5, brain + count

    inputs = torch.tensor([True, False]), torch.tensor(3), torch.full([2], 500.0).half(), torch.randn(2).bfloat16()
    assert_close(compiled(function, no_fallback=True)(*inputs), function(*inputs))


def test_autocast_is_followed(compiled, engines):
    module, x = nn.Linear(8, 8), torch.randn(2, 8)
    with torch.autocast("cpu"):
        assert_close(compiled(module, no_fallback=True)(x), module(x))
    assert engines[0].outputs[0].dtype.name == "bfloat16"


def test_changed_weights_are_followed(compiled, engines):
    module, x = nn.Linear(4, 3), torch.randn(2, 4)
    run = compiled(module, no_fallback=True)
    edits = (
        lambda: module.load_state_dict(nn.Linear(4, 3).state_dict()),
        lambda: module.weight.data[1, 2].add_(1),
        lambda: setattr(module.bias, "data", torch.randn(3)),
        lambda: setattr(module, "weight", nn.Parameter(torch.randn(3, 4))),
        lambda: module.half().float(),
    )
    run(x)
    for edit in edits:
        edit()
        for _ in range(2):
            assert_close(run(x), module(x))
    assert len(engines) == 1 + len(edits)
    assert {len(engine.inputs) for engine in engines} == {1}


def test_an_embedding_table_is_read_where_it_lies(compiled, engines):
    module, ids = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 3)), torch.tensor([[1, 8, 3]])
    run = compiled(module, no_fallback=True)
    run(ids)
    module[0].weight.data[3] = 5
    assert_close(run(ids), module(ids))
    assert len(engines) == 1


def test_modules_that_share_a_graph_each_keep_an_engine(compiled, engines):
    with torch.inference_mode():
        modules, x = [nn.Linear(4, 3), nn.Linear(4, 3)], torch.randn(2, 4)
        run = compiled(lambda module, x: module(x))
        for module in modules * 2:
            assert_close(run(module, x), module(x))
        assert len(engines) == 2
        modules[0].weight.mul_(2)
        assert_close(run(modules[0], x), modules[0](x))


def test_weights_that_keep_changing_wait_for_an_engine(compiled, engines):
    module, x = nn.Linear(4, 3), torch.randn(2, 4)
    run = compiled(module)
    with pytest.warns(UserWarning, match="weights keep changing"):
        for _ in range(8):
            module.bias += 1
            assert_close(run(x), module(x))
    assert len(engines) == 5
    for _ in range(100):
        run(x)
    assert len(engines) == 6


def test_gradients_come_from_pytorch_with_one_warning(compiled, engines):
    module, x = nn.Linear(4, 3), torch.randn(2, 4)
    run = compiled(module)
    with torch.enable_grad(), pytest.warns(UserWarning, match=r"torch\.no_grad") as caught:
        run(x).sum().backward()
        run(torch.randn(5, 4))
    assert_close(module.weight.grad, x.sum(0).expand(3, 4))
    assert len([each for each in caught if "Halfstep" in str(each.message)]) == 1
    assert engines == []


@pytest.mark.parametrize(
    ("make", "told"),
    [
        (lambda: nn.Dropout(), r"call `eval\(\)`"),
        (lambda: nn.BatchNorm1d(4), r"call `eval\(\)`"),
        (lambda: lambda x: x + torch.rand(4), "random numbers"),
        (lambda: lambda x: x.cummax(0).values, "aten.cummax"),
        (lambda: lambda x: torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x - 1, [x]), "operator cond"),
        (lambda: lambda x: x.double() + 1, "float64"),
    ],
)
def test_what_no_engine_can_do_is_left_to_pytorch(compiled, engines, make, told):
    function, x = make(), torch.randn(6, 4)
    with torch.random.fork_rng(devices=[]):
        expected = copy.deepcopy(function)(x)
    with pytest.warns(UserWarning, match=told):
        assert torch.equal(compiled(function)(x), expected)
    assert engines == []


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"precison": "fp16"}, "no option 'precison'. It has: precision"),
        ({"precision": "int2"}, "precision cannot be 'int2'"),
        ({"precision": "int8"}, "Add the option calib_calls"),
        ({"calib_calls": 4}, "FP32 calibrates nothing"),
        ({"no_fallback": True}, "no_fallback is set.*aten.cummax"),
    ],
)
def test_errors_name_their_cause(compiled, options, told):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=told):
        compiled(lambda x: x.cummax(0), **options)(torch.ones(3))


def test_inductors_modes_are_taken(compiled, entry_point):
    run = torch.compile(lambda x: x + 1, backend=entry_point.load(), mode="max-autotune")
    assert run(torch.ones(1)).item() == 2
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="mode cannot be 'fast'"):
        torch.compile(lambda x: x + 2, backend=entry_point.load(), mode="fast")(torch.ones(1))


def test_int8_is_calibrated_on_the_first_calls(compiled, engines):
    module = small_cnn()
    run = compiled(module, precision="int8", calib_calls=3)
    for x in torch.randn(3, 4, 3, 8, 8):
        assert_close(run(x), module(x))
    assert engines == []
    assert 1e-5 < (run(x) - module(x)).norm() / module(x).norm() < 0.03
    assert engines[0].precision == "int8"


def test_a_call_that_overflows_fp16_is_left_to_pytorch(compiled, engines):
    module, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)), torch.randn(2, 4)
    run = compiled(module, precision="fp16")
    assert_close(run(x), module(x), atol=3e-3, rtol=0)
    with pytest.warns(UserWarning, match="FP16"):
        assert_close(run(x * 1e6), module(x * 1e6))
    assert engines[0].precision == "fp16"


def test_a_bad_index_raises_pytorchs_error(compiled):
    run = compiled(nn.Embedding(5, 2))
    run(torch.tensor([0, 4]))
    for index in -1, 5:
        with pytest.raises(IndexError):
            run(torch.tensor([0, index]))


def test_an_engine_that_is_wrong_at_its_second_size_is_dropped(compiled, monkeypatch):
    from halfstep.frontend.aten.translation import TRANSLATORS, Translator

    monkeypatch.setitem(TRANSLATORS, "div.Tensor", Translator(lambda t, a, _: t.add("Div", a.name, t.read(4)), True))
    run = compiled(lambda x: x / len(x), dynamic=True)
    assert_close(run(torch.ones(4)), torch.full([4], 1 / 4))
    with pytest.warns(UserWarning, match="differs from PyTorch"):
        for length in 5, 6:
            assert_close(run(torch.ones(length)), torch.full([length], 1 / length))
