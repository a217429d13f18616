import copy
import pickle
import threading
import wave

import numpy as np
import pytest
from onnx import helper

import halfstep
from halfstep import DataError, UsageError
from halfstep.backends.arrays import Arrays, CallQueue
from halfstep.backends.cpu.backend import CpuBackend
from halfstep.layers.kinds import Attention
from halfstep.ops.shapes import default_shapes
from halfstep.runtime.introspect import file_of
from halfstep.runtime.shape_ranges import with_ranges
from halfstep.runtime.state import held
from tests.models import Net, relative_error, run_onnxruntime
from tests.runtime.state import decoders
from tests.runtime.state.decoders import MODELS, POSITIONS, ByHand, feed_for, shared_engine, start_for, untuned
from tests.runtime.state.sessions import assert_fails_and_keeps_its_state, check_session, step


@pytest.fixture
def cramped(monkeypatch):
    """Caches run out of room soon, and their room holds NaN."""
    empty = Arrays.empty_state

    def poisoned(*arguments):
        block = empty(*arguments)
        block[...] = np.nan
        return block

    monkeypatch.setattr(held, "_LEAST_ROOM", 2)
    monkeypatch.setattr(Arrays, "empty_state", poisoned)


def started(name="spelled out", count=4, precision="fp32"):
    context = shared_engine(name, "cpu", precision).context()
    step(context, count)
    return context


def step_layers(context):
    (guarded, *_) = context._stepper.steps.programs.guarded
    return guarded.program.layers


@pytest.mark.parametrize("name", MODELS)
def test_a_context_equals_feeding_the_state_by_hand(name, cramped):
    for seed in range(2):
        check_session(name, shared_engine(name), seed, 20)


@pytest.mark.parametrize("name", ["sliced positions", "merged", "recurrent"])
def test_so_it_does_on_the_reference_device(name, cramped):
    check_session(name, shared_engine(name, "reference"), 0, 8, twin=shared_engine(name))


@pytest.mark.parametrize(
    ("name", "precision"),
    [("spelled out", "fp16"), ("group query", "fp16"), ("merged", "fp16"), ("cross attention", "bf16")],
)
def test_a_narrow_engine_keeps_a_narrow_cache(name, precision, cramped):
    engine = shared_engine(name, "cpu" if precision == "fp16" else "reference", precision)
    check_session(name, engine, 0, 8, 4e-3 if precision == "fp16" else 3e-2)
    groups = engine.context(start_for(engine, 1, np.random.default_rng(0)))._stepper.plan.groups
    assert {group.dtype.itemsize for group in groups if group.specs[0].name.startswith("past")} == {2}


def test_an_fp16_cache_is_rounded_as_by_hand():
    context, engine = started(precision="fp16"), shared_engine("spelled out", "cpu", "fp16")
    feed, state = feed_for(context, [[1, 2]]), context.state()
    assert relative_error(context.run(feed)["logits"], engine.run(feed | state)["logits"]) < 1e-6


def test_by_hand_is_what_onnx_means():
    random = np.random.default_rng(0)
    context = started()
    feed, state = feed_for(context, random.integers(0, 9, (1, 3))), context.state()
    assert (
        relative_error(context.run(feed)["logits"], run_onnxruntime(decoders.spelled_out(), feed | state)["logits"])
        < 1e-5
    )


@pytest.mark.parametrize(
    ("name", "precision"),
    [("spelled out", "fp32"), ("spelled out", "fp16"), ("onnx attention", "fp32"), ("group query", "fp16")],
)
def test_only_attention_touches_a_whole_cache(name, precision):
    context = started(name, precision=precision)
    blocks = {layer.outputs[0] for layer, _ in step_layers(context) if layer.core.kind == "append"}
    readers = [layer for layer, _ in step_layers(context) if any(each.root in blocks for each in layer.reads)]
    assert len(blocks) == 2 * len(readers) > 0
    assert all(isinstance(layer.core, Attention) and len(layer.shape) == 5 for layer in readers)


