"""cuBLASLt and cuDNN, through PyTorch. A call is recorded once as a CUDA graph, which becomes a node of ours."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from halfstep.backends.cuda.driver import Stream
from halfstep.backends.cuda.launch import LONGEST_FP8_SUM, LibraryCall
from halfstep.backends.cuda.tensors import cuda_torch
from halfstep.backends.strided import Buffer, Strided
from halfstep.errors import TacticError
from halfstep.timer import collector_paused

if TYPE_CHECKING:
    from torch import Tensor

_recording = threading.Lock()  # PyTorch's settings are the whole process's.


class Recording(NamedTuple):
    graph: int
    owner: object
    """PyTorch's graph, which holds the library's workspace."""


@cache
def are_installed() -> bool:
    """Without importing PyTorch, which takes seconds."""
    found = find_spec("torch")
    return bool(found and found.origin and Path(found.origin).with_name("lib").joinpath("libtorch_cuda.so").exists())


def record(call: LibraryCall, addresses: Mapping[Buffer, int], stream: Stream) -> Recording:
    """The call also runs, and overwrites its tensors. Calls that may overlap need a stream each, for its workspace."""
    try:
        return _record(cuda_torch(), call, addresses, stream)
    except Exception as error:  # A broken or old PyTorch, or a full GPU, may raise anything.
        raise TacticError(f"PyTorch could not run {call.library}: {error!r}") from error


def _record(torch: ModuleType, call: LibraryCall, addresses: Mapping[Buffer, int], stream: Stream) -> Recording:
    graph, index = torch.cuda.CUDAGraph(keep_graph=True), stream.gpu.index
    with (
        _recording,
        _own_settings(torch, call.tf32),
        torch.cuda.stream(torch.cuda.ExternalStream(stream.handle, index)),
    ):
        tensors = [_tensor_at(torch, addresses[place.buffer], place, index) for place in call.places]
        run(torch, call, *tensors)
        if call.window and not keeps_windows(torch, call, *tensors):
            raise ValueError("its algorithm for this shape mixes pixels beyond a window, as Winograd's and an FFT do")
        stream.finish()
        with collector_paused():
            graph.capture_begin(capture_error_mode="relaxed")
            try:
                run(torch, call, *tensors)
            finally:
                graph.capture_end()
    return Recording(graph.raw_cuda_graph(), graph)


def run(torch: ModuleType, call: LibraryCall, x: Tensor, weights: Tensor, sums: Tensor) -> None:
    if window := call.window:
        geometry = (
            [before for before, _ in window.pads],
            window.strides,
            window.dilations,
            x.shape[1] // weights.shape[1],
        )
        torch.ops.aten.cudnn_convolution.out(x, weights, *geometry, False, True, call.tf32, out=sums)
    elif x.dtype == torch.int8:
        torch._int_mm(x, weights.T, out=sums)
    elif x.dtype == torch.float32:
        torch.mm(x, weights.T, out=sums)
    elif x.dtype.itemsize == 2:
        torch.mm(x, weights.T, torch.float32, out=sums)
    else:
        one, is_short = sums.new_ones(()), x.shape[-1] <= LONGEST_FP8_SUM
        torch._scaled_mm(x, weights.T, one, one, out_dtype=torch.float32, use_fast_accum=is_short, out=sums)


def keeps_windows(torch: ModuleType, call: LibraryCall, x: Tensor, weights: Tensor, sums: Tensor) -> bool:
    """Whether a NaN reaches only the outputs that read it. PyTorch does not tell which algorithm cuDNN picks."""
    assert call.window
    window, filters = call.window, sums.shape[1] * weights.shape[1] // x.shape[1]
    axes = zip(sums.shape[2:], window.strides, window.kernel, window.dilations, window.pads, strict=True)
    reads = [np.add.outer(np.arange(n) * step, np.arange(k) * gap) - pads[0] for n, step, k, gap, pads in axes]
    for spot in range(2):  # The first pixel of a patch reaches only its first output, even through a transform.
        row, column = (min(spot, size - 1) for size in x.shape[2:])
        x.zero_()[0, 0, row, column] = np.nan
        run(torch, call, x, weights, sums)
        if sums[0].isnan().sum().item() > filters * np.sum(reads[0] == row) * np.sum(reads[1] == column):
            return False
    return True


@contextmanager
def _own_settings(torch: ModuleType, tf32: bool) -> Iterator[None]:
    """Override the caller's PyTorch settings. Sums are written as FP32, so none is ever narrower."""
    settings = torch.backends.cuda
    before = settings.matmul.fp32_precision, settings.preferred_blas_library()
    settings.matmul.fp32_precision = "tf32" if tf32 else "ieee"
    settings.preferred_blas_library("cublaslt")
    try:
        with torch.autocast("cuda", enabled=False):
            yield
    finally:
        settings.matmul.fp32_precision = before[0]
        settings.preferred_blas_library(before[1])


def _tensor_at(torch: ModuleType, address: int, place: Strided, index: int) -> Tensor:
    layout = {"data": (address, False), "shape": (place.buffer.nbytes,), "typestr": "|u1", "version": 2}
    memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout), device=f"cuda:{index}")
    return view_of(torch, memory, place)


def view_of(torch: ModuleType, memory: Tensor, place: Strided) -> Tensor:
    """A library reads the layout from the strides, so even an axis of size 1 gets its own."""
    strides, step = list(place.strides), 1
    for axis in (1, 3, 2, 0) if len(strides) == 4 else (1, 0):
        strides[axis] = strides[axis] or step
        step = strides[axis] * place.shape[axis]
    return memory.view(getattr(torch, place.dtype.name)).as_strided(place.shape, strides, place.offset)
