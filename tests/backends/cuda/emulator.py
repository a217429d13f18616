"""A stand-in for the CUDA driver library. Its GPU's memory is the host's, and its work is done as it is queued."""

import ctypes
import inspect
import itertools
import json
import re
import threading
import time
from collections import Counter
from functools import cache

import numpy as np

from halfstep.backends.cuda.compiler import Binary
from halfstep.backends.cuda.driver import Gpu, Hardware
from tests.backends.cuda.interpreter import interpret

_SCALARS = {"i32": np.int32, "i64": np.int64, "fp32": np.float32, "fp64": np.float64}
_MAP_SIZES = {0: 1, 1: 2, 2: 4, 4: 8}
_OUT_OF_MEMORY, _INVALID_CONTEXT, _LAUNCH_FAILED = 2, 201, 719
_WITHOUT_CONTEXT = ("cuInit", "cuDriver", "cuDevice", "cuCtx", "cuGetError")
_Native = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 12)
_GEOMETRY = ("grid", ctypes.c_uint * 3), ("block", ctypes.c_uint * 3), ("shared_bytes", ctypes.c_uint)


class NodeParameters(ctypes.Structure):
    _fields_ = (("function", ctypes.c_void_p), *_GEOMETRY, ("arguments", ctypes.c_void_p))


class LaunchConfiguration(ctypes.Structure):
    _fields_ = (*_GEOMETRY, ("stream", ctypes.c_void_p), ("attributes", ctypes.c_void_p), ("count", ctypes.c_uint))


def compile_kernels(kernels, capability, processes):
    """A kernel's "machine code" is its source and parameters."""

    def binary(kernel):
        blocks = [re.search(r"\[.*\]", type) for type, _ in kernel.parameters]
        boxes = [(json.loads(block[0]), 0) for block in blocks if block]
        code = json.dumps([kernel.source, kernel.parameters]).encode()
        return Binary("kernel", code, 32 * kernel.warps, 0, len(kernel.parameters) + 4 * len(boxes) + 2, boxes)

    return {kernel: binary(kernel) for kernel in kernels}


def _read(address, dtype, count=1):
    return np.frombuffer(ctypes.string_at(address, count * np.dtype(dtype).itemsize), dtype)


def _write(address, value, dtype=np.uint64):
    data = np.asarray(value, dtype).tobytes()
    ctypes.memmove(address, data, len(data))


