"""Writes LLVM IR as text.

No optimisation pipeline runs on it, so the builder itself shares repeated pure instructions and
places the phis of `Variable`s. Integers have no sign: operators are signed, and the unsigned
forms are named. Python numbers stand for constants of the other operand's type.
"""

from __future__ import annotations

import copy
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from fusewright.system.memos import memoised

Literal: TypeAlias = bool | int | float
Term: TypeAlias = "Reg | Literal"


class Type(NamedTuple):
    """A scalar if `lanes` is 1, else a vector."""

    scalar: str
    lanes: int = 1

    @functools.cache  # noqa: B019 (there are few types)
    def __str__(self) -> str:
        return self.scalar if self.lanes == 1 else f"<{self.lanes} x {self.scalar}>"

    @property
    def is_float(self) -> bool:
        return self.scalar in _FLOAT_BITS

    @property
    def is_pointer(self) -> bool:
        return self.scalar.startswith("ptr")

    @property
    def bits(self) -> int:
        """Of one lane."""
        return _bits(self.scalar)

    @property
    def suffix(self) -> str:
        """The type's spelling in an intrinsic's name."""
        if self.is_pointer:
            lane = "p" + ("".join(filter(str.isdigit, self.scalar)) or "0")
        else:
            lane = f"f{self.bits}" if self.is_float else self.scalar
        return lane if self.lanes == 1 else f"v{self.lanes}{lane}"

    def times(self, lanes: int) -> Type:
        """The same scalar, with this many lanes."""
        return Type(self.scalar, lanes)

    def of(self, scalar: Type) -> Type:
        """The same lanes, of another scalar."""
        return Type(scalar.scalar, self.lanes)

    @property
    def as_integer(self) -> Type:
        return Type(f"i{self.bits}", self.lanes)


