"""Attention. A task packs one head's keys and values, then takes its queries a tile at a time, so that the scores
never leave the cache."""

import math
from dataclasses import dataclass, replace
from functools import partial

from halfstep.backends.cpu.codegen.code import CACHE_LINE, Pointer, Span, Value, Variable
from halfstep.backends.cpu.codegen.convert import convert
from halfstep.backends.cpu.codegen.formulas import Rendering
from halfstep.backends.cpu.codegen.maths import exp_of_negative
from halfstep.backends.cpu.kernels.batched import Multiplier, bind_right, with_batch
from halfstep.backends.cpu.kernels.blocking import Problem, cut, my_block
from halfstep.backends.cpu.kernels.epilogue import Access, Epilogue, bind
from halfstep.backends.cpu.kernels.staging import padded_length, stage_transposed, staged_pitch
from halfstep.backends.cpu.launch import Argument, KernelCode, KernelGenerator, Launch, Machine, only_tactic
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.ir.sizes.arithmetic import round_up
from halfstep.layers.expression import Formula
from halfstep.layers.kinds import Attention, Layer
from halfstep.layers.tensor import F32, I64


@dataclass(frozen=True)
class FusedAttention:
    multiplier: Multiplier
    weigher: Multiplier
    """For the values, whose heads may be narrower than a panel."""
    depth: int
    q: Access
    k: Access
    v: Access
    scores: Formula
    masks: tuple[Access, ...]
    zero_nan: bool
    epilogue: Epilogue

    def emit(self, code: KernelCode) -> None:
        multiplier, weigher, number = self.multiplier, self.weigher, code.number
        ukernel, tile, width = multiplier.ukernel, multiplier.tile, weigher.tile.columns
        depth, length, columns = code.value(self.depth, I64), number("length"), number("value_depth")
        keys, values, queries, weights = (
            (code.scratch + number(name)).of(ukernel.left) for name in ("keys", "values", "queries", "weights")
        )
        scores, sums = (code.scratch + number("scores")).of(F32), code.stack(F32, tile.rows * width)
        peaks, factors = (code.stack(F32, tile.rows) for _ in range(2))
        key_size, value_size = padded_length(depth, ukernel), padded_length(length, ukernel)
        outer, (first, end), _ = my_block(code, tile.rows)

        ukernel.begin(code)
        for column in code.range(0, length, tile.columns):
            key = partial(self._key, code, outer, column)
            stage_transposed(key, length - column, self.depth, keys + column * key_size, tile.columns, ukernel)
        for column in code.range(0, columns, width):
            weigher.stage_panel(self.v, outer, column, columns, length, values + column * value_size)
        for row in code.range(first, end, tile.rows):
            count = (end - row).at_most(tile.rows)
            multiplier.stage_rows(self.q, outer, row, count, depth, queries, number("query_pitch"))
            for column in code.range(0, length, tile.columns):
                panel, target = keys + column * key_size, scores + column
                multiplier.multiply(
                    queries, number("query_pitch"), count, depth, panel, length - column, target, number("score_pitch")
                )
            # Each loop's rows are independent, so the processor overlaps their chains of arithmetic.
            for i in code.range(count):
                (peaks + i).store(self._mask(code, outer, row + i, scores + i * number("score_pitch")))
            for i in code.range(count):
                self._prefetch_next_head(code, outer, row + i)
                source, target = scores + i * number("score_pitch"), weights + i * number("weight_pitch")
                (factors + i).store(code.value(1, F32) / self._exponentiate(code, source, peaks[i], target))
            for column in code.range(0, columns, width):
                panel = values + column * value_size
                weigher.multiply(weights, number("weight_pitch"), count, length, panel, columns - column, sums, width)
                for i in code.range(count):
                    self._normalise(sums + i * width, factors[i])
                weigher.finish(self.epilogue, outer, row, count, column, columns - column, sums)
        ukernel.end(code)

    def _prefetch_next_head(self, code: KernelCode, outer: Value, row: Value) -> None:
        """A head's rows are short and far apart, so the processor does not fetch them ahead by itself."""
        following, key = (outer + 1).at_most(code.number("outers") - 1), row.at_most(code.number("length") - 1)
        value = self.v.start(code, following) + key * code.number("v.stride")
        for start in (self.q.at(code, following, row), self.k.at(code, following, key), value):
            for offset in range(0, self.depth, CACHE_LINE // start.dtype.itemsize):
                (start + offset).prefetch()

    def _key(self, code: KernelCode, outer: Value, first: Value, index: Value) -> Pointer:
        return self.k.at(code, outer, (first + index).at_most(code.number("length") - 1))

    def _mask(self, code: KernelCode, outer: Value, row: Value, scores: Pointer) -> Value:
        """Turn a row of q @ k into scores, and give the highest. A NaN needs no care here: it will spoil the sum."""
        masks, width = [each.at(code, outer, row) for each in self.masks], 2 * code.isa.lanes
        peak = Variable(code.value(-math.inf, F32).spread(width))
        for lane, span in code.spans(code.number("length"), width):
            loaded = [each.load(mask, lane, span) for each, mask in zip(self.masks, masks, strict=True)]
            products = (scores + lane).load(Span(width))
            (x,) = Rendering(code, self.scores, loaded.__getitem__, products, span.mask).results()
            x = span.mask.choose(x, -math.inf) if span.mask else x
            if span.mask or len(self.scores.steps) > 1:
                (scores + lane).store(x, Span(width))
            peak.set(peak.get().at_least(x))
        return peak.get().fold(Value.at_least)

    def _exponentiate(self, code: KernelCode, scores: Pointer, peak: Value, weights: Pointer) -> Value:
        """Store the softmax's numerators, and give their sum. `_mask` has filled the last vector with -inf."""
        width = max(code.isa.lanes, self.multiplier.ukernel.k_multiple)
        total = Variable(code.value(0, F32).spread(width))
        for lane in code.range(0, code.number("length"), width):
            powers = exp_of_negative((scores + lane).load(Span(width)) - peak, 5 if weights.dtype == F32 else 3)
            (weights + lane).store(convert(powers, weights.dtype))
            total.set(total.get() + powers)
        return total.get().fold(Value.__add__)

    def _normalise(self, sums: Pointer, factor: Value) -> None:
        row = sums.load(Span(self.weigher.tile.columns)) * factor
        sums.store(factor.is_nan().choose(0, row) if self.zero_nan else row)


def _launches(placed: PlacedLayer, tactic: str, machine: Machine) -> list[Launch]:
    core, shape = placed.layer.core, placed.layer.shape
    assert isinstance(core, Attention)
    q, k, v = (with_batch(place, shape) for place in placed.inputs[:3])
    multiplier = Multiplier.of(q, k if k.dtype != q.dtype else v, machine.isa)
    ukernel, tile, size = multiplier.ukernel, multiplier.tile, multiplier.ukernel.left.itemsize
    (depth, length), columns, outer_axes = k.shape[-2:], shape[-1], len(shape) - 2
    depth = int(depth)
    pitches = {
        "query_pitch": staged_pitch(depth, ukernel),
        "weight_pitch": staged_pitch(length, ukernel),
        "score_pitch": round_up(length, max(tile.columns, 2 * machine.isa.lanes)) + 16,
    }
    arguments: dict[str, Argument] = {
        "outers": math.prod(shape[:-2]),
        "length": length,
        "value_depth": columns,
        **pitches,
    }
    masks = [place.broadcast((*shape[:-1], length)) for place in placed.inputs[3:] if place]
    weigher = replace(multiplier, in_stretches=ukernel.sums_in_stretches(v.dtype, length))
    kernel = FusedAttention(
        multiplier,
        weigher.narrowed(columns, machine.isa.lanes),
        depth,
        bind("q", q, outer_axes, arguments),
        bind("k", k.transposed([*range(outer_axes), outer_axes + 1, outer_axes]), outer_axes, arguments),
        bind_right("v", v, arguments),
        core.scores,
        tuple(bind(f"mask{index}", mask, outer_axes, arguments) for index, mask in enumerate(masks)),
        core.zero_nan,
        Epilogue.bound(placed, lambda place: place, outer_axes, arguments),
    )

    scratch = 0
    for name, nbytes in {
        "keys": round_up(depth, ukernel.k_multiple) * round_up(length, tile.columns) * size,
        "values": round_up(length, ukernel.k_multiple) * round_up(columns, tile.columns) * size,
        "queries": tile.rows * pitches["query_pitch"] * size,
        "weights": tile.rows * pitches["weight_pitch"] * size,
        "scores": tile.rows * pitches["score_pitch"] * 4,
    }.items():
        arguments[name], scratch = scratch, scratch + round_up(nbytes, 64) + 128
    cycles = length * ((depth + columns) / ukernel.macs_per_lane_cycle + 10) / machine.isa.lanes + 100
    problem = Problem(math.prod(shape[:-2]), shape[-2], 1, cycles, depth * size, length * (depth + columns) * size)
    blocks = cut(problem, tile, 1024, machine.workers_for(problem.cycles))
    return [Launch(kernel, arguments | blocks.arguments, blocks.tasks, problem.cycles, scratch)]


def _needs(layer: Layer) -> Needs:
    return Needs(-1, (Need(-1), Need(-2), Need(-1)) + (Need(-1, loose=True),) * (len(layer.inputs) - 3))


GENERATOR = KernelGenerator(_needs, only_tactic("attention"), _launches)
