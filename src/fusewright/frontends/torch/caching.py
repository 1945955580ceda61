"""Finds a compiled piece by Dynamo's graph, before any of it is traced again."""

from __future__ import annotations

import functools
import importlib.metadata
import operator
import os
import pickle
import sys
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import PurePath
from types import FunctionType, MethodType
from typing import Any, TypeVar, cast

import sympy
import torch
from torch import fx
from torch._guards import TracingContext
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from fusewright.compiler import compilation_of
from fusewright.compiler.repository import tilings
from fusewright.frontends.torch.launch import is_debugged
from fusewright.frontends.torch.modes import Modes
from fusewright.frontends.torch.pickling import dumps
from fusewright.frontends.torch.pieces import Argument, Piece, counts_from_storage
from fusewright.frontends.torch.rules import RULES
from fusewright.frontends.torch.settings import Settings
from fusewright.frontends.torch.tensors import TARGETS
from fusewright.runtime.cache import cached_later

_Made = TypeVar("_Made")

# The key holds the versions of these, and so stands for the code of their functions and operators.
_VERSIONED = {"torch", "builtins", "_operator", "math", "fusewright"}
_UNPATCHED = {*_VERSIONED, "functools", "types", "typing", "typing_extensions"}
_NAMESPACES = torch, torch.Tensor, torch.nn.functional, torch.linalg, torch.special, torch.fft
_NAMESPACES += torch.functional, torch._C._nn, torch._VF  # type: ignore[assignment]
_PYTORCH_NAMESPACES = {"aten", "prims", "quantized_decomposed", "_c10d_functional", "higher_order"}
_LITERALS = bool, int, float, complex, str, type(None), type(...), torch.dtype, torch.device
_LITERALS += torch.layout, torch.memory_format  # type: ignore[assignment]


