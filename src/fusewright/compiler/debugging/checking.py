"""Checks each call of compiled code against the interpreter, one kernel at a time."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any, SupportsIndex

import numpy as np

from fusewright.compiler.parts import Memory, Part, parts_of
from fusewright.errors import MismatchError
from fusewright.graph.callees.draws import Draw
from fusewright.graph.index import Symbol
from fusewright.graph.nodes import Call, Graph, Input, Node, parameter
from fusewright.graph.primitives import Array
from fusewright.graph.printing import printable
from fusewright.graph.signature import Echo, Port
from fusewright.reference.bounds import bounds_of
from fusewright.reference.comparison import Reference, outside, sizes_of
from fusewright.targets.cuda.runtime.arrays import is_on_device
from fusewright.targets.pipeline import Compilation


class CheckedKernel:
    """Stands for a kernel, through each of the ways in which front ends call one."""

    def __init__(self, kernel: Any, compilation: Compilation) -> None:
        vars(self).update(_kernel=kernel, _checker=_Checker(compilation))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._kernel, name, value)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self._kernel.__reduce_ex__(protocol)

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        if any(map(is_on_device, inputs)):
            return self._kernel(*inputs, **keywords)
        return self._checked(inputs, lambda: self._kernel(*inputs, **keywords))

    def attempt(self, *inputs: Any) -> Any:
        return self._checked(inputs, lambda: self._kernel.attempt(*inputs))

    def attempt_into(self, out: Any, *inputs: Any) -> Any:
        return self._checked(inputs, lambda: self._kernel.attempt_into(out, *inputs))

    def run_addresses(self, launch: int, *words: int) -> bool:
        binary, signature = self._kernel.binary, self._kernel.signature
        sizes = dict(zip(binary.symbols, words[len(binary.ports) :], strict=True))
        arrays = [_at(word, port, sizes) for word, port in zip(words, binary.ports, strict=False)]
        inputs, outputs = arrays[: len(signature.inputs)], iter(arrays[len(signature.inputs) :])
        results = [
            inputs[s.input] if isinstance(s, Echo) else next(outputs) for s in signature.results
        ]

        def call() -> list[Array] | None:
            return results if self._kernel.run_addresses(launch, *words) else None

        return self._checked(inputs, call) is not None

    def _checked(self, inputs: Sequence[Any], call: Callable[[], Any]) -> Any:
        own = inputs[: len(self._checker.compilation.graph.inputs)]  # less what `freeze` adds
        before = [np.asarray(array).copy() for array in own]
        results = call()
        if results is not None and not any(map(is_on_device, results)):
            self._checker.check(before, own, results)
        return results


def _at(address: int, port: Port, sizes: Mapping[Symbol, int]) -> Array:
    shape = sizes_of(port.shape, sizes)
    memory = (ctypes.c_char * (math.prod(shape) * port.dtype.itemsize)).from_address(address)
    return np.ndarray(shape, port.dtype, memoryview(memory) if address else None)


class _Checker:
    def __init__(self, compilation: Compilation) -> None:
        self.compilation, self.parts = compilation, parts_of(compilation)
        self.contents = {buffer.name: node for buffer, node in compilation.plan.contents.items()}
        self.writers: dict[str, list[Part]] = {}
        for part in self.parts:
            for buffer in part.writes:
                self.writers.setdefault(buffer.name, []).append(part)

    def check(self, before: Sequence[Array], after: Sequence[Any], results: Sequence[Any]) -> None:
        graph, signature = _with_any_draws(self.compilation.graph), self.compilation.signature
        inputs = [
            np.asarray(x, port.dtype) for x, port in zip(before, signature.inputs, strict=True)
        ]
        self._check_kernels(inputs)
        left = [np.asarray(after[k]) if k in signature.written else x for k, x in enumerate(inputs)]
        if fault := Reference(graph, signature, inputs).fault(left, [*map(np.asarray, results)]):
            raise MismatchError(
                f"{signature.name!r} differs from the interpreter, though each of its kernels is "
                f"right alone, so suspect the simplifier, scratch memory or threads: {fault}"
            )

    def _check_kernels(self, inputs: Sequence[Array]) -> None:
        """Each is judged on what its predecessors really gave, so no rounding error adds up."""
        graph, program = self.compilation.simplified, self.compilation.plan.program
        sizes = self.compilation.signature.sizes(inputs)
        memory = Memory(program, inputs, sizes)

        def shaped(flat: Array, node: Node) -> Array:
            return flat.astype(node.dtype.numpy).reshape(sizes_of(node.shape, sizes))

        pairs = zip(graph.inputs, program.inputs, strict=True)
        known: dict[Node, Array] = {node: shaped(memory[buffer], node) for node, buffer in pairs}
        # A later writer's operands may have been rounded since an earlier one used them.
        known_at_start: dict[str, dict[Node, Array]] = {}
        for part in self.parts:
            for buffer in part.writes:
                if self.writers[buffer.name][0] is part:
                    known_at_start[buffer.name] = known.copy()
            memory.call_of(part)()
            for buffer in part.writes:
                if self.writers[buffer.name][-1] is part:
                    node = self.contents[buffer.name]
                    found = shaped(memory[buffer], node)
                    bounds = _bounds(node, known_at_start.pop(buffer.name), sizes)
                    if fault := outside(found, bounds, node.dtype):
                        raise MismatchError(self._blame(buffer.name, fault))
                    known.setdefault(node, found)

    def _blame(self, buffer: str, fault: str) -> str:
        writers = self.writers[buffer]
        names = " or ".join(part.name for part in writers)
        origins = ", ".join({origin: None for part in writers for origin in part.origins})
        return printable(
            f"{names} of {self.compilation.signature.name!r} ({origins or 'a copy'}) is the first "
            f"to differ from the interpreter: in {buffer}, {fault}"
        )


def _bounds(root: Node, known: Mapping[Node, Array], sizes: Mapping[Symbol, int]) -> Array:
    """What a node may hold, worked out from the nearest nodes whose values are known."""
    remade = _remade([root], known)
    given = {x: known[node] for node, x in remade.items() if isinstance(x, Input)}
    return bounds_of(Graph(tuple(given), (remade[root],)), list(given.values()), sizes).outputs[0]


def _with_any_draws(graph: Graph) -> Graph:
    remade = _remade(graph.roots, ())
    outputs, checks = (tuple(map(remade.__getitem__, x)) for x in (graph.outputs, graph.checks))
    updates = tuple((target, remade[value]) for target, value in graph.updates)
    return Graph(graph.inputs, outputs, updates, checks)


def _remade(roots: Sequence[Node], cuts: Container[Node]) -> dict[Node, Node]:
    """Each of `cuts` becomes an input. A draw may give anything: it depends on earlier calls."""
    remade: dict[Node, Node] = {}
    stack = list(roots)
    while stack:
        node = stack[-1]
        if node in remade:
            stack.pop()
        elif isinstance(node, Input):
            remade[node] = node
        elif node in cuts:
            remade[node] = parameter(node.shape, node.dtype)
        elif missing := [operand for operand in node.operands if operand not in remade]:
            stack += missing
        elif isinstance(node, Call) and isinstance(node.callee, Draw):
            remade[node] = replace(node, callee=Draw(repeatable=False))
        else:
            remade[node] = replace(node, operands=tuple(remade[x] for x in node.operands))
    return remade
