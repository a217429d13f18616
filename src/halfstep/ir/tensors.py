"""ONNX's stored tensors as NumPy arrays, and back."""

import math
from functools import cache

import numpy as np
import onnx
from onnx import helper, numpy_helper

from halfstep.errors import ModelError
from halfstep.ir.limits import check_tensor_size
from halfstep.ir.nibbles import NIBBLE_TYPES, Nibbles, nibbles_in

_PACKED_BITS = {
    "int2": 2,
    "uint2": 2,
    "int4": 4,
    "uint4": 4,
    "float4_e2m1fn": 4,
    "float6_e2m3fn": 6,
    "float6_e3m2fn": 6,
}


@cache
def numpy_type(code: int) -> np.dtype:
    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ModelError(f"The model uses the unknown element type {code}. Export it again, or upgrade onnx.") from None


@cache
def onnx_type(dtype: np.dtype) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def is_packed(dtype: np.dtype) -> bool:
    """Whether ONNX stores less than a byte for each element, where NumPy stores one."""
    return dtype.kind not in "fiub" and dtype.name in _PACKED_BITS


def stored_size(tensor: onnx.TensorProto) -> int:
    """The bytes that a tensor's shape and type call for."""
    dtype = numpy_type(tensor.data_type)
    check_tensor_size(tensor.name, dtype, tensor.dims)
    bits = _PACKED_BITS[dtype.name] if is_packed(dtype) else 8 * dtype.itemsize
    return (math.prod(tensor.dims) * bits + 7) // 8


def to_array(tensor: onnx.TensorProto, raw: np.ndarray | None = None) -> np.ndarray:
    """`raw` holds the tensor's bytes where they are kept apart from it. The result is then a view of them."""
    dtype, size, shape = numpy_type(tensor.data_type), stored_size(tensor), tuple(tensor.dims)
    try:
        if raw is None:
            return np.asarray(numpy_helper.to_array(tensor), dtype)
        if raw.size != size:
            raise ValueError(f"it has {raw.size} bytes, where its shape needs {size}")
        if is_packed(dtype):
            return numpy_helper.to_array(onnx.TensorProto(data_type=tensor.data_type, dims=shape, raw_data=bytes(raw)))
        return raw.view(dtype).reshape(shape)
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        raise ModelError(f"Tensor {tensor.name!r} is damaged: {error}. Export the model again.") from error


def to_levels(tensor: onnx.TensorProto, raw: np.ndarray | None) -> np.ndarray:
    """As `to_array`, but a 4-bit matrix stays packed."""
    dtype, shape = numpy_type(tensor.data_type), tuple(tensor.dims)
    if raw is None or dtype not in NIBBLE_TYPES or len(shape) != 2 or shape[1] % 2 or raw.size != stored_size(tensor):
        return to_array(tensor, raw)
    return nibbles_in(raw.reshape(shape[0], shape[1] // 2), dtype)


def to_dense(sparse: onnx.SparseTensorProto) -> np.ndarray:
    name, values, indices = sparse.values.name, to_array(sparse.values), to_array(sparse.indices)
    check_tensor_size(name, values.dtype, sparse.dims)
    try:
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        if indices.ndim == 2:
            dense[tuple(indices.T)] = values
        else:
            dense.reshape(-1)[indices] = values
    except MemoryError:
        raise ModelError(f"There is not enough memory for sparse tensor {name!r} in its dense form.") from None
    except (ValueError, IndexError) as error:
        raise ModelError(f"Sparse tensor {name!r} is damaged: {error}. Export the model again.") from error
    return dense


def to_raw(array: np.ndarray) -> np.ndarray:
    """The bytes that ONNX stores for an array of numbers, without a copy where they are the array's own."""
    if isinstance(array, Nibbles) and not array.is_transposed:
        return (array.base ^ np.uint8(array.flipped_bits) if array.flipped_bits else array.base).reshape(-1)
    if is_packed(array.dtype):
        return np.frombuffer(numpy_helper.from_array(array).raw_data, np.uint8)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
