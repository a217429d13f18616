"""One module for each kernel: what it needs, how its arguments are made, and the code that it emits."""

from halfstep.backends.cpu.kernels import (
    attention,
    batched,
    compaction,
    convolution,
    cumulative_sum,
    elementwise,
    gather,
    recurrence,
    reduction,
    resample,
    roi_align,
    rows,
    sampling,
    scatter,
    suppression,
    top_k,
    window,
)
from halfstep.backends.cpu.kernels.blocked import launches as blocked
from halfstep.backends.cpu.launch import KernelGenerator
from halfstep.backends.layout import Copy
from halfstep.layers import kinds

_GENERATORS: dict[type[kinds.Core], KernelGenerator] = {
    kinds.Attention: attention.GENERATOR,
    kinds.BlockedGather: blocked.GATHER_GENERATOR,
    kinds.BlockedMatMul: blocked.PRODUCT_GENERATOR,
    kinds.Compaction: compaction.GENERATOR,
    kinds.Convolution: convolution.GENERATOR,
    kinds.CumulativeSum: cumulative_sum.GENERATOR,
    kinds.DeformableAttention: sampling.DEFORMABLE_GENERATOR,
    kinds.Depthwise: window.GENERATOR,
    kinds.Elementwise: elementwise.GENERATOR,
    kinds.Gather: gather.GENERATOR,
    kinds.GridSample: sampling.GRID_GENERATOR,
    kinds.MatMul: convolution.LINEAR_GENERATOR,
    kinds.Normalization: rows.GENERATOR,
    kinds.Pool: window.GENERATOR,
    kinds.Recurrence: recurrence.GENERATOR,
    kinds.Reduction: reduction.GENERATOR,
    kinds.Resample: resample.GENERATOR,
    kinds.Suppression: suppression.GENERATOR,
    kinds.Scatter: scatter.GENERATOR,
    kinds.TopK: top_k.GENERATOR,
    kinds.RoiAlign: roi_align.GENERATOR,
    Copy: elementwise.GENERATOR,
}


def generator_of(layer: kinds.Layer) -> KernelGenerator:
    if isinstance(layer.core, kinds.MatMul) and layer.inputs[1].value is None:
        return batched.GENERATOR
    return _GENERATORS[type(layer.core)]
