"""Tiny models with state, in the forms that exporters write, and a context's twin that feeds the state by hand."""

from functools import cache

import numpy as np
from onnx import TensorProto, helper

from halfstep.ir.state import state_pairs, with_state
from halfstep.quantize.apply import apply_plan
from halfstep.quantize.planning.planner import Planner
from halfstep.runtime.engine import open_engine
from halfstep.runtime.file import EngineFile, read_engine_file
from halfstep.runtime.introspect import file_of
from halfstep.runtime.target import Target
from tests.bodies import Body
from tests.models import Net

VOCABULARY, POSITIONS, WINDOW = 11, 300, 6
HEADS, KEY_HEADS, DEPTH = 4, 2, 8
WIDTH = HEADS * DEPTH
PARTS = "key", "value"
END = 2**62


def split(net, x, heads):
    projected = net.MatMul(x, net.weight(WIDTH, heads * DEPTH))
    return net.Transpose(net.Reshape(projected, [0, 0, heads, DEPTH]), perm=[0, 2, 1, 3])


def joined(net, x):
    return net.Reshape(net.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, WIDTH])


def size(net, x, axis):
    return net.Shape(x, start=axis, end=axis + 1)


def count(net, start, end):
    return net.Range(net.Squeeze(start), net.Squeeze(end), 1)