_FLOAT_BITS = {"half": 16, "float": 32, "double": 64}
VOID, PTR = Type("void"), Type("ptr")
I1, I8, I16, I32, I64 = (Type(f"i{bits}") for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = Type("half"), Type("float"), Type("double")


@functools.cache
def _bits(scalar: str) -> int:
    return 64 if Type(scalar).is_pointer else _FLOAT_BITS.get(scalar) or int(scalar[1:])


def _spell(type: Type, value: Literal) -> str:
    if type.scalar == "i64" and 0 <= value < 1 << 63:  # by far the commonest
        return str(int(value))
    bits = _bits(type.scalar)
    if type.is_float:
        code = {16: "e", 32: "f", 64: "d"}[bits]
        (rounded,) = struct.unpack(code, struct.pack(code, value))
        return "0x" + struct.pack(">d", rounded).hex()
    if type.is_pointer:
        assert value == 0, "code must not hold addresses"
        return "null"
    half = 1 << bits - 1
    return str((int(value) + half) % (2 * half) - half)


@memoised(256)
def _spell_lanes(lanes: tuple[int | None, ...]) -> str:
    mask = ", ".join(["i32 poison" if lane is None else f"i32 {lane}" for lane in lanes])
    return f"<{len(lanes)} x i32> <{mask}>"


def _weights(likely: bool | None) -> str:
    return "" if likely is None else f", !prof !{int(likely)}"


class Reg:
    """An SSA value. `literal` is set for a constant with one value in all lanes."""

    __slots__ = ("fn", "literal", "ref", "type")

    def __init__(self, fn: Function, type: Type, ref: str, literal: Literal | None = None) -> None:
        self.fn, self.type, self.ref, self.literal = fn, type, ref, literal

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def like(self, term: Term) -> Reg:
        """`term` itself, or a number as a constant of this type."""
        return term if isinstance(term, Reg) else self.fn.const(self.type, term)

    def binary(self, opcode: str, other: Term) -> Reg:
        return self.fn.pure(self.type, f"{opcode} {self}, {self.like(other).ref}")

    def _arithmetic(self, opcode: str, other: Term, neutral: int) -> Reg:
        if self.type.is_float:
            return self.binary("f" + opcode, other)
        if (other.literal if isinstance(other, Reg) else other) == neutral:
            return self
        right = self.like(other)
        if self.literal == neutral and opcode != "sub":
            return right
        return self.binary(opcode, right)

    def __add__(self, other: Term) -> Reg:
        return self._arithmetic("add", other, 0)

    def __sub__(self, other: Term) -> Reg:
        return self._arithmetic("sub", other, 0)

    def __mul__(self, other: Term) -> Reg:
        return self._arithmetic("mul", other, 1)

    def __truediv__(self, other: Term) -> Reg:
        return self.binary("fdiv", other)

    def __and__(self, other: Term) -> Reg:
        return self.binary("and", other)

    def __or__(self, other: Term) -> Reg:
        return self.binary("or", other)

    def __xor__(self, other: Term) -> Reg:
        return self.binary("xor", other)

    def __lshift__(self, other: Term) -> Reg:
        return self.binary("shl", other)

    def __rshift__(self, other: Term) -> Reg:
        return self.binary("ashr", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Term) -> Reg:
        return self.like(other) - self

    def __rtruediv__(self, other: Term) -> Reg:
        return self.like(other) / self

    def __neg__(self) -> Reg:
        return self.fn.pure(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> Reg:
        return self ^ -1

    def compare(self, predicate: str, other: Term) -> Reg:
        """`predicate` is LLVM's: olt, une, slt, ult and so on."""
        opcode = "fcmp" if self.type.is_float else "icmp"
        return self.fn.pure(
            self.type.of(I1), f"{opcode} {predicate} {self}, {self.like(other).ref}"
        )

    def __lt__(self, other: Term) -> Reg:
        return self.compare("olt" if self.type.is_float else "slt", other)

    def __le__(self, other: Term) -> Reg:
        return self.compare("ole" if self.type.is_float else "sle", other)

    def __gt__(self, other: Term) -> Reg:
        return self.like(other) < self

    def __ge__(self, other: Term) -> Reg:
        return self.like(other) <= self

    def eq(self, other: Term) -> Reg:
        return self.compare("oeq" if self.type.is_float else "eq", other)

    def ne(self, other: Term) -> Reg:
        return self.compare("une" if self.type.is_float else "ne", other)

    def select(self, chosen: Term, otherwise: Term) -> Reg:
        model = chosen if isinstance(chosen, Reg) else otherwise
        assert isinstance(model, Reg)
        text = f"select {self}, {model.like(chosen)}, {model.like(otherwise)}"
        return self.fn.pure(model.type, text)

    def convert(self, opcode: str, scalar: Type) -> Reg:
        """A lane-by-lane conversion, such as sext or fptosi."""
        type = self.type.of(scalar)
        return self if type == self.type else self.fn.pure(type, f"{opcode} {self} to {type}")

    def bitcast(self, type: Type) -> Reg:
        return self if type == self.type else self.fn.pure(type, f"bitcast {self} to {type}")

    def intrinsic(self, name: str, *others: Term) -> Reg:
        """`llvm.<name>`, where all operands and the result have this type."""
        arguments = [self, *map(self.like, others)]
        return self.fn.call(f"llvm.{name}.{self.type.suffix}", self.type, arguments, pure=True)

    def splat(self, lanes: int) -> Reg:
        if lanes == self.type.lanes:
            return self
        type = self.type.times(lanes)
        if self.literal is not None:
            return self.fn.const(type, self.literal)
        return self.fn.poison(type).insert(self, 0).shuffle(None, [0] * lanes)

    def extract(self, lane: int | Reg) -> Reg:
        if self.type.lanes == 1:
            return self
        at = lane if isinstance(lane, Reg) else f"i32 {lane}"
        return self.fn.pure(self.type.times(1), f"extractelement {self}, {at}")

    def insert(self, scalar: Reg, lane: int | Reg) -> Reg:
        if self.type.lanes == 1:
            return scalar
        at = lane if isinstance(lane, Reg) else f"i32 {lane}"
        return self.fn.pure(self.type, f"insertelement {self}, {scalar}, {at}")

    def shuffle(self, other: Reg | None, lanes: Sequence[int | None]) -> Reg:
        """Lanes of this vector, then of `other`; None is a lane that nobody reads."""
        second = other or f"{self.type} poison"
        text = f"shufflevector {self}, {second}, {_spell_lanes(tuple(lanes))}"
        return self.fn.pure(self.type.times(len(lanes)), text)

    def offset(self, element: Type, count: int | Reg) -> Reg:
        """This pointer, `count` elements on. A vector of counts gives a vector of pointers."""
        count = count if isinstance(count, Reg) else self.fn.const(I64, count)
        if count.literal == 0 and count.type.lanes == 1:
            return self
        type = self.type.times(count.type.lanes)
        return self.fn.pure(type, f"getelementptr {element}, {self}, {count}")

    def load(self, type: Type, align: int = 0) -> Reg:
        """The alignment defaults to that of one lane."""
        return self.fn.emit(type, f"load {type}, {self}, align {align or type.bits // 8}")

    def store(self, value: Reg, align: int = 0) -> None:
        self.fn.do(f"store {value}, {self}, align {align or value.type.bits // 8}")


class Variable:
    """Assign to `value` inside `loop`, `repeat` and `when`. It ends with the block that made it."""

    def __init__(self, value: Reg) -> None:
        self.value = value
        value.fn.variables.append(self)


class Function:
    def __init__(
        self, module: Module, name: str, result: Type, parameters: Sequence[Type], prefix: str
    ) -> None:
        self.module, self.name, self.result, self.prefix = module, name, result, prefix
        self.parameters = [Reg(self, type, f"%a{k}") for k, type in enumerate(parameters)]
        self.parameter_attributes: dict[int, str] = {}
        self.attributes = "nounwind"
        self.variables: list[Variable] = []
        self.block = "entry"
        self.alloca_bytes = 0
        self.symbols: set[str] = set()  # that it calls or takes the address of
        self._allocas: list[str] = []
        self._lines: list[str] = []
        self._known: dict[str, Reg] = {}
        self._count = 0

    def _fresh(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def const(self, type: Type, value: Literal) -> Reg:
        text = _spell(type, value)
        return Reg(self, type, text if type.lanes == 1 else f"splat ({type.scalar} {text})", value)

    def vector(self, scalar: Type, values: Sequence[Literal]) -> Reg:
        """A constant with a value for each lane."""
        if len(values) == 1:
            return self.const(scalar.times(1), values[0])
        lanes = ", ".join([f"{scalar.scalar} {_spell(scalar, value)}" for value in values])
        return Reg(self, scalar.times(len(values)), f"<{lanes}>")

    def poison(self, type: Type) -> Reg:
        return Reg(self, type, "poison")

    def symbol(self, name: str, type: Type = PTR) -> Reg:
        """The address of a function or a global."""
        self.symbols.add(name)
        return Reg(self, type, f"@{name}")

    def do(self, instruction: str) -> None:
        """An instruction without a result."""
        self._lines.append(instruction)

    def emit(self, type: Type, instruction: str) -> Reg:
        ref = self._fresh("%v")
        self._lines.append(f"{ref} = {instruction}")
        return Reg(self, type, ref)

    def pure(self, type: Type, instruction: str) -> Reg:
        """Like `emit`, but reuses the result of the same instruction if that is in scope."""
        if instruction not in self._known:
            self._known[instruction] = self.emit(type, instruction)
        return self._known[instruction]

    def shared(self, key: str, make: Callable[[], Reg]) -> Reg:
        """Like `pure`, for the result of several instructions that `key` stands for."""
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def call(
        self, callee: str | Reg, result: Type, arguments: Sequence[Reg], pure: bool = False
    ) -> Reg:
        """Calls a pointer, or a name, which is declared unless the module defines it."""
        if isinstance(callee, str):
            types = ", ".join([str(argument.type) for argument in arguments])
            self.module.declarations.setdefault(callee, f"declare {result} @{callee}({types})")
            callee = self.symbol(callee)
        text = f"call {result} {callee.ref}({', '.join(map(str, arguments))})"
        if result == VOID:
            self.do(text)
            return self.poison(VOID)
        return self.pure(result, text) if pure else self.emit(result, text)

    def alloca(self, size: int, align: int = 8) -> Reg:
        """`size` bytes of stack, for the whole call."""
        ref = self._fresh("%v")
        self.alloca_bytes += size
        self._allocas.append(f"{ref} = alloca [{size} x i8], align {align}")
        return Reg(self, PTR, ref)

    def ret(self, value: Reg | None = None) -> None:
        """Returns. It may stand inside `when` or a loop."""
        self.do(f"ret {value or 'void'}")
        self._start(self._fresh("dead"))

    def _start(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self.block = label

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Forgets the variables and shared instructions of the body when it ends."""
        known, variables = len(self._known), len(self.variables)
        yield
        while len(self._known) > known:
            self._known.popitem()
        del self.variables[variables:]

    @contextmanager
    def when(self, condition: Reg, likely: bool | None = None) -> Iterator[None]:
        """Runs the body if `condition` holds."""
        body, after, before = self._fresh("then"), self._fresh("after"), self.block
        old = [variable.value for variable in self.variables]
        self.do(f"br {condition}, label %{body}, label %{after}{_weights(likely)}")
        self._start(body)
        with self.scope():
            yield
        self.do(f"br label %{after}")
        last = self.block
        self._start(after)
        for variable, was in zip(self.variables, old, strict=True):
            if variable.value is not was:
                edges = f"[{was.ref}, %{before}], [{variable.value.ref}, %{last}]"
                variable.value = self.emit(was.type, f"phi {was.type} {edges}")

    def branch(
        self,
        condition: Reg,
        then: Callable[[], Sequence[Reg] | None],
        otherwise: Callable[[], Sequence[Reg] | None],
        likely: bool | None = None,
    ) -> list[Reg]:
        """Runs one of two bodies, which assign to no variable, and gives what that one returns."""
        labels, after = [self._fresh("then"), self._fresh("else")], self._fresh("after")
        self.do(f"br {condition}, label %{labels[0]}, label %{labels[1]}{_weights(likely)}")
        sides, old = [], [variable.value for variable in self.variables]
        for label, body in zip(labels, (then, otherwise), strict=True):
            self._start(label)
            with self.scope():
                sides.append([(x.type, f"[{x.ref}, %{self.block}]") for x in body() or ()])
            self.do(f"br label %{after}")
            for variable, was in zip(self.variables, old, strict=True):
                variable.value = was  # a loop in the body has renamed it
        self._start(after)
        pairs = zip(*sides, strict=True)
        return [self.emit(type, f"phi {type} {a}, {b}") for (type, a), (_, b) in pairs]

    @contextmanager
    def repeat(self) -> Iterator[Variable]:
        """Runs the body, and again while the variable that it yields is left true."""
        body, after, before = self._fresh("loop"), self._fresh("after"), self.block
        self.do(f"br label %{body}")
        self._start(body)
        phis = []
        for variable in self.variables:
            was = variable.value
            variable.value = self.emit(was.type, f"phi {was.type} [{was.ref}, %{before}], ")
            phis.append((len(self._lines) - 1, variable))
        with self.scope():
            again = Variable(self.const(I1, True))
            yield again
        for line, variable in phis:
            self._lines[line] += f"[{variable.value.ref}, %{self.block}]"
        self.do(f"br {again.value}, label %{body}, label %{after}")
        self._start(after)

    @contextmanager
    def loop(self, start: int | Reg, stop: int | Reg, step: int | Reg = 1) -> Iterator[Reg]:
        """`for i in range(start, stop, step)`, with a positive step; i64 unless given otherwise."""
        model = next((x for x in (start, stop, step) if isinstance(x, Reg)), self.const(I64, 0))
        first, end = model.like(start), model.like(stop)

        @contextmanager
        def body() -> Iterator[Reg]:
            counter = Variable(first)
            with self.repeat() as again:
                position = counter.value
                # Nothing in the body assigns to these two, so its loops need no phis for them.
                own, self.variables[-2:] = self.variables[-2:], []
                with self.scope():
                    yield position
                self.variables += own
                counter.value = position.binary("add nsw", step)
                again.value = counter.value < end
            self.variables.remove(counter)

        if first.literal is not None and end.literal is not None and first.literal < end.literal:
            with body() as position:
                yield position
        else:
            with self.when(first < end, likely=True), body() as position:
                yield position

    @property
    def lines(self) -> int:
        return len(self._lines)

    @property
    def declaration(self) -> str:
        types = ", ".join(str(parameter.type) for parameter in self.parameters)
        return f"declare {self.result} @{self.name}({types})"

    def exported(self) -> Function:
        other = copy.copy(self)
        other.prefix = ""
        return other

    def __str__(self) -> str:
        parameters = ", ".join(
            f"{p.type} {self.parameter_attributes.get(k, '')} {p.ref}"
            for k, p in enumerate(self.parameters)
        )
        head = f"define {self.prefix} {self.result} @{self.name}({parameters}) {self.attributes} {{"
        last = "ret void" if self.result == VOID else "unreachable"
        return "\n".join([head, "entry:", *self._allocas, *self._lines, last, "}"])


class Module:
    """`features` are LLVM's names for what the target has, such as "avx512f", or "nvptx".

    `triple` matters only to code that calls the operating system, which is Linux by default.
    """

    STREAMING = "!nontemporal !2"

    def __init__(self, features: frozenset[str] = frozenset(), triple: str = "") -> None:
        self.features, self.triple = features, triple
        self.functions: dict[str, Function] = {}
        self.declarations: dict[str, str] = {}
        self.optimised: set[str] = set()  # the functions that LLVM's own passes work on
        self.separable: list[str] = []  # finished functions that may go into another object file
        self.globals: dict[str, str] = {}  # name: everything after "@name ="

    def function(
        self, name: str, result: Type, parameters: Sequence[Type], prefix: str = "internal"
    ) -> Function:
        """`prefix` is the linkage and calling convention; "" exports the function."""
        self.functions[name] = Function(self, name, result, parameters, prefix)
        return self.functions[name]

    def stack_bytes(self, name: str) -> int:
        """The allocas along the deepest chain of calls from a function. It must not recurse."""
        fn = self.functions[name]
        callees = fn.symbols & self.functions.keys()
        return fn.alloca_bytes + max(map(self.stack_bytes, callees), default=0)

    def __str__(self) -> str:
        return "\n".join(
            [
                *(f"@{name} = {text}" for name, text in self.globals.items()),
                *map(str, self.functions.values()),
                *(text for name, text in self.declarations.items() if name not in self.functions),
                '!0 = !{!"branch_weights", i32 1, i32 2000}',
                '!1 = !{!"branch_weights", i32 2000, i32 1}',
                "!2 = !{i32 1}",
            ]
        )
