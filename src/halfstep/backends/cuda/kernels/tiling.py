"""The tilings that a GEMM can be run with, and the choice among them by rule."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from halfstep.backends.cuda.driver import Hardware
from halfstep.backends.cuda.kernels.dot import Dot
from halfstep.backends.cuda.kernels.generator import is_near_hint
from halfstep.backends.cuda.launch import power_of_two
from halfstep.backends.cuda.values import InputPrecision
from halfstep.ir.sizes.arithmetic import divide_up, is_fixed, upper_bound
from halfstep.ir.sizes.terms import hint_of

_REGISTERS = 1 << 16  # Of an SM.
_MOST_OFFERED = 12
_RESERVED_SHARED = 2048
_DEEP_BYTES = 256  # Below this depth, starting the TMA costs more than it saves.
_VERY_DEEP_BYTES = 768  # From here on, nothing else has beaten the TMA.
_SHALLOW_BYTES, _NARROW_COLUMNS = 384, 64
_WIDE_BYTES, _SPLIT_BYTES = 1536, 2048
_FEW_ROWS = 16
_RANGE_STEP = 4  # From one range of sizes to the next, tiles shrink at least so many times. Each range is a kernel.


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    tma: bool = False
    """Whether the tensor memory accelerator moves the blocks, where they are plain matrices."""
    persistent: bool = False
    """Whether each SM gets one program, which loads its next tile while it finishes the last."""
    pieces: int = 1
    """The epilogue takes the tile's columns in so many pieces, each of which needs fewer registers."""
    together: int = 1
    """So many programs are to share an SM, where one's epilogue runs beside another's main loop."""
    splits: int = 1
    """So many programs share each tile's depth, and a second kernel adds their sums."""
    in_registers: bool = False
    """Whether the epilogue keeps out of shared memory, where the tensors' alignment allows a `RegisterOrder`."""
    through_l1: bool = False
    """Whether the first-level cache keeps what is loaded, as neighbouring taps and tiles read it again."""
    holds_left: bool = False
    """Whether a program loads its rows once, and takes all the panels of columns in turn."""
    pixels: int = 1
    """The neighbouring outputs of a narrow convolution that make one row, and share the loads of their windows."""

    @property
    def is_direct(self) -> bool:
        """A tile too small for `tl.dot` has its depth spread over the threads, and summed at the end."""
        return self.rows < 16

    @property
    def area(self) -> int:
        return self.rows * self.columns

    @property
    def per_thread(self) -> int:
        return self.area // (32 * self.warps)

    @property
    def registers(self) -> int:
        """The most that a thread may use, if so many programs are to share an SM."""
        return _REGISTERS // (32 * self.warps * self.together)

    @property
    def name(self) -> str:
        suffix = "_tma" * self.tma + "_persistent" * self.persistent
        suffix += f"_p{self.pieces}" * (self.pieces > 1) + f"_x{self.together}" * (self.together > 1)
        suffix += f"_split{self.splits}" * (self.splits > 1) + "_regs" * self.in_registers + "_l1" * self.through_l1
        suffix += "_held" * self.holds_left + f"_by{self.pixels}" * (self.pixels > 1)
        return f"gemm_{self.rows}x{self.columns}x{self.depth}_w{self.warps}s{self.stages}{suffix}"


class Problem(NamedTuple):
    """A batch of GEMMs of [rows, depth] by [depth, columns]."""

    batch: int
    rows: int
    columns: int
    depth: int
    dot: Dot
    output_bytes: int
    """The bytes of one element, summed over all the outputs."""
    is_plain: bool
    """Whether both sides are ordinary matrices, with no window."""
    can_split: bool
    can_reorder: bool
    """Whether its weights may be packed for a `RegisterOrder`."""

    @property
    def in_float32(self) -> bool:
        return self.dot.fp32_precision in (InputPrecision.IEEE, InputPrecision.TF32X3)

    @property
    def depth_bytes(self) -> int:
        return self.depth * self.dot.dtype.itemsize

    def can_use_tma(self, hardware: Hardware) -> bool:
        return hardware.is_hopper_or_newer and self.is_plain and not self.dot.fp32_precision

    def tiles(self, tiling: Tiling) -> int:
        panels = 1 if tiling.holds_left else divide_up(self.columns, tiling.columns)
        return self.batch * divide_up(self.rows, tiling.rows) * panels * tiling.splits

    def at(self, value_of: Callable[[int], int]) -> "Problem":
        """With a number for each term."""
        batch, rows, columns, depth = map(value_of, (self.batch, self.rows, self.columns, self.depth))
        return self._replace(batch=batch, rows=rows, columns=columns, depth=depth)


