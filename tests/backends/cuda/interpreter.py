"""Runs a kernel in Triton's interpreter, with NumPy in the place of what that lacks or gets wrong."""

from dataclasses import replace
from functools import cache

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from halfstep.backends.cuda import intrinsics
from halfstep.backends.cuda.worker import define
from halfstep.layers.tensor import BF16, F8, F32, LARGEST_F8

_defined = cache(define)
_NOT_IN_NUMPY = {"bf16": BF16, "fp8e4nv": F8}


def _in_numpy(function):
    def call(*tensors):
        tensors = [tl.cast(each, tl.float32) if not isinstance(each, tl.tensor) else each for each in tensors]
        result = function(*(each.handle.data for each in tensors))
        dtype = getattr(tl, result.dtype.name) if result.dtype.kind == "i" else tensors[0].dtype
        is_block = any(each.type.is_block() for each in tensors)
        return tl.tensor(TensorHandle(result, dtype), tl.block_type(dtype, list(result.shape)) if is_block else dtype)

    return call


def _saturate(x, zero):
    return _in_numpy(lambda x: np.clip(np.nan_to_num(np.rint(x)) + zero, -128, 127).astype(np.int8))(x)


def _stacked_bytes(*parts):
    return np.stack(np.broadcast_arrays(*parts), axis=-1).view(np.int32)[..., 0]


def _dot_bytes(a, b, total):
    a, b = (np.ascontiguousarray(each)[..., None].view(np.int8).astype(np.int32) for each in (a, b))
    return total + (a * b).sum(axis=-1, dtype=np.int32)


def _overlapped_int8_dot(a, b, total):
    a, b = (each.to(tl.int8, bitcast=True) for each in (a, b))
    return tl.dot(a, b, total.to(tl.int32, bitcast=True), out_dtype=tl.int32).to(tl.float32, bitcast=True)


_INTRINSICS = {
    "follow_previous_kernel": lambda: None,
    "prefetch": lambda start, nbytes, threads: None,
    "overlapped_int8_dot": _overlapped_int8_dot,
    "row_max": _in_numpy(lambda x: x.max(axis=1, keepdims=True)),
    "row_min": _in_numpy(lambda x: x.min(axis=1, keepdims=True)),
    "row_prod": _in_numpy(lambda x: x.prod(axis=1, keepdims=True, dtype=x.dtype)),
    "fmod": _in_numpy(np.fmod),
    "rint": _in_numpy(np.rint),
    "rough_exp2": _in_numpy(np.exp2),
    "rough_reciprocal": _in_numpy(np.reciprocal),
    "rough_tanh": _in_numpy(np.tanh),
    "in_steps": _in_numpy(lambda x, scale: np.fmax(np.fmin(x / scale, 512), -512)),
    "within_unit": _in_numpy(lambda x: np.clip(np.nan_to_num(x), 0, 1)),
    "stacked_bytes": _in_numpy(_stacked_bytes),
    "dot_bytes": _in_numpy(_dot_bytes),
    "tanh": _in_numpy(np.tanh),
    "power": _in_numpy(lambda x, y: np.power(x.astype(float), y).astype(F32)),
    "saturate": _saturate,
}


def _values(handle):
    dtype = _NOT_IN_NUMPY.get(handle.dtype.scalar.name)
    return handle.data if dtype is None else handle.data.view(dtype).astype(F32)


def mend(monkeypatch, check_access):
    """The interpreter rounds to BF16 and FP8 wrongly, and multiplies BF16 as integers.

    `check_access` sees every address."""
    cast, splat = InterpreterBuilder.cast_impl, InterpreterBuilder.create_splat
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def mended_cast(self, x, to):
        if to.scalar == tl.bfloat16:
            return TensorHandle(_values(x).astype(BF16).view(np.uint16), tl.bfloat16)
        if to.scalar == tl.float8e4nv:
            return TensorHandle(np.clip(_values(x), -LARGEST_F8, LARGEST_F8).astype(F8).view(np.uint8), tl.float8e4nv)
        return cast(self, TensorHandle(_values(x), tl.float32) if x.dtype.scalar.name in _NOT_IN_NUMPY else x, to)

    def mended_dot(self, a, b, total, *options):
        product = _values(a).astype(np.float64) @ _values(b).astype(np.float64)
        summed = (product + total.data).astype(np.int64 if total.dtype.is_int() else F32)
        return TensorHandle(summed.astype(total.data.dtype), total.dtype.scalar)

    def mended_splat(self, to, x):
        """A scalar comparison keeps its operands' type."""
        return splat(self, to, TensorHandle(x.data, tl.int1) if x.data.dtype == bool else x)

    def checked_load(self, pointers, mask, *more, **options):
        mask = TensorHandle(mask.data.astype(bool), tl.int1)  # A scalar comparison keeps its operands' type.
        check_access(pointers.data[np.broadcast_to(mask.data, pointers.data.shape)])
        return load(self, pointers, mask, *more, **options)

    def checked_store(self, pointers, value, mask, *more, **options):
        check_access(pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)])
        return store(self, pointers, value, mask, *more, **options)

    for name, method in [("cast_impl", mended_cast), ("create_dot", mended_dot), ("create_splat", mended_splat)]:
        monkeypatch.setattr(InterpreterBuilder, name, method)
    monkeypatch.setattr(InterpreterBuilder, "create_fp_to_fp", lambda self, x, to, rounding: mended_cast(self, x, to))
    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", checked_load)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_store", checked_store)
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    for name, function in _INTRINSICS.items():
        monkeypatch.setattr(intrinsics, name, function)


def _scalar(value, type):
    triton_type = tl.str_to_ty(type, None)
    return tl.tensor(TensorHandle(np.array([value]), triton_type), triton_type)


def _argument(value, type):
    if not type.startswith("tensordesc"):
        return _scalar(value, type)
    address, shape, stride, block = value
    return interpreter.interpreter_semantic.make_tensor_descriptor(
        _scalar(np.uint64(address), "*" + type[len("tensordesc<") : type.index("[")]),
        [_scalar(np.int32(size), "i32") for size in shape],
        [_scalar(np.int64(stride), "i64"), tl.constexpr(1)],
        [tl.constexpr(size) for size in block],
    )


def interpret(source, types, values, programs):
    function, builder = _defined(source).rewrite(), interpreter.interpreter_builder
    patches = interpreter._patch_lang(function)
    try:
        arguments = list(map(_argument, values, types))
        builder.set_grid_dim(programs, 1, 1)
        with np.errstate(all="ignore"):
            for program in range(programs):
                builder.set_grid_idx(program, 0, 0)
                function(*arguments)
    finally:
        patches.restore()
