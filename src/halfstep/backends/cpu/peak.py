"""The most that this machine can multiply and read in a second, measured on the threads that run the layers."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from halfstep.backends.base import Program
from halfstep.backends.cpu.codegen.code import Span, Variable, opaque
from halfstep.backends.cpu.isa import Isa
from halfstep.backends.cpu.kernels.amx import AmxMicrokernel, on_tiles
from halfstep.backends.cpu.kernels.blocked.launches import arithmetic_of
from halfstep.backends.cpu.kernels.clipped import CLIPPED
from halfstep.backends.cpu.kernels.inner_product import INNER_PRODUCT
from halfstep.backends.cpu.kernels.microkernel import FLOAT, WORDS, Microkernel
from halfstep.backends.cpu.kernels.tactics import microkernels_for
from halfstep.backends.cpu.kernels.winograd import launches as winograd
from halfstep.backends.cpu.launch import Argument, Kernel, KernelCode, Launch
from halfstep.backends.cpu.runtime.launch_table import LaunchTable, Scheduled
from halfstep.backends.cpu.runtime.program import CpuProgram
from halfstep.backends.cpu.runtime.thread_pool import borrow_team, native_loop
from halfstep.backends.cpu.weights import aligned_bytes
from halfstep.ir.graph import Shape
from halfstep.layers.kinds import BlockedMatMul, Convolution, Depthwise, Layer
from halfstep.layers.tensor import BYTES, I32

_BURST_CYCLES = 4e6
_BURST_BYTES = 32 << 20
_INTERRUPTED = 1.5  # A burst that takes this many times as long as the one before lost its core to another process.
_TILE_VALUES = 16 * 16
_VECTORS_READ = 8
_RESULT_BYTES = 4 * _TILE_VALUES * 4


@dataclass(frozen=True)
class RegisterPeak:
    """Multiplies into so many separate sums that none waits for the one before, and loads nothing."""

    ukernel: Microkernel

    def macs_per_turn(self, isa: Isa) -> int:
        return _sum_count(isa) * isa.lanes * self.ukernel.k_multiple

    def emit(self, code: KernelCode) -> None:
        ukernel, lanes = self.ukernel, code.isa.lanes
        values = code.pointer("values", ukernel.left)
        # Operands that differ from one instruction to the next draw the power that real data does.
        a, b = (Variable((values + 64 * each).load(Span(lanes * ukernel.depth))) for each in range(2))
        sums = [Variable(code.value(0, ukernel.sums).spread(lanes)) for _ in range(_sum_count(code.isa))]
        for _ in code.range(code.number("turns")):
            for index, total in enumerate(sums):
                left, right = (a, b) if index % 2 or code.isa.has("neon") else (b, a)
                left.set(opaque(left.get()))
                total.set(ukernel.unloaded_step(total.get(), left.get(), right.get()))
                if code.isa.has("neon"):  # LLVM would put off the additions, and run out of registers.
                    total.set(opaque(total.get()))
        for index, total in enumerate(sums):
            (code.scratch.of(ukernel.sums) + index * lanes).store(total.get())


@dataclass(frozen=True)
class TilePeak:
    """AMX: two tiles of A and two of B into four of sums, which hides the latency of each."""

    ukernel: AmxMicrokernel

    def macs_per_turn(self, isa: Isa) -> int:
        return 4 * _TILE_VALUES * self.ukernel.k_multiple

    def emit(self, code: KernelCode) -> None:
        self.ukernel.begin(code)
        for tile in range(4):
            on_tiles(code, "tilezero", [tile])
            on_tiles(code, "tileloadd64", [4 + tile], code.pointer("values", I32) + tile * _TILE_VALUES, 16)
        for _ in code.range(code.number("turns")):
            for tile in range(4):
                on_tiles(code, self.ukernel.instruction, [tile, 4 + tile // 2, 6 + tile % 2])
        for tile in range(4):
            on_tiles(code, "tilestored64", [tile], code.scratch.of(I32) + tile * _TILE_VALUES, 16)
        self.ukernel.end(code)


@dataclass(frozen=True)
class Reader:
    """Each task reads its own part of the values, again and again, as several streams at once."""

    def emit(self, code: KernelCode) -> None:
        lanes, length = code.isa.lanes, code.number("stream_length")
        first = code.pointer("values", I32) + code.task * length * (_VECTORS_READ // 2)
        sums = [Variable(code.value(0, I32).spread(lanes)) for _ in range(_VECTORS_READ)]
        for _ in code.range(code.number("turns")):
            for offset in code.range(0, length, 2 * lanes):
                for index, total in enumerate(sums):
                    at = first + length * (index // 2) + offset + index % 2 * lanes
                    total.set(opaque(total.get() + at.load(Span(lanes))))
        for index, total in enumerate(sums):
            (code.scratch.of(I32) + index * lanes).store(total.get())


def _sum_count(isa: Isa) -> int:
    """SSE's instructions overwrite an operand, so it needs more registers for copies."""
    return isa.registers * 3 // 4 if isa.has("avx2") or isa.has("neon") else 8