# Largest first. Depths are in bytes here.
_BY_TMA = (
    Tiling(128, 128, 128, 4, 3, True),
    Tiling(128, 128, 128, 8, 3, True, persistent=True, pieces=4, together=2),
    Tiling(128, 128, 128, 4, 3, True, persistent=True, pieces=4, together=2),
    Tiling(128, 128, 128, 8, 5, True, persistent=True),
    Tiling(128, 128, 128, 4, 3, True, persistent=True, together=2, in_registers=True),
    Tiling(64, 128, 128, 4, 4, True),
    Tiling(64, 64, 256, 4, 3, True),
    Tiling(64, 64, 128, 4, 4, True),
    Tiling(64, 32, 256, 4, 4, True),
    Tiling(64, 16, 256, 4, 4, True),
)
_WIDE = Tiling(128, 256, 128, 8, 4, True, persistent=True, pieces=4)
"""It loads a quarter less for each product, so it gains at the GPU's power limit. Tuning is too brief to see that."""
_SPLIT = (
    Tiling(64, 128, 256, 4, 3, True, splits=4),
    Tiling(64, 64, 256, 4, 3, True, splits=4),
    Tiling(64, 64, 256, 4, 3, True, splits=3),
    Tiling(64, 32, 256, 4, 4, True, splits=2),
)
_BY_THREADS = (
    Tiling(128, 128, 128, 8, 3),
    Tiling(128, 128, 128, 4, 3),
    Tiling(128, 256, 128, 8, 3),
    Tiling(256, 64, 64, 4, 4),
    Tiling(128, 64, 128, 4, 3),
    Tiling(128, 64, 64, 4, 4),
    Tiling(64, 128, 64, 4, 3),
    Tiling(64, 64, 128, 4, 4),
    Tiling(64, 32, 256, 4, 4),
    Tiling(32, 32, 256, 4, 5),
    Tiling(16, 32, 512, 2, 4),
)
_IN_REGISTERS = (
    Tiling(128, 64, 64, 4, 3, in_registers=True),
    Tiling(128, 64, 64, 4, 3, persistent=True, together=3, in_registers=True, through_l1=True),
    Tiling(256, 32, 32, 4, 3, in_registers=True, through_l1=True),
    Tiling(64, 128, 64, 4, 3, in_registers=True, through_l1=True),
)
_HELD = (
    Tiling(64, 64, 128, 4, 3, together=4, in_registers=True, holds_left=True),
    Tiling(128, 64, 128, 4, 3, together=3, in_registers=True, holds_left=True),
    Tiling(128, 32, 128, 4, 3, together=4, in_registers=True, holds_left=True),
)
_WIDENED = (
    Tiling(128, 128, 64, 4, 3, in_registers=True, through_l1=True),
    Tiling(128, 64, 32, 4, 4, together=3, in_registers=True, through_l1=True),
    Tiling(128, 64, 64, 4, 3, persistent=True, together=3, in_registers=True, through_l1=True),
)
_IN_FLOAT32 = (
    Tiling(128, 64, 64, 4, 3),
    Tiling(64, 64, 128, 4, 3),
    Tiling(64, 32, 128, 4, 3),
    Tiling(32, 32, 128, 4, 3),
    Tiling(16, 16, 256, 2, 3),
)
_DIRECT = (Tiling(4, 16, 256, 4, 1), Tiling(2, 8, 1024, 4, 1))


