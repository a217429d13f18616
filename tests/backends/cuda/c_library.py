"""An exported GPU library, called through ctypes as a C program would call it."""

import ctypes
import math
import re
from typing import NamedTuple

import numpy as np

from halfstep.backends.cuda.driver import Memory, Stream, upload


class LibraryError(Exception):
    """Its text starts with the code's name."""


class Tensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("rank", ctypes.c_int32), ("shape", ctypes.c_int64 * 8))


class Queued(NamedTuple):
    """A call that has returned, and the memory that it uses."""

    stream: Stream
    outputs: list[Tensor]
    dtypes: list[np.dtype]
    memory: list[object]

    def results(self):
        arrays = [np.empty(at.shape[: at.rank], dtype) for at, dtype in zip(self.outputs, self.dtypes, strict=True)]
        with self.stream.gpu:
            for array, tensor in zip(arrays, self.outputs, strict=True):
                self.stream.copy(array.ctypes.data, tensor.data, array.nbytes)
            self.stream.finish()
        return arrays


class Library:
    def __init__(self, folder, gpu, raise_faults):
        self.folder, self._gpu, self._raise_faults = folder, gpu, raise_faults
        self._library, header = ctypes.CDLL(folder / f"lib{folder.name}.so"), (folder / f"{folder.name}.h").read_text()
        self._function("error").restype = ctypes.c_char_p
        self._codes = {int(number): name for name, number in re.findall(r"HALFSTEP_(\w+) = (\d+)", header)}
        self._dtypes = [*map(np.dtype, re.findall(r'", "(\w+)", \d', header.partition("_OUTPUT_PORTS")[2]))]
        self.contexts = []
        with gpu:
            self.stream = Stream(gpu)

    def create(self):
        self._check(self._function("create")(0, ctypes.byref(context := ctypes.c_void_p())), None)
        self.contexts.append(context)
        return context

    def close(self):
        while self.contexts:
            self._function("destroy")(self.contexts.pop())
        self._raise_faults()

    def reset(self):
        self._check(self._function("reset")(self.contexts[0]), self.contexts[0])

    def run(self, feed, **options):
        return self.queue(feed, **options).results()

    def queue(self, feed, context=None, stream=None, offset=0):
        """In new buffers on the GPU, each so many elements into its memory."""
        arrays, stream = [np.asarray(each) for each in feed.values()], stream or self.stream
        context, inputs, outputs = self._shaped(arrays, context)
        with self._gpu:
            memory = [upload(self._gpu, np.concatenate([np.zeros(offset, x.dtype), x.ravel()])) for x in arrays]
            for tensor, dtype in zip(outputs, self._dtypes, strict=True):
                memory.append(Memory(self._gpu, (offset + math.prod(tensor.shape[: tensor.rank])) * dtype.itemsize))
        dtypes = [*(array.dtype for array in arrays), *self._dtypes]
        for tensor, block, dtype in zip([*inputs, *outputs], memory, dtypes, strict=True):
            tensor.data = block.address + offset * dtype.itemsize
        self._check(self._function("run")(context, inputs, outputs, ctypes.c_void_p(stream.handle)), context)
        return Queued(stream, [*outputs], self._dtypes, memory)

    def run_on_host_arrays(self, feed, stream=None):
        """It reads the outputs as soon as the call returns."""
        arrays = [np.asarray(each, order="C") for each in feed.values()]
        context, inputs, outputs = self._shaped(arrays, None)
        results = [np.zeros(at.shape[: at.rank], dtype) for at, dtype in zip(outputs, self._dtypes, strict=True)]
        for tensor, array in zip([*inputs, *outputs], arrays + results, strict=True):
            tensor.data = array.ctypes.data
        handle = ctypes.c_void_p(stream and stream.handle)
        self._check(self._function("run")(context, inputs, outputs, handle), context)
        shapes = (at.shape[: at.rank] for at in outputs)
        return [x.ravel()[: math.prod(shape)].reshape(shape).copy() for x, shape in zip(results, shapes, strict=True)]

    def _shaped(self, arrays, context):
        context = context or (self.contexts[0] if self.contexts else self.create())
        inputs = (Tensor * len(arrays))(*(Tensor(None, each.ndim, each.shape) for each in arrays))
        outputs = (Tensor * len(self._dtypes))()
        self._check(self._function("output_shapes")(context, inputs, outputs), context)
        return context, inputs, outputs

    def _function(self, name):
        return getattr(self._library, f"{self.folder.name}_{name}")

    def _check(self, status, context):
        self._raise_faults()
        if status:
            raise LibraryError(f"{self._codes[status]}: {self._function('error')(context).decode()}")
