"""One session of ONNX Runtime, which is imported only once a session is made."""

import ctypes
import os
import re
import weakref
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from halfstep.errors import DataError, ModelError, UsageError
from halfstep.ir.graph import Graph
from halfstep.ir.onnx.nodes import describe
from halfstep.ir.onnx.proto import to_stored, with_dimensions_untied
from halfstep.ir.tensors import is_packed, numpy_type, onnx_type, to_array, to_raw
from halfstep.ops.onnxruntime.known_faults import disabled_optimisers

if TYPE_CHECKING:
    from onnxruntime import OrtValue, SessionOptions

# Smaller constants stay in the message, where ONNX Runtime's shape inference can read them.
_INLINE_BYTES = 1 << 16
_FATAL_ONLY = 4
_SPIN_MICROSECONDS = 500
_FOREIGN_TYPE = re.compile(r"tensor\((bfloat16|float[468]e|u?int[24]\))")


class NodeFailedError(DataError):
    """The inputs were accepted, and then a node failed."""


class BareSession:
    """Runs a graph as it is, with no guard against what ends the process. See `Session` for the options."""

    def __init__(
        self,
        graph: Graph,
        threads: int | None = 1,
        optimize: bool = False,
        fuse_quantised: bool = False,
        spin: bool = False,
        block_channels: bool = False,
    ) -> None:
        import onnxruntime

        self._outputs = [spec.name for spec in graph.outputs]
        options = _options(threads, optimize, spin)
        for key in () if fuse_quantised else ("disable_quant_qdq", "disable_double_qdq_remover"):
            options.add_session_config_entry(f"session.{key}", "1")
        _register_libraries(options, graph)
        large = {name: value for name, value in graph.constants.items() if _is_large(value)}
        # ONNX Runtime reuses a buffer for any tensor whose dimensions have the same names, and fails if they differ.
        model = to_stored(with_dimensions_untied(graph), large).proto
        for tensor in model.graph.initializer:
            if tensor.name in large:
                tensor.data_location = onnx.TensorProto.EXTERNAL
                tensor.external_data.add(key="location", value="memory")
        try:
            self._weights = [_to_ort_value(value) for value in large.values()]  # The session borrows them.
            if large:
                options.add_external_initializers(list(large), self._weights)
            self._open = partial(
                onnxruntime.InferenceSession,
                model.SerializeToString(),
                options,
                providers=["CPUExecutionProvider"],
                enable_fallback=False,
                disabled_optimizers=disabled_optimisers(fuse_quantised, block_channels),
            )
            self._session = self._open()
        except Exception as error:
            raise ModelError(_refusal(graph, error)) from error
        if threads != 1:
            _threaded.add(self)
        self._has_foreign_outputs = any(_FOREIGN_TYPE.match(output.type) for output in self._session.get_outputs())

    def run(self, feed: Mapping[str, object]) -> list[Any]:
        return self.run_as_given({name: _to_input(value) for name, value in feed.items()})

    def run_as_given(self, given: Mapping[str, object]) -> list[Any]:
        """The outputs in order, with no work spent on the inputs."""
        try:
            self._session = self._session or self._open()
            if not self._has_foreign_outputs:
                return self._session.run(self._outputs, given)
            values = {
                name: _to_ort_value(each) if isinstance(each, np.ndarray) else each for name, each in given.items()
            }
            return list(map(_from_ort_value, self._session.run_with_ort_values(self._outputs, values)))
        except Exception as error:
            kind = NodeFailedError if "while running" in str(error) else DataError
            raise kind(f"The model cannot run on these inputs. ONNX Runtime says: {_gist(error)}") from error

    def abandon(self) -> None:
        """After a fork, the next run opens a new session. Freeing the old one would wait for ever for its threads."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._session))
        self._session = None


_threaded: weakref.WeakSet[BareSession] = weakref.WeakSet()


def _reopen_after_fork() -> None:
    for session in _threaded:
        session.abandon()


os.register_at_fork(after_in_child=_reopen_after_fork)


def _options(threads: int | None, optimize: bool, spin: bool) -> "SessionOptions":
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads or 0
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spin)))
    options.add_session_config_entry("session.intra_op.spin_duration_us", str(_SPIN_MICROSECONDS))
    options.add_session_config_entry("session.inter_op.allow_spinning", "0")
    options.add_session_config_entry("session.x64quantprecision", "1")  # Without VNNI, its INT8 sums would saturate.
    return options


def _register_libraries(options: "SessionOptions", graph: Graph) -> None:
    for path in dict.fromkeys(path for node in graph.nodes if node.plugins for path in node.plugins.libraries):
        try:
            options.register_custom_ops_library(path)
        except Exception as error:
            raise UsageError(f"ONNX Runtime cannot load the plugin {path}. It says: {_gist(error)}") from error


def _is_large(value: np.ndarray) -> bool:
    return value.nbytes > _INLINE_BYTES and value.dtype.kind not in "OU" and not is_packed(value.dtype)


def is_foreign(dtype: np.dtype) -> bool:
    """Whether a type comes from ml_dtypes, which ONNX Runtime's bindings do not know."""
    return dtype.isbuiltin == 2


def _to_input(value: object) -> object:
    if isinstance(value, np.generic):
        value = np.asarray(value)
    return _to_ort_value(value) if isinstance(value, np.ndarray) and is_foreign(value.dtype) else value


def _to_ort_value(array: np.ndarray) -> "OrtValue":
    from onnxruntime import OrtValue

    if not is_foreign(array.dtype):
        return OrtValue.ortvalue_from_numpy(np.asarray(array, order="C"))
    if not is_packed(array.dtype):
        bits = np.asarray(array, order="C").view(f"u{array.itemsize}")
        return OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx_type(array.dtype))
    value = OrtValue.ortvalue_from_shape_and_type(list(array.shape), onnx_type(array.dtype))
    raw = to_raw(array)
    ctypes.memmove(value.data_ptr(), raw.ctypes.data, min(raw.size, value.tensor_size_in_bytes()))
    return value


def _from_ort_value(value: "OrtValue") -> np.ndarray:
    if not is_foreign(numpy_type(value.element_type())):
        return value.numpy().copy()
    raw = np.empty(value.tensor_size_in_bytes(), np.uint8)
    ctypes.memmove(raw.ctypes.data, value.data_ptr(), raw.size)
    return to_array(onnx.TensorProto(data_type=value.element_type(), dims=value.shape()), raw)


def _refusal(graph: Graph, error: Exception) -> str:
    """ONNX Runtime names the node at fault in some messages, and only its operator in others."""
    said = _gist(error)
    quoted = {name for pair in re.findall(r"'([^']*)'|\(([^()]*)\)", said) for name in pair}
    words = set(re.findall(r"\w+", said))
    suspects = [node for node in graph.nodes if node.name in quoted] or [n for n in graph.nodes if n.op in words]
    subject = f"node {describe(suspects[0])}" if suspects else "the model"
    return f"Nothing can run {subject}. Export it with other operators or types. ONNX Runtime says: {said}"


def _gist(error: Exception) -> str:
    """The message without its status code and its C++ source position."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    return " ".join(re.sub(r"\S+\.(?:cc|h|cpp):\d+ .*?\)(?: const)?(?: \[with .*?\])? ", "", text).split())
