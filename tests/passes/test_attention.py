"""ONNX's and ONNX Runtime's attention, rotary and embedding operators, at several sizes."""

import numpy as np
import pytest

import halfstep
from halfstep.errors import DataError
from halfstep.ir.onnx.proto import from_proto
from halfstep.passes.load import load_model
from halfstep.runtime.file import EngineFile, write_engine_file
from tests.engines import engine_of
from tests.models import Net, run_onnxruntime
from tests.passes.expansions import MICROSOFT, assert_matches, check_left_alone, check_native, check_one_attention
from tests.runtime.node_cases import node_cases

SIZES = [(2, 5, 3), (1, 1, 6), (3, 4, 0)]
"""The batch, the new tokens and the cached ones."""


def sized_feeds(net, has_past=True, sizes=SIZES):
    for batch, count, past in sizes:
        total = count + past * has_past
        feed = net.feed(b=batch, s=count, p=past, t=total, twice=2 * batch, other=count + 2, short=max(total - 1, 1))
        if "lengths" in feed:
            feed["lengths"] = net.random.integers(1, total + 1, feed["lengths"].shape).astype(feed["lengths"].dtype)
            feed["lengths"][batch:] = net.random.integers(0, feed["lengths"][:batch])[: len(feed["lengths"]) - batch]
        if "mask" in feed and feed["mask"].dtype == np.int32:
            feed["mask"][..., 0] = 1  # Beside a mask of -10000, a row with no keys has few digits left.
        yield feed


MASKS = {
    None: None,
    "ends": ("lengths", ["b"]),
    "ends and starts": ("lengths", ["twice"]),
    "keys": ("mask", ["b", "t"]),
    "pairs": ("mask", ["b", "s", "t"]),
}


def projected(mask=None, has_past=False, score_bias=None, **options):
    net = Net(opset=14)
    columns = sum(options.get("qkv_hidden_sizes", [48]))
    outputs = net.Attention(
        net.input("x", ["b", "s", 12]),
        net.weight(12, columns),
        net.weight(columns),
        mask and net.input(*MASKS[mask], np.int32),
        net.input("past", [2, "b", 2, "p", 8]) if has_past else None,
        score_bias and net.input("bias", score_bias),
        num_heads=2,
        domain=MICROSOFT,
        outputs=["y", "present"][: 1 + has_past],
        **options,
    )
    return net, net.model(*outputs if has_past else [outputs])


@pytest.mark.parametrize(
    "options",
    [
        *({"mask": mask} for mask in MASKS),
        {"mask": "keys", "has_past": True, "unidirectional": 1},
        {"has_past": True, "scale": 0.7},
        {"mask": "keys", "mask_filter_value": -2.0, "unidirectional": 1, "score_bias": [1, 2, "s", "t"]},
        {"qkv_hidden_sizes": [8, 8, 20], "score_bias": ["b", 1, "s", "t"]},
    ],
    ids=str,
)
def test_attention_with_projections(options):
    net, model = projected(**options)
    feeds = list(sized_feeds(net, "has_past" in options))
    check_native(model, feeds, "cpu" if options.get("mask") == "ends" else "reference")
    check_one_attention(model, feeds[0])


def multi_head(keys="t", mask=None, has_past=False, bias=False, score_bias=None, dtype=np.float32, **options):
    net = Net()
    shapes = {"split": [["b", 2, "other", 8]] * 2, "other": [["b", "other", 16], ["b", "other", 6]]}
    key, value = shapes.get(keys, [["b", "s", 16]] * 2)
    outputs = ["y", "present_key", "present_value"][: 1 + 2 * has_past]
    net.MultiHeadAttention(
        net.input("q", ["b", "s", 16], dtype),
        net.input("k", key, dtype),
        net.input("v", value, dtype),
        net.weight(38 if keys == "other" else 48) if bias else None,
        mask and net.input(*MASKS[mask], np.int32),
        score_bias and net.input("bias", score_bias, dtype),
        *(net.input(name, ["b", 2, "p", 8], dtype) for name in ("past_key", "past_value") if has_past),
        num_heads=2,
        domain=MICROSOFT,
        outputs=outputs,
        **options,
    )
    return net, net.model(*outputs)


