"""Whatever a caller may give as an engine: a path or `ModelProto` of an engine or a plain model, or an `Engine`."""

import os
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, TypeAlias, TypeVar

from halfstep import progress
from halfstep.arguments.checks import claim_output, shape_options, texts_of
from halfstep.arguments.hub import local_model
from halfstep.arguments.options import TargetOptions
from halfstep.errors import UsageError
from halfstep.frontend.detect import is_older_format, with_import_options
from halfstep.ir.default_inputs import with_defaults_fed
from halfstep.ir.feeds import format_shape, paired_names
from halfstep.ir.graph import Graph, TensorSpec
from halfstep.overwrites import note_model, reserve_output
from halfstep.passes.cut import CutModel, check_engine_outputs
from halfstep.runtime.engine import Engine, open_engine
from halfstep.runtime.file import EngineFile, ModelFile, read_engine_file
from halfstep.runtime.findings import refuse_invented_ranges
from halfstep.runtime.introspect import file_of, target_of
from halfstep.runtime.target import Target, check_device_options


class TorchModule(Protocol):
    """A `torch.nn.Module`, named without importing PyTorch."""

    training: bool

    def state_dict(self) -> Mapping[str, object]: ...


EngineLike: TypeAlias = ModelFile | Engine
ModelLike: TypeAlias = EngineLike | TorchModule

_Model = TypeVar("_Model", bound=ModelLike)


@dataclass(frozen=True)
class Source:
    """Read, but not yet compiled, so that data can be checked against its inputs first."""

    name: str
    file: EngineFile
    target: Target
    ready: Engine | None

    def on(self, device: str | None) -> "Source":
        if device is None or device == self.target.device:
            return self
        target = replace(self.target, device=device)
        return replace(self, file=target.serving_plugins(self.file), target=target, ready=None)

    def fed(self, names: Container[str]) -> "Source":
        """With those of the named inputs that have defaults as ordinary inputs."""
        graph = with_defaults_fed(self.file.graph, names)
        return self if graph is self.file.graph else replace(self, file=replace(self.file, graph=graph), ready=None)

    def open(self) -> Engine:
        if self.ready:
            return self.ready
        with progress.step(f"Loading {self.name}"):
            return open_engine(self.file, self.target)


def make_target(options: TargetOptions, beside: Sequence[str | None] = ()) -> Target:
    """`beside` are the other devices that the options serve."""
    device, cache = options["device"], options["timing_cache"]
    if cache is not None:  # A timing cache that holds every choice already is only read, so it may be read-only.
        (reserve_output if Path(cache).is_file() else claim_output)(cache, "timing_cache")
    check_device_options(options, (device, *beside))
    return Target(
        device="cpu" if device is None else device,
        threads=options["threads"],
        timing_cache=None if cache is None else Path(cache),
        min_segment_size=options["min_segment_size"],
        fallback=not options["no_fallback"],
    ).with_device_options(options)


def for_importers(models: Sequence[_Model], options: TargetOptions) -> list[Any]:
    """The models, with --outputs, --weights and the shapes attached to those that are imported from an older format.

    Where none is, --outputs names ONNX's tensors, and goes to them all. Those on the hub are fetched.
    """
    for name in (model for model in models if isinstance(model, str | os.PathLike)):
        note_model(name)
    local = [local_model(model) for model in models]
    outputs = tuple(name.strip() for text in texts_of(options["outputs"]) for name in text.split(","))
    is_for_onnx = bool(outputs) and not any(map(is_older_format, local))
    models = with_import_options(local, () if is_for_onnx else outputs, options["weights"], shape_options(options))
    if not is_for_onnx:
        return models
    for engine in (model for model in models if isinstance(model, Engine)):
        check_engine_outputs(file_of(engine).graph, outputs)
    return [model if isinstance(model, Engine) else CutModel(model, outputs) for model in models]


