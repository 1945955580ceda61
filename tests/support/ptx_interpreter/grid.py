"""Runs a launch. Threads that stand at the same instruction execute it together."""

import ctypes
import math
from collections import defaultdict

import numpy as np

from tests.support.ptx_interpreter.arithmetic import ARITHMETIC, TYPES
from tests.support.ptx_interpreter.memory import Global, Private, PtxFault, Shared
from tests.support.ptx_interpreter.movement import LOCAL_WINDOW, MOVEMENT
from tests.support.ptx_interpreter.syntax import functions, variables

_UNSET = 0xDEADBEEFDEADBEEF
_PARAMETER_BYTES = 128
_WAITING = {"bar", "shfl", "mma", "ldmatrix", "nanosleep"}


class PtxModule:
    """Takes the place of a `SimulatedModule`."""

    def __init__(self, ptx):
        self.ptx, self.functions, self.memory = ptx, functions(ptx), []
        self.globals = {k: np.array(bytearray(x)) for k, x in variables(ptx, "global").items()}

    def function(self, name):
        return self.functions[name]

    def read(self, address, count, stream):
        return ctypes.string_at(address, count)

    def launch(self, function, shape, stream, parameters):
        grid = _Grid(self, function, shape)
        kernel = _Activation(grid, function)
        pointers = ctypes.cast(parameters, ctypes.POINTER(ctypes.POINTER(ctypes.c_uint64)))
        for name, pointer in zip(function.parameters, pointers, strict=False):
            kernel.parameters[name].view(np.uint64)[:] = pointer[0]
        with np.errstate(all="ignore"):
            kernel.run(np.arange(grid.size))


class _Grid:
    def __init__(self, module, function, shape):
        self.module, self.size, self.block_size = module, math.prod(shape), math.prod(shape[3:])
        places = np.indices([*shape[2::-1], *shape[:2:-1]], np.uint64).reshape(6, -1)
        names = [f"%{stem}.{name}" for stem in ("ctaid", "tid") for name in "zyx"]
        self.special = dict(zip(names, places, strict=True))
        own = [(array.ctypes.data, array.size) for array in module.globals.values()]
        self.spaces = {
            "global": Global([*module.memory, *own]),
            "shared": Shared(variables(function.text, "shared"), self.size, self.block_size),
            "local": Private(variables(module.ptx, "local"), self.size, 1),
        }
        self.symbols = {name: array.ctypes.data for name, array in module.globals.items()}
        self.symbols |= self.spaces["shared"].addresses | self.spaces["local"].addresses


class _Activation:
    """One run of a function. `ready` and `waiting` hold threads by the instruction they are at."""

    def __init__(self, grid, function):
        self.grid, self.function, self.ready, self.waiting = grid, function, {}, {}
        self.registers = defaultdict(lambda: np.full(grid.size, _UNSET, np.uint64), grid.special)
        self.parameters = defaultdict(lambda: np.zeros(grid.size * _PARAMETER_BYTES, np.uint8))

    def run(self, threads):
        _join(self.ready, 0, threads)
        while self.ready:
            at = min(self.ready)
            self._advance(at, self.ready.pop(at))
            if self.waiting and not self.ready:
                self._release()

    def _advance(self, at, threads):
        instruction = self.function.code[at]
        if instruction.guard:
            is_on = (self.registers[instruction.guard][threads] & 1) != instruction.is_negated
            _join(self.ready, at + 1, threads[~is_on])
            threads = threads[is_on]
        if instruction.name == "bra":
            _join(self.ready, self.function.labels[instruction.operands[0]], threads)
        elif instruction.name in _WAITING:
            _join(self.waiting, at, threads)
        elif instruction.name not in ("ret", "exit"):
            self._execute(at, threads)

    def _release(self):
        """Lets go each block or warp whose living threads all wait at one instruction."""
        living = np.concatenate([*self.waiting.values()])
        for at in list(self.waiting):
            threads, name = self.waiting.pop(at), self.function.code[at].name
            needed, present = self._teams(name, living), self._teams(name, threads)
            is_whole = np.bincount(needed)[present] == np.bincount(present)[present]
            _join(self.waiting, at, threads[~is_whole])
            self._execute(at, threads[is_whole])
        if not self.ready:
            raise PtxFault("divergent threads")

    def _teams(self, name, threads):
        """For each thread, the first of those that must execute this instruction with it."""
        size = {"bar": self.grid.block_size, "nanosleep": 1}.get(name, 32)
        return threads - threads % self.grid.block_size % size

    def _execute(self, at, threads):
        if not len(threads):
            return
        step = Step(self, self.function.code[at], threads)
        if step.name == "call":
            self._call(threads, *step.operands)
        elif step.name in ARITHMETIC:
            step.put(step.operands[0], ARITHMETIC[step.name](step))
        else:
            MOVEMENT[step.name](step)
        _join(self.ready, at + 1, threads)

    def _call(self, threads, results, name, arguments):
        callee = _Activation(self.grid, self.grid.module.functions[name])
        for parameter, argument in zip(callee.function.parameters, arguments, strict=True):
            callee.parameters[parameter] = self.parameters[argument]
        callee.run(threads)
        self.parameters[results[0]] = callee.parameters["func_retval0"]


def _join(groups, at, threads):
    if len(threads):
        groups[at] = np.union1d(groups[at], threads) if at in groups else threads


class Step:
    """An instruction, and the threads that execute it. Values have an element for each of them."""

    def __init__(self, activation, instruction, threads):
        self.activation, self.grid, self.threads = activation, activation.grid, threads
        self.name, self.modifiers, self.operands, *_ = instruction
        self.type, self.sources = (self.modifiers or [None])[-1], self.operands[1:]

    @property
    def bits(self):
        return 8 * TYPES[self.type].itemsize

    def get(self, operand, type=None):
        if operand in self.activation.registers or operand[0] == "%":
            words = self.activation.registers[operand][self.threads]
        else:
            words = np.full(len(self.threads), self._constant(operand) % 2**64, np.uint64)
        if (type := type or self.type) == "pred":
            return words & 1 == 1
        return words.astype(f"u{TYPES[type].itemsize}").view(TYPES[type])

    def _constant(self, text):
        if text in self.activation.function.parameters:
            return self.activation.function.parameters.index(text)
        if text in self.grid.symbols:
            return self.grid.symbols[text]
        return int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.removesuffix("U"), 0)

    def values(self):
        return list(map(self.get, self.sources))

    def put(self, register, values):
        """A signed result is extended to the register's width."""
        words = values if values.dtype.kind in "iub" else values.view(f"u{values.itemsize}")
        self.activation.registers[register][self.threads] = words

    def locate(self, address, size, is_write=False):
        base, _, offset = address.strip("[]").partition("+")
        if "param" in self.modifiers:
            starts = self.threads * _PARAMETER_BYTES + int(offset or 0)
            memory = self.activation.parameters[base]
            if base.startswith("%"):  # it holds the number of a parameter, as its address
                names = self.activation.function.parameters
                starts += self.get(base, "s64") * len(memory)
                memory = np.concatenate([self.activation.parameters[name] for name in names])
            return memory, starts[:, None] + np.arange(size)
        addresses = self.get(base, "s64") + int(offset or 0)
        space = next((name for name in self.modifiers if name in self.grid.spaces), None)
        if space is None:
            space = "local" if addresses[0] & LOCAL_WINDOW else "global"
            addresses %= LOCAL_WINDOW
        return self.grid.spaces[space].locate(self.threads, addresses, size, is_write)
