"""Compiles a fragment, and calls it on tensors."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fusewright.compiler import compile_graph
from fusewright.compiler.frozen import compile_frozen
from fusewright.errors import ArgumentError
from fusewright.frontends.torch.region import Fragment
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Atom, evaluate
from fusewright.graph.nodes import Graph, Node, parameter
from fusewright.graph.signature import Port, Signature
from fusewright.runtime.kernel import Kernel
from fusewright.runtime.threads import openmp_launcher
from fusewright.targets.cuda.runtime.arrays import TorchArrays
from fusewright.targets.cuda.runtime.call import Call
from fusewright.targets.cuda.runtime.kernel import MOST_CALLS, CudaKernel
from fusewright.targets.options import Options

# Takes a fragment's inputs, the tensors for its outputs, then the value of each symbol.
Launch = Callable[..., None]
_address = torch.Tensor.data_ptr


def described(fragment: Fragment) -> tuple[Graph, Signature]:
    """A last, empty input has the symbols as its dimensions, since a signature needs them so."""
    graph = fragment.graph
    graph = replace(graph, inputs=(*graph.inputs, parameter((0, *fragment.symbols), DType.uint8)))

    def ports(stem: str, nodes: Sequence[Node]) -> tuple[Port, ...]:
        return tuple(Port(f"{stem}{k}", x.dtype.numpy, x.shape) for k, x in enumerate(nodes))

    written = {target for target, _ in graph.updates}
    return graph, Signature(
        "region",
        ports("input", graph.inputs),
        ports("output", graph.outputs),
        tuple(k for k, x in enumerate(graph.inputs) if x in written),
        fragment.requirements,
        fragment.failures,
    )


def load(fragment: Fragment, options: Options, frozen: Container[fx.Node]) -> Launch:
    graph, signature = described(fragment)
    if fragment.device.type != "cpu":
        return on_device(fragment, compile_graph(graph, signature, options, fragment.device.type))
    numbers = [
        k
        for k, source in enumerate(fragment.sources)
        if source in frozen and isinstance(graph.inputs[k].size, int)
    ]
    if not numbers:
        return _on_cpu(fragment, compile_graph(graph, signature, options), lambda _: ())
    prepare, kernel = compile_frozen(graph, signature, options, numbers)
    return _on_cpu(fragment, kernel, _Prepared(prepare, numbers).addresses)


def _on_cpu(
    fragment: Fragment, kernel: Kernel, constants: Callable[[Sequence[Any]], Sequence[int]]
) -> Launch:
    inputs = len(fragment.sources)
    tensors = inputs + len(fragment.results)
    sizes = [tensors + fragment.symbols.index(symbol) for symbol in kernel.binary.symbols]
    threads = openmp_launcher(torch._C.__file__)

    def launch(*arguments: Any) -> None:
        torch.get_num_threads()  # in a new thread, this brings OpenMP in line with the setting
        addresses = [*map(_address, arguments[:tensors]), *map(arguments.__getitem__, sizes)]
        addresses[inputs:inputs] = 0, *constants(arguments)
        if not kernel.run_addresses(threads, *addresses):
            raise _misfit(arguments[tensors:])

    return launch


def _misfit(sizes: Sequence[int]) -> ArgumentError:
    return ArgumentError(f"the sizes {sizes} do not fit the operators")


class _Prepared:
    """What was folded and packed from frozen weights. Modules of one class share their compiled
    code, so each set of weights has an entry, which goes when the memory of any of them does."""

    def __init__(self, prepare: Kernel, numbers: Sequence[int]) -> None:
        self._prepare, self._numbers = prepare, numbers
        self._entries: dict[tuple[int, ...], tuple[list[int], object]] = {}

    def addresses(self, arguments: Sequence[Any]) -> Sequence[int]:
        weights = [*map(arguments.__getitem__, self._numbers)]
        key = tuple(map(_address, weights))
        entry = self._entries.get(key) or self._entries.setdefault(key, self._make(key, weights))
        return entry[0]

    def _make(self, key: tuple[int, ...], weights: list[torch.Tensor]) -> tuple[list[int], object]:
        lengths = [
            (port.shape[0] * port.dtype.itemsize) for port in self._prepare.binary.ports[len(key) :]
        ]
        constants = [torch.empty(length, dtype=torch.uint8, device="cpu") for length in lengths]
        addresses = [*map(_address, constants)]
        self._prepare.run_addresses(openmp_launcher(torch._C.__file__), *key, *addresses)
        watchers = [
            weakref.ref(weight.untyped_storage(), lambda _: self._entries.pop(key, None))
            for weight in weights
        ]
        return addresses, (constants, watchers)


def on_device(fragment: Fragment, kernel: CudaKernel) -> Launch:
    inputs = len(fragment.sources)
    tensors = inputs + len(fragment.results)
    margins = [requirement.size for requirement in fragment.requirements]
    margins += [symbol - symbol.least for symbol in fragment.symbols]

    @functools.lru_cache(MOST_CALLS)
    def prepared(*values: int) -> Call:
        sizes: dict[Atom, int] = dict(zip(fragment.symbols, values, strict=True))
        if any(evaluate(margin, sizes) < 0 for margin in margins):
            raise _misfit(values)
        return kernel.prepare(TorchArrays(torch), fragment.device.index, sizes)

    def launch(*arguments: Any) -> None:
        # The input that names the symbols is empty, so any tensor will do for it.
        arrays = [*arguments[:inputs], arguments[0], *arguments[inputs:tensors]]
        prepared(*arguments[tensors:]).run(arrays, may_overlap=False)

    return launch
