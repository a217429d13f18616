"""Makes an engine whose tactics are timed on its target."""

from contextlib import suppress
from dataclasses import replace

from halfstep.deadline import OutOfTimeError
from halfstep.ops.shapes import default_shapes
from halfstep.runtime.compiler import Compiler
from halfstep.runtime.engine import Engine
from halfstep.runtime.file import EngineFile
from halfstep.runtime.target import Target


def tune_engine(file: EngineFile, target: Target, seed: int = 0) -> Engine:
    """The engine with tactics timed for this target, unless time runs out. Those of other targets are kept."""
    from halfstep.runtime.tuning.tactics import tune
    from halfstep.runtime.tuning.timing_cache import TimingCache

    file = target.recorded_in(file)
    compiler = Compiler(file, target)
    network = compiler.first_network()
    if network is not None:
        name, metadata = compiler.backend.target, file.metadata
        tactics = metadata.tactics
        with suppress(OutOfTimeError):
            tactics = tactics | {name: tune(compiler.backend, network, TimingCache(target.timing_cache, name), seed)}
        shapes = default_shapes(file.graph, metadata.shapes)
        compiler.file = replace(file, metadata=replace(metadata, shapes=shapes, tactics=tactics))
    return Engine(compiler, network)
