"""Seeded damage to bytes, text, JSON values and ONNX models."""

import copy
import json
import re

import numpy as np
import onnx
from onnx import numpy_helper

from halfstep.ir.onnx.stored import split_proto
from halfstep.runtime import file as engine_file

INTEGERS = [0, 1, -1, 2, -2, 3, 5, 7, 64, -64, 2**15, 2**24 + 1, 2**31 - 1, 2**31, -(2**31), 2**32 + 1, 2**62]
INTEGERS += [2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 3.0, 1e-40, 1e9, -1e9, 3e38, float("inf"), -float("inf"), float("nan")]
VALUES = [None, True, "", "x", "1", [], {}, [[]], [1, "x"], {"x": None}, [0.5], 10**400, *INTEGERS, *FLOATS]
WORDS = [
    *"{}[]:,;\"'\n\t#-.$&*%",
    "",
    "nan",
    "1e999",
    "9" * 400,
    "9" * 5000,
    "0",
    "-1",
    "\u0663",
    "\xb2",
    "null",
    "${x}",
]
_BYTES = [b"\0", b"\xff", b"\x7f", b"\x80", b"\xff\xff\xff\x7f", b"\xff" * 9 + b"\x01", b"\0" * 4]


def damaged_bytes(content, random):
    for _ in range(random.choice([1, 1, 2, 4])):
        at = random.randrange(len(content) + 1)
        other = random.randrange(len(content) + 1)
        new = random.choice([random.randbytes(1), random.choice(_BYTES), content[other : other + random.randrange(40)]])
        end = random.choice([at + len(new)] * 8 + [at, at + 1, len(content)])
        content = content[:at] + new + content[end:]
    return content


def damaged_text(content, random):
    if random.random() < 0.2:
        return damaged_bytes(content, random)
    tokens = re.findall(r"(?s)\w+|.", content.decode())
    for _ in range(random.choice([1, 1, 2, 4])):
        at = random.randrange(len(tokens))
        new = random.choice(random.choice([WORDS, tokens]))
        tokens[at : at + random.choice([0, 1, 1, 1, 9])] = [new]
    return "".join(tokens).encode()


def damaged_value(value, random):
    """A copy in which one entry, at any depth, is missing or is something else."""
    if not isinstance(value, dict | list) or not value or random.random() < 0.1:
        return random.choice(VALUES)
    value = copy.copy(value)
    key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if random.random() < 0.1:
        del value[key]
    else:
        value[key] = damaged_value(value[key], random)
    return value


def damaged_model(model, random):
    """A well-formed message with one or two odd attributes, constants or connections."""
    model = copy.deepcopy(model)
    graph = model.graph
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    changes = [(_attribute, each) for each in attributes] + [(_constant, each) for each in graph.initializer]
    changes += [(_input, each) for each in graph.input] + [(_node, random.choice(graph.node))]
    for change, part in random.choices(changes, k=random.choice([1, 1, 2])):
        change(part, random)
    return model


def metadata_of(engine):
    return json.loads(next(entry.value for entry in engine.metadata_props if entry.key == "halfstep.metadata"))


def as_engine(model, metadata=None, version=1):
    """Anyone can give a model the right checksum, so an engine deserves no more trust than a model."""
    entries = {"halfstep.format_version": str(version), "halfstep.metadata": json.dumps(metadata or {})}
    onnx.helper.set_model_props(model, entries)
    model.metadata_props.add(key="halfstep.checksum", value=engine_file._checksum(split_proto(model)))
    return model


def _attribute(attribute, random):
    if random.random() < 0.1:
        attribute.CopyFrom(onnx.helper.make_attribute(attribute.name, random.choice(["x", 1, 0.5, [1, 1]])))
    elif attribute.type == attribute.INT:
        attribute.i = random.choice(INTEGERS)
    elif attribute.type == attribute.FLOAT:
        attribute.f = random.choice(FLOATS)
    elif attribute.type == attribute.INTS:
        attribute.ints[:] = _numbers(list(attribute.ints), INTEGERS, random)


def _numbers(numbers, choices, random):
    roll, odd = random.random(), random.choice(choices)
    if roll < 0.15 or not numbers:
        return random.choice([numbers[1:], [*numbers, 1]])
    at = random.randrange(len(numbers))
    return [odd] * len(numbers) if roll < 0.3 else [*numbers[:at], odd, *numbers[at + 1 :]]


def _shape(shape, random):
    return _numbers(list(shape), [0, 1, 1, 2, 3, 5, 17], random)


def _constant(tensor, random):
    array, roll = numpy_helper.to_array(tensor), random.random()
    if roll < 0.1:
        array = array.astype(random.choice([np.float32, np.int64, np.int32, np.int8, np.bool_]))
    elif roll < 0.3 or array.size > 16 or not array.size:
        array = np.resize(array, _shape(array.shape, random))
    else:
        choices = FLOATS if array.dtype.kind == "f" else INTEGERS
        values = np.array(_numbers(array.ravel().tolist(), choices, random)).astype(array.dtype)
        array = values.reshape(array.shape) if values.size == array.size else values
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def _input(value, random):
    shape = value.type.tensor_type.shape
    sizes = _shape([size.dim_value for size in shape.dim], random)
    shape.ClearField("dim")
    for size in sizes:
        shape.dim.add(dim_value=size)


def _node(node, random):
    if node.input:
        node.input[random.randrange(len(node.input))] = random.choice(["", *node.input])
