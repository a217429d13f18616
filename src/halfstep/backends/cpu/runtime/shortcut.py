"""A whole call in one Python function, for a model so small that each line of Python shows in its time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from halfstep.backends.base import Shortcut
from halfstep.backends.cpu.runtime.program import CpuProgram
from halfstep.lowering.overflow import is_watched


def shortcut_to(program: CpuProgram, names: Sequence[str]) -> Shortcut | None:
    """None unless a call only copies its arrays in and out around one native call, which can report no failure."""
    layout = program.layout
    is_plain = program.is_all_native and all(layout.placed.inputs) and not (layout.size_program or layout.movable)
    if not is_plain or layout.indexed_layers or any(map(is_watched, layout.layers)):
        return None
    expected = [(name, each.shape, each.dtype) for name, each in zip(names, layout.network.inputs, strict=True)]
    count, threads, layer_loop, ndarray = len(expected), layout.calls[0].threads, layout.layer_loop, np.ndarray
    borrow, give_back = program.arenas.borrow, program.arenas.give_back

    def run(feed: Any) -> dict[str, np.ndarray] | None:
        if type(feed) is not dict or len(feed) != count:
            return None
        arena = borrow()
        try:
            if (call := arena.bindings.get(id(program))) is None:
                return None
            for position, view in call.copied_inputs:
                name, shape, dtype = expected[position]
                array = feed.get(name)
                if type(array) is not ndarray or array.dtype is not dtype or array.shape != shape:
                    return None
                view[...] = array
            if threads > 1:
                call.run_layers(call.address, threads)
            else:
                cursor = 0
                while cursor := layer_loop(call.address, 0, cursor):
                    pass
            results = {}
            for name, output, _ in call.outputs:
                results[name] = output.copy()  # type: ignore[union-attr]
            return results
        finally:
            give_back(arena)

    return run
