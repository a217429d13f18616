"""Each translated operator gives PyTorch's results, at the sizes that were traced and at others."""

import math

import pytest

import halfstep
from halfstep.ir.onnx.proto import to_proto

torch = pytest.importorskip("torch")

from torch._subclasses.functional_tensor import dispatch_functionalize  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from halfstep.dynamo.boundary import Boundary  # noqa: E402
from halfstep.frontend.aten.decompositions import decompositions  # noqa: E402

F, aten = torch.nn.functional, torch.ops.aten


def check(function, *calls, expected=None, mode="fake", atol=1e-5, device="reference"):
    """Traces the first call."""
    module = make_fx(dispatch_functionalize(function), decompositions(), mode)(*calls[0])
    module.graph.eliminate_dead_code()
    boundary = Boundary(module, set())
    engine = halfstep.load(to_proto(boundary.graph), device=device, threads=1)
    for arguments in calls:
        found = boundary.results(engine.run(boundary.feed(arguments)), arguments)
        torch.testing.assert_close(found, (expected or function)(*arguments), atol=atol, rtol=1e-4, equal_nan=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_arithmetic_at_its_edges():
    def function(x, y, n):
        divisions = x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), n // -2, n % -2, n / 2, n**3
        small = x.log1p(), x.expm1(), x.log2(), x.sign(), x.round(), x.clamp(y, max=y + 1), x.clamp(2, 1)
        logic = n > 0.5, (n > 0) + (n < 2), (n > 0) ^ (x != y), n.to(torch.uint8) * 100, x.isnan() | x.isinf()
        return [*divisions, *small, *logic, x.add(n, alpha=2)]

    x, y = torch.tensor([1, -7.5, 1e-9, 2.5, math.nan]), torch.tensor([0.1, 2, -3, 0, 1])
    check(function, (x, y, torch.tensor([3, -3, 0, 1, 7])), atol=0)


