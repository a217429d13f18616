"""One module for each kernel: what it needs, its tactics, and the source that it writes."""

from halfstep.backends.cuda.kernels import (
    attention,
    elementwise,
    gather,
    gemm_tactics,
    reduction,
    resample,
    rows,
    sampling,
    selection,
    window,
)
from halfstep.backends.cuda.kernels.planner import Planner
from halfstep.backends.layout import Copy
from halfstep.layers import kinds

PLANNERS: dict[type[kinds.Core], Planner] = {
    kinds.Attention: attention.PLANNER,
    kinds.Convolution: gemm_tactics.CONVOLUTION_PLANNER,
    kinds.DeformableAttention: sampling.DEFORMABLE_PLANNER,
    kinds.Depthwise: window.PLANNER,
    kinds.Elementwise: elementwise.PLANNER,
    kinds.Gather: gather.PLANNER,
    kinds.GridSample: sampling.GRID_PLANNER,
    kinds.MatMul: gemm_tactics.MATMUL_PLANNER,
    kinds.Normalization: rows.PLANNER,
    kinds.Pool: window.PLANNER,
    kinds.Reduction: reduction.PLANNER,
    kinds.Resample: resample.PLANNER,
    kinds.TopK: selection.PLANNER,
    Copy: elementwise.PLANNER,
}
