"""The folder, and what runs in the server, without one."""

import runpy
from functools import partial

import numpy as np
import onnx
import pytest

import halfstep
from halfstep import DataError, ModelError, OutputError, UsageError
from halfstep.export.triton.joining import Joiner, keeps_rows_apart, likely_shapes
from halfstep.export.triton.streams import Streams, Turn
from halfstep.runtime.introspect import file_of
from tests import plugins
from tests.commands import call
from tests.export.configs import TRITON, parsed
from tests.models import Net
from tests.runtime.state import decoders


def model_of(body, shape=("batch", "length", 4), name="x"):
    net = Net()
    return net.model(body(net, net.input(name, list(shape))))


def rowwise(net, x):
    return net.Softmax(x, axis=1)


def dynamically_quantised(net, x):
    return net.DequantizeLinear(*net.DynamicQuantizeLinear(x, outputs=3))


def along_a_squeezed_axis(net, x):
    """The shape is the same for any batch, but a single row is normalised along another axis."""
    return net.Reshape(net.Softmax(net.Squeeze(x), axis=1), net.Shape(x))


def exported(model, folder, **options):
    result = halfstep.export(model, folder / "model", format="triton", **options)
    return result, parsed(folder / "model/config.pbtxt", TRITON)


def test_the_command_writes_a_folder_whose_code_loads_the_engine(tmp_path, capsys):
    onnx.save(model_of(rowwise, name=(name := 'x"\n} backend: "é\\')), path := tmp_path / "model.onnx")
    flags = "--format triton --device cuda:1 --instances 2 --threads 3 --max-batch 5"
    outcome = call(capsys, "export", str(path), "-o", str(folder := tmp_path / "models/mine"), *flags.split())
    assert outcome.status == 0 and "--load-model mine" in outcome.out
    config = parsed(folder / "config.pbtxt", TRITON)
    (tensor,), (group,), (threads,) = config.input, config.instance_group, config.parameters
    assert (config.backend, config.max_batch_size, config.HasField("dynamic_batching")) == ("python", 5, True)
    assert (tensor.name, tensor.dims, tensor.allow_ragged_batch) == (name, [-1, 4], True)
    assert (group.count, group.kind, group.gpus, threads.value.string_value) == (2, 1, [1], "3")
    engine = runpy.run_path(folder / "1/model.py")["TritonPythonModel"]().load(folder / "1", threads=1)
    assert engine.inputs[0].name == name


@pytest.mark.parametrize(
    ("body", "shape", "cause"),
    [
        (lambda net, x: net.Softmax(x, axis=0), ("batch", 4), "do not prove"),
        (lambda net, x: net.Transpose(x), ("batch", 4), "do not prove"),
        (lambda net, x: net.CumSum(x, 0), ("time", 4), "do not prove"),
        (lambda net, x: net.Squeeze(x), ("batch", 1, 4), "do not prove"),
        (along_a_squeezed_axis, ("batch", 3, 4), "do not prove"),
        (dynamically_quantised, ("batch", 4), "scale from the whole batch"),
        (rowwise, (1, 4), "no free first axis"),
    ],
)
def test_requests_are_joined_only_on_proof(tmp_path, body, shape, cause):
    with pytest.raises(UsageError, match=cause):
        exported(model_of(body, shape), tmp_path, max_batch=4)
    result, config = exported(model_of(body, shape), tmp_path)
    assert (config.max_batch_size, config.HasField("dynamic_batching")) == (0, False)
    assert len(config.input[0].dims) == len(shape)
    assert [cause in each.message for each in result.findings] == [True]


def test_a_squeeze_that_spares_the_batch_is_joined(tmp_path):
    def body(net, x):
        return net.Add(net.Squeeze(x, [1]), net.Squeeze(net.Slice(net.Shape(x), [2], [3])))

    net = Net()
    model = net.model(body(net, net.input("x", ["batch", 1, "length"], np.int64)))
    assert exported(model, tmp_path)[1].max_batch_size == 32


def test_the_engines_range_limits_the_batch(tmp_path):
    engine = halfstep.build(model_of(rowwise), max_shapes={"x": (6, 9, 4)}, threads=1)
    with pytest.raises(UsageError, match="up to 6"):
        exported(engine, tmp_path, max_batch=7)
    assert exported(engine, tmp_path)[1].max_batch_size == 6


