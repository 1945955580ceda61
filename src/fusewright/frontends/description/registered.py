"""Operators of the user's own. They become rows of the same registry as the built-in ones."""

from __future__ import annotations

import inspect
import itertools
import runpy
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fusewright.errors import FusewrightError, GraphError, UnsupportedError
from fusewright.frontends.description.external import External
from fusewright.frontends.description.operation import Operation
from fusewright.frontends.description.records import (
    Argument,
    Record,
    RecordLike,
    kind_named,
    read_record,
    target_named,
)
from fusewright.frontends.description.registry import Operator
from fusewright.frontends.description.schema import Tensor, quoted
from fusewright.frontends.description.table import OPERATORS
from fusewright.graph.nodes import Node
from fusewright.graph.printing import printable
from fusewright.system.forks import held_across_forks

Implementation = Callable[..., Any] | External

_PLAIN_FORMATS = {"DefaultFormat", "NCHW", "NCDHW", "ND"}
_MARKS = {"required": "", "optional": "?", "dynamic": "..."}
_LOCK = held_across_forks(threading.Lock())


def register_op(
    record: RecordLike, *implementations: Implementation, replace: bool = False
) -> Record:
    """Lets descriptions name a new operator. `record` is MindSpore's, as a dict or JSON text.

    Give a Python function over `fusewright.ops`, an `External` for each target that has one, or
    both. Only with `replace` may the name, kind and target of an earlier record be taken again.
    """
    new = _Registration(read_record(record), implementations)
    new.check()
    name = new.record.name
    with _LOCK:
        row = OPERATORS.get(name)
        if row and row.is_built_in:
            raise FusewrightError(f"{name} is a built-in operator, and cannot be registered again")
        earlier = _registrations(row)
        if not replace and any(x.key == new.key and x != new for x in earlier):
            raise FusewrightError(
                f"{name} of kind {new.record.kind} is registered already, with another record or "
                "implementation; pass replace=True to change it"
            )
        choice = _Choice((*(x for x in earlier if x.key != new.key), new))
        operands = " ".join(printable(x.name) + _MARKS[x.param_type] for x in new.record.inputs)
        meaning = "; ".join(x.summary for x in choice.registrations)
        OPERATORS[name] = Operator(name, operands, meaning, choice, is_built_in=False)
    return new.record


def load_operators(file: Path) -> None:
    """Runs a user's file of `register_op` calls, with its folder on the path as Python would."""
    sys.path.insert(0, str(file.resolve().parent))
    runpy.run_path(str(file))


def find_op(name: str, kind: str | None = None, *, target: str | None = None) -> Record | None:
    """The record of an operator, or None. Built-in ones are of kind AKG, and for all targets."""
    row = OPERATORS.get(name) if isinstance(name, str) else None
    records = (
        [_built_in(row)] if row and row.is_built_in else [x.record for x in _registrations(row)]
    )
    if kind is not None:
        kind = kind_named(kind)
        records = [record for record in records if record.kind == kind]
    if target is not None:
        target = target_named(target)
        records = [x for wanted in (target, None) for x in records if x.target == wanted]
    return records[0] if records else None


def _built_in(row: Operator) -> Record:
    def argument(slot: str) -> Argument:
        name = slot.strip("[]?.*")
        if slot.endswith(("...", "*")):
            return Argument(name, "dynamic")
        return Argument(name, "required" if name == slot else "optional")

    inputs = tuple(map(argument, row.operands.split()))
    return Record(row.name, "AKG", None, inputs, (Argument("output"),))


def _registrations(row: Operator | None) -> tuple[_Registration, ...]:
    return row.build.registrations if row and isinstance(row.build, _Choice) else ()


@dataclass(frozen=True)
class _Choice:
    """All records of one name. One for the target comes first, and one for another target last."""

    registrations: tuple[_Registration, ...]

    def __call__(self, op: Operation, *operands: Node) -> list[Node]:
        target = target_named(op.target)
        usable = [x for x in self.registrations if x.implementation(target)]
        if not usable:
            raise UnsupportedError(f"has no implementation for {target}")
        ranks = {target: 0, None: 1}
        return min(usable, key=lambda x: ranks.get(x.record.target, 2)).build(op, operands, target)


