"""Attention for many queries. A task packs one head's keys and values, then takes its queries a tile at a time, so that
the scores never leave the cache."""

import math
from dataclasses import dataclass, replace
from functools import partial

from halfstep.backends.cpu.codegen.code import CACHE_LINE, Pointer, Span, Value, Variable
from halfstep.backends.cpu.kernels.attention import hidden_keys
from halfstep.backends.cpu.kernels.attention.heads import Heads, Operands, row_at
from halfstep.backends.cpu.kernels.attention.softmax import exponentiate, normalised
from halfstep.backends.cpu.kernels.batched import Multiplier
from halfstep.backends.cpu.kernels.blocking import Problem, cut, my_block
from halfstep.backends.cpu.kernels.staging import padded_length, stage_transposed, staged_pitch
from halfstep.backends.cpu.launch import Argument, KernelCode, Launch, Machine
from halfstep.ir.sizes.arithmetic import round_up
from halfstep.layers.tensor import F32, I64


@dataclass(frozen=True)
class PackedAttention:
    multiplier: Multiplier
    weigher: Multiplier
    """For the values, whose heads may be narrower than a panel."""
    depth: int
    operands: Operands
    skips_hidden_keys: bool

    def emit(self, code: KernelCode) -> None:
        multiplier, weigher, number = self.multiplier, self.weigher, code.number
        q, _, v, masked, zero_nan, epilogue = self.operands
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
            weigher.stage_panel(v, outer, column, columns, length, values + column * value_size)
        bound = self._product_bound(code, outer, first, end) if self.skips_hidden_keys else None
        for row in code.range(first, end, tile.rows):
            count = (end - row).at_most(tile.rows)
            seen = self._visible_keys(code, outer, row, count, bound) if bound else length
            multiplier.stage_rows(q, outer, row, count, depth, queries, number("query_pitch"))
            for column in code.range(0, seen, tile.columns):
                panel, target = keys + column * key_size, scores + column
                multiplier.multiply(
                    queries, number("query_pitch"), count, depth, panel, seen - column, target, number("score_pitch")
                )
            # Each loop's rows are independent, so the processor overlaps their chains of arithmetic.
            for i in code.range(count):
                products = scores + i * number("score_pitch")
                (peaks + i).store(masked.apply(code, outer, row + i, code.value(0, I64), seen, products))
            for i in code.range(count):
                self._prefetch_next_head(code, outer, row + i)
                source, target = scores + i * number("score_pitch"), weights + i * number("weight_pitch")
                total = exponentiate(source, seen, peaks[i], target, max(code.isa.lanes, ukernel.k_multiple))
                (factors + i).store(code.value(1, F32) / total)
            for column in code.range(0, columns, width):
                panel = values + column * value_size
                weigher.multiply(weights, number("weight_pitch"), count, seen, panel, columns - column, sums, width)
                for i in code.range(count):
                    (sums + i * width).store(normalised((sums + i * width).load(Span(width)), factors[i], zero_nan))
                weigher.finish(epilogue, outer, row, count, column, columns - column, sums)
        ukernel.end(code)

    def _product_bound(self, code: KernelCode, outer: Value, first: Value, end: Value) -> Value:
        """It is found only if the first row seems to hide something, and is otherwise infinite."""
        q, k, v, masked, _, _ = self.operands
        length, bound = code.number("length"), Variable(code.value(math.inf, F32))
        with code.when((length > code.isa.lanes) & hidden_keys.may_hide_last_key(code, masked, outer, first)):
            queries, keys, values = (hidden_keys.Magnitude(code) for _ in range(3))
            for row in code.range(first, end):
                queries.see(q.at(code, outer, row), self.depth)
            for key in code.range(length):
                keys.see(row_at(code, k, outer, key), self.depth)
                values.see(row_at(code, v, outer, key), code.number("value_depth"))
            bound.set(hidden_keys.product_bound(self.depth, queries, keys, values))
        return bound.get()

    def _visible_keys(self, code: KernelCode, outer: Value, first: Value, count: Value, bound: Value) -> Value:
        seen = Variable(code.number("length"))
        with code.when(bound < math.inf):
            seen.set(code.value(0, I64))
            alike = code.number("rows_masked_alike")
            for row in code.range(first - first % alike, first + count, alike):
                seen.set(seen.get().at_least(hidden_keys.visible_keys(code, self.operands.scores, outer, row, bound)))
        return seen.get()

    def _prefetch_next_head(self, code: KernelCode, outer: Value, row: Value) -> None:
        """A head's rows are short and far apart, so the processor does not fetch them ahead by itself."""
        q, k, v, *_ = self.operands
        following, key = (outer + 1).at_most(code.number("outers") - 1), row.at_most(code.number("length") - 1)
        for start in (q.at(code, following, row), row_at(code, k, following, key), row_at(code, v, following, key)):
            for offset in range(0, self.depth, CACHE_LINE // start.dtype.itemsize):
                (start + offset).prefetch()

    def _key(self, code: KernelCode, outer: Value, first: Value, index: Value) -> Pointer:
        return row_at(code, self.operands.k, outer, (first + index).at_most(code.number("length") - 1))


def launch(heads: Heads, machine: Machine) -> Launch:
    q, k, v, depth, length, columns = heads.q, heads.k, heads.v, heads.depth, heads.length, heads.columns
    multiplier = Multiplier.of(q, k if k.dtype != q.dtype else v, machine.isa)
    ukernel, tile, size = multiplier.ukernel, multiplier.tile, multiplier.ukernel.left.itemsize
    pitches = {
        "query_pitch": staged_pitch(depth, ukernel),
        "weight_pitch": staged_pitch(length, ukernel),
        "score_pitch": round_up(length, max(tile.columns, 2 * machine.isa.lanes)) + 16,
    }
    arguments: dict[str, Argument] = {**pitches, "rows_masked_alike": heads.rows_masked_alike}
    weigher = replace(multiplier, in_stretches=ukernel.sums_in_stretches(v.dtype, length))
    weigher, operands = weigher.narrowed(columns, machine.isa.lanes), heads.bound(arguments)
    kernel = PackedAttention(multiplier, weigher, depth, operands, hidden_keys.can_hide(operands.scores))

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
    problem = Problem(heads.outers, heads.rows, 1, cycles, depth * size, length * (depth + columns) * size)
    blocks = cut(problem, tile, 1024, machine.workers_for(problem.cycles))
    return Launch(kernel, arguments | blocks.arguments, blocks.tasks, problem.cycles, scratch)
