"""The emulated driver as a C library needs it. Work is done only when it is waited for, so a missing wait shows."""

import ctypes
import re
import subprocess
from collections import defaultdict, deque
from functools import cache, partial

import numpy as np

from halfstep.export.c.c_text import source
from tests.backends.cuda import emulator
from tests.backends.cuda.emulator import LaunchConfiguration, _read, _write
from tests.backends.cuda.interpreter import interpret

NAME = "libcudx.so.1"
"""As long as the real driver's name, which must not come to mean this one for the rest of the process."""
_FUNCTIONS = (*re.findall(r"X\((cu\w+)", source("cuda/driver.h")), "cuLaunchKernelEx", "cuTensorMapEncodeTiled")
_FIRST_CONTEXT, _DEVICE, _MEMORY_TYPE, _ORDINAL = 1 << 40, 2, 2, 9


@cache
def _forwarders(folder):
    """A shared library, each of whose functions calls the one in its place of `targets`."""
    parameters, arguments = (", ".join(f"{type}a{at}" for at in range(12)) for type in ("long ", ""))
    lines = [f"int (*targets[{len(_FUNCTIONS)}])({parameters});"]
    lines += [
        f"int {name}({parameters}) {{ return targets[{at}]({arguments}); }}" for at, name in enumerate(_FUNCTIONS)
    ]
    command = ["cc", "-shared", "-fPIC", "-xc", "-", f"-Wl,-soname,{NAME}", "-o", folder / NAME]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)
    return (ctypes.c_void_p * len(_FUNCTIONS)).in_dll(ctypes.CDLL(folder / NAME), "targets")


class QueuingDriver(emulator.Driver):
    def __init__(self):
        super().__init__()
        self.launches = []
        """Each kernel that was queued: its source, its grid, and those of its arguments that are no addresses."""
        self.capturing, self.contexts, self.failing = set(), 0, {}
        """`failing` has the status that a function, by its name, is to give."""
        self._queues, self._queued, self._pinned = defaultdict(deque), defaultdict(int), set()

    def answer_c(self, folder):
        """From now on, it gets the calls to the library called `NAME`."""
        self._entries = [emulator._Native(partial(self._from_c, name)) for name in _FUNCTIONS]
        _forwarders(folder)[:] = [ctypes.cast(each, ctypes.c_void_p).value for each in self._entries]

    def _from_c(self, name, *words):
        return self.failing.get(name) or getattr(self, name)._as_parameter_(*words)

    def raise_faults(self):
        if self._faults:
            raise self._faults[0]

    @property
    def is_busy(self):
        return any(self._queues.values())

    @property
    def holdings(self):
        return self.allocated, len(self._objects), self.contexts

    def _queue(self, stream, work):
        self._queues[stream].append(work)
        self._queued[stream] += 1

    def _finish(self, stream, count):
        queue = self._queues[stream]
        while self._queued[stream] - len(queue) < count:
            queue.popleft()()

    def _block_of(self, address):
        return next((start for start, (size, _) in self._blocks.items() if start <= address < start + size), None)

    def _StreamSynchronize(self, stream):
        self._finish(stream, self._queued[stream])

    def _EventRecord(self, event, stream):
        self._objects[event] = stream, self._queued[stream]

    def _EventSynchronize(self, event):
        self._finish(*self._objects[event] or (0, 0))

    _EventQuery = _EventSynchronize

    def _EventCreate(self, result, flags):
        self._new(result)

    def _StreamWaitEvent(self, stream, event, flags):
        self._queue(stream, partial(self._finish, *self._objects[event] or (0, 0)))

    def _StreamGetId(self, stream, result):
        _write(result, stream)

    def _StreamIsCapturing(self, stream, result):
        _write(result, stream in self.capturing, np.int32)

    def _MemcpyAsync(self, target, source, size, stream):
        """The driver has read pageable memory when it returns."""
        for start in filter(self._block_of, (target, source)):
            assert self._block_of(start + size - 1) == self._block_of(start), "a copy passes the end of its memory"
        read = source if self._block_of(source) else ctypes.string_at(source, size)
        self._queue(stream, partial(ctypes.memmove, target, read, size))

    def _MemsetD8Async(self, target, value, size, stream):
        self._queue(stream, partial(ctypes.memset, target, value & 255, size))

    def _MemHostAlloc(self, result, size, flags):
        status = self._MemAlloc(result, size)
        self._pinned.add(int(_read(result, np.uint64)[0]))
        return status

    def _MemFree(self, address):
        for stream in [*self._queues]:
            self._StreamSynchronize(stream)
        self._pinned.discard(address)
        super()._MemFree(address)

    _MemFreeHost = _MemFree

    def _PointerGetAttributes(self, count, attributes, results, address):
        block = self._block_of(address)
        values = {_MEMORY_TYPE: 1 if block in self._pinned else _DEVICE, _ORDINAL: 0} if block else {}
        for attribute, result in zip(_read(attributes, np.int32, count), _read(results, np.uint64, count), strict=True):
            _write(int(result), values.get(attribute, 0), np.int32)

    def _DevicePrimaryCtxRetain(self, result, device):
        self.contexts += 1
        _write(result, _FIRST_CONTEXT + device)

    def _DevicePrimaryCtxRelease(self, device):
        self.contexts -= 1

    def _DeviceGet(self, result, ordinal):
        _write(result, ordinal, np.int32)

    def _CtxPushCurrent(self, context):
        self._thread.stack = [*getattr(self._thread, "stack", ()), context]
        super()._CtxPushCurrent(context)

    def _CtxPopCurrent(self, result):
        self._thread.stack.pop()
        super()._CtxPopCurrent(result)

    def _CtxGetCurrent(self, result):
        _write(result, [0, *getattr(self._thread, "stack", ())][-1])

    def _CtxGetDevice(self, result):
        _write(result, self._thread.stack[-1] - _FIRST_CONTEXT, np.int32)

    _ModuleUnload = emulator.Driver._forget

    def _GraphAddKernelNode(self, result, graph, dependencies, count, parameters):
        """A node goes with its graph."""
        super()._GraphAddKernelNode(result, graph, dependencies, count, parameters)
        self._forget(int(_read(result, np.uint64)[0]))

    def _LaunchKernelEx(self, address, function, arguments, extra):
        call = LaunchConfiguration.from_address(address)
        self._queue_kernel(call.stream or 0, *self._read_launch(function, arguments, call))

    def _GraphLaunch(self, graph, stream):
        for node in self._objects[graph].values():
            self._queue_kernel(stream, *node)

    def _queue_kernel(self, stream, source, types, values, programs):
        pairs = zip(types, values, strict=True)
        numbers = [value[1:] if "desc" in type else value for type, value in pairs if not type.startswith("*")]
        self.launches.append((source, programs, numbers))
        self._queue(stream, partial(interpret, source, types, values, programs))
