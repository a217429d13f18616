"""The tilings that a matrix product can be run with, and the choice among them by rule."""

from typing import NamedTuple

from halfstep.backends.cuda.driver import Hardware
from halfstep.backends.cuda.kernels.dot import Dot
from halfstep.backends.cuda.launch import divide_up, power_of_two

_MOST_OFFERED = 12
_RESERVED_SHARED = 2048
_DEEP_BYTES = 256  # Below this depth, starting the copy engine costs more than it saves.


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    copy_engine: bool = False
    """Whether the tensor copy engine moves the blocks, where they are plain matrices."""
    persistent: bool = False
    """Whether each processor gets one program, which loads its next tile while it finishes the last."""

    @property
    def per_thread(self) -> int:
        return self.rows * self.columns // (32 * self.warps)

    @property
    def name(self) -> str:
        suffix = "_tma" * self.copy_engine + "_persistent" * self.persistent
        return f"gemm_{self.rows}x{self.columns}x{self.depth}_w{self.warps}s{self.stages}{suffix}"


class Problem(NamedTuple):
    """So many products of [rows, depth] by [depth, columns]."""

    products: int
    rows: int
    columns: int
    depth: int
    dot: Dot
    output_bytes: int
    """Of each result, over all the outputs."""
    is_plain: bool
    """Whether both sides are ordinary matrices, with no window."""


# Largest first. Depths are in bytes here.
_ON_TENSOR_CORES = (
    Tiling(128, 128, 128, 4, 3, copy_engine=True),
    Tiling(128, 256, 128, 8, 3, copy_engine=True, persistent=True),
    Tiling(128, 128, 128, 8, 4, copy_engine=True, persistent=True),
    Tiling(128, 128, 128, 8, 3),
    Tiling(128, 128, 128, 4, 3),
    Tiling(128, 256, 128, 8, 3),
    Tiling(256, 64, 64, 4, 4),
    Tiling(128, 64, 128, 4, 3),
    Tiling(128, 64, 64, 4, 4),
    Tiling(64, 128, 128, 4, 3, copy_engine=True),
    Tiling(64, 128, 64, 4, 3),
    Tiling(64, 64, 128, 4, 4),
    Tiling(64, 64, 256, 4, 4, copy_engine=True),
    Tiling(64, 32, 256, 4, 4),
    Tiling(64, 32, 256, 4, 6, copy_engine=True),
    Tiling(32, 32, 256, 4, 5),
    Tiling(16, 32, 512, 2, 4),
)
_IN_FLOAT32 = (
    Tiling(128, 64, 64, 4, 3),
    Tiling(64, 64, 128, 4, 3),
    Tiling(64, 32, 128, 4, 3),
    Tiling(32, 32, 128, 4, 3),
    Tiling(16, 16, 256, 2, 3),
)


def tilings(problem: Problem, hardware: Hardware) -> dict[str, Tiling]:
    """Those that suit the problem's size, by name. The first is the largest that still keeps the card busy."""
    menu = _IN_FLOAT32 if problem.dot.method in ("ieee", "tf32x3") else _ON_TENSOR_CORES
    can_copy = hardware.is_hopper_or_newer and problem.is_plain and not problem.dot.method
    fitted = (_fitted(each, problem, hardware) for each in menu if can_copy or not each.copy_engine)
    usable = list(dict.fromkeys(each for each in fitted if each))

    def waves(tiling: Tiling) -> float:
        tiles = divide_up(problem.rows, tiling.rows) * divide_up(problem.columns, tiling.columns)
        return problem.products * tiles / hardware.processors

    def area(tiling: Tiling) -> int:
        return tiling.rows * tiling.columns

    usable = [each for each in usable if not each.persistent or waves(each) > 1]
    is_deep = problem.depth * problem.dot.dtype.itemsize >= _DEEP_BYTES
    liked = [each for each in usable if each.copy_engine == is_deep] or usable
    rule = next((each for each in liked if waves(each) >= (0.7 if area(each) > 64 * 64 else 0.35)), liked[-1])
    near = [each for each in usable if area(rule) / 4 <= area(each) <= area(rule) * 4 and each != rule]
    return {each.name: each for each in [rule, *near][:_MOST_OFFERED]}


def _fitted(tiling: Tiling, problem: Problem, hardware: Hardware) -> Tiling | None:
    """The tiling cut down to the problem, with as many stages as shared memory holds. None if that is too few."""
    itemsize = problem.dot.dtype.itemsize
    rows = min(tiling.rows, max(power_of_two(problem.rows), 16))
    columns = min(tiling.columns, max(power_of_two(problem.columns), 16))
    depth = max(min(tiling.depth // itemsize, power_of_two(problem.depth)), problem.dot.least_depth)
    staged_output = rows * columns * problem.output_bytes
    room = hardware.shared_bytes - _RESERVED_SHARED - staged_output * tiling.persistent
    stages = min(tiling.stages, room // ((rows + columns) * depth * itemsize) - bool(problem.dot.method))
    if stages < min(tiling.stages, 3) - (rows * columns <= 64 * 64) or staged_output > room:
        return None
    if not tiling.persistent:
        stages = min(stages, divide_up(problem.depth, depth))
    warps = min(tiling.warps, max(rows * columns // 2048, 4))
    return tiling._replace(rows=rows, columns=columns, depth=depth, warps=warps, stages=stages)