def test_floor_division_at_the_ends_of_each_type():
    x, y = torch.tensor([2, -2, 2, 0.0]), torch.tensor([-math.inf, math.inf, math.inf, -math.inf])
    a, b = torch.tensor([-(2**63), 2**63 - 1, -7, 6]), torch.tensor([3, -3, -2, -2])
    check(lambda x, y, a, b: [x // y, x % y, a // b, a % b], (x, y, a, b), atol=0)


def test_operands_wrap_around_to_the_type_of_the_result():
    def function(x, n):
        return [x % n, x // n, x.maximum(n), x % -3, x // 300, x.clamp(max=100), (x / 512).sum(dtype=torch.bool)]

    check(function, (torch.tensor([0, 100, 255], dtype=torch.uint8), torch.tensor(-3)))


@pytest.mark.parametrize(("mode", "lengths"), [("symbolic", [11, 8, 3]), ("fake", [3])])
def test_reductions_of_no_elements(mode, lengths):
    def function(x):
        part = x[: x.shape[0] // 4]
        return [(part > 0).any(0), (part > 0).all(0), (part > 0).any(), part.mean(0), part.mean(), part.prod(0)]

    check(function, *((torch.randn(length, 5),) for length in lengths), mode=mode, device="cpu")


def test_an_input_that_is_negated_lazily():
    check(lambda x: [x + 1], (torch.randn(3),), (torch.randn(3, dtype=torch.complex64).conj().imag,))


def test_inverse_hyperbolics_and_decimal_places():
    def function(x):
        return [x.asinh(), x.acosh(), x.atanh(), *(x.round(decimals=places) for places in (2, 0, -1))]

    check(function, (torch.tensor([-0.125, 0.456, 1, 2.5, -25, 137.891]),))


def test_activations():
    kinds = F.gelu, F.silu, F.mish, F.elu, F.relu6, F.hardswish, F.hardsigmoid, F.leaky_relu, F.softplus, F.glu
    check(lambda x: [kind(x) for kind in kinds], (4 * torch.randn(3, 8),))


def test_reductions_and_norms():
    def function(x):
        totals = x.sum(), x.mean((0, 2)), x.var(1), x.cumsum(1), (x > 0).sum(1), (x > 1).any(2), (x > -1).all()
        orders = *x.max(1), x.argmin(), *x.topk(2), *x.sort(1), x.log_softmax(1), x.norm(dim=0)
        return [*totals, *orders, F.layer_norm(x, [5]), F.group_norm(x, 2), F.instance_norm(x), F.rms_norm(x, [5])]

    check(function, (torch.randn(3, 4, 5),))


def test_indexing():
    def function(x, i):
        written = x.clone()
        written[:, i, 1:3], written[0, ::2], written[-1, 1] = 1, 2, x[0, 0]
        written[x > 1] = 3
        picked = x[i, :, i], x[:, i, i], x[:, i[:, None], i], x.index_select(2, i), x.gather(1, i.expand(1, 1, 2))
        moved = x.flip(1), x.roll(2, 2), x.unfold(1, 2, 2), x.repeat(2, 1, 1, 2), F.pad(x, (1, -1, 0, 2), value=5)
        return [written, *picked, *moved, x.index_add(0, i, x[1:]), x.scatter(2, i.expand(2, 1, 2), x)]

    check(function, (torch.randn(3, 4, 5), torch.tensor([2, 0])))


def test_windows():
    def function(x, w):
        pools = F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.avg_pool2d(x[0], 2), F.adaptive_max_pool2d(x, (3, 1))
        resized = (F.interpolate(x, scale_factor=1.7, mode=mode) for mode in ("nearest", "bilinear"))
        convolved = F.conv2d(x, w, None, 2, (1, 0)), F.conv_transpose2d(x, w, None, 2, 1, 1)
        return [*pools, *resized, *convolved, F.grid_sample(x, w[:1, 0, :, :2, None].mT.tanh(), align_corners=True)]

    check(function, (torch.randn(1, 2, 6, 7), torch.randn(2, 2, 3, 3)))


def test_sizes_stay_symbolic():
    def function(x):
        rows, columns = x.shape
        halves = torch.cat([x[:, columns // 2 :], x[:, : columns // 2]], 1)
        grown = F.interpolate(x[None], size=2 * columns + 1, mode="linear")
        return [halves.reshape(-1), grown, x.tril() / torch.sym_sqrt(columns), x + (rows - columns) // 2]

    check(function, (torch.randn(3, 8),), (torch.randn(12, 5),), mode="symbolic")


ATTENTIONS = {
    "cpu": lambda q, k, v, bias: aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias, scale=0.3),
    "efficient": lambda q, k, v, bias: aten._scaled_dot_product_efficient_attention(q, k, v, bias, False, scale=0.3),
    "cudnn": lambda q, k, v, bias: aten._scaled_dot_product_cudnn_attention(q, k, v, bias, False, scale=0.3),
    "flash": lambda q, k, v, _: aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True, scale=0.3),
}


@pytest.mark.parametrize("kind", ATTENTIONS)
def test_each_devices_attention(kind):
    """Those of a GPU can be traced without one."""

    def expected(q, k, v, bias):
        options = {"is_causal": True} if kind == "flash" else {"attn_mask": bias}
        return [F.scaled_dot_product_attention(q, k, v, scale=0.3, **options)]

    bias = torch.randn(2, 2, 5, 5)
    bias[0, :, 1] = -math.inf
    arguments = *(torch.randn(2, 2, 5, 8) for _ in range(3)), bias
    check(lambda *each: [ATTENTIONS[kind](*each)[0]], arguments, expected=expected)


@pytest.mark.parametrize("norms_first", [False, True])
def test_the_fast_path_of_an_encoder_layer(norms_first):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16)
    parts = layer.self_attn, layer.norm1, layer.norm2, layer.linear1, layer.linear2
    weights = [torch.randn_like(each) / 2 for part in parts for each in part.parameters()]

    def function(x, padding, *weights):
        settings = norms_first, norms_first, 1e-5
        encoded = aten._transformer_encoder_layer_fwd(x, 8, 2, *weights[:4], *settings, *weights[4:], padding, 1)
        return [encoded, *aten._native_multi_head_attention(x, x, x, 8, 2, *weights[:4])]

    check(function, (torch.randn(2, 5, 8), torch.arange(5) > torch.tensor([[4], [2]]), *weights))
