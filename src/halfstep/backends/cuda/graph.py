"""Kernels on the GPU, and the CUDA graph that runs a row of them with one call."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from halfstep.backends.cuda.compiler import Binary
from halfstep.backends.cuda.driver import Gpu, Stream
from halfstep.backends.cuda.launch import Launch
from halfstep.backends.strided import Buffer

_MAX_DYNAMIC_SHARED_BYTES = 8  # CUfunction_attribute
_PROGRAMMATIC_EDGE = bytes([1, 0, 1, 0, 0, 0, 0, 0])  # CUgraphEdgeData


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


class Node(NamedTuple):
    """The address of a kernel's CUDA_KERNEL_NODE_PARAMS_v2, or the handle of a graph that is to run in its place."""

    address: int
    is_kernel: bool = True


class Graph:
    def __init__(self, gpu: Gpu, nodes: Sequence[Node]) -> None:
        self._gpu, self.nodes = gpu, nodes
        self._graph = gpu.result("cuGraphCreate", 0)
        gpu.release_with(self, "cuGraphDestroy", self._graph)
        self._handles: list[int] = []
        for position, node in enumerate(nodes):
            add = "cuGraphAddKernelNode_v2" if node.is_kernel else "cuGraphAddChildGraphNode"
            self._handles.append(gpu.result(add, self._graph, 0, 0, node.address))
            if position:
                self._chain(self._handles[-2], self._handles[-1], node.is_kernel and nodes[position - 1].is_kernel)
        self._executable = gpu.result("cuGraphInstantiateWithFlags", self._graph, 0)
        gpu.release_with(self, "cuGraphExecDestroy", self._executable)

    def _chain(self, earlier: int, later: int, are_ours: bool) -> None:
        """Where the GPU allows, the later kernel starts early, and itself waits for the earlier one's results."""
        edge = _PROGRAMMATIC_EDGE if are_ours and self._gpu.hardware.is_hopper_or_newer else bytes(8)
        ends, data = (ctypes.c_uint64 * 2)(earlier, later), ctypes.create_string_buffer(edge)
        first = ctypes.addressof(ends)
        self._gpu.call("cuGraphAddDependencies_v2", self._graph, first, first + 8, ctypes.addressof(data), 1)

    def update(self, position: int) -> None:
        """Read a kernel's parameters again. Launches that are already queued keep the old ones."""
        handle, address = self._handles[position], self.nodes[position].address
        self._gpu.call("cuGraphExecKernelNodeSetParams_v2", self._executable, handle, address)

    def launch(self, stream: Stream) -> None:
        self._gpu.call("cuGraphLaunch", self._executable, stream.handle)
