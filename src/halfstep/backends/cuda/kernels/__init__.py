"""One module for each kernel: what it needs, its tactics, and the source that it writes."""

from halfstep.backends.cuda.kernels import (
    attention,
    blocked_gemm,
    compaction,
    cumulative_sum,
    deformable,
    elementwise,
    gather,
    gemm_tactics,
    matvec,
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
from halfstep.backends.cuda.kernels.generator import KernelGenerator
from halfstep.backends.layout import Copy
from halfstep.layers import kinds

GENERATORS: dict[type[kinds.Core], KernelGenerator] = {
    kinds.Attention: attention.GENERATOR,
    kinds.BlockedGather: gather.BLOCKED_GENERATOR,
    kinds.BlockedMatMul: blocked_gemm.GENERATOR,
    kinds.Compaction: compaction.GENERATOR,
    kinds.Convolution: gemm_tactics.CONVOLUTION_GENERATOR,
    kinds.CumulativeSum: cumulative_sum.GENERATOR,
    kinds.DeformableAttention: deformable.GENERATOR,
    kinds.Depthwise: window.GENERATOR,
    kinds.Elementwise: elementwise.GENERATOR,
    kinds.Gather: gather.GENERATOR,
    kinds.GridSample: sampling.GENERATOR,
    kinds.MatMul: matvec.MATMUL_GENERATOR,
    kinds.Normalization: rows.GENERATOR,
    kinds.Pool: window.GENERATOR,
    kinds.Recurrence: recurrence.GENERATOR,
    kinds.Reduction: reduction.GENERATOR,
    kinds.Resample: resample.GENERATOR,
    kinds.Suppression: suppression.GENERATOR,
    kinds.Scatter: scatter.GENERATOR,
    kinds.RoiAlign: roi_align.GENERATOR,
    kinds.TopK: top_k.GENERATOR,
    Copy: elementwise.GENERATOR,
}