def test_no_length_compiles_a_program_and_room_doubles(monkeypatch):
    context, rooms = shared_engine("spelled out").context(), []
    monkeypatch.setattr(CpuBackend, "compile", None)
    monkeypatch.setattr(held, "_LEAST_ROOM", 16)
    for count in (5, *[1] * 70, 9):
        step(context, count)
        rooms.append(context._held.blocks[0])
    assert [block.shape[3] for block in {id(each): each for each in rooms}.values()] == [16, 32, 64, 128]


def test_a_step_has_as_many_inputs_whatever_the_number_of_caches():
    graphs = (started(name)._stepper.steps.step_graph.graph for name in ("spelled out", "window"))
    assert [len(graph.inputs) for graph in graphs] == [5, 3]


def test_padded_rows_of_a_group_query_model_keep_their_own_lengths():
    engine = shared_engine("group query")
    context, hand = engine.context(), ByHand(engine, 2, {})
    mask = np.array([[1, 1, 1], [1, 0, 0]])
    for ids in ([[1, 2, 3], [4, 0, 0]], [[5], [6]], [[7], [8]]):
        feed = {"input_ids": np.array(ids), "attention_mask": mask}
        np.testing.assert_allclose(context.run(feed)["logits"], hand.run(feed), atol=1e-5)
        mask = np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
    np.testing.assert_allclose(context.state()["past_key_values.1.key"], hand.state["past_key_values.1.key"], atol=1e-5)


def test_beams_copy_only_the_positions_at_which_they_differ(monkeypatch):
    engine, random, copied = shared_engine("spelled out"), np.random.default_rng(0), []
    context, hand, copy_rows = engine.context(), ByHand(engine, 1, {}), held._copy_rows

    def counted(group, target, *others):
        copied.append(target.shape[3])
        copy_rows(group, target, *others)

    monkeypatch.setattr(held, "_copy_rows", counted)
    for ids, rows in [(np.arange(9)[None], [0, 0, 0])] + [(None, None)] * 30:
        feed = feed_for(context, random.integers(0, 9, (3, 1)) if ids is None else ids)
        assert relative_error(context.run(feed)["logits"], hand.run(feed)) < 1e-5
        context.reorder(rows := rows or random.integers(0, 3, 3))
        hand.take("batch", rows)
        if len(copied) == 12:
            context.truncate(context.length - 4)
            hand.take("past", np.arange(context.length))
    assert np.mean(copied[1:]) < 5 < context.length / 4


