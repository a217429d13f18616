import numpy as np
import pytest

from tests.quantize.models import error_of, feed_for, narrow, parse, run, transformer


def test_linear_layers_share_rows_and_the_rest_stays_float():
    graph = transformer()
    plan, explicit = narrow(graph)

    products = [node for node in explicit.nodes if node.op == "MatMulInteger"]
    assert [node.name for node in products] == ["to_q", "to_k", "to_v", "to_projected", "to_up", "to_down"]
    assert len({node.inputs[0] for node in products}) == 4
    assert not plan.tensors and not plan.smoothing
    assert explicit.producers["y"].inputs == ("down", "stream")
    assert "attention" in plan.reasons["to_shares"]
    assert error_of(graph, explicit, axis=-1) < 0.015


def test_only_the_layer_with_outliers_is_smoothed():
    gamma = np.ones(32, "f")
    gamma[[3, 17]] = 100
    graph = transformer(gamma)
    plan, explicit = narrow(graph)

    assert set(plan.smoothing) == {"normed"}
    assert error_of(graph, explicit, axis=-1) < 0.015


def test_a_sample_does_not_depend_on_its_batch_mates():
    graph = transformer()
    explicit = narrow(graph)[1]
    feed = feed_for(graph, 4)
    loud = {**feed, "x": feed["x"] * np.array([1, 1e6, 0, np.nan], "f")[:, None, None]}

    np.testing.assert_array_equal(run(explicit, loud)["y"][0], run(explicit, feed)["y"][0])


@pytest.mark.parametrize("attributes", ["<transB=1>", "<alpha=0.5, beta=2.0>"])
def test_gemm_keeps_its_meaning_on_rows_of_any_size_and_sign(attributes):
    graph = parse(
        f"""(float[N,16] x) => (float[N,16] y, float[N,16] z) {{
            y = Gemm{attributes}(x, w, b)
            z = LayerNormalization(x, b)
        }}""",
        w=(16, 16),
        b=(16,),
    )
    explicit = narrow(graph)[1]
    row = feed_for(graph, 1)["x"][0]
    rows = np.stack([row, np.abs(row) + 1, -np.abs(row) - 1, row * 1e12, np.full(16, 7, "f"), row * 0])

    actual, expected = run(explicit, {"x": rows})["y"], run(graph, {"x": rows})["y"]

    assert (np.linalg.norm(actual - expected, axis=1) < 0.015 * np.linalg.norm(expected, axis=1)).all()
    np.testing.assert_allclose(actual[-1], expected[-1], rtol=1e-6)


def test_the_oracle_sums_extreme_bytes_exactly():
    weight = np.ones((64, 8), "f")
    weight[32:, 0] = -1  # This column sums to zero.
    graph = parse(
        "(float[N,64] x) => (float[N,8] y, float[N,64] z) { y = MatMul(x, w) z = LayerNormalization(x, g) }",
        w=weight,
        g=(64,),
    )
    rows = np.stack([np.full(64, 255, "f"), np.full(64, -255, "f")])
    np.testing.assert_allclose(run(narrow(graph)[1], {"x": rows})["y"], rows @ weight, rtol=1e-6, atol=1e-3)
