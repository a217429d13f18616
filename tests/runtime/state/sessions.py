"""Random uses of a context, each checked against feeding the state by hand."""

import copy

import numpy as np
import pytest

from tests.models import relative_error
from tests.runtime.state.decoders import VOCABULARY, WINDOW, ByHand, feed_for, start_for

_ACTIONS = "run", "run", "run", "copy", "truncate", "reorder", "restart"


def step(context, count=1, batch=1):
    return context.run(feed_for(context, np.arange(batch * count).reshape(batch, count) % 7))["logits"]


def assert_fails_and_keeps_its_state(context, action, error, message):
    before, length = context.state(), context.length
    with pytest.raises(error, match=message):
        action()
    assert context.length == length
    np.testing.assert_equal(context.state(), before)


def check_session(name, engine, seed, steps, tolerance=1e-5, twin=None):
    """`twin` is an engine of the same model on which the state is fed by hand."""
    random, batch = np.random.default_rng(seed), 2
    start = start_for(engine, batch, random)
    context, hand, left = engine.context(start), ByHand(twin or engine, batch, start), []

    def run(context, hand, batch):
        most = 1 if name == "group query" and batch > 1 and context.length else 3
        feed = feed_for(context, random.integers(0, VOCABULARY, (batch, random.integers(1, most + 1))))
        before, outputs = context.length, context.run(feed)
        assert [*outputs] == ["logits"] and relative_error(outputs["logits"], hand.run(feed)) < tolerance
        assert context.length == (0 if name == "recurrent" else before + feed["input_ids"].shape[1])

    for action in ("run", *random.choice(_ACTIONS, steps), "run"):
        can_be_cut = name != "recurrent" and (name != "window" or context.length <= WINDOW)
        if action == "run":
            run(context, hand, batch)
        elif action == "copy":
            left.append((context, copy.copy(hand), batch))
            context = context.copy()
        elif action == "truncate" and can_be_cut:
            context.truncate(length := random.integers(context.length + 1))
            hand.take("past", np.arange(length))
        elif action == "reorder":
            context.reorder(rows := random.integers(0, batch, random.integers(1, 4)))
            hand.take("batch", rows)
            batch = len(rows)
        elif action == "restart" and can_be_cut:
            context = engine.context(context.state())
    state = context.state()
    assert state.keys() == hand.state.keys()
    assert all(relative_error(state[each], hand.state[each]) < tolerance for each in state)
    for earlier in left:
        run(*earlier)