def tilings(problem: Problem, hardware: Hardware) -> dict[str, Tiling]:
    """The tilings that suit the problem's size, by name. The first is the largest that still keeps the GPU busy."""
    problem = problem.at(hint_of)
    depth_bytes = problem.depth_bytes

    def waves(tiling: Tiling) -> float:
        return problem.tiles(tiling) / hardware.sm_count

    copied, loaded, liked = _menus(problem, hardware)
    rule = next((each for each in liked if waves(each) >= (0.7 if each.area > 64 * 64 else 0.35)), liked[-1])
    rivals = copied if copied and depth_bytes >= _VERY_DEEP_BYTES and problem.rows >= 64 else copied + loaded
    least = rule.area / (2 if waves(rule) > 2 else 4)
    offered = [rule, *(each for each in rivals if least <= each.area <= rule.area * 4 and each != rule)]
    if problem.can_use_tma(hardware) and depth_bytes >= _SPLIT_BYTES:
        offered[1:1] = [each for each in _fitting(_SPLIT, problem, hardware) if waves(each) <= 1.5]
    if problem.can_reorder and not problem.dot.fp32_precision and hardware.capability == 90:
        offered[1:1] = _for_light_layers(problem, hardware)
    if problem.in_float32 and waves(rule) < 0.5:
        offered += _fitting(_DIRECT, problem, hardware)
    offered = [rule, *(each for each in offered[1:] if _may_win(each, problem, waves(each)))]
    if problem.can_use_tma(hardware) and depth_bytes >= _WIDE_BYTES and problem.columns % _WIDE.columns == 0:
        place = 0 if depth_bytes >= 2 * _WIDE_BYTES else 1
        offered[place:place] = [each for each in _fitting((_WIDE,), problem, hardware) if waves(each) >= 2]
    return {each.name: each for each in offered[:_MOST_OFFERED]}


def _may_win(tiling: Tiling, problem: Problem, waves: float) -> bool:
    """Each tactic takes most of a second to compile, so those that have never been the fastest are left out."""
    if tiling.tma and (tiling.persistent or tiling.warps > 4):
        is_deep = problem.depth_bytes >= _DEEP_BYTES
        return problem.columns > _NARROW_COLUMNS and waves >= 2 and (is_deep or tiling.warps == 4)
    if max(tiling.rows, tiling.columns) > 128:
        return waves >= 2
    return problem.rows > 32 or tiling.columns <= 32 or waves >= 0.35


def _for_light_layers(problem: Problem, hardware: Hardware) -> list[Tiling]:
    """Where there are few products for each result, the epilogue and the memory take most of the time."""
    if problem.depth_bytes > _SHALLOW_BYTES and problem.columns > _NARROW_COLUMNS:
        return []
    menu = [each._replace(through_l1=each.through_l1 or not problem.is_plain) for each in _IN_REGISTERS]
    if problem.depth_bytes <= _SHALLOW_BYTES:
        depth = max(math.gcd(problem.depth_bytes, 128), 32)
        menu += [each._replace(depth=depth) for each in _HELD if problem.columns > max(2 * each.columns, problem.depth)]
    fitting = _fitting(tuple(menu), problem, hardware)
    return [each for each in fitting if problem.tiles(each) >= hardware.sm_count * (2 if each.holds_left else 0.7)]


def widened_tilings(problem: Problem, pixels: int, hardware: Hardware) -> dict[str, Tiling]:
    """For a problem whose rows are so many outputs of a narrow convolution."""
    problem = problem.at(hint_of)
    is_filled = _NARROW_COLUMNS // 2 < problem.columns <= (2 if pixels == 2 else 1) * _NARROW_COLUMNS
    menu = tuple(each._replace(pixels=pixels) for each in _WIDENED if is_filled and each.columns >= problem.columns)
    return {each.name: each for each in _fitting(menu, problem, hardware) if problem.tiles(each) >= hardware.sm_count}


