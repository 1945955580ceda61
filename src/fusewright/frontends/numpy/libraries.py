"""What is known of the functions and objects that Python and other libraries provide."""

from __future__ import annotations

import enum
import functools
import inspect
import operator
import site
import sys
import sysconfig
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np


class Nature(enum.Enum):
    PURE = enum.auto()  # equal arguments give equal results, and nothing else happens
    HARMLESS = enum.auto()  # has effects, but touches no array that it is not given
    PASSIVE = enum.auto()  # an object that may hold arrays or run the user's code
    UNKNOWN = enum.auto()


_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_PURE_PACKAGES = {"numpy", "math", "cmath", "operator", "_operator", "itertools", "ml_dtypes"}
_HARMLESS_PACKAGES = {"random", "_random", "time", "datetime", "logging", "warnings"}
_HARMLESS_NAMES = {"print", "warn", "getenv", "getpid", "urandom"}
_IMPURE_NUMPY = ("numpy.testing", "numpy.ctypeslib", "numpy.matlib", "numpy.lib.format")
_IMPURE_PREFIXES = ("load", "save", "seterr", "set_", "get", "genfromtxt", "memmap")
_IMPURE_NAMES = {"fromfile", "fromregex", "DataSource", "info", "show_config"}
_PURE_VALUES = (
    *(abs, all, any, bool, callable, complex, dict, divmod, enumerate, filter, float, format),
    *(frozenset, int, isinstance, issubclass, iter, len, list, map, max, min, next, object, pow),
    *(range, repr, reversed, round, set, slice, sorted, str, sum, super, tuple, zip),
    *(hasattr, operator.getitem, functools.reduce, functools.partial),
    *(SimpleNamespace, OrderedDict, defaultdict),
    *(np.r_, np.c_, np.s_, np.mgrid, np.ogrid),
)
_PURE_IDS = set(map(id, _PURE_VALUES))
_READ_ANY_ATTRIBUTE = (getattr, setattr, operator.attrgetter, operator.methodcaller)
WRITE_FILES = {"tofile", "dump"}  # methods of an array
_PASSIVE_TYPES = (deque, set, frozenset, bytearray, Iterator, Mapping, list)


def module_name(value: Any) -> str:
    """Of the code that a value is, or that made it."""
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, FunctionType):  # `functools.wraps` changes `__module__`
        return str(value.__globals__.get("__name__"))
    if isinstance(value, BuiltinMethodType | MethodType) and value.__self__ is not None:
        return module_name(value.__self__)
    is_code = isinstance(value, type) or "cython_function" in type(value).__name__
    return str(value.__module__ if is_code else type(value).__module__)


def name_of(value: Any) -> str:
    name, owner = getattr(value, "__name__", type(value).__name__), getattr(value, "__self__", None)
    return f"{owner.__name__}.{name}" if isinstance(owner, np.ufunc) else str(name)


def home_of(function: Any) -> str:
    """The package of a compiled function, which is the user's wherever it is installed."""
    package = module_name(inspect.unwrap(function)).partition(".")[0]
    return "" if package in _PURE_PACKAGES else package


def is_fixed(module: ModuleType) -> bool:
    """Whether nobody is expected to rebind its names."""
    return module.__name__.partition(".")[0] in (*_PURE_PACKAGES, "scipy", "functools")


def is_library(value: Any, home: str) -> bool:
    package = module_name(value).partition(".")[0]
    if package in (home, "__main__"):
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package in ("fusewright", *sys.builtin_module_names) or file.startswith(_FOLDERS)


def nature(value: Any) -> Nature:
    module, name = module_name(value), str(getattr(value, "__name__", ""))
    is_harmless = module.partition(".")[0] in _HARMLESS_PACKAGES or name in _HARMLESS_NAMES
    if is_harmless or module.startswith("numpy.random"):
        return Nature.HARMLESS
    if any(value is reader for reader in _READ_ANY_ATTRIBUTE):
        return Nature.PASSIVE
    if _is_pure(value, module, name):
        return Nature.PURE
    is_lock = module == "_thread" and not callable(value)
    return Nature.PASSIVE if is_lock or isinstance(value, _PASSIVE_TYPES) else Nature.UNKNOWN


def _is_pure(value: Any, module: str, name: str) -> bool:
    owner = getattr(value, "__self__", None)
    if isinstance(owner, np.ufunc) or isinstance(value, np.ufunc):
        return bool(getattr(owner or value, "types", [""])[0].strip("O->"))  # not `frompyfunc`
    if isinstance(value, type) and issubclass(value, BaseException):
        return True
    if id(value) in _PURE_IDS or isinstance(value, np.finfo | np.iinfo):
        return True
    if not isinstance(value, type) and not is_plain_function(value):
        return False
    is_impure = module.startswith(_IMPURE_NUMPY) or name.startswith(_IMPURE_PREFIXES)
    is_impure |= name in _IMPURE_NAMES
    return module.partition(".")[0] in _PURE_PACKAGES and not is_impure


def _error_state_reader() -> Any:
    """NumPy's own quick route: `geterr` would take longer than all the rest of a call."""
    if hasattr(np, "geterrobj"):
        return lambda: np.geterrobj()[1]
    return sys.modules["numpy._core.umath"]._extobj_contextvar.get


error_state = _error_state_reader()


def errors_are_fatal() -> bool:
    """Whether `numpy.errstate` asks for more than a warning, which a kernel cannot give."""
    return _is_fatal(error_state())


@functools.lru_cache(16)
def _is_fatal(_state: object) -> bool:
    return not {"ignore", "warn"}.issuperset(np.geterr().values())


def is_plain_function(value: Any) -> bool:
    """Unlike a method or a callable object, it holds none of the user's code or data."""
    if isinstance(value, FunctionType):
        wrapped = getattr(value, "__wrapped__", None)
        if wrapped is None:
            return not value.__closure__
        return module_name(wrapped).partition(".")[0] == module_name(value).partition(".")[0]
    is_compiled = isinstance(value, BuiltinMethodType | type(np.sum))
    return is_compiled and isinstance(getattr(value, "__self__", None), ModuleType | None)


@functools.lru_cache(64)
def contents(module: ModuleType) -> frozenset[str]:
    return frozenset(dir(module))
