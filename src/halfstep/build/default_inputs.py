"""Building with data that overrides an input's default: the input is an ordinary one until the engine is finished."""

from dataclasses import replace

from halfstep.build.pipeline import Builder
from halfstep.data.dataset import Dataset
from halfstep.ir.default_inputs import overridable, with_defaults_fed
from halfstep.runtime import fingerprint
from halfstep.runtime.engine import Engine, open_engine
from halfstep.runtime.file import EngineFile
from halfstep.runtime.introspect import file_of


def fed_by(builder: Builder, dataset: Dataset) -> Builder:
    return replace(builder, file=replace(builder.file, graph=with_defaults_fed(builder.graph, dataset.array_names)))


def with_defaults_restored(engine: Engine, original: Builder) -> Engine:
    """`original` is the builder as it was before `fed_by`. The engine keeps its tactics."""
    file = file_of(engine)
    graph, metadata = file.graph, file.metadata
    fed = {spec.name for spec in graph.inputs} & {spec.name for spec in overridable(original.graph)}
    if not fed:
        return engine
    graph = replace(
        graph,
        inputs=tuple(spec for spec in graph.inputs if spec.name not in fed),
        constants={**graph.constants, **{name: original.graph.constants[name] for name in sorted(fed)}},
        defaults=original.graph.defaults,
    )
    metadata = replace(
        metadata,
        shapes={name: shape for name, shape in metadata.shapes.items() if name not in fed},
        evidence={key: value for key, value in metadata.evidence.items() if key != fingerprint.KEY},
    )
    restored = open_engine(EngineFile(graph, metadata), original.target)
    fingerprint.attach_fingerprint(restored)
    return restored
