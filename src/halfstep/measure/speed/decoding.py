"""Times engines that have state as they generate text: through a context, a prompt and then a token at a time."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from halfstep.data.tokens import input_roles, token_axis
from halfstep.errors import DataError
from halfstep.findings import Finding
from halfstep.ir.embedding_tables import most_positions
from halfstep.ir.graph import Feed, Graph, TensorSpec
from halfstep.ir.state import state_pairs
from halfstep.lowering.state.groups import Change, StatePlan
from halfstep.measure.figures import DecodingSpeed, TokenRate
from halfstep.measure.named_engines import NamedEngine
from halfstep.measure.speed.latency import SECONDS_EACH, compare_speed, rate_of
from halfstep.measure.statistics import MIN_ROUNDS
from halfstep.runtime.introspect import file_of
from halfstep.timer import Timing, collector_paused, turns

PROMPT_TOKENS, NEW_TOKENS = 128, 32
_MOST_ROUNDS = 60


@dataclass(frozen=True)
class _Text:
    """The calls of one generation. `start` has the inputs that stay the same, such as an encoder's results."""

    start: Feed
    prompt: Feed
    steps: list[Feed]
    batch: int
    prompt_length: int


def time_decoding(
    compared: Sequence[NamedEngine], feeds: Sequence[Feed]
) -> tuple[list[DecodingSpeed | None], list[Finding]]:
    """None for an engine that does not take tokens and keep state. Each gets a turn in every round."""
    speeds: list[DecodingSpeed | None] = [None] * len(compared)
    generations, findings = {}, []
    with collector_paused():
        for index, (named, feed) in enumerate(zip(compared, feeds, strict=True)):
            try:
                if text := _text_for(file_of(named.engine).graph, feed):
                    generations[index] = _Generation(named, text)
            except DataError as error:
                message = f"Tokens a second were not timed for {named.name}, as its context refused the calls. {error}"
                findings.append(Finding("decoding-not-timed", message, "Time your own loop around `context.run`."))
        if rivals := list(generations.values()):
            fitting = SECONDS_EACH * len(rivals) / sum(each.seconds for each in rivals)
            for rival in turns(min(max(MIN_ROUNDS, int(fitting)), _MOST_ROUNDS), len(rivals)):
                rivals[rival].take_turn()
    for index, generation in generations.items():
        speeds[index] = generation.speed(generations.get(0))
    return speeds, findings


class _Generation:
    def __init__(self, named: NamedEngine, text: _Text) -> None:
        """A first turn makes the context's programs and room, and is not counted."""
        self._name, self._text, self._context = named.name, text, named.engine.context(text.start)
        self._prompt, self._decoding = Timing([]), Timing([])
        self.take_turn()
        self.seconds = self._prompt.rounds.pop()[0] + self._decoding.rounds.pop()[0]

    def take_turn(self) -> None:
        self._context.reset()
        for timing, calls in ((self._prompt, [self._text.prompt]), (self._decoding, self._text.steps)):
            started = time.perf_counter()
            for feed in calls:
                self._context.run(feed)
            timing.rounds.append([time.perf_counter() - started])

    @property
    def _sizes(self) -> tuple[int, int, int]:
        return self._text.batch, self._text.prompt_length, len(self._text.steps)

    def speed(self, first: "_Generation | None") -> DecodingSpeed:
        """It is compared with the first engine if they did the same work."""
        baseline = first if first and first is not self and first._sizes == self._sizes else None
        batch, prompt_length, steps = self._sizes

        def rate(tokens: int, timing: Timing, rival: Timing | None) -> TokenRate:
            ratio = rival and compare_speed(("", self._name), rival, timing)
            speedup = (ratio.speedup, ratio.interval) if ratio else (None, None)
            return TokenRate(tokens, *rate_of(timing, batch * tokens), *speedup)

        return DecodingSpeed(
            batch,
            rate(prompt_length, self._prompt, baseline._prompt if baseline else None),
            rate(steps, self._decoding, baseline._decoding if baseline else None),
        )


def _text_for(graph: Graph, feed: Feed) -> _Text | None:
    """The prompt is as long as the feed's, unless that is one token. The model's limits may shorten the text."""
    if not state_pairs(graph):
        return None
    plan, roles = StatePlan(graph, (), appends_in_place=False), input_roles(graph.inputs)
    own = {roles[spec.name]: spec for spec in plan.inputs if not spec.name.startswith("encoder")}
    own = {role: own[role] for role in ("ids", "mask", "types", "positions") if role in own}
    if "ids" not in own:
        return None
    ids, axis = own["ids"], token_axis(own["ids"])
    limits = [most_positions(plan.graph, own["positions"].name if "positions" in own else None)]
    limits += [group.max_shape[group.length_axis or 0] for group in plan.groups if group.grows and group.max_shape]
    limits += [_most(own["mask"], token_axis(own["mask"]))] if "mask" in own else []
    room = min(filter(None, limits), default=None)

    given = feed[ids.name].shape[axis]
    length = given if given > 1 else min(PROMPT_TOKENS, _most(ids, axis) or PROMPT_TOKENS)
    steps = min(NEW_TOKENS, max(room // 2, 1)) if room else NEW_TOKENS
    length = min(length, max(room - steps, 1)) if room else length

    def along_tokens(spec: TensorSpec, values: np.ndarray) -> np.ndarray:
        rows = np.moveaxis(feed[spec.name], token_axis(spec), -1).shape[:-1]
        return np.moveaxis(np.broadcast_to(values, (*rows, len(values))), -1, token_axis(spec)).astype(spec.dtype, "C")

    tokens = np.resize(feed[ids.name], length + steps)

    def call(past: int, total: int) -> Feed:
        rows = {"ids": tokens[past:total], "mask": np.ones(total), "positions": np.arange(past, total)}
        return {spec.name: along_tokens(spec, rows.get(role, np.zeros(total - past))) for role, spec in own.items()}

    given_once = [spec for group in plan.groups if group.change is Change.NOTHING for spec in group.specs]
    others = [*plan.inputs, *([] if plan.switch else given_once)]
    start = {spec.name: feed[spec.name] for spec in others if spec not in own.values()}
    following = [call(past, past + 1) for past in range(length, length + steps)]
    return _Text(start, call(0, length), following, feed[ids.name].size // given, length)


def _most(spec: TensorSpec, axis: int) -> int | None:
    size = spec.shape[axis] if spec.shape else None
    return size if isinstance(size, int) else spec.max_shape[axis] if spec.max_shape else None