def test_ctrl_c_amid_a_reorder_leaves_the_state_as_it_was(monkeypatch):
    context, copy_rows = shared_engine("spelled out").context(), held._copy_rows
    step(context, 3, batch=2)

    def interrupted(*arguments):
        copy_rows(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(held, "_copy_rows", interrupted)
    assert_fails_and_keeps_its_state(context, lambda: context.reorder([1, 0]), KeyboardInterrupt, None)


@pytest.mark.parametrize(
    ("shape", "rows", "message"), [([3, 2], [0], "batch of 2"), ([2, 2], [1, 0], "no rows"), ([3, 2], [1, 0], None)]
)
def test_a_fixed_batch_is_reordered_only_where_its_axis_is_clear(shape, rows, message):
    net = Net()
    total = net.Add(net.input("sum", shape), net.input("x", [2]), outputs=["next"])
    context = halfstep.load(
        net.model(net.Neg(total, outputs=["y"]), total), state="next=sum", device="reference"
    ).context()
    context.run({"x": np.float32([1, 2])})
    if message:
        assert_fails_and_keeps_its_state(context, lambda: context.reorder(rows), UsageError, message)
    else:
        context.reorder(rows)
        assert context.run({"x": np.float32([10, 20])})["y"].tolist() == [[-12, -21]] * 3


def test_the_simulated_dla_carries_state():
    net = Net()
    total = net.Add(net.Conv(net.input("x", [1, 4, 2, 2]), net.weight(4, 4, 1, 1)), net.input("sum", [1, 4, 2, 2]))
    model, options = net.model(net.Relu(total, outputs=["y"]), total), {"precision": "fp16", "device": "dla-sim"}
    context, feed = halfstep.build(model, state=f"{total}=sum", **options).context(), {"x": net.feed()["x"]}
    first = context.run(feed)["y"]
    assert first.any() and relative_error(context.run(feed)["y"], 2 * first) < 2e-3


def test_reset_goes_back_to_the_start_and_frees_the_batch():
    engine, prefix = shared_engine("spelled out"), started()
    context = engine.context({decoders.present(name): array for name, array in prefix.state().items()})
    first = step(context, 2)
    context.truncate(1)
    step(context, 5)
    context.reset()
    assert context.length == 4
    np.testing.assert_array_equal(step(context, 2), first)
    prefix.reset()
    assert step(prefix, 2, batch=3).shape[0] == 3 and repr(prefix) == "<Context of 4 tensors, length 2>"


def test_inputs_with_no_partner_are_fed_unless_the_start_has_them():
    engine, random = shared_engine("cross attention"), np.random.default_rng(0)
    start, feed = start_for(engine, 1, random), {"input_ids": np.array([[1, 2]])}
    holding, fed = engine.context({decoders.present(name): each for name, each in start.items()}), engine.context()
    assert [len(each.inputs) for each in (holding, fed)] == [1, 3] and len(fed.outputs) == 1
    expected = fed.run(feed | start)["logits"]
    start["past_key_values.0.encoder.key"][...] = 0
    np.testing.assert_allclose(holding.run(feed)["logits"], expected, atol=1e-6)
    holding.reorder([0, 0, 0])
    kept = holding._held.blocks[1]
    holding.reorder([2, 0, 0])
    assert holding._held.blocks[1] is kept


def test_outputs_fill_given_arrays_and_inputs_may_be_lists():
    context, twin = started(), started()
    out = {"logits": np.zeros((1, 1, decoders.VOCABULARY), np.float32)}
    feed = {name: each.tolist() for name, each in feed_for(context, [[0]]).items()}
    assert context.run(feed, out)["logits"] is out["logits"]
    np.testing.assert_array_equal(out["logits"], step(twin))
    assert copy.deepcopy(context).length == copy.copy(context).length == 5


@pytest.mark.parametrize("name", ["spelled out", "branches", "group query"])
@pytest.mark.parametrize("length", [1, 4, 6])
def test_a_mask_must_fit_the_cache(name, length):
    context = started(name)
    feed = feed_for(context, [[1]]) | {"attention_mask": np.ones((1, length), np.int64)}
    message = f"'attention_mask' covers {length} positions, but the context holds 4 and this call adds 1. Give it 5"
    assert_fails_and_keeps_its_state(context, lambda: context.run(feed), DataError, message)


@pytest.mark.parametrize("name", ["spelled out", "sliced positions", "branches"])
def test_a_context_ends_at_the_models_length(name):
    context = started(name, POSITIONS - 1)
    message = f"from {POSITIONS - 1} to {POSITIONS + 1} positions, and the model has only {POSITIONS}"
    assert_fails_and_keeps_its_state(context, lambda: step(context, 2), DataError, message)
    step(context)
    assert_fails_and_keeps_its_state(context, lambda: step(context), DataError, "the model has only")


@pytest.mark.parametrize("limit", [{"attention_mask": (2, 10)}, {"past_key_values.0.value": (2, 2, 9, 8)}])
def test_max_shapes_reserve_room_and_end_a_context(limit):
    context = untuned(decoders.spelled_out(1), change=lambda graph: with_ranges(graph, {}, limit)).context()
    step(context, 9)
    block = context._held.blocks[0]
    step(context)
    assert context._held.blocks[0] is block and block.shape[3] == 10
    assert_fails_and_keeps_its_state(context, lambda: step(context), DataError, "holds 10 positions.*--max-shapes")


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda c: c.run(feed_for(c, [[99]])), DataError, "index outside its data"),
        (lambda c: step(c, batch=2), DataError, "has a batch of 2, but the context holds 1"),
        (lambda c: c.run(feed_for(c, [[1]]) | c.state()), DataError, "feeds input 'past_key_values.0.key' itself"),
        (lambda c: c.run({"input_ids": [[1]]}), DataError, "'attention_mask' is missing"),
        (lambda c: c.run([1]), DataError, "must be a dictionary"),
        (lambda c: c.run(feed_for(c, [[1]]) | {"input_ids": np.array([1])}), DataError, "Add a batch axis"),
        (lambda c: c.run(feed_for(c, [[1]]), {"present.0.key": np.zeros(1)}), DataError, "no output named"),
        (lambda c: c.truncate(5), UsageError, "holds 4 positions, so it cannot be cut to 5"),
        (lambda c: c.truncate(-1), UsageError, "cannot be cut to -1"),
        (lambda c: c.truncate(1.5), UsageError, "cannot be cut to 1.5"),
        (lambda c: c.reorder([1]), UsageError, "whole numbers from 0 to 0, not .1."),
        (lambda c: c.reorder([-1]), UsageError, "whole numbers from 0 to 0"),
        (lambda c: c.reorder(np.array([False])), UsageError, "whole numbers"),
        (lambda c: c.truncate(True), UsageError, "cannot be cut to True"),
        (lambda c: c.reorder([]), UsageError, "whole numbers"),
        (lambda c: c.reorder([[0], [0, 0]]), UsageError, "whole numbers"),
        (pickle.dumps, UsageError, "cannot be pickled"),
    ],
)
def test_bad_use_leaves_the_state_as_it_was(action, error, message):
    context = started()
    assert_fails_and_keeps_its_state(context, lambda: action(context), error, message)
    np.testing.assert_array_equal(step(context), step(started()))


