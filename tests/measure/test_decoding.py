"""`bench` gives tokens a second for an engine with a cache. No time is asserted."""

import json

import pytest

import halfstep
from halfstep.ir.feeds import shapes_of
from halfstep.measure.speed import decoding
from halfstep.report.json import json_text
from halfstep.report.terminal import terminal_text
from tests.runtime.state.decoders import MODELS, POSITIONS, overflowing, shared_engine, untuned


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The context's length before each call, and the call's inputs."""
    seen, run = [], halfstep.Context.run
    monkeypatch.setattr(halfstep.Context, "run", lambda c, feed: (seen.append((c.length, feed)), run(c, feed))[1])
    monkeypatch.setattr(decoding, "SECONDS_EACH", 0)
    monkeypatch.setattr(decoding, "NEW_TOKENS", 3)
    return seen


def generation_of(model, **options):
    return halfstep.bench(model, rounds=6, **options).engines[0].generation


def test_a_round_is_a_prompt_and_then_a_token_at_a_time(calls):
    speed = generation_of(shared_engine("spelled out"), shapes={"input_ids": (2, 5)})
    assert (speed.batch, speed.prompt.tokens, speed.decoding.tokens, speed.prompt.speedup) == (2, 5, 3, None)
    assert speed.decoding.interval[0] <= speed.decoding.tokens_per_s <= speed.decoding.interval[1]
    assert [length for length, _ in calls[:8]] == [0, 5, 6, 7] * 2
    assert shapes_of(calls[2][1]) == {"input_ids": (2, 1), "attention_mask": (2, 7), "position_ids": (2, 1)}
    assert calls[2][1]["position_ids"].tolist() == [[6], [6]]


@pytest.mark.parametrize("name", ["cross attention", "passed through", "merged", "recurrent"])
def test_the_usual_exports_are_timed_with_the_default_prompt(name):
    assert generation_of(shared_engine(name)).prompt.tokens == decoding.PROMPT_TOKENS


def test_the_text_keeps_within_the_models_limits(monkeypatch):
    monkeypatch.setattr(decoding, "PROMPT_TOKENS", 2 * POSITIONS)
    assert generation_of(shared_engine("sliced positions")).prompt.tokens == POSITIONS - 3
    limited = halfstep.build(MODELS["spelled out"](1), max_shapes={"attention_mask": (1, 20)}, threads=1)
    assert generation_of(limited).prompt.tokens == 17


def test_a_model_with_state_and_no_tokens_has_no_tokens_a_second():
    assert generation_of(untuned(overflowing())) is None


def test_a_refusal_is_a_finding_and_the_calls_are_still_timed(monkeypatch):
    def refuse(context, feed):
        raise halfstep.DataError("It takes one length.")

    monkeypatch.setattr(halfstep.Context, "run", refuse)
    result = halfstep.bench(shared_engine("spelled out"), rounds=6)
    assert result.engines[0].generation is None and result.engines[0].median_ms > 0
    assert "decoding-not-timed" in [finding.code for finding in result.findings]


def test_every_form_of_the_report_has_the_rates(tmp_path):
    engine, page = shared_engine("spelled out"), tmp_path / "report.html"
    result = halfstep.bench(engine, engine, rounds=6, report=page)
    for text in ("tokens/s and decodes", "Tokens through a context"):
        assert text in " ".join(terminal_text(result).split()) and text in page.read_text()
    first, second = (each["generation"]["decoding"] for each in json.loads(json_text(result))["engines"])
    assert first["speedup"] is None and second["speedup"] > 0 and len(second["speedup_interval"]) == 2