class Driver:
    def __init__(self):
        self.hardware = Hardware(capability=90, sm_count=2, shared_bytes=227 << 10)
        self.version, self.gpus, self.capacity = 13000, 2, 1 << 30
        self.calls = Counter()
        self._natives, self._faults = {}, []
        self.open_gpu = cache(lambda index: Gpu(self, index))
        self._objects, self._handles = {}, itertools.count(1)
        self._blocks, self._lock, self._thread = {}, threading.RLock(), threading.local()

    def __getattr__(self, name):
        if not name.startswith("cu"):
            raise AttributeError(name)
        method = getattr(self, "_" + name.removeprefix("cu").removesuffix("_v2"), None)

        def call(*words):
            with self._lock:
                self.calls[name] += 1
                if not name.startswith(_WITHOUT_CONTEXT) and not getattr(self._thread, "depth", 0):
                    return _INVALID_CONTEXT
                return method(*(word.value for word in words)) or 0

        def call_natively(*words):
            """An exception cannot cross native code, so it waits until the driver is asked what went wrong."""
            try:
                return call(*map(ctypes.c_uint64, words[: len(inspect.signature(method).parameters)]))
            except Exception as error:
                self._faults.append(error)
                return _LAUNCH_FAILED

        if name not in self._natives:
            self._natives[name] = _Native(call_natively)
        call._as_parameter_ = self._natives[name]
        return call

    @property
    def allocated(self):
        return sum(size for size, _ in self._blocks.values())

    def check_access(self, addresses):
        starts = sorted(self._blocks)
        ends = np.array([0, *(start + self._blocks[start][0] for start in starts)], np.uint64)
        blocks = np.searchsorted(np.array(starts, np.uint64), addresses, "right")
        assert np.all(addresses < ends[blocks]), "an access lies outside all memory"

    def _new(self, result, value=None):
        handle = next(self._handles)
        self._objects[handle] = value
        _write(result, handle)

    def _nothing(self, *arguments):
        pass

    _Init = _FuncSetAttribute = _StreamSynchronize = _StreamWaitEvent = _EventQuery = _nothing
    _EventSynchronize = _DeviceGet = _DeviceGetPCIBusId = _nothing

    def _GetErrorString(self, status, result):
        if self._faults:
            raise self._faults.pop()

    def _forget(self, handle):
        del self._objects[handle]

    _StreamDestroy = _EventDestroy = _GraphDestroy = _GraphExecDestroy = _forget

    def _DriverGetVersion(self, result):
        _write(result, self.version, np.int32)

    def _DeviceGetCount(self, result):
        _write(result, self.gpus, np.int32)

    def _DeviceGetName(self, result, size, device):
        ctypes.memmove(result, b"Emulated card\0", 14)

    def _DeviceGetAttribute(self, result, attribute, device):
        capability, sm_count, shared_bytes = self.hardware
        values = {16: sm_count, 36: 1000, 37: 64, 75: capability // 10, 76: capability % 10, 97: shared_bytes}
        _write(result, values[attribute], np.int32)

    _DevicePrimaryCtxRetain = _StreamCreate = _EventCreate = _new

    def _CtxPushCurrent(self, context):
        self._thread.depth = getattr(self._thread, "depth", 0) + 1

    def _CtxPopCurrent(self, result):
        self._thread.depth -= 1

    def _MemAlloc(self, result, size, flags=0):
        """Memory starts as NaN, so that reading what was never written shows."""
        if self.allocated + size > self.capacity:
            return _OUT_OF_MEMORY
        block = np.full(size + 512, 255, np.uint8)
        address = block.ctypes.data + -block.ctypes.data % 256
        self._blocks[address] = size, block
        return _write(result, address)

    def _MemFree(self, address):
        del self._blocks[address]

    _MemHostAlloc, _MemFreeHost = _MemAlloc, _MemFree

    def _MemcpyAsync(self, target, source, size, stream):
        ctypes.memmove(target, source, size)

    def _Memcpy2DAsync(self, copy, stream):
        *sides, width, height = _read(copy, np.uint64, 16).tolist()
        starts = []
        for x, y, kind, host, device, array, pitch in (sides[:7], sides[7:]):
            assert x == y == array == 0 and (kind, bool(host), bool(device)) in [(1, True, False), (2, False, True)]
            assert 0 < width <= pitch < 2**31
            starts.append([host + device + row * pitch for row in range(height)])
            if device:
                self.check_access(np.array([device, starts[-1][-1] + width - 1], np.uint64))
        for source, target in zip(*starts, strict=True):
            ctypes.memmove(target, source, width)

    def _EventRecord(self, event, stream):
        self._objects[event] = time.perf_counter()

    def _EventElapsedTime(self, result, start, end):
        _write(result, 1000 * (self._objects[end] - self._objects[start]), np.float32)

    def _ModuleLoadData(self, result, image):
        self._new(result, json.loads(ctypes.string_at(image)))

    def _ModuleGetFunction(self, result, module, name):
        _write(result, module)

    def _TensorMapEncodeTiled(self, result, type, rank, address, sizes, strides, box, *options):
        (columns, rows), (stride,) = _read(sizes, np.uint64, 2), _read(strides, np.uint64)
        width, height = _read(box, np.uint32, 2).tolist()
        assert rows and columns
        assert result % 64 == address % 16 == stride % 16 == width * _MAP_SIZES[type] % 16 == 0 and height <= 256
        _write(result, [address, rows, columns, stride // _MAP_SIZES[type], height, width])

    def _GraphCreate(self, result, flags):
        self._new(result, {})

    def _GraphAddKernelNode(self, result, graph, dependencies, count, parameters):
        self._new(result)
        self._GraphExecKernelNodeSetParams(graph, int(_read(result, np.uint64)[0]), parameters)

    def _GraphAddDependencies(self, graph, earlier, later, edge, count):
        assert [int(_read(each, np.uint64)[0]) for each in (earlier, later)] == list(self._objects[graph])[-2:]

    def _GraphInstantiateWithFlags(self, result, graph, flags):
        self._new(result, dict(self._objects[graph]))

    def _GraphExecKernelNodeSetParams(self, graph, node, address):
        call = NodeParameters.from_address(address)
        self._objects[graph][node] = self._read_launch(call.function, call.arguments, call)

    def _LaunchKernelEx(self, address, function, arguments, extra):
        call = LaunchConfiguration.from_address(address)
        assert call.count == (self.hardware.capability >= 90) and not extra
        interpret(*self._read_launch(function, arguments, call))

    def _read_launch(self, function, arguments, geometry):
        assert geometry.grid[0] > 0 and geometry.block[0] % 32 == 0
        assert geometry.grid[1:] == geometry.block[1:] == [1, 1]
        source, parameters = self._objects[function]
        slots = (int(_read(arguments + 8 * position, np.uint64)[0]) for position in itertools.count())
        values = []
        for type, multiple in parameters:
            if type.startswith("tensordesc"):
                start, rows, columns, stride, *block = _read(next(slots), np.uint64, 6).tolist()
                sizes = [_read(next(slots), dtype)[0] for dtype in (np.int32, np.int32, np.int64, np.int64)]
                assert sizes == [rows, columns, stride, 1]
                values.append((start, (rows, columns), stride, block))
            else:
                values.append(_read(next(slots), _SCALARS.get(type, np.uint64))[0])
                assert multiple == 1 or values[-1] % multiple == 0, "the compiler was promised a multiple"
        return source, [type for type, _ in parameters], values, geometry.grid[0]

    def _GraphLaunch(self, graph, stream):
        for node in self._objects[graph].values():
            interpret(*node)
