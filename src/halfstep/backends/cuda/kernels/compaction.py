"""The coordinates of a mask's true elements. One kernel counts them in each block, and a second writes them out."""

from halfstep.backends.cuda.kernels.generator import KernelGenerator, only_tactic
from halfstep.backends.cuda.launch import Launch, Machine
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Walk, block_walk, digits
from halfstep.backends.cuda.values import Value, arange, call, cast, where
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import Strided, allocate
from halfstep.ir.sizes.arithmetic import divide_up
from halfstep.layers.tensor import I32

_BLOCK, _COUNTS_AT_ONCE = 1024, 512


def _flags(source: Source, mask: Strided, size: int) -> tuple[Walk, Value]:
    walk = block_walk(source, source.program * _BLOCK, _BLOCK, (), source.size_value(size))
    return walk, source.let(source.load(source.pointer(mask) + walk.position, walk.mask, 0).to(I32))


def _launches(placed: PlacedLayer, tactic: None, machine: Machine) -> list[Launch]:
    (mask,), (result,), size = placed.inputs, placed.outputs, placed.layer.inputs[0].size
    assert mask and result
    blocks = divide_up(size, _BLOCK)
    counts = allocate((blocks,), I32, (0,))

    counting = Source("count_true", machine, placed.places)
    counting.store(
        counting.pointer(counts) + counting.program, call("tl.sum", _flags(counting, mask, size)[1], 0), None
    )

    source = Source("compaction", machine, placed.places)
    before, total = source.full(0, I32), source.full(0, I32)
    with source.loop(0, source.size(blocks), _COUNTS_AT_ONCE) as first:
        others = source.let(first + arange(_COUNTS_AT_ONCE))
        theirs = source.load(source.pointer(counts) + others, others < source.size(blocks), 0)
        source.increase(before, call("tl.sum", where(others < source.program, theirs, 0), 0))
        source.increase(total, call("tl.sum", theirs, 0))
    walk, flags = _flags(source, mask, size)
    slots, zeros = source.let(before + call("tl.cumsum", flags, 0) - 1), source.full(0, I32, (_BLOCK,))
    assert walk.mask
    for axis, coordinate in enumerate(digits(source, walk.position, mask.shape)):
        row = source.let(source.pointer(result) + source.size(axis * result.strides[0]))
        source.store(row + slots, cast(zeros + coordinate, I32), flags > 0)
        source.store(row + walk.position, zeros, walk.mask & (walk.position >= total))
        with source.when(source.program.equals(0)):
            source.store(row + source.size(size), total, None)
    return [counting.launch(blocks), source.launch(blocks)]


GENERATOR = KernelGenerator(lambda layer: Needs(-1, (Need(dense=True),)), only_tactic("compaction"), _launches)
