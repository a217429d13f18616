"""The native layer loop, and the loop that workers run beside it.

For each step the caller deals the tasks out in one contiguous range a thread, so that a thread meets the same rows
layer after layer. Each takes from its own range and then from the others'. The caller takes tasks too, so a step
ends even if no worker ever turns up.
"""

from enum import IntEnum

from llvmlite import ir

from halfstep.backends.cpu.codegen.code import CACHE_LINE, Code, Pointer, Value, Variable, llvm_type
from halfstep.backends.cpu.isa import Isa
from halfstep.layers.tensor import I64, U8

CYCLES_PER_CALL = 200_000_000  # Python sees Ctrl-C only between native calls.
_LINE = 16  # Words between values that different threads write: two cache lines, as they are fetched in pairs.
_SPINS_BEFORE_SLEEP = 6000  # A few hundred microseconds: enough to bridge the Python between two calls.
_SPINS_BEFORE_YIELD = 1024
_FETCHED_IN_A_SPIN = 1024
_MOST_FETCHED = 256 << 10  # Any second-level cache has room for it.


class Header(IntEnum):
    """The words that describe one native call. STEPS and each step's ARGUMENTS count words from where they stand."""

    STEPS = 0
    COUNT = 1
    SCRATCH = 2
    SCRATCH_STRIDE = 3
    CLOCK = 4
    """Zero, or the address at which to write the cycle counter before the first step and after each."""


class Step(IntEnum):
    KERNEL = 0
    ARGUMENTS = 1
    TASKS = 2
    THREADS = 3
    PART = 4
    """How many of its tasks run before the loop next looks at the time."""
    CYCLES = 5
    """An estimate for one such part."""
    AHEAD = 6
    AHEAD_BYTES = 7
    """The weights that a later step streams. A thread that has done its tasks fetches its part while it waits."""


class Team(IntEnum):
    """The words that a caller shares with its workers."""

    SIZE = 0
    BUSY = 1
    STEP = _LINE
    HEADER = _LINE + 1
    DONE = 2 * _LINE
    RANGES = 3 * _LINE
    """One a thread: its next task in the low half, and the end of its range in the high half."""


def team_words(size: int) -> int:
    return Team.RANGES + size * _LINE


class _Fetcher:
    """Keeps memory busy while a thread waits. It only prefetches, so the weights may be freed under it."""

    def __init__(self, code: Code) -> None:
        self._code = code
        self._next, self._end = (Variable(code.value(0, I64)) for _ in range(2))

    def aim(self, step: Pointer, thread: Value) -> None:
        part = step[Step.AHEAD_BYTES] // step[Step.THREADS]
        self._next.set(step[Step.AHEAD] + part * thread)
        self._end.set(self._next.get() + part.at_most(_MOST_FETCHED))

    def fetch_some(self) -> None:
        with self._code.when(self._next.get() < self._end.get()):
            for line in range(0, _FETCHED_IN_A_SPIN, CACHE_LINE):
                (self._code.pointer_at(self._next.get(), U8) + line).prefetch()
            self._next.set(self._next.get() + _FETCHED_IN_A_SPIN)


def caller_loop(isa: Isa, name: str) -> Code:
    """run(header, team, cursor), where the team may be null. It gives the cursor to go on from, or 0 when it is done.

    A cursor has a step in its high half, and one of that step's tasks in its low half.
    """
    code = Code(isa, name, 3, has_result=True)
    header, team = (code.pointer_at(address, I64) for address in code.parameters[:2])
    cursor, spent = Variable(code.parameters[2]), Variable(code.value(0, I64))
    with code.when(cursor.get().compare("==", 0)):
        _read_clock(header, code.value(0, I64))
    with code.repeat_while(lambda: cursor.get() >> 32 < header[Header.COUNT]):
        code.return_if(spent.get() >= CYCLES_PER_CALL, cursor.get())
        index, first = cursor.get() >> 32, cursor.get() & 0xFFFFFFFF
        step = header + header[Header.STEPS] + index * len(Step)
        end = (first + step[Step.PART]).at_most(step[Step.TASKS])
        shared = (step[Step.THREADS] > 1) & code.parameters[1].compare("!=", 0)
        with code.when(shared):
            _share_step(header, step, team, first, end - first)
        with code.when(~shared):
            for task in code.range(first, end):
                _run_task(header, step, task, code.value(0, I64))
        _read_clock(header, index + 1)
        spent.set(spent.get() + step[Step.CYCLES])
        cursor.set((end < step[Step.TASKS]).choose(index << 32 | end, (index + 1) << 32))
    return code


