"""The inputs that `bench` times each engine on."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from halfstep.arguments.data import find_task, open_data
from halfstep.arguments.engines import Source, shared_graph
from halfstep.arguments.options import BenchOptions
from halfstep.data.batching import batching_by_shapes
from halfstep.data.preprocessing import Normalisation
from halfstep.errors import DataError, UsageError
from halfstep.findings import Finding
from halfstep.ir.feeds import paired_names, shapes_of
from halfstep.ir.graph import Feed, Graph, Shape
from halfstep.ops.shapes import default_shapes
from halfstep.runtime.synthetic_inputs import synthetic_feed
from halfstep.tasks.raw_input import folded_task, shapes_for


def timing_feeds(
    sources: list[Source], shapes: Mapping[str, Shape], options: BenchOptions
) -> tuple[list[Source], list[Feed]]:
    """The data's first batch, or else made-up inputs. The sources come back taking every input that the data has."""
    data, batch, seed = options["data"], options["batch"], options["seed"]
    task = find_task(options, {source.name: source.file for source in sources})
    if data is None:
        return sources, [
            synthetic_feed(each.file.graph, _shapes(each, sources, shapes, batch), seed) for each in sources
        ]
    dataset = open_data(data, shared_graph(_raw_first(sources)), task=task)
    sources = [source.fed(dataset.array_names) for source in sources]
    return sources, _real_feeds(sources, dataset.first_feed(batch))


def _raw_first(sources: Sequence[Source]) -> list[Source]:
    return sorted(sources, key=lambda source: not source.file.metadata.raw_input)


def _real_feeds(sources: Sequence[Source], feed: Feed) -> list[Feed]:
    """Beside a raw engine, a float one gets the same pixels normalised beforehand."""
    first = _raw_first(sources)[0].file
    feeds: list[Feed] = []
    for file in (source.file for source in sources):
        own = {ours: feed[theirs] for theirs, ours in paired_names(first.graph.inputs, file.graph.inputs).items()}
        if first.metadata.raw_input and not file.metadata.raw_input:
            normalisation = Normalisation.of(file.graph.inputs, folded_task(first).recipe)
            own[normalisation.name] = normalisation.apply(own[normalisation.name])
        feeds.append(own)
    return feeds


def _shapes(
    source: Source, rivals: Sequence[Source], given: Mapping[str, Shape], batch: int | None
) -> dict[str, Shape]:
    """Those given, or else the first that any of the engines was tuned for and this one accepts."""
    graph = source.file.graph
    has_raw = any(rival.file.metadata.raw_input for rival in rivals)
    if given:
        return default_shapes(graph, shapes_for(graph, given) if has_raw else given)
    for tuned in filter(None, (rival.file.metadata.shapes for rival in rivals)):
        with suppress(DataError):
            return _with_batch(graph, default_shapes(graph, shapes_for(graph, tuned) if has_raw else tuned), batch)
    return _with_batch(graph, default_shapes(graph, {}), batch)


def _with_batch(graph: Graph, shapes: dict[str, Shape], batch: int | None) -> dict[str, Shape]:
    batching = batching_by_shapes(graph, shapes)
    if batch is None or batch == batching.fixed:
        return shapes
    if batching.fixed:
        raise UsageError(f"The model's batch is fixed at {batching.fixed}. Leave out --batch, or export a free batch.")
    resized = {
        name: tuple(batch if axis == batching.axes[name] else size for axis, size in enumerate(shape))
        for name, shape in shapes.items()
    }
    return default_shapes(graph, resized)


def unit_size_findings(graph: Graph, feed: Feed, given: Mapping[str, Shape]) -> list[Finding]:
    """A free dimension that is not the batch is seldom 1 in real use."""
    batch_axes = batching_by_shapes(graph, shapes_of(feed)).axes
    free = dict.fromkeys(
        size
        for spec in graph.inputs
        for axis, size in enumerate(spec.shape or ())
        if isinstance(size, str) and axis != batch_axes[spec.name] and feed[spec.name].shape[axis] == 1
    )
    if given or not free:
        return []
    message = f"These free dimensions were timed at size 1: {', '.join(free)}."
    return [Finding("unit-shapes", message, "Give real sizes with --shapes, or real samples with --data.")]
