"""Compiles a fragment, and calls it on tensors."""

from __future__ import annotations

import functools
import itertools
import operator
import os
import weakref
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx

from fusewright.compiler.frozen import start_frozen
from fusewright.compiler.targets import compile_graph, start_graph
from fusewright.errors import ArgumentError
from fusewright.frontends.torch.region import Fragment
from fusewright.frontends.torch.sharing import sample_at
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Atom, Symbol, estimate, evaluate, volume
from fusewright.graph.nodes import Graph, Node, parameter
from fusewright.graph.signature import Port, Signature
from fusewright.runtime.kernel import Kernel
from fusewright.runtime.threads import openmp_launcher, team_holder
from fusewright.targets.options import Options

_Kernels = tuple[Kernel | None, Kernel]
_WORTH_A_TEAM_NS = 200_000  # of work; waking the threads may take tens of microseconds
_address = torch.Tensor.data_ptr
_version = operator.attrgetter("_version")


def described(fragment: Fragment, is_raw: bool = False) -> tuple[Graph, Signature]:
    """A last, empty input has the symbols as its dimensions, since a signature needs them so.

    A `raw` one is only called on addresses, and does without NumPy's bfloat16, which loads slowly.
    """
    graph = fragment.graph
    graph = replace(graph, inputs=(*graph.inputs, parameter((0, *fragment.symbols), DType.uint8)))

    def dtype(x: Node) -> DType:
        return DType.uint16 if is_raw and x.dtype is DType.bfloat16 else x.dtype

    def ports(stem: str, nodes: Sequence[Node]) -> tuple[Port, ...]:
        return tuple(Port(f"{stem}{k}", dtype(x).numpy, x.shape) for k, x in enumerate(nodes))

    written = {target for target, _ in graph.updates}
    return graph, Signature(
        "region",
        ports("input", graph.inputs),
        ports("output", graph.outputs),
        tuple(k for k, x in enumerate(graph.inputs) if x in written),
        fragment.requirements,
        fragment.failures,
    )


class Launch:
    """The target of a node that takes inputs, tensors for the outputs, and each symbol's value.

    It runs as part of `Launches`. `prepare` folds and packs the inputs that are `frozen`. The first
    use of that or of `kernel` waits for LLVM.
    """

    __name__ = "launch"

    def __init__(
        self,
        kernels: Callable[[], _Kernels] | _Kernels,
        inputs: int,
        outputs: int,
        symbols: tuple[Symbol, ...],
        frozen: Sequence[int] = (),
    ) -> None:
        self._kernels = kernels
        self.inputs, self.outputs, self.symbols, self.frozen = inputs, outputs, symbols, frozen

    @property
    def prepare(self) -> Kernel | None:
        return self._awaited()[0]

    @property
    def kernel(self) -> Kernel:
        return self._awaited()[1]

    def _awaited(self) -> _Kernels:
        if callable(kernels := self._kernels):
            kernels = self._kernels = kernels()
        return kernels

    def __reduce__(self) -> tuple[type[Launch], tuple[Any, ...]]:
        return Launch, (self._awaited(), self.inputs, self.outputs, self.symbols, self.frozen)

    def __call__(self, *arguments: Any) -> None:
        raise NotImplementedError("FX asks for a callable, but only `Launches` runs this")


def is_debugged() -> bool:
    return bool(os.environ.get("FUSEWRIGHT_DUMP") or os.environ.get("FUSEWRIGHT_CHECK"))


def frozen_inputs(fragment: Fragment, weights: Container[fx.Node]) -> tuple[int, ...]:
    """Only a CPU's code prepares weights, and only those of fixed size."""
    pairs = zip(fragment.sources, fragment.graph.inputs, strict=True)
    numbers = (k for k, (x, own) in enumerate(pairs) if x in weights and isinstance(own.size, int))
    return tuple(numbers) if fragment.device.type == "cpu" else ()


def load(fragment: Fragment, options: Options, frozen: Container[fx.Node]) -> Launch | DeviceLaunch:
    graph, signature = described(fragment, fragment.device.type == "cpu" and not is_debugged())
    counts = len(fragment.sources), len(fragment.results), fragment.symbols
    if fragment.device.type != "cpu":
        kernel = compile_graph(graph, signature, options, fragment.device.type)
        return DeviceLaunch(kernel, *counts, fragment.device.index)
    if not (numbers := frozen_inputs(fragment, frozen)):
        end = start_graph(graph, signature, options)
        return Launch(lambda: (None, end()), *counts)
    return Launch(start_frozen(graph, signature, options, numbers), *counts, numbers)


class Use(NamedTuple):
    """A launch, and where its arguments stand among those of `Launches`."""

    launch: Launch
    places: Sequence[int]


