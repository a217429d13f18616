"""Kernels on the GPU, and the CUDA graph that runs a row of them with one call."""

import ctypes
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from halfstep.backends.cuda.compiler import Binary
from halfstep.backends.cuda.driver import Gpu, Stream
from halfstep.backends.cuda.launch import Launch, Matrix, Pointer
from halfstep.backends.strided import Buffer

_MAX_DYNAMIC_SHARED_BYTES = 8  # CUfunction_attribute
_PROGRAMMATIC_EDGE = bytes([1, 0, 1, 0, 0, 0, 0, 0])  # CUgraphEdgeData
_MAP_BYTES = 128
_MAP_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # The unsigned CUtensorMapDataType of each size.
_PROMOTE_128_BYTES = 2


class Function(NamedTuple):
    handle: int
    binary: Binary


class KernelCall(NamedTuple):
    launch: Launch
    function: Function

    @property
    def buffers(self) -> list[Buffer]:
        return self.launch.buffers


def load_function(gpu: Gpu, binary: Binary) -> Function:
    return Function(_loaded(gpu, binary.cubin, binary.name, binary.shared_bytes), binary)


@cache
def _loaded(gpu: Gpu, cubin: bytes, name: str, shared_bytes: int) -> int:
    """Code stays on the GPU for the life of the process, as a queued graph may still need it."""
    image, symbol = ctypes.create_string_buffer(cubin), ctypes.create_string_buffer(name.encode())
    module = gpu.result("cuModuleLoadData", ctypes.addressof(image))
    handle = gpu.result("cuModuleGetFunction", module, ctypes.addressof(symbol))
    gpu.call("cuFuncSetAttribute", handle, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
    return handle


class NodeParameters(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2"""

    _fields_ = (
        ("function", ctypes.c_void_p),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("arguments", ctypes.c_void_p),
        ("unused", ctypes.c_void_p * 3),
    )


class _Node:
    """A launch's arguments as the driver reads them: a table of addresses, each of a slot that holds one value."""

    def __init__(self, gpu: Gpu, launch: Launch, function: Function, addresses: Mapping[Buffer, int]) -> None:
        self._gpu, binary = gpu, function.binary
        self._memory = np.zeros((binary.parameters + 1) * _MAP_BYTES, np.uint8)
        first = self._memory.ctypes.data + -self._memory.ctypes.data % _MAP_BYTES
        self._table = (ctypes.c_uint64 * binary.parameters)(*range(first, first + self._memory.size, _MAP_BYTES)[:-1])
        self._movable: list[tuple[int, Pointer, Matrix | None, tuple[list[int], int]]] = []

        slots, boxes = iter(self._table), iter(binary.boxes)
        for argument in launch.arguments:
            numbers: Sequence[np.generic] = ()
            if isinstance(argument, Pointer):
                self._movable.append((next(slots), argument, None, ([], 0)))
            elif isinstance(argument, Matrix):
                self._movable.append((next(slots), argument.start, argument, next(boxes)))
                numbers = (
                    np.int32(argument.rows),
                    np.int32(argument.columns),
                    np.int64(argument.row_stride),
                    np.int64(1),
                )
            else:
                numbers = (argument,)
            for number in numbers:
                ctypes.memmove(next(slots), number.tobytes(), number.nbytes)
        self.point(addresses)
        grid, block = (launch.programs, 1, 1), (binary.threads, 1, 1)
        self._call = NodeParameters(function.handle, grid, block, binary.shared_bytes, ctypes.addressof(self._table))
        self.address, self.handle = ctypes.addressof(self._call), 0

    def point(self, addresses: Mapping[Buffer, int]) -> None:
        """Buffers that have no address given stay where they were."""
        for slot, (buffer, offset), matrix, box in self._movable:
            if buffer in addresses and matrix:
                self._describe(slot, matrix, addresses[buffer] + offset, *box)
            elif buffer in addresses:
                ctypes.c_uint64.from_address(slot).value = addresses[buffer] + offset

    def _describe(self, slot: int, matrix: Matrix, address: int, block: list[int], swizzle: int) -> None:
        itemsize = matrix.start.buffer.dtype.itemsize
        arrays: tuple[ctypes.Array, ...] = (
            (ctypes.c_uint64 * 2)(matrix.columns, matrix.rows),
            (ctypes.c_uint64 * 1)(matrix.row_stride * itemsize),
            (ctypes.c_uint32 * 2)(*block[::-1]),
            (ctypes.c_uint32 * 2)(1, 1),
        )
        geometry = _MAP_TYPES[itemsize], 2, address, *map(ctypes.addressof, arrays)
        self._gpu.call("cuTensorMapEncodeTiled", slot, *geometry, 0, swizzle, _PROMOTE_128_BYTES, 0)


class Graph:
    def __init__(self, gpu: Gpu, calls: Sequence[KernelCall | int], addresses: Mapping[Buffer, int]) -> None:
        """A number among the calls is the handle of a graph that is to run there."""
        self._gpu = gpu
        self._graph = gpu.result("cuGraphCreate", 0)
        gpu.release_with(self, "cuGraphDestroy", self._graph)
        self._users: dict[Buffer, list[_Node]] = {}
        previous = 0
        for position, call in enumerate(calls):
            if isinstance(call, int):
                handle = gpu.result("cuGraphAddChildGraphNode", self._graph, 0, 0, call)
            else:
                handle = self._add_kernel(call, addresses)
            if previous:
                self._chain(previous, handle, not isinstance(call, int) and not isinstance(calls[position - 1], int))
            previous = handle
        self._executable = gpu.result("cuGraphInstantiateWithFlags", self._graph, 0)
        gpu.release_with(self, "cuGraphExecDestroy", self._executable)

    def _add_kernel(self, call: KernelCall, addresses: Mapping[Buffer, int]) -> int:
        node = _Node(self._gpu, *call, addresses)
        node.handle = self._gpu.result("cuGraphAddKernelNode_v2", self._graph, 0, 0, node.address)
        for buffer in dict.fromkeys(call.buffers):
            self._users.setdefault(buffer, []).append(node)
        return node.handle

    def _chain(self, earlier: int, later: int, are_ours: bool) -> None:
        """Where the GPU allows, the later kernel starts early, and itself waits for the earlier one's results."""
        edge = _PROGRAMMATIC_EDGE if are_ours and self._gpu.hardware.is_hopper_or_newer else bytes(8)
        ends, data = (ctypes.c_uint64 * 2)(earlier, later), ctypes.create_string_buffer(edge)
        first = ctypes.addressof(ends)
        self._gpu.call("cuGraphAddDependencies_v2", self._graph, first, first + 8, ctypes.addressof(data), 1)

    def move(self, buffer: Buffer, address: int) -> None:
        """Launches that are already queued keep the old address."""
        for node in self._users.get(buffer, ()):
            node.point({buffer: address})
            self._gpu.call("cuGraphExecKernelNodeSetParams_v2", self._executable, node.handle, node.address)

    def launch(self, stream: Stream) -> None:
        self._gpu.call("cuGraphLaunch", self._executable, stream.handle)