def attend(net, query, key, value, bias=None):
    """As transformers does, with the heads of keys and values repeated."""

    def repeated(x):
        groups = net.Expand(net.Unsqueeze(x, [2]), [1, 1, HEADS // KEY_HEADS, 1, 1])
        return net.Reshape(groups, net.Concat(size(net, x, 0), [HEADS], size(net, x, 2), [DEPTH], axis=0))

    scores = net.MatMul(net.Mul(query, 0.5), net.Mul(net.Transpose(repeated(key), perm=[0, 1, 3, 2]), 0.5))
    return joined(net, net.MatMul(net.Softmax(net.Add(scores, bias) if bias else scores), repeated(value)))


def caches(net, layer, side=""):
    length = "encoded" if side == ".encoder" else "past"
    return [net.input(f"past_key_values.{layer}{side}.{part}", ["batch", KEY_HEADS, length, DEPTH]) for part in PARTS]


def present(name):
    return name.replace("past_key_values", "present")


def embedded(net):
    return net.Gather(net.weight(VOCABULARY, WIDTH), net.input("input_ids", ["batch", "sequence"], np.int64))


def finished(net, x, pasts, grown="total"):
    model = net.model(net.MatMul(x, net.weight(WIDTH, VOCABULARY), outputs=["logits"]), *map(present, pasts))
    for output, past in zip(model.graph.output[1:], pasts, strict=True):
        shape = [grown if each == "past" else each for each in net.inputs[past][0]]
        output.CopyFrom(helper.make_tensor_value_info(output.name, TensorProto.FLOAT, shape))
    return model


def causal_bias(net, old, total, mask=None):
    columns = count(net, [0], total)
    allowed = net.LessOrEqual(columns, net.Unsqueeze(count(net, old, total), [1]))
    if mask:  # As in transformers, a mask that is too long passes.
        allowed = net.And(allowed, net.Unsqueeze(net.Cast(net.Gather(mask, columns, axis=1), to=9), [1, 2]))
    return net.Where(allowed, 0.0, -1e4)


def spelled_out(layers=2, positions="position_ids", window=None, foreign=False, branches=False):
    """`positions` is an input, or else a table is sliced by the cache's length, as Whisper's is."""
    net = Net()
    x, pasts = embedded(net), []
    mask = None if window else net.input("attention_mask", ["batch", "total"], np.int64)
    table = net.weight(POSITIONS, WIDTH)
    places = positions and net.input(positions, ["batch", "sequence"], np.int64)
    for layer in range(layers):
        pasts += (own := caches(net, layer))
        if not layer:
            old = size(net, own[0], 2)
            total = net.Add(old, size(net, x, 1))
            x = net.Add(x, net.Gather(table, places) if places else net.Slice(table, old, total, [0]))
            bias = causal_bias(net, old, total, mask)
        names = [[f"{past}/whole" if window else present(past)] for past in own]
        both = [net.Concat(p, split(net, x, KEY_HEADS), axis=2, outputs=n) for p, n in zip(own, names, strict=True)]
        for past, whole in zip(own, both, strict=True) if window else ():
            net.Slice(whole, [-window], [END], [2], outputs=[present(past)])
        both = [net.Add(each, net.Hardmax(each)) for each in both] if foreign else both
        x = net.Add(x, attend(net, split(net, x, HEADS), *both, bias))
    if branches:
        first, second = Body(net), Body(net)
        is_large = net.Greater(net.ReduceMax(x, keepdims=0), 1e6)
        x = net.If(is_large, then_branch=first.of(first.Neg(x)), else_branch=second.of(second.Tanh(x)))
    return finished(net, x, pasts, "kept" if window else "total")


def onnx_attention():
    net = Net(opset=23)
    x, pasts = embedded(net), caches(net, 0)
    operands = (split(net, x, heads) for heads in (HEADS, KEY_HEADS, KEY_HEADS))
    y, _, _ = net.Attention(*operands, None, *pasts, is_causal=1, outputs=["attended", *map(present, pasts)])
    return finished(net, net.Add(x, joined(net, y)), pasts)


def group_query():
    """As ONNX Runtime's model builder writes it, with a name for the depth of a head."""
    net = Net()
    x, mask, pasts = embedded(net), net.input("attention_mask", ["batch", "total"], np.int64), []
    lasts = net.Cast(net.Sub(net.ReduceSum(mask, [1], keepdims=0), 1), to=TensorProto.INT32)
    total = net.Cast(net.Gather(net.Shape(mask), 1), to=TensorProto.INT32)
    for layer in range(2):
        pasts += (own := caches(net, layer))
        operands = (net.MatMul(x, net.weight(WIDTH, heads * DEPTH)) for heads in (HEADS, KEY_HEADS, KEY_HEADS))
        options = {"num_heads": HEADS, "kv_num_heads": KEY_HEADS, "domain": "com.microsoft"}
        y, _, _ = net.GroupQueryAttention(
            *operands, *own, lasts, total, outputs=[f"y{layer}", *map(present, own)], **options
        )
        x = net.Add(x, y)
    model = finished(net, x, pasts)
    for cache_input in model.graph.input[2:]:
        cache_input.type.tensor_type.shape.dim[3].dim_param = "depth"
    return model


def cross_attention(passes_through):
    """Optimum's decoder_with_past_model.onnx."""
    net = Net()
    x, own, crossed = embedded(net), caches(net, 0, ".decoder"), caches(net, 0, ".encoder")
    both = [net.Concat(past, split(net, x, KEY_HEADS), axis=2, outputs=[present(past)]) for past in own]
    x = net.Add(x, attend(net, split(net, x, HEADS), *both))
    x = net.Add(x, attend(net, split(net, x, HEADS), *crossed))
    for past in crossed if passes_through else ():
        net.Identity(past, outputs=[present(past)])
    return finished(net, x, own + crossed if passes_through else own)


def merged():
    """Optimum's decoder_model_merged.onnx, whose cached branch gives empty tensors for the encoder's caches."""
    net = Net()
    x, encoded = embedded(net), net.input("encoder_hidden_states", ["batch", "encoded", WIDTH])
    own, crossed = caches(net, 0, ".decoder"), caches(net, 0, ".encoder")

    def branch(has_cache):
        body = Body(net)
        body.random = np.random.default_rng(1)
        query, *new = (split(body, x, heads) for heads in (HEADS, KEY_HEADS, KEY_HEADS))
        both = [body.Concat(*pair, axis=2) for pair in zip(own, new, strict=True)] if has_cache else new
        others = crossed if has_cache else [split(body, encoded, KEY_HEADS) for _ in PARTS]
        y = body.Add(attend(body, query, *both), attend(body, query, *others))
        nothing = helper.make_tensor("nothing", TensorProto.FLOAT, [0, KEY_HEADS, 1, DEPTH], [])
        return body.of(y, *both, *([body.Constant(value=nothing) for _ in PARTS] if has_cache else others))

    switch, names = net.input("use_cache_branch", [1], np.bool_), ["y", *map(present, own + crossed)]
    y, *_ = net.If(switch, then_branch=branch(True), else_branch=branch(False), outputs=names)
    return finished(net, y, own + crossed)


def stacked():
    """GPT-2 as it was once exported, with keys and values in one tensor."""
    net = Net()
    x, past = embedded(net), net.input("past_key_values.0", [2, "batch", KEY_HEADS, "past", DEPTH])
    both = [net.Concat(net.Gather(past, half), split(net, x, KEY_HEADS), axis=2) for half in range(2)]
    net.Concat(*(net.Unsqueeze(each, [0]) for each in both), axis=0, outputs=[present(past)])
    return finished(net, attend(net, split(net, x, HEADS), *both), [past])


def recurrent():
    """Its state needs `state="*_next=*"`, and has its batch second."""
    net = Net()
    x = net.Transpose(embedded(net), perm=[1, 0, 2])
    state = [net.input(name, [1, "batch", 8]) for name in ("hidden", "cell")]
    weights, names = (net.weight(1, 32, WIDTH), net.weight(1, 32, 8)), ["steps", "hidden_next", "cell_next"]
    steps, *after = net.LSTM(x, *weights, None, None, *state, hidden_size=8, outputs=names)
    rows = net.Transpose(net.Squeeze(steps, [1]), perm=[1, 0, 2])
    return net.model(net.MatMul(rows, net.weight(8, VOCABULARY), outputs=["logits"]), *after)


def overflowing():
    """In FP16, an input of 10,000 overflows after it has been appended."""
    net = Net()
    x, past = net.input("x", ["batch", "sequence", 8]), net.input("past_key_values.0", ["batch", "past", 8])
    whole = net.Concat(past, net.MatMul(x, np.ones((8, 8), np.float32)), axis=1, outputs=[present(past)])
    later = net.Relu(net.MatMul(x, np.ones((8, 8), np.float32) * 2))
    return net.model(net.MatMul(later, net.weight(8, 4), outputs=["y"]), whole)


def rescaled_cache():
    """Its output is as long as its cache."""
    net = Net()
    x, past = net.input("x", ["batch", "sequence", 512]), net.input("past_key_values.0", ["batch", "past", 512])
    whole = net.Concat(past, x, axis=1, outputs=[present(past)])
    return net.model(net.Tanh(whole, outputs=["y"]), whole)


MODELS = {
    "spelled out": spelled_out,
    "sliced positions": lambda: spelled_out(1, positions=None),
    "window": lambda: spelled_out(window=WINDOW),
    "read by onnxruntime": lambda: spelled_out(1, foreign=True),
    "branches": lambda: spelled_out(1, positions=None, branches=True),
    "onnx attention": onnx_attention,
    "group query": group_query,
    "cross attention": lambda: cross_attention(False),
    "passed through": lambda: cross_attention(True),
    "merged": merged,
    "stacked": stacked,
    "recurrent": recurrent,
}


def untuned(model, device="cpu", precision="fp32", change=lambda graph: graph):
    graph = change(read_engine_file(model).graph)
    graph = graph if precision == "fp32" else apply_plan(graph, Planner(graph, None).plan(precision))
    return open_engine(EngineFile(graph), Target(device, 1))


def engine_for(name, device="cpu", precision="fp32"):
    patterns = [("*_next", "*")] if name == "recurrent" else []
    return untuned(MODELS[name](), device, precision, lambda graph: with_state(graph, patterns))


shared_engine = cache(engine_for)


def start_for(engine, batch, random):
    """What the model cannot make itself."""
    names = [spec.name for spec in engine.inputs]
    if "encoder_hidden_states" in names:
        return {"encoder_hidden_states": random.standard_normal((batch, 3, WIDTH), np.float32)}
    shape = batch, KEY_HEADS, 3, DEPTH
    return {name: random.standard_normal(shape, np.float32) for name in names if ".encoder." in name}


def feed_for(context, ids):
    ids = np.array(ids, np.int64)
    (batch, count), old = ids.shape, context.length
    made = {
        "input_ids": ids,
        "attention_mask": np.ones((batch, old + count), np.int64),
        "position_ids": np.tile(np.arange(old, old + count), (batch, 1)),
    }
    return {spec.name: made[spec.name] for spec in context.inputs}


class ByHand:
    """What a user of `Engine.run` would write."""

    def __init__(self, engine, batch, start):
        self.engine, self.pairs = engine, state_pairs(file_of(engine).graph)
        self.shapes = {spec.name: spec.shape for spec in engine.inputs}
        sizes = {"batch": batch, "past": 0, "encoded": 0, "depth": DEPTH}
        self.state = {name: np.zeros([sizes.get(n, n) for n in self.shapes[name]], np.float32) for name in self.pairs}
        self.state |= start

    def run(self, feed):
        if "use_cache_branch" in self.shapes:
            feed = feed | {"use_cache_branch": np.array([self.state["past_key_values.0.decoder.key"].size > 0])}
        outputs = self.engine.run(feed | self.state)
        self.state = self.state | {name: outputs[of] for name, of in self.pairs.items() if outputs[of].size}
        return outputs["logits"]

    def take(self, dimension, picks):
        axes = {name: shape.index(dimension) for name, shape in self.shapes.items() if dimension in shape}
        self.state = {n: np.take(x, picks, axes[n]) if n in axes else x for n, x in self.state.items()}
