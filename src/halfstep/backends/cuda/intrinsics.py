# mypy: ignore-errors
"""Triton functions that the generated kernels call as `hs`. Only the compiler's process imports this."""

import triton
import triton.language as tl
from triton.language.extra import cuda, libdevice

_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_MOST_HELD = tl.constexpr(64)  # Values, in each thread.


@triton.jit
def follow_previous_kernel():
    """A kernel is started before the previous one ends. This waits for that one's results, and lets the next start."""
    cuda.gdc_wait()
    cuda.gdc_launch_dependents()


@triton.jit
def prefetch(start, nbytes, THREADS: tl.constexpr):
    """The programs share out the bytes, and ask for them to be brought into L2. Nothing waits for that."""
    for first in range(tl.program_id(0) * THREADS * 64, nbytes, tl.num_programs(0) * THREADS * 64):
        addresses = start.to(tl.int64) + tl.minimum(first + tl.arange(0, THREADS) * 64, nbytes - 1)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [addresses], tl.int32, is_pure=False, pack=1)


@triton.jit
def overlapped_int8_dot(a, b, total):
    """Triton lets a Hopper dot run on behind the next step only if its sums are FP32.

    FP8's instruction has the same shapes and layouts as INT8's, so the bytes are passed off as FP8 and the integer
    sums as FP32, and `worker.py` puts the integer instruction in its place.
    """
    return tl.dot(a, b, total)