@dataclass(frozen=True)
class _Registration:
    record: Record
    implementations: tuple[Implementation, ...]

    @property
    def key(self) -> tuple[str, str | None]:
        return self.record.kind, self.record.target

    @property
    def _by_target(self) -> dict[str | None, Implementation]:
        return {x.target if isinstance(x, External) else None: x for x in self.implementations}

    @property
    def summary(self) -> str:
        ways = [
            f"{x.symbol} on {x.target}" if isinstance(x, External) else _function_name(x)
            for x in self.implementations
        ]
        return printable(f"registered as {self.record.kind}: {', '.join(ways)}")

    def check(self) -> None:
        record, given = self.record, self.implementations
        if not given or not all(isinstance(x, External) or callable(x) for x in given):
            raise FusewrightError(f"{record.name} needs a Python function or an External")
        if len(self._by_target) < len(given):
            raise FusewrightError(f"{record.name} has two implementations for one target")
        for function in filter(inspect.isfunction, given):
            try:
                inspect.signature(function).bind(
                    *record.inputs, **{x.name: x for x in record.attributes}
                )
            except TypeError as error:
                raise FusewrightError(
                    f"{_function_name(function)} cannot take the inputs and attributes of "
                    f"{record.name}: {error}"
                ) from None

    def implementation(self, target: str) -> Implementation | None:
        return self._by_target.get(target) or self._by_target.get(None)

    def build(self, op: Operation, operands: Sequence[Node], target: str) -> list[Node]:
        record, made = self.record, op.step.output_desc
        groups = [len(group) for group in op.step.input_desc or ()]
        inputs = _places(record.inputs, len(operands), groups, "inputs")
        outputs = _places(record.outputs, len(made), [], "outputs")
        tensors = [[op.tensors[k] for k in places] for places in inputs]
        tensors += [[made[k] for k in places] for places in outputs]
        _check_types(record, tensors)
        settings = {x.name: x.value_from(op.attributes.get(x.name)) for x in record.attributes}
        aliases = {
            output: operand
            for k, j in record.aliases.items()
            for output, operand in zip(outputs[k], inputs[j], strict=False)
        }
        implementation = self.implementation(target)
        assert implementation is not None
        if isinstance(implementation, External):
            results = implementation.apply(op, operands, list(settings.values()), aliases)
        else:
            arguments = [
                [operands[k] for k in places]
                if argument.param_type == "dynamic"
                else next((operands[k] for k in places), None)
                for argument, places in zip(record.inputs, inputs, strict=True)
            ]
            results = _traced(implementation, arguments, settings)
        for output, operand in aliases.items():
            if output < len(results):
                op.echoes[output] = operand
                op.store(operand, operands[operand], results[output])
        return results


def _function_name(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _traced(
    function: Callable[..., Any], arguments: Sequence[object], settings: dict[str, Any]
) -> list[Node]:
    try:
        returned = function(*arguments, **settings)
    except FusewrightError:
        raise
    except Exception as error:
        raise GraphError(f"{_function_name(function)} raised {quoted(error)}") from error
    items = returned if isinstance(returned, tuple | list) else [returned]
    results = [x for item in items for x in (item if isinstance(item, tuple | list) else [item])]
    for result in results:
        if not isinstance(result, Node):
            kind = type(result).__name__
            raise GraphError(f"{_function_name(function)} must return tensors, not a {kind}")
    return results


def _places(arguments: Sequence[Argument], count: int, groups: list[int], side: str) -> list[range]:
    """Which of `count` tensors each argument has. `groups` settles that if several are dynamic."""
    kinds = [argument.param_type for argument in arguments]
    spare, lengths = count - (len(kinds) - kinds.count("optional")), []
    for kind in kinds:
        taken = 0 if spare <= 0 or kind == "required" else 1 if kind == "optional" else spare
        lengths.append(taken + (kind != "optional"))
        spare -= taken
    pairs = list(zip(kinds, groups, strict=False))
    if len(groups) == len(kinds) and all(n == 1 or kind == "dynamic" for kind, n in pairs):
        lengths = groups
    elif spare or (kinds.count("dynamic") > 1 and count > len(kinds)):
        names = " ".join(x.name + _MARKS[x.param_type] for x in arguments)
        raise GraphError(f"takes the {side} {quoted(names)}, but has {count}")
    ends = itertools.accumulate(lengths)
    return [range(end - length, end) for end, length in zip(ends, lengths, strict=True)]


def _check_types(record: Record, groups: Sequence[Sequence[Tensor]]) -> None:
    def fits(tensor: Tensor, dtype: str, format: str) -> bool:
        own = tensor.format or "DefaultFormat"
        is_laid_out = format in ("", own) or {format, own} <= _PLAIN_FORMATS
        return dtype in ("", tensor.data_type) and is_laid_out

    def shown(pairs: Sequence[tuple[str, str | None]]) -> str:
        items = [t or "any" if f in ("", None, *_PLAIN_FORMATS) else f"{t} {f}" for t, f in pairs]
        return printable(f"({', '.join(items)[:300]})")

    rows = record.combinations
    if rows and not any(
        all(
            fits(tensor, *entry)
            for entry, group in zip(row, groups, strict=True)
            for tensor in group
        )
        for row in rows
    ):
        given = shown([(tensor.data_type, tensor.format) for group in groups for tensor in group])
        listed = ", ".join([*map(shown, rows[:6]), *["and more"] * (len(rows) > 6)])
        raise UnsupportedError(f"is not registered for the types {given}, but for {listed}")
