"""Values nested in tuples, lists, dicts and slices."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

# The compiler uses these on a named tuple that holds its own values, so they must be Python's.
_PROTOCOLS = """
    iter len getitem contains bool eq ne lt le gt ge getattribute array array_ufunc array_priority
"""
_PROTOCOL_NAMES = frozenset(f"__{name}__" for name in _PROTOCOLS.split())


def is_named_tuple(kind: type) -> bool:
    if not (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return False
    own = (base for base in kind.__mro__ if base not in (tuple, object))
    return all(_PROTOCOL_NAMES.isdisjoint(vars(base)) for base in own)


def is_tuple(value: object) -> bool:
    """A plain or a named tuple."""
    return type(value) is tuple or is_named_tuple(type(value))


def like_tuple(model: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    return tuple.__new__(type(model), items)


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """Containers in which nothing changes are kept, and not copied."""
    before = _children(value)
    if before is None:
        return change(value)
    after = [map_leaves(change, child) for child in before]
    if all(new is old for new, old in zip(after, before, strict=True)):
        return value
    if type(value) is dict:
        return dict(zip(value, after, strict=True))
    if type(value) is slice:
        return slice(*after)
    return after if type(value) is list else like_tuple(value, after)


def leaves(value: object) -> Iterator[Any]:
    children = _children(value)
    if children is None:
        yield value
    for child in children or ():
        yield from leaves(child)


def _children(value: Any) -> Iterable[Any] | None:
    if type(value) is dict:
        return list(value.values())
    if type(value) is slice:
        return value.start, value.stop, value.step
    return value if type(value) is list or is_tuple(value) else None