def tilings_by_size(problem: Problem, tuned: Tiling | None, hardware: Hardware) -> list[tuple[Any, Tiling]]:
    """For a problem with terms: a few tilings, largest first, each with the condition that it keeps the GPU busy."""
    if is_fixed(*problem):
        return []
    largest = problem.at(upper_bound)
    liked, steps = _menus(largest, hardware)[-1], list[Tiling]()
    for tiling in liked:
        if not steps or tiling.area * _RANGE_STEP <= steps[-1].area:
            steps.append(tiling)
    # Over a long depth, less than a wave of the largest tiles leaves SMs idle for long. Half-size ones fill them.
    is_long = liked[0].tma and largest.depth_bytes >= _SPLIT_BYTES
    halves = [each for each in liked if is_long and 64 * 64 < each.area == liked[0].area // 2]
    steps[1:1] = halves[:1]

    def is_busy(tiling: Tiling) -> Any:
        waves = 1 if halves and tiling is steps[0] else 0.5 if tiling.area > 64 * 64 else 0.35
        least = math.ceil(hardware.sm_count * waves)
        return (problem.tiles(tiling) >= least) & (tiling.rows == steps[-1].rows or 2 * problem.rows > tiling.rows)

    ranges = [*((is_busy(each), each) for each in steps[:-1]), (True, steps[-1])]
    if problem.is_plain and steps[-1].rows > _FEW_ROWS:
        for_few = tilings(problem._replace(rows=_FEW_ROWS), hardware)
        ranges.insert(-1, (problem.rows <= _FEW_ROWS, next(iter(for_few.values()))))
    if tuned and tuned.area >= steps[0].area and tuned.splits == 1 and hint_of(ranges[0][0]):
        return [(ranges[0][0], tuned), *ranges]
    if tuned:
        is_near = is_near_hint(problem.rows, tuned.rows) & is_near_hint(problem.batch * problem.columns, 1)
        return [(is_near, tuned), *ranges]
    return ranges


def _menus(problem: Problem, hardware: Hardware) -> tuple[list[Tiling], list[Tiling], list[Tiling]]:
    """The tilings that the TMA feeds, those that threads feed, and whichever of the two a rule picks from."""
    copied = _fitting(_BY_TMA * problem.can_use_tma(hardware), problem, hardware)
    loaded = _fitting(_IN_FLOAT32 if problem.in_float32 else _BY_THREADS, problem, hardware)
    if not problem.is_plain and problem.columns <= _NARROW_COLUMNS:
        loaded = [each._replace(through_l1=True) for each in loaded]
    return copied, loaded, copied if copied and problem.depth_bytes >= _DEEP_BYTES else loaded


def _fitting(menu: tuple[Tiling, ...], problem: Problem, hardware: Hardware) -> list[Tiling]:
    fitted = dict.fromkeys(filter(None, (_fitted(each, problem, hardware) for each in menu)))
    return [each for each in fitted if not each.persistent or problem.tiles(each) > hardware.sm_count]


def _fitted(tiling: Tiling, problem: Problem, hardware: Hardware) -> Tiling | None:
    """The tiling cut down to the problem, with as many stages as shared memory holds. None if that is too few."""
    itemsize = problem.dot.dtype.itemsize
    rows = min(tiling.rows, max(power_of_two(problem.rows), 16))
    columns = min(tiling.columns, max(power_of_two(problem.columns), 16))
    depth = max(min(tiling.depth // itemsize, power_of_two(problem.depth)), problem.dot.least_depth)
    staged_output = 0 if tiling.in_registers and tiling.tma else rows * columns * problem.output_bytes // tiling.pieces
    room = hardware.shared_bytes // tiling.together - _RESERVED_SHARED - staged_output * tiling.persistent
    if (tiling.pieces > 1 and columns < tiling.columns) or (tiling.in_registers and not problem.can_reorder):
        return None
    if tiling.splits > 1 and (
        not problem.can_split or problem.columns % columns or problem.depth % (depth * tiling.splits)
    ):
        return None
    stages = min(tiling.stages, room // ((rows + columns) * depth * itemsize) - bool(problem.dot.fp32_precision))
    if stages < min(tiling.stages, 3) - (rows * columns <= 64 * 64) or staged_output > room:
        return None
    if not tiling.persistent and not tiling.holds_left:
        stages = min(stages, divide_up(problem.depth, depth * tiling.splits))
    warps = min(tiling.warps, max(rows * columns // 2048, 4))
    return tiling._replace(rows=rows, columns=columns, depth=depth, warps=warps, stages=stages)
