"""Engines that take pixels. The nodes that normalise them are put in front of a finished engine, and can be taken off.

So calibration, plans and caches are those of the float model, whose input lives on as the tensor NAME/normalized.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
from onnx import TensorProto, helper

from halfstep.data.preprocessing import TO_NCHW, TO_NHWC, Normalisation, fitted, permuted, transposed
from halfstep.errors import ModelError, UsageError
from halfstep.ir.graph import Attribute, Graph, Node, Shape
from halfstep.ir.quantization import DEQUANTIZE, parse_qdq
from halfstep.ir.structure import without_dead_nodes
from halfstep.ir.writer import GraphWriter
from halfstep.runtime import fingerprint
from halfstep.runtime.engine import Engine, open_engine
from halfstep.runtime.file import EngineFile, Metadata
from halfstep.runtime.introspect import file_of
from halfstep.runtime.target import Target
from halfstep.tasks.classification import PLAIN_IMAGES
from halfstep.tasks.presets import resolve_task
from halfstep.tasks.task import Task

_Step = tuple[str, tuple[np.ndarray, ...], dict[str, Attribute]]
"""An operator, its constant inputs, and its attributes."""


def finish_engine(engine: Engine, task: Task | None, target: Target) -> Engine:
    """The engine that the user asked for, from the one with float inputs. It keeps that one's tactics."""
    if task is None or not task.raw_input:
        return engine
    raw = open_engine(with_raw_input(file_of(engine), task), target)
    fingerprint.attach_fingerprint(raw)
    return raw


def raw_task(graph: Graph, task: Task | None, target: Target) -> Task:
    """Checks, before any long work, that the model can be given a raw input."""
    task = task or PLAIN_IMAGES
    if task.is_user_code:
        raise UsageError(
            f"--raw-input cannot put the code of {task.name} in an engine. "
            "Describe the normalisation with a preset, or with --mean, --std and --channel-order."
        )
    target.backend.check_raw_input(target.may_fall_back)
    _normalisation(graph, task)
    return replace(task, raw_input=True)


def folded_task(file: EngineFile) -> Task:
    """The task whose normalisation a raw engine holds."""
    task = resolve_task(None, None, file.metadata.task)
    if task is None:
        raise ModelError("The engine takes pixels, but does not say how it normalises them. Build it again.")
    return task


def with_raw_input(file: EngineFile, task: Task, *, casts_first: bool = False) -> EngineFile:
    """Moving bytes first lets the arithmetic write the first layer's layout. TensorRT needs `casts_first`."""
    graph = file.graph
    normalisation = _normalisation(graph, task)
    name = normalisation.name
    moves, arithmetic = _moves(normalisation), _arithmetic(graph, normalisation)
    steps = [*moves, *(_as_bytes(graph, normalisation) or arithmetic)]
    if casts_first:
        steps = [("Cast", (), {"to": TensorProto.FLOAT}), *moves, *arithmetic[1:]]

    writer, tensor = GraphWriter(graph), name
    for place, (op, operands, attributes) in enumerate(steps, start=1):
        step = writer.fresh(f"{name}/raw/{op}")
        inputs = tensor, *(writer.new_constant(f"{step}/operand", value) for value in operands)
        tensor = writer.fresh(f"{name}/normalized" if place == len(steps) else f"{step}/result")
        writer.keep(Node(op, step, inputs, (tensor,), attributes, origins=()))
    for node in graph.nodes:
        writer.keep(node.reading({name: tensor}))
    graph = replace(writer.graph(), inputs=normalisation.pixel_inputs(graph.inputs))
    axes = None if normalisation.image.channels_last else TO_NHWC
    metadata = replace(file.metadata, raw_input={name: tensor}, task=task.to_json())
    return EngineFile(graph, _for_layout(metadata, name, axes))


def taking_pixels_like(file: EngineFile, rivals: Iterable[EngineFile]) -> EngineFile:
    """So that a float model can be held against a raw engine, on the same pixels."""
    raw = next((rival for rival in rivals if rival.metadata.raw_input), None)
    if raw is None or file.metadata.raw_input:
        return file
    return with_raw_input(file, folded_task(file if file.metadata.task else raw))


