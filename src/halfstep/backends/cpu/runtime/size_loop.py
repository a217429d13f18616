"""The native interpreter of size programs. Registers and tables hold 64-bit words: integers, or a float64's bits."""

from collections.abc import Callable, Iterator
from enum import IntEnum, auto

from llvmlite import ir

from halfstep.backends.cpu.codegen.code import CACHE_LINE, Code, Pointer, Value, Variable, llvm_type
from halfstep.backends.cpu.isa import Isa
from halfstep.layers.tensor import BOOL, I32, I64

WORDS = 5
"""An instruction is an operation, and the registers of its result and of three operands."""
RANK = 5
"""The axes that a TABLE instruction loops over."""
TABLE_WORDS = WORDS + RANK + 4 * (1 + RANK)
"""It goes on with the registers of each axis's count, and of its result's and operands' addresses and byte strides."""

_LARGEST_PRODUCT = 2.0**62
_DOUBLE = ir.DoubleType()


class Register(IntEnum):
    ITSELF = 0
    """The address of the registers."""
    FREE = 1
    END = 2
    """These two bound the memory for tables that is left."""


class Operation(IntEnum):
    COPY = 0
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    FLOOR_DIVIDE = auto()
    REMAINDER = auto()
    MINIMUM = auto()
    MAXIMUM = auto()
    LESS = auto()
    EQUAL = auto()
    CHOOSE = auto()
    REAL = auto()
    REAL_ADD = auto()
    REAL_SUBTRACT = auto()
    REAL_MULTIPLY = auto()
    REAL_DIVIDE = auto()
    REAL_MINIMUM = auto()
    REAL_MAXIMUM = auto()
    REAL_LESS = auto()
    REAL_EQUAL = auto()
    REAL_FLOOR = auto()
    REAL_SQRT = auto()
    REAL_SINGLE = auto()
    SINGLE_BITS = auto()
    INDEX = auto()
    """An element's place along a table's last axis."""
    REQUIRE = auto()
    STORE = auto()
    """Writes the sum of two operands to the word of the output that stands in place of the result's register."""
    ALLOCATE = auto()
    TABLE = auto()
    """Applies the operation that stands in place of the result's register to each element of a table."""


def interpreter(isa: Isa, name: str) -> Code:
    """run(instructions, count of their words, registers, output).

    It gives 0 when done, -1 if it needs more memory for tables, and otherwise a number that names the failed guard.
    """
    code = Code(isa, name, 4, has_result=True)
    instructions, registers, output = (code.pointer_at(code.parameters[index], I64) for index in (0, 2, 3))
    position = Variable(code.value(0, I64))
    with code.repeat_while(lambda: position.get() < code.parameters[1]):
        words = instructions + position.get()
        position.set(position.get() + WORDS)
        a, b, c = (registers[words[index]] for index in range(2, WORDS))
        for operation in _cases(words[0], [each for each in Operation if each is not Operation.INDEX]):
            if operation is Operation.REQUIRE:
                code.return_if(a.compare("==", 0), position.get())
            elif operation is Operation.STORE:
                (output + words[1]).store(a + b)
            elif operation is Operation.ALLOCATE:
                (registers + words[1]).store(registers[Register.FREE])
                (registers + Register.FREE).store(registers[Register.FREE] + ((a + (CACHE_LINE - 1)) & -CACHE_LINE))
                code.return_if(registers[Register.FREE] > registers[Register.END], code.value(-1, I64))
            elif operation is Operation.TABLE:
                _fill_table(words, registers)
                position.set(position.get() + (TABLE_WORDS - WORDS))
            else:
                if operation is Operation.MULTIPLY:
                    code.return_if(_would_overflow(a, b), position.get())
                (registers + words[1]).store(_FUNCTIONS[operation](a, b, c))
    return code


def _cases(number: Value, operations: list[Operation]) -> Iterator[Operation]:
    builder = number.code.builder
    done = builder.append_basic_block()
    switch = builder.switch(number.raw, done)
    for operation in operations:
        builder.position_at_end(block := builder.append_basic_block())
        switch.add_case(int(operation), block)
        yield operation
        builder.branch(done)
    builder.position_at_end(done)


def _fill_table(words: Pointer, registers: Pointer) -> None:
    """Whole words are stored, in order. So a stride of 4 bytes or 1 leaves narrow numbers, and one of 0 reduces."""
    code = words.code
    numbers = [registers[words[index]] for index in range(WORDS, TABLE_WORDS)]
    counts, walks = numbers[:RANK], [numbers[at : at + 1 + RANK] for at in range(RANK, len(numbers), 1 + RANK)]

    def loop(axis: int, addresses: list[Value], operation: Operation) -> None:
        if axis == RANK - 1 and operation is Operation.TABLE:
            for each in _cases(words[1], [*_FUNCTIONS, Operation.INDEX]):
                loop(axis, addresses, each)
            return
        for index in code.range(counts[axis]):
            moved = [address + index * walk[1 + axis] for address, walk in zip(addresses, walks, strict=True)]
            if axis < RANK - 1:
                loop(axis + 1, moved, operation)
            else:
                result, *operands = (code.pointer_at(address, I64) for address in moved)
                values = (each.load() for each in operands)
                result.store(index if operation is Operation.INDEX else _FUNCTIONS[operation](*values))

    loop(0, [walk[0] for walk in walks], Operation.TABLE)


