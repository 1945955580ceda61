"""A code object's operations, and what follows from its control flow alone."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType

from bytecode import Bytecode, Instr, Label
from bytecode.instr import TryBegin, TryEnd

from fusewright.frontends.numpy.python.instructions import (
    FIXED,
    SAVED,
    VALUE,
    Operation,
    decode,
    singles,
)
from fusewright.system.forks import cached_property

TOTAL = ".total"  # a variable of a generator, which holds its items combined
_READS_ANY_VARIABLE = {"locals", "vars", "eval", "exec", "f_locals", "breakpoint"}


@dataclass
class Step:
    """One operation at its place in the code. Other steps are named by their numbers."""

    operation: Operation
    instruction: Instr
    first: Instr  # of those that make up the operation, which must stay together
    line: int
    target: int | None = None
    handler: int | None = None
    handler_depth: int = 0
    successors: list[int] = field(default_factory=list)  # when nothing is raised


@functools.lru_cache(512)
def _cfg(code: CodeType, _identity: int) -> ControlFlowGraph:
    return ControlFlowGraph(code)


def cfg_of(code: CodeType) -> ControlFlowGraph:
    """Code objects from different files may be equal, so their identity is part of the key."""
    return _cfg(code, id(code))


class ControlFlowGraph:
    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.bytecode = Bytecode.from_code(code, conserve_exception_block_stackdepth=True)
        self.elements = [
            single
            for element in self.bytecode
            for single in (singles(element) if isinstance(element, Instr) else [element])
        ]
        self.cells = (*code.co_cellvars, *code.co_freevars)
        self.steps: list[Step] = []
        self._decode()

    def _decode(self) -> None:
        labels: dict[Label, int] = {}
        handlers: list[TryBegin | None] = []
        handler, first, keywords = None, None, ()
        line = self.code.co_firstlineno
        for element in self.elements:
            if isinstance(element, Label):
                labels[element] = len(self.steps)
            elif isinstance(element, TryBegin | TryEnd):
                handler = element if isinstance(element, TryBegin) else None
            elif isinstance(element, Instr):
                first, line = first or element, element.lineno or line
                if element.name == "KW_NAMES":
                    keywords = element.arg  # type: ignore[assignment]
                elif element.name != "PRECALL":
                    self.steps.append(Step(decode(element, keywords), element, first, line))
                    handlers.append(handler)
                    first, keywords = None, ()
        for at, (step, handler) in enumerate(zip(self.steps, handlers, strict=True)):
            if handler is not None:
                assert isinstance(handler.target, Label) and isinstance(handler.stack_depth, int)
                step.handler = labels[handler.target]
                step.handler_depth = handler.stack_depth + handler.push_lasti + 1
            if isinstance(step.instruction.arg, Label):
                step.target = self._after_loop_end(labels[step.instruction.arg])
            step.successors = [] if step.instruction.is_final() else [at + 1]
            step.successors += [] if step.target is None else [step.target]

    def _after_loop_end(self, at: int) -> int:
        """An exhausted iterator is popped by the loop's own instruction, which skips these."""
        instruction = self.steps[at].instruction
        return at + 3 + instruction.stack_effect() if instruction.name == "END_FOR" else at

    def origin(self, at: int) -> str:
        return f"{self.code.co_filename}:{self.steps[at].line}"

    def _solve_backwards(self, initial: int, update: Callable[[int, list[int]], int]) -> list[int]:
        """A set of bits for each step, which `update` makes from those of later steps."""
        sets, has_changed = [initial] * len(self.steps), True
        while has_changed:
            has_changed = False
            for at in reversed(range(len(sets))):
                new = update(at, sets)
                has_changed |= new != sets[at]
                sets[at] = new
        return sets

    @cached_property
    def _raises(self) -> list[int]:
        def update(at: int, sets: list[int]) -> int:
            step = self.steps[at]
            return step.operation.kind != "return" and all(sets[k] for k in step.successors)

        return self._solve_backwards(0, update)

    def must_raise(self, at: int) -> bool:
        return bool(self._raises[at])

    @cached_property
    def _postdominators(self) -> list[int]:
        everything = (1 << len(self.steps)) - 1

        def update(at: int, sets: list[int]) -> int:
            later = [sets[k] for k in self.steps[at].successors if not self.must_raise(k)]
            return 1 << at | (functools.reduce(int.__and__, later) if later else 0)

        return self._solve_backwards(everything, update)

    def join(self, at: int) -> int | None:
        """The first step that both ways of a branch must reach, unless they raise."""
        sets = self._postdominators
        later = sets[at] & ~(1 << at)
        return next((k for k, found in enumerate(sets) if found == later and k != at), None)

    @cached_property
    def _bits(self) -> dict[str, int]:
        return {name: 1 << k for k, name in enumerate(self.code.co_varnames)}

    @cached_property
    def _live(self) -> list[int]:
        def update(at: int, sets: list[int]) -> int:
            step = self.steps[at]
            kind, name = step.operation[:2]
            live = functools.reduce(int.__or__, (sets[k] for k in step.successors), 0)
            if kind == "store":
                live &= ~self._bits.get(name, 0)
            elif kind in ("load", "put_aside", "delete"):
                live |= self._bits.get(name, 0)
            return live if step.handler is None else live | sets[step.handler]

        return self._solve_backwards(0, update)

    @cached_property
    def _always_live(self) -> set[str]:
        """Libraries such as numexpr and pandas look up the names that they find in strings."""
        code = self.code
        if not _READS_ANY_VARIABLE.isdisjoint(code.co_names):
            return {*code.co_varnames, *self.cells}
        texts = (s.operation.argument for s in self.steps if s.operation.kind == "constant")
        words = re.findall(r"\w+", " ".join(text for text in texts if type(text) is str))
        return {*words, *self.cells}

    def is_read_later(self, name: str, at: int) -> bool:
        """By an instruction of this code."""
        return bool(self._live[at] & self._bits.get(name, 0)) and name not in self.cells

    def is_live(self, name: str, at: int) -> bool:
        return name == TOTAL or name in self._always_live or self.is_read_later(name, at)

    def weakly_live(self, at: int) -> set[str]:
        """The variables that only a closure or a library might read. They may be given up."""
        return {name for name in self._always_live if not self.is_read_later(name, at)}

    @cached_property
    def loops(self) -> dict[int, frozenset[int]]:
        """The steps of each loop, by its first."""
        before: dict[int, list[int]] = {}
        order = self._reached([0], lambda at: self.steps[at].successors)
        for at in order:
            for successor in self.steps[at].successors:
                before.setdefault(successor, []).append(at)
        loops = {}
        for header, sources in before.items():
            ends = [at for at in sources if at >= header]
            earlier = functools.partial(_unless, header, before)
            body = self._reached(ends, earlier)
            if ends and (0 not in body or not header):  # else it is merely a jump backwards
                loops[header] = frozenset(body)
        return loops

    @staticmethod
    def _reached(starts: Iterable[int], following: Callable[[int], Iterable[int]]) -> set[int]:
        found, waiting = set(), list(starts)
        while waiting:
            if (at := waiting.pop()) not in found:
                found.add(at)
                waiting.extend(following(at))
        return found

    def assigned_in(self, header: int) -> list[str]:
        operations = (self.steps[at].operation for at in sorted(self.loops[header]))
        kinds = ("store", "store_cell", "delete", "yield")
        names = (
            TOTAL if op.kind == "yield" else op.argument for op in operations if op.kind in kinds
        )
        return list(dict.fromkeys(names))

    def try_around(self, at: int) -> int | None:
        """The handler of the nearest `try` statement. A `with` or a comprehension has none."""
        handler = self.steps[at].handler
        while handler is not None:
            first, second = (step.instruction.name for step in self.steps[handler : handler + 2])
            if first == "PUSH_EXC_INFO" and second != "WITH_EXCEPT_START":
                break
            handler = self.steps[handler].handler
        return handler

    @cached_property
    def states(self) -> dict[int, tuple[tuple[str, ...], frozenset[str]]]:
        """Before each step: what the stack holds, and the variables that are surely bound."""
        code = self.code
        count = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & 12).bit_count()
        states = {0: (tuple[str, ...](), frozenset(code.co_varnames[:count]))}
        waiting = [0]
        while waiting:
            at = waiting.pop()
            for successor, stack, bound in self._after(at, *states[at]):
                if successor in states:
                    known, were_bound = states[successor]
                    pairs = zip(known, stack, strict=True)
                    stack, bound = (
                        tuple(a if a == b else FIXED for a, b in pairs),
                        bound & were_bound,
                    )
                if states.get(successor) != (stack, bound):
                    states[successor] = stack, bound
                    waiting.append(successor)
        return states

    def _after(
        self, at: int, stack: tuple[str, ...], bound: frozenset[str]
    ) -> Iterator[tuple[int, tuple[str, ...], frozenset[str]]]:
        step = self.steps[at]
        kind, argument, pops, pushes = step.operation
        if step.handler is not None:
            yield step.handler, (FIXED,) * step.handler_depth, bound
        if kind in ("delete", "put_aside") or (kind == "store" and stack[-1] == SAVED):
            bound -= {argument}
        elif kind == "store":
            bound |= {argument}
        kept, popped = stack[: len(stack) - pops], stack[len(stack) - pops :]
        for successor in step.successors:
            jumps = successor != at + 1
            if kind == "unknown":
                depth = len(stack) + step.instruction.stack_effect(jumps)
                after = tuple(SAVED if slot == SAVED else FIXED for slot in (*stack, *[""] * depth))
                yield successor, after[:depth], bound
            elif jumps and kind in ("next", "branch"):
                yield successor, stack if kind == "branch" and argument[1] else kept, bound
            else:
                pushed = (popped[x] if isinstance(x, int) else x for x in pushes)
                yield successor, (*kept, *pushed), bound

    def loose_values(self, at: int) -> int:
        """How many of the stack's top slots a region may take."""
        stack = self.states[at][0]
        return next((k for k, slot in enumerate(reversed(stack)) if slot != VALUE), len(stack))

    @cached_property
    def entries(self) -> frozenset[int]:
        """Where a region may start: with a statement or arguments, or after a call or an index."""
        start = next(k for k, step in enumerate(self.steps) if step.instruction.name == "RESUME")

        def is_entry(at: int) -> bool:
            kind, _, pops, pushes = self.steps[at].operation
            before = self.steps[at - 1].operation
            if before.kind.startswith("call") or before.argument is operator.getitem:
                return bool(pushes) and not kind.startswith("call")
            return bool(pushes) and not pops and not self.loose_values(at)

        return frozenset(
            at for at in self.states if at > start and not self.must_raise(at) and is_entry(at)
        )

    @cached_property
    def exits(self) -> list[int]:
        """Where a region may end: before whatever might not compile."""
        quiet = ("load", "constant", "null", "store", "jump", "return", "make_cell")

        def is_exit(step: Step) -> bool:
            kind, _, pops, _ = step.operation
            return kind not in quiet and (pops > 0 or kind in ("unknown", "delete", "raise"))

        return sorted(at for at in self.states if at in self.entries or is_exit(self.steps[at]))

    @cached_property
    def exit_set(self) -> frozenset[int]:
        return frozenset(self.exits)

    def parameters_at(self, at: int) -> list[str]:
        """The variables that a region which starts here is given."""
        bound = self.states[at][1]
        names = (name for name in self.code.co_varnames if name in bound)
        return [*(name for name in names if self.is_read_later(name, at)), *self.cells]


def _unless(header: int, before: dict[int, list[int]], at: int) -> list[int]:
    return [] if at == header else before.get(at, [])