class Key:
    """Text that is equal for two pieces only if compiling them gives the same result.

    Symbols are numbered as they appear, so layers match though each has symbols of its own. What
    has no lasting name, such as a user's own operator, stands for itself in this process alone.
    """

    def __init__(self, piece: Piece) -> None:
        self.is_lasting = True
        self._symbols: dict[sympy.Symbol, sympy.Symbol] = {}
        self._formulas: dict[sympy.Expr, str] = {}
        self._sizes: dict[sympy.Symbol, torch.SymInt] = {}
        self._places = any(map(counts_from_storage, piece.nodes))
        inputs = [self._argument(x) for x in piece.inputs.values()]
        body = self._graph(piece.root, [*piece.inputs], piece.nodes, piece.outputs)
        copied = [x in piece.copied for x in piece.outputs]
        env = TracingContext.get().fake_mode.shape_env
        ranges = [(env.var_to_range[s], env.backed_var_to_val.get(s)) for s in self._symbols]
        if self._symbols.keys() - self._sizes.keys():  # No guard could be stated on it.
            self._as_itself(piece)
            inputs.append(id(piece))
        self.text = repr((inputs, body, copied, ranges, piece.is_grad_enabled))

    def guards(self) -> str | None:
        """All that is now assumed of the symbols, as an expression."""
        env = TracingContext.get().fake_mode.shape_env
        if not self._sizes:
            return None
        own = [x for x in env.guards if env.replace(x.expr).free_symbols <= self._sizes.keys()]
        return cast(
            "str | None", env.produce_guards_expression([*self._sizes.values()], guards=own)
        )

    def assume(self, guards: str | None) -> bool:
        """Has Dynamo guard this piece's symbols as those of an equal piece were."""
        env = TracingContext.get().fake_mode.shape_env
        return not guards or bool(env.evaluate_guards_expression(guards, [*self._sizes.values()]))

    def _argument(self, argument: Argument) -> object:
        value, given = argument.example, argument.at_entry
        if isinstance(value, torch.SymInt) and value.node.hint is not None:
            if isinstance(symbol := value.node.expr, sympy.Symbol):
                self._sizes.setdefault(symbol, value)
            return self._size(value)
        if not isinstance(value, torch.Tensor):
            return self._as_itself(value)
        is_leaf = argument.given is None or given.is_leaf
        flags = argument.is_weight, argument.is_guarded, given.requires_grad, is_leaf
        return self._tensor(value), flags, given.is_inference(), given._is_zerotensor()

    def _tensor(self, x: torch.Tensor) -> object:
        # Tracing may fix the value of a float that Dynamo passes as a tensor.
        is_float = isinstance(getattr(x, "item_memo", None), torch.SymFloat | torch.SymInt)
        if x.layout is not torch.strided or x.is_nested or is_float:
            return self._as_itself(x)
        sizes = [*x.shape, *x.stride()]
        if self._places:
            sizes += x.storage_offset(), x.untyped_storage().nbytes()
        own = x.dtype, x.device, x.is_neg(), x.is_conj(), [*map(self._size, sizes)]
        if not is_traceable_wrapper_subclass(x):
            return own
        names, context = x.__tensor_flatten__()
        parts = {name: getattr(x, name) for name in names}
        return own, self._value(type(x)), self._value(context), self._value(parts)

    def _size(self, size: int | torch.SymInt) -> object:
        if isinstance(size, int):
            return size
        if (formula := size.node.expr) not in self._formulas:
            for symbol in sorted(formula.free_symbols, key=str):
                self._symbols.setdefault(symbol, sympy.Symbol(f"n{len(self._symbols)}"))
            self._formulas[formula] = str(formula.xreplace(self._symbols))
        return self._formulas[formula]

    def _graph(
        self, root: fx.GraphModule, inputs: Sequence[fx.Node], nodes: Sequence[fx.Node], result: Any
    ) -> object:
        numbers = {node: k for k, node in enumerate([*inputs, *nodes])}
        rows = []
        for node in nodes:
            is_attribute = node.op in ("get_attr", "call_module")
            target = operator.attrgetter(node.target)(root) if is_attribute else node.target
            parts = target, node.args, node.kwargs, node.meta.get("custom")
            rows.append((node.op, self._value(parts, numbers)))
        return rows, self._value(result, numbers)

    def _value(self, x: Any, numbers: Any = None) -> object:
        if type(x) in _LITERALS:
            return x
        if isinstance(x, fx.Node):
            return {numbers[x]}
        if isinstance(x, tuple | list):
            return [isinstance(x, list), *(self._value(item, numbers) for item in x)]
        if isinstance(x, dict):
            return {repr(self._value(k)): self._value(item, numbers) for k, item in x.items()}
        if isinstance(x, slice):
            return slice(self._value((x.start, x.stop, x.step), numbers))
        if isinstance(x, fx.GraphModule) and "_checkpoint_context_fn" not in x.meta:
            *nodes, end = x.graph.nodes
            return self._graph(x, [], nodes, end.args)
        if isinstance(x, torch.Tensor):  # Only the parts of a subclass are fake.
            return (
                self._tensor(x) if torch._subclasses.fake_tensor.is_fake(x) else self._as_itself(x)
            )
        if name := _lasting_name(x):
            return (name,)
        if hasattr(x, "__dict__") and not callable(x) and (name := _lasting_name(type(x))):
            return name, self._value({k: v for k, v in vars(x).items() if k != "__objclass__"})
        return self._as_itself(x)

    def _as_itself(self, x: object) -> object:
        self.is_lasting = False
        return ("object", id(x))