class Launches:
    """Runs kernels one after another, with no Python between them.

    It takes `tensors` tensors and then `sizes` sizes. Writes to the tensors at the `watched`
    places make frozen weights out of date.
    """

    __name__ = "launches"

    def __init__(
        self, uses: Sequence[Use], tensors: int, sizes: int, watched: Sequence[int]
    ) -> None:
        self._tensors = tensors
        self._threads = openmp_launcher(torch._C.__file__)
        self._fixed = [0, self._threads, *(launch.kernel.run_addresses for launch, _ in uses)]
        # Each call picks from its arguments, what is fixed, and the addresses of what was prepared.
        nothing, threads, *methods = range(tensors + sizes, tensors + sizes + len(self._fixed))
        constants = itertools.count(methods[-1] + 1)
        self._picks = []
        for (launch, places), method in zip(uses, methods, strict=True):
            end = launch.inputs + launch.outputs
            own = [next(constants) for _ in _constant_ports(launch)]
            numbers = [places[end + launch.symbols.index(x)] for x in launch.kernel.binary.symbols]
            arrays = *places[: launch.inputs], nothing, *own, *places[launch.inputs : end]
            picked = [method, threads, *arrays, *numbers]
            self._picks.append(operator.itemgetter(*picked))
        is_long = sum(launch.kernel.binary.work for launch, _ in uses) >= _WORTH_A_TEAM_NS
        self._hold = team_holder(self._threads) if is_long and len(uses) > 1 else operator.call
        self._frozen = _Frozen(uses, watched, self._threads) if watched else None

    def __call__(self, *arguments: Any) -> None:
        torch.get_num_threads()  # In a new thread, this brings OpenMP in line with the setting.
        sizes = arguments[self._tensors :]
        values = [*map(_address, arguments[: self._tensors]), *sizes, *self._fixed]
        if self._frozen:
            prepared = self._frozen.prepared(arguments, values)  # It must outlive the calls.
            values += prepared.addresses
        calls = itertools.starmap(operator.call, [pick(values) for pick in self._picks])
        if not self._hold(all, calls):
            raise _misfit(sizes)


def _misfit(sizes: Sequence[int]) -> ArgumentError:
    return ArgumentError(f"the sizes {sizes} do not fit the operators")


def _constant_ports(launch: Launch) -> Sequence[Port]:
    return launch.prepare.binary.ports[len(launch.frozen) :] if launch.prepare else ()


def _length(port: Port) -> int:
    """In bytes. Frozen weights and what is made of them have fixed sizes."""
    return estimate(volume(port.shape)) * port.dtype.itemsize


class _Prepared(NamedTuple):
    versions: list[int]
    samples: list[Any]
    sampled: list[bytes]
    addresses: list[int]
    owners: object


class _Frozen:
    """What was folded and packed from frozen weights. Modules of one class share their compiled
    code, so each set of weights has an entry, which goes when the memory of any of them does."""

    def __init__(self, uses: Sequence[Use], watched: Sequence[int], threads: int) -> None:
        self._uses, self._watched, self._threads = uses, watched, threads
        self._places = [places[k] for launch, places in uses for k in launch.frozen]
        ports = (launch.kernel.signature.inputs[k] for launch, _ in uses for k in launch.frozen)
        self._lengths = [*map(_length, ports)]
        self._entries: dict[tuple[int, ...], _Prepared] = {}

    def prepared(self, arguments: Sequence[Any], addresses: Sequence[Any]) -> _Prepared:
        key = tuple(map(addresses.__getitem__, self._places))
        versions = [*map(_version, map(arguments.__getitem__, self._watched))]
        entry = self._entries.get(key)
        if entry and entry.versions == versions and entry.sampled == [*map(bytes, entry.samples)]:
            return entry
        entry = None  # The old copy of the weights goes before the new one is made.
        self._entries.pop(key, None)
        constants = [x for use in self._uses for x in self._constants(use, addresses)]
        watchers = [
            weakref.ref(arguments[k].untyped_storage(), lambda _: self._entries.pop(key, None))
            for k in self._places
        ]
        samples = [*map(sample_at, key, self._lengths)]
        owners = constants, watchers
        entry = _Prepared(
            versions, samples, [*map(bytes, samples)], [*map(_address, constants)], owners
        )
        self._entries[key] = entry
        return entry

    def _constants(self, use: Use, addresses: Sequence[int]) -> list[torch.Tensor]:
        lengths = map(_length, _constant_ports(use.launch))
        constants = [torch.empty(length, dtype=torch.uint8, device="cpu") for length in lengths]
        if prepare := use.launch.prepare:
            weights = [addresses[use.places[k]] for k in use.launch.frozen]
            prepare.run_addresses(self._threads, *weights, *map(_address, constants))
        return constants


class DeviceLaunch:
    """Takes the same arguments as a `Launch`, and starts its kernels on the current stream."""

    __name__ = "launch"

    def __init__(
        self, kernel: Any, inputs: int, outputs: int, symbols: tuple[Symbol, ...], device: int
    ) -> None:
        from fusewright.targets.cuda.runtime import arrays
        from fusewright.targets.cuda.runtime.kernel import MOST_CALLS

        self._made_from = kernel, inputs, outputs, symbols, device
        self._inputs, self._tensors = inputs, inputs + outputs
        margins = [requirement.size for requirement in kernel.signature.requirements]
        margins += [symbol - symbol.least for symbol in symbols]

        @functools.lru_cache(MOST_CALLS)
        def prepared(*values: int) -> Any:
            sizes: dict[Atom, int] = dict(zip(symbols, values, strict=True))
            if any(evaluate(margin, sizes) < 0 for margin in margins):
                raise _misfit(values)
            return kernel.prepare(arrays.TorchArrays(torch), device, sizes)

        self._prepared = prepared

    def __reduce__(self) -> tuple[type[DeviceLaunch], tuple[Any, ...]]:
        return DeviceLaunch, self._made_from

    def __call__(self, *arguments: Any) -> None:
        inputs, tensors = self._inputs, self._tensors
        # The input that names the symbols is empty, so any tensor will do for it.
        arrays = [*arguments[:inputs], arguments[0], *arguments[inputs:tensors]]
        self._prepared(*arguments[tensors:]).run(arrays, may_overlap=False)