@pytest.mark.parametrize(("name", "message"), [("window", "sliding window"), ("recurrent", "keeps no history")])
def test_what_is_forgotten_cannot_be_cut_back_to(name, message):
    context = started(name, 8)
    assert_fails_and_keeps_its_state(context, lambda: context.truncate(min(3, context.length)), UsageError, message)


def test_an_overflow_leaves_the_state_as_it_was():
    context = untuned(decoders.overflowing(), precision="fp16").context()
    context.run({"x": np.ones((1, 2, 8), np.float32)})
    huge = {"x": np.full((1, 1, 8), 1e4, np.float32)}
    assert_fails_and_keeps_its_state(context, lambda: context.run(huge), DataError, "overflow")
    assert np.isfinite(context.run({"x": np.ones((1, 1, 8), np.float32)})["y"]).all()


@pytest.mark.parametrize("name", ["spelled out", "recurrent"])
def test_ctrl_c_leaves_the_state_as_it_was(name, monkeypatch):
    context = started(name)

    def interrupted(self, program, inputs, out):
        program.run(inputs, out)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(CallQueue, "run", interrupted)
        assert_fails_and_keeps_its_state(context, lambda: step(context, 3), KeyboardInterrupt, None)
    np.testing.assert_array_equal(step(context), step(started(name)))


def test_a_second_thread_is_refused_but_may_have_its_own(monkeypatch):
    context, other, run, outcomes = started(), started(), CallQueue.run, []

    def intrude():
        for action in (lambda: step(context), context.reset, context.copy, lambda: context.truncate(0)):
            with pytest.raises(UsageError, match="Another thread is using this context"):
                action()
        outcomes.append(step(other))

    def overlapped(self, *arguments):
        if self is context._queue:
            (thread := threading.Thread(target=intrude)).start()
            thread.join()
        return run(self, *arguments)

    monkeypatch.setattr(CallQueue, "run", overlapped)
    np.testing.assert_array_equal(step(context), outcomes[0])
    assert context.length == 5


@pytest.mark.parametrize(
    ("name", "start", "message"),
    [
        ("spelled out", {"past": np.zeros(1)}, "has 'past', which is no input"),
        ("spelled out", {"present.0.key": np.zeros((1, 2, 3, 8))}, "is given without"),
        ("spelled out", {"present.0.key": np.zeros((1, 5, 3, 8))}, "but the model takes batch"),
        ("spelled out", [], "must be a dictionary"),
        ("recurrent", {"hidden": np.zeros((1, 1, 8)), "cell": np.zeros((1, 2, 8))}, "must have one shape"),
        ("recurrent", {"hidden": np.zeros((1, 1, 8)), "hidden_next": np.zeros((1, 1, 8))}, "twice"),
    ],
)
def test_a_bad_start_is_refused(name, start, message):
    with pytest.raises(DataError, match=message):
        shared_engine(name).context(start)


