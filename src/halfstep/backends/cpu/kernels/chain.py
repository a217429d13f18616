"""The kernel of a chain: a task runs, one after another, the launches of one band of one sample."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from halfstep.backends.cpu.codegen.code import CACHE_LINE, Variable
from halfstep.backends.cpu.launch import Argument, KernelCode, Launch
from halfstep.backends.cpu.runtime.layer_loop import add_atomically, address_of, call_kernel, cycle_count
from halfstep.backends.strided import Buffer, Strided
from halfstep.ir.sizes.arithmetic import round_up
from halfstep.layers.tensor import I64


class _Head(IntEnum):
    """The words before each launch's arguments."""

    KERNEL = 0
    TASKS = 1
    LAYER = 2
    ARGUMENTS = 3


class Band(NamedTuple):
    """The first sample's launches, each with its layer's place in the chain.

    `own` has, for each buffer in scratch memory, where its first byte would lie if all of it were there.
    """

    launches: list[tuple[int, Launch]]
    own: dict[Buffer, int]
    own_bytes: int


@dataclass(frozen=True)
class Banded:
    """Scratch memory holds one launch's arguments, the band's own tensors, and then that launch's scratch memory."""

    def emit(self, code: KernelCode) -> None:
        number, ticks = code.number, code.pointer("ticks")
        sample, band = code.task // number("bands"), code.task % number("bands")
        words, arguments = code.block("words"), code.scratch.of(I64)
        own, scratch = (address_of(code.scratch + number(name)) for name in ("own", "scratch"))
        cursor = Variable(code.pointer("starts")[band])
        with code.repeat_while(lambda: cursor.get() < code.pointer("starts")[band + 1]):
            head, first, started = words + cursor.get(), cursor.get() + len(_Head), cycle_count(code)
            for index in code.range(first, first + head[_Head.ARGUMENTS]):
                moved = code.pointer("sample_steps")[index] * sample + code.pointer("is_own")[index] * own
                (arguments + (index - first)).store(words[index] + moved)
            for task in code.range(head[_Head.TASKS]):
                call_kernel(head[_Head.KERNEL], arguments, task, scratch)
            with code.when(ticks[0] > 0):
                add_atomically(ticks + head[_Head.LAYER] + 1, cycle_count(code) - started)
            cursor.set(first + head[_Head.ARGUMENTS])


def launch(bands: Sequence[Band], samples: int, sample_strides: Mapping[Buffer, int], ticks: np.ndarray) -> Launch:
    """While `ticks` starts with 1, the kernel adds each layer's cycles to the entries after that."""
    words: list[Argument] = []
    sample_steps, is_own, starts = [], [], [0]
    for band in bands:
        for layer, each in band.launches:
            arguments = list(each.all_arguments.values())
            for word in (each, each.tasks, layer, len(arguments), *arguments):
                place = word if isinstance(word, Strided) else None
                start = band.own.get(place.buffer) if place else None
                words.append(word if place is None or start is None else start + place.offset * place.dtype.itemsize)
                sample_steps.append(
                    sample_strides.get(place.buffer, 0) * place.dtype.itemsize if place and start is None else 0
                )
                is_own.append(start is not None)
        starts.append(len(words))

    launches = [each for band in bands for _, each in band.launches]
    own = round_up(8 * max(len(each.all_arguments) for each in launches), CACHE_LINE)
    scratch = own + round_up(max(band.own_bytes for band in bands), CACHE_LINE)
    tables = {"starts": starts, "sample_steps": sample_steps, "is_own": is_own}
    named: dict[str, Argument] = {"bands": len(bands), "words": words, "own": own, "scratch": scratch, "ticks": ticks}
    named |= {name: np.array(table, I64) for name, table in tables.items()}
    cycles = samples * sum(each.cycles for each in launches)
    return Launch(Banded(), named, samples * len(bands), cycles, scratch + max(each.scratch for each in launches))
