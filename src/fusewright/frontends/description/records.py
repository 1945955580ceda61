"""MindSpore's registration records: what an operator takes and gives, in which types."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from fusewright.errors import FusewrightError
from fusewright.frontends.description import limits
from fusewright.frontends.description.schema import Integer, quoted
from fusewright.frontends.description.source import parse_json
from fusewright.graph.dtypes import DType

RecordLike = Mapping[str, Any] | str | bytes
Name = Annotated[str, Meta(min_length=1, max_length=200)]

_KINDS = {"AKG": "AKG", "AutoDiff": "AKG", "TBE": "TBE", "AiCPU": "AiCPU", "CPU": "CPU"}
_TARGETS = {"cpu": "cpu", "cuda": "cuda", "gpu": "cuda", "ascend": "ascend", "aicore": "ascend"}
_KIND_TARGETS = {"TBE": "ascend", "AiCPU": "ascend", "CPU": "cpu"}
_SPELLINGS = {"paramType": "param_type", "defaultValue": "default_value"}
_DTYPE_SPELLINGS = {"float": "float32", "double": "float64", "int": "int32", "uint": "uint32"}
_DTYPES = {"", "complex64", "complex128", "string", *DType.__members__}
_ATTRIBUTE_TYPES: dict[str, Any] = {
    "int": Integer,
    "float": float,
    "bool": bool,
    "str": str,
    "type": str,
    "listint": list[Integer],
    "listfloat": list[float],
    "listbool": list[bool],
    "liststr": list[str],
    "listlistint": list[list[Integer]],
    "listlistfloat": list[list[float]],
}


def kind_named(name: str) -> str:
    if not isinstance(name, str) or name not in _KINDS:
        raise FusewrightError(f"the kind {quoted(name)} is none of {', '.join(_KINDS)}")
    return _KINDS[name]


def target_named(name: str) -> str:
    """Takes MindSpore's names for processors too. A simulator counts as its target."""
    if (found := _TARGETS.get(str(name).lower().removesuffix("-sim"))) is None:
        raise FusewrightError(f"the target {quoted(name)} is none of cpu, cuda and ascend")
    return found


class Argument(Struct, frozen=True):
    """An input or an output. A dynamic one is a group of tensors."""

    name: Name
    param_type: Literal["required", "optional", "dynamic"] = "required"
    dtype: tuple[str, ...] = ()
    format: tuple[str, ...] = ()


class Setting(Struct, frozen=True):
    """An attribute. `value` lists what is allowed, or is "all"."""

    name: Name
    type: str
    param_type: Literal["required", "optional"] = "required"
    default_value: Any = None
    value: Any = "all"

    def check(self) -> None:
        if self.type.lower() not in _ATTRIBUTE_TYPES:
            raise FusewrightError(f"{quoted(self.name)} has the unknown type {quoted(self.type)}")
        if self.default_value not in (None, ""):
            self.converted(self.default_value)

    def converted(self, given: object) -> Any:
        """Text stands for any type, and one number for a list of it."""
        kind = _ATTRIBUTE_TYPES[self.type.lower()]
        try:
            if self.type.lower().startswith("list") and isinstance(given, str):
                items = [item for item in re.split(r"""[\s,()\[\]'"]+""", given) if item]
                given = parse_json(given, quoted(self.name)) if given.startswith("[[") else items
            elif self.type.lower().startswith("list") and not isinstance(given, list):
                given = [given]
            return msgspec.convert(given, kind, strict=False)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise FusewrightError(
                f"{quoted(self.name)} cannot be {quoted(given)}: {error}"
            ) from None

    def value_from(self, given: object) -> Any:
        """The value for one call. An optional attribute with no default is None."""
        if given is None and self.default_value not in (None, ""):
            return self.converted(self.default_value)
        if given is None and self.param_type == "required":
            raise FusewrightError(f"the attribute {quoted(self.name)} is missing")
        value = given if given is None else self.converted(given)
        is_limited = isinstance(self.value, str) and self.value not in ("all", "")
        if is_limited and isinstance(value, str | int | float):
            allowed = [self.converted(text.strip()) for text in self.value.split(",")]
            if value not in allowed:
                raise FusewrightError(f"{quoted(self.name)} must be one of {quoted(allowed)}")
        return value


