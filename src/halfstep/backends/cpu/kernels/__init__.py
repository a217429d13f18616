"""One module for each kernel: what it needs, how its arguments are made, and the code that it emits."""

from halfstep.backends.cpu.kernels import (
    attention,
    batched,
    convolution,
    elementwise,
    gather,
    reduction,
    resample,
    rows,
    sampling,
    window,
)
from halfstep.backends.cpu.kernels.planner import Planner
from halfstep.backends.layout import Copy
from halfstep.layers import kinds

_PLANNERS: dict[type[kinds.Core], Planner] = {
    kinds.Attention: attention.PLANNER,
    kinds.Convolution: convolution.PLANNER,
    kinds.DeformableAttention: sampling.DEFORMABLE_PLANNER,
    kinds.Depthwise: window.PLANNER,
    kinds.Elementwise: elementwise.PLANNER,
    kinds.Gather: gather.PLANNER,
    kinds.GridSample: sampling.GRID_PLANNER,
    kinds.MatMul: convolution.LINEAR_PLANNER,
    kinds.Normalization: rows.PLANNER,
    kinds.Pool: window.PLANNER,
    kinds.Reduction: reduction.PLANNER,
    kinds.Resample: resample.PLANNER,
    Copy: elementwise.PLANNER,
}


def planner_of(layer: kinds.Layer) -> Planner:
    if isinstance(layer.core, kinds.MatMul) and layer.inputs[1].value is None:
        return batched.PLANNER
    return _PLANNERS[type(layer.core)]