def without_raw_input(file: EngineFile) -> EngineFile:
    graph, metadata = file.graph, file.metadata
    for name, tensor in metadata.raw_input.items():
        added, source = [], tensor
        while source != name:
            if source not in graph.producers:
                raise ModelError(f"The engine's nodes for the raw input {name!r} cannot be found. Build it again.")
            added.append(graph.producers[source])
            source = added[-1].inputs[0]
        axes = TO_NCHW if any(node.op == "Transpose" for node in added) else None
        dtype = helper.tensor_dtype_to_np_dtype(added[0].attributes.get("to", TensorProto.FLOAT))
        inputs = [
            replace(transposed(spec, axes) if axes else spec, dtype=dtype) if spec.name == name else spec
            for spec in graph.inputs
        ]
        nodes = tuple(node.reading({tensor: name}) for node in graph.nodes if node not in added)
        graph = without_dead_nodes(replace(graph, nodes=nodes, inputs=tuple(inputs)))
        metadata = _for_layout(replace(metadata, raw_input={}), name, axes)
    return EngineFile(graph, metadata)


def _normalisation(graph: Graph, task: Task) -> Normalisation:
    normalisation = Normalisation.of(graph.inputs, task.recipe)
    name = normalisation.name
    if any(name in node.captures for node in graph.nodes) or name in (spec.name for spec in graph.outputs):
        raise ModelError(f"The input {name!r} is an output too, or is read inside control flow. Leave out --raw-input.")
    return normalisation


def shapes_for(graph: Graph, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """With images in the layout that the graph takes."""
    specs = {spec.name: spec for spec in graph.inputs}
    return {name: fitted(shape, specs[name]) if name in specs else shape for name, shape in shapes.items()}


def _moves(normalisation: Normalisation) -> list[_Step]:
    steps: list[_Step] = []
    if normalisation.order == [2, 1, 0]:
        steps.append(("Slice", tuple(np.array([value]) for value in (2, -4, 3, -1)), {}))
    elif normalisation.order != sorted(normalisation.order):
        steps.append(("Gather", (np.array(normalisation.order),), {"axis": 3}))
    return steps if normalisation.image.channels_last else [*steps, ("Transpose", (), {"perm": TO_NCHW})]


def _arithmetic(graph: Graph, normalisation: Normalisation) -> list[_Step]:
    """Normalising comes before the first layer's padding, whose zeros stand for the mean and not for black.

    With a constant for each channel, lowering does it all in one layer, which also swaps the channels. So even a
    factor of 1 is written, unless the model begins by cutting the image up, which is quicker on bytes.
    """
    image = normalisation.image
    shape = (image.channels,) if image.channels_last else (image.channels, 1, 1)
    offsets, factors = (np.resize(each, shape) for each in (normalisation.offsets, normalisation.factors))
    steps: list[_Step] = [(DEQUANTIZE, (np.array(1, np.float32), np.array(0, np.uint8)), {})]
    steps += [("Sub", (offsets,), {})] if offsets.any() else []
    is_cut_up = all(node.op == "Slice" for node in graph.consumers.get(normalisation.name, ()))
    steps += [] if is_cut_up and (factors == 1).all() else [("Mul", (factors,), {})]
    narrow = helper.np_dtype_to_tensor_dtype(image.spec.dtype)
    return steps if narrow == TensorProto.FLOAT else [*steps, ("Cast", (), {"to": narrow})]


def _as_bytes(graph: Graph, normalisation: Normalisation) -> list[_Step]:
    """If the input is only quantised, and that gives every pixel back: a DQ with the same scale, which cancels it."""
    readers = graph.consumers.get(normalisation.name, [])
    qdq = parse_qdq(readers[0], graph.constants) if len(readers) == 1 else None
    if not qdq or not qdq.quantizes or not any(qdq.node.inputs[2:]) or normalisation.image.spec.dtype != np.float32:
        return []
    scale, zero = qdq.scale, qdq.zero_point
    if scale is None or zero is None or scale.size > 1 or zero.dtype != np.uint8:
        return []
    pixels = np.arange(256, dtype=np.uint8)[:, None]
    steps = np.rint((pixels - normalisation.offsets) * normalisation.factors / scale) + zero
    return [(DEQUANTIZE, (scale, zero), {})] if (steps.clip(0, 255) == pixels).all() else []


def _for_layout(metadata: Metadata, name: str, axes: Shape | None) -> Metadata:
    """Fingerprints are of the other kind of input, so they go."""
    shapes = {key: permuted(shape, axes) if axes and key == name else shape for key, shape in metadata.shapes.items()}
    evidence = {key: value for key, value in metadata.evidence.items() if key != fingerprint.KEY}
    return replace(metadata, shapes=shapes, evidence=evidence)
