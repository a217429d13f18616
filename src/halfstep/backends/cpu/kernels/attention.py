"""Attention. A task packs one head's keys and values, then takes its queries a tile at a time, so that the scores
never leave the cache."""

import math
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from halfstep.backends.cpu.code import CACHE_LINE, Pointer, Value
from halfstep.backends.cpu.kernels.batched import Multiplier, bind_right, with_batch
from halfstep.backends.cpu.kernels.blocking import Problem, cut
from halfstep.backends.cpu.kernels.epilogue import Access, Epilogue, bind
from halfstep.backends.cpu.kernels.gemm import my_block
from halfstep.backends.cpu.kernels.planner import Planner, only_tactic
from halfstep.backends.cpu.kernels.products import staged_pitch
from halfstep.backends.cpu.kernels.rows import RowPasses, row_passes
from halfstep.backends.cpu.kernels.staging import clear_padding, padded_length, stage_transposed
from halfstep.backends.cpu.launch import Argument, KernelCode, Launch, Machine, round_up
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.layers.expression import apply, cast, softmax
from halfstep.layers.formula import Formula, flatten, unflatten
from halfstep.layers.kinds import Attention, Layer
from halfstep.layers.tensor import F32, I64, Tensor


@dataclass(frozen=True)
class FusedAttention:
    multiplier: Multiplier
    depth: int
    q: Access
    k: Access
    v: Access
    weights: Formula
    """From a row of q @ k to its softmax."""
    masks: tuple[Access, ...]
    epilogue: Epilogue

    @property
    def passes(self) -> RowPasses:
        return row_passes(self.weights, tuple(each.by_lane for each in self.masks))

    def emit(self, code: KernelCode) -> None:
        multiplier, number = self.multiplier, code.number
        product, tile = multiplier.product, multiplier.tile
        depth, length, columns = code.value(self.depth, I64), number("length"), number("value_depth")
        keys, values, queries, weights = (
            (code.scratch + number(name)).of(product.left) for name in ("keys", "values", "queries", "weights")
        )
        scores, sums = (code.scratch + number("scores")).of(F32), code.stack(F32, tile.rows * tile.columns)
        key_size, value_size = padded_length(depth, product), padded_length(length, product)
        outer, (first, end), _ = my_block(code, tile.rows)

        product.begin(code)
        for column in code.range(0, length, tile.columns):
            stage_transposed(
                partial(self._key, code, outer, column), self.depth, keys + column * key_size, tile.columns, product
            )
        for column in code.range(0, columns, tile.columns):
            multiplier.stage_panel(self.v, outer, column, columns, length, values + column * value_size)
        for row in code.range(first, end, tile.rows):
            count = (end - row).at_most(tile.rows)
            multiplier.stage_rows(self.q, outer, row, count, depth, queries, number("query_pitch"))
            for column in code.range(0, length, tile.columns):
                panel, target = keys + column * key_size, scores + column
                multiplier.multiply(
                    queries, number("query_pitch"), count, depth, panel, length - column, target, number("score_pitch")
                )
            for i in code.range(count):
                self._prefetch_next_head(code, outer, row + i)
                self._softmax(
                    code, outer, row + i, scores + i * number("score_pitch"), weights + i * number("weight_pitch")
                )
            for column in code.range(0, columns, tile.columns):
                panel = values + column * value_size
                multiplier.multiply(
                    weights, number("weight_pitch"), count, length, panel, columns - column, sums, tile.columns
                )
                multiplier.finish(self.epilogue, outer, row, count, column, columns - column, sums)
        product.end(code)

    def _prefetch_next_head(self, code: KernelCode, outer: Value, row: Value) -> None:
        """A head's rows are short and far apart, so the processor does not fetch them ahead by itself."""
        following, key = (outer + 1).at_most(code.number("outers") - 1), row.at_most(code.number("length") - 1)
        value = self.v.start(code, following) + key * code.number("v.stride")
        for start in (self.q.at(code, following, row), self.k.at(code, following, key), value):
            for offset in range(0, self.depth, CACHE_LINE // start.dtype.itemsize):
                (start + offset).prefetch(level=2)

    def _key(self, code: KernelCode, outer: Value, first: Value, index: Value) -> Pointer:
        return self.k.at(code, outer, (first + index).at_most(code.number("length") - 1))

    def _softmax(self, code: KernelCode, outer: Value, row: Value, scores: Pointer, weights: Pointer) -> None:
        masks = [(each.at(code, outer, row), each.by_lane) for each in self.masks]
        length = code.number("length")
        self.passes.emit(
            length, 2 * code.isa.lanes, masks, [(weights, True)], code.scratch + code.number("kept"), scores
        )
        clear_padding(weights + length, self.multiplier.product)


@lru_cache(maxsize=64)
def _weights_formula(core: Attention, dtype: np.dtype) -> tuple[Formula, list[int]]:
    """The formula, and which of the scores' operands each of its own is."""
    stand_ins = [Tensor("", (), step.dtype) for step in core.scores.steps if step.op == "load"]
    (scores,) = unflatten(core.scores, stand_ins, (2,))
    weights = softmax(scores)
    formula, operands = flatten(
        [cast(apply("where", apply("is_nan", weights), 0, weights) if core.zero_nan else weights, dtype)]
    )
    return formula, [stand_ins.index(operand) for operand in operands]


def _launch(placed: PlacedLayer, tactic: str, machine: Machine) -> Launch:
    core, shape = placed.layer.core, placed.layer.shape
    assert isinstance(core, Attention)
    q, k, v = (with_batch(place, shape) for place in placed.inputs[:3])
    multiplier = Multiplier.of(q, k if k.dtype != q.dtype else v, machine.isa)
    product, tile, size = multiplier.product, multiplier.tile, multiplier.product.left.itemsize
    (depth, length), columns, outer_axes = k.shape[-2:], shape[-1], len(shape) - 2
    pitches = {
        "query_pitch": staged_pitch(depth, product),
        "weight_pitch": staged_pitch(length, product),
        "score_pitch": round_up(length, tile.columns) + 16,
    }
    arguments: dict[str, Argument] = {
        "outers": math.prod(shape[:-2]),
        "length": length,
        "value_depth": columns,
        **pitches,
    }
    formula, picked = _weights_formula(core, product.left)
    masks = [place.broadcast((*shape[:-1], length)) for place in placed.inputs[3:] if place]
    kernel = FusedAttention(
        multiplier,
        depth,
        bind("q", q, outer_axes, arguments),
        bind("k", k.transposed([*range(outer_axes), outer_axes + 1, outer_axes]), outer_axes, arguments),
        bind_right("v", v, arguments),
        formula,
        tuple(bind(f"mask{index}", masks[index], outer_axes, arguments) for index in picked),
        Epilogue.bound(placed, lambda place: place, outer_axes, arguments),
    )

    scratch = 0
    for name, nbytes in {
        "keys": round_up(depth, product.k_multiple) * round_up(length, tile.columns) * size,
        "values": round_up(length, product.k_multiple) * round_up(columns, tile.columns) * size,
        "queries": tile.rows * pitches["query_pitch"] * size,
        "weights": tile.rows * pitches["weight_pitch"] * size,
        "scores": tile.rows * pitches["score_pitch"] * 4,
        "kept": kernel.passes.scratch_bytes(length),
    }.items():
        arguments[name], scratch = scratch, scratch + round_up(nbytes, 64) + 128
    cycles = length * ((depth + columns) / product.macs_per_lane_cycle + 20) / machine.isa.lanes + 100
    problem = Problem(math.prod(shape[:-2]), shape[-2], 1, cycles, depth * size, length * (depth + columns) * size)
    blocks = cut(problem, tile, 1024, machine.workers_for(problem.cycles))
    return Launch(kernel, arguments | blocks.arguments, blocks.tasks, problem.cycles, scratch)


def _needs(layer: Layer) -> Needs:
    return Needs(-1, (Need(-1), Need(-2), Need(-1)) + (Need(-1, loose=True),) * (len(layer.inputs) - 3))


PLANNER = Planner(_needs, only_tactic("attention"), _launch)