def _floor_division(a: Value, b: Value) -> tuple[Value, Value]:
    """Python's quotient and remainder. The divisors that the processor would trap on never reach it."""
    is_zero, is_minus_one = b.compare("==", 0), b.compare("==", -1)
    quotient = a.like(a.code.builder.sdiv(a.raw, (is_zero | is_minus_one).choose(1, b).raw))
    quotient = is_minus_one.choose(-a, quotient)
    rest = a - quotient * b
    is_over = rest.compare("!=", 0) & ((rest ^ b) < 0)
    return is_zero.choose(0, is_over.choose(quotient - 1, quotient)), is_zero.choose(0, is_over.choose(rest + b, rest))


def _would_overflow(a: Value, b: Value) -> Value:
    builder = a.code.builder
    product = builder.fmul(*(builder.sitofp(each.raw, _DOUBLE) for each in (a, b)))
    size = a.code.call("llvm.fabs.f64", _DOUBLE, product)
    return Value(a.code, builder.fcmp_ordered(">", size, _DOUBLE(_LARGEST_PRODUCT)), BOOL)


def _real(word: Value) -> ir.Value:
    return word.code.builder.bitcast(word.raw, _DOUBLE)


def _word(code: Code, real: ir.Value) -> Value:
    return Value(code, code.builder.bitcast(real, llvm_type(I64)), I64)


def _on_reals(instruction: str) -> Callable[[Value, Value, Value], Value]:
    return lambda a, b, _: _word(a.code, getattr(a.code.builder, instruction)(_real(a), _real(b)))


def _compare_reals(relation: str, a: Value, b: Value) -> Value:
    return Value(a.code, a.code.builder.fcmp_ordered(relation, _real(a), _real(b)), BOOL)


def _floor(a: Value) -> Value:
    whole = a.code.call("llvm.floor.f64", _DOUBLE, _real(a))
    return a.like(a.code.call("llvm.fptosi.sat.i64.f64", llvm_type(I64), whole))


def _single(a: Value) -> ir.Value:
    return a.code.builder.fptrunc(_real(a), ir.FloatType())


def _single_bits(a: Value) -> Value:
    return Value(a.code, a.code.builder.bitcast(_single(a), llvm_type(I32)), I32).converted("zext", I64)


_FUNCTIONS: dict[Operation, Callable[..., Value]] = {
    Operation.COPY: lambda a, b, c: a,
    Operation.ADD: lambda a, b, c: a + b,
    Operation.SUBTRACT: lambda a, b, c: a - b,
    Operation.MULTIPLY: lambda a, b, c: a * b,
    Operation.FLOOR_DIVIDE: lambda a, b, c: _floor_division(a, b)[0],
    Operation.REMAINDER: lambda a, b, c: _floor_division(a, b)[1],
    Operation.MINIMUM: lambda a, b, c: a.at_most(b),
    Operation.MAXIMUM: lambda a, b, c: a.at_least(b),
    Operation.LESS: lambda a, b, c: (a < b).converted("zext", I64),
    Operation.EQUAL: lambda a, b, c: a.compare("==", b).converted("zext", I64),
    Operation.CHOOSE: lambda a, b, c: a.compare("!=", 0).choose(b, c),
    Operation.REAL: lambda a, b, c: _word(a.code, a.code.builder.sitofp(a.raw, _DOUBLE)),
    Operation.REAL_ADD: _on_reals("fadd"),
    Operation.REAL_SUBTRACT: _on_reals("fsub"),
    Operation.REAL_MULTIPLY: _on_reals("fmul"),
    Operation.REAL_DIVIDE: lambda a, b, c: (b << 1).compare("==", 0).choose(0, _on_reals("fdiv")(a, b, c)),
    Operation.REAL_MINIMUM: lambda a, b, c: _compare_reals("<", b, a).choose(b, a),
    Operation.REAL_MAXIMUM: lambda a, b, c: _compare_reals(">", b, a).choose(b, a),
    Operation.REAL_LESS: lambda a, b, c: _compare_reals("<", a, b).converted("zext", I64),
    Operation.REAL_EQUAL: lambda a, b, c: _compare_reals("==", a, b).converted("zext", I64),
    Operation.REAL_FLOOR: lambda a, b, c: _floor(a),
    Operation.REAL_SQRT: lambda a, b, c: _word(a.code, a.code.call("llvm.sqrt.f64", _DOUBLE, _real(a))),
    Operation.REAL_SINGLE: lambda a, b, c: _word(a.code, a.code.builder.fpext(_single(a), _DOUBLE)),
    Operation.SINGLE_BITS: lambda a, b, c: _single_bits(a),
}
