"""Tensors stay on the GPU where the data decides a size or a branch."""

import numpy as np
import pytest

from tests.engines import engine_of
from tests.runtime.flow.flow_models import MODELS
from tests.runtime.flow.test_flow import check_model
from tests.runtime.flow.test_flow_graphs import check_flow_graph


@pytest.mark.parametrize("name", MODELS)
def test_a_model_agrees_with_onnx_runtime_without_it(name, gpu):
    check_model(name, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_cuda_tensors_in_give_cuda_tensors_out(name, real):
    torch = pytest.importorskip("torch")
    model, (feed, *_) = MODELS[name]()
    engine = engine_of(model, "cuda")
    expected, given = engine.run(feed), {name: torch.tensor(value).cuda() for name, value in feed.items()}
    out = {name: torch.tensor(np.zeros_like(value)).cuda() for name, value in expected.items()}

    assert all(value is out[name] for name, value in engine.run(given, out).items())
    for results in (engine.run(given), out):
        assert all(value.is_cuda for value in results.values())
        np.testing.assert_equal({name: value.cpu().numpy() for name, value in results.items()}, expected)


@pytest.mark.parametrize("seed", range(2, 7))
def test_a_random_graph_agrees_with_onnx_runtime_on_every_feed(seed, emulated):
    check_flow_graph("cuda", seed)
