"""`InferenceSession`, which finds or compiles a plan that fits each call."""

from __future__ import annotations

import copy
import gc
import importlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import TYPE_CHECKING, Any

from fusewright.compiler.repository import tilings
from fusewright.errors import ArgumentError, FusewrightError, UnsupportedError
from fusewright.frontends.onnx.files import OWN, ModelFiles, Source
from fusewright.frontends.onnx.interface import ModelMetadata, NodeArg, working_type
from fusewright.frontends.onnx.options import CPU_PROVIDER, SessionOptions
from fusewright.frontends.onnx.plan import LoadedPlan, Plan
from fusewright.graph.primitives import Array
from fusewright.llvm.parallel import release_compiler_memory
from fusewright.runtime.cache import cached, is_debugging
from fusewright.runtime.system import host_processor
from fusewright.runtime.threads import num_threads
from fusewright.system.collector import collector_paused
from fusewright.system.forks import cached_property
from fusewright.targets.options import Options

if TYPE_CHECKING:
    from fusewright.frontends.onnx.reader import Model

# A restart finds this many plans of a model in the cache. Of later ones, the newest are kept.
_NUMBERED_PLANS, _LATER_PLANS = 16, 16
# Each new plan gets past the probe at which the last one failed, unless random numbers steer it.
_MOST_ATTEMPTS = 64


class InferenceSession:
    """Runs an ONNX model, given as a path or as bytes, on the CPU. Any thread may call `run`."""

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, Any]] | None = None,
        provider_options: Any = None,
        **unused: Any,
    ) -> None:
        self._options = SessionOptions() if sess_options is None else sess_options
        self._threads = getattr(self._options, "intra_op_num_threads", 0)
        self._named_sizes = dict(getattr(self._options, "named_sizes", {}))
        self.set_providers(providers)
        self._files = files = ModelFiles(path_or_bytes)
        digest = files[OWN].digest()
        with collector_paused():
            self._interface = cached(("interface", digest), lambda: self._model.interface())
        self._key = digest, [files[location].digest() for location in self._interface.locations]
        self._places = {port.name: k for k, port in enumerate(self._interface.outputs)}
        ports = self._interface.inputs + self._interface.overridable + self._interface.outputs
        self._is_narrow = any(working_type(port.dtype) != port.dtype for port in ports)
        self._numbered: dict[int, LoadedPlan | None] = {}
        self._later: list[LoadedPlan] = []
        with self._surroundings():
            self._latest = self._numbered[0] = self._load(0, self._compiled)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Array]:
        """The named outputs, or all of them."""
        if not isinstance(input_feed, Mapping):
            raise ArgumentError(f"the feed must be a dict, not {type(input_feed).__name__}")
        try:
            places = [self._places[name] for name in output_names or ()]
        except (KeyError, TypeError):
            known = ", ".join(map(repr, self._places))
            raise ArgumentError(f"the outputs are {known}, not {output_names!r}") from None
        with self._surroundings():
            results = self._run(input_feed)
        return [results[k] for k in places] if places else results

    def get_inputs(self) -> list[NodeArg]:
        return copy.deepcopy([*self._interface.inputs])

    def get_outputs(self) -> list[NodeArg]:
        return copy.deepcopy([*self._interface.outputs])

    def get_overridable_initializers(self) -> list[NodeArg]:
        return copy.deepcopy([*self._interface.overridable])

    def get_modelmeta(self) -> ModelMetadata:
        return self._interface.metadata

    def get_session_options(self) -> Any:
        return self._options

    def get_providers(self) -> list[str]:
        return [CPU_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU_PROVIDER: {}}

    def set_providers(
        self, providers: Sequence[str | tuple[str, Any]] | None = None, provider_options: Any = None
    ) -> None:
        """As in ONNX Runtime, a provider that is not available gives way to the CPU."""
        names = [x[0] if isinstance(x, tuple) and x else x for x in providers or ()]
        if isinstance(providers, str) or not all(isinstance(name, str) for name in names):
            raise ArgumentError(f"the providers must be a list of names, not {providers!r}")
        if names and CPU_PROVIDER not in names:
            warnings.warn(f"{names} are not available, so the model runs on the CPU", stacklevel=3)

    @contextmanager
    def _surroundings(self) -> Iterator[None]:
        try:
            with num_threads(self._threads) if self._threads else nullcontext():
                yield
        except MemoryError:
            raise OutOfMemoryError("the model needs more memory than there is") from None

    def _run(self, feeds: Mapping[str, Any]) -> list[Array]:
        observed: dict[str, Array] = {}
        tried = None if self._is_narrow else self._latest
        if tried and (results := tried.run(feeds, observed)) is not None:
            return results
        arrays = self._interface.checked(feeds)
        if any(array is not feeds[name] for name, array in arrays.items()):
            tried = None
        for plan in self._plans(arrays, observed):
            if plan and plan is not tried and (results := plan.run(arrays, observed)) is not None:
                self._latest = plan
                pairs = zip(results, self._interface.outputs, strict=True)
                return [result.astype(port.dtype, copy=False) for result, port in pairs]
        raise UnsupportedError("the model's shapes are too large, or differ each time it runs")

    def _plans(
        self, feeds: Mapping[str, Array], observed: Mapping[str, Array]
    ) -> Iterator[LoadedPlan | None]:
        """Those at hand, then those in the cache, and then new ones for these feeds."""
        yield from [*self._later, *self._numbered.values()]
        attempts: list[object] = []

        def compiled() -> Plan | None:
            attempts.append({key: array.tobytes() for key, array in observed.items()})
            return self._compiled(feeds, observed)

        # Two plans that were made from the same observations are alike.
        while len(attempts) < 2 or (
            attempts[-1] != attempts[-2] and len(attempts) < _MOST_ATTEMPTS
        ):
            number = len(self._numbered)
            plan = self._load(number, compiled)
            if number < _NUMBERED_PLANS:
                self._numbered.setdefault(number, plan)
            elif plan:
                self._later = [plan, *self._later[: _LATER_PLANS - 1]]
            yield plan

    def _load(self, number: int, compiled: Callable[[], Plan | None]) -> LoadedPlan | None:
        key = "plan", number, self._key, self._named_sizes, host_processor(), tilings(Options())
        with collector_paused():
            is_kept = number < _NUMBERED_PLANS and not is_debugging()
            plan = cached(key, compiled) if is_kept else compiled()
            return None if plan is None else LoadedPlan(plan, self._files, self._key)

    def _compiled(
        self, feeds: Mapping[str, Array] | None = None, observed: Mapping[str, Array] | None = None
    ) -> Plan | None:
        compile_plan: Callable[..., Plan | None] = _with_onnx("compiling").compile_plan
        plan = compile_plan(self._model, self._interface, self._named_sizes, feeds, observed or {})
        # What compiling has left behind goes before the weights come.
        vars(self).pop("_model", None)
        gc.collect(1)
        release_compiler_memory()
        return plan

    @cached_property
    def _model(self) -> Model:
        model: Model = _with_onnx("reader").Model(self._files)
        return model


class OutOfMemoryError(FusewrightError, MemoryError):
    """Sizes for which the system has no memory."""


def _with_onnx(module: str) -> ModuleType:
    """Importing `onnx` can take a second, which a restart that finds its plan is spared."""
    try:
        importlib.import_module("onnx")
    except ImportError:
        raise UnsupportedError("reading ONNX needs `pip install 'fusewright[onnx]'`") from None
    return importlib.import_module(f"{__package__}.{module}")
