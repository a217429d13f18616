import numpy as np
import pytest

import halfstep
from halfstep.runtime.introspect import file_of
from tests.models import relative_error

torch = pytest.importorskip("torch")


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places = torch.nn.Embedding(20, 8), torch.nn.Embedding(16, 8)

    def forward(self, ids, mask):
        x = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        states = (x @ x.transpose(1, 2)).softmax(-1) @ x * mask[..., None]
        return {"states": states, "pooled": states.sum(1)}


def tokens(*shape):
    return torch.tensor(np.random.default_rng(0).integers(0, 20, shape)), torch.ones(shape)


@pytest.mark.parametrize(
    "limits",
    [
        {"min_shapes": "ids:1x1,mask:1x1", "max_shapes": "ids:4x16,mask:4x16"},
        {"max_shapes": "ids:4x16"},
    ],
)
def test_the_limits_leave_a_length_free(limits):
    module = Encoder()
    engine = halfstep.build(module, example_inputs=tokens(2, 5), device="reference", **limits)
    assert [[isinstance(size, str) for size in spec.shape] for spec in engine.outputs] == [[1, 1, 0], [1, 0]]
    for shape in ((1, 1), (3, 16), (2, 7)):
        ids, mask = tokens(*shape)
        found = engine.run({"ids": ids.numpy(), "mask": mask.numpy()})
        for name, expected in module(ids, mask).items():
            assert relative_error(found[name], expected.detach()) < 1e-5
    with pytest.raises(halfstep.DataError, match="maximum"):
        engine.run(dict(zip(("ids", "mask"), tokens(1, 17), strict=True)))


def test_a_size_that_the_limits_hold_stays_fixed():
    engine = halfstep.build(
        Encoder(), example_inputs=tokens(2, 5), min_shapes="ids:1x5", max_shapes="ids:4x5", device="reference"
    )
    assert [spec.shape for spec in engine.inputs] == [("batch", 5)] * 2


@pytest.mark.parametrize("most", ["ids:2x5", "ids:4x5,mask:4x5"])
def test_a_lone_maximum_allows_less_than_the_example(most):
    module, (ids, mask) = Encoder(), tokens(2, 3)
    engine = halfstep.build(module, example_inputs=tokens(2, 5), max_shapes=most, device="reference")
    found = engine.run({"ids": ids.numpy(), "mask": mask.numpy()})
    assert relative_error(found["states"], module(ids, mask)["states"].detach()) < 1e-5
    assert file_of(engine).metadata.shapes == {"ids": (1, 5), "mask": (1, 5)}


class Mean(torch.nn.Module):
    def forward(self, x):
        return sum(x[:, place] for place in range(x.shape[1])) / x.shape[1]


@pytest.mark.parametrize(
    ("module", "shape"),
    [(Mean(), (2, 6)), (torch.nn.Linear(6, 2), (2, 6)), (torch.nn.Conv2d(3, 2, 1), (2, 3, 6, 6))],
    ids=["frozen by tracing", "fixed by weights", "an image"],
)
def test_a_lone_maximum_frees_only_lengths(module, shape):
    most = {"x" if isinstance(module, Mean) else "input": shape}
    engine = halfstep.build(module, example_inputs=torch.ones(shape), max_shapes=most, device="reference")
    assert engine.inputs[0].shape == ("batch", *shape[1:])


def test_a_length_that_tracing_freezes_is_refused():
    with pytest.raises(halfstep.ModelError, match=r"x 2x9.*example's sizes"):
        halfstep.build(Mean(), example_inputs=torch.ones(2, 5), max_shapes="x:2x9", device="reference")


def test_a_lone_minimum_allows_more_than_the_example():
    module, x = torch.nn.Linear(8, 2), torch.randn(3, 9, 8)
    engine = halfstep.build(module, example_inputs=torch.ones(1, 1, 8), min_shapes="input:1x1x8", device="reference")
    assert relative_error(engine.run({"input": x.numpy()})["output"], module(x).detach()) < 1e-5
    assert engine.inputs[0].shape[2] == 8


class Rows(torch.nn.Module):
    def forward(self, x):
        return torch.stack([row.flatten() for row in x])


def test_a_batch_that_the_export_freezes_stays_fixed():
    engine = halfstep.build(Rows(), example_inputs=torch.ones(2, 3, 4), device="reference")
    assert engine.inputs[0].shape == (2, 3, 4)
    with pytest.raises(halfstep.ModelError, match=r"x 4x3x4.*example's sizes"):
        halfstep.build(Rows(), example_inputs=torch.ones(2, 3, 4), max_shapes="x:4x3x4", device="reference")


@pytest.mark.parametrize("batch_first", [True, False], ids=["tracing fails", "tracing freezes the length"])
def test_the_transformer_layer_of_torch_keeps_its_sizes_free(batch_first):
    pytest.importorskip("onnxscript")
    module, x = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first).eval(), torch.randn(3, 9, 8)
    limits = {"min_shapes": "src:1x1x8", "max_shapes": "src:4x16x8"}
    engine = halfstep.build(module, example_inputs=torch.randn(1, 6, 8), device="reference", **limits)
    assert relative_error(engine.run({"src": x.numpy()})["output"], module(x).detach()) < 1e-5


class Flat(torch.nn.Module):
    def forward(self, x):
        return x.reshape(len(x), -1)


def test_a_batch_that_only_tracing_freezes_is_free():
    pytest.importorskip("onnxscript")
    engine = halfstep.build(Flat(), example_inputs=torch.ones(2, 3, 4), device="reference")
    assert engine.run({"x": np.ones((5, 3, 4), np.float32)})["output"].shape == (5, 12)