@triton.jit
def halves(x):
    """The left and the right half of a block's columns."""
    return tl.split(tl.permute(tl.reshape(x, [x.shape[0], 2, x.shape[1] // 2]), [0, 2, 1]))


@triton.jit
def side_by_side(left, right):
    return tl.reshape(tl.permute(tl.join(left, right), [0, 2, 1]), [left.shape[0], 2 * left.shape[1]])


@triton.jit
def in_memory_order(x, RUN: tl.constexpr, WARPS: tl.constexpr):
    """See `kernels/register_order.py`. On Hopper this only renames registers."""
    parts = tl.reshape(x, [x.shape[0] // (16 * WARPS), WARPS, 2, 8, RUN // 2, 4, 2])
    return tl.reshape(tl.permute(parts, [0, 2, 1, 3, 5, 4, 6]), x.shape)


@triton.jit
def in_operand_order(x, RUN: tl.constexpr, WARPS: tl.constexpr, WORD: tl.constexpr):
    parts = tl.reshape(x, [x.shape[0] // (16 * WARPS), 2, WARPS, 8, 4, RUN // WORD, WORD])
    return tl.reshape(tl.permute(parts, [0, 2, 1, 3, 5, 4, 6]), x.shape)


@triton.jit
def has_non_finite(x):
    """Zero times any other value is zero."""
    return tl.sum(tl.sum(x * 0.0, 1), 0) != 0


@triton.jit
def sort_key(x):
    """Integers in the order of the floats, with NaN as the largest and the two zeros equal."""
    bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
    return tl.where(x == x, bits ^ ((bits >> 31) & 0x7FFFFFFF), 0x7FFFFFFF)


@triton.jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def row_sum(x):
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def row_max(x):
    return tl.reduce(x, 1, maximum, keep_dims=True)


@triton.jit
def row_min(x):
    return tl.reduce(x, 1, minimum, keep_dims=True)


@triton.jit
def _times(a, b):
    return a * b


@triton.jit
def row_prod(x):
    return tl.reduce(x, 1, _times, keep_dims=True)


@triton.jit
def raise_to(addresses, values, mask):
    """An atomic maximum, which only a later kernel may read."""
    tl.atomic_max(addresses, values, mask=mask, sem="relaxed")


@triton.jit
def fmod(x, y):
    """Exact, which Triton's % on floats is not."""
    x, y = tl.broadcast(x, y)
    return libdevice.fmod(x, y)


@triton.jit
def rint(x):
    return libdevice.rint(x)


@triton.jit
def tanh(x):
    return libdevice.tanh(x)


@triton.jit
def power(x, y):
    x, y = tl.broadcast(x, y)
    return libdevice.pow(x, y)


@triton.jit
def rough_exp2(x):
    """One instruction, which gives 0 for results below 1e-38."""
    return _instruction("ex2.approx.ftz.f32", x)


@triton.jit
def rough_erf(x):
    """Within 7e-7, in a third of the instructions: a minimax fit of log2(erfc)."""
    a = tl.abs(x)
    p = tl.fma(a, -0.002944158622995019, 0.029590044170618057)
    p = tl.fma(p, a, -0.1486656367778778)
    p = tl.fma(p, a, -0.9185093641281128)
    p = tl.fma(p, a, -1.6278890371322632)
    size = 1.0 - rough_exp2(p * a)
    return tl.where(x < 0, -size, size)


@triton.jit
def rough_gelu(x):
    """max(x, 0) - |x| * Phi(-|x|), by the same fit. The limit keeps an infinity from meeting a zero."""
    a = tl.minimum(tl.abs(x), 16.0)
    p = tl.fma(a, -0.000520458632, 0.00739751104)
    p = tl.fma(p, a, -0.0525612399)
    p = tl.fma(p, a, -0.459254682)
    p = tl.fma(p, a, -1.15109138)
    return tl.fma(a * -1.0, rough_exp2(tl.fma(p, a, -1.0)), maximum(x, 0.0))


@triton.jit
def _instruction(TEXT: tl.constexpr, x):
    return tl.inline_asm_elementwise(TEXT + " $0, $1;", "=r,r", [x], dtype=tl.float32, is_pure=True, pack=1)


@triton.jit
def rough_reciprocal(x):
    """Within one unit in the last place, but 0 for results below 1e-38."""
    return _instruction("rcp.approx.ftz.f32", x)


@triton.jit
def rough_tanh(x):
    return _instruction("tanh.approx.f32", x)


@triton.jit
def within_unit(x):
    """Clamped to 0 and 1, which is free as a part of the instruction before. The result is wrong for NaN."""
    return _instruction("cvt.sat.f32.f32", x)


@triton.jit
def sigmoid(x):
    return rough_reciprocal(1.0 + rough_exp2(x * -1.4426950408889634))


@triton.jit
def rough_silu(x):
    """With one of the slow instructions for special functions, where a sigmoid has two."""
    half = x * 0.5
    return tl.fma(half, rough_tanh(half), half)


@triton.jit
def in_steps(x, scale):
    """x / scale, correctly rounded, within 512 of zero. NaN gives 512.

    The product with a correctly rounded reciprocal is corrected by its exact remainder. The first correction brings
    it within one last bit, and the second then rounds it correctly (Markstein).
    """
    reciprocal = tl.div_rn(1.0, scale)
    x = tl.maximum(tl.minimum(x, scale * 512.0), scale * -512.0)
    estimate = x * reciprocal
    estimate = tl.fma(tl.fma(estimate, scale * -1.0, x), reciprocal, estimate)
    return tl.fma(tl.fma(estimate, scale * -1.0, x), reciprocal, estimate)


@triton.jit
def rounded_plus(x, zero):
    """rint(x) + zero, for any x that does not saturate a byte. Adding 1.5 * 2**23 rounds, with ties to even."""
    return (x + 12582912.0) - (12582912.0 - zero)


@triton.jit
def quantize(x, zero, LOWEST: tl.constexpr):
    """Adding 1.5 * 2**23 rounds to a whole number, ties to even, and leaves it in the low bits.

    The shift keeps the integer addition from folding away. Told to store a byte of a float's register in shared
    memory, ptxas 12.8 converts the float instead.
    """
    clamped = tl.maximum(tl.minimum(x, (LOWEST + 255) - zero), LOWEST - zero)
    shift = tl.where(zero == 2, 4.0, 2.0)
    return (clamped + (12582912.0 + shift)).to(tl.int32, bitcast=True) + (zero - shift).to(tl.int32)


@triton.jit
def saturate(x, ZERO: tl.constexpr):
    """Quantises to int8 with a zero point of 0 or -128, two lanes to an instruction. The result is wrong for NaN."""
    PACK: tl.constexpr = "cvt.pack.sat.u8.s32.b32" if ZERO else "cvt.pack.sat.s8.s32.b32"
    FLIP: tl.constexpr = "0x80808080" if ZERO else "0"
    if x.numel < 4 * cuda.num_threads():
        return quantize(x, tl.full((), ZERO, tl.float32), -128).to(tl.int8)
    else:
        return tl.inline_asm_elementwise(
            "{ .reg .b32 a, b, c, d; cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; cvt.rni.s32.f32 c, $3; "
            "cvt.rni.s32.f32 d, $4; " + PACK + " c, d, c, 0; " + PACK + " a, b, a, c; xor.b32 $0, a, " + FLIP + "; }",
            "=r,r,r,r,r",
            [x],
            dtype=tl.int8,
            is_pure=True,
            pack=4,
        )


@triton.jit
def byte_to_float(x, SHIFT: tl.constexpr):
    """x + SHIFT, through the low bits of 1.5 * 2**23. The instruction for it runs at an eighth of the rate."""
    if _IS_INTERPRETED or x.dtype != tl.int8 or x.numel < 4 * cuda.num_threads():
        return (x.to(tl.int32) + (0x4B400000 + SHIFT)).to(tl.float32, bitcast=True) - 12582912.0
    else:
        raised = tl.inline_asm_elementwise(
            "{ .reg .b32 u; xor.b32 u, $4, 0x80808080; prmt.b32 $0, u, 0x4B400000, 0x7640; "
            "prmt.b32 $1, u, 0x4B400000, 0x7641; prmt.b32 $2, u, 0x4B400000, 0x7642; "
            "prmt.b32 $3, u, 0x4B400000, 0x7643; }",
            "=r,=r,=r,=r,r",
            [x],
            dtype=tl.float32,
            is_pure=True,
            pack=4,
        )
        return raised - (12583040.0 - SHIFT)


@triton.jit
def stacked_bytes(a, b, c, d):
    """In each lane, a word of that lane's four bytes, with the first lowest. Each thread must have four lanes."""
    return tl.inline_asm_elementwise(
        "{ .reg .b32 p, q, r, s; prmt.b32 p, $4, $5, 0x5140; prmt.b32 q, $6, $7, 0x5140; "
        "prmt.b32 r, $4, $5, 0x7362; prmt.b32 s, $6, $7, 0x7362; prmt.b32 $0, p, q, 0x5410; "
        "prmt.b32 $1, p, q, 0x7632; prmt.b32 $2, r, s, 0x5410; prmt.b32 $3, r, s, 0x7632; }",
        "=r,=r,=r,=r,r,r,r,r",
        [a, b, c, d],
        dtype=tl.int32,
        is_pure=True,
        pack=4,
    )


@triton.jit
def dot_bytes(a, b, total):
    """The total, plus the products of the four signed bytes of two words."""
    return tl.inline_asm_elementwise(
        "dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, total], dtype=tl.int32, is_pure=True, pack=1
    )


@triton.jit
def load_weights(addresses, mask, ONCE: tl.constexpr):
    if mask is None:
        return tl.load(addresses, eviction_policy="evict_first" if ONCE else "")
    else:
        return tl.load(addresses, mask, 0, eviction_policy="evict_first" if ONCE else "")


@triton.jit
def level_in(words, shift, BITS: tl.constexpr):
    return (words >> shift) & ((1 << BITS) - 1)


@triton.jit
def decoded_pair(words, zero_points, scales, SHIFT: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr):
    """(level - zero point) * scale, for the levels that lie so far into both halves of each word.

    A level becomes a float as the low bits of a power of two. In FP16 each instruction takes both.
    """
    if DTYPE.is_fp16() and scales.dtype.is_fp16() and not _IS_INTERPRETED:
        PLACE: tl.constexpr = SHIFT % 8
        POWER: tl.constexpr = 0x6400 - 0x400 * PLACE
        raised_zeros = ((zero_points.to(tl.int32) << PLACE) | POWER).to(tl.int16)
        low, high = tl.inline_asm_elementwise(
            _decoding_assembly(((1 << BITS) - 1) << PLACE, POWER),
            "=h,=h,r,h,h",
            [words >> (SHIFT - PLACE), raised_zeros, scales],
            dtype=(tl.float16, tl.float16),
            is_pure=True,
            pack=1,
        )
        return tl.join(low, high)
    else:
        raised_zeros = (zero_points.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
        low = (level_in(words, SHIFT, BITS) | 0x4B000000).to(tl.float32, bitcast=True) - raised_zeros
        high = (level_in(words, SHIFT + 16, BITS) | 0x4B000000).to(tl.float32, bitcast=True) - raised_zeros
        return tl.join(low * scales.to(tl.float32), high * scales.to(tl.float32)).to(DTYPE)


@triton.constexpr_function
def _decoding_assembly(mask, power):
    return (
        f"{{ .reg .b32 x, y; lop3.b32 x, $2, {mask * 0x10001}, {power * 0x10001}, 0xEA; mov.b32 y, {{$3, $3}}; "
        "sub.rn.f16x2 x, x, y; mov.b32 y, {$4, $4}; mul.rn.f16x2 x, x, y; mov.b32 {$0, $1}, x; }"
    )


@triton.jit
def joined_pairs(a, b, c, d):
    return tl.join(tl.join(a, c), tl.join(b, d))


@triton.jit
def _opaque(x):
    """A dot's operand, with what made it hidden from Triton's choice of layouts.

    Triton 3.6 would lay out weights for the words behind them, and so move every value. 3.9 would repeat a norm in
    each thread that needs a value of it.
    """
    if _IS_INTERPRETED or x.dtype == tl.float32:
        return x
    else:
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], dtype=x.dtype, is_pure=False, pack=2)


@triton.jit
def weights_by_column(decoded, STRIPS: tl.constexpr):
    """[columns, depth], with a strip in each warp. See `kernels/block_weights.py`. This only renames registers."""
    UNITS: tl.constexpr = decoded.shape[0] // (128 * STRIPS)
    parts = tl.permute(tl.reshape(decoded, [UNITS, STRIPS, 8, 4, 2, 2, 2, 4]), [1, 5, 2, 0, 4, 7, 3, 6])
    return _opaque(tl.reshape(parts, [16 * STRIPS, 64 * UNITS]))


@triton.jit
def weights_by_warp(decoded, WARPS: tl.constexpr):
    """One strip as [warps, columns, depth]. The warps take its units in turn."""
    TURNS: tl.constexpr = decoded.shape[0] // (128 * WARPS)
    parts = tl.permute(tl.reshape(decoded, [TURNS, WARPS, 8, 4, 2, 2, 2, 4]), [1, 5, 2, 0, 4, 7, 3, 6])
    return _opaque(tl.reshape(parts, [WARPS, 16, 64 * TURNS]))


@triton.jit
def rows_by_warp(x, WARPS: tl.constexpr):
    """[rows, depth] as [warps, depth, rows], to meet `weights_by_warp`."""
    TURNS: tl.constexpr = x.shape[1] // (64 * WARPS)
    parts = tl.permute(tl.reshape(_opaque(x), [x.shape[0], TURNS, WARPS, 64]), [2, 1, 3, 0])
    return tl.reshape(parts, [WARPS, 64 * TURNS, x.shape[0]])


@triton.jit
def add_by_warp(weights, x, total):
    """Each warp adds its products to its own sums. In FP32 there is one row, and no tensor core is used."""
    if weights.dtype == tl.float32:
        return total + tl.sum(weights * tl.permute(x, [0, 2, 1]), 2, keep_dims=True)
    else:
        return tl.dot(weights, x, total)


@triton.jit
def to_tf32(x):
    """Rounded to nearest. Tensor cores would truncate, which shrinks every sum."""
    rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return tl.where(x == x, rounded, x)


@triton.jit
def limit_within(x, limit, mask):
    """No limit outside the mask. A mask along an axis that `x` lacks says nothing about `x`."""
    widened, _ = tl.broadcast(x, mask)
    return tl.where(mask, limit, float("inf")) if widened.numel == x.numel else limit


@triton.jit
def watched_half(
    x, limit, word, ticket, BOTH_SIGNS: tl.constexpr, MOST_AT_ONCE: tl.constexpr, IS_PURE: tl.constexpr = True
):
    """`x` in FP16. If a finite value reaches its limit and the word is still 0, the word is set to the ticket."""
    PACK: tl.constexpr = 1 if _IS_INTERPRETED else _least(x.numel // cuda.num_threads(), MOST_AT_ONCE)
    if PACK > 1:
        return tl.inline_asm_elementwise(
            _watching_assembly(PACK, BOTH_SIGNS),
            _watching_constraints(PACK),
            [x, limit, word.to(tl.int64), ticket],
            dtype=tl.float16,
            is_pure=IS_PURE,
            pack=PACK,
        )
    else:
        size = tl.abs(x) if BOTH_SIGNS else x
        is_over, earlier = (size >= limit) & (size < float("inf")), tl.load(word)
        tl.store(word + is_over.to(tl.int32) * 0, tl.where(earlier == 0, ticket, earlier), mask=is_over)
        return x.to(tl.float16)


@triton.jit
def last_half(x, limit, word, ticket, BOTH_SIGNS: tl.constexpr, MOST_AT_ONCE: tl.constexpr):
    """A kernel's last `watched_half`. If registers can hold `x` until the end, `last_watch` does the watching there.

    A jump over the code for an overflow then becomes an exit, which spares a short kernel a wait for instructions.
    """
    if _IS_INTERPRETED or x.numel <= _MOST_HELD * cuda.num_threads():
        return x.to(tl.float16)
    else:
        return watched_half(x, limit, word, ticket, BOTH_SIGNS, MOST_AT_ONCE)


@triton.jit
def last_watch(x, limit, word, ticket, BOTH_SIGNS: tl.constexpr):
    if _IS_INTERPRETED or x.numel <= _MOST_HELD * cuda.num_threads():
        watched_half(x, limit, word, ticket, BOTH_SIGNS, _MOST_HELD, False)


@triton.constexpr_function
def _least(a, b):
    return min(a, b)


@triton.constexpr_function
def _watching_constraints(pack):
    return ",".join(["=r"] * (pack // 2) + ["r"] * 2 * pack + ["l"] * pack + ["r"] * pack)


@triton.constexpr_function
def _watching_assembly(pack, both_signs):
    """A sum of products of the results is finite only if they all are, and takes one instruction for four values.

    Only if it is not are the values tried one by one. x * 0 + x is NaN for an infinity, which so does not count.
    """
    pairs = [f"${at}" for at in range(pack // 2)]
    xs, limits, words, tickets = ([f"${len(pairs) + part * pack + at}" for at in range(pack)] for part in range(4))
    lines = [f"cvt.rn.f16x2.f32 {pair}, {xs[2 * at + 1]}, {xs[2 * at]};" for at, pair in enumerate(pairs)]
    lines += [f"mov.b32 t, {pairs[-1]};"]
    lines += [f"fma.rn.f16x2 t, {a}, {b}, t;" for a, b in zip(pairs[::2], pairs[1::2], strict=False)]
    lines += ["abs.f16x2 t, t; mov.b32 u, 0x7C007C00; setp.lt.f16x2 p|q, t, u; and.pred p, p, q; @p bra DONE;"]
    for x, limit in zip(xs, limits, strict=True):
        lines += [f"fma.rn.f32 t, {x}, 0f00000000, {x};", "abs.f32 t, t;" * both_signs]
        lines += [f"setp.ge.or.f32 p, t, {limit}, p;"]
    lines += [f"@p atom.global.cas.b32 t, [{words[0]}], 0, {tickets[0]};"]
    return "{ .reg .b32 t, u; .reg .pred p, q;\n" + "\n".join(lines) + "\nDONE: }"