@pytest.mark.parametrize(
    "options",
    [
        *({"mask": mask, "bias": True} for mask in ("ends", "keys", "pairs")),
        {"keys": "other", "bias": True, "scale": 0.2},
        {"keys": "other", "unidirectional": 1},
        {"keys": "split", "bias": True},
        {"has_past": True, "unidirectional": 1, "bias": True, "mask": "keys"},
        {"has_past": True, "score_bias": ["b", 2, "s", "t"]},
        {"has_past": True, "unidirectional": 1, "dtype": np.float16},
    ],
    ids=str,
)
def test_multi_head_attention(options):
    net, model = multi_head(**options)
    feeds = list(sized_feeds(net, "has_past" in options))
    check_native(model, feeds, tolerance=4e-3 if "dtype" in options else 2e-5)
    check_one_attention(model, feeds[0])


@pytest.mark.parametrize("packed", [2, 3])
def test_packed_operands_mean_what_separate_ones_do(packed):
    """ONNX Runtime takes these layouts only on a GPU."""
    net, plain = Net(), multi_head()[1]
    query = [net.input("q", ["b", "s", 16])] if packed == 2 else []
    operands = [*query, net.input("packed", ["b", "s", 2, packed, 8])]
    model = net.model(net.MultiHeadAttention(*operands, num_heads=2, domain=MICROSOFT, outputs=["y"]))

    def separately(feed):
        parts = [part.reshape(*part.shape[:2], 16) for part in np.moveaxis(feed["packed"], 3, 0)]
        return run_onnxruntime(plain, dict(zip("qkv", [feed.get("q"), *parts][-3:], strict=True)))

    check_native(model, sized_feeds(net), oracle=separately)


def group_query(
    packed=False,
    angles=0,
    positions=False,
    bias=None,
    sink=False,
    has_past=True,
    keys="s",
    dtype=np.float32,
    total_is_given=False,
    depth=16,
    **options,
):
    """As the hubs' decoders have it, the total length is the mask's, unless it is given."""
    net = Net()
    turns = net.random.uniform(-3, 3, (16, angles))
    if total_is_given:
        total = net.input("total", [], np.int32)
    else:
        total = net.Cast(net.Gather(net.Shape(net.input("mask", ["b", "t"], np.int64)), 1), to=6)
    outputs = net.GroupQueryAttention(
        net.input("q", ["b", "s", (8 if packed else 4) * depth], dtype),
        *(None if packed else net.input(name, ["b", keys, 2 * depth], dtype) for name in "kv"),
        *(net.input(name, ["b", 2, "p", depth], dtype) if has_past else None for name in ("past_key", "past_value")),
        net.input("last", ["b"], np.int32),
        total,
        *(wave(turns).astype(dtype) if angles else None for wave in (np.cos, np.sin)),
        net.input("positions", ["b", "s"], np.int64) if positions else None,
        bias and net.input("bias", bias, dtype),
        net.weight(4) if sink else None,
        num_heads=4,
        kv_num_heads=2,
        do_rotary=int(angles > 0),
        domain=MICROSOFT,
        outputs=["y", "present_key", "present_value"],
        **options,
    )
    return net, net.model(*outputs)


CALLS = [(5, 0, [5, 5]), (5, 0, [5, 2]), (1, 6, [7, 3, 1]), (3, 4, [7]), (1, 12, [6, 4]), (4, 12, [4])]
"""The new tokens, the rows of the cache, and each sample's length with the new tokens."""


def decoding_feeds(net, calls=CALLS):
    for count, rows, lengths in calls:
        feed = net.feed(b=len(lengths), s=count, p=rows, t=max(lengths), none=0)
        yield (
            feed
            | {"last": np.int32(lengths) - 1}
            | ({"total": np.array(max(lengths), np.int32)} if "total" in feed else {})
        )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"packed": True, "angles": 8, "scale": 0.4},
        {"angles": 8, "rotary_interleaved": 1, "softcap": 1.5},
        {"local_window_size": 3},
        {"angles": 8, "positions": True, "bias": ["b", 1, "s", "t"]},
        {"bias": [1, 4, "s", "t"], "sink": True, "softcap": 2.0},
        {"smooth_softmax": 1},
        {"causal": 0},
        {"angles": 8, "depth": 32},
        {"angles": 8, "depth": 32, "rotary_interleaved": 1, "packed": True},
        {"angles": 8, "dtype": np.float16},
    ],
    ids=str,
)
def test_group_query_attention(options):
    net, model = group_query(**options)
    feeds = list(decoding_feeds(net))
    check_native(model, feeds, tolerance=6e-3 if "dtype" in options else 2e-5)
    check_one_attention(model, feeds[2])


@pytest.mark.parametrize("options", [{"packed": True, "angles": 8}, {"total_is_given": True}], ids=str)
def test_group_query_attention_on_the_cpu(options):
    net, model = group_query(**options)
    check_native(model, decoding_feeds(net), "cpu")