class Probe:
    """Runs a kernel for a few milliseconds, one task on each thread, and gives its work for each second."""

    def __init__(self, kernel: Kernel, arguments: dict[str, Argument], task_work: int, isa: Isa, threads: int) -> None:
        self._work, self._threads = task_work * threads, threads
        self._scratch, self._table = aligned_bytes(_RESULT_BYTES * threads), LaunchTable(isa, {}, 0, _RESULT_BYTES)
        self._call = self._table.add([Scheduled(0, Launch(kernel, arguments, threads, 1), threads)])
        self._words = self._table.words()
        self._words[self._table.in_arena] += self._scratch.ctypes.data

    def __call__(self) -> float:
        run, address = native_loop(), self._words.ctypes.data + 8 * self._call.start
        team = borrow_team(self._threads) if self._threads > 1 else None

        def burst() -> float:
            started = time.perf_counter()
            run(address, team.address if team else 0, 0)
            return time.perf_counter() - started

        try:
            first, second = burst(), burst()  # The first wakes the threads, fills the caches and lets the clock settle.
        finally:
            if team:
                team.give_back()
        return self._work / (first if second > _INTERRUPTED * first else second)


def peak_kernel(ukernel: Microkernel) -> RegisterPeak | TilePeak:
    return TilePeak(ukernel) if isinstance(ukernel, AmxMicrokernel) else RegisterPeak(ukernel)


def compute_probe(ukernel: Microkernel, isa: Isa, threads: int) -> Probe:
    """In multiply-adds a second."""
    kernel, rng = peak_kernel(ukernel), np.random.default_rng(0)
    size = _RESULT_BYTES // ukernel.left.itemsize
    noise = rng.uniform(-1, 1, size) if ukernel.sums != I32 else rng.integers(0, 256, size) - 128
    values = noise.astype(ukernel.left if ukernel.left not in BYTES else np.int8)
    turns = int(_BURST_CYCLES * ukernel.macs_per_lane_cycle * isa.lanes / kernel.macs_per_turn(isa))
    return Probe(kernel, {"values": values, "turns": turns}, turns * kernel.macs_per_turn(isa), isa, threads)


def bandwidth_probes(sizes: Sequence[int], isa: Isa, threads: int) -> list[Probe]:
    """In bytes a second, for data of each size that is read over and over, and so stays in any cache that holds it."""
    step = _VECTORS_READ * isa.lanes * 4
    shares = [max(size // threads // step, 1) * step for size in sizes]
    values = aligned_bytes(max(shares, default=0) * threads)
    values[:] = 1  # Pages that were never written are all one page.

    def probe(share: int) -> Probe:
        turns = max(1, _BURST_BYTES // share)
        arguments: dict[str, Argument] = {
            "values": values,
            "turns": turns,
            "stream_length": share // 4 // (_VECTORS_READ // 2),
        }
        return Probe(Reader(), arguments, turns * share, isa, threads)

    return [probe(share) for share in shares]


def multiplies_of(layer: Layer, tactic: str, isa: Isa) -> tuple[Microkernel, float]:
    """What a layer multiplies with, and how often. Winograd's patches take fewer multiplies than direct convolution."""
    if isinstance(layer.core, BlockedMatMul):
        return arithmetic_of(layer, isa).ukernel, layer.macs
    ukernels = microkernels_for(layer.inputs[0].dtype, layer.inputs[1].dtype, isa)
    unnamed = FLOAT if isinstance(layer.core, Depthwise) else ukernels[0]
    words = [word.partition("x")[0] for word in tactic.split("_")]  # A folded microkernel has its plain one's peak.
    ukernel = next((each for each in (*ukernels, FLOAT, WORDS, CLIPPED, INNER_PRODUCT) if each.name in words), unnamed)
    if isinstance(layer.core, Convolution):
        return ukernel, layer.macs * winograd.share_of_multiplies(layer, tactic, isa)
    return ukernel, layer.macs


class CpuLimits:
    def __init__(self, isa: Isa, threads: int) -> None:
        self.name, self._isa, self._threads = isa.name, isa, threads
        self._microkernels: dict[str, Microkernel] = {}

    def multiplies(self, layer: Layer, tactic: str) -> tuple[str, float]:
        ukernel, macs = multiplies_of(layer, tactic, self._isa)
        self._microkernels[ukernel.name] = ukernel
        return ukernel.name, macs

    def computed_shapes(self, program: Program) -> Sequence[Shape]:
        assert isinstance(program, CpuProgram)
        return program.computed_shapes

    def compute_probe(self, kind: str) -> Probe:
        return compute_probe(self._microkernels[kind], self._isa, self._threads)

    def bandwidth_probes(self, sizes: Sequence[int]) -> list[Probe]:
        return bandwidth_probes(sizes, self._isa, self._threads)
