import pytest

torch = pytest.importorskip("torch")
nn, assert_close = torch.nn, torch.testing.assert_close
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")]


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.norm = nn.Linear(64, 192), nn.LayerNorm(64)

    def forward(self, x, mask):
        heads = self.project(self.norm(x)).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4).unbind()
        mask = None if mask is None else mask[:, None, None]
        mixed = nn.functional.scaled_dot_product_attention(*heads, mask, is_causal=mask is None)
        return mixed.transpose(1, 2).flatten(2) + x


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 1e-2)])
def test_one_engine_serves_every_size_and_follows_the_weights(compiled, engines, precision, tolerance):
    module = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)).cuda().eval()
    run = compiled(module, precision=precision, no_fallback=True)
    for batch in 2, 5, 4:
        x = torch.randn(batch, 3, 12, 12, device="cuda").contiguous(memory_format=torch.channels_last)
        torch._dynamo.mark_dynamic(x, 0)
        assert_close(run(x), module(x), atol=tolerance, rtol=0, check_stride=True)
    assert [engine.device for engine in engines] == ["cuda:0"]
    module[0].weight.data.mul_(-1)
    assert_close(run(x), module(x), atol=tolerance, rtol=0)


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 1e-2)])
def test_each_kind_of_attention(compiled, engines, dtype, tolerance, is_masked):
    module = Attending().to("cuda", dtype)
    run = compiled(module, dynamic=True, no_fallback=True)
    for batch, length in (3, 9), (5, 21):
        x = torch.randn(batch, length, 64, device="cuda", dtype=dtype)
        mask = (torch.arange(length, device="cuda") < 5).repeat(batch, 1) if is_masked else None
        assert_close(run(x, mask), module(x, mask), atol=tolerance, rtol=0)
    assert len(engines) == 1


def test_a_call_is_queued_on_the_callers_stream(compiled):
    module, x = nn.Linear(64, 64).cuda(), torch.zeros(8, 64, device="cuda")
    run, stream = compiled(module, no_fallback=True, weight_check="versions"), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda.synchronize()
        for _ in range(4):
            run(x.add_(1))  # CUDA waits for the GPU when it first loads a kernel, such as this sum's.
        torch.cuda._sleep(1_000_000_000)
        result = run(x.add_(1))
        assert not stream.query()
    torch.cuda.synchronize()
    assert_close(result, module(x), atol=1e-4, rtol=0)


def test_python_numbers_join_a_graph_on_the_gpu(compiled):
    def function(x, offset, factor):
        return (x + offset) * factor, len(x) + 1

    run = compiled(function, dynamic=True, no_fallback=True)
    for length, offset, factor in (4, 5, 0.5), (6, 7, 2.5):
        x = torch.randn(length, device="cuda")
        assert_close(run(x, offset, factor), function(x, offset, factor))
