"""Matrix products, attention, convolutions and pools. Their operands stay in 16 bits if they are given so."""

from collections.abc import Sequence

from halfstep.frontend.aten.elementwise import scaled
from halfstep.frontend.aten.translation import Translation, translates
from halfstep.frontend.aten.values import Number, Size, Tensor, UntranslatableError, fixed

Sides = Sequence[Size]


@translates("mm.default", "bmm.default")
def _product(t: Translation, a: Tensor, b: Tensor) -> str:
    return t.add("MatMul", a.name, b.name)


@translates("addmm.default")
def _product_plus(t: Translation, addend: Tensor, a: Tensor, b: Tensor, beta: Number, alpha: Number) -> str:
    if beta == 1 and alpha == 1 and addend.shape == b.shape[1:]:
        return t.add("Gemm", a.name, b.name, addend.name)
    product = scaled(t, _product(t, a, b), alpha)
    return product if beta == 0 else t.add("Add", product, scaled(t, addend.name, beta))


def _attention(
    t: Translation, operands: Sequence[Tensor], mask: Tensor | None, dropout: float, causal: bool, scale: Number | None
) -> str:
    if dropout:
        raise UntranslatableError("attention with dropout, as in training. Call `eval()` on the module")
    names, factor = [each.name for each in operands], {}
    if isinstance(scale, int | float) and scale > 0:
        factor = {"scale": float(scale)}
    elif scale is not None:
        names[0], factor = scaled(t, names[0], scale), {"scale": 1.0}
    if mask:
        names.append(t.expand(t.read(mask), [*mask.shape[:-1], operands[1].shape[-2]]))
    return t.add("Attention", *names, is_causal=int(causal), **factor)


@translates("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention.default")
def _flash_attention(
    t: Translation,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    causal: bool,
    *_: object,
    attn_mask: Tensor | None = None,
    scale: Number | None,
) -> str:
    return _attention(t, (query, key, value), attn_mask, dropout, causal, scale)


@translates("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def _biased_attention(
    t: Translation,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    _: bool,
    dropout: float,
    causal: bool,
    *__: object,
    scale: Number | None,
) -> str:
    return _attention(t, (query, key, value), bias, dropout, causal, scale)


def _for_each_axis(sides: Sides, count: int) -> tuple[int, ...]:
    return tuple(map(fixed, sides)) * (count // len(sides))


@translates("convolution")
def _convolution(
    t: Translation,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Sides,
    padding: Sides,
    dilations: Sides,
    is_transposed: bool,
    extra: Sides,
    groups: int,
) -> str:
    count = x.rank - 2
    return t.add(
        "ConvTranspose" if is_transposed else "Conv",
        *(t.read(each) for each in (x, weight, bias) if each),
        strides=_for_each_axis(strides, count),
        pads=_for_each_axis(padding, count) * 2,
        dilations=_for_each_axis(dilations, count),
        group=fixed(groups),
        **({"output_padding": _for_each_axis(extra, count)} if is_transposed else {}),
    )


def _pool(
    t: Translation, op: str, x: Tensor, count: int, window: Sequence[Sides], **options: int | tuple[int, ...]
) -> str:
    """`window` is the kernel's shape, the strides, which may be empty, and the padding."""
    kernel, strides, padding = (_for_each_axis(each or window[0], count) for each in window)
    is_batch = x.rank == count + 2
    batch = t.read(x) if is_batch else t.reshape(t.read(x), [1, *x.shape])
    pooled = t.add(op, batch, kernel_shape=kernel, strides=strides, pads=padding * 2, **options)
    return pooled if is_batch else t.reshape(pooled, t.shape)


def _register_pools(count: int) -> None:
    @translates(f"max_pool{count}d_with_indices", widens=True)
    def maximum(
        t: Translation, x: Tensor, kernel: Sides, strides: Sides, padding: Sides, dilations: Sides, ceil: bool
    ) -> str:
        window, spacing = (kernel, strides, padding), _for_each_axis(dilations, count)
        return _pool(t, "MaxPool", x, count, window, dilations=spacing, ceil_mode=int(ceil))

    @translates(f"adaptive_max_pool{count}d", widens=True)
    def adaptive_maximum(t: Translation, x: Tensor, sides: Sides) -> str:
        if all(side == 1 for side in sides):
            return t.add("ReduceMax", t.read(x), t.integers(range(-count, 0)))
        steps = [divmod(fixed(size), fixed(side) or 1) for size, side in zip(x.shape[-count:], sides, strict=True)]
        if any(rest for _, rest in steps) or 0 in sides:
            raise UntranslatableError("an adaptive pool whose windows overlap")
        return _pool(t, "MaxPool", x, count, ([step for step, _ in steps], (), [0]))

    @translates(f"avg_pool{count}d", widens=True)
    def average(
        t: Translation, x: Tensor, kernel: Sides, strides: Sides, padding: Sides, ceil: bool, *counting: int | None
    ) -> str:
        counts_padding, divisor = counting
        if divisor is not None or not x.dtype.is_floating_point:
            raise UntranslatableError("an average pool of integers, or with a divisor of its own")
        window, options = (kernel, strides, padding), {"count_include_pad": int(bool(counts_padding))}
        return _pool(t, "AveragePool", x, count, window, ceil_mode=int(ceil), **options)


_register_pools(2)
_register_pools(3)
