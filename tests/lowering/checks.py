import numpy as np

from halfstep.backends.reference.backend import ReferenceBackend
from halfstep.backends.segments import Segments
from halfstep.lowering.lower import Lowerer
from tests.engines import kinds_of
from tests.models import relative_error, run_onnxruntime


def lowered(net, *outputs, kinds=None, feed=None, tolerance=1e-5, **options):
    """The network, once it has given ONNX Runtime's results."""
    feed, graph = feed or net.feed(), net.graph(*outputs)
    network = Lowerer(graph, **options).lower({name: array.shape for name, array in feed.items()})
    program = ReferenceBackend(Segments(1)).compile(network, {})
    results = program.run([feed[spec.name] for spec in graph.inputs])
    for name, expected in run_onnxruntime(net.model(*outputs), feed).items():
        assert results[name].dtype == expected.dtype
        assert relative_error(results[name], expected) <= tolerance
    assert kinds is None or kinds_of(network) == kinds
    return network


def rounded(net, x, scale=0.05, zero=100, dtype=np.uint8):
    return net.DequantizeLinear(net.QuantizeLinear(x, scale, dtype(zero)), scale, dtype(zero))