def worker_loop(isa: Isa, name: str) -> Code:
    """work(team, thread), which returns when there has been nothing to do for a while."""
    code = Code(isa, name, 2)
    team, thread = code.pointer_at(code.parameters[0], I64), code.parameters[1]
    idle, fetcher = Variable(code.value(0, I64)), _Fetcher(code)
    with code.repeat_while(lambda: (idle.get() < _SPINS_BEFORE_SLEEP) | (_load(team + Team.BUSY) > 0)):
        fetcher.fetch_some()
        _relax(idle)
        with code.when(_has_task(_load(_range_of(team, thread)))):
            _take_tasks(team, thread, fetcher)
            idle.set(code.value(0, I64))
    return code


def _share_step(header: Pointer, step: Pointer, team: Pointer, first: Value, count: Value) -> None:
    code, threads = team.code, step[Step.THREADS]
    shared = {Team.STEP: address_of(step), Team.HEADER: address_of(header), Team.DONE: code.value(0, I64)}
    for word, value in shared.items():
        _store(team + word, value)
    for thread in code.range(threads):
        start, end = (first + count * each // threads for each in (thread, thread + 1))
        _store(_range_of(team, thread), start | end << 32)
    fetcher = _Fetcher(code)
    _take_tasks(team, code.value(0, I64), fetcher)
    waited = Variable(code.value(0, I64))
    with code.repeat_while(lambda: _load(team + Team.DONE) < count):
        fetcher.fetch_some()
        _relax(waited)


def _take_tasks(team: Pointer, thread: Value, fetcher: _Fetcher) -> None:
    """A claim that succeeds holds its step open until it is counted, so the step is read only after each claim."""
    code, size = team.code, team[Team.SIZE]
    for turn in code.range(size):
        owner = thread + turn
        tasks = _range_of(team, (owner < size).choose(owner, owner - size))
        finished = Variable(code.value(0, I64))
        with code.repeat_while(lambda tasks=tasks: _has_task(_load(tasks))):  # type: ignore[misc]
            claim = add_atomically(tasks, code.value(1, I64))
            with code.when(_has_task(claim)):
                header, step = (code.pointer_at(_load(team + word), I64) for word in (Team.HEADER, Team.STEP))
                _run_task(header, step, claim & 0xFFFFFFFF, thread)
                fetcher.aim(step, thread)
                finished.set(finished.get() + 1)
        with code.when(finished.get() > 0):
            add_atomically(team + Team.DONE, finished.get())


def _run_task(header: Pointer, step: Pointer, task: Value, thread: Value) -> None:
    scratch = header[Header.SCRATCH] + thread * header[Header.SCRATCH_STRIDE]
    call_kernel(step[Step.KERNEL], step + step[Step.ARGUMENTS], task, scratch)


def call_kernel(address: Value, arguments: Pointer, task: Value, scratch: Value) -> None:
    builder = address.code.builder
    kernel = builder.inttoptr(address.raw, ir.FunctionType(ir.VoidType(), [llvm_type(I64)] * 3).as_pointer())
    builder.call(kernel, [address_of(arguments).raw, task.raw, scratch.raw])


def _range_of(team: Pointer, thread: Value) -> Pointer:
    return team + Team.RANGES + thread * _LINE


def _has_task(tasks: Value) -> Value:
    return (tasks & 0xFFFFFFFF) < (tasks >> 32)


def _relax(spins: Variable) -> None:
    """Wait a moment. Now and then give the core away, in case the thread being waited for needs it."""
    code = spins.get().code
    if code.isa.triple.startswith("x86_64"):
        code.call("llvm.x86.sse2.pause", ir.VoidType())
    elif code.isa.has("neon"):
        code.call("llvm.aarch64.isb", ir.VoidType(), ir.IntType(32)(15))
    spins.set(spins.get() + 1)
    with code.when((spins.get() % _SPINS_BEFORE_YIELD).compare("==", 0)):
        code.call("sched_yield", ir.IntType(32))


def _read_clock(header: Pointer, index: Value) -> None:
    code = header.code
    with code.when(header[Header.CLOCK].compare("!=", 0)):
        (code.pointer_at(header[Header.CLOCK], I64) + index).store(cycle_count(code))


def cycle_count(code: Code) -> Value:
    return Value(code, code.call("llvm.readcyclecounter", llvm_type(I64)), I64)


def address_of(pointer: Pointer) -> Value:
    return Value(pointer.code, pointer.code.builder.ptrtoint(pointer.raw, llvm_type(I64)), I64)


def _load(word: Pointer) -> Value:
    return Value(word.code, word.code.builder.load_atomic(word.raw, "acquire", 8, typ=llvm_type(I64)), I64)


def _store(word: Pointer, value: Value) -> None:
    """llvmlite's `store_atomic` refuses opaque pointers."""
    builder = word.code.builder
    builder._insert(ir.instructions.StoreAtomicInstr(builder.block, value.raw, word.raw, "release", 8))


def add_atomically(word: Pointer, amount: Value) -> Value:
    return amount.like(word.code.builder.atomic_rmw("add", word.raw, amount.raw, "acq_rel"))