def read_sources(
    engines: Sequence[EngineLike],
    options: TargetOptions,
    *,
    for_timing: bool = False,
    needs_plugins: bool = True,
    beside: Sequence[str | None] = (),
) -> list[Source]:
    """An `Engine` keeps its target unless another is asked for, and files then take the first one's.

    A device's own options are as given, or else as the engine was loaded or built with.
    """
    if not engines:
        raise UsageError("No engine was given. Give at least one engine or ONNX model.")
    first = next((engine for engine in engines if isinstance(engine, Engine)), None)
    beside = [*beside, *(engine.device for engine in engines if isinstance(engine, Engine))]
    device, threads, sources = options["device"], options["threads"], []
    for name, engine in zip(_names(engines), for_importers(engines, options), strict=True):
        like = engine if isinstance(engine, Engine) else first
        target = make_target(options, beside)
        if like:
            target = replace(target, device=device or like.device, threads=threads or like.threads)
            target = target.with_device_options(options, target_of(like))
        if isinstance(engine, Engine):
            fits = target == Target(engine.device, engine.threads).with_device_options({}, target_of(engine))
            sources.append(Source(name, target.serving_plugins(file_of(engine)), target, engine if fits else None))
        else:
            with progress.step(f"Reading {name}"):
                file = target.serving_plugins(read_engine_file(engine, needs_plugins))
            sources.append(Source(name, file, target.with_device_options(options, file.metadata), None))
        if not for_timing:
            refuse_invented_ranges(name, sources[-1].file.metadata)
    if len(sources) > 1 and not for_timing:
        from halfstep.tasks.raw_input import taking_pixels_like  # Not above, as `load` has no need of Pillow.

        files = [taking_pixels_like(source.file, (each.file for each in sources)) for source in sources]
        sources = [
            source if file is source.file else replace(source, file=file, ready=None)
            for source, file in zip(sources, files, strict=True)
        ]
    baseline = sources[0]
    if len(sources) > 1 and baseline.file.metadata.precision == "fp32":  # Not every device can run FP32 by itself.
        sources[0] = replace(baseline, target=baseline.target.lenient)
    return sources


def shared_graph(sources: Sequence[Source]) -> Graph:
    """The first's graph, with the input sizes that another has fixed, so that one feed fits them all."""
    inputs = {spec.name: spec for spec in sources[0].file.graph.inputs}
    for source in sources[1:]:
        own = {spec.name: spec for spec in source.file.graph.inputs}
        for theirs, ours in paired_names(list(inputs.values()), list(own.values())).items():
            spec, other = inputs[theirs], own[ours]
            if spec.shape and other.shape and (len(spec.shape), spec.dtype) == (len(other.shape), other.dtype):
                sizes = zip(spec.shape, other.shape, strict=True)
                shape = tuple(b if isinstance(a, str) and isinstance(b, int) else a for a, b in sizes)
                if any(isinstance(b, int) and a != b for a, b in zip(shape, other.shape, strict=True)):
                    raise UsageError(
                        f"{source.name} takes '{ours}' as {format_shape(other.shape)}, but the engines before it take "
                        f"{format_shape(spec.shape)}, so no feed fits them all. Give each in a command of its own."
                    )
                inputs[theirs] = _within_range_of(other, replace(spec, shape=shape))
    return replace(sources[0].file.graph, inputs=tuple(inputs.values()))


def _within_range_of(other: TensorSpec, spec: TensorSpec) -> TensorSpec:
    """Only for tokens, as text is cut and padded to fit. Other data is the user's to fit."""
    if spec.dtype.kind not in "iu" or len(spec.shape or ()) > 2:
        return spec
    lows = [each for each in (spec.min_shape, other.min_shape) if each]
    highs = [each for each in (spec.max_shape, other.max_shape) if each]
    least, most = tuple(map(max, zip(*lows, strict=True))), tuple(map(min, zip(*highs, strict=True)))
    return replace(spec, min_shape=least or None, max_shape=most or None)


def _names(engines: Sequence[EngineLike]) -> list[str]:
    """The shortest that tell them apart: file names, whole paths, or those with a number."""
    paths = [os.fspath(each) if isinstance(each, str | os.PathLike) else None for each in engines]
    fallbacks = [each.precision if isinstance(each, Engine) else "model" for each in engines]
    files = Counter(Path(path).name for path in set(paths) if path)
    names = [
        fallback if not path else Path(path).name if files[Path(path).name] == 1 else path
        for path, fallback in zip(paths, fallbacks, strict=True)
    ]
    return [name if names.count(name) == 1 else f"{name} #{place}" for place, name in enumerate(names, start=1)]