def test_what_a_context_cannot_know_is_asked_for():
    with pytest.raises(UsageError, match=r"No call changes 'past_key_values\.0\.encoder\.key'"):
        step(shared_engine("passed through").context())
    with pytest.raises(UsageError, match="no rows to reorder"):
        shared_engine("spelled out").context().reorder([0])
    with pytest.raises(UsageError, match=r"has no state.*--state"):
        untuned(decoders.recurrent()).context()


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ("hidden_next", "Write OUTPUT=INPUT"),
        ("hidden=hidden_next", "pairs no output with an input"),
        ("*_next=hidden", r"as many \*"),
        ("logits=hidden", "cannot feed input 'hidden'"),
        (["hidden_next=hidden", "cell_next=hidden"], "from both"),
    ],
)
def test_bad_pairs_are_refused(state, message):
    with pytest.raises(UsageError, match=message):
        halfstep.load(decoders.recurrent(), state=state, device="reference")


def test_pairs_are_saved_with_an_engine_that_stays_plain_onnx(tmp_path):
    path, feed = tmp_path / "engine.onnx", {"input_ids": np.array([[1, 2]])}
    built = halfstep.build(decoders.recurrent(), path, state={"*_next": "*"}, precision="fp16", device="reference")
    again = halfstep.build(path, device="reference")
    for engine in (halfstep.load(path, device="reference"), pickle.loads(pickle.dumps(built)), again):
        context = engine.context()
        context.run(feed)
        state = context.state()
        assert relative_error(context.run(feed)["logits"], run_onnxruntime(path, feed | state)["logits"]) < 2e-3


@pytest.mark.parametrize(
    ("given", "lengths"),
    [({}, (1, 2)), ({"input_ids": (1, 5)}, (1, 6)), ({"input_ids": (1, 5), "attention_mask": (1, 12)}, (7, 12))],
)
def test_a_masks_default_shape_covers_the_cache(given, lengths):
    shapes = default_shapes(file_of(shared_engine("spelled out")).graph, given)
    assert (shapes["past_key_values.1.key"][2], shapes["attention_mask"][1]) == lengths


def test_an_encoders_mask_is_not_held_to_the_cache():
    model = decoders.cross_attention(passes_through=False)
    model.graph.input.append(helper.make_tensor_value_info("attention_mask", 7, ["batch", "encoder_sequence_length"]))
    engine = untuned(model, "reference")
    start = start_for(engine, 1, np.random.default_rng(0)) | {"attention_mask": np.ones((1, 3), np.int64)}
    context = engine.context({name: each for name, each in start.items() if name != "attention_mask"})
    context.run({"input_ids": np.array([[1]]), "attention_mask": start["attention_mask"]})
    assert context.length == 1


def test_silero_streams_through_a_context(shared):
    path = shared / "data/models/silero_vad.onnx"
    with wave.open(str(shared / "data/speech/test/spk1_snt4.wav")) as file:
        sound = np.frombuffer(file.readframes(40 * 512), np.int16).astype(np.float32) / 32768
    context, state = halfstep.load(path, state="stateN=state", threads=1).context(), np.zeros((2, 2, 128), np.float32)
    found = []
    for start in range(0, len(sound) - 576, 2048):
        feed = {"input": np.stack([sound[start : start + 576], np.zeros(576, np.float32)]), "sr": np.array(16000)}
        expected = run_onnxruntime(path, feed | {"state": state})
        state = expected["stateN"]
        found.append(context.run(feed)["output"])
        np.testing.assert_allclose(found[-1], expected["output"], atol=1e-4)
    assert np.max(found, axis=0)[0] > 0.9 > 0.1 > np.max(found, axis=0)[1]