def _lasting_name(x: Any) -> str | None:
    """Of an operator, a function or a class whose code changes only with a package's version."""
    if isinstance(x, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
        name = (
            f"higher_order.{x.name()}" if isinstance(x, torch._ops.HigherOrderOperator) else str(x)
        )
        package = name.partition(".")[0]
        # These refer to tables that Dynamo fills anew in each process.
        if "triton" in name or "invoke_leaf" in name or "flat_apply" in name:
            return None
        if package in _PYTORCH_NAMESPACES:
            return name
    else:
        module, own = getattr(x, "__module__", None) or "", getattr(x, "__name__", "")
        if not own or getattr(sys.modules.get(module), own, None) is not x:
            return None
        name, package = f"{module}.{own}", module.partition(".")[0]
    version = "" if package in _VERSIONED else _installed_version(package)
    return None if version is None else f"{name} {version}"


@functools.cache
def _installed_version(package: str) -> str | None:
    """None unless it lies among the installed packages, where nobody is expected to edit it."""
    file = getattr(sys.modules.get(package), "__file__", None)
    homes = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")
    if not file or not any(PurePath(file).is_relative_to(home) for home in homes):
        return None
    try:
        return f"{importlib.metadata.version(package)} {os.stat(file).st_mtime_ns}"
    except importlib.metadata.PackageNotFoundError:
        return None


def surroundings(whole: Piece, settings: Settings) -> object | None:
    """All besides a piece that tracing and compiling depend on, or None if that is not known."""
    if (
        is_debugged()
        or torch._C._len_torch_function_stack()
        or torch._C._len_torch_dispatch_stack()
    ):
        return None
    if (patches := _patches()) is None:
        return None
    values = (node.meta.get("example_value") for node in whole.root.graph.nodes)
    devices = {x.device.type for x in values if isinstance(x, torch.Tensor)}
    backends, cuda = torch.backends, torch.backends.cuda
    state = (
        torch.__version__,
        torch.version.git_version,
        torch._C._dynamo.guards.GlobalStateGuard().__getstate__(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_cache_enabled(),
        Modes.now(whole.is_grad_enabled),
        # These choose among the forms of attention, convolutions, recurrent layers and einsum.
        cuda.fp16_bf16_reduction_math_sdp_allowed(),
        (backends.mkldnn.enabled, backends.cudnn.enabled, backends.mha.get_fastpath_enabled()),
        (backends.opt_einsum.enabled, backends.opt_einsum.strategy),
        sorted(torch._functorch.config.save_config_portable().items()),
        list(RULES),
        patches,
    )
    machines = [compilation_of(x).machine(settings.options) for x in TARGETS if x in devices]
    return repr(state), settings, machines, tilings(settings.options)


def _patches() -> list[tuple[str, str]] | None:
    """PyTorch's functions that are now those of another name, or None if one is the user's own.

    Tracing calls them where the graph does not show it, as `F.relu` calls `torch.relu`.
    """
    found = []
    for owner in _NAMESPACES:
        for name, x in vars(owner).items():
            if not callable(x) or isinstance(x, type | torch._ops.OpOverloadPacket):
                continue
            if isinstance(x, FunctionType):
                package = x.__globals__.get("__name__", "").partition(".")[0]
            else:
                package = type(x).__module__.partition(".")[0]
            is_bound = isinstance(x, functools.partial | MethodType)
            version = "" if package in _UNPATCHED else _installed_version(package)
            if version is None or is_bound:
                return None
            own = f"{getattr(x, '__name__', '')}{version}"
            if own != name:
                found.append((name, own))
    return sorted(found)


def stored(key: object | None, make: Callable[[], _Made]) -> tuple[_Made, Callable[[], object]]:
    """What `make` gave for an equal key, in this process or an earlier one.

    With it comes a function that stores it, which has to wait for its kernels.
    """
    made: list[_Made] = []

    def start() -> Callable[[], bytes | None]:
        made.append(make())
        return functools.partial(_pickled, made[0])

    data = None
    if key is not None:
        end = cached_later(key, start)
        if made:
            return made[0], end
        data = end()
    return cast("_Made", pickle.loads(data)) if data else make(), lambda: None


def _pickled(value: object) -> bytes | None:
    try:
        return dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError):  # It holds a foreign object.
        return None
