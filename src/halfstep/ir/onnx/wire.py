"""Protobuf's framing, just enough to move weights between a file and arrays without passing them through a message.

Parsing a whole model would hold each weight three times over: as file contents, in the message and as an array.
"""

from collections.abc import Callable, Mapping
from typing import BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from halfstep.ir.limits import MAX_NODES, check_node_count
from halfstep.ir.onnx.mapped import mapped_bytes

_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_NODE = onnx.GraphProto.NODE_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_MAX_FIELDS = 8 * MAX_NODES


def read_model(file: BinaryIO, size: int) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """The model without its initializers' raw data, and that data by name. Raises EOFError or DecodeError."""
    initializers: list[bytes] = []
    raw: dict[str, np.ndarray] = {}
    graphs: list[bytes] = []

    def read_initializer(length: int) -> None:
        found: list[np.ndarray] = []
        header = _read_message(file, length, _RAW_DATA, lambda count: found.append(read_bytes(file, count)))
        initializers.append(header)
        if found:
            raw[onnx.TensorProto.FromString(header).name] = found[-1]

    def read_graph(length: int) -> None:
        graphs.append(_read_message(file, length, _INITIALIZER, read_initializer))

    model = onnx.ModelProto.FromString(_read_message(file, size, _GRAPH, read_graph))
    for graph in graphs:
        model.graph.MergeFromString(graph)
    for header in initializers:
        model.graph.initializer.add().ParseFromString(header)
    return model, raw


def write_model(file: BinaryIO, model: onnx.ModelProto, raw: Mapping[str, np.ndarray]) -> None:
    """The inverse of `read_model`."""
    rest = onnx.ModelProto()
    rest.CopyFrom(model)
    rest.graph.ClearField("initializer")
    pieces: list[bytes | memoryview] = [rest.graph.SerializeToString()]
    for tensor in model.graph.initializer:
        header, data = tensor.SerializeToString(), memoryview(b"")
        if tensor.name in raw:
            data = raw[tensor.name].data
            header += _field_start(_RAW_DATA, len(data))
        pieces += [_field_start(_INITIALIZER, len(header) + len(data)), header, data]
    rest.ClearField("graph")
    for piece in (rest.SerializeToString(), _field_start(_GRAPH, sum(map(len, pieces))), *pieces):
        file.write(piece)


def read_bytes(file: BinaryIO, count: int) -> np.ndarray:
    if (data := mapped_bytes(file, count)) is not None:
        return data
    data = np.empty(count, np.uint8)
    if file.readinto(data.data) != count:  # type: ignore[attr-defined]
        raise EOFError
    return data


def _read_message(file: BinaryIO, length: int, number: int, divert: Callable[[int], None]) -> bytes:
    """A message's bytes, less the fields numbered `number`: `divert` is given their length and must read them."""
    kept = bytearray()
    nodes = 0
    for _ in range(_MAX_FIELDS):
        if length == 0:
            return bytes(kept)
        start = len(kept)
        field, kind = divmod(_read_varint(file, kept), 8)
        if field == 0 or kind not in (_VARINT, _FIXED64, _DELIMITED, _FIXED32):
            raise DecodeError("not a field")
        if kind == _VARINT:
            _read_varint(file, kept)
        count = _read_varint(file, kept) if kind == _DELIMITED else {_VARINT: 0, _FIXED64: 8, _FIXED32: 4}[kind]
        length -= len(kept) - start + count
        if length < 0:
            raise EOFError
        if field == number and kind == _DELIMITED:
            del kept[start:]
            divert(count)
        else:
            kept += file.read(count)
        if number == _INITIALIZER and field == _NODE:
            nodes += 1
            check_node_count(nodes)
    raise DecodeError("too many fields")


def _read_varint(file: BinaryIO, copy: bytearray) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            raise EOFError
        copy += byte
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError("not a number")


def _field_start(number: int, length: int) -> bytes:
    encoded = bytearray([number << 3 | _DELIMITED])
    while length >= 0x80:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*encoded, length])