def test_state_stays_in_the_server(tmp_path):
    _, config = exported(decoders.spelled_out(1), tmp_path, max_batch=3)
    assert {each.name for each in config.input} == {"input_ids", "attention_mask", "position_ids"}
    assert [each.name for each in config.output] == ["logits"]
    assert config.sequence_batching.oldest.max_candidate_sequences == 3 and not config.HasField("dynamic_batching")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"format": "triton", "device": "dla-sim"}, "cannot be on dla-sim"),
        ({"format": "triton", "instances": 0}, "at least 1"),
        ({"format": "triton", "calib_cache": "x"}, "no calibration cache"),
        ({"max_batch": 2}, "--max-batch is for Triton"),
    ],
)
def test_options_that_do_not_fit_are_refused(tmp_path, options, cause):
    with pytest.raises(UsageError, match=cause):
        halfstep.export(model_of(rowwise), tmp_path / "out", **options)
    assert not any(tmp_path.iterdir())


def test_what_the_server_could_not_run_is_refused(tmp_path):
    with pytest.raises(ModelError, match="bfloat16"):
        exported(model_of(lambda net, x: net.Cast(x, to=onnx.TensorProto.BFLOAT16)), tmp_path)
    engine = halfstep.load(plugins.convolutions(), plugins=[plugins.roll], threads=1)
    with pytest.raises(UsageError, match=r"'roll' of .* needs a plugin"):
        exported(engine, tmp_path)
    with pytest.raises(UsageError, match="from files"):
        exported(engine, tmp_path, plugins=[plugins.roll])
    assert not any(tmp_path.iterdir())


def test_an_engine_is_not_exported_over_itself(tmp_path):
    exported(model_of(rowwise), tmp_path)
    with pytest.raises(OutputError, match="not empty"):
        exported(tmp_path / "model/1/model.engine.onnx", tmp_path)


def joiner_of(model, most_rows):
    engine, calls = halfstep.load(model, threads=1), []

    def run(feed):
        calls.append(next(iter(feed.values())).shape[:2])
        return engine.run(feed)

    return Joiner(run, most_rows, partial(keeps_rows_apart, file_of(engine).graph)), engine, calls


def test_like_requests_share_a_call_and_a_bad_one_fails_alone():
    net = Net()
    joiner, engine, calls = joiner_of(net.model(net.Softmax(decoders.embedded(net), axis=1, outputs=["y"])), 4)
    shapes = [(1, 3), (2, 5), (2, 3), (2, 3), (1, 5), (1, 7)]
    feeds = [{"input_ids": net.random.integers(0, decoders.VOCABULARY, shape)} for shape in shapes]
    feeds[4]["input_ids"][0, 1] = 99
    joiner.answer(feeds)
    assert calls == [(3, 3), (2, 3), (2, 5), (1, 5), (1, 7)]  # One length has been proven so far.
    calls.clear()
    answers = joiner.answer(feeds)
    assert calls == [(3, 3), (2, 3), (3, 5), (2, 5), (1, 5), (1, 7)]
    assert isinstance(answers.pop(4), DataError)
    for feed, answer in zip([*feeds[:4], feeds[5]], answers, strict=True):
        np.testing.assert_allclose(answer["y"], engine.run(feed)["y"], rtol=1e-6)


def test_a_proof_at_one_length_is_not_taken_for_another():
    def in_fours(net, x):
        return net.Reshape(net.Softmax(net.Reshape(x, [-1, 4])), net.Shape(x))

    joiner, _, calls = joiner_of(model_of(in_fours, ("batch", "length")), 8)
    for _ in range(2):
        answers = joiner.answer([{"x": np.ones((1, length), np.float32)} for length in (4, 4, 2, 2)])
    assert calls == [(2, 4), (1, 2), (1, 2)] * 2
    assert [isinstance(each, DataError) for each in answers] == [False, False, True, True]


def test_the_lengths_near_the_tuned_one_are_proven_ahead():
    text, image = (file_of(halfstep.load(model_of(rowwise, shape))).graph for shape in (("n", "a", 4), ("n", "a", "b")))
    assert [shape for ((_, shape),) in likely_shapes(text, {"x": (8, 2, 4)})][:4] == [(2, 4), (1, 4), (3, 4), (4, 4)]
    assert [*likely_shapes(image, {"x": (8, 2, 4)})] == [(("x", (2, 4)),)]


def test_a_stream_is_kept_until_it_ends_or_is_abandoned():
    engine, now = halfstep.load(decoders.recurrent(), state="*_next=*", threads=1), [0]
    streams, feed = Streams(engine.context, 10, lambda: now[0]), {"input_ids": np.array([[3]])}
    context = engine.context()
    first, second = (context.run(feed)["logits"].tolist() for _ in range(2))

    def step(sequence, starts=False, ends=False, feed=feed):
        return streams.run(Turn(sequence, starts, ends), feed)["logits"].tolist()

    with pytest.raises(DataError):
        step("a", starts=True, feed={"input_ids": np.array([[99]])})
    assert [step("a"), step("b", starts=True), step("a"), step("a", starts=True)] == [first, first, second, first]
    now[0] = 11
    assert step("a", ends=True) == second != first
    assert len(streams) == 0
    with pytest.raises(UsageError, match="from its start"):
        step("b")