def quantised_decoder(layers=2, heads=4, key_heads=2, depth=16):
    """As ONNX Runtime's model builder writes one."""
    net, width, outputs = Net(opset=14), heads * depth, []
    x, mask = net.input("x", ["b", "s", width]), net.input("mask", ["b", "t"], np.int64)
    lengths = net.input("last", ["b"], np.int32), net.Cast(net.Gather(net.Shape(mask), 1), to=6)
    tables = [net.constant(np.float32(wave(net.random.uniform(-3, 3, (512, depth // 2))))) for wave in (np.cos, np.sin)]

    def linear(x, columns):
        packed = net.random.integers(0, 256, (columns, width // 32, 16), np.uint8)
        scales = np.full((columns, width // 32), 0.2 / width**0.5, np.float32)
        return net.MatMulNBits(x, packed, scales, K=width, N=columns, bits=4, block_size=32, domain=MICROSOFT)

    for layer in range(layers):
        past = [net.input(f"past_{part}{layer}", ["b", key_heads, "p", depth]) for part in "kv"]
        operands = linear(x, width + 2 * key_heads * depth), None, None, *past, *lengths, *tables
        y, *present = net.GroupQueryAttention(
            *operands, num_heads=heads, kv_num_heads=key_heads, do_rotary=1, domain=MICROSOFT, outputs=3
        )
        x = net.SkipSimplifiedLayerNormalization(linear(y, width), x, net.weight(width), domain=MICROSOFT)
        outputs += present
    return net, net.model(x, *outputs)


def test_every_layer_of_a_quantised_decoder_is_native():
    net, model = quantised_decoder()
    check_native(model, decoding_feeds(net, CALLS[:3]), tolerance=1e-4)


def test_group_query_attention_without_a_cache_or_without_keys():
    net, model = group_query(has_past=False, angles=8)
    check_native(model, decoding_feeds(net, CALLS[:2]))
    net, model = group_query(keys="none", angles=8)
    check_native(model, decoding_feeds(net, [(1, 6, [6, 3]), (4, 4, [4])]))


def test_a_length_beyond_the_cache_is_an_error():
    net, model = group_query()
    with pytest.raises(DataError):
        engine_of(model, "reference").run(next(decoding_feeds(net, [(1, 2, [6])])))


def test_layers_go_on_being_written_out_after_tables_that_a_branch_chooses():
    """A long-context model picks its angles by the length of the call."""
    net = Net()
    x, positions = net.input("x", ["b", "s", 16]), net.input("positions", ["b", "s"], np.int64)
    branches = {}
    for key in ("then_branch", "else_branch"):
        body = Net(seed=len(branches))
        tables = [body.Identity(body.weight(9, 4, name=f"{key}{i}"), name=f"{key}_copy{i}") for i in range(2)]
        branches[key] = body.model(*tables).graph
    tables = net.If(net.Greater(net.Gather(net.Shape(x), 1), 4), outputs=2, **branches)
    for _ in range(2):
        x = net.RotaryEmbedding(x, positions, *tables, domain=MICROSOFT)
    check_native(net.model(x), sized_feeds(net))


@pytest.mark.parametrize("opset", [23, 24])
@pytest.mark.parametrize(
    ("mask", "options"),
    [
        (None, {"is_causal": 1}),
        ((["b", 1, "s", "t"], np.bool_), {"softcap": 2.0}),
        (([4, "s", "t"], np.float32), {"is_causal": 1, "scale": 0.3}),
    ],
)
def test_onnx_attention_with_a_cache(opset, mask, options):
    net = Net(opset=opset)
    operands = [net.input(name, ["b", "s", width]) for name, width in [("q", 32), ("k", 16), ("v", 16)]]
    cache = [net.input(name, ["b", 2, "p", 8]) for name in ("past_key", "past_value")]
    outputs = net.Attention(
        *operands, mask and net.input("mask", *mask), *cache, q_num_heads=4, kv_num_heads=2, outputs=3, **options
    )
    model, feeds = net.model(*outputs), list(sized_feeds(net))
    check_native(model, feeds, "cpu" if opset == 24 and "softcap" in options else "reference")
    check_one_attention(model, feeds[0])


def test_onnx_attention_with_a_mask_that_is_shorter_than_the_keys():
    net = Net(opset=24)
    operands = [net.input("q", ["b", 2, "s", 8]), *(net.input(name, ["b", 2, "other", 8]) for name in "kv")]
    model = net.model(net.Attention(*operands, net.input("mask", ["s", "t"])))

    def padded(feed):
        missing = feed["k"].shape[2] - feed["mask"].shape[1]
        return run_onnxruntime(
            model, feed | {"mask": np.pad(feed["mask"], [(0, 0), (0, missing)], constant_values=-np.inf)}
        )

    check_native(model, [net.feed(s=3, other=6, t=length) for length in (6, 4, 1)], oracle=padded)


def hidden_row(dtype):
    """The first query has no key, and the second has a NaN."""
    net = Net(opset=24)
    operands = [net.input("q", ["b", 4, "s", 8]), *(net.input(name, ["b", 2, "t", 8]) for name in "kv")]
    model = net.model(net.Attention(*operands, net.input("mask", ["s", "t"], dtype), outputs=["y"]))
    feed, is_visible = net.feed(s=3, t=5), np.tri(3, 5, -1, bool)
    feed["q"][:, :, 1, 0] = np.nan
    return model, feed | {"mask": is_visible if dtype is bool else np.where(is_visible, 0, -np.inf).astype(dtype)}


@pytest.mark.parametrize("dtype", [bool, np.float32])
def test_only_a_query_with_no_keys_gives_zeros(dtype):
    model, feed = hidden_row(dtype)
    y = engine_of(model, fallback=False).run(feed)["y"]

    assert not y[:, :, 0].any()
    assert np.isnan(y[:, :, 1]).all()
    assert_matches({"y": y}, run_onnxruntime(model, feed))


def test_onnxs_node_cases_are_native():
    cases = [case for case in node_cases() if case.model.graph.node[0].op_type in ("Attention", "RotaryEmbedding")]
    assert len(cases) > 70
    for case in cases:
        assert not {"Attention", "RotaryEmbedding"} & {node.op for node in load_model(case.model).nodes}, case.name


def test_onnx_attention_with_lengths_and_free_heads():
    net = Net(opset=24)
    operands = [net.input("q", ["b", 4, "s", 8]), *(net.input(name, ["b", "heads", "t", 8]) for name in "kv")]
    y = net.Attention(*operands, None, None, None, net.input("lengths", ["b"], np.int64), is_causal=1)
    check_native(net.model(y), sized_feeds(net))


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("turned", [0, 4])
@pytest.mark.parametrize("shape", [["b", "s", 24], ["b", 3, "s", 8]])
@pytest.mark.parametrize("form", ["onnx", "positions", "offset"])
def test_rotary_embedding(form, shape, turned, interleaved):
    net = Net(opset=23)
    x, tables = net.input("x", shape), [net.weight(12, (turned or 8) // 2) for _ in range(2)]
    positions = net.input("positions", [1] if form == "offset" else ["b", "s"], np.int64)
    options = {"interleaved": interleaved, "rotary_embedding_dim": turned}
    if form == "onnx":
        y = net.RotaryEmbedding(x, *tables, positions, num_heads=3, **options)
    else:
        y = net.RotaryEmbedding(x, positions, *tables, num_heads=3 if turned else 0, domain=MICROSOFT, **options)
    check_native(net.model(y), sized_feeds(net, sizes=SIZES[:2]))


@pytest.mark.parametrize("given", [(), ("segments", "mask"), ("mask", "positions")])
def test_embedding_norm(given):
    net = Net()
    ids, segments, mask, positions = (
        net.input(name, ["b", "s"], np.int32) if name in ("ids", *given) else None
        for name in ("ids", "segments", "mask", "positions")
    )
    tables = net.weight(7, 8), net.weight(9, 8), segments and net.weight(4, 8)
    outputs = net.EmbedLayerNormalization(
        ids, segments, *tables, net.weight(8), net.weight(8), mask, positions, epsilon=1e-3, domain=MICROSOFT, outputs=3
    )
    check_native(net.model(*outputs), sized_feeds(net))


def test_a_use_that_cannot_be_written_out_stays_in_onnx_runtime():
    net, model = group_query(qk_output=1)
    model.graph.node[-1].output.append("scores")
    model.graph.output.add(name="scores")
    check_left_alone(model, next(decoding_feeds(net)), "GroupQueryAttention")


def test_an_engine_that_was_saved_with_such_a_node_still_runs(tmp_path):
    net, model = projected(mask="keys")
    model.graph.output[0].type.tensor_type.elem_type = 1
    file, feed = EngineFile(from_proto(model)), next(sized_feeds(net, False))
    write_engine_file(file, tmp_path / "old.onnx")
    assert_matches(halfstep.load(tmp_path / "old.onnx", threads=1).run(feed), run_onnxruntime(model, feed))