Arguments = Annotated[tuple[Argument, ...], Meta(max_length=limits.ARGUMENTS)]
Combination = tuple[tuple[str, str], ...]
_Entry = Annotated[tuple[str, ...], Meta(min_length=2, max_length=3)]  # TBE may add a reshape type


class _Written(Struct, frozen=True):
    op_name: Annotated[str, Meta(pattern=r"\A[A-Za-z_][A-Za-z0-9_.]{0,199}\Z")]
    outputs: Arguments
    inputs: Arguments = ()
    imply_type: str = ""
    processor: str | None = None
    target: str | None = None
    fusion_type: str | None = None
    attr: Annotated[tuple[Setting, ...], Meta(max_length=limits.ARGUMENTS)] = ()
    dtype_format: tuple[tuple[_Entry, ...], ...] = ()


@dataclass(frozen=True)
class Record:
    """Each of `combinations` has a data type and a format for every input and output. An empty
    string allows any, and so does an empty table. `target` is None if it is for all."""

    name: str
    kind: str
    target: str | None
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    attributes: tuple[Setting, ...] = ()
    combinations: tuple[Combination, ...] = ()
    fusion_type: str = ""

    @property
    def aliases(self) -> dict[int, int]:
        """From each output that is named like an input to that input."""
        inputs = {argument.name: k for k, argument in enumerate(self.inputs)}
        return {k: inputs[x.name] for k, x in enumerate(self.outputs) if x.name in inputs}


def read_record(record: RecordLike) -> Record:
    def respelled(keys: dict[str, Any]) -> dict[str, Any]:
        return {_SPELLINGS.get(key, key): value for key, value in keys.items()}

    try:
        text = json.dumps(dict(record)) if isinstance(record, Mapping) else record
        if not isinstance(text, str | bytes):
            raise TypeError(f"it is a dict or JSON text, not {type(text).__name__}")
        written = msgspec.convert(parse_json(text, "record", object_hook=respelled), _Written)
    except (TypeError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise FusewrightError(f"not a registration record: {error}") from None
    try:
        return _checked(written)
    except FusewrightError as error:
        raise FusewrightError(f"the record of {written.op_name}: {error}") from None


def _checked(written: _Written) -> Record:
    kind = kind_named(written.imply_type or ("AKG" if written.target else ""))
    named = written.target or written.processor
    record = Record(
        written.op_name,
        kind,
        target_named(named) if named else _KIND_TARGETS.get(kind),
        written.inputs,
        written.outputs,
        written.attr,
        _combinations(written),
        written.fusion_type or "",
    )
    if not record.outputs:
        raise FusewrightError("it has no output")
    for title in ("inputs", "outputs", "attributes"):
        if len({x.name for x in getattr(record, title)}) < len(getattr(record, title)):
            raise FusewrightError(f"two {title} have one name")
    for setting in record.attributes:
        setting.check()
    return record


def _combinations(written: _Written) -> tuple[Combination, ...]:
    arguments, rows = written.inputs + written.outputs, written.dtype_format
    if not rows:
        if len({len(listed) for x in arguments for listed in (x.dtype, x.format)}) > 1:
            raise FusewrightError("the lists of dtype and format differ in length")
        rows = tuple(zip(*(zip(x.dtype, x.format, strict=True) for x in arguments), strict=True))
    table = tuple(tuple((_DTYPE_SPELLINGS.get(t, t), f) for t, f, *_ in row) for row in rows)
    for number, row in enumerate(table):
        if len(row) != len(arguments):
            raise FusewrightError(
                f"row {number} of dtype_format has {len(row)} entries, "
                f"for {len(arguments)} inputs and outputs"
            )
        if unknown := [dtype for dtype, _ in row if dtype not in _DTYPES]:
            raise FusewrightError(f"{quoted(unknown[0])} is not a data type")
    return table
